"""Factors that few cells hold: a handful of outlying cells, or a rare state."""

from __future__ import annotations

import numpy as np

HANDFULS = {40: 1, 200: 5, 1000: 5, 1600: 8}
"""The most cells that are a handful among so many. Between these it is interpolated."""
FAR = 4.0
"""In standard deviations."""
HELD_SHARE = 0.25
"""Of a direction's variance, in the cells that lie far out. Under a normal distribution they hold 0.001."""
OUTLYING_SHARE = 0.5
"""Of a direction's variance, in a handful of cells."""
FAR_LEVERAGE = 3
"""As a multiple of the mean. With many factors for few cells, any cell has a direction to itself."""
COMPANION = 1 / 3
"""A cell that lies this share as far out as another is of its kind."""


def rare_factors(scores: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Mark the columns of `scores` (cells, K) that the cells far out hold much of, among those `kept`."""
    if len(kept) < len(scores):
        scores = scores[kept]
    ones = np.ones(len(scores), np.float32)
    squares = scores.astype(np.float32)
    squares -= ones @ squares / len(scores)
    squares *= squares
    totals = ones @ squares
    squares *= squares > FAR**2 * totals / len(scores)
    held = ones @ squares
    return held > HELD_SHARE * totals


def outlying_cells(scores: np.ndarray, share: float = OUTLYING_SHARE) -> np.ndarray:
    """Find the cells that, as one of a handful, hold this share of some direction of the centred `scores`."""
    n_cells = len(scores)
    handful = int(np.interp(n_cells, list(HANDFULS), list(HANDFULS.values()), left=0))
    is_outlying = np.zeros(n_cells, dtype=bool)
    if not handful or not scores.size:
        return np.flatnonzero(is_outlying)
    values, axes = np.linalg.eigh(scores.T @ scores)
    has_variance = values > 1e-9 * values.max()
    whitened = scores @ (axes[:, has_variance] / np.sqrt(values[has_variance]))
    leverage = np.einsum("nk,nk->n", whitened, whitened)
    for cell in np.flatnonzero(leverage > max(share / handful, FAR**2 / n_cells + FAR_LEVERAGE * leverage.mean())):
        shares = (whitened @ whitened[cell]) ** 2 / leverage[cell]
        kind = np.flatnonzero(shares > COMPANION**2 * leverage[cell])
        if len(kind) <= handful and shares[kind].sum() > share:
            is_outlying[kind] = True
    return np.flatnonzero(is_outlying)
