"""What the model expects of a tile of entries, and the residuals from it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from .._model.families import Link, Noise, Sites
from .._model.problem import Modality

SHARPEST, SHARP_COUNTS = 5.25, 2.0
"""The most that quadrature is asked to resolve: η's variance over that of the noise."""
LIMITS = 1e-15, 1 - 1e-15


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
    shared_variance: np.ndarray | float = 0.0
    """The part of `variance` that comes from the sample's effects, as it is for the sample's typical cell."""
    prior_variance: np.ndarray | float = np.inf
    """Of each feature's η among the cells of a sample."""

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
        variance = self._entry_variance / (1 - self.leverage)
        return self.mean - variance * self.sites.gradient, variance

    def expected(self, left_out: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Mean and variance of a new observation, in the data's units."""
        eta = self.left_out if left_out else (self.mean, self.variance)
        mean, variance = self.modality.family.moments(*eta, self.noise)
        return self.modality.center + self.modality.scale * mean, self.modality.scale**2 * variance

    @cached_property
    def leverage(self) -> np.ndarray:
        """The share of each entry's fitted η that comes from the entry itself."""
        return np.minimum(self.sites.weight * self._entry_variance, 1 - 1e-9)

    @cached_property
    def _entry_variance(self) -> np.ndarray:
        """Fit the shared variance to each entry. A large count pins its own η, whatever its sample's effects are."""
        if not self.modality.family.is_discrete:
            return self.variance
        weight, seen = self.sites.weight, ~np.isnan(self.values)
        # Without the entry, η can be no less certain than it is without any data.
        own = np.minimum(
            self.variance - self.shared_variance, 1 / (weight + 1 / np.maximum(self.prior_variance, 1e-12))
        )
        free = np.maximum(1 - weight * own, 1e-9)
        typical = (1e-9 + np.sum(free, axis=0, where=seen)) / (1e-9 + seen.sum(axis=0))
        shared = self.shared_variance * np.where(seen, free / typical, 1) ** 2
        return own + np.minimum(shared, 0.9 * free / np.maximum(weight, 1e-12))

    def residuals(self, seed: int = 0) -> np.ndarray:
        """Leave-one-out quantile residuals: standard normal if the model is right, and NaN where not observed."""
        mean, variance = self.left_out
        if self.modality.family.is_conjugate:
            return (self.values - mean) / np.sqrt(variance + self.noise.dispersion)
        below, upto = self.cdf(np.nan_to_num(self.values))
        rng = np.random.default_rng([seed, self.modality.features.start, int(self.cells[0])])
        quantile = np.clip(below + rng.random(mean.shape) * (upto - below), *LIMITS)
        return np.where(np.isnan(self.values), np.nan, special.ndtri(quantile))

    def cdf(self, values: np.ndarray) -> np.ndarray:
        """`P(Y < values)` and `P(Y <= values)`, predicted without the entries themselves."""
        family, (mean, variance) = self.modality.family, self.left_out
        # The integrand is smooth unless η is uncertain compared with the noise.
        sharpness, is_count = self.sites.weight * variance, family.link is Link.LOG
        reach = min(np.quantile(sharpness.max(axis=1), 0.9), SHARP_COUNTS if is_count else SHARPEST)
        nodes, weights = np.polynomial.hermite_e.hermegauss(int(3 + 4 * reach))
        sd, chances = np.sqrt(variance), np.zeros((2, *mean.shape))
        for node, weight in zip(nodes, weights / weights.sum(), strict=True):
            for total, chance in zip(chances, family.cdf(values, mean + node * sd, self.noise), strict=True):
                total += weight * chance
        if is_count and (sharp := sharpness > reach + 0.5).any():
            chances[:, sharp] = self._sharp_cdf(values[sharp], sharp)
        return chances

    def _sharp_cdf(self, values: np.ndarray, at: np.ndarray) -> np.ndarray:
        """Integrate in closed form, since the probit of a large count's cdf is nearly linear in η."""
        noise = Noise(*(np.broadcast_to(own, at.shape)[at] for own in self.noise))
        (mean, variance), centre, step = (own[at] for own in self.left_out), self.mean[at], np.sqrt(self.variance[at])
        before, after = (
            special.ndtri(np.clip(self.modality.family.cdf(values, centre + side * step, noise), *LIMITS))
            for side in (-1, 1)
        )
        slope = (after - before) / (2 * step)
        return special.ndtr(((before + after) / 2 + slope * (mean - centre)) / np.sqrt(1 + slope**2 * variance))
