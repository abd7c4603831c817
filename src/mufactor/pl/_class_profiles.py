from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._scverse.classes import read_probabilities
from .._scverse.container import Data
from .._scverse.results import load_result
from .._scverse.stored import Stored
from ._figure import DIVERGING, Factors, documented, finish, heatmap, heatmap_panel, pick_factors

MOST_WITH_NUMBERS = 250


@documented
def class_profiles(
    data: Data,
    factors: Factors = None,
    *,
    key: str = "factor",
    key_added: str = "latent_classes",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot each latent class's mean on the factors, in a typical donor, with its share of the cells.

    A rare class can lie very far out, so the colours stop at the 95th percentile of the means' sizes.

    Parameters
    ----------
    {data}
    factors
        Names or numbers. By default all.
    {key}
    {key_added}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mf.tl.latent_classes(mdata, 3)
    >>> ax = mf.pl.class_profiles(mdata, show=False)
    """
    stored = Stored(data, key)
    shares = read_probabilities(stored, key_added).mean()
    table = (
        load_result(stored, "latent_classes", key_added)
        .value["means"]
        .T.iloc[:, pick_factors(stored.factor_names, factors)]
    )
    table = table.set_axis([f"{name} ({share:.{int(share < 0.1)}%})" for name, share in shares.items()])
    has_numbers = table.size <= MOST_WITH_NUMBERS and table.shape[1] <= 20
    texts = np.vectorize(lambda mean: f"{mean:z.1f}".replace("-", "−"))(table) if has_numbers else None
    limit = max(float(np.quantile(table.abs(), 0.95)), 1)
    own = heatmap_panel(ax, table, (0.4, 0.3) if has_numbers else (0.18, 0.2))
    heatmap(own, table, "Mean score", DIVERGING, (-limit, limit), texts)
    if (bar := own.images[-1].colorbar) is not None and table.abs().max(axis=None) > limit:
        bar.set_ticks([-limit, 0, limit], labels=[f"≤ −{limit:.1f}", "0", f"≥ {limit:.1f}"])
    return finish(own, show=show, return_fig=return_fig, ax=ax)
