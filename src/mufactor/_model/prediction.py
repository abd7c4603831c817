"""What the model expects of a tile of entries, and the residuals from it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from .families import Gaussian, Noise, Sites
from .problem import Modality

MOST_NODES = 24


@dataclass
class Prediction:
    """Some cells of one modality. Arrays are (cells, features), and continuous features are standardised."""

    modality: Modality
    cells: np.ndarray
    """Their positions among all cells."""
    samples: np.ndarray
    log_size: np.ndarray
    values: np.ndarray
    """NaN where not observed."""
    mean: np.ndarray
    """The posterior mean of η, size factor included."""
    variance: np.ndarray
    noise: Noise

    @property
    def raw_values(self) -> np.ndarray:
        """In the data's units."""
        return self.modality.center + self.modality.scale * self.values

    @cached_property
    def sites(self) -> Sites:
        return self.modality.family.sites(self.values, self.mean, self.variance, self.noise)

    @cached_property
    def left_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Mean and variance of η, inferred without the entry itself."""
        variance = self.variance / (1 - self.leverage)
        return self.mean - variance * self.sites.gradient, variance

    def expected(self, left_out: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Mean and variance of a new observation, in the data's units."""
        eta = self.left_out if left_out else (self.mean, self.variance)
        mean, variance = self.modality.family.moments(*eta, self.noise)
        return self.modality.center + self.modality.scale * mean, self.modality.scale**2 * variance

    @cached_property
    def leverage(self) -> np.ndarray:
        """The share of each entry's fitted η that comes from the entry itself."""
        return np.minimum(self.sites.weight * self.variance, 1 - 1e-9)

    def residuals(self, seed: int = 0) -> np.ndarray:
        """Leave-one-out quantile residuals: standard normal if the model is right, and NaN where not observed."""
        mean, variance = self.left_out
        if type(self.modality.family) is Gaussian:
            return (self.values - mean) / np.sqrt(variance + self.noise.dispersion)
        below, upto = self.cdf(np.nan_to_num(self.values))
        rng = np.random.default_rng([seed, self.modality.features.start, int(self.cells[0])])
        quantile = np.clip(below + rng.random(mean.shape) * (upto - below), 1e-15, 1 - 1e-15)
        return np.where(np.isnan(self.values), np.nan, special.ndtri(quantile))

    def cdf(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`P(Y < values)` and `P(Y <= values)`, predicted without the entries themselves."""
        mean, variance = self.left_out
        # The integrand is smooth unless η is uncertain compared with the noise.
        sharpness = np.quantile((self.sites.weight * variance).max(axis=1), 0.9)
        nodes, weights = np.polynomial.hermite_e.hermegauss(int(min(3 + 4 * sharpness, MOST_NODES)))
        sd, (below, upto) = np.sqrt(variance), np.zeros((2, *mean.shape))
        for node, weight in zip(nodes, weights / weights.sum(), strict=True):
            low, high = self.modality.family.cdf(values, mean + node * sd, self.noise)
            below += weight * low
            upto += weight * high
        return below, upto
