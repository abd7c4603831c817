"""Compiled loops, for the few jobs where they beat BLAS and SciPy.

Sparse matrices arrive as their CSR or CSC arrays. Where `indices` may be `None`, the matrix is dense and
`data` holds its rows end to end. Every kernel releases the GIL, so blocks run in parallel threads.
"""

from __future__ import annotations

import math

import numba
import numpy as np

_exact = numba.njit(cache=True, nogil=True, error_model="numpy")
_fast = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})


@_exact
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


@_exact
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


@_fast
def csr_times(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply a CSR matrix by a thin dense one."""
    out = np.zeros((len(indptr) - 1, right.shape[1]))
    for row in range(len(out)):
        start, stop = indptr[row], indptr[row + 1]
        _add_rows(out[row], data[start:stop], indices[start:stop], right)
    return out


@_fast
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


@_exact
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


@_fast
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


@_fast
def sweep(packed: np.ndarray, size: int, n_pivots: int, invert: bool) -> np.ndarray:
    """Eliminate the first `n_pivots` variables of many packed matrices in place, and return log-determinants.

    Each column of `packed` is one matrix, so the inner loops run across matrices and vectorise. With `invert`,
    the pivots' block becomes minus its inverse. Either way, the rows after it become the solutions.
    """
    lanes = 64
    log_det = np.zeros(packed.shape[1])
    work, pivot_row, scaled = np.empty((len(packed), lanes)), np.empty((size, lanes)), np.empty((size, lanes))
    for first in range(0, packed.shape[1], lanes):
        n = min(lanes, packed.shape[1] - first)
        for entry in range(len(packed)):
            source = packed[entry, first : first + n]
            for lane in range(n):
                work[entry, lane] = source[lane]
        for k in range(n_pivots):
            diagonal = k * (k + 3) // 2
            for i in range(size):
                entry = max(i, k) * (max(i, k) + 1) // 2 + min(i, k)
                for lane in range(n):
                    pivot_row[i, lane] = work[entry, lane]
                    scaled[i, lane] = work[entry, lane] / work[diagonal, lane]
            for i in range(0 if invert else k + 1, size):
                for j in range(i + 1):
                    entry = i * (i + 1) // 2 + j
                    for lane in range(n):
                        work[entry, lane] -= scaled[i, lane] * pivot_row[j, lane]
            for i in range(size):
                entry = max(i, k) * (max(i, k) + 1) // 2 + min(i, k)
                for lane in range(n):
                    work[entry, lane] = scaled[i, lane]
            for lane in range(n):
                work[diagonal, lane] = -1 / pivot_row[k, lane]
                log_det[first + lane] += np.log(pivot_row[k, lane])
        for entry in range(len(packed)):
            target = packed[entry, first : first + n]
            for lane in range(n):
                target[lane] = work[entry, lane]
    return log_det


@_exact
def count_terms(counts: np.ndarray, alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Column sums of `log[Γ(y + r) / (Γ(r) r^y y!)]`, with `r = 1 / alpha`, and of its derivative in `log(alpha)`.

    The term is zero at `y = 0`, and `-log(y!)` at `alpha = 0`.
    """
    value, slope = np.zeros(len(alpha)), np.zeros(len(alpha))
    for row in range(counts.shape[0]):
        for column in range(counts.shape[1]):
            y = np.float64(counts[row, column])
            if y == 0 or y == 1:
                continue
            a = alpha[column]
            if y <= 12 and y == np.floor(y):
                product = 1.0
                for k in range(1, int(y)):
                    product *= (1 + a * k) / (k + 1)
                    slope[column] += a * k / (1 + a * k)
                value[column] += math.log(product)
                continue
            value[column] -= math.lgamma(y + 1)
            if a > 0:
                value[column] += math.lgamma(y + 1 / a) - math.lgamma(1 / a) + y * math.log(a)
                slope[column] += y - (_digamma(y + 1 / a) - _digamma(1 / a)) / a
    return value, slope


@_exact
def _digamma(x: float) -> float:
    total = 0.0
    while x < 10:
        total -= 1 / x
        x += 1
    u = 1 / (x * x)
    return total + math.log(x) - 0.5 / x - u * (1 / 12 - u * (1 / 120 - u * (1 / 252 - u / 240)))
