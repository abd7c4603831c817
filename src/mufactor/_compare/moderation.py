"""Smyth's moderation of variances, as in limma: each feature borrows from the others."""

from __future__ import annotations

import numpy as np
from scipy import optimize, special

FEWEST_FEATURES = 5
FEWEST_FOR_TREND = 100
FEATURES_PER_PRIOR_DF = 5
MOST_PRIOR_DF = 20
SMALLEST_RATIO = 1e-3
"""Of a variance to its baseline, so that one of zero doesn't dominate the logs."""


def moderate(variance: np.ndarray, df: np.ndarray, baseline: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shrink variances toward their trend with `baseline`, by as much as their scatter allows.

    Each argument is (features,). Return the variances and their degrees of freedom.
    """
    n_features = len(variance)
    if n_features < FEWEST_FEATURES:
        return variance, df
    log_ratios = np.log(np.maximum(variance / baseline, SMALLEST_RATIO)) - _mean_of_log(df)
    log_baseline = np.log(baseline)
    n_terms = 3 if n_features >= FEWEST_FOR_TREND else 1  # a parabola, or a constant
    powers = np.vander(log_baseline - log_baseline.mean(), n_terms)
    trend = powers @ np.linalg.lstsq(powers, log_ratios, rcond=1e-6)[0]
    scatter = ((log_ratios - trend) ** 2).sum() / (n_features - n_terms)
    excess = scatter - _variance_of_log(df).mean()

    # Few features can't show that their variances are alike.
    prior_df = min(MOST_PRIOR_DF, n_features / FEATURES_PER_PRIOR_DF)
    if excess > _variance_of_log(prior_df):
        prior_df = optimize.brentq(lambda candidate: _variance_of_log(candidate) - excess, 2e-3, prior_df)
    prior = baseline * np.exp(trend + _mean_of_log(prior_df))
    return (prior_df * prior + df * variance) / (prior_df + df), df + prior_df


def _mean_of_log(df: np.ndarray | float) -> np.ndarray:
    """Find the mean of `log(χ² / df)`."""
    return special.digamma(df / 2) - np.log(df / 2)


def _variance_of_log(df: np.ndarray | float) -> np.ndarray:
    """Find the variance of `log(χ² / df)`."""
    return special.polygamma(1, df / 2)
