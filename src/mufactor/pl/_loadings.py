from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from .._fit.estimates import Estimates
from .._scverse.container import Data
from .._scverse.results import load_result, result_names
from .._scverse.stored import Stored
from ._features import DrawnFeatures
from ._figure import (
    INK,
    Factors,
    check_positive,
    documented,
    finish,
    label,
    longest,
    name_ticks,
    one_or_all,
    panels_for,
    pick_factors,
)


@documented
def loadings(
    data: Data,
    factors: Factors = None,
    *,
    modality: str | None = None,
    n_top: int = 10,
    gene_symbols: str | None = None,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot the features with the largest standardised loadings, of either sign, in a panel for each factor.

    After :func:`mufactor.tl.uncertainty` they have 95% intervals.

    Parameters
    ----------
    {data}
    factors
        Names, or numbers such as `3` for `"Factor3"`. By default the first eight, or the first if `ax` is given.
    modality
        One modality. By default all compete, each in its own colour.
    n_top
        How many features to show for each factor.
    {gene_symbols}
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> axes = mf.pl.loadings(mdata, [1, 2], modality="adt", show=False)
    """
    check_positive(n_top=n_top)
    stored = Stored(data, key)
    chosen = pick_factors(stored.factor_names, factors, 8 if ax is None else 1)
    features = DrawnFeatures(stored, modality, gene_symbols)
    values, margins = features.loadings, _margins(stored, features)
    tops = [features.top(factor, n_top) for factor in chosen]
    tops = [top[np.argsort(-values[factor, top], kind="stable")] for factor, top in zip(chosen, tops, strict=True)]

    n_rows = max(map(len, tops))
    size = 1.9 + longest(["", *features.labels[np.concatenate(tops)]]), 0.18 * n_rows + 1.0
    axes = panels_for(len(chosen), ax, 4 if len(chosen) != 9 else 3, size)
    for own, factor, top in zip(axes, chosen, tops, strict=True):
        rows = np.arange(len(top))
        own.barh(rows, values[factor, top], 0.7, color=features.colors[top])
        own.axvline(0, color=INK, lw=0.8)
        if margins is not None:
            own.errorbar(values[factor, top], rows, xerr=margins[factor, top], fmt="none", color="black", lw=1)
        name_ticks(own, "y", features.labels[top])
        own.tick_params(axis="y", length=0)
        own.locator_params(axis="x", nbins=3)
        own.spines["left"].set_visible(False)
        own.set_ylim(max(n_rows, 1) - 0.4, -0.6)
        own.set_title(label(stored.factor_names[factor]), fontsize=11)
        own.set_xlabel("Standardised loading" + ("" if margins is None else ", 95% CI"), fontsize=9)
    features.legend(axes, np.concatenate(tops), on_figure=ax is None)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _margins(stored: Stored, features: DrawnFeatures) -> np.ndarray | None:
    """Find half the width of each standardised loading's 95% interval, from the latest standard errors."""
    names = result_names(stored, "uncertainty")
    if not names:
        return None
    fit = stored.fit
    slot = stored.keys.errors(names[-1]).loadings
    errors = np.full((len(fit.features.input_names), fit.n_factors), np.nan)
    for modality, places in stored.places.items():
        varm = stored.container.modalities[modality].varm
        if slot in varm:
            errors[places[places >= 0]] = np.asarray(varm[slot])[places >= 0]
    standardised = errors[fit.features.fitted] / np.sqrt(Estimates(fit).total_variance)[:, None]
    df = load_result(stored, "uncertainty", names[-1]).value["df"]
    return stats.t.ppf(0.975, df) * standardised[features.places].T
