from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._fit.estimates import Estimates
from .._model.families import FAMILIES
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._features import DrawnFeatures
from ._figure import GREY, documented, finish, label, longest, panel


@documented
def psi(
    data: Data,
    modality: str | None = None,
    *,
    standardized: bool = True,
    n_labels: int = 5,
    gene_symbols: str | None = None,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot each feature's residual variance in rank order, and name the lowest.

    A feature far below the rest, and near zero, has a factor to itself or a near copy among the other features.

    Parameters
    ----------
    {data}
    modality
        One modality. By default all, each in its own colour.
    standardized
        Whether to draw the residual's share of the feature's variance, which every family has and which is on the
        link's scale for counts and binary data. Otherwise it is ψ as in `var`: a variance in the data's units, or
        the negative binomial's α. Poisson and Bernoulli features have none.
    n_labels
        How many of the lowest features to name.
    {gene_symbols}
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> ax = mf.pl.psi(mdata, show=False)
    """
    stored = Stored(data, key)
    estimates, features = Estimates(stored.fit), DrawnFeatures(stored, modality, gene_symbols)
    values = estimates.variance_explained["residual"].to_numpy() if standardized else estimates.psi
    values, ranks = values[features.places], np.full(len(features.places), np.nan)
    families = [FAMILIES[estimates.likelihoods[name]] for name in features.modalities]
    owners = [owner for owner in np.unique(features.owners) if standardized or families[owner].has_dispersion]
    if not owners:
        raise ValueError("Poisson and Bernoulli features have no ψ. Use `standardized=True`.")

    own = panel(ax, (4.4 + (len(features.modalities) > 1) * (0.5 + longest(features.modalities)), 3.6))
    for owner in owners:
        order = np.flatnonzero(features.owners == owner)
        order = order[np.argsort(values[order], kind="stable")]
        ranks[order] = 100 * (np.arange(len(order)) + 0.5) / len(order)
        style: dict[str, Any] = {"color": features.palette[owner], "ms": 3 if len(order) > 50 else 5, "mew": 0}
        own.plot(ranks[order], values[order], "o", label=label(features.modalities[owner]), **style)
    if standardized:
        own.set(ylabel="Residual share of variance", ylim=(-0.02, 1.02))
    else:
        own.set(ylabel="ψ", yscale="log")
    own.set(xlabel="Features of a modality, ranked (%)", xlim=(-3, 103))
    drawn = np.flatnonzero(~np.isnan(ranks))
    lowest = drawn[np.argsort(values[drawn], kind="stable")][: max(n_labels, 0)]
    _name_points(own, features.labels[lowest], ranks[lowest], values[lowest])
    features.legend([own], drawn, on_figure=False)
    return finish(own, show=show, return_fig=return_fig, ax=ax)


def _name_points(ax: Axes, names: Iterable[str], x: np.ndarray, y: np.ndarray) -> None:
    """Stack the names where rising curves leave room, since the points crowd together."""
    step = min(0.065, 0.9 / max(len(x), 1))
    line = {"arrowstyle": "-", "color": GREY, "lw": 0.5, "relpos": (0, 0.5), "shrinkB": 2}
    box = {"facecolor": "white", "alpha": 0.8, "lw": 0, "pad": 0.5}
    for index, name in enumerate(names):
        place = 0.6, 0.04 + step * index
        ax.annotate(
            label(name, 20),
            (x[index], y[index]),
            place,
            textcoords="axes fraction",
            va="center",
            fontsize=8,
            arrowprops=line,
            bbox=box,
        )
