from __future__ import annotations

from itertools import combinations
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D

from .._scverse.container import Data
from .._scverse.stored import Stored
from ._figure import (
    LEGEND_ROWS,
    MARKERS,
    PALETTE,
    SEQUENTIAL,
    Factors,
    check_positive,
    documented,
    finish,
    label,
    longest,
    note,
    one_or_all,
    panel,
    pick_factors,
    side_legend,
    swatches,
)
from ._groups import read_column

MOST_FACTORS = 8
MOST_GROUPS = 4 * len(PALETTE)
UNLABELLED = "#D0D0D0"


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
) -> Any:
    """Plot the cells' scores on each pair of some factors.

    Parameters
    ----------
    {data}
    factors
        Two to eight names, or numbers such as `3` for `"Factor3"`. By default the first four, or the first two if
        `ax` is given.
    color
        An `obs` column of groups or numbers. Cells without a value are grey, and so are those outside the 32
        largest groups.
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
    chosen = pick_factors(stored.factor_names, factors, 4 if ax is None else 2)
    if not 2 <= len(chosen) <= (MOST_FACTORS if ax is None else 2):
        raise ValueError(
            f"Pairs need 2 to {MOST_FACTORS} factors, or 2 with `ax`, not {len(chosen)}. For one, use `mf.pl.scores`."
        )
    cells = np.random.default_rng(rng).permutation(len(stored.cells))[:max_cells]
    values, names = stored.scores[cells][:, chosen], [label(stored.factor_names[k], 22) for k in chosen]
    column = None if color is None else _largest_groups(read_column(stored, color))[cells]
    n, margin = len(chosen) - 1, _key_width(column)
    axes = [panel(ax, (4.2 + margin, 3.9))] if n == 1 else _triangle(n, margin)
    size, layers = float(np.clip(30_000 / len(cells) / n, 3, 18)), _layers(column)
    for own, (first, second) in zip(axes, combinations(range(n + 1), 2), strict=True):
        for rows, style in layers:
            dots = own.scatter(values[rows, first], values[rows, second], s=size, lw=0, rasterized=True, **style)
        own.set(xlabel=names[first] if second == n else "", ylabel=names[second] if first == 0 else "")
    if len(cells) < len(stored.cells):
        note(axes[0], f"{len(cells):,} of {len(stored.cells):,} cells")
    if isinstance(column, pd.Categorical):
        side_legend(axes[0], _legend(column), label(color), on_figure=n > 1)
    elif column is not None:
        axes[0].figure.colorbar(dots, ax=axes, label=label(color), shrink=0.8 if n == 1 else 0.4, extend="both")
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _largest_groups(column: pd.Categorical | np.ndarray) -> pd.Categorical | np.ndarray:
    if not isinstance(column, pd.Categorical):
        return column
    sizes = np.bincount(column.codes[column.codes >= 0])
    return column.remove_categories(column.categories[np.argsort(-sizes, kind="stable")[MOST_GROUPS:]])


def _layers(column: pd.Categorical | np.ndarray | None) -> list[tuple[Any, dict[str, Any]]]:
    """List rows and how to draw them. Once the safe colours run out, groups reuse them with another marker."""
    if column is None:
        return [(np.s_[:], {"color": PALETTE[0], "alpha": 0.5})]
    if isinstance(column, pd.Categorical):
        shapes, shades = np.divmod(column.codes, len(PALETTE))
        colored = [
            (shapes == shape, {"c": to_rgba_array(PALETTE, 0.8)[shades[shapes == shape]], "marker": MARKERS[shape]})
            for shape in np.unique(shapes[shapes >= 0])
        ]
        return [(shapes < 0, {"color": UNLABELLED})] * bool((shapes < 0).any()) + colored
    low, high = np.nanquantile(column, [0.01, 0.99])
    cmap = plt.get_cmap(SEQUENTIAL).with_extremes(bad=UNLABELLED)
    return [(np.s_[:], {"c": column, "cmap": cmap, "vmin": low, "vmax": high, "plotnonfinite": True})]


def _legend(column: pd.Categorical) -> list[Line2D]:
    handles = swatches(column.categories, (PALETTE[group % len(PALETTE)] for group in range(len(column.categories))))
    for group, handle in enumerate(handles):
        handle.set_marker(MARKERS[group // len(PALETTE)])
    return handles + swatches(["other"], [UNLABELLED]) * bool(column.isna().any())


def _key_width(column: pd.Categorical | np.ndarray | None) -> float:
    if isinstance(column, pd.Categorical):
        return (longest(column.categories) + 0.5) * (1 + len(column.categories) // LEGEND_ROWS)
    return 0 if column is None else 0.9


def _triangle(n: int, margin: float) -> list[Axes]:
    """Make the lower triangle of a grid, column by column."""
    figure = plt.figure(figsize=(2.3 * n + margin, 2.2 * n), layout="constrained")
    grid = figure.subplots(n, n, sharex="col", sharey="row")
    for own in grid[np.triu_indices(n, 1)]:
        own.remove()
    axes = list(grid.T[np.triu_indices(n)])
    for own in axes:
        own.spines[["top", "right"]].set_visible(False)
        own.grid(False)
    return axes
