"""Rows in groups. A group is an integer code from 0, and -1 stands for none where a function says so."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse


class Crossing(NamedTuple):
    """The combinations of some columns that occur, sorted by the first column, then by the second, and so on."""

    of_row: np.ndarray
    """Each row's combination."""
    first_row: np.ndarray
    """Each combination's first row, in which to look up its values."""

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.of_row, minlength=len(self.first_row))


def cross(*columns: Any) -> Crossing:
    """Find the combinations of codes, flags, numbers or categoricals. A missing value is a value of its own."""
    of_row = np.zeros(len(columns[0]), dtype=np.intp)
    for column in columns:
        codes, levels = pd.factorize(column, sort=True, use_na_sentinel=False)
        of_row = pd.factorize(of_row * len(levels) + codes, sort=True)[0]
    first_row = np.full(of_row.max(initial=-1) + 1, len(of_row))
    np.minimum.at(first_row, of_row, np.arange(len(of_row)))
    return Crossing(of_row, first_row)


def sum_by(groups: np.ndarray, values: np.ndarray, n_groups: int | np.integer) -> np.ndarray:
    """Add up the rows of `values` that share a group."""
    if values.ndim == 1:
        return np.bincount(groups, values, minlength=n_groups).astype(float, copy=False)
    n_rows = len(groups)
    indicator = sparse.csc_array((np.ones(n_rows), groups, np.arange(n_rows + 1)), shape=(n_groups, n_rows))
    flat = values.reshape(n_rows, int(np.prod(values.shape[1:])))
    return (indicator @ flat).reshape(n_groups, *values.shape[1:])


def mean_by(groups: np.ndarray, values: np.ndarray, n_groups: int | np.integer) -> np.ndarray:
    """Average the rows of `values` that share a group. An empty group gets zero."""
    sizes = np.maximum(np.bincount(groups, minlength=n_groups), 1)
    return sum_by(groups, values, n_groups) / sizes.reshape(-1, *[1] * (values.ndim - 1))


def constant_within(groups: np.ndarray, columns: np.ndarray, n_groups: int) -> np.ndarray:
    """Say which columns take one value in each group."""
    representative = np.zeros(n_groups, dtype=np.intp)
    representative[groups] = np.arange(len(groups))
    return (np.abs(columns - columns[representative][groups]) < 1e-9).all(axis=0)


def rows_by(groups: np.ndarray, n_groups: int) -> list[np.ndarray]:
    """List each group's rows."""
    stops = np.bincount(groups, minlength=n_groups).cumsum()
    return np.split(np.argsort(groups, kind="stable"), stops[:-1])


def each_group(groups: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Yield each group that occurs, and its rows. If there is only one, its rows can be taken without a copy."""
    if groups.min() == groups.max():
        yield int(groups[0]), slice(None)
        return
    order = np.argsort(groups, kind="stable")
    for group, run in runs(groups[order]):
        yield group, order[run]


def each_pattern(observed: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray | slice]]:
    """Yield each distinct row of flags, and where it occurs."""
    patterns = cross(*observed.T)
    for pattern, rows in each_group(patterns.of_row):
        yield observed[patterns.first_row[pattern]], rows


def runs(groups: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Yield each group of a sorted array, and where it stands."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1)).tolist()
    for start, stop in pairwise([*starts, len(groups)]):
        yield int(groups[start]), slice(start, stop)


def tile_rows(n_columns: int, entries: int) -> int:
    """Count the rows of a full tile."""
    return max(entries // max(n_columns, 1), 32)


def tiles(n_rows: int, n_columns: int, entries: int = 2**19) -> list[slice]:
    """Cut rows into pieces that are small enough to work on densely."""
    step = tile_rows(n_columns, entries)
    return [slice(first, min(first + step, n_rows)) for first in range(0, n_rows, step)]


def deal(unit_of_cell: np.ndarray, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Give each cell a fold, keeping the cells of a unit together and the folds about equally large."""
    sizes = np.bincount(unit_of_cell)
    shuffled = rng.permutation(np.flatnonzero(sizes))
    largest_first = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    n_folds = min(n_folds, len(largest_first))
    # Dealing forth and back evens out the sizes.
    rounds, places = np.divmod(np.arange(len(largest_first)), n_folds)
    fold_of_unit = np.zeros(len(sizes), dtype=np.intp)
    fold_of_unit[largest_first] = np.where(rounds % 2, n_folds - 1 - places, places)
    return fold_of_unit[unit_of_cell]


@dataclass
class ByGroup:
    """Sums for those groups that a block holds."""

    groups: np.ndarray
    sums: np.ndarray

    def __add__(self, other: ByGroup) -> ByGroup:
        groups = np.union1d(self.groups, other.groups)
        sums = np.zeros((len(groups), *self.sums.shape[1:]))
        for piece in (self, other):
            sums[np.searchsorted(groups, piece.groups)] += piece.sums
        return ByGroup(groups, sums)

    def full(self, n_groups: int) -> np.ndarray:
        sums = np.zeros((n_groups, *self.sums.shape[1:]))
        sums[self.groups] = self.sums
        return sums
