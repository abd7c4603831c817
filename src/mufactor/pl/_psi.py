from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes

from .._fit.estimates import Estimates
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._docs import documented
from ._features import DrawnFeatures
from ._figure import OnePanel, finish, panel
from ._style import GREY
from ._text import label, longest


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
) -> OnePanel:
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
    features = DrawnFeatures(stored, modality, gene_symbols)
    estimates = Estimates(stored.fit)
    modalities = np.unique(features.modality).tolist()
    if standardized:
        values = estimates.variance_explained["residual"].to_numpy()[features.places]
    else:
        values = estimates.psi[features.places]
        modalities = [index for index in modalities if stored.fit.schema.modalities[index].family().has_dispersion]
    if not modalities:
        raise ValueError("Poisson and Bernoulli features have no ψ. Use `standardized=True`.")

    legend_width = 0.5 + longest(features.modalities) if len(features.modalities) > 1 else 0
    plot_ax = panel(ax, (4.4 + legend_width, 3.6))
    percentiles = np.full(len(values), np.nan)
    for index in modalities:
        ranked = _lowest_first(values, features.modality == index)
        percentiles[ranked] = 100 * (np.arange(len(ranked)) + 0.5) / len(ranked)
        plot_ax.plot(
            percentiles[ranked],
            values[ranked],
            "o",
            label=label(features.modalities[index]),
            color=features.palette[index],
            ms=3 if len(ranked) > 50 else 5,
            mew=0,
        )
    if standardized:
        plot_ax.set(ylabel="Residual share of variance", ylim=(-0.02, 1.02))
    else:
        plot_ax.set(ylabel="ψ", yscale="log")
    plot_ax.set(xlabel="Features of a modality, ranked (%)", xlim=(-3, 103))

    drawn = _lowest_first(values, np.isin(features.modality, modalities))
    lowest = drawn[: max(n_labels, 0)]
    _name_points(plot_ax, features.labels[lowest], percentiles[lowest], values[lowest])
    features.legend(plot_ax, drawn, on_figure=False)
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)


def _lowest_first(values: np.ndarray, is_wanted: np.ndarray) -> np.ndarray:
    wanted = np.flatnonzero(is_wanted)
    return wanted[np.argsort(values[wanted], kind="stable")]


def _name_points(ax: Axes, names: Iterable[str], x: np.ndarray, y: np.ndarray) -> None:
    """Stack the names where rising curves leave room, since the points crowd together."""
    step = min(0.065, 0.9 / max(len(x), 1))
    line = {"arrowstyle": "-", "color": GREY, "lw": 0.5, "relpos": (0, 0.5), "shrinkB": 2}
    box = {"facecolor": "white", "alpha": 0.8, "lw": 0, "pad": 0.5}
    for index, name in enumerate(names):
        ax.annotate(
            label(name, 20),
            xy=(x[index], y[index]),
            xytext=(0.6, 0.04 + step * index),
            textcoords="axes fraction",
            va="center",
            fontsize=8,
            arrowprops=line,
            bbox=box,
        )
