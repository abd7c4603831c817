"""Compiled loops, for the few jobs where they beat BLAS and SciPy.

Sparse matrices arrive as their CSR or CSC arrays. Where `indices` may be `None`, the matrix is dense and
`data` holds its rows end to end.
"""

from __future__ import annotations

import numba
import numpy as np

from .._util.compiled import kernel, vectorised_kernel


@kernel
def column_ranges(
    data: np.ndarray, indices: np.ndarray | None, indptr: np.ndarray, n_columns: int
) -> tuple[np.ndarray, bool]:
    """Per column, over stored non-zeros: count, NaN count, min, count at the min, max, and sum of cubes.

    Also says whether every value is a whole number.
    """
    out = np.zeros((n_columns, 6))
    out[:, 2], out[:, 4] = np.inf, -np.inf
    whole = True
    for row in range(len(indptr) - 1):
        for k in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column = k - np.uint64(indptr[row]) if indices is None else np.uint64(indices[k])
            value = np.float64(data[k])
            if value != value:
                out[column, 1] += 1
            elif value != 0:
                out[column, 0] += 1
                if value <= out[column, 2]:
                    out[column, 3] = out[column, 3] + 1 if value == out[column, 2] else 1
                    out[column, 2] = value
                out[column, 4] = max(out[column, 4], value)
                out[column, 5] += value * value * value
                whole = whole and value == np.floor(value)
    return out, whole


@kernel
def group_sums(
    data: np.ndarray,
    indices: np.ndarray | None,
    indptr: np.ndarray,
    groups: np.ndarray,
    n_groups: int,
    center: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Sum `data - center` by group and column, and its squares by column, over stored entries."""
    sums, squares = np.zeros((n_groups, len(center))), np.zeros(len(center))
    for row in range(len(indptr) - 1):
        values, total = data[indptr[row] : indptr[row + 1]], sums[groups[row]]
        for k in range(len(values)):
            column = np.uint64(k if indices is None else indices[np.uint64(indptr[row] + k)])
            value = values[k] - center[column]
            total[column] += value
            squares[column] += value * value
    return sums, squares


@vectorised_kernel
def csr_times(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply a CSR matrix by a thin dense one."""
    out = np.zeros((len(indptr) - 1, right.shape[1]))
    for row in range(len(out)):
        start, stop = indptr[row], indptr[row + 1]
        _add_rows(out[row], data[start:stop], indices[start:stop], right)
    return out


@vectorised_kernel
def csr_transposed_times(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, right: np.ndarray, n_columns: int
) -> np.ndarray:
    """Multiply the transpose of a CSR matrix by a thin dense one."""
    out = np.zeros((n_columns, right.shape[1]))
    for row in range(len(indptr) - 1):
        for k in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column, value = np.uint64(indices[k]), data[k]
            for j in range(right.shape[1]):
                out[column, j] += value * right[row, j]
    return out


@numba.njit(inline="always")
def _add_rows(total: np.ndarray, values: np.ndarray, rows: np.ndarray, source: np.ndarray) -> None:
    # Four rows at a time, so that `total` is loaded and stored a quarter as often.
    whole = len(values) - len(values) % 4
    for k in range(0, whole, 4):
        a, b, c, d = np.uint64(rows[k]), np.uint64(rows[k + 1]), np.uint64(rows[k + 2]), np.uint64(rows[k + 3])
        va, vb, vc, vd = values[k], values[k + 1], values[k + 2], values[k + 3]
        for j in range(len(total)):
            total[j] += va * source[a, j] + vb * source[b, j] + vc * source[c, j] + vd * source[d, j]
    for k in range(whole, len(values)):
        a, va = np.uint64(rows[k]), values[k]
        for j in range(len(total)):
            total[j] += va * source[a, j]


@kernel
def place_standardised(
    tile: np.ndarray,
    data: np.ndarray,
    indices: np.ndarray | None,
    indptr: np.ndarray,
    places: np.ndarray,
    center: np.ndarray,
    factor: np.ndarray,
) -> None:
    """Write `(data - center) * factor` of the stored entries to each column's place in `tile`."""
    for row in range(len(indptr) - 1):
        for k in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column = k - np.uint64(indptr[row]) if indices is None else np.uint64(indices[k])
            tile[row, places[column]] = (data[k] - center[column]) * factor[column]


@vectorised_kernel
def add_upper_products(out: np.ndarray, dense: np.ndarray, background: np.ndarray) -> None:
    """Add the upper triangle of `(dense[:, :n] - background).T @ dense` to `out`, where n is `len(background)`.

    Entries equal to their column's background cost nothing. Work goes by strips of columns that stay in cache.
    """
    width, n_rows, n_sparse = 144, len(dense), len(background)
    space = np.empty(n_rows * width + 16, dense.dtype)
    skip = np.int64(64 - space.ctypes.data % 64) // space.itemsize  # Rows that start on a cache line load faster.
    strip = space[skip : skip + n_rows * width].reshape(n_rows, width)
    values, rows = np.empty(n_rows * n_sparse + 1, dense.dtype), np.empty(n_rows * n_sparse + 1, np.uint16)
    ends = np.zeros(n_sparse + 1, np.uint64)
    for first in range(0, dense.shape[1], width):
        size = min(width, dense.shape[1] - first)
        for row in range(n_rows):
            source = dense[row, first : first + size]
            for j in range(size):
                strip[row, j] = source[j]
        for j in range(min(size, n_sparse - first)):
            end, level = ends[first + j], background[first + j]
            for row in range(n_rows):
                values[end], rows[end] = strip[row, j] - level, row
                end += np.uint64(strip[row, j] != level)
            ends[first + j + 1] = end
        for column in range(min(first + size, n_sparse)):
            start, stop = ends[column], ends[column + 1]
            _add_rows(out[column, first : first + size], values[start:stop], rows[start:stop], strip)
