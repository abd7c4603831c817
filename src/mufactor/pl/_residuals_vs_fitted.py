from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes

from .._scverse.container import Data
from .._scverse.stored import Stored
from ._docs import documented
from ._figure import OnePanel, finish
from ._residuals import DrawnResiduals, expected_lines, fitted_bins, trend_entries


@documented
def residuals_vs_fitted(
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
    """Plot leave-one-out residuals against what the other entries predict.

    If the model is right, their mean stays at 0 and their central 95% at ±1.96. A curve means that features don't
    follow the factors linearly, and a funnel that the variance is wrong. Pooled features' fitted values are on the
    link's scale and standardised, and those of named `features` are in the data's units.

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
    >>> ax = mf.pl.residuals_vs_fitted(mdata, features="adt1", show=False)
    """
    sample = DrawnResiduals(
        Stored(data, key), modality=modality, features=features, gene_symbols=gene_symbols, max_cells=max_cells, rng=rng
    )
    plot_ax = sample.panel(ax)
    draw_against_fitted(plot_ax, sample)
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)


def draw_against_fitted(ax: Axes, sample: DrawnResiduals) -> None:
    for series in sample.series:
        sample.trend(ax, series, series.fitted, fitted_bins(series))
    ax.set_ylabel("Residual")
    sample.label_fitted(ax)
    expected_entry = expected_lines(ax)
    sample.annotate(ax, [*trend_entries(), expected_entry])
