from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from .._scverse.container import Data
from .._scverse.replicates import read_tested_replicates
from .._scverse.stored import Stored
from .._scverse.units import FittedUnits
from ._figure import GREY, PALETTE, Factors, documented, finish, label, one_or_all, panels_for, pick_factors
from ._groups import name_groups, read_column, size_for

NORMAL_LIMIT = 1.96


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
) -> Any:
    """Plot each donor's mean score by condition, with a line that joins a donor's points.

    These are the unshrunk scores that :func:`mufactor.tl.associate` compares, before it adjusts for covariates of
    donors or samples. The 95% intervals show the error from sampling cells, or that of measurement in bulk data.
    For one cell type, pass a subset of the cells.

    Parameters
    ----------
    {data}
    groupby
        An `obs` column of conditions, or a number such as age. By default the donors are side by side.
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
    chosen = pick_factors(names, factors, 6 if ax is None else 1)
    donors, donor_names, _ = read_tested_replicates(stored, donor_key, independent)
    column = pd.Categorical.from_codes(donors, pd.RangeIndex(len(donor_names)))
    column = column if groupby is None else read_column(stored, groupby)
    found = FittedUnits.read(stored, donors, pd.DataFrame({groupby: column}))
    scores, units = found.scores(stored.projections), found.units
    values, margins = scores.values(), NORMAL_LIMIT * scores.standard_errors()
    at = _positions(column[units.first_cell], units.donor)
    levels = donor_names if groupby is None else getattr(column, "categories", None)
    width, height = (3.2, 2.6) if levels is None else size_for(levels, height=2.6)
    n_columns = int(np.clip(12 // width, 1, 3))
    axes = panels_for(len(chosen), ax, n_columns, (width, height if len(chosen) <= n_columns else 1 + height / 2))
    for index, (own, factor) in enumerate(zip(axes, chosen, strict=True)):
        _draw(own, at, values[:, factor], margins[:, factor], units.donor)
        own.set_ylabel(label(names[factor]))
        is_lowest = index >= len(chosen) - n_columns
        if levels is not None:
            name_groups(own, levels, is_named=is_lowest)
        own.set_xlabel(label("donor" if groupby is None else groupby, 40) if is_lowest else "")
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _positions(values: pd.Categorical | np.ndarray, donor: np.ndarray) -> np.ndarray:
    """Spread the donors of a level a little, in the same order in every level."""
    if not isinstance(values, pd.Categorical):
        return values
    donors = pd.Series(donor).groupby(values.codes)
    shift = (donors.rank() - 0.5) / donors.transform("size") - 0.5
    return np.where(values.codes >= 0, values.codes + 0.45 * shift.to_numpy(), np.nan)


def _draw(ax: Axes, at: np.ndarray, values: np.ndarray, margins: np.ndarray, donor: np.ndarray) -> None:
    known = np.isfinite(at + values)
    at, values, margins, donor = (own[known] for own in (at, values, margins, donor))
    weight = float(np.clip(6 / np.sqrt(max(len(at), 1)), 0.35, 1))
    # Units are sorted by donor, and then by level.
    paths = np.split(np.column_stack([at, values]), np.flatnonzero(np.diff(donor)) + 1)
    ax.add_collection(LineCollection([p for p in paths if len(p) > 1], color=GREY, lw=0.8 * weight, alpha=weight))
    ax.vlines(at, values - margins, values + margins, color=PALETTE[0], lw=weight)
    ax.scatter(at, values, s=22 * weight, color=PALETTE[0], edgecolors="white", lw=0.4 * weight, zorder=3)
