from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._scverse.container import Data
from .._scverse.stored import Stored
from ._docs import documented
from ._figure import OnePanel, finish, panel
from ._groups import MOST_NAMES, patterns, read_groups, size_for
from ._style import INK, colors
from ._text import label, longest, name_ticks

MISSING = "#E5E5E5"
BAR_HEIGHT = 0.8
NAMES_ACROSS = 45
"""How many upright names fit side by side."""


@documented
def overview(
    data: Data,
    groupby: str | None = None,
    *,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OnePanel:
    """Plot which cells have which of the fitted modalities. Grey is missing.

    Parameters
    ----------
    {data}
    groupby
        An `obs` column of groups or of a few numbers, to sort the cells by. By default the donors. Cells
        without a value come last.
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> ax = mf.pl.overview(mdata, show=False)
    """
    stored = Stored(data, key)
    column, groups, _ = read_groups(stored, groupby)
    n_groups = len(groups.categories)
    codes = np.where(groups.codes < 0, n_groups, groups.codes.astype(np.intp))
    # Within a group, cells with the same modalities stand together.
    order = np.lexsort([patterns(stored.observed).of_row, codes])
    observed = stored.observed[order]
    n_cells, n_modalities = observed.shape

    names = stored.fit.modality_names
    _, height = size_for(groups.categories, height=0.55 * n_modalities + 1.1)
    plot_ax = panel(ax, (7 + longest(names), height))
    for row, color in enumerate(colors(n_modalities)):
        n_features = len(stored.fit.schema.modalities[row].fitted)
        _draw_modality(plot_ax, row, observed[:, row], name=names[row], color=color, n_features=n_features)
    ticks = [label(name) if stored.names_modalities else "" for name in names]
    plot_ax.set_yticks(range(n_modalities), ticks)
    plot_ax.set(xlim=(0, n_cells), ylim=(n_modalities - 0.5, -0.5))
    plot_ax.set_xlabel(f"Cells, by {label(column)}" if column else "Cells")
    plot_ax.tick_params(axis="y", length=0)
    plot_ax.spines[:].set_visible(False)
    if column:
        _mark_groups(plot_ax, np.bincount(codes)[:n_groups], groups.categories, n_cells)
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)


def _draw_modality(ax: Axes, row: int, has_modality: np.ndarray, *, name: str, color: Any, n_features: int) -> None:
    """Colour each run of cells that have a modality. `has_modality` is (cells,)."""
    edges = np.flatnonzero(np.diff(has_modality, prepend=False, append=False))
    spans = [(start, stop - start) for start, stop in edges.reshape(-1, 2)]
    ax.barh(row, len(has_modality), height=BAR_HEIGHT, color=MISSING)
    ax.broken_barh(spans, (row - BAR_HEIGHT / 2, BAR_HEIGHT), color=color, lw=0, label=label(name))
    counts = f"{has_modality.sum():,} cells\n{n_features:,} features"
    ax.annotate(counts, (1.01, row), xycoords=("axes fraction", "data"), va="center", fontsize=8, color=INK)


def _mark_groups(ax: Axes, sizes: np.ndarray, names: pd.Index, n_cells: int) -> None:
    """Separate the groups, and name as many as have room."""
    stops = np.cumsum(sizes)
    if len(sizes) <= MOST_NAMES:
        bottom, top = ax.get_ylim()
        ax.vlines(stops[stops < n_cells], bottom, top, color="white", lw=1)
    centres = stops - sizes / 2
    named = [0]
    for group in range(1, len(sizes)):
        if centres[group] - centres[named[-1]] > n_cells / NAMES_ACROSS:
            named.append(group)
    closest = np.diff(centres[named]).min(initial=n_cells)
    name_ticks(ax, "x", names[named], centres[named], room=closest / n_cells)
