"""What a section is made of: notes, figures and tables, formatted for the template."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

MOST_ROWS = 1000
MOST_UNFOLDED_ROWS = 25
MOST_NARROW_COLUMNS = 5
LONGEST_NAME = 40
"""A column with longer texts is prose, and wraps."""
# Images have more dots than the page gives them pixels, so that they stay sharp on fine screens.
DOTS_PER_INCH = 130
PIXELS_PER_INCH = 85


@dataclass(frozen=True)
class NoteBlock:
    """A paragraph. An alert stands out."""

    kind: ClassVar[str] = "note"
    text: str
    is_alert: bool = False


@dataclass(frozen=True)
class FigureBlock:
    """An image, and the name of the plot that drew it."""

    kind: ClassVar[str] = "figure"
    caption: str
    plot: str
    png: str
    """In base 64."""
    width: int
    """In pixels."""


class TableRow(NamedTuple):
    """A row's texts, and whether it is highlighted."""

    cells: list[str]
    is_marked: bool


@dataclass(frozen=True)
class TableBlock:
    """A table. A folded one shows only its caption until it is opened."""

    kind: ClassVar[str] = "table"
    caption: str
    columns: list[str]
    styles: list[str]
    """Each column's CSS class."""
    rows: list[TableRow]
    is_folded: bool

    @property
    def is_wide(self) -> bool:
        return len(self.columns) > MOST_NARROW_COLUMNS or "prose" in self.styles


Block: TypeAlias = NoteBlock | FigureBlock | TableBlock


def alert(text: str) -> NoteBlock:
    return NoteBlock(text, is_alert=True)


def figure_block(figure: Figure, caption: str, plot: str) -> FigureBlock:
    """Turn a figure into an image, and close it."""
    image = io.BytesIO()
    try:
        figure.savefig(image, format="png", dpi=DOTS_PER_INCH, facecolor="white")
    finally:
        plt.close(figure)
    png = base64.b64encode(image.getvalue()).decode()
    width = round(figure.get_figwidth() * PIXELS_PER_INCH)
    return FigureBlock(caption=caption, plot=plot, png=png, width=width)


def table_block(caption: str, table: pd.DataFrame, marked: pd.Series | None = None, fold: bool = True) -> TableBlock:
    """Format a table, without its empty columns. `marked` says which rows to highlight."""
    is_marked = np.zeros(len(table), dtype=bool) if marked is None else marked.to_numpy(dtype=bool)
    if len(table) > MOST_ROWS:
        caption += f" (the first {MOST_ROWS:,} of {len(table):,} rows)"
    table = table.dropna(axis=1, how="all")[:MOST_ROWS]
    rows = []
    for index, values in enumerate(table.itertuples(index=False)):
        rows.append(TableRow([_cell(value) for value in values], is_marked[index]))
    return TableBlock(
        caption=caption,
        columns=list(table.columns),
        styles=[_style(table[name]) for name in table.columns],
        rows=rows,
        is_folded=fold and len(rows) > MOST_UNFOLDED_ROWS,
    )


def _style(column: pd.Series) -> str:
    if pd.api.types.is_numeric_dtype(column):
        return "number"
    return "prose" if column.astype(str).str.len().max() > LONGEST_NAME else "name"


def _cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | float | np.number):
        return f"{value:,.0f}" if abs(float(value)) >= 100 else f"{value:.3g}"
    return str(value)
