"""Whether loadings, intercepts and residual variances are the same in every group of cells.

Groups may differ in their factors' means and covariances. Those differences lie along the loadings, and are taken
out before any feature is judged.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import special, stats

from .._fit.result import FitResult
from .._model.problem import Problem
from .._posterior.cells import Posterior
from .._util.grouping import constant_within, mean_by
from .anchors import differences_beyond_factors
from .deviations import UnitDeviations, unit_deviations
from .group_differences import GroupDifferences, compared_groups, group_differences
from .grouped_cells import GroupedCells
from .moderation import moderate

THRESHOLDS = {"loadings": 0.15, "intercepts": 0.2, "residual_variances": float(np.log(1.5))}
"""The smallest `size` that is flagged."""
LARGEST_RATIO = 100.0
"""Of two groups' residual variances."""


def invariance(
    fit: FitResult,
    posterior: Posterior,
    groups: pd.Categorical,
    donors: np.ndarray | None,
    *,
    fdr: float = 0.05,
    cells: np.ndarray | None = None,
) -> dict[str, pd.DataFrame]:
    """Make a table for each key of `THRESHOLDS`, with a row for each fitted feature, in the model's order.

    `groups` and `donors` (integer codes, or `None` for independent cells) cover all cells. Cells without a group are
    left out, and `cells` restricts the pass to a subset. It raises `ValueError` unless two groups have two donors each.

    A row describes the feature's clearest difference between a `group` and the others: `difference` and its `se`
    (data units; a log ratio for variances), `size`, `df`, `pvalue`, `qvalue`, `flagged`, and for loadings `factor`.
    """
    problem = posterior.problem
    grouped = GroupedCells.of(groups, donors, cells)
    deviations = unit_deviations(posterior, fit.structure, grouped)
    tables = {}
    for kind, differences in _differences(fit, problem, deviations, grouped).items():
        table = _table(kind, differences, fit, problem, grouped)
        tables[kind] = _with_flags(table, THRESHOLDS[kind], fdr)
    return tables


def _differences(
    fit: FitResult, problem: Problem, deviations: UnitDeviations, grouped: GroupedCells
) -> dict[str, GroupDifferences]:
    """Compare the groups in each kind of parameter."""
    # Size factors from totals move with the scores, which shifts all features of their modality alike.
    with_size_factors = np.flatnonzero(np.ptp(problem.log_size, axis=0))
    common_shifts = (problem.modality_of_feature[:, None] == with_size_factors).astype(float)
    loadings = differences_beyond_factors(deviations.loadings, grouped, np.hstack([fit.loadings, common_shifts]))
    intercepts = differences_beyond_factors(
        deviations.intercepts,
        grouped,
        np.hstack([fit.score_loadings, common_shifts]),
        offset_variance=fit.parameters.offset_variances.sum(axis=0),
        covariates=_unit_covariates(fit, problem, grouped),
    )
    residual_variances = group_differences(deviations.residual_variances, grouped)
    return {"loadings": loadings, "intercepts": intercepts, "residual_variances": residual_variances}


def _unit_covariates(fit: FitResult, problem: Problem, grouped: GroupedCells) -> np.ndarray:
    """Find the covariates whose effects were estimated from differences between these units, (units, columns)."""
    units = grouped.units
    design = problem.design[grouped.cells]
    acts_on_features = fit.structure.slope_mask[:, : design.shape[1]].any(axis=0)
    describes_units = constant_within(units.of_cell, design, len(units))
    varies = np.ptp(design, axis=0) > 0
    return mean_by(units.of_cell, design[:, acts_on_features & describes_units & varies], len(units))


def _table(
    kind: str, differences: GroupDifferences, fit: FitResult, problem: Problem, grouped: GroupedCells
) -> pd.DataFrame:
    """Describe each feature by its clearest difference, with one p-value over its groups and factors."""
    variance, df = _moderated(differences, problem.modality_of_feature)
    difference = differences.difference
    se = np.sqrt(variance)
    pvalues = 2 * special.stdtr(df, -np.abs(difference) / se)
    if kind == "residual_variances":
        difference, se = _as_log_ratio(differences, se)
        scale = np.ones(problem.n_features)
        yardstick = np.ones(problem.n_features)
    else:
        scale = problem.scale
        # A size is in standard deviations of the feature, unless it is on a log or logit scale.
        yardstick = np.where(problem.has_curved_link, 1, np.sqrt(fit.total_variance))

    _, n_features, n_columns = pvalues.shape
    pvalues_by_feature = pvalues.swapaxes(0, 1).reshape(n_features, -1)
    is_tested = np.isfinite(pvalues_by_feature).any(axis=1)
    smallest = np.nan_to_num(pvalues_by_feature, nan=np.inf).argmin(axis=1)
    group, column = np.divmod(smallest, n_columns)
    clearest = (group, np.arange(n_features), column)

    group_names = grouped.group_names[compared_groups(grouped.n_groups)]
    table = pd.DataFrame({"group": _labels(group, group_names, is_tested)})
    if kind == "loadings":
        table["factor"] = _labels(column, fit.factor_names, is_tested)
    return table.assign(
        difference=difference[clearest] * scale,
        se=se[clearest] * scale,
        size=np.abs(difference[clearest]) / yardstick,
        df=df[clearest],
        pvalue=_simes(pvalues_by_feature),
    )


def _moderated(differences: GroupDifferences, modality_of_feature: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Moderate each comparison's variances over the features of each modality. Return them and their df."""
    variance = differences.variance.copy()
    df = differences.df.copy()
    n_groups, _, n_columns = variance.shape
    n_modalities = modality_of_feature.max() + 1
    for group, modality, column in np.ndindex(n_groups, n_modalities, n_columns):
        features = (modality_of_feature == modality) & np.isfinite(variance[group, :, column])
        at = (group, features, column)
        variance[at], df[at] = moderate(variance[at], df[at], differences.least_variance[at])
    # Donors that agree by chance, as when none has a count, are no surer than their cells allow.
    return np.maximum(variance, differences.least_variance), df


def _as_log_ratio(differences: GroupDifferences, se: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn differences of variances into logs of their ratios, with standard errors that give the same t."""
    inside = differences.inside
    outside = inside - differences.difference
    # A feature that is constant in one group has no variance there.
    larger = np.maximum(np.maximum(inside, outside), 1e-6)
    floor = larger / LARGEST_RATIO
    log_ratio = np.log(np.maximum(inside, floor) / np.maximum(outside, floor))
    stretch = np.divide(log_ratio, differences.difference, out=np.ones_like(se), where=differences.difference != 0)
    return log_ratio, se * stretch


def _simes(pvalues: np.ndarray) -> np.ndarray:
    """Combine each row of p-values by Simes's rule. NaN stands for a test that wasn't made."""
    n_tests = np.isfinite(pvalues).sum(axis=1, keepdims=True)
    ranks = np.arange(1, pvalues.shape[1] + 1)
    return np.fmin.reduce(np.sort(pvalues, axis=1) * n_tests / ranks, axis=1)


def _labels(codes: np.ndarray, names: np.ndarray | list[str], is_known: np.ndarray) -> pd.Categorical:
    return pd.Categorical.from_codes(np.where(is_known, codes, -1), pd.Index(names, dtype=object))


def _with_flags(table: pd.DataFrame, threshold: float, fdr: float) -> pd.DataFrame:
    is_tested = table["pvalue"].notna().to_numpy()
    qvalues = np.full(len(table), np.nan)
    qvalues[is_tested] = stats.false_discovery_control(table["pvalue"][is_tested])
    return table.assign(qvalue=qvalues, flagged=(qvalues < fdr) & (table["size"] > threshold))
