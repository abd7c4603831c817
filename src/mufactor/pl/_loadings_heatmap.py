from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._scverse.container import Data
from .._scverse.stored import Stored
from ._features import DrawnFeatures
from ._figure import (
    DIVERGING,
    Factors,
    check_positive,
    documented,
    finish,
    heatmap,
    heatmap_panel,
    inches,
    pick_factors,
)

MOST_ROWS = 60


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
) -> Any:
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
        How many features to take from each factor. By default up to ten, and fewer the more factors there are.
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
    chosen, features = pick_factors(stored.factor_names, factors), DrawnFeatures(stored, modality, gene_symbols)
    n_top = int(np.clip(MOST_ROWS // len(chosen), 1, 10)) if n_top is None else n_top
    check_positive(n_top=n_top)
    tops = [features.top(factor, n_top) for factor in chosen]
    rows = np.unique(np.concatenate(tops))
    if not len(rows):
        raise ValueError("These programs load on no feature of this modality. Choose another.")
    values = features.loadings[chosen][:, rows].T
    main = (np.abs(values) * np.column_stack([np.isin(rows, top) for top in tops])).argmax(axis=1)
    order = np.lexsort([-values[np.arange(len(rows)), main], main])
    rows, limit = rows[order], np.abs(values).max()
    table = pd.DataFrame(values[order], features.labels[rows], [stored.factor_names[k] for k in chosen])
    own = heatmap_panel(ax, table, (0.3 if len(chosen) <= 25 else 0.17, 0.15))
    heatmap(own, table, "Standardised loading", DIVERGING, (-limit, limit))
    if modality is None and len(features.modalities) > 1:
        own.barh(
            np.arange(len(rows)),
            0.02,
            1,
            -0.03,
            color=features.colors[rows],
            transform=own.get_yaxis_transform(),
            clip_on=False,
        )
        own.set(xlim=(-0.5, len(chosen) - 0.5), ylim=(len(rows) - 0.5, -0.5))
        own.tick_params(axis="y", pad=4 + 0.03 * 72 * inches(own)[0])
        features.legend([own], rows, on_figure=True)
    return finish(own, show=show, return_fig=return_fig, ax=ax)
