"""Depth from binary data, whose number of ones grows more slowly than depth once features are often detected.

A feature with `rate` r is detected in a cell of depth s with probability 1 - exp(-s r).
"""

from __future__ import annotations

import numpy as np

N_DEPTH_GROUPS = 32
N_ROUNDS = 30
LARGEST_SHARE = 0.999
"""A feature that every cell has, or a cell that has every feature, is taken to have this share."""
LOG_DEPTHS = np.linspace(-12, 7, 191)
"""Where the curve of detections is tabulated."""


def detection_rates(feature_shares: np.ndarray, cell_shares: np.ndarray) -> np.ndarray:
    """Find the rates, (features,), that give each feature and each cell its share of ones, at a mean depth of 1."""
    levels = (np.arange(N_DEPTH_GROUPS) + 0.5) / N_DEPTH_GROUPS
    ratios = np.quantile(cell_shares, levels)
    ratios /= max(ratios.mean(), cell_shares.mean() / 2)
    # Features with equal shares have equal rates, and there are few distinct shares.
    shares, of_feature, n_features = np.unique(feature_shares, return_inverse=True, return_counts=True)
    target = -np.log1p(-np.minimum(shares, LARGEST_SHARE))
    rates = target.copy()
    for _ in range(N_ROUNDS):
        depths = depths_from_detections(ratios, rates, shares, n_features)
        depths /= depths.mean()
        implied = -np.log(np.exp(-np.outer(depths, rates)).mean(axis=0))
        rates *= np.divide(target, implied, out=np.ones_like(rates), where=implied > 0)
    return rates[of_feature]


def depths_from_detections(
    ratios: np.ndarray, rates: np.ndarray, shares: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Find the depths at which cells would have `ratios` times the ones of the average cell, (cells,).

    The other arguments are (features,): each one's rate, its share of ones in the fit, and how much it counts.
    """
    curve = np.array([weights @ -np.expm1(-depth * rates) for depth in np.exp(LOG_DEPTHS)])
    is_rising = curve < LARGEST_SHARE * weights[rates > 0].sum()
    log_detections = np.log(np.maximum(ratios * (weights @ shares), curve[0]))
    return np.exp(np.interp(log_detections, np.log(curve[is_rising]), LOG_DEPTHS[is_rising]))
