"""`identification` and `score_certainty`: how well the data determine the factors and the scores."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from ..._util import linalg
from ..._util.messages import listing
from ..residual_structure import FALSE_ALARMS, noise_edge
from .checked import Checked
from .finding import Finding

MOST_ERROR, MOST_COMMON, MOST_IN_TWO, MOST_CORRELATION = 0.3, 0.95, 0.85, 0.9
FEWER = "Lower `n_factors`, or compare with `mf.tl.select_n_factors`."


def error_covariance(checked: Checked) -> np.ndarray:
    """Average the scores' posterior covariance, given their samples' effects, over the cells that have any data."""
    posterior, n_factors, cells = checked.posterior, checked.scores.shape[1], checked.problem.observed.any(axis=1)
    rows = np.flatnonzero(cells) if posterior.own_index is None else posterior.own_index[cells]
    weights = np.bincount(rows, checked.weights[cells], len(posterior.own_covariance))
    mean = weights @ posterior.own_covariance / weights.sum()
    return linalg.unpack(mean[:, None])[0, :n_factors, :n_factors]


def score_certainty(checked: Checked) -> Finding:
    """Find the share of each factor's variance within samples that its scores miss."""
    structure, n_cells = checked.fit.structure, checked.n_fitted * checked.sample.free_share
    aspect = structure.loading_mask[:, : structure.n_factors].sum(axis=0) / n_cells * (not checked.is_projection)
    # Loadings that were fitted to noise make scores look surer than they are. The spiked covariance model undoes that.
    excess = np.maximum(1 / np.diag(error_covariance(checked)) - 1 - aspect, 2 * np.sqrt(aspect))
    signal = (excess + np.sqrt(np.maximum(excess**2 - 4 * aspect, 0))) / 2
    error = 1 - np.maximum(signal**2 - aspect, 0) / np.maximum(signal**2 + signal, 1e-12)
    limit = MOST_ERROR * (1 - special.ndtri(FALSE_ALARMS) * np.sqrt(2 / n_cells))
    weak = np.argsort(-error)[: max((error > limit).sum(), 1)]
    return Finding(
        "score_certainty",
        "reliability",
        "the share of a factor's variance that its scores miss",
        error.max(),
        limit,
        observation=f"Scores of {_names(checked, weak)} have a reliability down to {1 - error.max():.2f}.",
        remedy="Fit more features (`mask_var`) or lower `n_factors`. Otherwise carry the uncertainty along with "
        "`mf.get.score_draws`. Tests in `mf.tl.associate` average many cells, and stay valid.",
        factors=tuple(weak),
    )


def identification(checked: Checked, features: pd.DataFrame) -> Iterator[Finding]:
    """Yield the parts that need no further fit."""
    structure, fit = checked.fit.structure, checked.fit
    if checked.problem.has_variance.any():
        yield _psi(checked, features["leverage"].to_numpy())
    if structure.n_factors > 1:
        yield _collinearity(checked)
    if checked.is_projection:
        return
    yield _indicators(checked)
    if structure.n_free:
        yield _flatness(checked)
    yield Finding(
        "identification",
        "convergence",
        "whether the fit stopped before it converged",
        float(not fit.converged),
        0.5,
        observation="The fit did not converge.",
        remedy="Raise `max_iter`, or lower `n_factors`.",
    )


def _names(checked: Checked, factors: np.ndarray) -> str:
    return listing(np.array(checked.factor_names)[factors], 4)


def _psi(checked: Checked, leverage: np.ndarray) -> Finding:
    """Look for a small ψ in the features that decide their own fitted values, which no others can check."""
    parameters, n_factors = checked.posterior.parameters, checked.scores.shape[1]
    loadings, links = parameters.loadings[:, :n_factors], parameters.loadings[:, checked.fit.structure.links]
    common = (loadings @ parameters.cell_covariance[:n_factors, :n_factors] * loadings).sum(axis=1)
    share = common / (common + parameters.dispersion + (links**2).sum(axis=1))
    share = np.where(checked.problem.has_variance & (leverage > 0.5), share, 0)
    faulty = np.argsort(-share)[: max((share > MOST_COMMON).sum(), 1)]
    return Finding(
        "identification",
        "psi",
        "the factors' share of a feature that decides its own fit",
        share.max(),
        MOST_COMMON,
        observation=f"ψ is near zero for {checked.names(faulty)}, so a factor merely copies it.",
        remedy="Lower `n_factors`, or leave it out with `mask_var`. Join near-duplicates with `residual_links`.",
        features=faulty,
    )


def _indicators(checked: Checked) -> Finding:
    fit, n_factors = checked.fit, checked.scores.shape[1]
    loadings = fit.parameters.loadings[:, :n_factors] * np.sqrt(fit.mean_weight)[:, None]
    total = 1 + (loadings**2).sum(axis=1, keepdims=True)
    chance = fit.structure.loading_mask[:, :n_factors] / (total * checked.n_fitted * checked.sample.free_share)
    loadings, best = loadings / np.sqrt(total), np.argsort(-(loadings**2) / total, axis=0)[:2]
    share = np.array([_share_in(best[:, k], k, loadings, chance[:, k]) for k in range(n_factors)])
    weak = np.argsort(-share, kind="stable")[: max((share > MOST_IN_TWO).sum(), 1)]
    places = np.sort(best[:, weak[0]])
    return Finding(
        "identification",
        "indicators",
        "the share of a factor's squared loadings in two features",
        share.max(),
        MOST_IN_TWO,
        observation=f"Fewer than three features measure {_names(checked, weak)}: "
        f"{checked.factor_names[weak[0]]!r} rests on {checked.names(places)}.",
        remedy="Lower `n_factors`, and join such a pair with `residual_links`. A program needs more features.",
        factors=tuple(weak),
    )


def _share_in(best: np.ndarray, factor: int, loadings: np.ndarray, chance: np.ndarray) -> float:
    """Compare some squared standardised loadings with what the other features have beyond their `chance` variance."""
    top, rest = (loadings[best, factor] ** 2).sum(), np.setdiff1d(np.flatnonzero(chance), best)
    own, others, chance = loadings[rest, factor], np.delete(loadings[rest], factor, axis=1), chance[rest]
    significant = (own**2)[own**2 > special.ndtri(FALSE_ALARMS / len(loadings)) ** 2 * chance].sum()
    # A slight error of rotation borrows many small loadings from the other factors.
    own = own - others @ np.linalg.lstsq(others, own)[0]
    diffuse = (own**2 - chance).sum() - 3 * np.sqrt(2 * (chance**2).sum())
    return float(top / max(top + max(significant, diffuse), 1e-12))


def _collinearity(checked: Checked) -> Finding:
    n_factors = checked.scores.shape[1]
    correlation = np.abs(np.triu(checked.fit.parameters.cell_covariance[:n_factors, :n_factors], 1))
    pair = np.unravel_index(correlation.argmax(), correlation.shape)
    return Finding(
        "identification",
        "collinearity",
        "the largest correlation of two factors",
        correlation.max(),
        MOST_CORRELATION,
        observation=f"The factors {_names(checked, np.array(pair))} correlate at {correlation.max():.2f}.",
        remedy="Merge such `programs`, or lower `n_factors`.",
        factors=tuple(map(int, pair)),
    )


def _flatness(checked: Checked) -> Finding:
    """Where a factor is no stronger than noise, many directions fit equally well."""
    free = checked.fit.structure.free
    values, vectors = np.linalg.eigh(_free_error(checked))
    edge, scale = noise_edge(checked.n_fitted * checked.sample.free_share, checked.problem.n_features)
    # A free ψ lets a factor of noise grow about a tenth stronger than a principal component.
    ratio = 1.1 * (edge + 3 * scale) * values
    finding = Finding("identification", "flat_likelihood", "the strength of noise over that of the weakest factor")
    weak = free.start + np.unique(np.abs(vectors[:, -max((ratio > 1).sum(), 1) :]).argmax(axis=0))
    return replace(
        finding,
        value=ratio.max(),
        size=1.0,
        observation=f"The likelihood is flat along {_names(checked, weak)}: noise alone gives factors as strong.",
        remedy=FEWER,
        factors=tuple(weak),
    )


def _free_error(checked: Checked) -> np.ndarray:
    """Find the free factors' error covariance relative to their variance. Its eigenvalues are `1 / (1 + strength)`."""
    free = checked.fit.structure.free
    whitening = np.linalg.inv(linalg.root(checked.fit.parameters.cell_covariance[free, free]))
    return whitening @ error_covariance(checked)[free, free] @ whitening
