"""Fixes what the likelihood leaves open: the rotation, order and signs of the factors."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import numpy as np

from .structure import Structure

WEAK_COMMUNALITY = 0.1
"""A feature with less of its variance explained is scaled as if it had this much."""
MOST_VARIMAX_STEPS = 1000
VARIMAX_MEMORY = 8
VARIMAX_TOLERANCE = 1e-7
LARGEST_ANGLE = 0.3
"""Of one step, in radians."""
ROUNDING = 1e-13
PROMAX_POWER = 4


def canonical_basis(standardised: np.ndarray, structure: Structure, rotation: str | None) -> np.ndarray:
    """Find the basis (L, L), for `Parameters.change_basis`, from all latent columns' standardised loadings (p, L)."""
    free = structure.free
    donor_factors = structure.donor_factors
    basis = np.eye(standardised.shape[1])
    basis[free, free] = _rotate(standardised[:, free], rotation)
    # Donor factors stay uncorrelated, even under promax.
    donor_rotation = None if rotation is None else "varimax"
    basis[donor_factors, donor_factors] = _rotate(standardised[:, donor_factors], donor_rotation)

    rotated = standardised @ basis
    summed_cubes = (rotated * rotated * rotated).sum(axis=0)
    return basis * np.where(summed_cubes < 0, -1, 1)


def _rotate(loadings: np.ndarray, method: str | None) -> np.ndarray:
    """Start from the principal axes, rotate them, and order them by the variance that they explain."""
    _, axes = np.linalg.eigh(loadings.T @ loadings)
    basis = axes[:, ::-1]
    if method is not None and loadings.shape[1] > 1:
        basis = basis @ varimax(loadings @ basis)
        if method == "promax":
            basis = basis @ _promax(loadings @ basis)
    explained = ((loadings @ basis) ** 2).sum(axis=0)
    return basis[:, np.argsort(-explained, kind="stable")]


def varimax(loadings: np.ndarray) -> np.ndarray:
    """Find the varimax rotation (K, K) of loadings (p, K), with Kaiser's normalisation.

    Features that the factors barely explain aren't scaled up in full: among thousands of genes their noise would
    decide the rotation.
    """
    communality = (loadings**2).sum(axis=1, keepdims=True)
    rows = loadings / np.sqrt(np.maximum(communality, WEAK_COMMUNALITY))
    current = _Varimax(rows, rows.T @ rows, np.eye(rows.shape[1]))
    history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=VARIMAX_MEMORY)
    for _ in range(MOST_VARIMAX_STEPS):
        angles = _quasi_newton_angles(current, history)
        largest = np.abs(angles).max()
        if not largest > VARIMAX_TOLERANCE:
            break
        angles *= min(1, LARGEST_ANGLE / largest)
        turned = current.turned(angles)
        while turned.criterion < (1 - ROUNDING) * current.criterion and np.abs(angles).max() > VARIMAX_TOLERANCE:
            angles /= 2
            turned = current.turned(angles)
        slope_change = current.slopes - turned.slopes
        if np.vdot(angles, slope_change) > 0:
            history.append((angles, slope_change))
        else:
            history.clear()
        current = turned
    return current.rotation


class _Varimax:
    """The criterion at one rotation, and its derivatives in the angle between each pair of axes, (K, K)."""

    def __init__(self, rows: np.ndarray, row_gram: np.ndarray, rotation: np.ndarray) -> None:
        self.rows = rows
        self.row_gram = row_gram
        self.rotation = rotation
        rotated = rows @ rotation
        powers = rotated * rotated
        rough_squares = powers.astype(np.float32)
        powers *= rotated
        gram = rotation.T @ row_gram @ rotation
        summed_squares = np.diag(gram)
        gradient = rotated.T @ powers - gram * summed_squares / len(rows)
        self.criterion = np.trace(gradient)
        self.slopes = gradient - gradient.T

        of_pairs = np.add.outer(np.diag(gradient), np.diag(gradient))
        of_means = (2 * np.outer(summed_squares, summed_squares) + 4 * gram**2) / len(rows)
        curvature = of_pairs - 6 * (rough_squares.T @ rough_squares) + of_means
        # In one angle the criterion is a sine wave. This is its curvature at the peak, kept away from zero.
        self.peak_curvature = np.maximum(np.hypot(curvature, 4 * self.slopes), 0.1 * of_pairs + ROUNDING)

    def turned(self, angles: np.ndarray) -> _Varimax:
        """Turn by antisymmetric `angles`, through Cayley's formula."""
        identity = np.eye(len(angles))
        turn = np.linalg.solve(identity - angles / 2, identity + angles / 2)
        return _Varimax(self.rows, self.row_gram, self.rotation @ turn)


def _quasi_newton_angles(current: _Varimax, history: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Divide the slopes by each pair's curvature, corrected by what earlier steps did to the slopes (L-BFGS)."""
    slopes = current.slopes
    shares = []
    for step, slope_change in reversed(history):
        shares.append(np.vdot(step, slopes) / np.vdot(step, slope_change))
        slopes = slopes - shares[-1] * slope_change
    angles = slopes / current.peak_curvature
    for step, slope_change in history:
        angles += step * (shares.pop() - np.vdot(slope_change, angles) / np.vdot(step, slope_change))
    return angles


def _promax(loadings: np.ndarray) -> np.ndarray:
    """Find oblique axes (K, K) that bring varimax loadings nearest to their own power, in which small ones vanish."""
    target = loadings * np.abs(loadings) ** (PROMAX_POWER - 1)
    basis = np.linalg.lstsq(loadings, target)[0]
    basis /= np.linalg.norm(basis, axis=0)
    # Each factor keeps a variance of one.
    return basis * np.linalg.norm(np.linalg.inv(basis), axis=1)
