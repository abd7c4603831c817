from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._checks.residual_profiles import by_group
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._figure import (
    Factors,
    colors,
    documented,
    finish,
    label,
    longest,
    note,
    panel,
    pick_factors,
    side_legend,
    swatches,
)
from ._groups import dodge, name_groups, patterns, ranges, size_for

MOST_PATTERNS = 5


@documented
def score_uncertainty(
    data: Data,
    factors: Factors = None,
    *,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot the posterior standard deviation of the cells' scores on each factor, by the modalities that cells have.

    Scores vary by 1 within a donor, so a factor near 1 says nothing about single cells, though donors' means may
    still be precise. Marks are the median, the central half and the central 95% of cells.

    Parameters
    ----------
    {data}
    factors
        Names, or numbers such as `3` for `"Factor3"`. By default all.
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> ax = mf.pl.score_uncertainty(mdata, show=False)
    """
    stored = Stored(data, key)
    chosen = pick_factors(stored.factor_names, factors)
    names, deviations = [stored.factor_names[k] for k in chosen], np.sqrt(stored.variances[:, chosen])
    codes, kinds = _kinds_of_cell(stored)
    width, height = size_for(names, len(kinds))
    own = panel(ax, (max(width, 3.6) + (0.5 + longest(kinds)) * (len(kinds) > 1), height))
    for index, (kind, color) in enumerate(zip(kinds, colors(len(kinds)), strict=True)):
        table = by_group(np.arange(len(names)), deviations[codes == index])
        ranges(own, table.index + dodge(index, len(kinds)), table, color, len(kinds) * len(names), label(kind))
    name_groups(own, names)
    own.set(ylabel="Posterior s.d. of a cell's score", ylim=(0, max(1, own.get_ylim()[1])))
    note(own, "central 50% and 95% of cells")
    if len(kinds) > 1:
        side_legend(own, swatches(kinds, colors(len(kinds))), "Cells with")
    return finish(own, show=show, return_fig=return_fig, ax=ax)


def _kinds_of_cell(stored: Stored) -> tuple[np.ndarray, list[str]]:
    """Group cells by their modalities. The rarest combinations share a group."""
    observed, modalities = stored.observed, np.array(stored.fit.modality_names)
    codes, first = patterns(observed)
    kinds = [_describe(modalities, row) for row in observed[first]]
    if len(kinds) > MOST_PATTERNS:
        return np.minimum(codes, MOST_PATTERNS - 1), [*kinds[: MOST_PATTERNS - 1], "other combinations"]
    return codes, kinds


def _describe(modalities: np.ndarray, has: np.ndarray) -> str:
    """Name a combination in the shorter way."""
    if has.all() or not has.any():
        return "all modalities" if has.all() else "no modality"
    return " + ".join(modalities[has]) + " only" if has.mean() <= 0.5 else "no " + " or ".join(modalities[~has])
