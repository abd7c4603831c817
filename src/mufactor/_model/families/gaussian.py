"""The Gaussian family."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from scipy import special

from .base import Family, Noise, Sites, Slopes, Total, register
from .quadrature import LOG_2PI


@register
class Gaussian(Family):
    """`N(η, ψ)`."""

    name = "gaussian"
    heavier_tailed: ClassVar[str | None] = "student_t"
    is_conjugate = True

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        residual = y - mean
        n_cells = total.count
        gradient = residual / noise.dispersion
        squares = total(residual * residual + variance) / noise.dispersion
        objective = -0.5 * (squares + n_cells * (LOG_2PI + np.log(noise.dispersion, dtype=np.float64)))
        weight = np.broadcast_to(1 / noise.dispersion, y.shape)
        return Sites(objective, gradient, weight, Slopes((squares - n_cells) / 2, n_cells / 2))

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        below = special.ndtr((y - eta) / np.sqrt(noise.dispersion))
        return below, below

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        return eta + np.sqrt(noise.dispersion) * rng.standard_normal(eta.shape)

    def noise_on_link_scale(self, dispersion: np.ndarray, mean_weight: np.ndarray) -> np.ndarray:
        return dispersion
