"""Expectations over a Gaussian η, by the three-point Gauss-Hermite rule."""

from __future__ import annotations

import numpy as np

SQRT_3 = float(np.sqrt(3))
LOG_2PI = float(np.log(2 * np.pi))
LARGEST_LOG_MEAN = 40.0


def bounded_exp(values: np.ndarray) -> np.ndarray:
    """Exponentiate without overflow, in single precision too."""
    return np.exp(np.clip(values, -LARGEST_LOG_MEAN, LARGEST_LOG_MEAN))


def average(low: np.ndarray, middle: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Combine a function's values at the mean and at √3 standard deviations either side."""
    return (low + high + 4 * middle) * (1 / 6)


def logistic_moments(mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find `E log(1 + e^η)`, its derivative in the mean, and twice that in the variance."""
    step = np.sqrt(np.clip(3 * variance, 1e-6, 400))
    growth = np.exp(step)
    middle = bounded_exp(mean)
    low = middle / growth
    high = middle * growth
    softplus = average(np.log1p(low), np.log1p(middle), np.log1p(high))
    low_tail = 1 / (1 + low)
    high_tail = 1 / (1 + high)
    share = average(low * low_tail, middle / (1 + middle), high * high_tail)
    curvature = (high - low) * high_tail * low_tail / (2 * step)
    return softplus, share, curvature
