"""The loops of a pass over one tile, (cells, features). In NumPy, each would make several temporary arrays."""

from __future__ import annotations

import numpy as np

from ..._util.compiled import kernel, vectorised_kernel


@kernel
def fill_rows(dense: np.ndarray, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, rows: np.ndarray) -> None:
    """Write some rows of a CSR matrix into a dense one."""
    for i, row in enumerate(rows):
        dense[i] = 0
        for entry in range(indptr[row], indptr[row + 1]):
            dense[i, indices[entry]] = data[entry]


@kernel
def add_rows(values: np.ndarray, table: np.ndarray, rows: np.ndarray, shifts: np.ndarray) -> None:
    """`values += table[rows] + shifts[:, None]`."""
    for i in range(len(values)):
        target = values[i]
        source = table[rows[i]]
        shift = shifts[i]
        for j in range(len(target)):
            target[j] += source[j] + shift


@kernel
def add_to_rows(table: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """`np.add.at(table, rows, values)`."""
    for i in range(len(values)):
        target = table[rows[i]]
        source = values[i]
        for j in range(len(target)):
            target[j] += source[j]


@vectorised_kernel
def weighted_squares(change: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Sum `weight * change**2` in each row."""
    squares = np.empty(len(change), change.dtype)
    for i in range(len(change)):
        total = change.dtype.type(0)
        for j in range(change.shape[1]):
            total += weight[i, j] * change[i, j] * change[i, j]
        squares[i] = total
    return squares


@kernel
def follow_step(gradient: np.ndarray, weight: np.ndarray, change: np.ndarray, share: np.ndarray) -> None:
    """Move the gradients in place, to first order, to where each row's `share` of the `change` in η leads."""
    for i in range(len(gradient)):
        of_row = share[i]
        for j in range(gradient.shape[1]):
            gradient[i, j] -= of_row * weight[i, j] * change[i, j]
