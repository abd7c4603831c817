"""Gaussian values with limits of detection."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy import special

from .base import Likelihood, Noise, Sites, Slopes, Total, register
from .gaussian import Gaussian
from .quadrature import LOG_2PI, SQRT_3, average


@dataclass(frozen=True, eq=False)
class Censored(Likelihood):
    """A Gaussian likelihood with detection limits.

    A value at or past a limit says only that the limit was reached.

    Parameters
    ----------
    lower, upper
        One number, a value for each feature of the modality, or the name of a `var` column that holds them.
        `None` and NaN mean no limit.
    nan_is_unmeasured
        Whether NaN among a cell's values says nothing about the value. By default it is refused in features that
        have a limit, since it often marks a value below that limit. Set such values to the limit.

    Examples
    --------
    >>> import mufactor as mf
    >>> likelihood = {"rna": "negative_binomial", "protein": mf.Censored(lower=0.5)}
    """

    family = "censored"
    lower: Any = None
    upper: Any = None
    nan_is_unmeasured: bool = False

    def settings(self, modality: str, n_features: int, fitted: np.ndarray) -> dict[str, np.ndarray]:
        """Check the limits, and give them for each of the fitted features."""
        limits = {}
        for side, limit, no_limit in (("lower", self.lower, -np.inf), ("upper", self.upper, np.inf)):
            if isinstance(limit, str) or np.shape(limit) not in ((), (n_features,)):
                raise ValueError(f"A limit of modality {modality!r} must be one number, or {n_features} numbers.")
            values = np.broadcast_to(np.asarray(limit, dtype=float), n_features)[fitted]
            limits[side] = np.where(np.isnan(values), no_limit, values)
        if (limits["lower"] >= limits["upper"]).any():
            raise ValueError(f"Each lower limit of modality {modality!r} must be below its upper limit.")
        has_limit = np.isfinite(limits["lower"]) | np.isfinite(limits["upper"])
        return limits | {"refuses_nan": has_limit * float(not self.nan_is_unmeasured)}


@register
@dataclass(frozen=True)
class CensoredGaussian(Gaussian):
    """A Gaussian in which a value at or past a limit says only that the limit was reached."""

    name = "censored"
    request_type = Censored
    heavier_tailed = None
    is_conjugate = False
    zeros_are_data = True
    has_bounds = True
    matches_zeros = True

    lower: np.ndarray = field(default_factory=lambda: np.array(-np.inf))
    upper: np.ndarray = field(default_factory=lambda: np.array(np.inf))
    refuses_nan: np.ndarray = field(default_factory=lambda: np.array(False))

    @classmethod
    def with_settings(cls, settings: Mapping[str, np.ndarray], center: np.ndarray, scale: np.ndarray) -> Self:
        # A value that single precision has rounded off its limit still counts as censored.
        lower = settings["lower"] + _rounding(settings["lower"])
        upper = settings["upper"] - _rounding(settings["upper"])
        return cls((lower - center) / scale, (upper - center) / scale, settings["refuses_nan"] > 0)

    def check_gaps(self, modality: str, has_gaps: np.ndarray) -> None:
        if n_features := np.count_nonzero(has_gaps & self.refuses_nan):
            raise ValueError(
                f"{n_features} features of modality {modality!r} have both a limit and NaN. If NaN marks a value "
                "beyond the limit of detection, set it to the limit. If it marks one that wasn't measured, pass "
                "`Censored(..., nan_is_unmeasured=True)`."
            )

    def side(self, y: np.ndarray) -> np.ndarray:
        """-1 at the lower limit, 1 at the upper, and 0 between them."""
        return (y >= self.upper.astype(y.dtype)).astype(np.int8) - (y <= self.lower.astype(y.dtype))

    def sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise) -> Sites:
        sites = super().sites(y, mean, variance, noise)
        return sites._replace(n_densities=sites.n_densities - np.count_nonzero(self.side(y), axis=0))

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        residual = y - mean
        squares = (residual * residual + variance) / noise.dispersion
        objective = -0.5 * (squares + LOG_2PI + np.log(noise.dispersion))
        gradient = residual / noise.dispersion
        weight = np.ones_like(y) / noise.dispersion
        dispersion_slope = (squares - 1) / 2

        # A censored entry has the log of a normal tail in place of a density.
        side = self.side(y)
        censored = np.nonzero(side)
        sign = side[censored]
        sd = np.sqrt(noise.dispersion, dtype=np.float64)[censored[1]]
        upper = np.broadcast_to(self.upper, y.shape)[censored]
        lower = np.broadcast_to(self.lower, y.shape)[censored]
        beyond = sign * (mean[censored] - np.where(sign > 0, upper, lower)) / sd
        step = SQRT_3 * np.sqrt(np.broadcast_to(variance, y.shape)[censored] + 1e-10) / sd
        nodes = beyond + step * np.array([[-1], [0], [1]])
        log_tail = special.log_ndtr(nodes)
        hazard = np.exp(-(nodes**2 + LOG_2PI) / 2 - log_tail)
        objective[censored] = average(*log_tail)
        gradient[censored] = sign * average(*hazard) / sd
        weight[censored] = np.maximum(hazard[0] - hazard[2], 0) / (2 * step * sd**2)
        dispersion_slope[censored] = -average(*(hazard * nodes)) / 2
        # EM's curvature, which counts censored entries in full, never overshoots.
        return Sites(total(objective), gradient, weight, Slopes(total(dispersion_slope), total.count / 2))

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        below = super().cdf(np.clip(y, self.lower, self.upper), eta, noise)[0]
        side = self.side(y)
        return np.where(side < 0, 0, below), np.where(side > 0, 1, below)

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        return np.clip(super().sample(eta, noise, rng), self.lower, self.upper)


def _rounding(limit: np.ndarray) -> np.ndarray:
    return 2e-7 * np.abs(np.nan_to_num(limit, posinf=0, neginf=0))
