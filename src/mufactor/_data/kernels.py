"""Compiled loops, for the few jobs where they beat BLAS and SciPy.

Sparse matrices arrive as their CSR or CSC arrays. Where `indices` may be `None`, the matrix is dense and
`data` holds its rows end to end. Positions are unsigned, which spares numba its check for negative ones.
"""

from __future__ import annotations

import numba
import numpy as np

from .._util.compiled import kernel, vectorised_kernel

# The columns of the table that `column_ranges` makes.
NON_ZERO = 0
NAN = 1
MINIMUM = 2
AT_MINIMUM = 3
MAXIMUM = 4
TOTAL = 5
SQUARES = 6
CUBES = 7
FRACTIONS = 8


@kernel
def column_ranges(data: np.ndarray, indices: np.ndarray | None, indptr: np.ndarray, n_columns: int) -> np.ndarray:
    """Summarise each column's stored non-zeros, in a table (columns, 9) whose own columns are named above."""
    table = np.zeros((n_columns, 9))
    table[:, MINIMUM] = np.inf
    table[:, MAXIMUM] = -np.inf
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column = entry - np.uint64(indptr[row]) if indices is None else np.uint64(indices[entry])
            value = np.float64(data[entry])
            if value != value:
                table[column, NAN] += 1
            elif value != 0:
                table[column, NON_ZERO] += 1
                if value <= table[column, MINIMUM]:
                    is_tie = value == table[column, MINIMUM]
                    table[column, AT_MINIMUM] = table[column, AT_MINIMUM] + 1 if is_tie else 1
                    table[column, MINIMUM] = value
                table[column, MAXIMUM] = max(table[column, MAXIMUM], value)
                table[column, TOTAL] += value
                table[column, SQUARES] += value * value
                table[column, CUBES] += value * value * value
                table[column, FRACTIONS] += value != np.floor(value)
    return table


@kernel
def csr_columns(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, new_column: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Renumber a CSR matrix's columns, and drop those whose `new_column` is -1."""
    n_kept = 0
    for entry in range(len(indices)):
        n_kept += new_column[np.uint64(indices[entry])] >= 0
    new_data = np.empty(n_kept + 1, data.dtype)
    new_indices = np.empty(n_kept + 1, indices.dtype)
    new_indptr = np.zeros_like(indptr)
    end = np.uint64(0)
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            # Every entry is written, and the next overwrites it if it is dropped. That needs no branch.
            column = new_column[np.uint64(indices[entry])]
            new_data[end] = data[entry]
            new_indices[end] = column
            end += np.uint64(column >= 0)
        new_indptr[row + 1] = end
    return new_data[:n_kept], new_indices[:n_kept], new_indptr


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
    sums = np.zeros((n_groups, len(center)))
    squares = np.zeros(len(center))
    for row in range(len(indptr) - 1):
        values = data[indptr[row] : indptr[row + 1]]
        of_group = sums[groups[row]]
        for entry in range(len(values)):
            column = np.uint64(entry if indices is None else indices[np.uint64(indptr[row] + entry)])
            value = values[entry] - center[column]
            of_group[column] += value
            squares[column] += value * value
    return sums, squares


@vectorised_kernel
def csr_times(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """Add the product of a CSR matrix (n, p) and a thin dense one (p, d) to `out`."""
    for row in range(len(out)):
        start = indptr[row]
        stop = indptr[row + 1]
        add_rows(out[row], data[start:stop], indices[start:stop], right)


@vectorised_kernel
def csr_transposed_times(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, right: np.ndarray, out: np.ndarray
) -> None:
    """Add the product of a CSR matrix's transpose (p, n) and a thin dense one (n, d) to `out`."""
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column = np.uint64(indices[entry])
            value = data[entry]
            for j in range(right.shape[1]):
                out[column, j] += value * right[row, j]


@numba.njit(inline="always")
def add_rows(total: np.ndarray, weights: np.ndarray, rows: np.ndarray, source: np.ndarray) -> None:
    """Add `weights @ source[rows]` to `total`."""
    # Four rows at a time, so that `total` is loaded and stored a quarter as often.
    in_fours = len(weights) - len(weights) % 4
    for entry in range(0, in_fours, 4):
        row_0 = np.uint64(rows[entry])
        row_1 = np.uint64(rows[entry + 1])
        row_2 = np.uint64(rows[entry + 2])
        row_3 = np.uint64(rows[entry + 3])
        weight_0 = weights[entry]
        weight_1 = weights[entry + 1]
        weight_2 = weights[entry + 2]
        weight_3 = weights[entry + 3]
        for j in range(len(total)):
            total[j] += (
                weight_0 * source[row_0, j]
                + weight_1 * source[row_1, j]
                + weight_2 * source[row_2, j]
                + weight_3 * source[row_3, j]
            )
    for entry in range(in_fours, len(weights)):
        row = np.uint64(rows[entry])
        weight = weights[entry]
        for j in range(len(total)):
            total[j] += weight * source[row, j]


@vectorised_kernel
def row_squares(
    data: np.ndarray,
    indices: np.ndarray | None,
    indptr: np.ndarray,
    groups: np.ndarray,
    centers: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Sum each row's weighted squares around its group's `centers`. A sparse row gives what it adds to one of zeros."""
    squares = np.empty(len(indptr) - 1)
    for row in range(len(squares)):
        values = data[indptr[row] : indptr[row + 1]]
        center = centers[groups[row]]
        total = 0.0
        for entry in range(len(values)):
            value = np.float64(values[entry])
            if indices is None:
                total += weights[entry] * (value - center[entry]) ** 2
            else:
                column = np.uint64(indices[np.uint64(indptr[row] + entry)])
                total += weights[column] * value * (value - 2 * center[column])
        squares[row] = total
    return squares
