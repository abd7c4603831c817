"""`identification` and `score_certainty`: how well the data determine the factors and the scores."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import special

from ..._fit.number.support import Support
from ..._util import linalg
from ..residual_structure import FALSE_ALARMS
from .checked import Checked
from .finding import Finding, largest_above

MOST_ERROR = 0.3
"""Of a factor's variance, the share that its scores may miss."""
MOST_COMMON = 0.95
"""Of the variance of a feature with high leverage, the share that the factors may have."""
HIGH_LEVERAGE = 0.5
MOST_IN_TWO = 0.85
"""Of a factor's squared loadings, the share that two features may have."""
MOST_CORRELATION = 0.9
MOSTLY_BETWEEN = 4.0
"""A factor whose donors and samples vary this many times more than its cells is one of donors or samples."""
FEWER = "Lower `n_factors`. Without it, a fit takes as many as are above the noise."


def error_covariance(checked: Checked) -> np.ndarray:
    """Average the scores' posterior covariance given their samples' effects, over the cells with any data, (K, K)."""
    posterior = checked.posterior
    has_data = checked.problem.observed.any(axis=1)
    # Cells may share a row of `own_covariance`.
    rows = np.flatnonzero(has_data) if posterior.own_index is None else posterior.own_index[has_data]
    weights = np.bincount(rows, checked.weights[has_data], len(posterior.own_covariance))
    packed = weights @ posterior.own_covariance / weights.sum()
    n_factors = checked.fit.n_factors
    return linalg.unpack(packed[:, None])[0, :n_factors, :n_factors]


def score_certainty(checked: Checked) -> Finding:
    """Find the share of each factor's variance within samples that its scores miss."""
    error = (1 - _reliability(checked)) / (1 + _between_variance(checked))
    standard_error = np.sqrt(2 / checked.n_free_cells)
    limit = MOST_ERROR * (1 - special.ndtri(FALSE_ALARMS) * standard_error)
    weak = largest_above(error, limit)
    return Finding(
        check="score_certainty",
        part="reliability",
        statistic="the share of a factor's variance that its scores miss",
        value=error.max(),
        size=limit,
        observation=f"Scores of {checked.factor_listing(weak)} have a reliability down to {1 - error.max():.2f}.",
        remedy="Fit more features (`mask_var`) or lower `n_factors`. Otherwise carry the uncertainty along with "
        "`mf.get.score_draws`. Tests in `mf.tl.associate` average many cells, and stay valid.",
        factors=tuple(weak),
    )


def _between_variance(checked: Checked) -> np.ndarray:
    """Give each supported factor of donors or samples its variance between them, and zero to all others, (K,)."""
    fit = checked.fit
    variance = np.diag(fit.parameters.level_covariances.sum(axis=0))[: fit.n_factors]
    is_supported = False if fit.supported is None else fit.supported
    return variance * (is_supported & (variance > MOSTLY_BETWEEN))


def _count_features(checked: Checked) -> np.ndarray:
    """Count the features whose noise each factor could fit, (K,). An own factor was held to its modality."""
    fit = checked.fit
    n_features = fit.structure.loading_mask[:, : fit.n_factors].sum(axis=0)
    squares = fit.loadings**2 * fit.mean_weight[:, None]
    for span, n_own in zip(fit.schema.spans, fit.n_own, strict=True):
        is_own = (n_own > 0) & (squares[span].sum(axis=0) > squares.sum(axis=0) / 2)
        n_features[is_own] = np.minimum(n_features[is_own], span.stop - span.start)
    return n_features


def _reliability(checked: Checked) -> np.ndarray:
    """Estimate the squared correlation of each factor with its scores, (K,).

    Loadings that were fitted to noise make scores look surer than they are. The spiked covariance model undoes that.
    """
    # A projection's loadings haven't seen the noise of its cells.
    aspect = (not checked.is_projection) * _count_features(checked) / checked.n_free_cells
    apparent_signal = 1 / np.diag(error_covariance(checked)) - 1
    excess = np.maximum(apparent_signal - aspect, 2 * np.sqrt(aspect))
    signal = (excess + np.sqrt(np.maximum(excess**2 - 4 * aspect, 0))) / 2
    return np.maximum(signal**2 - aspect, 0) / np.maximum(signal**2 + signal, 1e-12)


def identification(checked: Checked, features: pd.DataFrame) -> Iterator[Finding]:
    """Yield the parts that need no further fit. `features` is the `feature_table`."""
    fit = checked.fit
    if checked.problem.has_variance.any():
        yield _psi(checked, features["leverage"].to_numpy())
    if fit.n_factors > 1:
        yield _collinearity(checked)
    if checked.is_projection:
        return
    yield _indicators(checked)
    if fit.structure.n_free:
        yield _flatness(checked)
    yield Finding(
        check="identification",
        part="convergence",
        statistic="whether the fit stopped before it converged",
        value=0.0 if fit.converged else 1.0,
        size=0.5,
        observation="The fit did not converge.",
        remedy="Raise `max_iter`, or lower `n_factors`.",
    )


def _psi(checked: Checked, leverage: np.ndarray) -> Finding:
    """Look for a small ψ in the features that decide their own fitted values, which no others can check."""
    fit = checked.fit
    common = (fit.loadings @ fit.factor_covariance * fit.loadings).sum(axis=1)
    linked = (fit.parameters.loadings[:, fit.structure.links] ** 2).sum(axis=1)
    share = common / (common + fit.parameters.dispersion + linked)
    share = np.where(checked.problem.has_variance & (leverage > HIGH_LEVERAGE), share, 0)
    faulty = largest_above(share, MOST_COMMON)
    return Finding(
        check="identification",
        part="psi",
        statistic="the factors' share of a feature that decides its own fit",
        value=share.max(),
        size=MOST_COMMON,
        observation=f"ψ is near zero for {checked.feature_listing(faulty)}, so a factor merely copies it.",
        remedy="Lower `n_factors`, or leave it out with `mask_var`. Join near-duplicates with `residual_links`.",
        features=faulty,
    )


def _indicators(checked: Checked) -> Finding:
    """Look for a factor that rests on one or two features."""
    fit = checked.fit
    weighted = fit.loadings * np.sqrt(fit.mean_weight)[:, None]
    total = 1 + (weighted**2).sum(axis=1, keepdims=True)
    standardised = weighted / np.sqrt(total)
    chance = fit.structure.loading_mask[:, : fit.n_factors] / (total * checked.n_free_cells)
    best_two = np.argsort(-(weighted**2) / total, axis=0)[:2]

    shares = np.zeros(fit.n_factors)
    # The loadings of a factor of donors or samples don't rest on the cells' covariance.
    for factor in np.flatnonzero(_between_variance(checked) == 0).tolist():
        shares[factor] = _share_in(best_two[:, factor], factor, standardised, chance[:, factor])
    # Several factors can have a share of exactly one, and then keep their order.
    weak = np.argsort(-shares, kind="stable")[: max((shares > MOST_IN_TWO).sum(), 1)]
    weakest = weak[0]
    indicators = checked.feature_listing(np.sort(best_two[:, weakest]))
    return Finding(
        check="identification",
        part="indicators",
        statistic="the share of a factor's squared loadings in two features",
        value=shares.max(),
        size=MOST_IN_TWO,
        observation=f"Fewer than three features measure {checked.factor_listing(weak)}: "
        f"{fit.factor_names[weakest]!r} rests on {indicators}.",
        remedy="Lower `n_factors`, and join such a pair with `residual_links`. A program needs more features.",
        factors=tuple(weak),
    )


def _share_in(best: np.ndarray, factor: int, loadings: np.ndarray, chance: np.ndarray) -> float:
    """Compare the `best` features' squared loadings on a factor with what the others have beyond chance.

    `loadings` are standardised, (p, K). `chance` is the sampling variance of those on this factor, (p,).
    """
    in_best = (loadings[best, factor] ** 2).sum()
    rest = np.setdiff1d(np.flatnonzero(chance), best)
    on_factor = loadings[rest, factor]
    on_other_factors = np.delete(loadings[rest], factor, axis=1)
    chance = chance[rest]

    # The rest may count through a few clear loadings, or through many small ones.
    critical = special.ndtri(FALSE_ALARMS / len(loadings))
    is_significant = on_factor**2 > critical**2 * chance
    in_significant = (on_factor[is_significant] ** 2).sum()
    # A slight error of rotation borrows many small loadings from the other factors.
    borrowed = on_other_factors @ np.linalg.lstsq(on_other_factors, on_factor)[0]
    chance_sd = np.sqrt(2 * (chance**2).sum())
    in_diffuse = ((on_factor - borrowed) ** 2 - chance).sum() - 3 * chance_sd
    return float(in_best / max(in_best + max(in_significant, in_diffuse), 1e-12))


def _collinearity(checked: Checked) -> Finding:
    correlation = np.abs(np.triu(checked.fit.factor_covariance, 1))
    pair = np.array(np.unravel_index(correlation.argmax(), correlation.shape))
    return Finding(
        check="identification",
        part="collinearity",
        statistic="the largest correlation of two factors",
        value=correlation.max(),
        size=MOST_CORRELATION,
        observation=f"The factors {checked.factor_listing(pair)} correlate at {correlation.max():.2f}.",
        remedy="Merge such `programs`, or lower `n_factors`. A free factor that follows a program holds the rest of "
        "its process, which `soft_programs=True` gives to the program.",
        factors=tuple(pair),
    )


def _flatness(checked: Checked) -> Finding:
    """Where a factor is no stronger than noise, many directions fit equally well."""
    fit = checked.fit
    supported = fit.supported
    if supported is None:
        donors = checked.posterior.shared.donors
        supported = Support(donors, fit.schema, fit.structure, fit.mean_weight, float(fit.options.moderate)).marks()
    free = fit.structure.free
    weak = free.start + np.flatnonzero(~supported[free])
    names = checked.factor_listing(weak)
    is_counted = fit.options.n_factors is None
    return Finding(
        check="identification",
        part="flat_likelihood",
        statistic="the number of free factors that are no stronger than noise",
        value=float(len(weak)),
        size=0.5,
        observation=f"The likelihood is flat along {names}: noise alone gives factors as strong.",
        remedy="Don't interpret such a factor. Fit more cells or other features." if is_counted else FEWER,
        factors=tuple(weak),
    )
