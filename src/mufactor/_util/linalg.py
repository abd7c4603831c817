"""Stacks of symmetric matrices. Packed, they are lower triangles with one matrix in each column."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from .compiled import vectorised_kernel


@cache
def triangle(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Row and column of each packed entry."""
    rows, columns = np.tril_indices(size)
    return rows, columns


@cache
def positions(size: int) -> np.ndarray:
    """Packed position of each entry of the full matrix."""
    rows, columns = triangle(size)
    index = np.empty((size, size), dtype=np.intp)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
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
    """Packed outer product of each row of `vectors` (n, d) with itself."""
    columns = np.ascontiguousarray(vectors.T)
    out = np.empty((len(triangle(len(columns))[0]), len(vectors)), vectors.dtype)
    for i, column in enumerate(columns):
        np.multiply(columns[: i + 1], column, out=out[i * (i + 1) // 2 : (i + 1) * (i + 2) // 2])
    return out


def invert(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Inverses and log-determinants of positive-definite matrices."""
    work = np.array(packed, dtype=np.float64, order="C")
    log_det = _sweep(work, order(packed), order(packed), True)
    return np.negative(work, out=work), log_det


def solve_packed(packed: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve each positive-definite system for its column of `right` (d, n)."""
    work = np.concatenate(
        [packed, right, np.zeros((1, right.shape[1]))], out=np.empty((len(packed) + len(right) + 1, right.shape[1]))
    )
    _sweep(work, len(right) + 1, len(right), False)
    return work[len(packed) : -1]


class RowProducts:
    """Weighted Gram matrices and quadratic forms of a fixed matrix's rows.

    Many at once are one matrix product against the rows' packed outer products. A few are cheaper without them.
    """

    def __init__(self, rows: np.ndarray, n_uses: int) -> None:
        self.rows = rows
        self.outer = outer(rows) if n_uses > 4 else None

    def grams(self, weights: np.ndarray) -> np.ndarray:
        """`Σ_p weights[n, p] row_p row_p'`, as (n, d, d)."""
        if self.outer is None:
            return (self.rows.T * weights[:, None, :]) @ self.rows
        return unpack((weights @ self.outer.T).T)

    def forms(self, matrices: np.ndarray) -> np.ndarray:
        """`row_p' matrices[n] row_p`, as (n, p)."""
        if self.outer is None:
            return np.einsum("npk,pk->np", self.rows @ matrices, self.rows)
        return (pack(symmetric(matrices)) * multiplicity(self.rows.shape[1])).T @ self.outer


def symmetric(matrices: np.ndarray) -> np.ndarray:
    """Symmetric part of each matrix."""
    return (matrices + matrices.mT) / 2


def root(matrices: np.ndarray) -> np.ndarray:
    """Symmetric square root of positive semi-definite matrices."""
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * np.sqrt(np.maximum(values, 0))[..., None, :]) @ vectors.mT


@vectorised_kernel
def _sweep(packed: np.ndarray, size: int, n_pivots: int, invert: bool) -> np.ndarray:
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


def dependent_columns(matrix: np.ndarray) -> list[int]:
    """Find the first set of linearly dependent columns, or none."""
    norms = np.linalg.norm(matrix, axis=0)
    triangle = np.asarray(np.linalg.qr(matrix / np.where(norms > 0, norms, 1), mode="r"))
    small = np.flatnonzero(np.abs(np.diag(triangle)) < 1e-7)
    last = int(small[0]) if len(small) else len(triangle)
    if last == matrix.shape[1]:
        return []
    weights = np.linalg.solve(triangle[:last, :last], triangle[:last, last])
    return [*np.flatnonzero(np.abs(weights) > 1e-6).tolist(), last]
