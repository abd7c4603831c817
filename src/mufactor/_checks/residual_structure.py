"""Correlations of the residuals beyond those that the model implies: their eigenvalues, and the strongest pairs."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.sparse.linalg import eigsh

from .residuals import ResidualSample

FALSE_ALARMS = 0.01
LARGE_CORRELATION = 0.2
N_EIGENVALUES, N_CANDIDATES, FEWEST_SHARED = 10, 1000, 10


class Spectrum(NamedTuple):
    """The leading eigenvalues, in falling order."""

    values: np.ndarray
    vectors: np.ndarray
    noise_limit: float
    """What independent residuals exceed once in a hundred data sets."""


def noise_edge(n_rows: float, n_columns: float) -> tuple[float, float]:
    """Find the largest eigenvalue of the correlations of pure noise, and its Tracy-Widom scale."""
    root = np.sqrt(n_rows) + np.sqrt(n_columns)
    return root**2 / n_rows, root * (n_rows**-0.5 + n_columns**-0.5) ** (1 / 3) / n_rows


class ResidualStructure:
    """Matrices cover `sample.features`."""

    def __init__(self, sample: ResidualSample) -> None:
        self.sample = sample
        self.products = sample.residuals.T @ sample.residuals
        self.products += sample.absorbed.T @ sample.absorbed

    @cached_property
    def n_shared(self) -> np.ndarray:
        """How many cells have both features."""
        seen = self.sample.seen
        _, first, kind = np.unique([own.tobytes() for own in np.packbits(seen.T, axis=1)], True, True)
        distinct = seen[:, first].astype(np.float32)
        return (distinct.T @ distinct)[kind][:, kind]

    @cached_property
    def correlation(self) -> np.ndarray:
        """Observed less implied. It is NaN on the diagonal, and where few cells have both features."""
        correlation = np.clip(self.products / np.maximum(self.n_shared, 1), -1, 1)
        correlation[self.n_shared < FEWEST_SHARED] = np.nan
        np.fill_diagonal(correlation, np.nan)
        return correlation

    def spread(
        self, rows: np.ndarray | slice = np.s_[:], columns: np.ndarray | slice = np.s_[:]
    ) -> tuple[float, float]:
        """Find the root mean square of some correlations, and what sampling alone would give."""
        values, counts = self.correlation[rows][:, columns], self.n_shared[rows][:, columns]
        known = ~np.isnan(values)
        if not known.any():
            return np.nan, np.nan
        chance = np.mean(1 / counts[known], dtype=float) / self.sample.free_share
        return float(np.sqrt(np.mean(values[known] ** 2, dtype=float))), float(np.sqrt(chance))

    def spectrum(self, rng: np.random.Generator) -> Spectrum:
        """Compare with residuals whose signs are flipped at random, which keeps outliers and gaps where they are."""
        residuals, free_share = self.sample.residuals, self.sample.free_share
        values, vectors = _leading(self.products, N_EIGENVALUES, rng)
        flipped = residuals * (2 * rng.integers(2, size=residuals.shape, dtype=np.int8) - 1)
        null = _leading(flipped.T @ flipped, 1, rng)[0][0]
        n_cells, n_features = residuals.shape
        edge, scale = noise_edge(n_cells * free_share, n_features)
        # One Tracy-Widom draw exceeds another by 4.4 once in a hundred.
        limit = null / noise_edge(n_cells, n_features)[0] * (edge + 4.4 * scale)
        return Spectrum(values, vectors, float(limit))

    def pairs(self, modality: np.ndarray) -> pd.DataFrame:
        """List the pairs that come nearest to being both large and significant, with the limit of chance for each.

        The best of those that join two modalities are among them.
        """
        sample, n_features = self.sample, len(self.products)
        z = -special.ndtri(FALSE_ALARMS / max(n_features * (n_features - 1), 1))
        limit = np.float32(z) / np.sqrt(np.maximum(self.n_shared * np.float32(sample.free_share), 1))
        ratio = np.triu(np.nan_to_num(np.abs(self.correlation)) / np.maximum(limit, LARGE_CORRELATION), 1).ravel()
        across = np.flatnonzero(modality[:, None] < modality)
        best = np.union1d(_largest(ratio, N_CANDIDATES), across[_largest(ratio[across], N_CANDIDATES // 10)])
        first, second = np.divmod(best[ratio[best] > 0], n_features)
        # A correlation that a few outlying cells make has a wider error.
        products, n_cells = sample.residuals[:, first] * sample.residuals[:, second], self.n_shared[first, second]
        robust = z * np.sqrt(np.maximum((products**2).sum(axis=0) - products.sum(axis=0) ** 2 / n_cells, 0)) / n_cells
        table = pd.DataFrame(
            {
                "first": first,
                "second": second,
                "correlation": self.correlation[first, second].astype(float),
                "n_cells": n_cells.astype(int),
                "noise_limit": np.maximum(limit[first, second], robust).astype(float),
            }
        )
        excess = table["correlation"].abs() / table["noise_limit"].clip(lower=LARGE_CORRELATION)
        return table.iloc[np.argsort(-excess.to_numpy(), kind="stable")].reset_index(drop=True)


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.arange(len(values)) if len(values) <= count else np.argpartition(values, -count)[-count:]


def strongest(pairs: pd.DataFrame, across: np.ndarray, count: int) -> pd.DataFrame:
    """Take the first pairs, but keep a quarter of the places for those `across` modalities."""
    reserved = across & (np.cumsum(across) <= count // 4)
    return pairs[reserved | (np.cumsum(~reserved) <= count - reserved.sum())]


def _leading(products: np.ndarray, n_values: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Scale cross-products to a unit diagonal, and find their leading eigenvalues and vectors."""
    scale = 1 / np.sqrt(np.maximum(np.diag(products), 1e-12))
    matrix = products * scale * scale[:, None]
    if len(matrix) <= 200:
        values, vectors = np.linalg.eigh(matrix)
    else:
        values, vectors = eigsh(matrix, n_values, which="LA", tol=1e-3, v0=rng.random(len(matrix), matrix.dtype))
    order = np.argsort(-values)[:n_values]
    return values[order].astype(float), vectors[:, order]
