"""Read from a few cells' values how their counts were normalised, even after most genes were cut.

After `normalize_total`, a cell's values are whole multiples of its *unit*, `target_sum / total`. Its lowest values show
that unit, and the base of any logarithm. Totals are whole numbers too, so `target_sum` is the least common multiple of
the cells' units. None of this depends on which genes the cells express.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from .._util.subsample import pick
from .blocks import Blocks
from .inputs import Aligned
from .source import Block

N_CELLS = 48
DASK_CELLS = 2000
"""In Dask the cells are taken from among the first, as reading any row costs its whole chunk."""

NO_LOG = 1.0
NATURAL = math.e
BASES = (NATURAL, 2.0, 10.0, NO_LOG)
LARGEST_LOG = 50
"""Values are cut off here, so that undoing a logarithm can't overflow."""
NOT_NORMALISED = np.inf
"""The `target_sum` of counts that were logged as they are."""

SUM_TOLERANCE = 1e-3
"""How far the totals of normalised cells may differ, relative to their size."""
FEWEST_CELLS_FOR_SUMS = 3
LARGEST_SUM = 1e9

N_LEVELS = 6
"""How many of a cell's lowest distinct values are looked at."""
FEWEST_LEVELS = 3
LEVEL_TOLERANCE = 1e-5
RATIO_TOLERANCE = 2e-6
"""What single precision leaves of the ratio of two cells' units."""
FEWEST_UNITS = 16
"""Fewer totals may share a divisor by chance."""
CELLS_PER_EXCEPTION = 24
"""One cell in this many may have only even counts, say, and so seem to have another unit."""
LARGEST_TOTAL = 100_000
SEARCHED_TOTALS = 2000
"""At a time."""
LARGEST_CHANCE = 1e-5


@dataclass(frozen=True)
class Probe:
    """A few cells with all of a modality's columns, and what they say of its preparation. Zero means unknown."""

    cells: np.ndarray
    values: sparse.csr_array
    """(cells, columns), without zeros and NaN."""

    @classmethod
    def sample(cls, aligned: Aligned) -> Probe:
        source = aligned.source(np.arange(aligned.matrix.shape[1]))
        pool = np.flatnonzero(aligned.rows >= 0)
        cells = pick(pool[:DASK_CELLS] if source.is_dask else pool, N_CELLS, rng=None)
        values = sparse.vstack(Blocks([source], cells).total(_as_sparse), format="csr")
        values.data[~np.isfinite(values.data)] = 0
        values.eliminate_zeros()
        has_values = np.diff(values.indptr) > 0
        return cls(cells[has_values], values[has_values])

    @cached_property
    def log_base(self) -> float:
        """The base under which the cells have one total, or else under which most have a unit."""
        if np.array_equal(self.values.data, np.floor(self.values.data)) or self.values.data.min() < 0:
            return 0.0
        # The usual case is settled at once. Only tiny values look alike under several bases.
        if self._spread_of_totals(NATURAL) < SUM_TOLERANCE and self.values.data.max() > 1:
            return NATURAL
        spreads = {base: self._spread_of_totals(base) for base in BASES}
        if min(spreads.values()) < SUM_TOLERANCE:
            return min(spreads, key=spreads.__getitem__)
        if len(self._levels) == 0:
            return 0.0
        bases = BASES if np.nanmax(self._levels) < LARGEST_LOG else [NO_LOG]
        errors = {base: float(np.median(_units(_unlogged(self._levels, base))[1])) for base in bases}
        return min(errors, key=errors.__getitem__) if min(errors.values()) < LEVEL_TOLERANCE else 0.0

    @cached_property
    def units(self) -> np.ndarray:
        """The value of one count, in each cell that shows it."""
        if not self.log_base:
            return np.zeros(0)
        units, errors = _units(_unlogged(self._levels, self.log_base))
        return units[errors < LEVEL_TOLERANCE]

    @cached_property
    def target_sum(self) -> float:
        if not self.log_base:
            return 0.0
        if self._spread_of_totals(self.log_base) < SUM_TOLERANCE:
            return float(np.median(self._totals(self.log_base)))
        if len(self.units) and np.median(np.abs(self.units - 1)) < LEVEL_TOLERANCE:
            return NOT_NORMALISED
        return _least_common_multiple(np.unique(self.units))

    @property
    def may_be_normalised(self) -> bool:
        """Whether the values could be normalised counts, or their natural logarithms where no base shows."""
        data = self.values.data
        return bool(self.log_base or (len(data) and data.min() > 0 and data.max() < LARGEST_LOG))

    def unlogged(self, base: float) -> sparse.csr_array:
        """Undo a logarithm, the natural one if its base is unknown."""
        values = self.values
        return sparse.csr_array(
            (_unlogged(values.data, base or NATURAL), values.indices, values.indptr), shape=values.shape
        )

    def rules_out(self, target_sum: float) -> bool:
        """Say whether the cells' totals under this `target_sum` would be fractions, or multiples of one number."""
        totals = target_sum / self.units
        # With a wide margin for rounding, which leaves deep cells without a say.
        margins = 10 * RATIO_TOLERANCE * totals
        totals = totals[margins < 0.25]
        is_fraction = np.abs(totals - np.rint(totals)) > margins[margins < 0.25]
        if is_fraction.any():
            return bool(is_fraction.mean() > 0.25)
        distinct = np.unique(np.rint(totals).astype(np.int64))
        return len(distinct) > 1 and (len(distinct) - 1) * np.log(np.gcd.reduce(distinct)) > -np.log(LARGEST_CHANCE)

    def _totals(self, base: float) -> np.ndarray:
        return np.add.reduceat(_unlogged(self.values.data, base), self.values.indptr[:-1])

    def _spread_of_totals(self, base: float) -> float:
        totals = self._totals(base)
        if len(totals) < FEWEST_CELLS_FOR_SUMS or totals.max() > LARGEST_SUM:
            return np.inf
        return float(np.ptp(totals) / totals.max())

    @cached_property
    def _levels(self) -> np.ndarray:
        """The lowest distinct values of each cell that has enough, padded with NaN, (cells, 6)."""
        levels = np.full((len(self.cells), N_LEVELS), np.nan)
        for row, values in enumerate(np.split(self.values.data, self.values.indptr[1:-1])):
            lowest = np.unique(values)[:N_LEVELS]
            levels[row, : len(lowest)] = lowest
        return levels[~np.isnan(levels[:, FEWEST_LEVELS - 1])]


def _as_sparse(block: Block) -> list[sparse.csr_array]:
    return [sparse.csr_array(block[0].matrix, dtype=np.float64, copy=True)]


def _unlogged(values: np.ndarray, base: float) -> np.ndarray:
    return values if base == NO_LOG else np.expm1(np.minimum(values, LARGEST_LOG) * np.log(base))


def _units(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Take each cell's smallest step for its unit, and find how far its levels are from whole multiples of that."""
    steps = np.nanmin(np.diff(levels, axis=1, prepend=0), axis=1)
    # A step is a difference, and so less precise than the lowest value. No count is taken to be above a hundred.
    steps = np.maximum(steps, levels[:, 0] / 100)
    units = levels[:, 0] / np.rint(levels[:, 0] / steps)
    counts = levels / units[:, None]
    errors = np.nanmax(np.abs(counts - np.rint(counts)) / np.minimum(counts, 100), axis=1)
    return units, errors


def _least_common_multiple(units: np.ndarray) -> float:
    """Try each total for the shallowest cell, until the others' come out whole. `units` are distinct, and rise."""
    if len(units) < FEWEST_UNITS:
        return 0.0
    depths = units[-1] / units[:-1]
    n_exceptions = len(units) // CELLS_PER_EXCEPTION
    for first in range(1, LARGEST_TOTAL, SEARCHED_TOTALS):
        totals = np.arange(first, first + SEARCHED_TOTALS)[:, None] * depths
        is_fraction = np.abs(totals - np.rint(totals)) > RATIO_TOLERANCE * totals
        fitting = np.flatnonzero(is_fraction.sum(axis=1) <= n_exceptions)
        if len(fitting):
            total = first + fitting[0]
            chances = np.sort(np.minimum(2 * RATIO_TOLERANCE * total * depths, 1))[n_exceptions:]
            return float(total * units[-1]) if total * chances.prod() < LARGEST_CHANCE else 0.0
    return 0.0
