"""The Poisson and negative binomial families."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import numpy as np
from scipy import special

from ..._util import scratch
from ..._util.compiled import inlined, kernel, vectorised_kernel
from ..._util.elementary import log1p
from .base import Noise, Sites, Slopes, Total, register
from .discrete import Discrete
from .quadrature import LARGEST_LOG_MEAN, LOG_2PI, bounded_exp, fill_logistic_moments, like


@register
class Poisson(Discrete):
    """Counts with mean `exp(η)`."""

    name = "poisson"
    heavier_tailed: ClassVar[str | None] = "negative_binomial"

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        rate = bounded_exp(mean + 0.5 * variance)
        constant = count_terms(y, np.zeros(y.shape[1]))[0]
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
        if total.seen is not None:
            # A zero whose mean is zero adds nothing to any sum.
            mean = np.where(total.seen, mean, -2 * LARGEST_LOG_MEAN)
        y = like(mean, y)
        alpha = noise.dispersion.astype(mean.dtype)
        gradient = scratch.empty(mean.shape, mean.dtype)
        weight = scratch.empty(mean.shape, mean.dtype)
        sums = _binomial_terms(y, like(mean, mean), like(mean, variance), alpha, gradient, weight)
        objective, alpha_slope, alpha_bend = sums[:3] + count_terms(y, alpha.astype(np.float64))
        slopes = Slopes(alpha_slope, dispersion_information=sums[3] / 2, dispersion_curvature=-alpha_bend)
        return Sites(objective, gradient, weight, slopes)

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


@vectorised_kernel
def _binomial_terms(
    counts: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    alpha: np.ndarray,
    gradient: np.ndarray,
    weight: np.ndarray,
) -> np.ndarray:
    """In the log odds `η + log α`, a negative binomial is a binomial with `y + size` trials, where `size = 1 / α`.

    Fills in the gradients and weights, and returns four sums by column: the objective without `count_terms`, its
    first two derivatives in `log α`, and roughly twice the expected information about that.
    """
    n_rows, n_columns = counts.shape
    log_alpha = np.log(alpha)
    size = np.reciprocal(alpha)
    objective = np.zeros(n_columns)  # Steps are judged by its last digits.
    slope = np.zeros(n_columns, mean.dtype)
    bend = np.zeros(n_columns, mean.dtype)
    squares = np.zeros(n_columns, mean.dtype)
    log_odds = np.empty(n_columns, mean.dtype)
    softplus = np.empty(n_columns, mean.dtype)
    share = np.empty(n_columns, mean.dtype)
    # Each inner loop touches few arrays, or the compiler wouldn't vectorise it.
    for i in range(n_rows):
        for j in range(n_columns):
            log_odds[j] = mean[i, j] + log_alpha[j]
        fill_logistic_moments(log_odds, variance[i], softplus, share, weight[i])
        for j in range(n_columns):
            trials = counts[i, j] + size[j]
            gradient[i, j] = counts[i, j] - trials * share[j]
            weight[i, j] *= trials
        for j in range(n_columns):
            objective[j] += counts[i, j] * mean[i, j] - (counts[i, j] + size[j]) * softplus[j]
            squares[j] += share[j] * share[j]
        for j in range(n_columns):
            excess = (softplus[j] - share[j]) * size[j]
            slope[j] += excess - counts[i, j] * share[j]
            bend[j] += share[j] * size[j] - excess - weight[i, j]
    sums = np.empty((4, n_columns))
    sums[0] = objective
    sums[1] = slope
    sums[2] = bend
    sums[3] = squares
    return sums


@kernel
def count_terms(counts: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Column sums of `log[Γ(y + r) / (Γ(r) r^y y!)]`, with `r = 1 / α`, and of its two derivatives in `log α`.

    The term is zero at `y = 0` and `y = 1`, which most counts are, and `-log(y!)` at `α = 0`.
    """
    n_rows, n_columns = counts.shape
    size = np.where(alpha > 0, 1 / alpha, 1.0)
    log_size = np.empty(n_columns)
    at_size = np.empty((3, n_columns))
    for j in range(n_columns):
        log_size[j] = log1p(size[j] - 1)
        at_size[0, j], at_size[1, j], at_size[2, j] = _log_gamma(size[j])

    sums = np.zeros((3, n_columns))
    columns = np.empty(n_columns, np.uint32)
    y = np.empty(n_columns)
    log_factorial = np.empty(n_columns)
    log_gamma = np.empty(n_columns)
    digamma = np.empty(n_columns)
    trigamma = np.empty(n_columns)
    for i in range(n_rows):
        # List the row's other counts without a branch, so that the costly loops run over them alone, and vectorise.
        n_found = np.uint32(0)
        for j in range(n_columns):
            columns[n_found] = j
            n_found = np.uint32(n_found + np.uint32(counts[i, j] * counts[i, j] != counts[i, j]))
        for k in range(n_found):
            y[k] = counts[i, columns[k]]
            log_gamma[k] = y[k] + size[columns[k]]
        for k in range(n_found):
            log_factorial[k] = _log_gamma(y[k] + 1)[0]
        for k in range(n_found):
            log_gamma[k], digamma[k], trigamma[k] = _log_gamma(log_gamma[k])
        for k in range(n_found):
            column = columns[k]
            sums[0, column] -= log_factorial[k]
            if alpha[column] > 0:
                rise = (digamma[k] - at_size[1, column]) * size[column]
                sums[0, column] += log_gamma[k] - at_size[0, column] - y[k] * log_size[column]
                sums[1, column] += y[k] - rise
                sums[2, column] += rise + (trigamma[k] - at_size[2, column]) * size[column] ** 2
    return sums


@inlined
def _log_gamma(x: float) -> tuple[float, float, float]:
    """`log Γ(x)` and its first two derivatives, by Stirling's series at `x + 4`. The first two have nine decimals."""
    outer = x * (x + 3)
    product = outer * (outer + 2)  # x (x + 1) (x + 2) (x + 3)
    product_slope = (2 * x + 3) * (2 * outer + 2) / product
    product_bend = (12 * outer + 22) / product - product_slope**2  # Both are of the product's logarithm.
    log_shifted = log1p(x + 3)
    inverse = 1 / (x + 4)
    u = inverse * inverse
    series = inverse * (1 / 12 - u * (1 / 360 - u * (1 / 1260 - u * (1 / 1680 - u * (1 / 1188)))))
    series_slope = -u * (1 / 12 - u * (1 / 120 - u * (1 / 252 - u * (1 / 240 - u * (1 / 132)))))
    value = (x + 3.5) * log_shifted - (x + 4) + LOG_2PI / 2 + series - log1p(product - 1)
    slope = log_shifted - inverse / 2 + series_slope - product_slope
    bend = inverse + u / 2 + u * inverse * (1 / 6 - u * (1 / 30)) - product_bend
    return value, slope, bend
