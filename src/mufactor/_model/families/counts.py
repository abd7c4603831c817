"""The Poisson and negative binomial families."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from scipy import special

from ..._util.compiled import kernel
from .base import Noise, Sites, Slopes, Total, register
from .discrete import Discrete
from .quadrature import bounded_exp, logistic_moments


@register
class Poisson(Discrete):
    """Counts with mean `exp(η)`."""

    name = "poisson"
    heavier_tailed: ClassVar[str | None] = "negative_binomial"

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        rate = bounded_exp(mean + 0.5 * variance)
        constant, _ = count_terms(y, np.zeros(y.shape[1]))
        return Sites(total(y * mean - rate) + constant, y - rate, rate, Slopes())

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        rate = bounded_exp(eta)
        return _count_cdf(y, -rate, lambda count, entries: special.gammaincc(count + 1, rate[entries]))

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(bounded_exp(eta)).astype(float)

    def moments(self, mean: np.ndarray, variance: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        rate = bounded_exp(mean + variance / 2)
        alpha = noise.dispersion if self.has_dispersion else 0
        return rate, rate + rate**2 * ((1 + alpha) * bounded_exp(variance) - 1)


@register
class NegativeBinomial(Poisson):
    """Counts with mean `μ = exp(η)` and variance `μ + α μ²`."""

    name = "negative_binomial"
    heavier_tailed = None
    has_dispersion = True
    log_dispersion_sd = 1.5

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        # In the log odds `η + log α` this is a binomial likelihood, with `y + 1 / α` trials.
        alpha = noise.dispersion.astype(np.float64)
        softplus, share, curvature = logistic_moments(mean + np.log(noise.dispersion), variance)
        trials = y + 1 / noise.dispersion
        gradient = y - trials * share
        constant, constant_slope = count_terms(y, alpha)
        objective = total(y * mean - trials * softplus) + constant
        alpha_slope = constant_slope + total(softplus - share) / alpha - total(y * share)
        return Sites(objective, gradient, trials * curvature, Slopes(alpha_slope, total(share * share) / 2))

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        odds = bounded_exp(eta) * noise.dispersion
        size = np.broadcast_to(1 / noise.dispersion, eta.shape)

        def up_to(count: np.ndarray, entries: np.ndarray) -> np.ndarray:
            return special.betainc(size[entries], count + 1, 1 / (1 + odds[entries]))

        return _count_cdf(y, -size * np.log1p(odds), up_to)

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        rate = rng.gamma(1 / noise.dispersion, noise.dispersion * bounded_exp(eta))
        return rng.poisson(rate).astype(float)

    def start_dispersion(self, residual_variance: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return np.clip(residual_variance - 1 / mean, 0.2, 2)


def _count_cdf(
    y: np.ndarray, log_zero: np.ndarray, cdf: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Most counts are zero, so the costly `cdf` runs only on the rest. Fractional counts are rounded."""
    counts = np.rint(y)
    up_to = np.exp(log_zero)
    below = np.where(counts > 0, up_to, 0)
    up_to[counts > 0] = cdf(counts[counts > 0], counts > 0)
    below[counts > 1] = cdf(counts[counts > 1] - 1, counts > 1)
    return below, up_to


@kernel
def count_terms(counts: np.ndarray, alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Column sums of `log[Γ(y + r) / (Γ(r) r^y y!)]`, with `r = 1 / alpha`, and of its derivative in `log(alpha)`.

    The term is zero at `y = 0`, and `-log(y!)` at `alpha = 0`.
    """
    value, slope = np.zeros(len(alpha)), np.zeros(len(alpha))
    for row in range(counts.shape[0]):
        for column in range(counts.shape[1]):
            y = np.float64(counts[row, column])
            if y == 0 or y == 1:
                continue
            a = alpha[column]
            if y <= 12 and y == np.floor(y):
                product = 1.0
                for k in range(1, int(y)):
                    product *= (1 + a * k) / (k + 1)
                    slope[column] += a * k / (1 + a * k)
                value[column] += math.log(product)
                continue
            value[column] -= math.lgamma(y + 1)
            if a > 0:
                value[column] += math.lgamma(y + 1 / a) - math.lgamma(1 / a) + y * math.log(a)
                slope[column] += y - (_digamma(y + 1 / a) - _digamma(1 / a)) / a
    return value, slope


@kernel
def _digamma(x: float) -> float:
    total = 0.0
    while x < 10:
        total -= 1 / x
        x += 1
    u = 1 / (x * x)
    return total + math.log(x) - 0.5 / x - u * (1 / 12 - u * (1 / 120 - u * (1 / 252 - u / 240)))
