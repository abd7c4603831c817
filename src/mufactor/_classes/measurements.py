"""Turn posterior mean scores into unbiased measurements with known errors, and back.

A posterior mean is pulled toward its donor's mean, and the more so the less a cell was measured. Left so, the cells
that lack a modality would gather in a class of their own.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._fit.result import FitResult

LEAST_INFORMATION = 1e-3
"""Stands for none at all, which would make an error infinite."""
DEPTHS = 2.0 ** np.arange(-4, 5)
"""A cell's information is rounded to one of these multiples of the typical cell's."""


class Measurements(NamedTuple):
    """For N cells of G kinds, by their modalities and depth."""

    values: np.ndarray
    error_index: np.ndarray
    errors: np.ndarray
    """(G, K, K)."""
    complete_errors: np.ndarray
    """What they would be if the cells had all modalities."""
    prior_covariance: np.ndarray
    sample_effects: np.ndarray | float = 0.0
    """How far each cell's sample lies from its donor, where that difference is to be kept."""

    def shrink_complete(self, values: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """Find the scores that measurements of all modalities would give, if all donors' mean were `centre`."""
        centre = centre + self.sample_effects
        out = values - centre
        for index, error in enumerate(self.complete_errors):
            rows = self.error_index == index
            out[rows] = out[rows] @ np.linalg.solve(self.prior_covariance + error, self.prior_covariance)
        return out + centre


def measure(
    fit: FitResult, scores: np.ndarray, prior_means: np.ndarray, own_variances: np.ndarray, observed: np.ndarray
) -> Measurements:
    """Undo the shrinkage of scores. `own_variances` leave out the uncertainty that a donor's cells share."""
    size, prior = scores.shape[1], fit.parameters.cell_covariance[: scores.shape[1], : scores.shape[1]]
    _, first, pattern = np.unique(observed @ 2 ** np.arange(observed.shape[1]), return_index=True, return_inverse=True)
    complete = _information(fit, np.ones(observed.shape[1], dtype=bool))
    values, index, kinds = prior_means.copy(), np.empty(len(scores), np.intp), list[tuple[np.ndarray, np.ndarray]]()
    for own, modalities in enumerate(observed[first]):
        rows, typical = np.flatnonzero(pattern == own), _information(fit, modalities)
        is_uniform = fit.is_exact or not modalities.any()
        depths = np.ones(len(rows)) if is_uniform else _depths(typical, prior, own_variances[rows])
        for depth in np.unique(depths):
            error, full = (
                np.linalg.inv(part + (depth - 1) * typical + LEAST_INFORMATION * np.eye(size))
                for part in (typical, complete)
            )
            cells = rows[depths == depth]
            values[cells] += (scores[cells] - prior_means[cells]) @ np.linalg.solve(prior, prior + error)
            index[cells] = len(kinds)
            kinds.append((error, full))
    errors, complete_errors = np.swapaxes(kinds, 0, 1)
    return Measurements(values, index, errors, complete_errors, prior)


def _information(fit: FitResult, modalities: np.ndarray) -> np.ndarray:
    """Find the precision that these modalities add to a typical cell's scores, with linked residuals integrated out."""
    structure, parameters = fit.structure, fit.parameters
    weight = fit.mean_weight * modalities[fit.features.modality]
    factors, links = parameters.loadings[:, : structure.n_factors], parameters.loadings[:, structure.links]
    cross = (links.T * weight) @ factors
    of_links = np.linalg.inv(parameters.cell_covariance[structure.links, structure.links]) + (links.T * weight) @ links
    return (factors.T * weight) @ factors - cross.T @ np.linalg.solve(of_links, cross)


def _depths(typical: np.ndarray, prior: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Find the multiple of the typical information that comes closest to each cell's variances."""
    expected = np.linalg.inv(np.linalg.inv(prior) + DEPTHS[:, None, None] * typical).diagonal(axis1=1, axis2=2)
    logs, expected = np.log(np.maximum(variances, 1e-12)), np.log(expected)
    return DEPTHS[((expected**2).sum(axis=1) - 2 * logs @ expected.T).argmin(axis=1)]
