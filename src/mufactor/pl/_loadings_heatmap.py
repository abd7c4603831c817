from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._scverse.container import Data
from .._scverse.stored import Stored
from ._arguments import Factors, check_positive, pick_factors
from ._docs import documented
from ._features import DrawnFeatures
from ._figure import OnePanel, finish, width_of
from ._heatmap import heatmap, heatmap_panel
from ._style import DIVERGING

MOST_ROWS = 60
POINTS_PER_INCH = 72
# The strip of modalities, in shares of the panel's width.
STRIP_WIDTH = 0.02
STRIP_OFFSET = 0.03


@documented
def loadings_heatmap(
    data: Data,
    factors: Factors = None,
    *,
    modality: str | None = None,
    n_top: int | None = None,
    gene_symbols: str | None = None,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OnePanel:
    """Plot the standardised loadings of each factor's top features on all the chosen factors.

    Features are grouped by the factor that chose them, and a strip on the left shows their modality.

    Parameters
    ----------
    {data}
    factors
        Names, or numbers such as `3` for `"Factor3"`. By default all.
    modality
        One modality. By default all compete.
    n_top
        How many features to take from each factor. By default two to ten: the more factors, the fewer.
    {gene_symbols}
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> ax = mf.pl.loadings_heatmap(mdata, show=False)
    """
    stored = Stored(data, key)
    chosen = pick_factors(stored.factor_names, factors)
    features = DrawnFeatures(stored, modality, gene_symbols)
    if n_top is None:
        n_top = int(np.clip(MOST_ROWS // len(chosen), 2, 10))
    check_positive(n_top=n_top)
    rows = _top_features_by_factor(features, chosen, n_top)
    values = features.loadings[chosen][:, rows].T
    names = [stored.factor_names[factor] for factor in chosen]
    table = pd.DataFrame(values, index=features.labels[rows], columns=names)

    limit = np.abs(values).max()
    plot_ax = heatmap_panel(ax, table, (0.3 if len(chosen) <= 25 else 0.17, 0.15))
    heatmap(plot_ax, table, "Standardised loading", DIVERGING, (-limit, limit))
    if modality is None and len(features.modalities) > 1:
        _draw_strip(plot_ax, features.colors[rows], n_columns=len(chosen))
        features.legend(plot_ax, rows, on_figure=True)
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)


def _top_features_by_factor(features: DrawnFeatures, chosen: list[int], n_top: int) -> np.ndarray:
    """List each top feature once, under the strongest factor that chose it, and from the most positive loading."""
    tops = [features.top(factor, n_top) for factor in chosen]
    rows = np.unique(np.concatenate(tops))
    if not len(rows):
        raise ValueError("These programs load on no feature of this modality. Choose another.")
    values = features.loadings[chosen][:, rows].T
    is_top = np.column_stack([np.isin(rows, top) for top in tops])
    main_factor = np.where(is_top, np.abs(values), 0).argmax(axis=1)
    main_loading = values[np.arange(len(rows)), main_factor]
    return rows[np.lexsort([-main_loading, main_factor])]


def _draw_strip(ax: Axes, colors: np.ndarray, n_columns: int) -> None:
    """Put `colors`, (rows, RGBA), between the rows and their names."""
    ax.barh(
        np.arange(len(colors)),
        width=STRIP_WIDTH,
        height=1,
        left=-STRIP_OFFSET,
        color=colors,
        transform=ax.get_yaxis_transform(),
        clip_on=False,
    )
    ax.set(xlim=(-0.5, n_columns - 0.5), ylim=(len(colors) - 0.5, -0.5))
    ax.tick_params(axis="y", pad=4 + STRIP_OFFSET * POINTS_PER_INCH * width_of(ax))
