from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._checks.residual_profiles import MEAN_ROOT_SIZE, profile
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._figure import documented, finish, label
from ._residuals import Residuals, expected_lines, fitted_bins, trend_legend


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
) -> Any:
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
    sample = Residuals(Stored(data, key), modality, features, gene_symbols, max_cells, rng)
    return finish(draw(sample.panel(ax), sample), show=show, return_fig=return_fig, ax=ax)


def draw(ax: Axes, sample: Residuals) -> Axes:
    for series in sample.series:
        size = np.sqrt(np.abs(series.residuals))
        sample.dots(ax, series, series.fitted, size)
        table = profile(series.fitted, size, fitted_bins(series), ())
        ax.plot(table["x"], table["mean"], color=series.color, lw=2, label=label(series.name))
    ax.set(ylabel="√|residual|", ylim=(0, None))
    sample.label_fitted(ax)
    sample.annotate(ax, [trend_legend()[0], expected_lines(ax, [MEAN_ROOT_SIZE])])
    return ax
