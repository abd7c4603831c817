from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._scverse.container import Data
from .._scverse.stored import Stored
from ._figure import INK, colors, documented, finish, label, longest, name_ticks, panel
from ._groups import MOST_NAMES, patterns, read_groups, size_for


@documented
def overview(
    data: Data,
    groupby: str | None = None,
    *,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot which cells have which of the fitted modalities. Grey is missing.

    Parameters
    ----------
    {data}
    groupby
        An `obs` column to sort the cells by. By default the donors. Cells without a value come last.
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
    (title, groups), observed = read_groups(stored, groupby), stored.observed
    codes = np.where(groups.codes < 0, len(groups.categories), groups.codes.astype(np.intp))
    observed = observed[np.lexsort([patterns(observed)[0], codes])]
    modalities, names = stored.fit.schema.modalities, []
    height = size_for(groups.categories, height=0.55 * len(modalities) + 1.1)[1]
    own = panel(ax, (7 + longest(modality.name for modality in modalities), height))
    for row, (modality, color) in enumerate(zip(modalities, colors(len(modalities)), strict=True)):
        starts, stops = np.flatnonzero(np.diff(observed[:, row], prepend=False, append=False)).reshape(-1, 2).T
        own.barh(row, len(observed), 0.8, color="#E5E5E5")
        own.broken_barh(
            list(zip(starts, stops - starts, strict=True)),
            (row - 0.4, 0.8),
            color=color,
            lw=0,
            label=label(modality.name),
        )
        counts = f"{observed[:, row].sum():,} cells\n{len(modality.fitted):,} features"
        own.annotate(counts, (1.01, row), xycoords=("axes fraction", "data"), va="center", fontsize=8, color=INK)
        names.append(label(modality.name) if stored.container.is_multimodal else "")
    own.set_yticks(range(len(names)), names)
    own.set(
        xlim=(0, len(observed)), ylim=(len(names) - 0.5, -0.5), xlabel=f"Cells, by {label(title)}" if title else "Cells"
    )
    own.tick_params(axis="y", length=0)
    own.spines[:].set_visible(False)
    if title:
        _mark_groups(own, np.bincount(codes)[: len(groups.categories)], groups.categories, len(observed))
    return finish(own, show=show, return_fig=return_fig, ax=ax)


def _mark_groups(ax: Axes, sizes: np.ndarray, names: Any, n_cells: int) -> None:
    """Separate the groups, and name as many as have room."""
    stops = np.cumsum(sizes)
    centres, named = stops - sizes / 2, [0]
    if len(sizes) <= MOST_NAMES:
        ax.vlines(stops[stops < n_cells], *ax.get_ylim(), color="white", lw=1)
    for group in range(1, len(sizes)):
        if centres[group] - centres[named[-1]] > n_cells / 45:
            named.append(group)
    name_ticks(ax, "x", names[named], centres[named], room=np.diff(centres[named]).min(initial=n_cells) / n_cells)
