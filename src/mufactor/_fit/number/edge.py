"""Which directions of a covariance `L L' + diag(unique)` are stronger than any that noise gives.

Shapes are in p features and d columns of L.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._util.spectrum import noise_edge

MARGIN = 3.0
"""In Tracy-Widom scales above the Marchenko-Pastur edge. Gaussian noise gets there about twice in a thousand times."""
PARTIAL_CAUTION = 1.08
"""Noise gives slightly stronger factors where cells lack modalities."""
MOST_OVERLAP = 0.1
"""A direction with more of its square among the factors found so far is only what their errors left over."""


class Split(NamedTuple):
    """Orthonormal mixes of the columns of L."""

    strong: np.ndarray
    """(d, r)."""
    weak: np.ndarray
    """(d, d - r)."""


def noise_limit(n_rows: np.ndarray, n_factors: int) -> float:
    """Bound the eigenvalues of the correlations that some factors leave. Each feature has its own `n_rows`."""
    rows_left = 1 / np.mean(1 / np.maximum(n_rows - n_factors, 1))
    edge, scale = noise_edge(rows_left, max(len(n_rows) - n_factors, 1))
    return edge + MARGIN * scale


def split_at_edge(loadings: np.ndarray, unique: np.ndarray, n_rows: np.ndarray, caution: float = 1.0) -> Split:
    """Take the directions above the edge out of the noise, until no other is above it. `caution` raises the edge.

    What isn't taken out counts as noise. So a column that fits only a feature's own variance has no strength.
    """
    n_columns = loadings.shape[1]
    split = Split(np.zeros((n_columns, 0)), np.eye(n_columns))
    while split.weak.size:
        n_strong = split.strong.shape[1]
        noise = unique + ((loadings @ split.weak) ** 2).sum(axis=1)
        values, mixes = _spectrum(loadings / np.sqrt(noise)[:, None], unique / noise)
        n_above = np.count_nonzero(values - 1 > caution * (noise_limit(n_rows, n_strong) - 1))
        if n_above <= n_strong:
            break
        split = Split(mixes[:, :n_above], mixes[:, n_above:])
    return split


def split_by_modality(loadings: np.ndarray, unique: np.ndarray, n_rows: np.ndarray, spans: list[slice]) -> Split:
    """Split as `split_at_edge` does, and then try what is left against each modality's own, lower edge."""
    split = split_at_edge(loadings, unique, n_rows, PARTIAL_CAUTION if np.ptp(n_rows) else 1)
    return with_own(split, loadings, unique, n_rows, spans if len(spans) > 1 else [])


def with_own(split: Split, loadings: np.ndarray, unique: np.ndarray, n_rows: np.ndarray, spans: list[slice]) -> Split:
    """Add the weak directions that are above the edge of one of these modalities."""
    strong, weak = split
    for span in spans:
        left = loadings[span] @ weak
        own, others = split_at_edge(left, unique[span], n_rows[span] - strong.shape[1])
        noise = unique + ((loadings @ weak) ** 2).sum(axis=1)
        is_own = is_new(left @ own, loadings @ strong, noise, span)
        strong = np.hstack([strong, weak @ own[:, is_own]])
        weak = weak @ np.hstack([own[:, ~is_own], others])
    return Split(strong, weak)


def is_new(candidates: np.ndarray, found: np.ndarray, noise: np.ndarray, span: slice) -> np.ndarray:
    """Mark the loadings on one modality that point away from those `found` on all features."""
    if not candidates.size:
        return np.zeros(0, dtype=bool)
    sd = np.sqrt(noise)[:, None]
    axes = np.linalg.qr(found / sd)[0]
    directions = candidates / sd[span]
    directions /= np.linalg.norm(directions, axis=0)
    return ((axes[span].T @ directions) ** 2).sum(axis=0) < MOST_OVERLAP


def _spectrum(loadings: np.ndarray, unique: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the eigenvalues within the loadings' span, the largest first, and the mixes of columns that give them."""
    squares, axes = np.linalg.eigh(loadings.T @ loadings)
    lengths = np.sqrt(np.maximum(squares, 1e-12))
    basis = loadings @ (axes / lengths)
    values, vectors = np.linalg.eigh(np.diag(squares) + (basis.T * unique) @ basis)
    return values[::-1], np.linalg.qr((axes * lengths) @ vectors[:, ::-1])[0]
