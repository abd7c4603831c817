"""First guesses at how a class might be two."""

from __future__ import annotations

import numpy as np
from scipy.special import entr

N_REFINEMENTS = 5
FEWEST_POINTS = 4
SMALLEST_MINORITY = 10
"""A lone outlier is no start for a class."""


def cut(points: np.ndarray, start: int, rng: np.random.Generator) -> np.ndarray:
    """Say which points, (n, K), go to the second class. Successive starts look for different kinds of split.

    Starts 0 and 1 halve the longest axis, and start 2 looks for a small part where the points are skewed. Of the later
    ones, every third halves a random direction, and the others look for a small part around a random outlier.
    """
    if len(points) < FEWEST_POINTS or not np.ptp(points, axis=0).any():
        return np.zeros(len(points), dtype=bool)
    points = points - points.mean(axis=0)
    variances, axes = np.linalg.eigh(points.T @ points / len(points))
    if start < 2:
        along = points @ axes[:, -1]
        # An eigenvector's sign is arbitrary, so the skewness says which side is the second.
        skewness = (along**3).sum()
        return _two_means(points, along * skewness > 0)
    if start % 3 == 1:
        along = points @ points[rng.integers(len(points))]
        return _two_means(points, along > 0)

    white = points @ axes / np.sqrt(np.maximum(variances, 1e-9 * variances[-1]))
    squared_lengths = (white**2).sum(axis=1)
    if start == 2:
        return _minority(white, squared_lengths @ white)
    remoteness = squared_lengths**3
    outlier = rng.choice(len(white), p=remoteness / remoteness.sum())
    return _minority(white, white[outlier])


def _two_means(points: np.ndarray, in_second: np.ndarray) -> np.ndarray:
    """Improve a cut by k-means, which finds parts of like size."""
    for _ in range(N_REFINEMENTS):
        if in_second.all() or not in_second.any():
            break
        in_first = ~in_second
        first_mean = in_first @ points / in_first.sum()
        second_mean = in_second @ points / in_second.sum()
        midway = (second_mean @ second_mean - first_mean @ first_mean) / 2
        in_second = points @ (second_mean - first_mean) > midway
    return in_second


def _minority(white: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Find a small part of whitened points: turn toward the greatest skewness, and cut where two Gaussians fit best."""
    n_points = len(white)
    for _ in range(N_REFINEMENTS):
        direction = (white @ direction) ** 2 @ white
        direction /= np.linalg.norm(direction) + 1e-300
    along = white @ direction
    falling = np.sort(along)[::-1]

    # For a cut after each point: the share cut off, the variance between the parts, and the gain in log-likelihood.
    share = np.arange(1, n_points) / n_points
    between = (falling[:-1].cumsum() / n_points) ** 2 / (share * (1 - share))
    gains = -np.log(np.maximum(1 - between, 1e-9)) / 2 - entr(share) - entr(1 - share)
    earliest = min(SMALLEST_MINORITY, n_points // 2) - 1
    best = earliest + gains[earliest:].argmax()
    return along >= falling[best]
