"""Descriptive summaries of the scores. They treat cells as given, and so come without p-values."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import ndimage

from .._util.grouping import mean_by


def variance_shares(scores: np.ndarray, column: pd.Categorical | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each factor's R² on one column, and the sign of its slope, which is 0 for groups.

    R² is adjusted for the number of groups, so that having many earns a column nothing.
    """
    is_grouping = isinstance(column, pd.Categorical)
    seen = ~pd.isna(column)
    centred = scores if seen.all() else scores[seen]
    centred = centred - centred.mean(axis=0)
    if is_grouping:
        codes = np.asarray(pd.Categorical(column).codes[seen], dtype=np.intp)
        sizes = np.bincount(codes)
        explained, n_terms = sizes @ mean_by(codes, centred, len(sizes)) ** 2, int(np.count_nonzero(sizes))
        signs = np.zeros(scores.shape[1])
    else:
        x = column[seen] - column[seen].mean()
        explained, n_terms, signs = (x @ centred) ** 2 / (x @ x), 2, np.sign(x @ centred)
    left = 1 - explained / np.maximum(np.einsum("ik,ik->k", centred, centred), 1e-300)
    return np.clip(1 - left * (len(centred) - 1) / max(len(centred) - n_terms, 1), 0, 1), signs


def densities(groups: np.ndarray, values: np.ndarray, n_groups: int, n_points: int = 256) -> list[pd.Series]:
    """Smooth each group's histogram, with Silverman's bandwidth, over the range of its values. The peaks are 1."""
    curves = []
    for group in range(n_groups):
        own = values[groups == group]
        counts, edges = np.histogram(own, n_points)
        spread = min(own.std(), np.ptp(np.quantile(own, [0.25, 0.75])) / 1.34)
        width = max(0.9 * spread * len(own) ** -0.2 / (edges[1] - edges[0]), 1)
        smooth = ndimage.gaussian_filter1d(counts.astype(float), width, mode="constant")
        curves.append(pd.Series(smooth / smooth.max(), (edges[1:] + edges[:-1]) / 2))
    return curves


def grid_means(
    points: np.ndarray, values: np.ndarray, n_steps: int
) -> tuple[np.ndarray, tuple[float, float, float, float]]:
    """Average values over a grid on the plane: (columns of `values`, y, x) with NaN where empty, and its extent."""
    low, high = points.min(axis=0), points.max(axis=0)
    x, y = np.minimum((points - low) / np.maximum(high - low, 1e-300) * n_steps, n_steps - 1).astype(np.intp).T
    means = mean_by(y * n_steps + x, values, n_steps**2)
    means[np.bincount(y * n_steps + x, minlength=n_steps**2) == 0] = np.nan
    return means.T.reshape(-1, n_steps, n_steps), (low[0], high[0], low[1], high[1])
