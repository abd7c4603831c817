"""What the families of counts and of binary values share."""

from __future__ import annotations

import numpy as np

from ..._data import matrices
from ..._data.matrices import Matrix
from ..._data.moments import Ranges
from .base import Family, Link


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
