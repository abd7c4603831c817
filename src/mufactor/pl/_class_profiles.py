from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from .._scverse.classes import read_probabilities
from .._scverse.container import Data
from .._scverse.results import load_result
from .._scverse.stored import Stored
from ._arguments import Factors, pick_factors
from ._docs import documented
from ._figure import OnePanel, finish
from ._heatmap import heatmap, heatmap_panel, numbers_in
from ._style import DIVERGING

MOST_NUMBERS = 250
MOST_FACTORS_WITH_NUMBERS = 20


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
) -> OnePanel:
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
    means = load_result(stored, "latent_classes", key_added).value["means"]
    chosen = pick_factors(stored.factor_names, factors)
    table = means.iloc[chosen].T.set_axis([_with_share(name, share) for name, share in shares.items()])

    sizes = np.abs(table.to_numpy())
    limit = max(float(np.quantile(sizes, 0.95)), 1)
    has_numbers = table.size <= MOST_NUMBERS and len(chosen) <= MOST_FACTORS_WITH_NUMBERS
    texts = numbers_in(table, decimals=1) if has_numbers else None
    plot_ax = heatmap_panel(ax, table, (0.4, 0.3) if has_numbers else (0.18, 0.2))
    bar = heatmap(plot_ax, table, "Mean score", DIVERGING, (-limit, limit), texts)
    if sizes.max() > limit:
        bar.set_ticks([-limit, 0, limit], labels=[f"≤ −{limit:.1f}", "0", f"≥ {limit:.1f}"])
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)


def _with_share(name: str, share: float) -> str:
    return f"{name} ({share:.1%})" if share < 0.1 else f"{name} ({share:.0%})"
