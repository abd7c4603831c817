"""Which rows stand for a cell in which a modality wasn't measured.

A row of NaN always does. A row of zeros does where no measured cell could have given it, and so does the row of
negative minima that `sc.pp.scale` makes of one.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._data.inputs import Aligned
from .._data.moments import Ranges, Survey, count_above, dense_rows, survey
from .._util.messages import listing
from .._util.subsample import pick
from .size_factors import FEWEST_COUNTS

MOSTLY_DETECTED = 0.8
"""Where cells have this share of the features, a row of zeros stands out, however few features there are."""
LONGEST_SCALE = 10
"""Whole numbers up to this are levels, such as ratings and copy numbers."""
USED_LEVEL = 0.02
"""Zero is one of the levels if it has this share of the values in the other rows."""
FARTHEST_ZERO = 2
"""In standard deviations from a typical feature's mean. Signed values further off don't reach zero together."""

# Among continuous signed values, more rows of zeros than these may be padding.
MOST_ZERO_ROWS = 4
MOST_ZERO_ROWS_SHARE = 0.1

# A row is near the floor if it is above it in at most this many features, or this share of a typical row's.
NEAR_FEATURES = 2
NEAR_SHARE = 0.1
FEWEST_NEAR_ROWS = 1 / 3
"""For each row at the floor. With fewer, those rows are no tail of the others."""

MANY_TIED = 20
"""So many features don't share a row's minimum with other rows by chance."""

# Without such ties, a row of minima is apart if it has enough features, and lies far below all other rows.
FEWEST_FEATURES_APART = 5
WIDEST_GAP = 3
"""In standard deviations of the other rows' mean heights."""
SAMPLED_CELLS = 256
SAMPLED_FEATURES = 256

LARGEST_VALUE = 1e100
"""Its cube is still finite."""


def is_a_scale(ranges: Ranges) -> bool:
    """Say whether values without depth are a few levels, of which zero may be one."""
    return bool(ranges.whole and ranges.maximum.max() <= LONGEST_SCALE)


class Blanks(NamedTuple):
    """Which rows, beside those of NaN, mean that a cell lacks the modality."""

    zeros_are_data: bool
    empty_row: np.ndarray | None = None
    """Every feature's minimum, where scaling has made that of such cells."""


class Rows:
    """Some columns of a modality after one pass, with the rows that may be empty."""

    def __init__(self, name: str, aligned: Aligned, columns: np.ndarray, empty_row: np.ndarray | None = None) -> None:
        self.name = name
        self.aligned = aligned
        self.columns = columns
        self._found: Survey = survey(aligned.source(columns), empty_row)
        self.ranges = self._found.ranges
        self.all_nan = np.concatenate(self._found.all_nan)
        self.all_zero = np.concatenate(self._found.all_zero)
        self._refuse_extreme()

    @property
    def n_lowest(self) -> int:
        """How many rows are zero, or lowest, in every feature."""
        return len(np.union1d(self.all_zero, self._equal_to(self.ranges.minimum)))

    @property
    def has_few_detections(self) -> bool:
        """Whether cells have only a few values above the minimum, as with mutations, so that none is ordinary."""
        ranges = self.ranges
        n_features = len(ranges.count)
        per_cell = (ranges.count - ranges.at_minimum).sum() / max(ranges.count.max() - self.n_lowest, 1)
        return bool(n_features == 1 or per_cell < min(FEWEST_COUNTS, MOSTLY_DETECTED * n_features))

    @property
    def ranges_of_others(self) -> Ranges:
        """The ranges, without counting rows of zeros that may be empty. The extremes still include them."""
        if self.has_few_detections:
            return self.ranges
        return replace(self.ranges, count=np.maximum(self.ranges.count - len(self.all_zero), self.ranges.non_zero))

    def empty(self, blanks: Blanks) -> np.ndarray:
        """Find the cells that lack the modality."""
        if self.aligned.screened:
            return self.all_nan
        blank = self._equal_to(blanks.empty_row)
        if not blanks.zeros_are_data:
            blank = np.union1d(blank, self.all_zero)
        return np.union1d(self._without_other_counts(blank), self.all_nan)

    def without(self, empty: np.ndarray) -> tuple[Aligned, Ranges | None]:
        """Mark these cells as lacking the modality, and find the ranges of the others, if there are any."""
        if len(empty) == 0:
            return self.aligned, self.ranges
        aligned = self.aligned.without_cells(empty)
        if not (aligned.rows >= 0).any():
            return aligned, None
        return aligned, survey(aligned.source(self.columns)).ranges

    def learn_blanks(self) -> Blanks:
        """Decide for a modality that has no size factors. Under those, a cell without counts has no depth."""
        if self.has_few_detections:
            return Blanks(zeros_are_data=True)
        return Blanks(self._zeros_are_data(), self._scaled_zeros())

    def _without_other_counts(self, cells: np.ndarray) -> np.ndarray:
        """Keep those of the cells that have no counts in the matrix's other columns either."""
        n_columns = self.aligned.matrix.shape[1]
        if len(cells) == 0 or len(self.columns) == n_columns:
            return cells
        others = np.setdiff1d(np.arange(n_columns), self.columns)
        return cells[count_above(self.aligned.source(others), cells, np.zeros(len(others))) == 0]

    def _zeros_are_data(self) -> bool:
        ranges = self.ranges_of_others
        zero_is_a_level = ranges.non_zero.sum() <= (1 - USED_LEVEL) * ranges.count.sum()
        if ranges.minimum.min() < 0:
            return zero_is_a_level or self._signed_zeros_are_data(ranges)
        if is_a_scale(ranges):
            return zero_is_a_level
        return len(self.all_zero) > 0 and self._has_rows_near(np.zeros(len(self.columns)), len(self.all_zero))

    def _signed_zeros_are_data(self, ranges: Ranges) -> bool:
        mean, variance, _ = ranges.shape(ranges.count)
        if np.mean(mean**2 > FARTHEST_ZERO**2 * variance) > 0.5:
            return False
        n_zero_rows = len(self.all_zero)
        if n_zero_rows > max(MOST_ZERO_ROWS, MOST_ZERO_ROWS_SHARE * self.ranges.count.max()):
            raise ValueError(
                f"{n_zero_rows} cells are zero in every feature of modality {self.name!r}, and its other cells have "
                "hardly a zero. If they weren't measured, set them to NaN. If they were, pass size_factor_key=False."
            )
        return True

    def _scaled_zeros(self) -> np.ndarray | None:
        """Scaling turns each feature's zeros into a negative minimum, and a pseudocount turns all into one number."""
        ranges = self.ranges
        floor = ranges.minimum
        at_floor = self._equal_to(floor)
        if ranges.whole or len(at_floor) == 0:
            return None
        is_measured = ranges.count > 0
        is_one_number = np.ptp(floor[is_measured]) == 0
        if not (is_one_number or (floor[is_measured] <= 0).all()):
            return None
        n_tied = np.count_nonzero(ranges.at_minimum > 1)
        if is_one_number or n_tied >= min(MANY_TIED, is_measured.sum() / 2):
            return None if self._has_rows_near(floor, len(at_floor)) else floor
        if is_measured.sum() >= FEWEST_FEATURES_APART and self._lie_apart(at_floor):
            raise ValueError(
                f"The cell at position {at_floor[0]} is the lowest in every feature of modality {self.name!r}, and far "
                "below the others, as an empty row is after scaling. If it had no counts, remove it before scaling, or "
                "set it to NaN. If it was measured, pass size_factor_key=False."
            )
        return None

    def _lie_apart(self, at_floor: np.ndarray) -> bool:
        """Say whether a wide gap parts the rows at the floor from all others."""
        others = np.setdiff1d(np.flatnonzero(self.aligned.rows >= 0), np.union1d(at_floor, self.all_nan))
        features = pick(np.flatnonzero(self.ranges.maximum > self.ranges.minimum), SAMPLED_FEATURES, rng=None)
        if len(others) < 2 or len(features) == 0:
            return False
        ranges = self.ranges.take(features)
        values = dense_rows(self.aligned.source(self.columns[features]), pick(others, SAMPLED_CELLS, rng=None))
        heights = np.ma.masked_invalid((values - ranges.minimum) / (ranges.maximum - ranges.minimum)).mean(axis=1)
        return bool(heights.min() > WIDEST_GAP * heights.std(ddof=1))

    def _has_rows_near(self, floor: np.ndarray, n_at_floor: int) -> bool:
        """Say whether the other rows run down to the floor, as ratings do, or leave a gap, as sequenced cells do."""
        n_above = count_above(self.aligned.source(self.columns), np.flatnonzero(self.aligned.rows >= 0), floor)
        n_above = n_above[n_above > 0]
        typical = np.median(n_above)
        is_near = (n_above <= max(NEAR_FEATURES, NEAR_SHARE * typical)) & (n_above < typical)
        return bool(is_near.sum() >= FEWEST_NEAR_ROWS * n_at_floor)

    def _equal_to(self, row: np.ndarray | None) -> np.ndarray:
        equal = [np.arange(0)]
        for cells, lowest in self._found.all_lowest:
            if row is not None and (lowest == row).all():
                equal.append(cells)
        return np.concatenate(equal)

    def _refuse_extreme(self) -> None:
        ranges = self.ranges
        size = np.where(ranges.count > 0, np.maximum(np.abs(ranges.minimum), np.abs(ranges.maximum)), 0)
        is_extreme = (size > LARGEST_VALUE) | ((size > 0) & (size < 1 / LARGEST_VALUE))
        faults = [
            (np.isinf(size), "infinite values", "Set them to NaN, or use log1p."),
            (is_extreme, "values too large or too small to compute with", "Change their units, or set them to NaN."),
        ]
        for is_faulty, fault, remedy in faults:
            if is_faulty.any():
                columns = self.columns[is_faulty]
                features = columns if self.aligned.names is None else self.aligned.names[columns]
                raise ValueError(f"Modality {self.name!r} has {fault}, in {listing(features)}. {remedy}")
