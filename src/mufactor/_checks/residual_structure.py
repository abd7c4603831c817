"""Correlations of the residuals beyond those that the model implies: their eigenvalues, and the strongest pairs."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.sparse.linalg import eigsh

from .._util.spectrum import noise_edge
from .residuals import ResidualSample

FALSE_ALARMS = 0.01
LARGE_CORRELATION = 0.2
N_EIGENVALUES = 10
N_CANDIDATES = 1000
"""How many pairs get a robust error."""
N_CANDIDATES_ACROSS = 100
"""How many more do, among those that join two modalities."""
FEWEST_SHARED = 10
"""The cells that two features must share to have a correlation."""
TRACY_WIDOM_GAP = 4.4
"""One Tracy-Widom draw exceeds another by this much once in a hundred."""
LARGEST_FULL_DECOMPOSITION = 200
"""With more features than this, only the leading eigenvalues are sought."""


class Spectrum(NamedTuple):
    """The leading eigenvalues, in falling order."""

    values: np.ndarray
    vectors: np.ndarray
    """(features, values)."""
    noise_limit: float
    """What independent residuals exceed once in a hundred data sets."""


class ResidualStructure:
    """Matrices are (features, features), over `sample.features`."""

    def __init__(self, sample: ResidualSample) -> None:
        self.sample = sample
        self.products = sample.residuals.T @ sample.residuals
        self.products += sample.absorbed.T @ sample.absorbed

    @cached_property
    def n_shared(self) -> np.ndarray:
        """How many cells have both features."""
        seen = self.sample.seen
        # Most features are seen in the same cells as many others, so only the distinct patterns are multiplied.
        patterns = [bits.tobytes() for bits in np.packbits(seen.T, axis=1)]
        _, first_feature, pattern_of_feature = np.unique(patterns, return_index=True, return_inverse=True)
        distinct = seen[:, first_feature].astype(np.float32)
        of_patterns = distinct.T @ distinct
        return of_patterns[pattern_of_feature][:, pattern_of_feature]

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
        correlations = self.correlation[rows][:, columns]
        n_shared = self.n_shared[rows][:, columns]
        known = ~np.isnan(correlations)
        if not known.any():
            return np.nan, np.nan
        mean_square = np.mean(correlations[known] ** 2, dtype=float)
        by_chance = np.mean(1 / n_shared[known], dtype=float) / self.sample.free_share
        return float(np.sqrt(mean_square)), float(np.sqrt(by_chance))

    def spectrum(self, rng: np.random.Generator) -> Spectrum:
        """Compare with residuals whose signs are flipped at random, which keeps outliers and gaps where they are."""
        residuals = self.sample.residuals
        n_cells, n_features = residuals.shape
        values, vectors = _leading(self.products, N_EIGENVALUES, rng)

        signs = 2 * rng.integers(2, size=residuals.shape, dtype=np.int8) - 1
        flipped = residuals * signs
        flipped_values, _ = _leading(flipped.T @ flipped, 1, rng)
        gaussian_edge, _ = noise_edge(n_cells, n_features)
        inflation = flipped_values[0] / gaussian_edge
        # Unlike the flipped residuals, the real ones have lost degrees of freedom to the fit.
        edge, scale = noise_edge(n_cells * self.sample.free_share, n_features)
        limit = inflation * (edge + TRACY_WIDOM_GAP * scale)
        return Spectrum(values=values, vectors=vectors, noise_limit=float(limit))

    def pairs(self, modality: np.ndarray) -> pd.DataFrame:
        """List the pairs that come nearest to being both large and significant, with the limit of chance for each.

        `modality` gives each feature's. The best of the pairs that join two modalities are among those listed.
        """
        sample = self.sample
        n_features = len(self.products)
        z = -special.ndtri(FALSE_ALARMS / max(n_features * (n_features - 1), 1))
        limit = np.float32(z) / np.sqrt(np.maximum(self.n_shared * np.float32(sample.free_share), 1))
        first, second = self._candidates(limit, modality)

        # A correlation that a few outlying cells make has a wider error.
        n_cells = self.n_shared[first, second]
        products = sample.residuals[:, first] * sample.residuals[:, second]
        centred_squares = (products**2).sum(axis=0) - products.sum(axis=0) ** 2 / n_cells
        robust_limit = z * np.sqrt(np.maximum(centred_squares, 0)) / n_cells
        table = pd.DataFrame(
            {
                "first": first,
                "second": second,
                "correlation": self.correlation[first, second].astype(float),
                "n_cells": n_cells.astype(int),
                "noise_limit": np.maximum(limit[first, second], robust_limit).astype(float),
            }
        )
        excess = table["correlation"].abs() / table["noise_limit"].clip(lower=LARGE_CORRELATION)
        return table.iloc[np.argsort(-excess.to_numpy(), kind="stable")].reset_index(drop=True)

    def _candidates(self, limit: np.ndarray, modality: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the first and the second features of the pairs with the largest correlations for their limits."""
        excess = np.nan_to_num(np.abs(self.correlation)) / np.maximum(limit, LARGE_CORRELATION)
        excess = np.triu(excess, 1).ravel()
        across = np.flatnonzero(modality[:, None] < modality)
        best_across = across[_largest(excess[across], N_CANDIDATES_ACROSS)]
        best = np.union1d(_largest(excess, N_CANDIDATES), best_across)
        return np.divmod(best[excess[best] > 0], len(limit))


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Find the places of the largest values, in no order."""
    if len(values) <= count:
        return np.arange(len(values))
    return np.argpartition(values, -count)[-count:]


def strongest(pairs: pd.DataFrame, across: np.ndarray, count: int) -> pd.DataFrame:
    """Take the first pairs, but keep a quarter of the places for those `across` modalities."""
    reserved = across & (np.cumsum(across) <= count // 4)
    n_open = count - reserved.sum()
    return pairs[reserved | (np.cumsum(~reserved) <= n_open)]


def _leading(products: np.ndarray, n_values: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Scale cross-products to a unit diagonal, and find their leading eigenvalues and vectors."""
    scale = 1 / np.sqrt(np.maximum(np.diag(products), 1e-12))
    matrix = products * scale * scale[:, None]
    if len(matrix) <= LARGEST_FULL_DECOMPOSITION:
        values, vectors = np.linalg.eigh(matrix)
    else:
        start = rng.random(len(matrix), matrix.dtype)
        values, vectors = eigsh(matrix, n_values, which="LA", tol=1e-3, v0=start)
    order = np.argsort(-values)[:n_values]
    return values[order].astype(float), vectors[:, order]
