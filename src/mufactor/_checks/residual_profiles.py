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

LEVELS = (0.025, 0.25, 0.5, 0.75, 0.975)
SMALLEST_SHIFT = 0.15
MEAN_ROOT_SIZE = float(2**0.25 * special.gamma(0.75) / np.sqrt(np.pi))
"""`E √|r|` for a standard normal r."""


def residuals_and_fitted(posterior: Posterior, features: np.ndarray, seed: int, pooled: bool) -> np.ndarray:
    """Find leave-one-out residuals and fitted values, (2, cells, features), with NaN where nothing was observed.

    Features that will be pooled share no units, so their fitted values are η, standardised within each feature.
    """
    entries = gather(posterior, features, partial(_of_tile, seed, pooled))
    seen = ~np.isnan(entries[0])
    if pooled:
        count = np.maximum(seen.sum(axis=0), 1)
        centred = np.where(seen, entries[1] - np.sum(entries[1], axis=0, where=seen) / count, 0)
        entries[1] = centred / np.maximum(np.sqrt((centred**2).sum(axis=0) / count), 1e-12)
    entries[1][~seen] = np.nan
    return entries


def _of_tile(seed: int, pooled: bool, prediction: Prediction) -> list[np.ndarray]:
    return [prediction.residuals(seed), prediction.left_out[0] if pooled else prediction.expected(left_out=True)[0]]


def normal_quantiles(residuals: np.ndarray, n_points: int = 400) -> pd.DataFrame:
    """Pair order statistics with their medians and 95% ranges in an independent standard normal sample.

    They are thinned to even steps along the normal axis, which keeps every extreme one.
    """
    ordered = np.sort(residuals[~np.isnan(residuals)])
    n = len(ordered)
    reach = special.ndtri(0.5 / n)
    spaced = np.rint(n * special.ndtr(np.linspace(reach, -reach, n_points)) - 0.5).astype(np.intp)
    ranks = np.arange(n) if n <= n_points else np.unique(np.clip(spaced, 0, n - 1))
    low, expected, high = special.ndtri(special.betaincinv(ranks + 1, n - ranks, [[0.025], [0.5], [0.975]]))
    return pd.DataFrame({"expected": expected, "observed": ordered[ranks], "low": low, "high": high})


def bins(x: np.ndarray, fewest: int, most_bins: int = 24) -> np.ndarray:
    """Find each value's bin, or -1 for NaN. Bins get smaller toward the tails, down to about `fewest` values."""
    ordered = np.sort(x[~np.isnan(x)])
    n_bins = min(len(ordered) // fewest, most_bins)
    reach = special.ndtri(min(fewest / len(ordered), 0.5))
    ranks = (len(ordered) * special.ndtr(np.linspace(reach, -reach, max(n_bins - 1, 0)))).astype(np.intp)
    edges = np.unique(ordered[ranks])
    return np.where(np.isnan(x), -1, np.searchsorted(edges[edges > ordered[0]], x, side="right"))


def by_group(groups: np.ndarray, values: np.ndarray, levels: Sequence[float] = LEVELS) -> pd.DataFrame:
    """Find each group's `n`, `mean` and quantiles. Group -1, NaN and groups without values are left out."""
    groups, values = (array.ravel() for array in np.broadcast_arrays(groups, values))
    kept = (groups >= 0) & ~np.isnan(values)
    sizes = np.bincount(groups[kept])
    # NumPy sorts short integers in linear time.
    order = np.argsort(groups[kept].astype(np.min_scalar_type(len(sizes))), kind="stable")
    parts = [part for part in np.split(values[kept][order], np.cumsum(sizes)) if len(part)]
    rows = [
        (len(part), part.mean(), *(np.quantile(part, levels, method="normal_unbiased") if levels else ()))
        for part in parts
    ]
    return pd.DataFrame(rows, np.flatnonzero(sizes), ["n", "mean", *levels])


def profile(x: np.ndarray, values: np.ndarray, groups: np.ndarray, levels: Sequence[float] = LEVELS) -> pd.DataFrame:
    """Summarise values in bins of x, and add the mean `x` of each bin."""
    centres = by_group(groups, np.where(np.isnan(values), np.nan, x), ())["mean"]
    return by_group(groups, values, levels).assign(x=centres)


def dependent_features(groups: np.ndarray, residuals: np.ndarray, most: int) -> np.ndarray:
    """Find the columns whose means differ most among groups of rows. Pooling hides them, as shifts go both ways.

    A column must pass a Bonferroni level of 1%, and its group means must vary by `SMALLEST_SHIFT` beyond chance.
    Clipping, and a variance of at least 1, keep a few outliers from passing.
    """
    clipped, groups = residuals[groups >= 0].clip(-3, 3), groups[groups >= 0]
    seen = ~np.isnan(clipped)
    counts = sum_by(groups, seen.astype(float), groups.max() + 1)
    n, df = np.maximum(counts.sum(axis=0), 1), np.maximum((counts > 0).sum(axis=0) - 1, 1)
    centred = np.where(seen, clipped - np.nansum(clipped, axis=0) / n, 0)
    between = (sum_by(groups, centred, len(counts)) ** 2 / np.maximum(counts, 1)).sum(axis=0)
    statistic = between / np.maximum((centred**2).sum(axis=0) / n, 1)
    excess = (statistic - df) / n
    passed = (stats.chi2.sf(statistic, df) < 0.01 / len(n)) & (excess > SMALLEST_SHIFT**2)
    return np.flatnonzero(passed)[np.argsort(-excess[passed], kind="stable")][:most]
