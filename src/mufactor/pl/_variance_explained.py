from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from .. import get
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._docs import documented
from ._figure import OnePanel, finish, panel
from ._noise import BELOW_NOISE, PALE, is_below_noise
from ._style import GREY, INK, colors
from ._text import label, longest, number

LONGEST_BAR = 0.66
"""As a share of a modality's column, which also holds the bar's number."""


@documented
def variance_explained(
    data: Data, *, key: str = "factor", ax: Axes | None = None, show: bool | None = None, return_fig: bool = False
) -> OnePanel:
    """Plot the share of each modality's variance that each factor, and each other term, accounts for.

    The numbers are those of :func:`mufactor.get.variance_explained`, in per cent. All bars have one scale. The
    factors' total and the other terms have no bar, since they would dwarf a single factor. The total includes
    `shared`, what correlated factors explain jointly, which is negative where they cancel. Factors below the noise
    are pale.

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
    in_total, total_name, others = _split(percents, n_factors)
    table = pd.concat([in_total, in_total.sum().to_frame(total_name).T, others])
    modalities = list(table.columns)
    is_noise = is_below_noise(stored.fit)

    # Half a row sets the total apart from its parts.
    rows = np.arange(len(table), dtype=float)
    rows[len(in_total) :] += 0.5
    lengths = np.zeros(table.shape)
    lengths[:n_factors] = of_factors.to_numpy() * LONGEST_BAR / of_factors.to_numpy().max()

    column_width = max(1.5, longest(modalities) + 0.3)
    width = max(column_width * len(modalities), 2.8) + longest(table.index) + 0.3
    plot_ax = panel(ax, (width, 0.21 * len(table) + 0.9))
    for column, color in enumerate(colors(len(modalities))):
        name = modalities[column]
        bars = lengths[:n_factors, column]
        fills = [to_rgba(color, PALE if is_pale else 1) for is_pale in is_noise]
        plot_ax.barh(rows[:n_factors], bars, height=0.72, left=column, color=fills, label=label(name))
        plot_ax.axvline(column, color=INK, lw=0.6)
        for row, length, percent in zip(rows, lengths[:, column], table[name], strict=True):
            text = number(percent, ".1f" if abs(percent) >= 0.995 else "z.2f")
            plot_ax.text(column + length + 0.025, row, text, va="center_baseline", fontsize=8, in_layout=False)

    plot_ax.set_yticks(rows, [label(name) for name in table.index], fontsize=9)
    for factor in np.flatnonzero(is_noise):
        plot_ax.get_yticklabels()[factor].set_color(GREY)
    headings = [label(name) for name in modalities] if stored.names_modalities else []
    plot_ax.set_xticks(range(len(headings)), headings, ha="left")
    plot_ax.tick_params(length=0, labeltop=True, labelbottom=False)
    plot_ax.spines[:].set_visible(False)
    plot_ax.grid(False)
    plot_ax.set(xlim=(-0.01, len(modalities) - 0.05), ylim=(rows[-1] + 0.6, -0.6))
    plot_ax.set_xlabel("Variance explained (%)" + (f"\nPale: {BELOW_NOISE}" if is_noise.any() else ""))
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)


def _split(percents: pd.DataFrame, n_factors: int) -> tuple[pd.DataFrame, str, pd.DataFrame]:
    """Give the rows that add up to the factors' total, that total's name, and the other rows."""
    of_factors = percents[:n_factors]
    others = percents[n_factors:]
    if "shared" not in others.index:
        return of_factors, "all factors", others
    if {"covariates", "latent_covariates"} <= set(others.index):
        # Then `shared` also holds what these two explain jointly.
        return of_factors, "sum of factors", others
    return pd.concat([of_factors, others.loc[["shared"]]]), "all factors", others.drop("shared")
