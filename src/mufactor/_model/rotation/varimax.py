"""Varimax, which keeps the factors uncorrelated, and promax, which starts from it."""

from __future__ import annotations

import numpy as np

from .search import ROUNDING, best_basis

WEAK_COMMUNALITY = 0.1
"""A feature with less of its variance explained is scaled as if it had this much."""
TOLERANCE = 1e-7
PROMAX_POWER = 4


def varimax(loadings: np.ndarray, tolerance: float = TOLERANCE) -> np.ndarray:
    """Find the varimax rotation (K, K) of loadings (p, K), with Kaiser's normalisation.

    Features that the factors barely explain aren't scaled up in full: among thousands of genes their noise would
    decide the rotation.
    """
    communality = (loadings**2).sum(axis=1, keepdims=True)
    rows = loadings / np.sqrt(np.maximum(communality, WEAK_COMMUNALITY))
    return best_basis(_Varimax(rows, rows.T @ rows, np.eye(rows.shape[1])), tolerance)


def promax(loadings: np.ndarray) -> np.ndarray:
    """Find oblique axes (K, K) that bring varimax loadings nearest to their own power, in which small ones vanish."""
    rotation = varimax(loadings)
    rotated = loadings @ rotation
    target = rotated * np.abs(rotated) ** (PROMAX_POWER - 1)
    basis = np.linalg.lstsq(rotated, target)[0]
    basis /= np.linalg.norm(basis, axis=0)
    # Each factor keeps a variance of one.
    return rotation @ basis * np.linalg.norm(np.linalg.inv(basis), axis=1)


class _Varimax:
    """The criterion at one rotation, and its derivatives in the angle between each pair of axes, (K, K)."""

    def __init__(self, rows: np.ndarray, row_gram: np.ndarray, basis: np.ndarray) -> None:
        self.rows = rows
        self.row_gram = row_gram
        self.basis = basis
        rotated = rows @ basis
        powers = rotated * rotated
        rough_squares = powers.astype(np.float32)
        powers *= rotated
        gram = basis.T @ row_gram @ basis
        summed_squares = np.diag(gram)
        gradient = rotated.T @ powers - gram * summed_squares / len(rows)
        self.criterion = np.trace(gradient)
        self.slopes = gradient - gradient.T

        of_pairs = np.add.outer(np.diag(gradient), np.diag(gradient))
        of_means = (2 * np.outer(summed_squares, summed_squares) + 4 * gram**2) / len(rows)
        curvature = of_pairs - 6 * (rough_squares.T @ rough_squares) + of_means
        # In one angle the criterion is a sine wave. This is its curvature at the peak, kept away from zero.
        self.peak_curvature = np.maximum(np.hypot(curvature, 4 * self.slopes), 0.1 * of_pairs + ROUNDING)

    def newton_step(self, slopes: np.ndarray) -> np.ndarray:
        return slopes / self.peak_curvature

    def turned(self, step: np.ndarray) -> _Varimax:
        """Turn by antisymmetric angles, through Cayley's formula."""
        identity = np.eye(len(step))
        turn = np.linalg.solve(identity - step / 2, identity + step / 2)
        return _Varimax(self.rows, self.row_gram, self.basis @ turn)
