"""`depth`: whether sequencing depth shows in the scores or in the residuals."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..._util.formula import quoted
from ..residual_structure import FALSE_ALARMS
from . import explained
from .checked import Checked, within
from .finding import Finding

CHECK = "depth"
LARGE_FOR_ONE_FACTOR = 0.5
LARGE_FOR_ALL_FACTORS = 0.8
LARGE_SHARE_OF_RESIDUALS = 0.01
GENERAL_SHARE = 0.95
"""A direction of the scores is general if the features that rise along it hold this share of its information."""
DENSE_SHARE = 0.95
"""Where this share of the values isn't zero, the number of detected features says nothing of depth."""
RECORD = 'Record depth with `sc.pp.calculate_qc_metrics`, and add `covariates="~ np.log(n_genes_by_counts)"`.'


class _DepthMeasure(NamedTuple):
    logs: pd.Series
    """The log depth of each checked cell, or NaN. Its name describes it."""
    remedy: str
    is_total: bool = False
    """Totals of the fitted counts follow any factor, so they stand for depth only along a general one."""


def depth(checked: Checked, recorded: pd.DataFrame) -> list[Finding]:
    """Check the recorded measures of depth, (n, measures), and those that the data give."""
    measures = [_recorded(str(name), values) for name, values in recorded.items()]
    measures.extend(_from_data(checked))
    n_tests = len(measures) * len(checked.modalities)
    level = FALSE_ALARMS / max(n_tests, 1)

    findings: list[Finding] = []
    for measure in measures:
        tracking = explained.of_scores(checked, measure.logs)
        if tracking is not None:
            findings.extend(_in_scores(checked, measure, tracking))
            findings.extend(_in_residuals(checked, measure, level))
    if findings:
        return findings
    unchecked = Finding(
        check=CHECK,
        part="one factor",
        statistic="R² of a factor with depth",
        observation="no measure of depth was found. Name an `obs` column in `depth_key`.",
    )
    return [unchecked]


def _in_scores(checked: Checked, measure: _DepthMeasure, tracking: explained.Tracking) -> Iterator[Finding]:
    is_general = _is_general(checked, tracking.direction)
    if measure.is_total and not is_general:
        return
    name = measure.logs.name
    factor = checked.fit.factor_names[tracking.each.argmax()]
    largest = tracking.each.max()
    yield Finding(
        check=CHECK,
        part=f"{name}: one factor",
        statistic=f"R² of a factor with {name}",
        value=largest,
        size=LARGE_FOR_ONE_FACTOR,
        noise=tracking.noise,
        observation=f"{factor!r} tracks {name} (R² = {largest:.2f}).",
        remedy=measure.remedy,
        column=measure.logs,
    )
    if largest <= LARGE_FOR_ONE_FACTOR:
        yield Finding(
            check=CHECK,
            part=f"{name}: all factors",
            statistic=f"R² of all factors with {name}",
            value=tracking.together,
            size=LARGE_FOR_ONE_FACTOR if is_general else LARGE_FOR_ALL_FACTORS,
            noise=tracking.noise,
            observation=f"Together the factors track {name} (R² = {tracking.together:.2f}).",
            remedy=measure.remedy,
            column=measure.logs,
        )


def _in_residuals(checked: Checked, measure: _DepthMeasure, level: float) -> Iterator[Finding]:
    name = measure.logs.name
    for share in explained.of_residuals(checked, measure.logs, level):
        place = f"residuals{within(share.modality)}"
        yield Finding(
            check=CHECK,
            part=f"{name}: {place}",
            statistic=f"the share of {name} in the {place}",
            value=share.value,
            # A total holds each feature's own noise.
            size=LARGE_SHARE_OF_RESIDUALS + 1 / share.modality.present.sum(),
            noise=share.noise,
            observation=f"{share.value:.1%} of the {place} goes with {name}.",
            remedy=measure.remedy,
            column=measure.logs,
        )


def _is_general(checked: Checked, direction: np.ndarray) -> bool:
    """Say whether nearly all features of the largest modality rise along a direction of the scores, (K,)."""
    largest = max(checked.modalities.values(), key=lambda modality: modality.present.sum())
    slopes = checked.fit.loadings[largest.features] @ direction
    information = slopes**2 * checked.posterior.weight[:, largest.features].sum(axis=0)
    return bool(information[slopes > 0].sum() > GENERAL_SHARE * information.sum())


def _log(values: pd.Series, name: str) -> pd.Series:
    return np.log(values.where(values > 0)).rename(name)


def _recorded(name: str, values: pd.Series) -> _DepthMeasure:
    is_logged = "log" in name.lower() or (values < 0).any()
    if is_logged:
        logs = values.rename(repr(name))
        term = quoted(name)
    else:
        logs = _log(values, repr(name))
        function = "np.log1p" if (values == 0).any() else "np.log"
        term = f"{function}({quoted(name)})"
    return _DepthMeasure(logs, f'Unless cell size is the biology of interest, add `covariates="~ {term}"`.')


def _from_data(checked: Checked) -> Iterator[_DepthMeasure]:
    """Take a modality's size factors, or else its total counts, or else the number of features that are detected."""
    sums = checked.sample.of_cells
    for index, modality in checked.modalities.items():
        observed = checked.problem.observed[:, index]
        log_size = checked.problem.log_size[:, index]
        detected = sums.detected[:, index]
        has_many_zeros = detected.sum() < DENSE_SHARE * sums.n_values[:, index].sum()
        if np.ptp(log_size[observed]) > 0:
            logs = pd.Series(log_size, name=f"the size factors{within(modality)}").where(observed)
            yield _DepthMeasure(logs, RECORD)
        elif modality.family.takes_size_factors:
            logs = _log(pd.Series(sums.total[:, index]), f"the total counts{within(modality)}")
            yield _DepthMeasure(logs, "Give these counts size factors: see `size_factor_key`.", is_total=True)
        elif has_many_zeros and not modality.family.zeros_are_data:
            logs = _log(pd.Series(detected), f"the number of features detected{within(modality)}")
            yield _DepthMeasure(logs, RECORD)
