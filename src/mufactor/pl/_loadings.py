from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from scipy import stats

from .._fit.estimates import Estimates
from .._scverse.container import Data
from .._scverse.results import current_results, load_result
from .._scverse.stored import Stored
from ._arguments import Factors, check_positive, pick_factors
from ._docs import documented
from ._features import DrawnFeatures
from ._figure import OneOrMorePanels, columns_for, factor_panels, finish, one_or_all
from ._noise import BELOW_NOISE, PALE, SURE_SIGN, has_unsure_sign, is_below_noise
from ._style import INK
from ._text import label, longest, name_ticks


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
) -> OneOrMorePanels:
    """Plot the features with the largest standardised loadings, of either sign, in a panel for each factor.

    A bar is pale if its sign is less than 95% sure. After :func:`mufactor.tl.uncertainty` bars have 95% intervals.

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
    chosen = pick_factors(stored.factor_names, factors, default=8 if ax is None else 1)
    features = DrawnFeatures(stored, modality, gene_symbols)
    margins = _margins(stored, features)
    tops = [_most_positive_first(features, factor, n_top) for factor in chosen]
    shown = np.concatenate(tops)
    is_noise = is_below_noise(stored.fit)
    is_unsure = has_unsure_sign(stored.fit)[features.places].T
    quantity = "Standardised loading" if margins is None else "Standardised loading, 95% CI"

    n_rows = max(len(top) for top in tops)
    width = 1.9 + longest(features.labels[shown])
    height = 0.18 * n_rows + 1.0
    axes = factor_panels(len(chosen), ax, columns_for(len(chosen)), (width, height))
    for factor_ax, factor, top in zip(axes, chosen, tops, strict=True):
        rows = np.arange(len(top))
        values = features.loadings[factor, top]
        is_pale = is_unsure[factor, top]
        fills = to_rgba_array(features.colors[top], alpha=np.where(is_pale, PALE, 1))
        factor_ax.barh(rows, values, height=0.7, color=fills)
        factor_ax.axvline(0, color=INK, lw=0.8)
        if margins is not None:
            factor_ax.errorbar(values, rows, xerr=margins[factor, top], fmt="none", color="black", lw=1)
        name_ticks(factor_ax, "y", features.labels[top])
        factor_ax.tick_params(axis="y", length=0)
        factor_ax.locator_params(axis="x", nbins=3)
        factor_ax.spines["left"].set_visible(False)
        factor_ax.set_ylim(max(n_rows, 1) - 0.4, -0.6)
        name = label(stored.factor_names[factor])
        factor_ax.set_title(f"{name}\n({BELOW_NOISE})" if is_noise[factor] else name, fontsize=11)
        key_to_pale = f"\nPale: sign under {SURE_SIGN:.0%} sure" if is_pale.any() else ""
        factor_ax.set_xlabel(quantity + key_to_pale, fontsize=9)
    features.legend(axes[0], shown, on_figure=ax is None)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _most_positive_first(features: DrawnFeatures, factor: int, n_top: int) -> np.ndarray:
    top = features.top(factor, n_top)
    return top[np.argsort(-features.loadings[factor, top], kind="stable")]


def _margins(stored: Stored, features: DrawnFeatures) -> np.ndarray | None:
    """Find half the width of each standardised loading's 95% interval, (factors, features), from the latest errors."""
    names = current_results(stored, "uncertainty")
    if not names:
        return None
    fit = stored.fit
    latest = names[-1]
    slot = stored.keys.errors(latest).loadings
    errors = np.full((len(fit.features.input_names), fit.n_factors), np.nan)
    for modality, places in stored.places.items():
        varm = stored.container.modalities[modality].varm
        if slot in varm:
            is_in_model = places >= 0
            errors[places[is_in_model]] = np.asarray(varm[slot])[is_in_model]
    standardised = errors[fit.features.fitted] / np.sqrt(Estimates(fit).total_variance)[:, None]
    df = load_result(stored, "uncertainty", latest).value["df"]
    return stats.t.ppf(0.975, df) * standardised[features.places].T
