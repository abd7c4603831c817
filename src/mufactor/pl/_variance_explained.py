from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .. import get
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._docs import documented
from ._figure import OnePanel, finish, panel
from ._style import INK, colors
from ._text import label, longest, number

LONGEST_BAR = 0.66
"""As a share of a modality's column, which also holds the bar's number."""


@documented
def variance_explained(
    data: Data, *, key: str = "factor", ax: Axes | None = None, show: bool | None = None, return_fig: bool = False
) -> OnePanel:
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
    stored = Stored(data, key)
    n_factors = stored.fit.n_factors
    percents = 100 * get.variance_explained(data, key=key).T
    if not stored.fit.has_donors:
        percents = percents.drop("donors")
    of_factors = percents[:n_factors]
    total = of_factors.sum().to_frame("all factors").T
    table = pd.concat([of_factors, total, percents[n_factors:]])
    modalities = list(table.columns)

    # Half a row sets the factors apart from the rest.
    rows = np.arange(len(table), dtype=float)
    rows[n_factors:] += 0.5
    lengths = np.zeros(table.shape)
    lengths[:n_factors] = of_factors.to_numpy() * LONGEST_BAR / of_factors.to_numpy().max()

    column_width = max(1.5, longest(modalities) + 0.3)
    width = max(column_width * len(modalities), 2.8) + longest(table.index) + 0.3
    plot_ax = panel(ax, (width, 0.21 * len(table) + 0.9))
    for column, color in enumerate(colors(len(modalities))):
        name = modalities[column]
        bars = lengths[:n_factors, column]
        plot_ax.barh(rows[:n_factors], bars, height=0.72, left=column, color=color, label=label(name))
        plot_ax.axvline(column, color=INK, lw=0.6)
        for row, length, percent in zip(rows, lengths[:, column], table[name], strict=True):
            text = number(percent, ".1f" if abs(percent) >= 1 else ".2f")
            plot_ax.text(column + length + 0.025, row, text, va="center_baseline", fontsize=8, in_layout=False)

    plot_ax.set_yticks(rows, [label(name) for name in table.index], fontsize=9)
    headings = [label(name) for name in modalities] if stored.names_modalities else []
    plot_ax.set_xticks(range(len(headings)), headings, ha="left")
    plot_ax.tick_params(length=0, labeltop=True, labelbottom=False)
    plot_ax.spines[:].set_visible(False)
    plot_ax.grid(False)
    plot_ax.set(xlim=(-0.01, len(modalities) - 0.05), ylim=(rows[-1] + 0.6, -0.6), xlabel="Variance explained (%)")
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)
