"""Student's t, for continuous values with outliers."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from ..._data import matrices
from ..._data.matrices import Matrix
from ..._data.moments import Ranges
from .base import Family, Noise, Sites, Slopes, Total, register


@register
class StudentT(Family):
    """`η + √ψ t`. Its objective is the bound from writing t as a scale mixture of Gaussians."""

    name = "student_t"
    has_df = True

    @classmethod
    def check_support(cls, modality: str, ranges: Ranges) -> None:
        has_many_ties = ranges.at_minimum > np.maximum(ranges.count / 3, 5)
        if has_many_ties.mean() > 0.1:
            raise ValueError(
                f"Many values of modality {modality!r} are tied at their minimum, and Student's t would collapse "
                "onto them. Fit the raw counts, or use 'gaussian' or `Censored`."
            )

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        residual = y - mean
        n_cells = total.count
        ratio = (residual * residual + variance) / (noise.df * noise.dispersion)
        shrink = 1 / (1 + ratio)
        weight = shrink * ((noise.df + 1) / (noise.df * noise.dispersion))
        df = noise.df.astype(np.float64)
        psi = noise.dispersion.astype(np.float64)
        logs = total(np.log1p(ratio))
        pull = (df + 1) * total(ratio * shrink)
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

    def start_values(self, matrix: Matrix, size: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
        lowest = matrices.by_entry(matrix, mean - 2 * scale, axis=1)
        highest = matrices.by_entry(matrix, mean + 2 * scale, axis=1)
        return np.clip(matrices.stored_values(matrix), lowest, highest)
