"""The products of all pairs of columns, summed over cells, where most columns are sparse and some are not.

Products between dense columns go to BLAS. The others are driven by a sparse column's few values. With s sparse and d
dense columns, the sparse ones come first.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._util.compiled import kernel, vectorised_kernel
from . import kernels, matrices
from .matrices import Matrix

TILE_CELLS = 1024


class Columns(NamedTuple):
    """How one matrix's columns enter. The products are those of `(values - origin) * factor`."""

    places: np.ndarray
    """Each column's place among all."""
    origin: np.ndarray
    """For a sparse column, the value that most cells have. Any other gives the same result, but slowly."""
    factor: np.ndarray


class Gram(NamedTuple):
    """A symmetric matrix in three parts, which add up over blocks of cells."""

    sparse_sparse: np.ndarray
    """The upper triangle of (s, s), with its rows end to end."""
    sparse_dense: np.ndarray
    """(s, d)."""
    dense_dense: np.ndarray
    """(d, d)."""

    def add_to(self, matrix: np.ndarray) -> None:
        """Add to a symmetric matrix, (s + d, s + d)."""
        n_sparse = len(self.sparse_dense)
        _add_symmetric(matrix, self.sparse_sparse, n_sparse)
        matrix[:n_sparse, n_sparse:] += self.sparse_dense
        matrix[n_sparse:, :n_sparse] += self.sparse_dense.T
        matrix[n_sparse:, n_sparse:] += self.dense_dense


def gram_of(parts: list[Matrix], columns: list[Columns], n_sparse: int, last_columns: np.ndarray) -> Gram:
    """Take matrices with the same cells, and dense `last_columns` to follow theirs. The widest sets the precision."""
    dtype = max(parts, key=lambda part: part.shape[1]).dtype
    n_cells, n_last = last_columns.shape
    n_dense = sum(part.shape[1] for part in parts) - n_sparse + n_last
    # One more column takes what is written for the sparse ones.
    dense = matrices.aligned_zeros(min(TILE_CELLS, n_cells), n_dense + 1, dtype)
    values = np.empty((len(dense), n_sparse + 1), dtype)
    places = np.empty(values.shape, np.uint16)
    of_zeros = np.zeros(dense.shape[1], dtype)
    # A part is standardised in its own precision, as its units may be beyond the range of single.
    splits = [
        _Split.of(of_part, n_sparse, n_dense, np.result_type(dtype, part.dtype))
        for of_part, part in zip(columns, parts, strict=True)
    ]
    for split in splits:
        of_zeros[split.dense_place] = -split.origin * split.factor

    sparse_sparse = np.zeros(n_sparse * (n_sparse + 1) // 2, dtype)
    sparse_dense = matrices.aligned_zeros(n_sparse, n_dense + 1, dtype)
    dense_dense = np.zeros((n_dense, n_dense), dtype)
    for first in range(0, n_cells, TILE_CELLS):
        stop = min(first + TILE_CELLS, n_cells)
        tile = dense[: stop - first]
        tile[:] = of_zeros
        tile[:, n_dense - n_last : n_dense] = last_columns[first:stop]
        counts = np.zeros(len(tile), np.uint64)
        for part, split in zip(parts, splits, strict=True):
            rows = matrices.row_range(part, first, stop)
            if split.origin[split.is_sparse].any():
                rows = matrices.to_dense(rows)  # A zero that isn't stored is then a value like any other.
            _split_rows(*matrices.kernel_arguments(rows), *split, tile, values, places, counts)
        if n_sparse:
            _add_sparse_products(sparse_sparse, sparse_dense, tile, values, places, counts)
        dense_dense += tile[:, :n_dense].T @ tile[:, :n_dense]
    return Gram(sparse_sparse, sparse_dense[:, :n_dense], dense_dense)


class _Split(NamedTuple):
    """Where each of a matrix's columns goes in a tile."""

    is_sparse: np.ndarray
    sparse_place: np.ndarray
    dense_place: np.ndarray
    origin: np.ndarray
    factor: np.ndarray

    @classmethod
    def of(cls, columns: Columns, n_sparse: int, n_dense: int, dtype: np.dtype) -> _Split:
        is_sparse = columns.places < n_sparse
        return cls(
            is_sparse=is_sparse,
            sparse_place=columns.places.astype(np.uint16),
            dense_place=np.where(is_sparse, n_dense, columns.places - n_sparse).astype(np.uint16),
            origin=columns.origin.astype(dtype),
            factor=columns.factor.astype(dtype),
        )


@kernel
def _split_rows(
    data: np.ndarray,
    indices: np.ndarray | None,
    indptr: np.ndarray,
    is_sparse: np.ndarray,
    sparse_place: np.ndarray,
    dense_place: np.ndarray,
    origin: np.ndarray,
    factor: np.ndarray,
    dense: np.ndarray,
    values: np.ndarray,
    places: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Write each row's dense columns to `dense`, and append its other non-zeros to its `values` and `places`."""
    for row in range(len(counts)):
        count = counts[row]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column = entry - np.uint64(indptr[row]) if indices is None else np.uint64(indices[entry])
            value = (data[entry] - origin[column]) * factor[column]
            # Each value is written to both, and is overwritten where it doesn't belong. That needs no branch.
            dense[row, dense_place[column]] = value
            values[row, count] = value
            places[row, count] = sparse_place[column]
            count += np.uint64(is_sparse[column] & (value != 0))
        counts[row] = count


@vectorised_kernel
def _add_sparse_products(
    sparse_sparse: np.ndarray,
    sparse_dense: np.ndarray,
    dense: np.ndarray,
    values: np.ndarray,
    places: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add a tile's products. They go column by column, so that the sums that are being added to stay in cache."""
    n_sparse = len(sparse_dense)
    data, indices, indptr = _as_csr(values, places, counts)
    starts, entries, rows = _sort_by_column(indices, indptr, n_sparse)
    by_column = data[entries]
    for column in range(n_sparse):
        of_column = slice(starts[column], starts[column + 1])
        kernels.add_rows(sparse_dense[column], by_column[of_column], rows[of_column], dense)
    for column in range(n_sparse):
        sums = sparse_sparse[_row_origin(column, n_sparse) :]
        for index in range(starts[column], starts[column + 1]):
            value = by_column[index]
            for later in range(np.uint64(entries[index]), indptr[rows[index] + 1]):
                sums[indices[later]] += value * data[later]


@kernel
def _as_csr(values: np.ndarray, places: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Put the used part of each row end to end."""
    indptr = np.zeros(len(counts) + 1, np.uint64)
    indptr[1:] = counts.cumsum()
    data = np.empty(indptr[-1], values.dtype)
    indices = np.empty(indptr[-1], places.dtype)
    for row in range(len(counts)):
        for position in range(counts[row]):
            data[indptr[row] + position] = values[row, position]
            indices[indptr[row] + position] = places[row, position]
    return data, indices, indptr


@kernel
def _sort_by_column(
    indices: np.ndarray, indptr: np.ndarray, n_columns: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List a CSR matrix's entries by column. Return where each column starts in that list, the list, and its rows."""
    starts: np.ndarray = np.zeros(n_columns + 1, np.uint64)
    for column in indices:
        starts[column + 1] += np.uint64(1)
    starts = starts.cumsum()
    entries = np.empty(len(indices), np.uint32)
    rows = np.empty(len(indices), np.uint16)
    ends = starts.copy()
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            column = indices[entry]
            entries[ends[column]] = entry
            rows[ends[column]] = row
            ends[column] += np.uint64(1)
    return starts, entries, rows


@kernel
def _row_origin(row: int, size: int) -> int:
    """Find where a row of the upper triangle would start if it had all columns."""
    return row * size - row * (row + 1) // 2


@kernel
def _add_symmetric(matrix: np.ndarray, triangle: np.ndarray, size: int) -> None:
    # Mirroring a few rows at a time uses the whole of each cache line.
    for first in range(0, size, 16):
        for column in range(first, size):
            for row in range(first, min(first + 16, column + 1)):
                matrix[row, column] += triangle[_row_origin(row, size) + column]
                matrix[column, row] = matrix[row, column]
