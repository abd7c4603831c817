"""Expectations over a Gaussian η, by the three-point Gauss-Hermite rule."""

from __future__ import annotations

import numpy as np

from ..._util.compiled import kernel
from ..._util.elementary import exp, log1p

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
    moments = np.empty((3, mean.size), mean.dtype)
    fill_logistic_moments(np.ravel(mean), like(mean, variance).ravel(), *moments)
    softplus, share, curvature = moments.reshape(3, *mean.shape)
    return softplus, share, curvature


def like(template: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Give values the shape and precision of a template, in the layout that compiled loops need."""
    if np.shape(values) != template.shape:
        values = np.broadcast_to(values, template.shape).copy()
    return np.ascontiguousarray(values, dtype=template.dtype)


@kernel
def fill_logistic_moments(
    mean: np.ndarray, variance: np.ndarray, softplus: np.ndarray, share: np.ndarray, curvature: np.ndarray
) -> None:
    """Write `logistic_moments` of flat arrays into the last three.

    Short loops run twice as fast as one long one. Constants are cast, or they would force double precision.
    """
    real = mean.dtype.type
    one = real(1)
    largest = real(LARGEST_LOG_MEAN)
    n_entries = len(mean)
    low = np.empty_like(mean)
    middle = np.empty_like(mean)
    high = np.empty_like(mean)
    for i in range(n_entries):
        curvature[i] = np.sqrt(min(max(real(3) * variance[i], real(1e-6)), real(400)))  # For now, the nodes' distance.
    for i in range(n_entries):
        high[i] = exp(curvature[i])
    for i in range(n_entries):
        middle[i] = exp(min(max(mean[i], -largest), largest))
    for i in range(n_entries):
        low[i] = middle[i] / high[i]
        high[i] *= middle[i]
    for i in range(n_entries):
        softplus[i] = log1p(low[i] + high[i] + low[i] * high[i])  # The outer nodes share a logarithm.
    for i in range(n_entries):
        softplus[i] += real(4) * log1p(middle[i])
    for i in range(n_entries):
        softplus[i] = softplus[i] * real(1 / 6) + max(mean[i] - largest, real(0))
    for i in range(n_entries):
        tails = one / ((one + low[i]) * (one + high[i]))
        outer = (low[i] + high[i] + real(2) * low[i] * high[i]) * tails
        share[i] = (outer + real(4) * middle[i] / (one + middle[i])) * real(1 / 6)
        curvature[i] = (high[i] - low[i]) * tails / (real(2) * curvature[i])
