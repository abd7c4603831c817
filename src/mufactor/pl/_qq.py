from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from .._checks.residual_profiles import normal_quantiles
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._docs import documented
from ._figure import OnePanel, finish
from ._residuals import DrawnResiduals
from ._style import GREY
from ._text import label


@documented
def qq(
    data: Data,
    modality: str | None = None,
    *,
    features: str | Iterable[str] | None = None,
    max_cells: int | None = None,
    rng: int | np.random.Generator | None = 0,
    gene_symbols: str | None = None,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OnePanel:
    """Plot the quantiles of the leave-one-out residuals against those of the standard normal distribution.

    If the model is right, each point lies in its envelope at least 95% of the time. With many entries the envelope
    is narrow, so judge a departure by its size. Ends that bend away from the line are tails too heavy for the family.

    Parameters
    ----------
    {data}
    {residuals}
    {gene_symbols}
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> ax = mf.pl.qq(mdata, show=False)
    """
    sample = DrawnResiduals(
        Stored(data, key), modality=modality, features=features, gene_symbols=gene_symbols, max_cells=max_cells, rng=rng
    )
    plot_ax = sample.panel(ax)
    draw_qq(plot_ax, sample)
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)


def draw_qq(ax: Axes, sample: DrawnResiduals) -> None:
    for series in sample.series:
        table = normal_quantiles(series.residuals)
        ax.fill_between(table["expected"], table["low"], table["high"], color=series.color, alpha=0.2, lw=0)
        ax.plot(table["expected"], table["observed"], "o", ms=2.5, mew=0, color=series.color, label=label(series.name))
    ax.axline((0, 0), slope=1, color=GREY, lw=0.8, zorder=1.5)
    ax.set(xlabel="Standard normal quantile", ylabel="Residual quantile")
    sample.annotate(ax, [Patch(color=GREY, alpha=0.35, lw=0, label="95% envelope")])
