"""Residuals of a few cells, reduced to the curves and ranges that plots draw."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy import special, stats

from .._posterior.cells import Posterior
from .._posterior.entries import gather
from .._posterior.prediction import Prediction
from .._util.grouping import sum_by
from .residual_structure import FALSE_ALARMS
from .residuals import OUTLIER

LEVELS = (0.025, 0.25, 0.5, 0.75, 0.975)
SMALLEST_SHIFT = 0.15
"""The standard deviation of a feature's group means, beyond chance, from which they matter."""
MEAN_ROOT_SIZE = float(2**0.25 * special.gamma(0.75) / np.sqrt(np.pi))
"""`E √|r|` for a standard normal r."""


def residuals_and_fitted(posterior: Posterior, features: np.ndarray, seed: int, pooled: bool) -> np.ndarray:
    """Find leave-one-out residuals and fitted values, (2, cells, features), with NaN where nothing was observed.

    Features that will be pooled share no units, so their fitted values are η, standardised within each feature.
    """
    entries = gather(posterior, features, partial(_of_tile, seed, pooled))
    # These are views, through which `entries` changes.
    residuals, fitted = entries
    seen = ~np.isnan(residuals)
    if pooled:
        n_seen = np.maximum(seen.sum(axis=0), 1)
        means = np.sum(fitted, axis=0, where=seen) / n_seen
        centred = np.where(seen, fitted - means, 0)
        sd = np.sqrt((centred**2).sum(axis=0) / n_seen)
        fitted[:] = centred / np.maximum(sd, 1e-12)
    fitted[~seen] = np.nan
    return entries


def _of_tile(seed: int, pooled: bool, predictions: list[Prediction], index: int) -> list[np.ndarray]:
    prediction = predictions[index]
    residuals = prediction.residuals(seed)
    fitted = prediction.left_out[0] if pooled else prediction.expected(left_out=True)[0]
    return [residuals, fitted]


def normal_quantiles(residuals: np.ndarray, n_points: int = 400) -> pd.DataFrame:
    """Pair order statistics with their medians and 95% ranges in an independent standard normal sample.

    They are thinned to even steps along the normal axis, which keeps every extreme one.
    """
    ordered = np.sort(residuals[~np.isnan(residuals)])
    n_values = len(ordered)
    levels = _normal_levels(0.5 / n_values, n_points)
    if n_values <= n_points:
        ranks = np.arange(n_values)
    else:
        spaced = np.rint(n_values * levels - 0.5).astype(np.intp)
        ranks = np.unique(np.clip(spaced, 0, n_values - 1))
    # An order statistic of uniform numbers has a beta distribution.
    uniform_quantiles = special.betaincinv(ranks + 1, n_values - ranks, [[0.025], [0.5], [0.975]])
    low, expected, high = special.ndtri(uniform_quantiles)
    return pd.DataFrame({"expected": expected, "observed": ordered[ranks], "low": low, "high": high})


def _normal_levels(lowest: float, n_levels: int) -> np.ndarray:
    """Space probabilities from `lowest` to `1 - lowest` evenly along the normal axis."""
    reach = special.ndtri(lowest)
    return special.ndtr(np.linspace(reach, -reach, n_levels))


def bins(x: np.ndarray, fewest: int, most_bins: int = 24) -> np.ndarray:
    """Find each value's bin, or -1 for NaN. Bins get smaller toward the tails, down to about `fewest` values."""
    ordered = np.sort(x[~np.isnan(x)])
    n_values = len(ordered)
    n_bins = min(n_values // fewest, most_bins)
    levels = _normal_levels(min(fewest / n_values, 0.5), max(n_bins - 1, 0))
    edges = np.unique(ordered[(n_values * levels).astype(np.intp)])
    # An edge at the least value would leave the first bin empty.
    edges = edges[edges > ordered[0]]
    return np.where(np.isnan(x), -1, np.searchsorted(edges, x, side="right"))


def by_group(groups: np.ndarray, values: np.ndarray, levels: Sequence[float] = LEVELS) -> pd.DataFrame:
    """Find each group's `n`, `mean` and quantiles. Group -1, NaN and groups without values are left out.

    `groups` and `values` are broadcast against each other.
    """
    groups, values = np.broadcast_arrays(groups, values)
    kept = (groups >= 0) & ~np.isnan(values)
    groups = groups[kept]
    values = values[kept]
    sizes = np.bincount(groups)
    # NumPy sorts short integers in linear time.
    order = np.argsort(groups.astype(np.min_scalar_type(len(sizes))), kind="stable")
    rows = []
    for of_group in np.split(values[order], np.cumsum(sizes)):
        if len(of_group):
            row = [len(of_group), of_group.mean()]
            if levels:
                row.extend(np.quantile(of_group, levels, method="normal_unbiased"))
            rows.append(row)
    return pd.DataFrame(rows, index=np.flatnonzero(sizes), columns=["n", "mean", *levels])


def profile(x: np.ndarray, values: np.ndarray, groups: np.ndarray, levels: Sequence[float] = LEVELS) -> pd.DataFrame:
    """Summarise values in bins of x, and add the mean `x` of each bin."""
    x_with_values = np.where(np.isnan(values), np.nan, x)
    centres = by_group(groups, x_with_values, levels=())["mean"]
    return by_group(groups, values, levels).assign(x=centres)


def dependent_features(groups: np.ndarray, residuals: np.ndarray, most: int) -> np.ndarray:
    """Find the columns whose means differ most among groups of rows. Pooling hides them, as shifts go both ways.

    A column must pass a Bonferroni level of 1%, and its group means must vary by `SMALLEST_SHIFT` beyond chance.
    Clipping, and a variance of at least 1, keep a few outliers from passing.
    """
    has_group = groups >= 0
    groups = groups[has_group]
    clipped = residuals[has_group].clip(-OUTLIER, OUTLIER)
    n_groups = groups.max() + 1
    n_features = clipped.shape[1]

    seen = ~np.isnan(clipped)
    counts = sum_by(groups, seen.astype(float), n_groups)
    n_seen = np.maximum(counts.sum(axis=0), 1)
    df = np.maximum((counts > 0).sum(axis=0) - 1, 1)
    centred = np.where(seen, clipped - np.nansum(clipped, axis=0) / n_seen, 0)
    between = (sum_by(groups, centred, n_groups) ** 2 / np.maximum(counts, 1)).sum(axis=0)
    variance = (centred**2).sum(axis=0) / n_seen
    statistic = between / np.maximum(variance, 1)

    excess = (statistic - df) / n_seen
    is_significant = stats.chi2.sf(statistic, df) < FALSE_ALARMS / n_features
    passed = np.flatnonzero(is_significant & (excess > SMALLEST_SHIFT**2))
    largest_first = np.argsort(-excess[passed], kind="stable")
    return passed[largest_first[:most]]
