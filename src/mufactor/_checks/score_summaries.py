"""Descriptive summaries of the scores. They treat cells as given, and so come without p-values."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import ndimage

from .._util.grouping import mean_by

NORMAL_IQR = 1.34
"""The interquartile range of the standard normal distribution."""


def variance_shares(scores: np.ndarray, column: pd.Categorical | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each factor's R² on one column, and the sign of its slope, which is 0 for groups. `scores` is (cells, K).

    R² is adjusted for the number of groups, so that having many earns a column nothing.
    """
    seen = ~pd.isna(column)
    if not seen.all():
        scores = scores[seen]
    centred = scores - scores.mean(axis=0)
    n_cells, n_factors = centred.shape
    if isinstance(column, pd.Categorical):
        codes = column.codes[seen].astype(np.intp)
        sizes = np.bincount(codes)
        explained = sizes @ mean_by(codes, centred, len(sizes)) ** 2
        n_terms = int(np.count_nonzero(sizes))
        signs = np.zeros(n_factors)
    else:
        x = column[seen] - column[seen].mean()
        products = x @ centred
        explained = products**2 / (x @ x)
        n_terms = 2  # An intercept and a slope.
        signs = np.sign(products)
    total = np.einsum("ik,ik->k", centred, centred)
    unexplained = 1 - explained / np.maximum(total, 1e-300)
    adjusted = 1 - unexplained * (n_cells - 1) / max(n_cells - n_terms, 1)
    return np.clip(adjusted, 0, 1), signs


def densities(groups: np.ndarray, values: np.ndarray, n_groups: int, n_points: int = 256) -> list[pd.Series]:
    """Smooth each group's histogram, with Silverman's bandwidth, over the range of its values. The peaks are 1."""
    curves = []
    for group in range(n_groups):
        of_group = values[groups == group]
        counts, edges = np.histogram(of_group, n_points)
        lower_quartile, upper_quartile = np.quantile(of_group, [0.25, 0.75])
        spread = min(of_group.std(), (upper_quartile - lower_quartile) / NORMAL_IQR)
        bandwidth = 0.9 * spread * len(of_group) ** -0.2
        bandwidth_in_bins = max(bandwidth / (edges[1] - edges[0]), 1)
        smooth = ndimage.gaussian_filter1d(counts.astype(float), bandwidth_in_bins, mode="constant")
        midpoints = (edges[1:] + edges[:-1]) / 2
        curves.append(pd.Series(smooth / smooth.max(), index=midpoints))
    return curves


def grid_means(
    points: np.ndarray, values: np.ndarray, n_steps: int
) -> tuple[np.ndarray, tuple[float, float, float, float]]:
    """Average values, (cells, columns), over a grid on the plane of the points, (cells, 2).

    Return the means, (columns, y, x), with NaN where a square is empty, and the grid's extent.
    """
    low = points.min(axis=0)
    high = points.max(axis=0)
    positions = (points - low) / np.maximum(high - low, 1e-300) * n_steps
    x, y = np.minimum(positions, n_steps - 1).astype(np.intp).T
    square_of_cell = y * n_steps + x
    n_squares = n_steps**2
    means = mean_by(square_of_cell, values, n_squares)
    means[np.bincount(square_of_cell, minlength=n_squares) == 0] = np.nan
    extent = (low[0], high[0], low[1], high[1])
    return means.T.reshape(-1, n_steps, n_steps), extent
