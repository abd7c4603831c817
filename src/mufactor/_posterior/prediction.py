"""What the model expects of a tile of entries, and the residuals from it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from .._model.families import Link, Noise, Sites
from .._model.problem import Modality

SHARPEST = 5.25
"""The most that quadrature is asked to resolve: η's variance over that of the noise."""
SHARPEST_COUNTS = 2.0
"""The same for counts, which have a closed form beyond it."""
LARGEST_SHARED_LEVERAGE = 0.9
"""As a share of what the cell's own variance leaves, so that no entry decides its η alone."""
SMALLEST_CHANCE = 1e-15
"""Keeps normal quantiles finite."""


@dataclass
class Prediction:
    """Some cells of one modality. Arrays are (cells, features), and continuous features are standardised."""

    modality: Modality
    cells: np.ndarray
    """Their positions among all cells."""
    samples: np.ndarray
    """Each cell's sample."""
    log_size: np.ndarray
    """Each cell's log size factor."""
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
        mean = self.mean - variance * self.sites.gradient
        return mean, variance

    def expected(self, left_out: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Mean and variance of a new observation, in the data's units."""
        modality = self.modality
        eta_mean, eta_variance = self.left_out if left_out else (self.mean, self.variance)
        mean, variance = modality.family.moments(eta_mean, eta_variance, self.noise)
        return modality.center + modality.scale * mean, modality.scale**2 * variance

    @cached_property
    def leverage(self) -> np.ndarray:
        """The share of each entry's fitted η that comes from the entry itself."""
        return np.minimum(self.sites.weight * self._entry_variance, 1 - 1e-9)

    @cached_property
    def _entry_variance(self) -> np.ndarray:
        """Fit the shared variance to each entry. A large count pins its own η, whatever its sample's effects are."""
        if not self.modality.family.is_discrete:
            return self.variance
        weight = self.sites.weight
        seen = ~np.isnan(self.values)

        # Without the entry, η can be no less certain than it is without any data.
        prior_precision = 1 / np.maximum(self.prior_variance, 1e-12)
        own_variance = np.minimum(self.variance - self.shared_variance, 1 / (weight + prior_precision))

        # An error in the sample's effects reaches η only as far as the entry leaves it free.
        free = np.maximum(1 - weight * own_variance, 1e-9)
        typically_free = (1e-9 + np.sum(free, axis=0, where=seen)) / (1e-9 + seen.sum(axis=0))
        shared_variance = self.shared_variance * np.where(seen, free / typically_free, 1) ** 2
        most_shared = LARGEST_SHARED_LEVERAGE * free / np.maximum(weight, 1e-12)
        return own_variance + np.minimum(shared_variance, most_shared)

    def residuals(self, seed: int = 0) -> np.ndarray:
        """Leave-one-out quantile residuals: standard normal if the model is right, and NaN where not observed."""
        mean, variance = self.left_out
        if self.modality.family.is_conjugate:
            return (self.values - mean) / np.sqrt(variance + self.noise.dispersion)
        below, upto = self.cdf(np.nan_to_num(self.values))
        quantile = below + self._uniform(seed) * (upto - below)
        return np.where(np.isnan(self.values), np.nan, _probit(quantile))

    def _uniform(self, seed: int) -> np.ndarray:
        """Give each cell its own stretch of one random stream, so that it doesn't matter which tile holds it."""
        stream = np.random.PCG64([seed, self.modality.features.start])
        rng = np.random.Generator(stream)
        draws = np.empty(self.values.shape)
        n_cells_skipped = np.diff(self.cells, prepend=-1) - 1
        for row, n_skipped in zip(draws, n_cells_skipped.tolist(), strict=True):
            stream.advance(n_skipped * len(row))
            rng.random(out=row)
        return draws

    def cdf(self, values: np.ndarray) -> np.ndarray:
        """`P(Y < values)` and `P(Y <= values)`, predicted without the entries themselves: (2, cells, features)."""
        family = self.modality.family
        is_count = family.link is Link.LOG
        mean, variance = self.left_out
        sd = np.sqrt(variance)

        # The integrand is smooth unless η is uncertain compared with the noise. Take enough nodes for most cells.
        sharpness = self.sites.weight * variance
        resolved = min(np.quantile(sharpness.max(axis=1), 0.9), SHARPEST_COUNTS if is_count else SHARPEST)
        nodes, weights = np.polynomial.hermite_e.hermegauss(int(3 + 4 * resolved))

        chances = np.zeros((2, *mean.shape))
        for node, weight in zip(nodes, weights / weights.sum(), strict=True):
            below, upto = family.cdf(values, mean + node * sd, self.noise)
            chances[0] += weight * below
            chances[1] += weight * upto
        if is_count:
            too_sharp = sharpness > resolved + 0.5
            if too_sharp.any():
                chances[:, too_sharp] = self._sharp_cdf(values[too_sharp], too_sharp)
        return chances

    def _sharp_cdf(self, values: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Integrate in closed form, since the probit of a large count's cdf is nearly linear in η: (2, values)."""
        family = self.modality.family
        noise = Noise(
            dispersion=np.broadcast_to(self.noise.dispersion, entries.shape)[entries],
            df=np.broadcast_to(self.noise.df, entries.shape)[entries],
        )
        # The line goes through one standard deviation on either side of the fitted η.
        centre = self.mean[entries]
        step = np.sqrt(self.variance[entries])
        before = _probit(np.stack(family.cdf(values, centre - step, noise)))
        after = _probit(np.stack(family.cdf(values, centre + step, noise)))
        slope = (after - before) / (2 * step)

        mean, variance = self.left_out
        at_mean = (before + after) / 2 + slope * (mean[entries] - centre)
        return special.ndtr(at_mean / np.sqrt(1 + slope**2 * variance[entries]))


def _probit(chances: np.ndarray) -> np.ndarray:
    return special.ndtri(np.clip(chances, SMALLEST_CHANCE, 1 - SMALLEST_CHANCE))
