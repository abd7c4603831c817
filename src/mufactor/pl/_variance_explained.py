from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .. import get
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._figure import INK, colors, documented, finish, label, longest, panel

LONGEST_BAR = 0.66
"""As a share of a modality's column, which also holds the bar's number."""


@documented
def variance_explained(
    data: Data, *, key: str = "factor", ax: Axes | None = None, show: bool | None = None, return_fig: bool = False
) -> Any:
    """Plot the share of each modality's variance that each factor, and each other term, accounts for.

    The numbers are those of :func:`mufactor.get.variance_explained`, in per cent. All bars have one scale. The
    factors' total and the other terms have no bar, since they would dwarf a single factor.

    Parameters
    ----------
    {data}
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> ax = mf.pl.variance_explained(mdata, show=False)
    """
    stored, table = Stored(data, key), 100 * get.variance_explained(data, key=key).T
    n_factors, names = len(stored.factor_names), list(table)
    if not stored.fit.has_donors:
        table = table.drop("donors")
    table = pd.concat([table[:n_factors], table[:n_factors].sum().to_frame("all factors").T, table[n_factors:]])
    rows = np.arange(len(table)) + 0.5 * (np.arange(len(table)) >= n_factors)
    lengths = table.to_numpy() * LONGEST_BAR / table[:n_factors].to_numpy().max()
    lengths[n_factors:] = 0

    column = max(1.5, longest(names) + 0.3)
    own = panel(ax, (max(column * len(names), 2.8) + longest(table.index) + 0.3, 0.21 * len(table) + 0.9))
    for left, (name, color) in enumerate(zip(names, colors(len(names)), strict=True)):
        own.barh(rows[:n_factors], lengths[:n_factors, left], 0.72, left, color=color, label=label(name))
        own.axvline(left, color=INK, lw=0.6)
        for row, length, share in zip(rows, lengths[:, left], table[name], strict=True):
            text = f"{share:.{1 if abs(share) >= 1 else 2}f}".replace("-", "−")
            own.text(left + length + 0.025, row, text, va="center_baseline", fontsize=8, in_layout=False)
    own.set_yticks(rows, [label(name) for name in table.index], fontsize=9)
    named = names if stored.container.is_multimodal else []
    own.set_xticks(range(len(named)), [label(name) for name in named], ha="left")
    own.tick_params(length=0, labeltop=True, labelbottom=False)
    own.spines[:].set_visible(False)
    own.grid(False)
    own.set(xlim=(-0.01, len(names) - 0.05), ylim=(rows[-1] + 0.6, -0.6), xlabel="Variance explained (%)")
    return finish(own, show=show, return_fig=return_fig, ax=ax)
