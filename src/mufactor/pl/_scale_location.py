from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes

from .._checks.residual_profiles import MEAN_ROOT_SIZE, profile
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._docs import documented
from ._figure import OnePanel, finish
from ._residuals import DrawnResiduals, expected_lines, fitted_bins, mean_entry
from ._text import label


@documented
def scale_location(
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
    """Plot the root of the residuals' size against the fitted values.

    If the model is right, its mean stays at 0.82. A rising curve is variance that grows with the mean, as when
    counts are fitted as Gaussian. Fitted values are as in :func:`residuals_vs_fitted`.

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
    >>> ax = mf.pl.scale_location(mdata, show=False)
    """
    sample = DrawnResiduals(
        Stored(data, key), modality=modality, features=features, gene_symbols=gene_symbols, max_cells=max_cells, rng=rng
    )
    plot_ax = sample.panel(ax)
    draw_scale_location(plot_ax, sample)
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)


def draw_scale_location(ax: Axes, sample: DrawnResiduals) -> None:
    for series in sample.series:
        root_size = np.sqrt(np.abs(series.residuals))
        sample.dots(ax, series, series.fitted, root_size)
        table = profile(series.fitted, root_size, fitted_bins(series), ())
        ax.plot(table["x"], table["mean"], color=series.color, lw=2, label=label(series.name))
    ax.set(ylabel="√|residual|", ylim=(0, None))
    sample.label_fitted(ax)
    expected_entry = expected_lines(ax, [MEAN_ROOT_SIZE])
    sample.annotate(ax, [mean_entry(), expected_entry])
