"""The first look at a modality: one pass that finds bad values, empty cells and each feature's distribution."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from .._util.grouping import ByGroup
from . import kernels, matrices
from .blocks import Blocks
from .source import Block, Source

SKETCH_WIDTH = 8


@dataclass
class Ranges:
    """Each feature's extremes over the values that aren't NaN."""

    count: np.ndarray
    non_zero: np.ndarray
    minimum: np.ndarray
    at_minimum: np.ndarray
    maximum: np.ndarray
    cubes: np.ndarray
    whole: bool

    @classmethod
    def of(cls, matrix: matrices.Matrix) -> Ranges:
        table, whole = kernels.column_ranges(*matrices.kernel_arguments(matrix), matrix.shape[1])
        non_zero, n_nan, minimum, at_minimum, maximum, cubes = table.T
        zeros = matrix.shape[0] - non_zero - n_nan
        at_zero = np.where(zeros > 0, 0, np.inf)
        of_zeros = cls(zeros, 0 * zeros, at_zero, zeros, -at_zero, 0 * zeros, True)
        return cls(non_zero, non_zero, minimum, at_minimum, maximum, cubes, whole) + of_zeros

    @property
    def kind(self) -> str:
        """Describe the values, so that differently preprocessed data can be told apart."""
        if np.mean(self.minimum[self.count > 0] < 0) > 0.5:
            return "centred values"
        return "whole numbers" if self.whole else "fractional values"

    def take(self, features: np.ndarray) -> Ranges:
        """Keep some features. One at -1 is absent, and has no values."""
        arrays = {name: values for name, values in vars(self).items() if name != "whole"}
        taken = {name: np.where(features >= 0, values[features], 0) for name, values in arrays.items()}
        return Ranges(**taken, whole=self.whole)

    def __add__(self, other: Ranges) -> Ranges:
        minimum = np.minimum(self.minimum, other.minimum)
        return Ranges(
            self.count + other.count,
            self.non_zero + other.non_zero,
            minimum,
            self.at_minimum * (self.minimum == minimum) + other.at_minimum * (other.minimum == minimum),
            np.maximum(self.maximum, other.maximum),
            self.cubes + other.cubes,
            self.whole and other.whole,
        )


class Survey(NamedTuple):
    """Ranges, and the cells that may hold no data."""

    ranges: Ranges
    all_nan: list[np.ndarray]
    all_zero: list[np.ndarray]
    all_lowest: list[tuple[np.ndarray, np.ndarray]]
    """Cells that have their block's minimum in every feature, with that minimum."""


def survey(source: Source, empty_row: np.ndarray | None = None) -> Survey:
    """Read the cells that have the modality. `empty_row` is what scaling made of a cell without counts, if known."""
    cells = np.flatnonzero(source.rows >= 0)
    return Blocks([source], cells).total(partial(_survey, empty_row), np.arange(len(source.rows)))


def _survey(empty_row: np.ndarray | None, block: Block, cells: np.ndarray) -> Survey:
    matrix = block[0].matrix
    ranges = Ranges.of(matrix)
    has_nan = ranges.count.min() < len(cells)
    n_nan = _row_counts(matrix, np.isnan(matrices.stored_values(matrix))) if has_nan else np.zeros(len(cells))
    all_nan = n_nan == matrix.shape[1]
    all_zero = (_row_counts(matrix, matrices.stored_values(matrix) != 0) == n_nan) & ~all_nan
    lowest, flat = ranges.minimum if empty_row is None else empty_row, np.arange(0)
    if isinstance(matrix, np.ndarray) and lowest.any():
        flat = np.flatnonzero(~(matrix[:, :16] > lowest[:16]).any(axis=1) & ~all_nan)
        flat = flat[((matrix[flat] == lowest) | np.isnan(matrix[flat])).all(axis=1)]
    return Survey(ranges, [cells[all_nan]], [cells[all_zero]], [(cells[flat], lowest)])


def _row_counts(matrix: matrices.Matrix, flags: np.ndarray) -> np.ndarray:
    if isinstance(matrix, np.ndarray):
        return np.count_nonzero(flags, axis=1)
    return np.diff(matrix.indptr) - np.diff(np.searchsorted(np.flatnonzero(~flags), matrix.indptr))


def has_positive(source: Source, cells: np.ndarray) -> np.ndarray:
    """Say which of these cells have any value above zero."""
    return np.concatenate(Blocks([source], cells).total(_has_positive))


def _has_positive(block: Block) -> list[np.ndarray]:
    return [_row_counts(block[0].matrix, matrices.stored_values(block[0].matrix) > 0) > 0]


class Spread:
    """Each feature's moments, overall and by sample, and a random sketch in which duplicates coincide."""

    def __init__(self, source: Source, ranges: Ranges, sample_of_cell: np.ndarray) -> None:
        # Summing from the minimum keeps the precision of features with a large mean.
        self._origin = np.where(np.isfinite(ranges.minimum), ranges.minimum, 0)
        cells = np.flatnonzero(source.rows >= 0)
        noise = np.random.default_rng(0).standard_normal((len(source.rows), SKETCH_WIDTH), dtype=np.float32)
        work = partial(_spread, self._origin, ranges.count.min() < len(cells))
        sums, counts, self._squares, self._sketch, self._noise = Blocks([source], cells).total(
            work, sample_of_cell, noise
        )
        n_samples = sample_of_cell.max() + 1
        self.sample_excess = sums.full(n_samples)
        """Each sample's sum of values above the minimum."""
        self.sample_count = np.broadcast_to(counts.full(n_samples), self.sample_excess.shape)
        self.count = np.maximum(ranges.count, 1)

    @cached_property
    def _excess(self) -> np.ndarray:
        return self.sample_excess.sum(axis=0) / self.count

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._excess

    @cached_property
    def variance(self) -> np.ndarray:
        return np.maximum(self._squares / self.count - self._excess**2, 0)

    @cached_property
    def within_variance(self) -> np.ndarray:
        explained = (self.sample_excess**2 / np.maximum(self.sample_count, 1)).sum(axis=0)
        return np.maximum(self._squares - explained, 0) / self.count

    @property
    def sketch(self) -> np.ndarray:
        """About standard normal, and equal up to sign for features that differ only in units, (features, 8)."""
        centred = self._sketch - self.mean[:, None] * self._noise
        return centred / np.sqrt(np.maximum(self.variance * self.count, 1e-300))[:, None]


def _spread(origin: np.ndarray, has_nan: bool, block: Block, samples: np.ndarray, noise: np.ndarray) -> tuple:
    matrix, noise = block[0].matrix, noise.astype(np.float64)
    counts, noise_total, correction = np.unique(samples, return_counts=True)[1][:, None], noise.sum(axis=0)[None], 0
    if has_nan:
        gaps = np.isnan(matrices.stored_values(matrix))
        indicator = matrices.with_values(matrix, gaps.astype(np.float32))
        matrix = matrices.with_values(
            matrix, np.where(gaps, matrices.by_entry(matrix, origin, 1), matrices.stored_values(matrix))
        )
        counts = counts - matrices.centred_sums(indicator, samples, np.zeros_like(origin))[1]
        missing_noise = matrices.transposed_times(indicator, noise)
        noise_total, correction = noise_total - missing_noise, origin[:, None] * missing_noise
    present, sums, squares = matrices.centred_sums(matrix, samples, origin)
    sketch = matrices.transposed_times(matrix, noise) - correction
    return ByGroup(present, sums), ByGroup(present, counts), squares, sketch, noise_total
