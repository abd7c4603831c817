"""The first look at a modality: one pass that finds bad values, empty cells and each feature's distribution."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from .._util.grouping import ByGroup, sum_by, tiles
from .._util.subsample import pick
from . import kernels, matrices
from .blocks import Blocks
from .source import Block, Source

SKETCH_WIDTH = 8
"""How many random combinations of its values stand for a feature."""
PROBED_FEATURES = 16
"""These rule out most cells as empty before their whole rows are compared."""
MOST_RUNS = 32
SHORTEST_RUN = 4
MOST_RUN_CELLS = 2048
"""Runs of consecutive cells are summed over no more than these."""
NEARLY_WHOLE = 0.95
"""Of the values that aren't zero. The other ones are strays, as where a few were imputed."""


@dataclass
class Ranges:
    """Each feature's extremes over the values that aren't NaN. Arrays are (features,)."""

    count: np.ndarray
    non_zero: np.ndarray
    minimum: np.ndarray
    at_minimum: np.ndarray
    """How many values equal the minimum."""
    maximum: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    cubes: np.ndarray
    """Sums of the values' powers."""
    fractions: np.ndarray
    """How many values aren't whole numbers."""

    @classmethod
    def of(cls, matrix: matrices.Matrix) -> Ranges:
        n_cells, n_features = matrix.shape
        data, indices, indptr = matrices.kernel_arguments(matrix)
        table = kernels.column_ranges(data, indices, indptr, n_features)
        of_non_zeros = cls(
            count=table[:, kernels.NON_ZERO],
            non_zero=table[:, kernels.NON_ZERO],
            minimum=table[:, kernels.MINIMUM],
            at_minimum=table[:, kernels.AT_MINIMUM],
            maximum=table[:, kernels.MAXIMUM],
            total=table[:, kernels.TOTAL],
            squares=table[:, kernels.SQUARES],
            cubes=table[:, kernels.CUBES],
            fractions=table[:, kernels.FRACTIONS],
        )
        n_zeros = n_cells - table[:, kernels.NON_ZERO] - table[:, kernels.NAN]
        of_zeros = cls(
            count=n_zeros,
            non_zero=np.zeros(n_features),
            minimum=np.where(n_zeros > 0, 0, np.inf),
            at_minimum=n_zeros,
            maximum=np.where(n_zeros > 0, 0, -np.inf),
            total=np.zeros(n_features),
            squares=np.zeros(n_features),
            cubes=np.zeros(n_features),
            fractions=np.zeros(n_features),
        )
        return of_non_zeros + of_zeros

    @property
    def whole_share(self) -> float:
        """The share of whole numbers among all features' values that aren't zero."""
        return float(1 - self.fractions.sum() / max(self.non_zero.sum(), 1))

    @property
    def whole(self) -> bool:
        return not self.fractions.any()

    @property
    def nearly_whole(self) -> bool:
        return self.whole_share >= NEARLY_WHOLE

    def shape(self, n_values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Find each feature's mean, variance and skewness. They are rough where the mean dwarfs the spread.

        Zeros add nothing to a sum of powers, so `n_values` says how many of them count.
        """
        n_values = np.maximum(n_values, 1)
        mean = self.total / n_values
        mean_square = self.squares / n_values
        variance = np.maximum(mean_square - mean**2, 1e-14 * mean_square)
        third = self.cubes / n_values - 3 * mean * variance - mean**3
        return mean, variance, third / np.maximum(variance**1.5, 1e-300)

    @property
    def kind(self) -> str:
        """Describe the values, so that differently preprocessed data can be told apart."""
        goes_negative = self.minimum[self.count > 0] < 0
        if goes_negative.mean() > 0.5:
            return "centred values"
        return "whole numbers" if self.nearly_whole else "fractional values"

    def take(self, features: np.ndarray) -> Ranges:
        """Keep some features. One at -1 is absent, and has no values."""
        return Ranges(**{name: np.where(features >= 0, values[features], 0) for name, values in vars(self).items()})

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
            total=self.total + other.total,
            squares=self.squares + other.squares,
            cubes=self.cubes + other.cubes,
            fractions=self.fractions + other.fractions,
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
    all_zero = np.zeros(len(cells), dtype=bool)
    if ranges.non_zero.max() < len(cells):
        all_zero = (_row_counts(matrix, values != 0) == n_nan) & ~all_nan

    lowest = ranges.minimum if empty_row is None else empty_row
    all_lowest = np.arange(0)
    # Scaled values have no zeros, even in a sparse matrix.
    if lowest.any() and (isinstance(matrix, np.ndarray) or values.size > len(cells) * len(lowest) / 2):
        is_above = (matrices.to_dense(matrix[:, :PROBED_FEATURES]) > lowest[:PROBED_FEATURES]).any(axis=1)
        suspects = np.flatnonzero(~is_above & ~all_nan)
        suspected = matrices.to_dense(matrix[suspects])
        is_lowest = (suspected == lowest) | np.isnan(suspected)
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


def count_above(source: Source, cells: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """Count each of these cells' values above their feature's floor, which for a sparse matrix can't be negative."""
    return np.concatenate(Blocks([source], cells).total(partial(_count_above, floor)))


def _count_above(floor: np.ndarray, block: Block) -> list[np.ndarray]:
    matrix = block[0].matrix
    return [_row_counts(matrix, matrices.stored_values(matrix) > matrices.by_entry(matrix, floor, axis=1))]


def farthest_values(source: Source, center: np.ndarray, n_values: int) -> np.ndarray:
    """Find the deviations of the values that lie farthest from each feature's centre, the largest first.

    The result is (`n_values`, features).
    """
    blocks = Blocks([source], np.flatnonzero(source.rows >= 0))
    farthest = _farthest(np.vstack(blocks.total(partial(_farthest_of_block, center, n_values))), n_values)
    return np.take_along_axis(farthest, np.argsort(-np.abs(farthest), axis=0), axis=0)


def _farthest_of_block(center: np.ndarray, n_values: int, block: Block) -> list[np.ndarray]:
    matrix = block[0].matrix
    farthest = np.zeros((0, len(center)))
    for rows in tiles(*matrix.shape):
        deviations = np.nan_to_num(matrices.to_dense(matrix[rows]) - center)
        farthest = _farthest(np.vstack([farthest, deviations]), n_values)
    return [farthest]


def _farthest(deviations: np.ndarray, n_values: int) -> np.ndarray:
    if len(deviations) <= n_values:
        return deviations
    return np.take_along_axis(deviations, np.argpartition(-np.abs(deviations), n_values, axis=0)[:n_values], axis=0)


def shares_of_variance(source: Source, center: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Average the shares of the features' `squares` that each cell with the modality holds."""
    blocks = Blocks([source], np.flatnonzero(source.rows >= 0))
    return np.concatenate(blocks.total(partial(_shares_of_block, center, squares)))


def _shares_of_block(center: np.ndarray, squares: np.ndarray, block: Block) -> list[np.ndarray]:
    matrix = block[0].matrix
    deviations = (np.nan_to_num(matrices.to_dense(matrix[rows]) - center) for rows in tiles(*matrix.shape))
    return [(tile**2 / squares).mean(axis=1) for tile in deviations]


def dense_rows(source: Source, cells: np.ndarray) -> np.ndarray:
    """Read a few cells, with NaN for those that lack the modality, (cells, features)."""
    values = np.full((len(cells), source.n_features), np.nan)
    has_modality = source.rows[cells] >= 0
    if has_modality.any():
        values[has_modality] = np.vstack(Blocks([source], cells[has_modality]).total(_dense))
    return values


def _dense(block: Block) -> list[np.ndarray]:
    return [matrices.to_dense(block[0].matrix)]


class _SpreadSums(NamedTuple):
    """Sums over the values that aren't NaN."""

    excess: ByGroup
    """Of the values above their feature's origin, (samples, features)."""
    n_values: ByGroup
    """(samples, features), or (samples, 1) if no value is NaN."""
    run_excess: ByGroup
    run_n_values: ByGroup
    """The same for runs."""
    squared_excess: np.ndarray
    """(features,)."""
    sketch: np.ndarray
    """Of the values times their cells' random numbers, (features, 8)."""
    noise: np.ndarray
    """Of those random numbers alone, (features, 8), or (1, 8) if no value is NaN."""


class GroupSums(NamedTuple):
    """Each feature's sums in some groups of cells, (groups, features)."""

    of_cell: np.ndarray
    """Each cell's group, or -1."""
    excess: np.ndarray
    """Of the values above the feature's minimum."""
    n_values: np.ndarray

    def merged(self, merged_group: np.ndarray) -> GroupSums:
        """Join samples into their donors, say."""
        n_merged = merged_group.max() + 1
        excess = sum_by(merged_group, self.excess, n_merged)
        return GroupSums(merged_group[self.of_cell], excess, sum_by(merged_group, self.n_values, n_merged))


class Spread:
    """Each feature's moments, overall, by sample and by run, and a random sketch in which duplicates coincide."""

    def __init__(self, source: Source, ranges: Ranges, sample_of_cell: np.ndarray) -> None:
        # Summing from the minimum keeps the precision of features with a large mean.
        self._origin = np.where(np.isfinite(ranges.minimum), ranges.minimum, 0)
        cells = np.flatnonzero(source.rows >= 0)
        has_nan = ranges.count.min() < len(cells)
        noise = np.random.default_rng(0).standard_normal((len(source.rows), SKETCH_WIDTH), dtype=np.float32)
        run_of_cell = _runs(source.rows, ranges)
        work = partial(_spread_sums, self._origin, has_nan)
        sums: _SpreadSums = Blocks([source], cells).total(work, sample_of_cell, run_of_cell, noise)

        self.samples = _group_sums(sample_of_cell, sums.excess, sums.n_values)
        self.runs = _group_sums(run_of_cell, sums.run_excess, sums.run_n_values)
        """Stretches of the matrix's rows, such as joined cohorts fill. There are none if no minimum is tied."""
        self.count = np.maximum(ranges.count, 1)
        self._squared_excess = sums.squared_excess
        self._sketch = sums.sketch
        self._noise = sums.noise

    @cached_property
    def _mean_excess(self) -> np.ndarray:
        return self.samples.excess.sum(axis=0) / self.count

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._mean_excess

    @cached_property
    def variance(self) -> np.ndarray:
        return np.maximum(self._squared_excess / self.count - self._mean_excess**2, 0)

    @cached_property
    def within_variance(self) -> np.ndarray:
        """Around the samples' means."""
        between = (self.samples.excess**2 / np.maximum(self.samples.n_values, 1)).sum(axis=0)
        return np.maximum(self._squared_excess - between, 0) / self.count

    @property
    def n_repeats(self) -> np.ndarray:
        """How many values follow another of the same sample."""
        return self.count - np.maximum(np.count_nonzero(self.samples.n_values, axis=0), 1)

    @property
    def sketch(self) -> np.ndarray:
        """About standard normal, and equal up to sign for features that differ only in units, (features, 8)."""
        centred = self._sketch - self.mean[:, None] * self._noise
        sd = np.sqrt(np.maximum(self.variance * self.count, 1e-300))
        return centred / sd[:, None]


def _runs(rows: np.ndarray, ranges: Ranges) -> np.ndarray:
    """Cut some evenly spaced cells into runs, in the order of their rows. The other cells get -1."""
    cells = np.flatnonzero(rows >= 0)
    n_runs = min(len(cells) // SHORTEST_RUN, MOST_RUNS)
    run_of_cell = np.full(len(rows), -1)
    if n_runs > 1 and ranges.at_minimum.max() >= len(cells) // n_runs:
        chosen = pick(cells[np.argsort(rows[cells], kind="stable")], MOST_RUN_CELLS, rng=None)
        run_of_cell[chosen] = np.arange(len(chosen)) * n_runs // len(chosen)
    return run_of_cell


def _group_sums(of_cell: np.ndarray, excess: ByGroup, n_values: ByGroup) -> GroupSums:
    n_groups = of_cell.max() + 1
    full_excess = excess.full(n_groups)
    return GroupSums(of_cell, full_excess, np.broadcast_to(n_values.full(n_groups), full_excess.shape))


def _spread_sums(
    origin: np.ndarray, has_nan: bool, block: Block, samples: np.ndarray, runs: np.ndarray, noise: np.ndarray
) -> _SpreadSums:
    matrix = block[0].matrix
    noise = noise.astype(np.float64)
    gaps = None
    noise_of_gaps = np.zeros((1, SKETCH_WIDTH))
    if has_nan:
        # A gap is filled with the origin, which adds no excess. What it adds to the other sums is taken off.
        values = matrices.stored_values(matrix)
        is_gap = np.isnan(values)
        gaps = matrices.with_values(matrix, is_gap.astype(np.float32))
        matrix = matrices.with_values(matrix, np.where(is_gap, matrices.by_entry(matrix, origin, axis=1), values))
        noise_of_gaps = matrices.transposed_times(gaps, noise)
    excess, n_values, squared_excess = _sums_by_group(matrix, gaps, samples, origin)
    run_excess, run_n_values, _ = _sums_by_group(matrix, gaps, runs, origin)
    return _SpreadSums(
        excess=excess,
        n_values=n_values,
        run_excess=run_excess,
        run_n_values=run_n_values,
        squared_excess=squared_excess,
        sketch=matrices.transposed_times(matrix, noise) - origin[:, None] * noise_of_gaps,
        noise=noise.sum(axis=0) - noise_of_gaps,
    )


def _sums_by_group(
    matrix: matrices.Matrix, gaps: matrices.Matrix | None, groups: np.ndarray, origin: np.ndarray
) -> tuple[ByGroup, ByGroup, np.ndarray]:
    """Sum the excess and count the values in each group but -1, and sum the squared excess over those."""
    rows = np.flatnonzero(groups >= 0)
    if len(rows) == 0:
        no_excess = ByGroup(rows, np.zeros((0, len(origin))))
        no_values = ByGroup(rows, np.zeros((0, 1 if gaps is None else len(origin))))
        return no_excess, no_values, np.zeros(len(origin))
    present, excess, squared_excess = matrices.centred_sums(matrices.take_rows(matrix, rows), groups[rows], origin)
    n_values = np.bincount(groups[rows])[present, None]
    if gaps is not None:
        _, n_gaps, _ = matrices.centred_sums(matrices.take_rows(gaps, rows), groups[rows], np.zeros_like(origin))
        n_values = n_values - n_gaps
    return ByGroup(present, excess), ByGroup(present, n_values), squared_excess
