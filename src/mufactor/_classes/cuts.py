"""First guesses at how a class might be two."""

from __future__ import annotations

import numpy as np
from scipy.special import entr

N_REFINEMENTS = 5


def cut(points: np.ndarray, start: int, rng: np.random.Generator) -> np.ndarray:
    """Say which points go to the second class. Successive starts look for different kinds of split."""
    if len(points) < 4 or not np.ptp(points, axis=0).any():
        return np.zeros(len(points), dtype=bool)
    points = points - points.mean(axis=0)
    variances, axes = np.linalg.eigh(points.T @ points / len(points))
    if start < 2:
        along = points @ axes[:, -1]
        return _two_means(points, along * (along**3).sum() > 0)
    white = points @ axes / np.sqrt(np.maximum(variances, 1e-9 * variances[-1]))
    sizes = (white**2).sum(axis=1)
    if start % 3 == 1:
        along = points @ points[rng.integers(len(points))]
        return _two_means(points, along > 0)
    direction = sizes @ white if start == 2 else white[rng.choice(len(white), p=sizes**3 / (sizes**3).sum())]
    return _minority(white, direction)


def _two_means(points: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Improve a cut by k-means, which finds parts of like size."""
    for _ in range(N_REFINEMENTS):
        if second.all() or not second.any():
            break
        one, other = (side @ points / side.sum() for side in (~second, second))
        second = points @ (other - one) > (other @ other - one @ one) / 2
    return second


def _minority(white: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Find a small part of whitened points: turn toward the greatest skewness, and cut where two Gaussians fit best."""
    for _ in range(N_REFINEMENTS):
        direction = (white @ direction) ** 2 @ white
        direction /= np.linalg.norm(direction) + 1e-300
    ordered = np.sort(along := white @ direction)[::-1]
    share = np.arange(1, len(white)) / len(white)
    between = (ordered[:-1].cumsum() / len(white)) ** 2 / (share * (1 - share))
    gains = -np.log(np.maximum(1 - between, 1e-9)) / 2 - entr(share) - entr(1 - share)
    # A lone outlier is no start for a class.
    least = min(10, len(white) // 2) - 1
    return along >= ordered[least + gains[least:].argmax()]
