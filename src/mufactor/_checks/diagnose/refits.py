"""The parts of `identification` that fit again: from another start, and with heavier priors."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..._data.inputs import Observations
from ..._fit.fitting import refit
from ..._fit.result import FitResult
from ..._util.messages import listing
from ..residual_structure import noise_edge
from .checked import Checked
from .factors import FEWER, error_covariance
from .finding import Finding

LARGE_CHANGE, PRIOR_WEIGHT = 0.1, 4
STARTS = Finding("identification", "starts", "the share of a factor that an equally good fit lacks", size=LARGE_CHANGE)
PRIORS = Finding("identification", "priors", "the share of a factor that heavier priors change", size=LARGE_CHANGE)


def skipped(reason: str) -> list[Finding]:
    return [replace(finding, observation=f"other starts and priors, since {reason}") for finding in (STARTS, PRIORS)]


def refit_findings(
    checked: Checked,
    observations: Observations,
    start: np.ndarray,
    rng: np.random.Generator,
) -> list[Finding]:
    """Fit to some of the fitted cells, whose scores are `start`, and compare the fits' scores."""
    fit = checked.fit
    heavier, is_whole = PRIOR_WEIGHT * float(fit.options.moderate) or 1, len(start) == checked.n_fitted
    options = replace(fit.options, progress=False, max_iter=300 if fit.is_exact else 60)
    reference, scores = fit, start
    try:
        if not is_whole:
            reference, posterior = refit(fit, observations, options, scores=start)
            scores = posterior.scores[:, : start.shape[1]]
        other, of_other = refit(_restarted(reference, checked.problem.has_variance, rng), observations, options)
        of_heavier = refit(reference, observations, replace(options, moderate=heavier), scores=scores)[1]
    except (ValueError, FloatingPointError) as error:
        return skipped(f"these cells can't be fitted again. {error}")
    # In fewer cells a weak factor drowns in noise, which says nothing about the whole fit.
    noise = noise_edge(len(start), checked.problem.n_features)[0]
    judged = is_whole | (1 / np.diag(error_covariance(checked)) > 2 * noise)
    # A start that ends in a clearly worse optimum is no rival.
    margin = max(3, 3e-6 * len(start) * checked.problem.n_features)
    is_rival = other.log_likelihood > reference.log_likelihood - margin
    by_start, by_prior = (_unexplained(scores, own.scores[:, : start.shape[1]]) for own in (of_other, of_heavier))
    of_priors = f"With `moderate={heavier:g}` the scores of {{}} change, so the priors decide them."
    return [
        _finding(checked, STARTS, is_rival * by_start, judged, "Another start fits as well or better without {}."),
        _finding(checked, PRIORS, by_prior, judged, of_priors),
    ]


def _restarted(fit: FitResult, has_variance: np.ndarray, rng: np.random.Generator) -> FitResult:
    """Replace the weaker half of the free factors' principal axes with random ones."""
    free = fit.structure.free
    parameters, loadings = fit.parameters, fit.parameters.loadings.copy()
    weighted = loadings[:, free] * np.sqrt(fit.mean_weight)[:, None]
    axes = np.linalg.eigh(weighted.T @ weighted)[1][:, : (weighted.shape[1] + 1) // 2]
    old = loadings[:, free] @ axes
    new = rng.standard_normal(old.shape) / np.sqrt(len(old) * np.maximum(fit.mean_weight, 1))[:, None]
    loadings[:, free] += (new - old) @ axes.T
    # A feature that a factor merely copied would draw it back, unless its ψ grows again.
    dispersion = parameters.dispersion + (old**2).sum(axis=1) * (has_variance & (fit.options.noise == "feature"))
    restart = replace(parameters, loadings=loadings, dispersion=dispersion)
    return replace(fit, parameters=restart)


def _unexplained(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Find the share of each column's variance that no combination of the other fit's scores gives."""
    scores, others = scores - scores.mean(axis=0), others - others.mean(axis=0)
    left = scores - others @ np.linalg.lstsq(others, scores)[0]
    return (left**2).sum(axis=0) / np.maximum((scores**2).sum(axis=0), 1e-300)


def _finding(checked: Checked, finding: Finding, changes: np.ndarray, judged: np.ndarray, observation: str) -> Finding:
    changes = changes * judged
    names, moved = np.array(checked.factor_names), np.flatnonzero(changes >= min(changes.max(), LARGE_CHANGE))
    unjudged = f"The refits had too few cells to judge {listing(names[~judged], 4)}: raise `max_cells`."
    return replace(
        finding,
        value=changes.max(),
        observation=observation.format(listing(names[moved], 4)),
        remedy=FEWER,
        blind_spot="" if judged.all() else unjudged,
        factors=tuple(moved),
    )
