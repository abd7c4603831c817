"""Binary values that say whether a count was above zero."""

from __future__ import annotations

import numpy as np

from .base import Link, Noise, Sites, Slopes, Total, register
from .bernoulli import Bernoulli
from .quadrature import SQRT_3, average, bounded_exp

N_MOMENT_NODES = 15
"""Of the Gauss-Hermite rule for predictions, whose η can be much less certain than that of an observed entry."""


@register
class Cloglog(Bernoulli):
    """1 if a Poisson count with mean `exp(η)` is positive, so that depth multiplies that mean as it does for counts."""

    name = "cloglog"
    link = Link.CLOGLOG

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        # A zero is a Poisson zero, whose expected log-probability is exact.
        weight = bounded_exp(mean + variance / 2)
        objective = -weight
        gradient = -weight

        ones = np.nonzero(y > 0)
        step = SQRT_3 * np.sqrt(np.broadcast_to(variance, y.shape)[ones].astype(np.float64) + 1e-10)
        rate = bounded_exp(mean[ones] + step * np.array([[-1], [0], [1]]))
        chance = -np.expm1(-rate)
        slope = rate * np.exp(-rate) / chance
        objective[ones] = average(*np.log(chance))
        gradient[ones] = average(*slope)
        weight[ones] = np.maximum(slope[0] - slope[2], 0) / (2 * step)
        return Sites(total(objective), gradient, weight, Slopes())

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        zero = np.exp(-bounded_exp(eta))
        return np.where(y > 0, zero, 0), np.where(y > 0, 1, zero)

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        return (rng.random(eta.shape) < _chance(eta)).astype(float)

    def moments(self, mean: np.ndarray, variance: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        nodes, weights = np.polynomial.hermite_e.hermegauss(N_MOMENT_NODES)
        sd = np.sqrt(variance)
        share = np.zeros_like(mean + sd)
        for node, weight in zip(nodes.tolist(), (weights / weights.sum()).tolist(), strict=True):
            share += weight * _chance(mean + node * sd)
        share = np.minimum(share, 1)
        return share, share * (1 - share)

    def start_intercept_shift(self, mean: np.ndarray) -> np.ndarray:
        return np.log(-np.log1p(-mean) / mean)


def _chance(eta: np.ndarray) -> np.ndarray:
    return -np.expm1(-bounded_exp(eta))
