"""What the families of counts and of binary values share."""

from __future__ import annotations

import numpy as np

from ..._data import matrices
from ..._data.matrices import Matrix
from ..._data.moments import Ranges
from .base import Family, Link

LARGEST_MEAN_COUNT = 5e7
"""Beyond it, rounding errors in the log-likelihood hide the progress of a fit."""


class Discrete(Family):
    """Values from zero up, whose mean grows with the cell's depth."""

    is_discrete = True
    link = Link.LOG
    takes_size_factors = True
    has_dispersion = False
    dispersion_is_variance = False
    dispersion_range = (1e-4, 1e3)
    shrinks_slopes = True

    @classmethod
    def check_support(cls, modality: str, ranges: Ranges) -> None:
        if ranges.minimum.min() < 0:
            raise ValueError(
                f"Negative values in modality {modality!r} can't be {cls.name}. Use raw counts, or 'gaussian'."
            )
        if ranges.total.sum() > LARGEST_MEAN_COUNT * ranges.count.sum():
            raise ValueError(
                f"The values of modality {modality!r} are too large to be {cls.name}. If they are intensities, take "
                "logs and use likelihood='gaussian'."
            )

    @classmethod
    def eta_of_copy(cls, slope: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_multiple = (slope > 0) & np.isclose(shift, 0, atol=1e-6)
        return np.ones_like(slope), np.log(np.where(is_multiple, slope, np.nan))

    def start_values(self, matrix: Matrix, size: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
        normalised = matrices.stored_values(matrix) / matrices.by_entry(matrix, size, axis=0)
        return np.log1p(normalised, dtype=np.float32)

    def start_typical(self, mean: np.ndarray) -> np.ndarray:
        return np.log1p(mean)

    def start_scale(self, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return np.sqrt(np.minimum(mean, 1))

    def start_stretch(self, transformed_mean: np.ndarray) -> np.ndarray:
        # A unit of log1p(count) is about 1 / (1 - exp(-its mean)) units of log mean.
        return 1 / -np.expm1(-np.maximum(transformed_mean, 1e-6))

    def start_dispersion(self, residual_variance: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return np.ones_like(mean)
