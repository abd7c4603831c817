"""`depth`: whether sequencing depth shows in the scores or in the residuals."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..residual_structure import FALSE_ALARMS
from . import explained
from .checked import Checked, quoted, within
from .finding import Finding

ONE_FACTOR, ALL_FACTORS = 0.5, 0.8
RECORD = 'Record depth with `sc.pp.calculate_qc_metrics`, and add `covariates="~ np.log(n_genes_by_counts)"`.'


class _Depth(NamedTuple):
    logs: pd.Series
    """Its name describes it."""
    remedy: str
    is_total: bool = False
    """Totals of the fitted counts follow any factor, so they stand for depth only along a general one."""


def depth(checked: Checked, recorded: pd.DataFrame) -> list[Finding]:
    """Check the recorded measures of depth, and those that the data give."""
    measures = [*(_recorded(str(name), values) for name, values in recorded.items()), *_from_data(checked)]
    level = FALSE_ALARMS / max(len(measures) * len(checked.modalities), 1)
    reason = "no measure of depth was found. Name an `obs` column in `depth_key`."
    findings = [finding for measure in measures for finding in _findings(checked, measure, level)]
    return findings or [Finding("depth", "one factor", "R² of a factor with depth", observation=reason)]


def _findings(checked: Checked, measure: _Depth, level: float) -> Iterator[Finding]:
    if (tracking := explained.of_scores(checked, measure.logs)) is None:
        return
    name, (each, together, direction, noise) = measure.logs.name, tracking
    is_general = _is_general(checked, direction)
    blank = Finding("depth", "", "", noise=noise, remedy=measure.remedy, column=measure.logs)
    if is_general or not measure.is_total:
        one = f"{checked.factor_names[each.argmax()]!r} tracks {name} (R² = {each.max():.2f})."
        yield replace(
            blank,
            part=f"{name}: one factor",
            statistic=f"R² of a factor with {name}",
            value=each.max(),
            size=ONE_FACTOR,
            observation=one,
        )
    if (is_general or not measure.is_total) and each.max() <= ONE_FACTOR:
        yield replace(
            blank,
            part=f"{name}: all factors",
            statistic=f"R² of all factors with {name}",
            value=together,
            size=ONE_FACTOR if is_general else ALL_FACTORS,
            observation=f"Together the factors track {name} (R² = {together:.2f}).",
        )
    for share in explained.of_residuals(checked, measure.logs, level):
        yield replace(
            blank,
            part=f"{name}: residuals{within(share.modality)}",
            statistic=f"the share of {name} in the residuals{within(share.modality)}",
            value=share.value,
            # A total holds each feature's own noise.
            size=0.01 + 1 / share.modality.present.sum(),
            noise=share.noise,
            observation=f"{share.value:.1%} of the residuals{within(share.modality)} goes with {name}.",
        )


def _is_general(checked: Checked, direction: np.ndarray) -> bool:
    """Say whether nearly all features of the largest modality rise along a direction of the scores."""
    own = max(checked.modalities.values(), key=lambda modality: modality.present.sum()).features
    slopes = checked.posterior.parameters.loadings[own, : len(direction)] @ direction
    information = slopes**2 * checked.posterior.weight[:, own].sum(axis=0)
    return bool(information[slopes > 0].sum() > 0.95 * information.sum())


def _log(values: pd.Series, name: str) -> pd.Series:
    return np.log(values.where(values > 0)).rename(name)


def _recorded(name: str, values: pd.Series) -> _Depth:
    if "log" in name.lower() or (values < 0).any():
        logs, term = values.rename(repr(name)), quoted(name)
    else:
        logs, term = _log(values, repr(name)), f"np.log{'1p' * bool((values == 0).any())}({quoted(name)})"
    return _Depth(logs, f'Unless cell size is the biology of interest, add `covariates="~ {term}"`.')


def _from_data(checked: Checked) -> Iterator[_Depth]:
    """Take a modality's size factors, or else its total counts, or else the number of features that are detected."""
    problem, cells = checked.problem, checked.sample.of_cells
    for index, modality in checked.modalities.items():
        has_it, log_size, place = problem.observed[:, index], problem.log_size[:, index], within(modality)
        if np.ptp(log_size[has_it]) > 0:
            yield _Depth(pd.Series(log_size, name=f"the size factors{place}").where(has_it), RECORD)
        elif modality.family.takes_size_factors:
            logs = _log(pd.Series(cells.total[:, index]), f"the total counts{place}")
            yield _Depth(logs, "Give these counts size factors: see `size_factor_key`.", is_total=True)
        elif (
            not modality.family.zeros_are_data
            and cells.detected[:, index].sum() < 0.95 * cells.n_values[:, index].sum()
        ):
            yield _Depth(_log(pd.Series(cells.detected[:, index]), f"the number of features detected{place}"), RECORD)
