"""The parts of `identification` that fit again: from another start, and with heavier priors."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..._data.inputs import Observations
from ..._fit.fitting import refit
from ..._fit.result import FitResult
from ..._util.spectrum import noise_edge
from .checked import Checked
from .factors import FEWER, error_covariance
from .finding import Finding

LARGE_CHANGE = 0.1
PRIOR_WEIGHT = 4
"""How many times heavier the priors are made."""
MOST_EXACT_STEPS = 300
MOST_VARIATIONAL_STEPS = 60
LEAST_MARGIN = 3
"""Fits whose log-likelihoods are this close are equally good."""
MARGIN_PER_ENTRY = 3e-6
"""The same in large data, whose fits stop further from their optimum."""

STARTS = Finding(
    check="identification",
    part="starts",
    statistic="the share of a factor that an equally good fit lacks",
    size=LARGE_CHANGE,
)
PRIORS = Finding(
    check="identification",
    part="priors",
    statistic="the share of a factor that heavier priors change",
    size=LARGE_CHANGE,
)


def skipped(reason: str) -> list[Finding]:
    return [replace(finding, observation=f"other starts and priors, since {reason}") for finding in (STARTS, PRIORS)]


def refit_findings(
    checked: Checked,
    observations: Observations,
    start: np.ndarray,
    rng: np.random.Generator,
) -> list[Finding]:
    """Fit to some of the fitted cells, whose scores are `start`, (cells, K), and compare the fits' scores."""
    fit = checked.fit
    n_cells, n_factors = start.shape
    n_features = checked.problem.n_features
    has_all_cells = n_cells == fit.n_cells
    options = replace(
        fit.options, progress=False, max_iter=MOST_EXACT_STEPS if fit.is_exact else MOST_VARIATIONAL_STEPS
    )
    # A fit without priors is compared with one that has the usual ones.
    heavier = PRIOR_WEIGHT * float(options.moderate) if options.moderate else 1

    reference = fit
    scores = start
    try:
        if not has_all_cells:
            reference, posterior = refit(fit, observations, options, scores=start)
            scores = posterior.scores[:, :n_factors]
        other_start = _restarted(reference, checked.problem.has_variance, rng)
        other_fit, from_other_start = refit(other_start, observations, options)
        _, with_heavier_priors = refit(reference, observations, replace(options, moderate=heavier), scores=scores)
    except (ValueError, FloatingPointError) as error:
        return skipped(f"these cells can't be fitted again. {error}")

    # A start that ends in a clearly worse optimum is no rival.
    margin = max(LEAST_MARGIN, MARGIN_PER_ENTRY * n_cells * n_features)
    if other_fit.log_likelihood > reference.log_likelihood - margin:
        by_start = _unexplained(scores, from_other_start.scores[:, :n_factors])
    else:
        by_start = np.zeros(n_factors)
    by_priors = _unexplained(scores, with_heavier_priors.scores[:, :n_factors])

    # In fewer cells a weak factor drowns in noise, which says nothing about the whole fit.
    noise_strength, _ = noise_edge(n_cells, n_features)
    strength = 1 / np.diag(error_covariance(checked))
    judged = has_all_cells | (strength > 2 * noise_strength)

    of_starts = "Another start fits as well or better without {factors}."
    of_priors = f"With `moderate={heavier:g}` the scores of {{factors}} change, so the priors decide them."
    return [
        _measured(checked, STARTS, by_start, judged, of_starts),
        _measured(checked, PRIORS, by_priors, judged, of_priors),
    ]


def _restarted(fit: FitResult, has_variance: np.ndarray, rng: np.random.Generator) -> FitResult:
    """Replace the weaker half of the free factors' principal axes with random ones."""
    free = fit.structure.free
    weighted = fit.loadings[:, free] * np.sqrt(fit.mean_weight)[:, None]
    n_features, n_free = weighted.shape
    _, weakest_first = np.linalg.eigh(weighted.T @ weighted)
    axes = weakest_first[:, : (n_free + 1) // 2]
    old = fit.loadings[:, free] @ axes
    new = rng.standard_normal(old.shape) / np.sqrt(n_features * np.maximum(fit.mean_weight, 1))[:, None]
    loadings = fit.parameters.loadings.copy()
    loadings[:, free] += (new - old) @ axes.T

    # A feature that a factor merely copied would draw it back, unless its ψ grows again.
    has_free_psi = has_variance & (fit.options.noise == "feature")
    dispersion = fit.parameters.dispersion + np.where(has_free_psi, (old**2).sum(axis=1), 0)
    return replace(fit, parameters=replace(fit.parameters, loadings=loadings, dispersion=dispersion))


def _unexplained(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Find the share of each factor's variance that no combination of the other fit's scores gives, (K,)."""
    scores = scores - scores.mean(axis=0)
    others = others - others.mean(axis=0)
    left = scores - others @ np.linalg.lstsq(others, scores)[0]
    return (left**2).sum(axis=0) / np.maximum((scores**2).sum(axis=0), 1e-300)


def _measured(checked: Checked, finding: Finding, changes: np.ndarray, judged: np.ndarray, template: str) -> Finding:
    """Fill in a finding from each factor's change, (K,). `template` words it, with a place for the `factors`."""
    changes = np.where(judged, changes, 0)
    moved = np.flatnonzero(changes >= min(changes.max(), LARGE_CHANGE))
    blind_spot = ""
    if not judged.all():
        unjudged = checked.factor_listing(np.flatnonzero(~judged))
        blind_spot = f"The refits had too few cells to judge {unjudged}: raise `max_cells`."
    return replace(
        finding,
        value=changes.max(),
        observation=template.format(factors=checked.factor_listing(moved)),
        remedy=FEWER,
        blind_spot=blind_spot,
        factors=tuple(moved),
    )
