"""Compare each group of units with the other groups, for thousands of features at once.

The variance is a sandwich over donors, so groups may lie between donors, within them, or partly both.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from .deviations import Deviations, Units

MOST_PRIOR_DF = 20


class Differences(NamedTuple):
    """Arrays of (compared groups, features, columns), with NaN where a comparison can't be made."""

    inside: np.ndarray
    """The group's mean."""
    outside: np.ndarray
    """The average of the other groups' means."""
    variance: np.ndarray
    """Of their difference, estimated from the donors."""
    df: np.ndarray
    least_variance: np.ndarray
    """What sampling cells alone would give."""


class _Comparison(NamedTuple):
    inside: np.ndarray
    outside: np.ndarray
    spread: np.ndarray
    """(donors, units). The squares of its product with the values add up to the variance."""
    df: float


def compared_groups(n_groups: int) -> range:
    """Two groups need only one comparison."""
    return range(1 if n_groups == 2 else 0, n_groups)


def group_differences(deviations: Deviations, units: Units, nuisance: np.ndarray) -> Differences:
    """`nuisance` holds the units' covariates, (units, columns)."""
    groups = compared_groups(units.group.max() + 1)
    found = Differences(*np.full((5, len(groups), *deviations.values.shape[1:]), np.nan))
    patterns, pattern_of_feature = np.unique(np.packbits(deviations.size > 0, axis=0), axis=1, return_inverse=True)
    for pattern in range(patterns.shape[1]):
        features = np.flatnonzero(pattern_of_feature.ravel() == pattern)
        values, shape = deviations.values[:, features].reshape(len(units.group), -1), (len(features), -1)
        weight = _unit_weights(deviations.size[:, features].mean(axis=1), units.group)
        for index, comparison in _comparisons(units, weight, nuisance, groups).items():
            squared = (comparison.inside - comparison.outside)[:, None] ** 2 * deviations.stretch
            found.inside[index, features] = (comparison.inside @ values).reshape(shape)
            found.outside[index, features] = (comparison.outside @ values).reshape(shape)
            found.variance[index, features] = ((comparison.spread @ values) ** 2).sum(axis=0).reshape(shape)
            found.df[index, features] = comparison.df
            found.least_variance[index, features] = deviations.variance[:, features].T @ squared
    return found


def _unit_weights(size: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Count all but small units alike, so that a donor's own level cancels between its groups."""
    weight = np.zeros(len(size))
    for members in ((group == index) & (size > 0) for index in range(group.max() + 1)):
        if members.sum() > 1:
            weight[members] = np.minimum(2 * size[members] / np.median(size[members]), 1)
    return weight


def _comparisons(units: Units, weight: np.ndarray, nuisance: np.ndarray, groups: range) -> dict[int, _Comparison]:
    present = np.unique(units.group[weight > 0])
    if len(present) < 2:
        return {}
    root = np.sqrt(weight)
    design = np.hstack([units.group[:, None] == present, nuisance]) * root[:, None]
    inverse = np.linalg.pinv(design, rtol=1e-8)
    residual = np.diag(weight > 0) - design @ inverse
    leverage_scale = 1 / np.sqrt(np.maximum(np.diag(residual), 1e-8))
    of_donor = units.donor == np.arange(units.donor.max() + 1)[:, None]
    found = {}
    for place in np.flatnonzero(np.isin(present, groups)):
        inside = np.arange(design.shape[1]) == place
        outside = (np.arange(design.shape[1]) < len(present)) * ~inside / (len(present) - 1)
        contrast = (inside - outside) @ inverse
        spread = of_donor * (contrast * leverage_scale) @ residual
        # Bell and McCaffrey's degrees of freedom, and a scale that is unbiased for independent units.
        gram = spread @ spread.T
        total = np.trace(gram)
        if np.allclose(contrast @ design, inside - outside, atol=1e-6) and total > 1e-6 * contrast @ contrast:
            spread *= root * np.sqrt(contrast @ contrast / total)
            sides = inside @ inverse * root, outside @ inverse * root
            found[groups.index(present[place])] = _Comparison(*sides, spread, total**2 / (gram**2).sum())
    return found


def moderate(variance: np.ndarray, df: np.ndarray, baseline: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shrink variances toward their trend with `baseline`, by as much as their scatter allows (Smyth's method).

    Take one value for each feature. Return the variances and their degrees of freedom.
    """
    half, x = df / 2, np.log(baseline) - np.log(baseline).mean()
    logs = np.log(np.maximum(variance / baseline, 1e-3)) - special.digamma(half) + np.log(half)
    basis = np.vander(x, 3 if len(x) >= 100 else 1)
    if len(x) < 5:
        return variance, df
    trend = basis @ np.linalg.lstsq(basis, logs, rcond=1e-6)[0]
    excess = ((logs - trend) ** 2).sum() / (len(x) - basis.shape[1]) - special.polygamma(1, half).mean()
    # Few features can't show that their variances are alike.
    prior_df = min(MOST_PRIOR_DF, len(x) / 5)
    if excess > special.polygamma(1, prior_df / 2):
        prior_df = 2 * optimize.brentq(lambda value: special.polygamma(1, value) - excess, 1e-3, prior_df / 2)
    prior = baseline * np.exp(trend + special.digamma(prior_df / 2) - np.log(prior_df / 2))
    return (prior_df * prior + df * variance) / (prior_df + df), df + prior_df
