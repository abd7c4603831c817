"""Turn posterior mean scores into unbiased measurements with known errors, and back.

A posterior mean is pulled toward its donor's mean, and the more so the less a cell was measured. Left so, the cells
that lack a modality would gather in a class of their own.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._fit.result import FitResult
from .._util.grouping import cross

LEAST_INFORMATION = 1e-3
"""Stands for none at all, which would make an error infinite."""
DEPTHS = 2.0 ** np.arange(-4, 5)
"""A cell's information is rounded to one of these multiples of the typical cell's."""


class Measurements(NamedTuple):
    """Of K factors, for N cells of G kinds, by their modalities and depth."""

    values: np.ndarray
    """(N, K)."""
    error_index: np.ndarray
    """Each cell's kind, (N,)."""
    errors: np.ndarray
    """Each kind's error covariance, (G, K, K)."""
    complete_errors: np.ndarray
    """What they would be if the cells had all modalities."""
    prior_covariance: np.ndarray
    """Φ, (K, K)."""
    sample_effects: np.ndarray | float = 0.0
    """How far each cell's sample lies from its donor, (N, K), where that difference is to be kept."""

    def shrink_complete(self, values: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """Find the scores, (N, K), that measurements of all modalities would give if all donors' mean were `centre`."""
        prior_means = centre + self.sample_effects
        deviations = values - prior_means
        for kind, error in enumerate(self.complete_errors):
            rows = self.error_index == kind
            shrinkage = np.linalg.solve(self.prior_covariance + error, self.prior_covariance)
            deviations[rows] = deviations[rows] @ shrinkage
        return deviations + prior_means


def measure(
    fit: FitResult, scores: np.ndarray, prior_means: np.ndarray, own_variances: np.ndarray, observed: np.ndarray
) -> Measurements:
    """Undo the shrinkage of scores.

    `scores`, `prior_means` and `own_variances` are (N, K), and `observed` is (N, modalities). `own_variances` leave out
    the uncertainty that a donor's cells share.
    """
    prior = fit.factor_covariance
    least = LEAST_INFORMATION * np.eye(fit.n_factors)
    complete = _information(fit, np.ones(observed.shape[1], dtype=bool))
    values = prior_means.copy()
    error_index = np.empty(len(scores), np.intp)
    errors: list[np.ndarray] = []
    complete_errors = []

    patterns = cross(*observed.T[::-1])
    for pattern, modalities in enumerate(observed[patterns.first_row]):
        rows = np.flatnonzero(patterns.of_row == pattern)
        typical = _information(fit, modalities)
        is_uniform = fit.is_exact or not modalities.any()
        depths = np.ones(len(rows)) if is_uniform else _depths(typical, prior, own_variances[rows])
        for depth in np.unique(depths):
            cells = rows[depths == depth]
            beyond_typical = (depth - 1) * typical
            error = np.linalg.inv(typical + beyond_typical + least)
            stretch = np.linalg.solve(prior, prior + error)
            values[cells] += (scores[cells] - prior_means[cells]) @ stretch
            error_index[cells] = len(errors)
            errors.append(error)
            complete_errors.append(np.linalg.inv(complete + beyond_typical + least))
    return Measurements(
        values=values,
        error_index=error_index,
        errors=np.array(errors),
        complete_errors=np.array(complete_errors),
        prior_covariance=prior,
    )


def _information(fit: FitResult, modalities: np.ndarray) -> np.ndarray:
    """Find the precision, (K, K), that the marked modalities add to a typical cell's scores.

    Linked residuals are integrated out.
    """
    weight = fit.mean_weight * modalities[fit.features.modality]
    links = fit.structure.links
    link_loadings = fit.parameters.loadings[:, links]
    link_covariance = fit.parameters.cell_covariance[links, links]
    of_factors = (fit.loadings.T * weight) @ fit.loadings
    of_links = np.linalg.inv(link_covariance) + (link_loadings.T * weight) @ link_loadings
    between = (link_loadings.T * weight) @ fit.loadings
    return of_factors - between.T @ np.linalg.solve(of_links, between)


def _depths(typical: np.ndarray, prior: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Find the multiple of the typical information that comes closest to each cell's variances, (n, K)."""
    covariance_at_depth = np.linalg.inv(np.linalg.inv(prior) + DEPTHS[:, None, None] * typical)
    log_expected = np.log(covariance_at_depth.diagonal(axis1=1, axis2=2))
    log_found = np.log(np.maximum(variances, 1e-12))
    # These are squared distances, but for a term that all depths share.
    distances = (log_expected**2).sum(axis=1) - 2 * log_found @ log_expected.T
    return DEPTHS[distances.argmin(axis=1)]
