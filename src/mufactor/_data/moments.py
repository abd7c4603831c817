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
"""How many random combinations of its values stand for a feature."""
PROBED_FEATURES = 16
"""These rule out most cells as empty before their whole rows are compared."""


@dataclass
class Ranges:
    """Each feature's extremes over the values that aren't NaN. Arrays are (features,)."""

    count: np.ndarray
    non_zero: np.ndarray
    minimum: np.ndarray
    at_minimum: np.ndarray
    """How many values equal the minimum."""
    maximum: np.ndarray
    cubes: np.ndarray
    """The sum of the cubed values."""
    whole: bool
    """Whether all values of all features are whole numbers."""

    @classmethod
    def of(cls, matrix: matrices.Matrix) -> Ranges:
        n_cells, n_features = matrix.shape
        data, indices, indptr = matrices.kernel_arguments(matrix)
        table, whole = kernels.column_ranges(data, indices, indptr, n_features)
        of_non_zeros = cls(
            count=table[:, kernels.NON_ZERO],
            non_zero=table[:, kernels.NON_ZERO],
            minimum=table[:, kernels.MINIMUM],
            at_minimum=table[:, kernels.AT_MINIMUM],
            maximum=table[:, kernels.MAXIMUM],
            cubes=table[:, kernels.CUBES],
            whole=whole,
        )
        n_zeros = n_cells - table[:, kernels.NON_ZERO] - table[:, kernels.NAN]
        of_zeros = cls(
            count=n_zeros,
            non_zero=np.zeros(n_features),
            minimum=np.where(n_zeros > 0, 0, np.inf),
            at_minimum=n_zeros,
            maximum=np.where(n_zeros > 0, 0, -np.inf),
            cubes=np.zeros(n_features),
            whole=True,
        )
        return of_non_zeros + of_zeros

    @property
    def kind(self) -> str:
        """Describe the values, so that differently preprocessed data can be told apart."""
        goes_negative = self.minimum[self.count > 0] < 0
        if goes_negative.mean() > 0.5:
            return "centred values"
        return "whole numbers" if self.whole else "fractional values"

    def take(self, features: np.ndarray) -> Ranges:
        """Keep some features. One at -1 is absent, and has no values."""

        def taken(values: np.ndarray) -> np.ndarray:
            return np.where(features >= 0, values[features], 0)

        return Ranges(
            count=taken(self.count),
            non_zero=taken(self.non_zero),
            minimum=taken(self.minimum),
            at_minimum=taken(self.at_minimum),
            maximum=taken(self.maximum),
            cubes=taken(self.cubes),
            whole=self.whole,
        )

    def __add__(self, other: Ranges) -> Ranges:
        minimum = np.minimum(self.minimum, other.minimum)
        at_minimum = np.where(self.minimum == minimum, self.at_minimum, 0)
        at_minimum += np.where(other.minimum == minimum, other.at_minimum, 0)
        return Ranges(
            count=self.count + other.count,
            non_zero=self.non_zero + other.non_zero,
            minimum=minimum,
            at_minimum=at_minimum,
            maximum=np.maximum(self.maximum, other.maximum),
            cubes=self.cubes + other.cubes,
            whole=self.whole and other.whole,
        )


class Survey(NamedTuple):
    """Ranges, and the cells that may hold no data. Each list has an item for each block."""

    ranges: Ranges
    all_nan: list[np.ndarray]
    all_zero: list[np.ndarray]
    all_lowest: list[tuple[np.ndarray, np.ndarray]]
    """Cells that have their block's minimum in every feature, with that minimum."""


def survey(source: Source, empty_row: np.ndarray | None = None) -> Survey:
    """Read the cells that have the modality. `empty_row` is what scaling made of a cell without counts, if known."""
    blocks = Blocks([source], np.flatnonzero(source.rows >= 0))
    return blocks.total(partial(_survey, empty_row), np.arange(len(source.rows)))


def _survey(empty_row: np.ndarray | None, block: Block, cells: np.ndarray) -> Survey:
    matrix = block[0].matrix
    values = matrices.stored_values(matrix)
    ranges = Ranges.of(matrix)
    has_nan = ranges.count.min() < len(cells)
    n_nan = _row_counts(matrix, np.isnan(values)) if has_nan else np.zeros(len(cells))
    all_nan = n_nan == matrix.shape[1]
    n_non_zero = _row_counts(matrix, values != 0) - n_nan
    all_zero = (n_non_zero == 0) & ~all_nan

    lowest = ranges.minimum if empty_row is None else empty_row
    all_lowest = np.arange(0)
    if isinstance(matrix, np.ndarray) and lowest.any():
        is_above = (matrix[:, :PROBED_FEATURES] > lowest[:PROBED_FEATURES]).any(axis=1)
        suspects = np.flatnonzero(~is_above & ~all_nan)
        is_lowest = (matrix[suspects] == lowest) | np.isnan(matrix[suspects])
        all_lowest = suspects[is_lowest.all(axis=1)]
    return Survey(
        ranges, all_nan=[cells[all_nan]], all_zero=[cells[all_zero]], all_lowest=[(cells[all_lowest], lowest)]
    )


def _row_counts(matrix: matrices.Matrix, flags: np.ndarray) -> np.ndarray:
    """Count the flagged stored values in each row."""
    if isinstance(matrix, np.ndarray):
        return np.count_nonzero(flags, axis=1)
    # The usual flag is "not zero", which few stored values lack, so those are the ones to list.
    n_unflagged = np.diff(np.searchsorted(np.flatnonzero(~flags), matrix.indptr))
    return np.diff(matrix.indptr) - n_unflagged


def has_positive(source: Source, cells: np.ndarray) -> np.ndarray:
    """Say which of these cells have any value above zero."""
    return np.concatenate(Blocks([source], cells).total(_has_positive))


def _has_positive(block: Block) -> list[np.ndarray]:
    matrix = block[0].matrix
    n_positive = _row_counts(matrix, matrices.stored_values(matrix) > 0)
    return [n_positive > 0]


class _SpreadSums(NamedTuple):
    """Sums over the values that aren't NaN."""

    excess: ByGroup
    """Of the values above their feature's origin, (samples, features)."""
    n_values: ByGroup
    """(samples, features), or (samples, 1) if no value is NaN."""
    squared_excess: np.ndarray
    """(features,)."""
    sketch: np.ndarray
    """Of the values times their cells' random numbers, (features, 8)."""
    noise: np.ndarray
    """Of those random numbers alone, (features, 8), or (1, 8) if no value is NaN."""


class Spread:
    """Each feature's moments, overall and by sample, and a random sketch in which duplicates coincide."""

    def __init__(self, source: Source, ranges: Ranges, sample_of_cell: np.ndarray) -> None:
        # Summing from the minimum keeps the precision of features with a large mean.
        self._origin = np.where(np.isfinite(ranges.minimum), ranges.minimum, 0)
        cells = np.flatnonzero(source.rows >= 0)
        has_nan = ranges.count.min() < len(cells)
        noise = np.random.default_rng(0).standard_normal((len(source.rows), SKETCH_WIDTH), dtype=np.float32)
        work = partial(_spread_sums, self._origin, has_nan)
        sums: _SpreadSums = Blocks([source], cells).total(work, sample_of_cell, noise)

        n_samples = sample_of_cell.max() + 1
        self.sample_excess = sums.excess.full(n_samples)
        """Each sample's sum of values above the minimum, (samples, features)."""
        self.sample_count = np.broadcast_to(sums.n_values.full(n_samples), self.sample_excess.shape)
        self.count = np.maximum(ranges.count, 1)
        self._squared_excess = sums.squared_excess
        self._sketch = sums.sketch
        self._noise = sums.noise

    @cached_property
    def _mean_excess(self) -> np.ndarray:
        return self.sample_excess.sum(axis=0) / self.count

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._mean_excess

    @cached_property
    def variance(self) -> np.ndarray:
        return np.maximum(self._squared_excess / self.count - self._mean_excess**2, 0)

    @cached_property
    def within_variance(self) -> np.ndarray:
        """Around the samples' means."""
        between = (self.sample_excess**2 / np.maximum(self.sample_count, 1)).sum(axis=0)
        return np.maximum(self._squared_excess - between, 0) / self.count

    @property
    def sketch(self) -> np.ndarray:
        """About standard normal, and equal up to sign for features that differ only in units, (features, 8)."""
        centred = self._sketch - self.mean[:, None] * self._noise
        sd = np.sqrt(np.maximum(self.variance * self.count, 1e-300))
        return centred / sd[:, None]


def _spread_sums(
    origin: np.ndarray, has_nan: bool, block: Block, samples: np.ndarray, noise: np.ndarray
) -> _SpreadSums:
    matrix = block[0].matrix
    noise = noise.astype(np.float64)
    _, sample_sizes = np.unique(samples, return_counts=True)
    n_values = sample_sizes[:, None]
    noise_of_gaps = np.zeros((1, SKETCH_WIDTH))
    if has_nan:
        # A gap is filled with the origin, which adds no excess. What it adds to the other sums is taken off.
        values = matrices.stored_values(matrix)
        is_gap = np.isnan(values)
        gaps = matrices.with_values(matrix, is_gap.astype(np.float32))
        matrix = matrices.with_values(matrix, np.where(is_gap, matrices.by_entry(matrix, origin, axis=1), values))
        _, n_gaps, _ = matrices.centred_sums(gaps, samples, center=np.zeros_like(origin))
        n_values = n_values - n_gaps
        noise_of_gaps = matrices.transposed_times(gaps, noise)
    present, excess, squared_excess = matrices.centred_sums(matrix, samples, center=origin)
    return _SpreadSums(
        excess=ByGroup(present, excess),
        n_values=ByGroup(present, n_values),
        squared_excess=squared_excess,
        sketch=matrices.transposed_times(matrix, noise) - origin[:, None] * noise_of_gaps,
        noise=noise.sum(axis=0) - noise_of_gaps,
    )
