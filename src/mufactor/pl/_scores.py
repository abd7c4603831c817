from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from .._checks.residual_profiles import by_group
from .._checks.score_summaries import densities
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._figure import INK, PALETTE, Factors, documented, finish, label, one_or_all, panels_for, pick_factors
from ._groups import name_groups, ranges, read_groups, size_for

MOST_VIOLINS = 50
FEWEST_FOR_VIOLIN = 10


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
) -> Any:
    """Plot the cells' scores by group, in a panel for each factor.

    Each group has its median, central half and central 95%, and a violin where there are at most 50 groups. Orange
    dots are the donors' means within the group: they, and not the cells, are the replicates. To test a difference,
    use :func:`mufactor.tl.associate`.

    Parameters
    ----------
    {data}
    groupby
        An `obs` column. By default the donors.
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
    chosen, values = pick_factors(stored.factor_names, factors, 6 if ax is None else 1), stored.scores
    title, groups = read_groups(stored, groupby)
    codes, names = groups.codes.astype(np.intp), groups.categories
    donor_means = _donor_means(stored, title, codes, values[:, chosen])
    width, height = size_for(names, height=2.4)
    n_columns = int(np.clip(12 // width, 1, 3))
    axes = panels_for(len(chosen), ax, n_columns, (width, height if len(chosen) <= n_columns else 0.8 + height / 2))
    for index, (own, factor) in enumerate(zip(axes, chosen, strict=True)):
        table = by_group(codes, values[:, factor])
        if len(names) <= MOST_VIOLINS:
            _violins(own, densities(codes, values[:, factor], len(names)), table["n"])
        ranges(own, table.index, table, INK, 40 + len(names))
        if donor_means is not None:
            at = donor_means.index.get_level_values(0) + 0.2 + np.resize([-0.04, 0.04, 0], len(donor_means))
            own.scatter(at, donor_means[index], s=10, color=PALETTE[1], lw=0, zorder=3, label="donor means")
        own.set_ylabel(label(stored.factor_names[factor]))
        is_lowest = index >= len(chosen) - n_columns
        name_groups(own, names, is_named=is_lowest)
        own.set_xlabel(label(title, 40) if is_lowest else "")
    if donor_means is not None:
        axes[0].legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=8, borderpad=0, handletextpad=0)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _donor_means(stored: Stored, groupby: str, groups: np.ndarray, values: np.ndarray) -> pd.DataFrame | None:
    """Average each donor's cells in each group, unless that is the group's own mean or a single cell."""
    donors = stored.donors if stored.fit.has_donors else None
    if donors is None or groupby == stored.origin.donor_key:
        return None
    return pd.DataFrame(values[groups >= 0]).groupby([groups[groups >= 0], donors.codes[groups >= 0]]).mean()


def _violins(ax: Axes, curves: list[pd.Series], sizes: pd.Series) -> None:
    outlines = [
        np.column_stack([group + 0.42 * np.r_[curve, -curve.to_numpy()[::-1]], np.r_[curve.index, curve.index[::-1]]])
        for group, curve in enumerate(curves)
        if sizes[group] >= FEWEST_FOR_VIOLIN
    ]
    ax.add_collection(PolyCollection(outlines, facecolor=PALETTE[5], alpha=0.55, lw=0))
