"""The residuals of each feature and of each donor, as tables."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ..._model.levels import DONOR, SAMPLE
from ..._util.grouping import mean_by, sum_by
from .checked import Checked

FEWEST_VALUES = 20


def feature_table(checked: Checked) -> pd.DataFrame:
    """Describe each fitted feature's residuals. Features with too few values get NaN."""
    sums = checked.sample.of_features
    n_cells = sums.powers[0]
    n = np.where(n_cells >= FEWEST_VALUES, n_cells, np.nan)
    mean, second, third, fourth = sums.powers[1:] / n
    variance = np.maximum(second - mean**2, 1e-12)
    central_third = third - 3 * mean * second + 2 * mean**3
    central_fourth = fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4

    # The trend is the slope of a residual's size on the standardised fitted value, relative to the mean size.
    fitted, fitted_square, size, size_times_fitted = sums.trend / n
    fitted_sd = np.sqrt(np.maximum(fitted_square - fitted**2, 1e-4))
    spread_trend = (size_times_fitted - size * fitted) / np.maximum(size * fitted_sd, 1e-12)

    zeros, expected_zeros = sums.zeros
    return pd.DataFrame(
        {
            "n_cells": n_cells.astype(int),
            "mean": mean,
            "log_sd": np.log(variance) / 2,
            "skewness": central_third / variance**1.5,
            "kurtosis": central_fourth / variance**2 - 3,
            "outliers": sums.outliers / n,
            "zeros": zeros / n,
            "excess_zeros": (zeros - expected_zeros) / n,
            "spread_trend": spread_trend,
            "leverage": sums.leverage / n,
        }
    )


def donor_table(checked: Checked) -> pd.DataFrame:
    """Describe each donor's residuals, and the size of its effects in SDs. Without donors, use samples."""
    hierarchy = checked.problem.hierarchy
    sums = checked.sample.of_cells

    def donor_total(of_cells: np.ndarray) -> np.ndarray:
        return sum_by(hierarchy.donor_of_cell, of_cells.sum(axis=1), hierarchy.n_donors)

    n_values = donor_total(sums.n_values)
    n = np.where(n_values > 0, n_values, np.nan)
    mean = donor_total(sums.residuals) / n
    mean_square = donor_total(sums.squares) / n
    labels = hierarchy.donor_labels if hierarchy.has_donors else [label or "all" for label in hierarchy.sample_labels]
    return pd.DataFrame(
        {
            "n_cells": np.bincount(hierarchy.donor_of_cell),
            "mean": mean,
            "sd": np.sqrt(np.maximum(mean_square - mean**2, 0)),
            "outliers": donor_total(sums.outliers) / n,
            "offset_size": _offset_sizes(checked),
        },
        index=pd.Index(labels, name="donor"),
    )


def _offset_sizes(checked: Checked) -> np.ndarray:
    """Find the size of each donor's offsets over all features, in the SDs that the model gives them, (donors,)."""
    hierarchy = checked.problem.hierarchy
    if not (hierarchy.has_donors or hierarchy.has_samples):
        return np.full(hierarchy.n_donors, np.nan)
    parameters = checked.posterior.parameters
    offsets = mean_by(hierarchy.donor_of_sample, checked.posterior.shared.donors.sample_offsets, hierarchy.n_donors)
    n_samples = np.bincount(hierarchy.donor_of_sample)[:, None]
    variance = hierarchy.of_level(DONOR, parameters.offset_variances)
    variance = variance + hierarchy.of_level(SAMPLE, parameters.offset_variances) / n_samples
    return np.sqrt((offsets**2).sum(axis=1) / np.maximum(variance.sum(axis=1), 1e-12))
