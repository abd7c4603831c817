"""Directions in a fit's space, such that every feature is nearly a sum of a few of them with positive weights.

They aren't a rotation, as they may depend on each other: the markers of three cell types point three ways in a plane.
So the search starts with both ends of every axis, and drops the least useful rays until K are left.
"""

from __future__ import annotations

import numpy as np
from scipy.optimize import nnls

from .varimax import varimax

PENALTY_IN_STANDARD_ERRORS = 1.2
LEAST_PENALTY = 0.025
"""What a standardised loading must exceed to count. Without a penalty, any wider cone would fit as well."""
FEWEST_FEATURES = 3
STEPS_BETWEEN_DROPS = 8
LAST_STEPS = 40
DROPPED_SHARE = 0.2
"""Of the surplus rays, at a time."""
WORTH_A_RAY = 0.5
LEAST_VARIANCE = 0.05
"""Of any mix of the rays' scores with unit length. It keeps Φ invertible."""


def find_rays(loadings: np.ndarray, n_cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Write uncorrelated factors' standardised loadings (p, K) as nearly `weights @ rays`, with rays of length one.

    `n_cells` (p,) counts the cells that have each feature.
    """
    penalty = _penalty(n_cells)
    weights, rays = _prune(loadings, penalty, most_loss=np.inf)
    _alternate(loadings, weights, rays, penalty, LAST_STEPS)

    # The penalty has chosen which weights are positive, and their sizes are fitted without it.
    is_used = weights > 0
    # A surplus ray may have none, and would then have no scores.
    unexplained = rays @ (loadings.T - rays.T @ weights)
    for ray in np.flatnonzero(is_used.sum(axis=1) < FEWEST_FEATURES):
        is_used[ray, np.argsort(-unexplained[ray])[:FEWEST_FEATURES]] = True
    for _ in range(STEPS_BETWEEN_DROPS):
        _update_weights(weights, rays, np.where(is_used, rays @ loadings.T, -np.inf))
    return weights.T, _independent(rays)


def count_rays(loadings: np.ndarray, n_cells: np.ndarray) -> int:
    """Count the rays that these loadings need. Each beyond K must be worth a share of the weakest direction."""
    weakest = np.linalg.eigvalsh(loadings.T @ loadings)[0]
    return len(_prune(loadings, _penalty(n_cells), most_loss=WORTH_A_RAY * weakest)[1])


def _penalty(n_cells: np.ndarray) -> np.ndarray:
    return np.maximum(PENALTY_IN_STANDARD_ERRORS / np.sqrt(n_cells), LEAST_PENALTY)


def _prune(loadings: np.ndarray, penalty: np.ndarray, most_loss: float) -> tuple[np.ndarray, np.ndarray]:
    """Drop rays until K are left, or the next would lose too much. Give the weights (rays, p) and the rays."""
    n_factors = loadings.shape[1]
    axes = np.linalg.eigh(loadings.T @ loadings)[1]
    axes = axes @ varimax(loadings @ axes)
    rays = np.vstack([axes.T, -axes.T])
    weights = np.zeros((len(rays), len(loadings)))
    while len(rays) > n_factors:
        _alternate(loadings, weights, rays, penalty, STEPS_BETWEEN_DROPS)
        for _ in range(int(np.ceil(DROPPED_SHARE * (len(rays) - n_factors)))):
            losses = _losses(weights, rays, penalty)
            if losses.min() > most_loss:
                return weights, rays
            weights = np.delete(weights, losses.argmin(), axis=0)
            rays = np.delete(rays, losses.argmin(), axis=0)
    return weights, rays


def _alternate(loadings: np.ndarray, weights: np.ndarray, rays: np.ndarray, penalty: np.ndarray, n_steps: int) -> None:
    """Lower the squared error plus the penalty, in the weights (rays, p) and the rays in turn. Both change in place."""
    for _ in range(n_steps):
        _update_weights(weights, rays, rays @ loadings.T - penalty)
        gram = weights @ weights.T
        targets = weights @ loadings
        for ray in np.flatnonzero(np.diag(gram) > 0):
            direction = targets[ray] - gram[ray] @ rays + gram[ray, ray] * rays[ray]
            rays[ray] = direction / np.linalg.norm(direction)


def _update_weights(weights: np.ndarray, rays: np.ndarray, targets: np.ndarray) -> None:
    for ray, cosines in enumerate(rays @ rays.T):
        weights[ray] = np.maximum(weights[ray] + targets[ray] - cosines @ weights, 0)


def _losses(weights: np.ndarray, rays: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Find what each ray's features would lose if the others stood in for it."""
    stand_ins = [nnls(np.delete(rays, ray, axis=0).T, rays[ray]) for ray in range(len(rays))]
    errors = np.array([error for _, error in stand_ins])
    extra_lengths = np.array([max(mix.sum() - 1, 0) for mix, _ in stand_ins])
    squares = (weights**2).sum(axis=1)
    # A stand-in that costs more than it gains isn't used.
    return np.minimum(squares * errors**2 + 2 * extra_lengths * (weights @ penalty), squares)


def _independent(rays: np.ndarray) -> np.ndarray:
    """Lift rays that depend on each other a little way out of their plane."""
    left, values, right = np.linalg.svd(rays)
    lifted = left * np.maximum(values, np.sqrt(LEAST_VARIANCE)) @ right
    return lifted / np.linalg.norm(lifted, axis=1, keepdims=True)
