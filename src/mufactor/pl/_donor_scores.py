from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from .._scverse.container import Data
from .._scverse.replicates import read_tested_replicates
from .._scverse.stored import Stored
from .._scverse.units import FittedUnits
from .._util.grouping import runs
from ._arguments import Factors, pick_factors
from ._docs import documented
from ._figure import OneOrMorePanels, factor_panels, finish, one_or_all
from ._groups import columns_that_fit, name_groups, read_column, size_for, smallest_step, tick_numbers
from ._residuals import NORMAL_LIMIT
from ._style import BLUE, GREY
from ._text import label

# How far the donors of one group or number are spread, as a share of the smallest step along the axis.
GROUP_SPREAD = 0.45
NUMBER_SPREAD = 0.3
"""Numbers get a tick each if their range is at most this many times their smallest step."""


@documented
def donor_scores(
    data: Data,
    groupby: str | None = None,
    *,
    factors: Factors = None,
    donor_key: str | None = None,
    independent: bool = False,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OneOrMorePanels:
    """Plot each donor's mean score by condition, with a line that joins a donor's points.

    These are the unshrunk scores that :func:`mufactor.tl.associate` compares, before it adjusts for covariates of
    donors or samples. The 95% intervals show the error from sampling cells, or that of measurement in bulk data.
    For one cell type, pass a subset of the cells.

    Parameters
    ----------
    {data}
    groupby
        An `obs` column of conditions, or a number such as age or day, which gets a numeric axis. Donors with the
        same value are spread a little. By default the donors are side by side.
    factors
        Names, or numbers such as `3` for `"Factor3"`. By default the first six, or the first if `ax` is given.
    donor_key, independent
        As in :func:`mufactor.tl.associate`.
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=800, n_factors=3, samples_per_donor=2, effect=1)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> axes = mf.pl.donor_scores(mdata, "condition", show=False)
    """
    stored = Stored(data, key)
    names = stored.fit.score_names
    chosen = pick_factors(names, factors, default=6 if ax is None else 1)
    donors = read_tested_replicates(stored, donor_key, independent)
    if groupby is None:
        column = pd.Categorical.from_codes(donors.codes, pd.RangeIndex(len(donors.names)))
        levels = donors.names
    else:
        column = read_column(stored, groupby)
        levels = column.categories if isinstance(column, pd.Categorical) else None

    found = FittedUnits.read(stored, donors.codes, pd.DataFrame({groupby: column}))
    scores = found.scores(stored.projections)
    values = scores.values()
    margins = NORMAL_LIMIT * scores.standard_errors()
    donor_of_unit = found.units.donor
    value_of_unit = column[found.units.first_cell]
    at = _positions(value_of_unit, donor_of_unit)

    width, height = (3.2, 2.6) if levels is None else size_for(levels, height=2.6)
    n_columns = columns_that_fit(width)
    if len(chosen) > n_columns:
        # Only the lowest row needs room for names.
        height = 1 + height / 2
    axes = factor_panels(len(chosen), ax, n_columns, (width, height))
    for index, factor in enumerate(chosen):
        factor_ax = axes[index]
        is_lowest = index >= len(chosen) - n_columns
        _draw(factor_ax, at, values[:, factor], margins[:, factor], donor_of_unit)
        if levels is None:
            tick_numbers(factor_ax, value_of_unit)
        else:
            name_groups(factor_ax, levels, is_named=is_lowest)
        factor_ax.set_ylabel(label(names[factor]))
        factor_ax.set_xlabel(label("donor" if groupby is None else groupby, 40) if is_lowest else "")
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _positions(values: pd.Categorical | np.ndarray, donor: np.ndarray) -> np.ndarray:
    """Place the units on the x axis. Donors that share a place are spread a little, in the same order everywhere."""
    if isinstance(values, pd.Categorical):
        places = np.where(values.codes >= 0, values.codes, np.nan)
        spread = GROUP_SPREAD
    else:
        places = values
        spread = NUMBER_SPREAD * smallest_step(values)
    sharing = pd.Series(donor).groupby(places, dropna=False)
    from_middle = (sharing.rank() - 0.5) / sharing.transform("size") - 0.5
    return places + spread * from_middle.to_numpy()


def _draw(ax: Axes, at: np.ndarray, values: np.ndarray, margins: np.ndarray, donor: np.ndarray) -> None:
    """Draw one factor. All arrays are (units,), sorted by donor and then along the x axis."""
    known = np.isfinite(at + values)
    at = at[known]
    values = values[known]
    margins = margins[known]
    points = np.column_stack([at, values])
    paths = [points[units] for _, units in runs(donor[known])]
    joined = [path for path in paths if len(path) > 1]
    # The more points there are, the lighter each is.
    weight = float(np.clip(6 / np.sqrt(max(len(at), 1)), 0.35, 1))
    ax.add_collection(LineCollection(joined, color=GREY, lw=0.8 * weight, alpha=weight))
    ax.vlines(at, values - margins, values + margins, color=BLUE, lw=weight)
    ax.scatter(at, values, s=22 * weight, color=BLUE, edgecolors="white", lw=0.4 * weight, zorder=3)
