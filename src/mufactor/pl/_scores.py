from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from .._checks.residual_profiles import by_group
from .._checks.score_summaries import densities
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._arguments import Factors, pick_factors
from ._docs import documented
from ._figure import OneOrMorePanels, factor_panels, finish, one_or_all
from ._groups import columns_that_fit, name_groups, ranges, read_groups, size_for, smallest_step, tick_numbers
from ._style import INK, ORANGE, SKY_BLUE
from ._text import label

MOST_VIOLINS = 50
MOST_VIOLIN_STEPS = 20
"""A numeric axis has room for violins if it is at most this many of its smallest steps long."""
NUMERIC_PANEL = (3.8, 2.4)
FEWEST_FOR_VIOLIN = 10
VIOLIN_HALF_WIDTH = 0.42


@documented
def scores(
    data: Data,
    groupby: str | None = None,
    *,
    factors: Factors = None,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OneOrMorePanels:
    """Plot the cells' scores by group, in a panel for each factor.

    Each group has its median, central half and central 95%, and a violin where there is room for one. Orange
    dots are the donors' means within the group: they, and not the cells, are the replicates. To test a difference,
    use :func:`mufactor.tl.associate`.

    Parameters
    ----------
    {data}
    groupby
        An `obs` column of groups, or of numbers such as age or day, which get a numeric axis. By default the donors.
    factors
        Names, or numbers such as `3` for `"Factor3"`. By default the first six, or the first if `ax` is given.
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> axes = mf.pl.scores(mdata, "condition", show=False)
    """
    stored = Stored(data, key)
    chosen = pick_factors(stored.factor_names, factors, default=6 if ax is None else 1)
    values = stored.scores[:, chosen]
    column, groups, numbers = read_groups(stored, groupby)
    codes = groups.codes.astype(np.intp)
    names = groups.categories
    places = np.arange(len(names)) if numbers is None else numbers
    donor_means = _donor_means(stored, column, codes, values)

    has_violins = len(names) <= MOST_VIOLINS
    if numbers is not None:
        has_violins = np.ptp(numbers) <= MOST_VIOLIN_STEPS * smallest_step(numbers)
    width, height = size_for(names, height=2.4) if numbers is None else NUMERIC_PANEL
    n_columns = columns_that_fit(width)
    if len(chosen) > n_columns and numbers is None:
        # Only the lowest row needs room for names.
        height = 0.8 + height / 2
    axes = factor_panels(len(chosen), ax, n_columns, (width, height))
    for index, factor in enumerate(chosen):
        factor_ax = axes[index]
        is_lowest = index >= len(chosen) - n_columns
        if has_violins:
            _draw_violins(factor_ax, codes, values[:, index], places)
        table = by_group(codes, values[:, index])
        # The ranges stay thin, however few they are, so that the violins show. Without those, the donors stand out.
        color = INK if has_violins or donor_means is None else SKY_BLUE
        ranges(factor_ax, places[table.index], table, color, n_marks=(40 if has_violins else 80) + len(places))
        if donor_means is not None:
            _draw_donor_means(factor_ax, donor_means[index], places)
        if numbers is None:
            name_groups(factor_ax, names, is_named=is_lowest)
        else:
            tick_numbers(factor_ax, numbers)
        factor_ax.set_ylabel(label(stored.factor_names[factor]))
        factor_ax.set_xlabel(label(column, 40) if is_lowest else "")
    if donor_means is not None:
        axes[0].legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=8, borderpad=0, handletextpad=0)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _donor_means(stored: Stored, groupby: str, groups: np.ndarray, values: np.ndarray) -> pd.DataFrame | None:
    """Average `values`, (cells, factors), by group and donor, unless that gives the groups' means or single cells."""
    donors = stored.donors if stored.fit.has_donors else None
    if donors is None or groupby == stored.origin.donor_key:
        return None
    has_group = groups >= 0
    return pd.DataFrame(values[has_group]).groupby([groups[has_group], donors.codes[has_group]]).mean()


def _draw_violins(ax: Axes, groups: np.ndarray, values: np.ndarray, places: np.ndarray) -> None:
    """Draw each group's violin at its place on the x axis. `groups` and `values` are (cells,)."""
    sizes = np.bincount(groups[groups >= 0], minlength=len(places))
    outlines = []
    for group, density in enumerate(densities(groups, values, len(places))):
        if sizes[group] >= FEWEST_FOR_VIOLIN:
            outlines.append(_violin(places[group], smallest_step(places), density))
    ax.add_collection(PolyCollection(outlines, facecolor=SKY_BLUE, alpha=0.55, lw=0))


def _violin(at: float, room: float, density: pd.Series) -> np.ndarray:
    """Trace an outline, (points, 2), up the right side and down the left."""
    heights = density.index.to_numpy()
    half_widths = VIOLIN_HALF_WIDTH * room * density.to_numpy()
    right = np.column_stack([at + half_widths, heights])
    left = np.column_stack([at - half_widths, heights])
    return np.vstack([right, left[::-1]])


def _draw_donor_means(ax: Axes, means: pd.Series, places: np.ndarray) -> None:
    """Put the means beside their group's ranges, staggered so that close ones stay apart."""
    stagger = np.resize([-0.04, 0.04, 0], len(means))
    at = places[means.index.get_level_values(0)] + (0.2 + stagger) * smallest_step(places)
    ax.scatter(at, means, s=10, color=ORANGE, lw=0, zorder=3, label="donor means")
