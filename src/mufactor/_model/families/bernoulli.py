"""The Bernoulli family."""

from __future__ import annotations

import numpy as np
from scipy import special

from ..._data.moments import Ranges
from .base import Link, Noise, Sites, Slopes, Total, register
from .discrete import Discrete
from .quadrature import logistic_moments


@register
class Bernoulli(Discrete):
    """0 or 1, with log odds η."""

    name = "bernoulli"
    link = Link.LOGIT
    matches_zeros = True

    @classmethod
    def check_support(cls, modality: str, ranges: Ranges) -> None:
        super().check_support(modality, ranges)
        if not (ranges.whole and ranges.maximum.max() <= 1):
            raise ValueError(
                f"Modality {modality!r} has values other than 0 and 1. Binarise it, or use a count likelihood."
            )

    @classmethod
    def n_detected(cls, ranges: Ranges) -> np.ndarray:
        return np.minimum(ranges.count - ranges.at_minimum, ranges.at_minimum)

    @classmethod
    def eta_of_copy(cls, slope: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Only the logit treats 0 and 1 alike, so that `1 - y` has the opposite η.
        of_opposite = -1 if cls.link is Link.LOGIT else np.nan
        return np.where(slope > 0, 1.0, of_opposite), np.zeros_like(shift)

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        softplus, share, curvature = logistic_moments(mean, variance)
        return Sites(total(y * mean - softplus), y - share, curvature, Slopes())

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        zero = special.expit(-eta)
        return np.where(y > 0, zero, 0), np.where(y > 0, 1, zero)

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        return (rng.random(eta.shape) < special.expit(eta)).astype(float)

    def moments(self, mean: np.ndarray, variance: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        share = logistic_moments(mean, variance)[1]
        return share, share * (1 - share)

    def start_intercept_shift(self, mean: np.ndarray) -> np.ndarray:
        return -np.log1p(-mean)
