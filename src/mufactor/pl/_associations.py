from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from .._scverse.container import Data
from .._scverse.results import load_result
from .._scverse.stored import Stored
from .._util.messages import unknown
from ._arguments import Factors, one_or_several, pick_factors
from ._docs import documented
from ._figure import OneOrMorePanels, finish, one_or_all, panels
from ._style import GREY, INK, ORANGE
from ._text import label

MOST_COLUMNS = 7
MOST_PANELS = 48


class _TermInGroup(NamedTuple):
    """What one panel shows."""

    term: str
    group: str
    rows: pd.DataFrame


@documented
def associations(
    data: Data,
    terms: str | Iterable[str] | None = None,
    *,
    factors: Factors = None,
    groups: str | Iterable[str] | None = None,
    fdr: float = 0.05,
    key: str = "factor",
    key_added: str = "associations",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OneOrMorePanels:
    """Plot the estimates and 95% intervals of :func:`mufactor.tl.associate`, in a panel for each term and group.

    Joint tests have no estimate, and aren't drawn. After `exclude`, the results with all features are in grey.

    Parameters
    ----------
    {data}
    terms
        Names in the table's `term` column, or a column's name for all of its coefficients. By default all.
    factors
        Names, or numbers such as `3` for `"Factor3"`. By default all.
    groups
        Levels of the test's `groupby`. By default all.
    fdr
        Estimates with a q-value below this are filled.
    {key}
    {key_added}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3, effect=2)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> table = mf.tl.associate(mdata, "~ condition")
    >>> ax = mf.pl.associations(mdata, show=False)
    """
    table = _with_estimates(load_result(Stored(data, key), "associate", key_added).value["table"])
    table = _choose(table, "term", terms)
    table = _choose(table, "group", groups)
    tested = list(table["factor"].unique())
    names = [tested[index] for index in pick_factors(tested, factors)]
    parts = _split(table)
    most_panels = MOST_PANELS if ax is None else 1
    if len(parts) > most_panels:
        raise ValueError(
            f"These results need {len(parts)} panels, and the most is {most_panels}. Name `terms` or `groups`."
        )

    ticks = _factor_ticks(table, names)
    axes = _make_panels(table, len(parts), ticks) if ax is None else [ax]
    first_of_term: dict[str, Axes] = {}
    for part_ax, part in zip(axes, parts, strict=True):
        if part.term in first_of_term:
            part_ax.sharex(first_of_term[part.term])
        else:
            first_of_term[part.term] = part_ax
        _draw(part_ax, part.rows.set_index("factor").reindex(names), fdr)
        title_lines = [label(text, 32) for text in (part.term, part.group) if text]
        part_ax.set_title("\n".join(title_lines), fontsize=9)
        part_ax.set_xlabel(_axis_label(part.rows[part.rows["factor"].isin(names)]), fontsize=8)
    axes[0].set_yticks(range(len(names)), ticks, fontsize=8)
    axes[0].set_ylim(len(names) - 0.4, -0.6)

    style: dict[str, Any] = {"handles": _legend(table, fdr), "frameon": False, "fontsize": 8, "handletextpad": 0.2}
    if ax is None:
        axes[0].figure.legend(loc="outside lower right", ncols=3, **style)
    else:
        ax.legend(loc="best", **style)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _with_estimates(table: pd.DataFrame) -> pd.DataFrame:
    """Keep the terms that can be drawn. A test without `groupby` gets one group, which has no name."""
    is_joint = table["df_num"] > 1
    n_estimates = table.groupby("term", observed=True)["estimate"].transform("count")
    table = table[~is_joint & (n_estimates > 0)]
    return table if "group" in table else table.assign(group="")


def _choose(table: pd.DataFrame, column: str, wanted: str | Iterable[str] | None) -> pd.DataFrame:
    if wanted is None:
        return table
    values = table[column].astype(str)
    # "condition" stands for "condition[T.treated]" and for the column's other coefficients.
    without_levels = values.str.replace(r"\[[^\]]*\]", "", regex=True) if column == "term" else values
    is_chosen = np.zeros(len(table), dtype=bool)
    for name in one_or_several(wanted):
        matches = (values == str(name)) | (without_levels == str(name))
        if not matches.any():
            raise KeyError(unknown(column, str(name), values[values != ""]))
        is_chosen |= matches.to_numpy()
    if not is_chosen.any():
        raise ValueError(f"`{column}s` is empty. Name at least one.")
    return table[is_chosen]


def _split(table: pd.DataFrame) -> list[_TermInGroup]:
    parts = []
    for term, term_rows in table.groupby("term", sort=False, observed=True):
        for group, rows in term_rows.groupby("group", sort=False, observed=True):
            parts.append(_TermInGroup(term, group, rows))
    return parts


def _factor_ticks(table: pd.DataFrame, names: list[str]) -> list[str]:
    """Follow each factor's name with its two leading features."""
    top_features = table.drop_duplicates("factor").set_index("factor")["top_features"]
    ticks = []
    for name in names:
        leading = [label(feature, 16) for feature in top_features[name].split(", ")[:2]]
        ticks.append(f"{label(name, 22)}: {', '.join(leading)}")
    return ticks


def _make_panels(table: pd.DataFrame, n_panels: int, ticks: list[str]) -> list[Axes]:
    """Give each term a row of panels, if its groups fit in one."""
    n_groups = table["group"].nunique()
    has_row_per_term = table["term"].nunique() > 1 and 1 < n_groups <= MOST_COLUMNS
    n_columns = min(n_panels, n_groups if has_row_per_term else 4)
    tick_width = 0.4 + 0.065 * max(len(tick) for tick in ticks)
    width = 2.5 + tick_width / n_columns
    height = 1.5 + 0.22 * len(ticks)
    return panels(n_panels, n_columns, (width, height), sharey=True)


def _axis_label(rows: pd.DataFrame) -> str:
    units = rows["unit"].unique()
    lines = [f"Change ({units[0]})"]
    for unit in units[1:]:
        lines.append(f"donor factors: {unit}")
    lines.append(f"{rows['n_donors'].max()} donors, {rows['design'].iloc[0]}")
    if rows["includes_composition"].any():
        lines.append("includes cell-type composition")
    return "\n".join(lines)


def _draw(ax: Axes, rows: pd.DataFrame, fdr: float) -> None:
    at = np.arange(len(rows), dtype=float)
    ax.axvline(0, color=GREY, lw=0.8, zorder=0)
    if "estimate_all_features" in rows:
        ax.hlines(at + 0.2, rows["ci_low_all_features"], rows["ci_high_all_features"], color=GREY, lw=1)
        ax.scatter(rows["estimate_all_features"], at + 0.2, s=10, color=GREY, marker="s", lw=0)
        at -= 0.15
    is_significant = (rows["qvalue"] < fdr).to_numpy()
    edges = np.where(is_significant, ORANGE, INK).tolist()
    faces = np.where(is_significant, ORANGE, "white").tolist()
    ax.hlines(at, rows["ci_low"], rows["ci_high"], color=edges, lw=1.2)
    ax.scatter(rows["estimate"], at, s=22, facecolors=faces, edgecolors=edges, zorder=3)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.tick_params(labelsize=8)
    ax.tick_params("y", length=0)


def _legend(table: pd.DataFrame, fdr: float) -> list[Line2D]:
    entries = [
        Line2D([], [], label=f"q < {fdr:g}", mec=ORANGE, mfc=ORANGE, marker="o", ms=5, ls=""),
        Line2D([], [], label=f"q ≥ {fdr:g}", mec=INK, mfc="white", marker="o", ms=5, ls=""),
    ]
    if "estimate_all_features" in table:
        entries.append(Line2D([], [], label="with all features", mec=GREY, mfc=GREY, marker="s", ms=5, ls=""))
    return entries
