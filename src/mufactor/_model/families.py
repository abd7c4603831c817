"""Observation models. Each turns the mean and variance of η into a gradient and a weight for every entry."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import special

from . import kernels

_SQRT_3 = float(np.sqrt(3))
_LOG_2PI = float(np.log(2 * np.pi))
_MAX_LOG_MEAN = 40.0


class Noise(NamedTuple):
    """Each feature's dispersion, and Student's degrees of freedom."""

    dispersion: np.ndarray
    df: np.ndarray


class Slopes(NamedTuple):
    """By feature: gradient and Fisher information of the objective in log dispersion, and in log `df`."""

    dispersion: Any = 0.0
    dispersion_information: Any = 0.0
    df: Any = 0.0
    df_information: Any = 0.0


class Sites(NamedTuple):
    """`E log p(y | η)` summed by feature, its derivative in η's mean, and -2 times that in η's variance."""

    objective: np.ndarray
    gradient: np.ndarray
    weight: np.ndarray
    slopes: Slopes
    n_densities: Any = None
    """How many of a feature's entries have a density, which depends on its units."""


class Total:
    """Sums an array over the observed entries of each column."""

    def __init__(self, seen: np.ndarray | None, n_rows: int) -> None:
        self.seen = seen
        self.count = n_rows if seen is None else seen.sum(axis=0, dtype=np.float64)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        # Over one tile the working precision is enough, and BLAS sums faster than NumPy.
        ones = np.ones(len(values), values.dtype)
        return (ones @ (values if self.seen is None else values * self.seen)).astype(np.float64)


class Family:
    """Continuous families see standardised values, and discrete ones see the data as they are."""

    name: ClassVar[str]
    discrete: ClassVar[bool] = False
    has_dispersion: ClassVar[bool] = True

    def sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise) -> Sites:
        """Evaluate (cells, features) entries. Those that are NaN get no gradient and no weight."""
        missing = np.isnan(y)
        if not missing.any():
            return self._sites(y, mean, variance, noise, Total(None, len(y)))._replace(n_densities=len(y))
        seen = (~missing).astype(y.dtype)
        total = Total(seen, len(y))
        sites = self._sites(np.where(missing, 0, y), mean, variance, noise, total)
        return sites._replace(gradient=sites.gradient * seen, weight=sites.weight * seen, n_densities=total.count)

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        raise NotImplementedError

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        """`P(Y < y)` and `P(Y <= y)`, given η."""
        raise NotImplementedError

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def moments(self, mean: np.ndarray, variance: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        """Mean and variance of a new observation when η is Gaussian."""
        return mean, variance + noise.dispersion

    def information_share(self, noise: Noise) -> Any:
        """How much of an entry's weight is information about η."""
        return 1.0


class Gaussian(Family):
    """`N(η, ψ)`."""

    name = "gaussian"

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        residual, n_cells = y - mean, total.count
        gradient = residual / noise.dispersion
        squares = total(residual * residual + variance) / noise.dispersion
        objective = -0.5 * (squares + n_cells * (_LOG_2PI + np.log(noise.dispersion, dtype=np.float64)))
        weight = np.broadcast_to(1 / noise.dispersion, y.shape)
        return Sites(objective, gradient, weight, Slopes((squares - n_cells) / 2, n_cells / 2))

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        below = special.ndtr((y - eta) / np.sqrt(noise.dispersion))
        return below, below

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        return eta + np.sqrt(noise.dispersion) * rng.standard_normal(eta.shape)


class StudentT(Family):
    """`η + √ψ t`. Its objective is the bound from writing t as a scale mixture of Gaussians."""

    name = "student_t"

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        residual, n_cells = y - mean, total.count
        ratio = (residual * residual + variance) / (noise.df * noise.dispersion)
        shrink = 1 / (1 + ratio)
        weight = shrink * ((noise.df + 1) / (noise.df * noise.dispersion))
        df, psi = noise.df.astype(np.float64), noise.dispersion.astype(np.float64)
        logs, pull = total(np.log1p(ratio)), (df + 1) * total(ratio * shrink)
        constant = special.gammaln((df + 1) / 2) - special.gammaln(df / 2) - np.log(df * np.pi * psi) / 2
        digammas = special.digamma((df + 1) / 2) - special.digamma(df / 2)
        trigammas = special.polygamma(1, df / 2) - special.polygamma(1, (df + 1) / 2)
        slopes = Slopes(
            dispersion=(pull - n_cells) / 2,
            dispersion_information=n_cells * df / (2 * df + 6),
            df=(n_cells * (df * digammas - 1) - df * logs + pull) / 2,
            df_information=n_cells * (df**2 * trigammas / 4 - df * (df + 5) / (2 * (df + 1) * (df + 3))),
        )
        return Sites(n_cells * constant - (df + 1) / 2 * logs, weight * residual, weight, slopes)

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        below = special.stdtr(noise.df, (y - eta) / np.sqrt(noise.dispersion))
        return below, below

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        return eta + np.sqrt(noise.dispersion) * rng.standard_t(noise.df, eta.shape)

    def moments(self, mean: np.ndarray, variance: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        inflation = np.divide(noise.df, noise.df - 2, out=np.full_like(noise.df, np.inf), where=noise.df > 2)
        return mean, variance + noise.dispersion * inflation

    def information_share(self, noise: Noise) -> Any:
        # The bound's weights average 1 / ψ, which exceeds the Fisher information by this factor.
        return (noise.df + 1) / (noise.df + 3)


@dataclass(frozen=True)
class CensoredGaussian(Gaussian):
    """A Gaussian in which a value at or past a limit says only that the limit was reached."""

    name = "censored"
    lower: np.ndarray = field(default_factory=lambda: np.array(-np.inf))
    upper: np.ndarray = field(default_factory=lambda: np.array(np.inf))

    def side(self, y: np.ndarray) -> np.ndarray:
        """-1 at the lower limit, 1 at the upper, and 0 between them."""
        return (y >= self.upper.astype(y.dtype)).astype(np.int8) - (y <= self.lower.astype(y.dtype))

    def sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise) -> Sites:
        sites = super().sites(y, mean, variance, noise)
        return sites._replace(n_densities=sites.n_densities - np.count_nonzero(self.side(y), axis=0))

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        residual = y - mean
        squares = (residual * residual + variance) / noise.dispersion
        objective = -0.5 * (squares + _LOG_2PI + np.log(noise.dispersion))
        gradient, weight = residual / noise.dispersion, np.ones_like(y) / noise.dispersion
        slope = (squares - 1) / 2

        side = self.side(y)
        at = np.nonzero(side)
        sign, sd = side[at], np.sqrt(noise.dispersion, dtype=np.float64)[at[1]]
        limits = [np.broadcast_to(limit, y.shape)[at] for limit in (self.upper, self.lower)]
        beyond = sign * (mean[at] - np.where(sign > 0, *limits)) / sd
        step = _SQRT_3 * np.sqrt(np.broadcast_to(variance, y.shape)[at] + 1e-10) / sd
        nodes = beyond + step * np.array([[-1], [0], [1]])
        logs = special.log_ndtr(nodes)
        hazard = np.exp(-(nodes**2 + _LOG_2PI) / 2 - logs)
        objective[at], gradient[at] = _average(*logs), sign * _average(*hazard) / sd
        weight[at] = np.maximum(hazard[0] - hazard[2], 0) / (2 * step * sd**2)
        slope[at] = -_average(*(hazard * nodes)) / 2
        # EM's curvature, which counts censored entries in full, never overshoots.
        return Sites(total(objective), gradient, weight, Slopes(total(slope), total.count / 2))

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        below, side = super().cdf(np.clip(y, self.lower, self.upper), eta, noise)[0], self.side(y)
        return np.where(side < 0, 0, below), np.where(side > 0, 1, below)

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        return np.clip(super().sample(eta, noise, rng), self.lower, self.upper)


class Poisson(Family):
    """Counts with mean `exp(η)`."""

    name, discrete, has_dispersion = "poisson", True, False

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        rate = _exp(mean + 0.5 * variance)
        objective = total(y * mean - rate) + kernels.count_terms(y, np.zeros(y.shape[1]))[0]
        return Sites(objective, y - rate, rate, Slopes())

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        rate = _exp(eta)
        return _count_cdf(y, -rate, lambda k, at: special.gammaincc(k + 1, rate[at]))

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(_exp(eta)).astype(float)

    def moments(self, mean: np.ndarray, variance: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        rate, alpha = _exp(mean + variance / 2), noise.dispersion if self.has_dispersion else 0
        return rate, rate + rate**2 * ((1 + alpha) * _exp(variance) - 1)


class NegativeBinomial(Poisson):
    """Counts with mean `μ = exp(η)` and variance `μ + α μ²`."""

    name, has_dispersion = "negative_binomial", True

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        alpha = noise.dispersion.astype(np.float64)
        softplus, share, curvature = _logistic_moments(mean + np.log(noise.dispersion), variance)
        trials = y + 1 / noise.dispersion
        gradient = y - trials * share
        constant, constant_slope = kernels.count_terms(y, alpha)
        objective = total(y * mean - trials * softplus) + constant
        slope = constant_slope + total(softplus - share) / alpha - total(y * share)
        return Sites(objective, gradient, trials * curvature, Slopes(slope, total(share * share) / 2))

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        odds, size = _exp(eta) * noise.dispersion, np.broadcast_to(1 / noise.dispersion, eta.shape)
        return _count_cdf(y, -size * np.log1p(odds), lambda k, at: special.betainc(size[at], k + 1, 1 / (1 + odds[at])))

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(rng.gamma(1 / noise.dispersion, noise.dispersion * _exp(eta))).astype(float)


class Bernoulli(Family):
    """0 or 1, with log odds η."""

    name, discrete, has_dispersion = "bernoulli", True, False

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        softplus, share, curvature = _logistic_moments(mean, variance)
        return Sites(total(y * mean - softplus), y - share, curvature, Slopes())

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        zero = special.expit(-eta)
        return np.where(y > 0, zero, 0), np.where(y > 0, 1, zero)

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        return (rng.random(eta.shape) < special.expit(eta)).astype(float)

    def moments(self, mean: np.ndarray, variance: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        share = _logistic_moments(mean, variance)[1]
        return share, share * (1 - share)


FAMILIES: dict[str, type[Family]] = {
    family.name: family for family in (Gaussian, StudentT, CensoredGaussian, Poisson, NegativeBinomial, Bernoulli)
}


def _exp(values: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(values, -_MAX_LOG_MEAN, _MAX_LOG_MEAN))


def _average(low: np.ndarray, middle: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Three-point Gauss-Hermite rule, from values at the mean and √3 standard deviations either side."""
    return (low + high + 4 * middle) * (1 / 6)


def _logistic_moments(mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`E log(1 + e^η)`, its derivative in the mean, and twice that in the variance."""
    step = np.sqrt(np.clip(3 * variance, 1e-6, 400))
    middle, factor = _exp(mean), np.exp(step)
    low, high = middle / factor, middle * factor
    softplus = _average(np.log1p(low), np.log1p(middle), np.log1p(high))
    low_tail, high_tail = 1 / (1 + low), 1 / (1 + high)
    share = _average(low * low_tail, middle / (1 + middle), high * high_tail)
    return softplus, share, (high - low) * high_tail * low_tail / (2 * step)


def _count_cdf(
    y: np.ndarray, log_zero: np.ndarray, cdf: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Most counts are zero, so the costly `cdf` runs only on the rest. Fractional counts are rounded."""
    counts, zero = np.rint(y), np.exp(log_zero)
    below, upto = np.where(counts > 0, zero, 0), zero
    upto[counts > 0] = cdf(counts[counts > 0], counts > 0)
    below[counts > 1] = cdf(counts[counts > 1] - 1, counts > 1)
    return below, upto


@dataclass(frozen=True, eq=False)
class Censored:
    """A Gaussian likelihood with detection limits.

    A value at or past a limit says only that the limit was reached.

    Parameters
    ----------
    lower, upper
        One number, a value for each feature of the modality, or the name of a `var` column that holds them.
        `None` and NaN mean no limit.

    Examples
    --------
    >>> import mufactor as mf
    >>> likelihood = {"rna": "negative_binomial", "protein": mf.Censored(lower=0.5)}
    """

    lower: Any = None
    upper: Any = None
