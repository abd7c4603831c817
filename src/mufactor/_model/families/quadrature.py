"""Expectations over a Gaussian η, by the three-point Gauss-Hermite rule."""

from __future__ import annotations

import numpy as np

from ..._util.compiled import vectorised_kernel
from ..._util.elementary import exp, hyperbolic, log1p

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


@vectorised_kernel
def fill_logistic_moments(
    mean: np.ndarray, variance: np.ndarray, softplus: np.ndarray, share: np.ndarray, curvature: np.ndarray
) -> None:
    """Write `logistic_moments` of flat arrays into the last three.

    They are found at `-|mean|`, where nothing overflows, and reflected. The three nodes then share one exponential
    and one logarithm. Short loops run faster than a long one. Constants are cast, or they would force double precision.
    """
    real = mean.dtype.type
    one = real(1)
    two = real(2)
    for i in range(len(mean)):
        share[i] = exp(max(-abs(mean[i]), real(-LARGEST_LOG_MEAN)))  # For now, the odds at the middle node.
        softplus[i], curvature[i] = hyperbolic(min(max(real(3) * variance[i], real(0)), real(400)))
    for i in range(len(mean)):
        odds = share[i]
        half_sum = odds * softplus[i]  # Of the odds at the outer nodes, whose product is `odds²`.
        outer = two * half_sum + odds * odds  # (1 + low) (1 + high) - 1
        inverse = one / ((one + outer) * (one + odds))
        of_outer = (one + odds) * inverse
        reflected = ((half_sum + odds * odds) * of_outer + two * odds * (one + outer) * inverse) * real(1 / 3)
        share[i] = one - reflected if mean[i] > 0 else reflected
        curvature[i] *= odds * of_outer
        squared = odds * (two + odds)
        middle = squared * (two + squared)  # (1 + odds)⁴ - 1
        softplus[i] = outer + middle + outer * middle
    for i in range(len(mean)):
        softplus[i] = log1p(softplus[i]) * real(1 / 6) + max(mean[i], real(0))
