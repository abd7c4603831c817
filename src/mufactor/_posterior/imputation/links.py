"""Links between single features that the factors miss, such as a gene and its own protein."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from ..._util.grouping import tiles

MOST_LINKS = 6
"""Of one feature."""
FALSE_LINKS = 0.01
"""How many a feature gets by chance."""
LEAST_ROBUST_Z = 3
"""A link must also pass a test that a few cells can't."""
RIDGE = 0.05


class Links(NamedTuple):
    """Predicts T targets' standardised errors from S sources' standardised residuals."""

    slopes: sparse.csr_array
    """(S, T)."""
    explained: np.ndarray
    """The share of each target's variance that its links explain."""

    @classmethod
    def learn(
        cls, errors: np.ndarray, residuals: np.ndarray, own_source: np.ndarray, implied: tuple[np.ndarray, np.ndarray]
    ) -> Links:
        """Learn from errors (cells, T) and residuals (cells, S), which are NaN where not observed.

        `own_source` is each target's column among the sources, or -1. The model itself gives errors and residuals the
        correlation `-left @ right.T`, with those two in `implied`.
        """
        n_targets = errors.shape[1]
        sources = _Columns.of(residuals)
        threshold = -special.ndtri(FALSE_LINKS / 2 / residuals.shape[1])
        slopes = sparse.lil_array((residuals.shape[1], n_targets))
        explained = np.zeros(n_targets)
        for tile in tiles(n_targets, residuals.shape[1], entries=2**21):
            targets = _Columns.of(errors[:, tile])
            correlation, strength = _correlate(targets, sources, -implied[0][tile] @ implied[1].T)
            has_own = np.flatnonzero(own_source[tile] >= 0)
            strength[has_own, own_source[tile][has_own]] = 0
            for row in np.flatnonzero(strength.max(axis=1) > threshold):
                strongest = np.argsort(-strength[row])[:MOST_LINKS]
                linked = strongest[strength[row, strongest] > threshold]
                # Those that only just passed are the likeliest to be overestimated.
                credible = correlation[row, linked] * (1 - (threshold / strength[row, linked]) ** 2 / 2)
                values = sources.values[np.ix_(targets.is_seen[:, row] > 0, linked)]
                gram = values.T @ values / len(values)
                right = credible * np.diag(gram)
                solution = np.linalg.solve(gram + RIDGE * np.eye(len(linked)), right)
                slopes[linked, tile.start + row] = solution * targets.scale[row] / sources.scale[linked]
                explained[tile.start + row] = min(solution @ right, 1 - RIDGE)
        return cls(slopes.tocsr(), explained)

    def predict(self, residuals: np.ndarray) -> np.ndarray:
        return np.nan_to_num(residuals) @ self.slopes


class _Columns(NamedTuple):
    """Values with a mean square of one, and zeros in their gaps."""

    values: np.ndarray
    is_seen: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> _Columns:
        is_seen = (~np.isnan(values)).astype(np.float32)
        filled = np.nan_to_num(values).astype(np.float32)
        scale = np.sqrt((filled**2).sum(axis=0) / np.maximum(is_seen.sum(axis=0), 1)) + 1e-12
        return cls(filled / scale, is_seen, scale)


def _correlate(targets: _Columns, sources: _Columns, implied: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the correlations beyond the `implied`, and their sizes in standard errors: (T, S)."""
    n_pairs = np.maximum(targets.is_seen.T @ sources.is_seen, 3)
    excess = targets.values.T @ sources.values - implied * n_pairs
    robust_z = np.abs(excess) / np.sqrt((targets.values**2).T @ sources.values**2 + 1e-12)
    correlation = np.clip(excess / n_pairs, -0.99, 0.99)
    strength = np.abs(np.arctanh(correlation)) * np.sqrt(n_pairs - 3)
    return correlation, strength * (robust_z > LEAST_ROBUST_Z)
