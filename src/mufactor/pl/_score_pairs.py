from __future__ import annotations

from itertools import combinations
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D

from .._scverse.container import Data
from .._scverse.stored import Stored
from .._util.subsample import pick
from ._arguments import Factors, check_positive, pick_factors
from ._docs import documented
from ._figure import OneOrMorePanels, finish, make_plain, one_or_all, panel
from ._groups import read_column
from ._style import BLUE, MARKERS, PALETTE, SEQUENTIAL
from ._text import LEGEND_ROWS, label, longest, note, side_legend, swatch

MOST_FACTORS = 8
MOST_GROUPS = 4 * len(PALETTE)
UNLABELLED = "#D0D0D0"


class _DotLayer(NamedTuple):
    """Cells that one call of `scatter` draws, and its arguments."""

    rows: np.ndarray | slice
    style: dict[str, Any]


@documented
def score_pairs(
    data: Data,
    factors: Factors = None,
    *,
    color: str | None = None,
    max_cells: int = 5000,
    rng: int | np.random.Generator | None = 0,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OneOrMorePanels:
    """Plot the cells' scores on each pair of some factors.

    Parameters
    ----------
    {data}
    factors
        Two to eight names, or numbers such as `3` for `"Factor3"`. By default the first four, or the first two if
        `ax` is given.
    color
        An `obs` column. A numeric one gets a colour bar, however few values it has, except the fit's donors and
        samples. Cells without a value are grey, and so are those outside the 32 largest groups.
    max_cells
        How many cells to draw at random. The plot says how many it used.
    rng
        Seed of that choice, and of the order of drawing.
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> ax = mf.pl.score_pairs(mdata, [1, 2], color="condition", show=False)
    """
    check_positive(max_cells=max_cells)
    stored = Stored(data, key)
    chosen = pick_factors(stored.factor_names, factors, default=4 if ax is None else 2)
    most_factors = MOST_FACTORS if ax is None else 2
    if not 2 <= len(chosen) <= most_factors:
        raise ValueError(
            f"Pairs need 2 to {MOST_FACTORS} factors, or 2 with `ax`, not {len(chosen)}. For one, use `mf.pl.scores`."
        )
    generator = np.random.default_rng(rng)
    cells = pick(np.arange(len(stored.cells)), max_cells, generator)
    # Shuffled, so that the last cells in the object don't hide the others.
    cells = generator.permutation(cells)
    scores = stored.scores[cells][:, chosen]
    names = [label(stored.factor_names[factor], 22) for factor in chosen]
    column = None if color is None else _largest_groups(read_column(stored, color))[cells]

    n_rows = len(chosen) - 1
    key_width = _key_width(column)
    axes = [panel(ax, (4.2 + key_width, 3.9))] if n_rows == 1 else _triangle(n_rows, key_width)
    size = float(np.clip(30_000 / len(cells) / n_rows, 3, 18))
    layers = _layers(column)
    for pair_ax, (first, second) in zip(axes, combinations(range(len(chosen)), 2), strict=True):
        for rows, style in layers:
            dots = pair_ax.scatter(scores[rows, first], scores[rows, second], s=size, lw=0, rasterized=True, **style)
        pair_ax.set_xlabel(names[first] if second == n_rows else "")
        pair_ax.set_ylabel(names[second] if first == 0 else "")

    if len(cells) < len(stored.cells):
        note(axes[0], f"{len(cells):,} of {len(stored.cells):,} cells")
    if isinstance(column, pd.Categorical):
        side_legend(axes[0], _legend(column), title=label(color), on_figure=n_rows > 1)
    elif column is not None:
        axes[0].figure.colorbar(dots, ax=axes, label=label(color), shrink=0.8 if n_rows == 1 else 0.4, extend="both")
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _largest_groups(column: pd.Categorical | np.ndarray) -> pd.Categorical | np.ndarray:
    if not isinstance(column, pd.Categorical):
        return column
    sizes = np.bincount(column.codes[column.codes >= 0])
    largest_first = np.argsort(-sizes, kind="stable")
    return column.remove_categories(column.categories[largest_first[MOST_GROUPS:]])


def _layers(column: pd.Categorical | np.ndarray | None) -> list[_DotLayer]:
    if column is None:
        return [_DotLayer(slice(None), {"color": BLUE, "alpha": 0.5})]
    if isinstance(column, pd.Categorical):
        return _group_layers(column)
    return [_number_layer(column)]


def _group_layers(groups: pd.Categorical) -> list[_DotLayer]:
    """Once the safe colours run out, groups reuse them with another marker."""
    layers = []
    is_unlabelled = groups.isna()
    if is_unlabelled.any():
        layers.append(_DotLayer(is_unlabelled, {"color": UNLABELLED}))
    palette = to_rgba_array(PALETTE, alpha=0.8)
    marker_of_cell, color_of_cell = np.divmod(groups.codes, len(PALETTE))
    for marker in np.unique(marker_of_cell[~is_unlabelled]):
        rows = marker_of_cell == marker
        layers.append(_DotLayer(rows, {"c": palette[color_of_cell[rows]], "marker": MARKERS[marker]}))
    return layers


def _number_layer(numbers: np.ndarray) -> _DotLayer:
    low, high = np.nanquantile(numbers, [0.01, 0.99])
    if low == high:
        # Nearly all cells have one value, so the few others are what there is to see.
        low = np.nanmin(numbers)
        high = np.nanmax(numbers)
    cmap = plt.get_cmap(SEQUENTIAL).with_extremes(bad=UNLABELLED)
    return _DotLayer(slice(None), {"c": numbers, "cmap": cmap, "vmin": low, "vmax": high, "plotnonfinite": True})


def _legend(groups: pd.Categorical) -> list[Line2D]:
    handles = []
    for code, name in enumerate(groups.categories):
        marker, color = divmod(code, len(PALETTE))
        handles.append(swatch(name, PALETTE[color], MARKERS[marker]))
    if groups.isna().any():
        handles.append(swatch("other", UNLABELLED))
    return handles


def _key_width(column: pd.Categorical | np.ndarray | None) -> float:
    """Estimate the inches that the legend or the colour bar takes."""
    if isinstance(column, pd.Categorical):
        n_columns = 1 + len(column.categories) // LEGEND_ROWS
        return n_columns * (longest(column.categories) + 0.5)
    return 0 if column is None else 0.9


def _triangle(n_rows: int, key_width: float) -> list[Axes]:
    """Make the lower triangle of a square grid, column by column."""
    figure = plt.figure(figsize=(2.3 * n_rows + key_width, 2.2 * n_rows), layout="constrained")
    grid = figure.subplots(n_rows, n_rows, sharex="col", sharey="row")
    axes = []
    for column in range(n_rows):
        for ax in grid[:column, column]:
            ax.remove()
        for ax in grid[column:, column]:
            make_plain(ax)
            axes.append(ax)
    return axes
