"""`distribution` and `mean_variance`: the shape of each feature's residuals."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ..._model.problem import Modality
from ..residual_structure import FALSE_ALARMS
from .checked import Checked, setting, within
from .details import FEWEST_VALUES
from .finding import Finding

WORST_SHARE = 0.05
"""A modality is judged by the feature that only this share of its features exceed."""
TESTS_PER_MODALITY = 4
"""The measures of `distribution`, which share its false alarms."""


class _ShapeMeasure(NamedTuple):
    check: str
    statistic: str
    size: float
    """The least value that matters, in either direction."""
    high: str
    """What features with a high value do."""
    low: str


MEASURES = {
    "kurtosis": _ShapeMeasure(
        check="distribution",
        statistic="excess kurtosis",
        size=1.0,
        high="have heavy tails",
        low="have light tails or two modes",
    ),
    "skewness": _ShapeMeasure(
        check="distribution",
        statistic="skewness",
        size=0.5,
        high="are skewed to the right",
        low="are skewed to the left",
    ),
    "excess_zeros": _ShapeMeasure(
        check="distribution",
        statistic="the excess share of zeros",
        size=0.05,
        high="have too many zeros",
        low="lack zeros",
    ),
    "log_sd": _ShapeMeasure(
        check="distribution",
        statistic="the residuals' log SD",
        size=0.15,
        high="vary too much",
        low="vary too little",
    ),
    "spread_trend": _ShapeMeasure(
        check="mean_variance",
        statistic="the change in log SD for one SD of the fitted value",
        size=0.1,
        high="vary more where more is expected",
        low="vary less where more is expected",
    ),
}
"""By their columns in the `feature_table`."""


def shape_findings(checked: Checked, features: pd.DataFrame) -> Iterator[Finding]:
    """Judge each measure of the `feature_table` in each modality."""
    for modality in checked.modalities.values():
        table = features.iloc[modality.features].dropna()
        for name in MEASURES:
            yield _of_measure(checked, name, modality, table)


def _of_measure(checked: Checked, name: str, modality: Modality, table: pd.DataFrame) -> Finding:
    """Judge one measure. `table` has the modality's features that have enough values."""
    measure = MEASURES[name]
    place = within(modality)
    finding = Finding(check=measure.check, part=f"{name}{place}", statistic=f"{measure.statistic}{place}")
    if table.empty:
        return replace(finding, observation=f"no feature{place} has {FEWEST_VALUES} values.")

    # Under the model, the p-value of the feature with this rank has a beta distribution.
    rank = int(len(table) * WORST_SHARE)
    level = FALSE_ALARMS / (TESTS_PER_MODALITY * len(checked.modalities))
    critical_pvalue = special.betaincinv(rank + 1, len(table) - rank, level)
    noise = _noise_limit(name, table, -special.ndtri(critical_pvalue / 2), checked.sample.free_share)

    values = table[name]
    severity = values.abs() / np.maximum(noise, measure.size)
    worst_first = severity.sort_values(ascending=False, kind="stable").index.to_numpy()
    deciding = worst_first[rank]
    faulty = worst_first[: max((severity > 1).sum(), 1)]
    is_high = bool(values.loc[faulty].median() > 0)
    fault = measure.high if is_high else measure.low
    worst = checked.feature_listing(faulty)
    return replace(
        finding,
        value=abs(values.loc[deciding]),
        size=measure.size,
        noise=noise.loc[deciding],
        observation=f"{len(faulty)} of {len(table)} features{place} {fault}, most of all {worst}.",
        remedy=_remedy(name, is_high, modality, table),
        features=faulty,
    )


def _noise_limit(name: str, table: pd.DataFrame, z: float, free_share: float) -> pd.Series:
    """Find each feature's value that is z standard errors from zero, allowing for the skew of its distribution."""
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
    family = modality.family
    counts = setting("likelihood", modality, "negative_binomial")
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
