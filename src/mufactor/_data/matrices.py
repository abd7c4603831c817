"""The operations that a block's matrix needs, whether it is dense or CSR."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from .._util.grouping import tiles
from .._util.subsample import pick
from . import kernels

Matrix: TypeAlias = np.ndarray | sparse.csr_array

TILE_ENTRIES = 2**17
"""How much of a dense matrix is converted to float64 at a time."""
VECTOR_BYTES = 32
LARGEST_SQUARES_OF_ZEROS = 1e11
"""Beyond this, the squares of a sparse row would be lost in the rounding of those of an empty one."""
N_PROBED_ROWS = 5
CLOSE_TO_CENTER = 1e-3
LARGEST_OVERREAD = 4
"""A file is read in one piece if that takes at most this many times the wanted rows."""


def take_rows(matrix: Any, rows: np.ndarray) -> Any:
    """Take rows, without a copy where they are consecutive."""
    if len(rows) == 0:
        return np.empty((0, matrix.shape[1]), np.float32)
    first = int(rows[0])
    stop = int(rows[-1]) + 1
    if stop - first == len(rows) and (np.diff(rows) == 1).all():
        return row_range(matrix, first, stop)
    if isinstance(matrix, np.ndarray) or sparse.issparse(matrix):
        return matrix[rows]
    return _read_from_file(matrix, rows)


def _read_from_file(matrix: Any, rows: np.ndarray) -> Any:
    """Read in increasing order, and in one piece unless that would mostly be waste."""
    wanted, order = np.unique(rows, return_inverse=True)
    first = int(wanted[0])
    stop = int(wanted[-1]) + 1
    if stop - first <= LARGEST_OVERREAD * len(rows):
        return matrix[first:stop][rows - first]
    return matrix[wanted][order]


def row_range(matrix: Any, first: int, last: int) -> Any:
    """Rows from `first` to before `last`, of a dense, CSR or on-disk matrix."""
    if not sparse.issparse(matrix):
        return matrix[first:last]
    # Set as attributes, since SciPy's slicing and its constructor both copy.
    view = sparse.csr_array((last - first, matrix.shape[1]), dtype=matrix.dtype)
    entries = slice(matrix.indptr[first], matrix.indptr[last])
    view.data = matrix.data[entries]
    view.indices = matrix.indices[entries]
    view.indptr = (matrix.indptr[first : last + 1] - entries.start).astype(view.indices.dtype)
    return view


def tidy(matrix: Any, columns: np.ndarray | None) -> Matrix:
    """Take columns, as a C-ordered array or a CSR array without duplicates, of floats. The input is left alone.

    A column of -1 is filled with zeros, and a masked entry with NaN.
    """
    if columns is not None and (columns < 0).any():
        present = columns >= 0
        return _widened(tidy(matrix, columns[present]), present)
    dtype = _float_type(matrix)
    if not sparse.issparse(matrix):
        matrix = np.asarray(unmasked(matrix))
        if columns is not None:
            matrix = np.take(matrix, columns, axis=1)
        return np.ascontiguousarray(matrix, dtype=dtype)
    matrix = _view(matrix.tocsr())
    if columns is not None:
        matrix = _sparse_columns(matrix, columns)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    matrix.data = matrix.data.astype(dtype, copy=False)
    return matrix


def unmasked(values: Any) -> Any:
    """Put NaN for the masked entries of a masked array. Anything else is left alone."""
    return np.ma.filled(values.astype(_float_type(values)), np.nan) if np.ma.isMaskedArray(values) else values


def with_single_digits(values: np.ndarray) -> np.ndarray:
    """Round to the digits of single precision, but keep the range of double."""
    digits, exponent = np.frexp(values)
    return np.ldexp(digits.astype(np.float32).astype(np.float64), exponent)


def _float_type(values: Any) -> type:
    is_short_float = values.dtype.kind == "f" and values.dtype.itemsize <= 4
    return np.float32 if is_short_float else np.float64


def _sparse_columns(matrix: sparse.csr_array, columns: np.ndarray) -> sparse.csr_array:
    """Take columns faster than SciPy does, except in the rare cases that are left to it."""
    new_column = np.full(matrix.shape[1], -1, matrix.indices.dtype)
    new_column[columns] = np.arange(len(columns))
    has_repeats = np.count_nonzero(new_column >= 0) < len(columns)
    if has_repeats or matrix.dtype not in (np.float32, np.float64, np.int32, np.int64):
        return matrix[:, columns]
    taken = sparse.csr_array((matrix.shape[0], len(columns)), dtype=matrix.dtype)
    taken.data, taken.indices, taken.indptr = kernels.csr_columns(
        matrix.data, matrix.indices, matrix.indptr, new_column
    )
    return taken


def _view(matrix: Any) -> sparse.csr_array:
    """Share a CSR matrix's arrays with a new one, in which they can be replaced."""
    return row_range(matrix, 0, matrix.shape[0])


def _widened(matrix: Matrix, present: np.ndarray) -> Matrix:
    """Insert a column of zeros for each feature that isn't present."""
    shape = (matrix.shape[0], len(present))
    if isinstance(matrix, np.ndarray):
        wide = np.zeros(shape, matrix.dtype)
        wide[:, present] = matrix
        return wide
    places = np.flatnonzero(present).astype(matrix.indices.dtype)
    return sparse.csr_array((matrix.data, places[matrix.indices], matrix.indptr), shape=shape)


def stack(pieces: list[Any], axis: int = 0) -> Any:
    """Join matrices that are all dense or all sparse."""
    if len(pieces) == 1:
        return pieces[0]
    if not sparse.issparse(pieces[0]):
        return np.concatenate(pieces, axis=axis)
    join = sparse.vstack if axis == 0 else sparse.hstack
    return join(pieces, format="csr")


def to_dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def stored_values(matrix: Matrix) -> np.ndarray:
    """Give all of a dense matrix, or the entries that a sparse one holds."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.data


def with_values(matrix: Matrix, values: np.ndarray) -> Matrix:
    """Replace the stored values."""
    if isinstance(matrix, np.ndarray):
        return values
    replaced = _view(matrix)
    replaced.data = values
    return replaced


def by_entry(matrix: Matrix, values: np.ndarray, axis: int) -> np.ndarray:
    """Spread a value for each row (`axis=0`) or column so that it broadcasts against the stored values."""
    if isinstance(matrix, np.ndarray):
        return values[:, None] if axis == 0 else values
    return np.repeat(values, np.diff(matrix.indptr)) if axis == 0 else values[matrix.indices]


def kernel_arguments(matrix: Matrix) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Give `data`, `indices` and `indptr`, as the kernels take them."""
    if isinstance(matrix, np.ndarray):
        return matrix.ravel(), None, np.arange(len(matrix) + 1) * matrix.shape[1]
    return matrix.data, matrix.indices, matrix.indptr


def times(matrix: Matrix, right: np.ndarray) -> np.ndarray:
    """`matrix @ right`, in single precision only if both are."""
    right = right.astype(np.result_type(matrix.dtype, right.dtype), copy=False)
    if not isinstance(matrix, np.ndarray):
        out = aligned_zeros(matrix.shape[0], right.shape[1], right.dtype)
        kernels.csr_times(matrix.data, matrix.indices, matrix.indptr, _aligned(right), out)
        return out[:, : right.shape[1]]
    out = np.empty((len(matrix), right.shape[1]), right.dtype)
    for rows in tiles(len(matrix), matrix.shape[1], entries=TILE_ENTRIES):
        out[rows] = matrix[rows].astype(right.dtype, copy=False) @ right
    return out


def transposed_times(matrix: Matrix, right: np.ndarray) -> np.ndarray:
    """`matrix.T @ right`, in single precision only if both are."""
    right = right.astype(np.result_type(matrix.dtype, right.dtype), copy=False)
    if not isinstance(matrix, np.ndarray):
        out = aligned_zeros(matrix.shape[1], right.shape[1], right.dtype)
        kernels.csr_transposed_times(matrix.data, matrix.indices, matrix.indptr, _aligned(right), out)
        return out[:, : right.shape[1]]
    if matrix.dtype == right.dtype:
        return (right.T @ matrix).T
    out = np.zeros((right.shape[1], matrix.shape[1]))
    for rows in tiles(len(matrix), matrix.shape[1], entries=TILE_ENTRIES):
        out += right[rows].T @ matrix[rows].astype(np.float64)
    return out.T


def aligned_zeros(n_rows: int, n_columns: int, dtype: np.dtype) -> np.ndarray:
    """Make zeros with at least this many columns, so that each row fills whole vector registers."""
    per_vector = VECTOR_BYTES // dtype.itemsize
    width = math.ceil(n_columns / per_vector) * per_vector
    space = np.zeros(n_rows * width + per_vector, dtype)
    skip = -space.ctypes.data % VECTOR_BYTES // dtype.itemsize
    return space[skip : skip + n_rows * width].reshape(n_rows, width)


def _aligned(values: np.ndarray) -> np.ndarray:
    copy = aligned_zeros(len(values), values.shape[1], values.dtype)
    copy[:, : values.shape[1]] = values
    return copy


def centred_sums(matrix: Matrix, groups: np.ndarray, center: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the groups present, and the sums of `matrix - center` (groups, columns) and of its squares (columns,)."""
    present, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    data, indices, indptr = kernel_arguments(matrix)
    if isinstance(matrix, np.ndarray):
        sums, squares = kernels.group_sums(data, indices, indptr, group_of_row, len(present), center)
        return present, sums, squares
    # The kernel sees no zeros of a sparse matrix, so its sums are centred afterwards.
    sums, squares = kernels.group_sums(data, indices, indptr, group_of_row, len(present), np.zeros_like(center))
    squares += center * (len(groups) * center - 2 * sums.sum(axis=0))
    sums -= sizes[:, None] * center
    # That loses all digits of a column that stays close to a large centre. It has hardly any zeros, so it can be dense.
    probes = matrix[pick(np.arange(len(groups)), N_PROBED_ROWS, rng=None)].toarray()
    is_close = np.abs(probes - center) < CLOSE_TO_CENTER * np.abs(center)
    offset = np.flatnonzero(2 * is_close.sum(axis=0) > len(probes))
    if len(offset):
        _, sums[:, offset], squares[offset] = centred_sums(to_dense(tidy(matrix, offset)), groups, center[offset])
    return present, sums, squares


def row_squares(matrix: Matrix, groups: np.ndarray, centers: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum `weights * (row - centers[group])²` for each row. `centers` is (groups, columns)."""
    if isinstance(matrix, np.ndarray):
        return kernels.row_squares(*kernel_arguments(matrix), groups, centers, weights)
    present, group_of_row = np.unique(groups, return_inverse=True)
    of_zeros = centers[present] ** 2 @ weights
    if of_zeros.max(initial=0) > LARGEST_SQUARES_OF_ZEROS:
        return row_squares(to_dense(matrix), groups, centers, weights)
    return of_zeros[group_of_row] + kernels.row_squares(*kernel_arguments(matrix), groups, centers, weights)
