"""Stacks of symmetric matrices, packed as lower triangles with one matrix in each column."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from . import kernels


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
    log_det = kernels.sweep(work, order(packed), order(packed), True)
    return np.negative(work, out=work), log_det


def solve(packed: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve each positive-definite system for its column of `right` (d, n)."""
    work = np.concatenate(
        [packed, right, np.zeros((1, right.shape[1]))], out=np.empty((len(packed) + len(right) + 1, right.shape[1]))
    )
    kernels.sweep(work, len(right) + 1, len(right), False)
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
