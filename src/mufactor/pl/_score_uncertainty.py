from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from .._checks.residual_profiles import by_group
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._arguments import Factors, pick_factors
from ._docs import documented
from ._figure import OnePanel, finish, panel
from ._groups import dodge, name_groups, patterns, ranges, size_for
from ._style import colors
from ._text import label, longest, note, side_legend, swatch

MOST_KINDS = 5


@documented
def score_uncertainty(
    data: Data,
    factors: Factors = None,
    *,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OnePanel:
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
    names = [stored.factor_names[factor] for factor in chosen]
    deviations = np.sqrt(stored.variances[:, chosen])
    kind_of_cell, kinds = _kinds_of_cell(stored)
    has_legend = len(kinds) > 1

    width, height = size_for(names, len(kinds))
    legend_width = 0.5 + longest(kinds) if has_legend else 0
    plot_ax = panel(ax, (max(width, 3.6) + legend_width, height))
    handles = []
    for index, color in enumerate(colors(len(kinds))):
        table = by_group(np.arange(len(names)), deviations[kind_of_cell == index])
        at = table.index + dodge(index, len(kinds))
        ranges(plot_ax, at, table, color, n_marks=len(kinds) * len(names), name=label(kinds[index]))
        handles.append(swatch(kinds[index], color))
    name_groups(plot_ax, names)
    _, top = plot_ax.get_ylim()
    plot_ax.set(ylabel="Posterior s.d. of a cell's score", ylim=(0, max(1, top)))
    note(plot_ax, "central 50% and 95% of cells")
    if has_legend:
        side_legend(plot_ax, handles, title="Cells with")
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)


def _kinds_of_cell(stored: Stored) -> tuple[np.ndarray, list[str]]:
    """Give each cell a code for its modalities, and name the codes. The rarest combinations share one."""
    modalities = np.array(stored.fit.modality_names)
    combinations = patterns(stored.observed)
    kinds = [_describe(modalities, has) for has in stored.observed[combinations.first_row]]
    if len(kinds) <= MOST_KINDS:
        return combinations.of_row, kinds
    last = MOST_KINDS - 1
    return np.minimum(combinations.of_row, last), [*kinds[:last], "other combinations"]


def _describe(modalities: np.ndarray, has: np.ndarray) -> str:
    """Name a combination in the shorter way."""
    if has.all():
        return "all modalities"
    if not has.any():
        return "no modality"
    if has.mean() <= 0.5:
        return " + ".join(modalities[has]) + " only"
    return "no " + " or ".join(modalities[~has])
