"""Correlated factors on which each feature has as few loadings as it can: the geomin criterion of Yates (1987)."""

from __future__ import annotations

import numpy as np

from .search import ROUNDING, best_basis
from .varimax import varimax

NEGLIGIBLE_SQUARE = 0.001
"""A squared standardised loading below this counts as zero."""
NOISE_MULTIPLE = 2
"""So does one below this many times its sampling variance, whose noise would give the criterion false peaks."""
LEAST_SIZE = 1
"""Added to each modality's summed sizes, so that one of pure noise isn't magnified."""
EVENING = 0.75
"""At one, each modality has the same say, and the errors of a small one's loadings can decide the axes."""
START_TOLERANCE = 1e-3
TOLERANCE_RANGE = 1e-6, 2e-4
"""The coarser is well within the fit's own precision, but with few loadings the finer is free."""
LOADINGS_AT_COARSEST = 20_000
LARGEST_COUPLING = 0.8
"""Keeps the curvature of each pair of axes positive definite."""


def geomin(loadings: np.ndarray, n_cells: int, modality: np.ndarray) -> np.ndarray:
    """Find oblique axes (K, K) for standardised loadings (p, K), starting from varimax.

    A feature counts by the size of its loadings, or thousands of noisy ones would outvote a factor's few. The
    features of a small `modality` count for more.
    """
    sizes = np.linalg.norm(loadings, axis=1)
    weights = sizes / (np.bincount(modality, sizes) + LEAST_SIZE)[modality] ** EVENING
    negligible = max(NEGLIGIBLE_SQUARE, NOISE_MULTIPLE / n_cells)
    finest, coarsest = TOLERANCE_RANGE
    tolerance = np.clip(coarsest * (loadings.size / LOADINGS_AT_COARSEST) ** 2, finest, coarsest)
    return best_basis(_Geomin(loadings, weights, negligible, varimax(loadings, START_TOLERANCE)), tolerance)


class _Geomin:
    """The weighted sum over features of the geometric mean of `loading² + negligible`, times -K / 2.

    A step E adds `E[l, k]` times the loadings of factor l to those of factor k. The factors are then scaled back to a
    variance of one, which changes the loadings of l by the share `-E[l, k] Φ[l, k]`.
    """

    def __init__(self, loadings: np.ndarray, weights: np.ndarray, negligible: float, basis: np.ndarray) -> None:
        self.weights = weights
        self.loadings = loadings
        self.negligible = negligible
        inverse = np.linalg.inv(basis)
        sds = np.linalg.norm(inverse, axis=1)
        correlation = inverse @ inverse.T / np.outer(sds, sds)
        self.basis = basis * sds

        rotated = loadings @ self.basis
        # In units of the negligible, whose products over the factors neither vanish nor overflow.
        padded = rotated * rotated
        padded *= 1 / negligible
        rough_squares = padded.astype(np.float32)
        padded += 1
        geometric_means = weights * padded.prod(axis=1) ** (1 / len(basis))
        self.criterion = -geometric_means.sum() * negligible * len(basis) / 2
        weight = np.divide(geometric_means[:, None], padded, out=padded)
        rough_weight = weight.astype(np.float32)
        cost = rotated.T @ np.multiply(weight, rotated, out=weight)
        of_scale = np.diag(cost)
        self.slopes = of_scale[:, None] * correlation - cost
        np.fill_diagonal(self.slopes, 0)

        # Large loadings have a negative curvature, which is taken as nearly zero.
        rough_weight /= rough_squares + 1
        of_loadings = negligible * (rough_squares.T @ rough_weight)
        self.curvature = of_loadings + of_scale[:, None] * (1 - correlation**2) + ROUNDING
        largest = LARGEST_COUPLING * np.sqrt(self.curvature * self.curvature.T)
        self.coupling = np.minimum(np.add.outer(of_scale, of_scale), largest)
        """Between `E[l, k]` and `E[k, l]`."""

    def newton_step(self, slopes: np.ndarray) -> np.ndarray:
        determinant = self.curvature * self.curvature.T - self.coupling**2
        return (self.curvature.T * slopes - self.coupling * slopes.T) / determinant

    def turned(self, step: np.ndarray) -> _Geomin:
        return _Geomin(self.loadings, self.weights, self.negligible, self.basis + self.basis @ step)
