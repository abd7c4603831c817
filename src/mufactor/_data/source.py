"""Where one modality's values are, and how some of its cells are read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from . import matrices
from .matrices import Matrix


@dataclass(frozen=True)
class Source:
    """Where one modality's values are. Nothing is read or copied until a block is wanted."""

    matrix: Any
    rows: np.ndarray
    """Each cell's row, or -1 where the cell lacks the modality."""
    columns: np.ndarray | None = None
    """Each feature's column, or -1 for an absent feature, which reads as zeros."""
    transform: Callable[[Matrix, np.ndarray], Matrix] | None = None
    """Applied to each block, with its cells' `transform_argument`."""
    transform_argument: np.ndarray | None = None

    @property
    def n_features(self) -> int:
        return self.matrix.shape[1] if self.columns is None else len(self.columns)

    @property
    def is_dask(self) -> bool:
        return hasattr(self.matrix, "__dask_graph__")

    @property
    def in_memory(self) -> bool:
        return isinstance(self.matrix, np.ndarray) or sparse.issparse(self.matrix)

    @property
    def entries_per_cell(self) -> float:
        """Roughly how many values a block holds for each cell."""
        n_rows, n_columns = self.matrix.shape
        if sparse.issparse(self.matrix):
            # Each value comes with an index.
            per_row = 2 * self.matrix.nnz / max(n_rows, 1)
            return per_row * self.n_features / n_columns
        is_sparse_file = hasattr(self.matrix, "format")
        has_sparse_chunks = sparse.issparse(getattr(self.matrix, "_meta", None))
        if is_sparse_file or has_sparse_chunks:
            return self.n_features / 2
        # Whole rows are read before the features are taken from them.
        return max(self.n_features, n_columns / 4)

    def take(self, cells: np.ndarray) -> Source:
        """Keep some cells."""
        argument = None if self.transform_argument is None else self.transform_argument[cells]
        return replace(self, rows=self.rows[cells], transform_argument=argument)

    def with_columns(self, columns: np.ndarray) -> Source:
        """Keep some of the matrix's columns."""
        keeps_all = np.array_equal(columns, np.arange(self.matrix.shape[1]))
        return replace(self, columns=None if keeps_all else columns)


class Part(NamedTuple):
    """One modality of a block: a row for each cell that has it, and those cells' positions in the block."""

    matrix: Matrix
    cells: np.ndarray

    def take(self, cells: np.ndarray, n_cells: int) -> Part:
        """Restrict to some cells of the block, in the order given."""
        row_of_cell = np.full(n_cells, -1)
        row_of_cell[self.cells] = np.arange(len(self.cells))
        rows = row_of_cell[cells]
        kept = np.flatnonzero(rows >= 0)
        if len(kept) == 0:
            return Part(self.matrix[:0], kept)
        return Part(matrices.take_rows(self.matrix, rows[kept]), kept)


Block = list[Part]


def part_reader(source: Source, cells: np.ndarray) -> Callable[[Any, np.ndarray], Part]:
    """Make a small function that reads these cells from a matrix, given their rows in it."""
    argument = None if source.transform_argument is None else source.transform_argument[cells]
    return partial(
        _read_rows, columns=source.columns, n_features=source.n_features, transform=source.transform, argument=argument
    )


def read_part(source: Source, cells: np.ndarray) -> Part:
    """Read these cells from a source that isn't in Dask."""
    read = part_reader(source, cells)
    return read(source.matrix, source.rows[cells])


def _read_rows(
    matrix: Any,
    rows: np.ndarray,
    *,
    columns: np.ndarray | None,
    n_features: int,
    transform: Callable[[Matrix, np.ndarray], Matrix] | None,
    argument: np.ndarray | None,
) -> Part:
    cells = np.flatnonzero(rows >= 0)
    if len(cells) == 0:
        return Part(np.empty((0, n_features), np.float32), cells)
    values = matrices.tidy(matrices.take_rows(matrix, rows[cells]), columns)
    if transform is not None and argument is not None:
        values = transform(values, argument[cells])
    return Part(values, cells)
