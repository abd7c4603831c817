"""Stacks of symmetric matrices. Packed, they are lower triangles with one matrix in each column."""

from __future__ import annotations

import math
from functools import cache

import numba
import numpy as np

from . import parallel
from .compiled import vectorised_kernel

LANES = 64
"""How many matrices are eliminated side by side."""
FEW_USES = 4
"""For no more products than this, and half the rows' length, forming the rows' outer products doesn't pay."""


@cache
def triangle(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Row and column of each packed entry."""
    rows, columns = np.tril_indices(size)
    return rows, columns


@cache
def positions(size: int) -> np.ndarray:
    """Packed position of each entry of the full matrix, (size, size)."""
    rows, columns = triangle(size)
    index = np.empty((size, size), dtype=np.intp)
    index[rows, columns] = np.arange(len(rows))
    index[columns, rows] = np.arange(len(rows))
    return index


@cache
def multiplicity(size: int) -> np.ndarray:
    """How often each packed entry occurs in the full matrix, as a column."""
    rows, columns = triangle(size)
    return np.where(rows == columns, 1, 2).astype(np.float32)[:, None]


def order(packed: np.ndarray) -> int:
    """Count the rows of the full matrices."""
    return (math.isqrt(8 * len(packed) + 1) - 1) // 2


def pack(matrices: np.ndarray) -> np.ndarray:
    """(n, d, d) to (d (d + 1) / 2, n)."""
    rows, columns = triangle(matrices.shape[-1])
    return matrices[:, rows, columns].T


def unpack(packed: np.ndarray) -> np.ndarray:
    """(d (d + 1) / 2, n) to (n, d, d)."""
    return np.take(packed.T, positions(order(packed)), axis=1)


def outer(vectors: np.ndarray) -> np.ndarray:
    """Packed outer product of each row of `vectors` with itself: (n, d) to (d (d + 1) / 2, n)."""
    n_vectors, size = vectors.shape
    columns = np.ascontiguousarray(vectors.T)
    packed = np.empty((size * (size + 1) // 2, n_vectors), vectors.dtype)
    for row in range(size):
        start = row * (row + 1) // 2
        np.multiply(columns[: row + 1], columns[row], out=packed[start : start + row + 1])
    return packed


def summed_outer(vectors: np.ndarray) -> np.ndarray:
    """Add up the packed outer products of m vectors for each of n: (m, d, n) to (d (d + 1) / 2, n)."""
    return np.vstack(
        [np.einsum("mdn,mn->dn", vectors[:, : row + 1], vectors[:, row]) for row in range(vectors.shape[1])]
    )


def invert(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Packed inverses, and log-determinants (n,), of positive-definite matrices."""
    size = order(packed)
    work = np.array(packed, dtype=np.float64, order="C")
    log_det = _sweep(work, size=size, n_pivots=size, invert=True)
    return np.negative(work, out=work), log_det


def solve_packed(packed: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve each positive-definite system for its column of `right` (d, n)."""
    size, n_systems = right.shape
    # Each matrix gets its right-hand side as one more row, which ends in a zero on the diagonal.
    last_row = slice(len(packed), len(packed) + size)
    bordered = np.empty((len(packed) + size + 1, n_systems))
    bordered[: len(packed)] = packed
    bordered[last_row] = right
    bordered[-1] = 0
    _sweep(bordered, size=size + 1, n_pivots=size, invert=False)
    return bordered[last_row]


def times_packed(packed: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply each symmetric matrix by its column of `vectors` (d, n)."""
    vectors = np.ascontiguousarray(vectors)
    return np.stack([np.einsum("dn,dn->n", packed[row], vectors) for row in positions(len(vectors))])


class RowProducts:
    """Weighted Gram matrices and quadratic forms of the rows of a fixed matrix (p, d).

    Many at once are one matrix product against the rows' packed outer products. A few are cheaper without them.
    """

    def __init__(self, rows: np.ndarray, n_uses: int) -> None:
        self.rows = rows
        self.outer = outer(rows) if n_uses > FEW_USES + rows.shape[1] / 2 else None

    def grams(self, weights: np.ndarray) -> np.ndarray:
        """`Σ_p weights[n, p] row_p row_p'`, as (n, d, d)."""
        if self.outer is None:
            return np.stack([self.rows.T @ (self.rows * weight[:, None]) for weight in weights])
        return unpack(parallel.product(weights, self.outer.T).T)

    def forms(self, matrices: np.ndarray) -> np.ndarray:
        """`row_p' matrices[n] row_p`, as (n, p)."""
        if self.outer is None:
            return np.stack([np.einsum("pk,pk->p", self.rows @ matrix, self.rows) for matrix in matrices])
        packed = pack(symmetric(matrices)) * multiplicity(self.rows.shape[1])
        return parallel.product(packed.T, self.outer)


def symmetric(matrices: np.ndarray) -> np.ndarray:
    """Symmetric part of each matrix."""
    return (matrices + matrices.mT) / 2


def pseudo_inverse(matrix: np.ndarray) -> np.ndarray:
    """Invert a positive semi-definite matrix in the directions in which it is clearly above zero."""
    return np.linalg.pinv(matrix, rtol=1e-10, hermitian=True)


def root(matrices: np.ndarray) -> np.ndarray:
    """Symmetric square root of positive semi-definite matrices."""
    values, vectors = np.linalg.eigh(matrices)
    roots = np.sqrt(np.maximum(values, 0))
    return (vectors * roots[..., None, :]) @ vectors.mT


@numba.njit(inline="always")
def _position(row: int, column: int) -> int:
    """Packed position of an entry on either side of the diagonal."""
    return max(row, column) * (max(row, column) + 1) // 2 + min(row, column)


@vectorised_kernel
def _sweep(packed: np.ndarray, size: int, n_pivots: int, invert: bool) -> np.ndarray:
    """Eliminate the first `n_pivots` variables of many packed matrices in place, and return log-determinants.

    Each column of `packed` is one matrix, so the inner loops run across matrices and vectorise. With `invert`,
    the pivots' block becomes minus its inverse. Either way, the rows after it become the solutions.
    """
    n_entries, n_matrices = packed.shape
    log_det = np.zeros(n_matrices)
    work = np.empty((n_entries, LANES))
    pivot_row = np.empty((size, LANES))
    scaled_row = np.empty((size, LANES))
    for first in range(0, n_matrices, LANES):
        n_lanes = min(LANES, n_matrices - first)
        for entry in range(n_entries):
            source = packed[entry, first : first + n_lanes]
            for lane in range(n_lanes):
                work[entry, lane] = source[lane]

        for pivot in range(n_pivots):
            diagonal = pivot * (pivot + 3) // 2
            for row in range(size):
                entry = _position(row, pivot)
                for lane in range(n_lanes):
                    pivot_row[row, lane] = work[entry, lane]
                    scaled_row[row, lane] = work[entry, lane] / work[diagonal, lane]
            # Solving needs only the rows after the pivot.
            for row in range(0 if invert else pivot + 1, size):
                for column in range(row + 1):
                    entry = row * (row + 1) // 2 + column
                    for lane in range(n_lanes):
                        work[entry, lane] -= scaled_row[row, lane] * pivot_row[column, lane]
            for row in range(size):
                entry = _position(row, pivot)
                for lane in range(n_lanes):
                    work[entry, lane] = scaled_row[row, lane]
            for lane in range(n_lanes):
                work[diagonal, lane] = -1 / pivot_row[pivot, lane]
                log_det[first + lane] += np.log(pivot_row[pivot, lane])

        for entry in range(n_entries):
            target = packed[entry, first : first + n_lanes]
            for lane in range(n_lanes):
                target[lane] = work[entry, lane]
    return log_det


def dependent_columns(matrix: np.ndarray) -> list[int]:
    """Find the first set of linearly dependent columns, or none."""
    norms = np.linalg.norm(matrix, axis=0)
    upper = np.asarray(np.linalg.qr(matrix / np.where(norms > 0, norms, 1), mode="r"))
    # The diagonal holds each column's distance from those before it. With too few rows it ends early.
    redundant = np.flatnonzero(np.abs(np.diag(upper)) < 1e-7)
    column = int(redundant[0]) if len(redundant) else len(upper)
    if column == matrix.shape[1]:
        return []
    weights = np.linalg.solve(upper[:column, :column], upper[:column, column])
    made_of = np.flatnonzero(np.abs(weights) > 1e-6).tolist()
    return [*made_of, column]
