"""`distribution` and `mean_variance`: the shape of each feature's residuals, with details by feature and donor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ..._model.problem import Modality
from ..._util.grouping import mean_by, sum_by
from ..residual_structure import FALSE_ALARMS
from .checked import Checked, setting, within
from .finding import Finding

WORST_SHARE, FEWEST_VALUES = 0.05, 20


class _Measure(NamedTuple):
    check: str
    statistic: str
    size: float
    high: str
    low: str


MEASURES = {
    "kurtosis": _Measure("distribution", "excess kurtosis", 1.0, "have heavy tails", "have light tails or two modes"),
    "skewness": _Measure("distribution", "skewness", 0.5, "are skewed to the right", "are skewed to the left"),
    "excess_zeros": _Measure("distribution", "the excess share of zeros", 0.05, "have too many zeros", "lack zeros"),
    "log_sd": _Measure("distribution", "the residuals' log SD", 0.15, "vary too much", "vary too little"),
    "spread_trend": _Measure(
        "mean_variance",
        "the change in log SD for one SD of the fitted value",
        0.1,
        "vary more where more is expected",
        "vary less where more is expected",
    ),
}


def feature_table(checked: Checked) -> pd.DataFrame:
    """Describe each feature's residuals. Features with too few values get NaN."""
    sums = checked.sample.of_features
    n = np.where(sums.powers[0] >= FEWEST_VALUES, sums.powers[0], np.nan)
    (_, mean, second, third, fourth), (fitted, fitted_square, size, product) = sums.powers / n, sums.trend / n
    variance = np.maximum(second - mean**2, 1e-12)
    fitted_sd = np.sqrt(np.maximum(fitted_square - fitted**2, 1e-4))
    return pd.DataFrame(
        {
            "n_cells": sums.powers[0].astype(int),
            "mean": mean,
            "log_sd": np.log(variance) / 2,
            "skewness": (third - 3 * mean * second + 2 * mean**3) / variance**1.5,
            "kurtosis": (fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4) / variance**2 - 3,
            "outliers": sums.outliers / n,
            "zeros": sums.zeros[0] / n,
            "excess_zeros": (sums.zeros[0] - sums.zeros[1]) / n,
            "spread_trend": (product - size * fitted) / np.maximum(size * fitted_sd, 1e-12),
            "leverage": sums.leverage / n,
        }
    )


def shape_findings(checked: Checked, table: pd.DataFrame) -> Iterator[Finding]:
    """Judge each modality by the feature that only a twentieth of its features exceed."""
    for modality in checked.modalities.values():
        own = table.iloc[modality.features].dropna()
        for name, measure in MEASURES.items():
            finding = Finding(measure.check, f"{name}{within(modality)}", f"{measure.statistic}{within(modality)}")
            if own.empty:
                yield replace(finding, observation=f"no feature{within(modality)} has {FEWEST_VALUES} values.")
                continue
            rank, n_tests = int(len(own) * WORST_SHARE), 4 * len(checked.modalities)
            chance = special.betaincinv(rank + 1, len(own) - rank, FALSE_ALARMS / n_tests)
            noise = _noise_limit(name, own, -special.ndtri(chance / 2), checked.sample.free_share)
            ratio = own[name].abs() / np.maximum(noise, measure.size)
            order = ratio.sort_values(ascending=False, kind="stable").index
            faulty = order[: max((ratio > 1).sum(), 1)].to_numpy()
            is_high = bool(own[name][faulty].median() > 0)
            yield replace(
                finding,
                value=abs(own[name][order[rank]]),
                size=measure.size,
                noise=noise[order[rank]],
                observation=f"{len(faulty)} of {len(own)} features{within(modality)} "
                f"{measure.high if is_high else measure.low}, most of all {checked.names(faulty)}.",
                remedy=_remedy(name, is_high, modality, own),
                features=faulty,
            )


def _noise_limit(name: str, table: pd.DataFrame, z: float, free_share: float) -> pd.Series:
    """Find the value of a measure that is z standard errors from zero, allowing for the skew of its distribution."""
    n = table["n_cells"] * free_share
    if name == "kurtosis":
        return np.sqrt(24 / n) * (z + np.sqrt(216 / n) * (z**2 - 1) / 6)
    if name == "skewness":
        return np.sqrt(6 / n) * (z + 36 / n * (z**3 - 3 * z) / 24)
    if name == "excess_zeros":
        expected = (table["zeros"] - table["excess_zeros"]).clip(0, 1)
        return z * np.sqrt(expected * (1 - expected) / n) + z**2 / (2 * n)
    if name == "log_sd":
        return z * np.sqrt(0.5 / n) + 0.5 * (1 - free_share)
    # Heavy tails widen the spread of |r|.
    return z * np.sqrt((np.pi / 2 - 1 + 0.1 * table["kurtosis"].clip(0, 20)) / n)


def _remedy(name: str, is_high: bool, modality: Modality, table: pd.DataFrame) -> str:
    family, counts = modality.family, setting("likelihood", modality, "negative_binomial")
    drop = "leave the worst features out with `mask_var`"
    if family.is_discrete and family.heavier_tailed and is_high:
        return f"Allow for overdispersion with {setting('likelihood', modality, family.heavier_tailed)}."
    if family.is_discrete:
        return f"Cell types that the factors miss do this: raise `n_factors`, check `size_factor_key`, or {drop}."
    if modality.kind == "whole numbers":
        return f"If these are counts, use {counts}."
    if table["excess_zeros"].quantile(1 - WORST_SHARE) > MEASURES["excess_zeros"].size:
        return f"Fit the raw counts (`layer=`) with {counts}, or use `mf.Censored` if zero is a limit of detection."
    if name == "log_sd":
        return "Give each feature its own variance with `noise='feature'`."
    is_skewed = abs(table["skewness"].median()) > MEASURES["skewness"].size
    if name == "spread_trend" or is_skewed:
        how = "a logarithm" if is_high else "a larger pseudo-count or a milder transformation"
        return f"Steady the variance{within(modality)} with {how}. If these were counts, fit those with {counts}."
    if family.heavier_tailed and (is_high or name == "skewness"):
        return f"Use {setting('likelihood', modality, family.heavier_tailed)}."
    return f"Raise `n_factors`, or {drop}."


def donor_table(checked: Checked) -> pd.DataFrame:
    """Describe each donor's residuals, and the size of its effects in SDs. Without donors, use samples."""
    hierarchy, parameters, cells = checked.problem.hierarchy, checked.posterior.parameters, checked.sample.of_cells
    count, *sums = (sum_by(hierarchy.donor_of_cell, own.sum(axis=1), hierarchy.n_donors) for own in cells[:4])
    mean, square, outliers = sums / np.where(count > 0, count, np.nan)
    per_donor = np.bincount(hierarchy.donor_of_sample)[:, None]
    offsets = mean_by(hierarchy.donor_of_sample, checked.posterior.shared.donors.sample_offsets, hierarchy.n_donors)
    variance = parameters.donor_variance + parameters.sample_variance / per_donor
    labels = hierarchy.donor_labels if hierarchy.has_donors else [own or "all" for own in hierarchy.sample_labels]
    table = pd.DataFrame(
        {
            "n_cells": np.bincount(hierarchy.donor_of_cell),
            "mean": mean,
            "sd": np.sqrt(np.maximum(square - mean**2, 0)),
            "outliers": outliers,
            "offset_size": np.sqrt((offsets**2).sum(axis=1) / np.maximum(variance.sum(axis=1), 1e-12)),
        },
        index=pd.Index(labels, name="donor"),
    )
    return table if hierarchy.has_donors or hierarchy.has_samples else table.assign(offset_size=np.nan)
