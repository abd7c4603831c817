"""Whether loadings, intercepts and residual variances are the same in every group of cells.

Groups may differ in their factors' means and covariances. Those differences lie along the loadings, and are taken
out before any feature is judged.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from .._fit.result import FitResult
from .._posterior.cells import Posterior
from .._util import linalg
from .._util.grouping import constant_within, deal, mean_by
from .._util.messages import listing, logger
from .deviations import Deviations, Units, unit_deviations
from .group_differences import Differences, compared_groups, group_differences, moderate

THRESHOLDS = {"loadings": 0.15, "intercepts": 0.2, "residual_variances": float(np.log(1.5))}
"""The smallest `size` that is flagged."""
SMALLEST_UNIT, MOST_POOLS = 5, 40
OUTLYING, LARGEST_RATIO = 3.0, 100.0


class _Features(NamedTuple):
    """A value for each fitted feature."""

    modality: np.ndarray
    scale: np.ndarray
    yardstick: np.ndarray
    """What a difference is measured against: the feature's standard deviation, or 1 on a log or logit scale."""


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
    problem, structure, parameters = posterior.problem, fit.structure, posterior.parameters
    units, names = _units(groups, donors, cells)
    deviations = unit_deviations(posterior, structure, units)
    yardstick = np.where(problem.has_curved_link, 1, np.sqrt(fit.total_variance))
    features = _Features(problem.modality_of_feature, problem.scale, yardstick)
    none = np.empty((len(units.group), 0))
    # Size factors from totals move with the scores, which shifts all features of their modality alike.
    depth = (problem.modality_of_feature[:, None] == np.flatnonzero(np.ptp(problem.log_size, axis=0))).astype(float)
    along = {
        "loadings": (np.hstack([parameters.loadings[:, : structure.n_factors], depth]), 0.0, none),
        "intercepts": (
            np.hstack([np.delete(parameters.loadings, structure.links, axis=1), depth]),
            parameters.donor_variance + parameters.sample_variance,
            _unit_covariates(fit, posterior, units),
        ),
    }
    tables = {}
    for kind, own in deviations.items():
        if kind in along:
            differences = _beyond_the_factors(own, units, *along[kind])
        else:
            differences = group_differences(own, units, none)
        table = _table(kind, differences, features, names[compared_groups(len(names))], fit.factor_names)
        tables[kind] = _flag(table, THRESHOLDS[kind], fdr)
    return tables


def _units(groups: pd.Categorical, donors: np.ndarray | None, cells: np.ndarray | None) -> tuple[Units, np.ndarray]:
    """Cross donors with the groups that have replicates. Return the units and those groups' names."""
    cells = np.arange(len(groups)) if cells is None else np.sort(cells)
    cells = cells[groups.codes[cells] >= 0]
    group, donor = groups.codes[cells].astype(np.intp), cells if donors is None else np.asarray(donors)[cells]
    n_donors = pd.Series(donor).groupby(group).nunique()
    if len(lone := groups.categories[n_donors.index[n_donors < 2]]) > len(n_donors) - 2:
        raise ValueError(
            "Groups are judged against the variation between their donors, so two of them need two donors each"
            + (f", and {listing(lone)} come from one." if len(lone) else f", and there are {len(n_donors)} groups.")
        )
    if len(lone):
        logger.warning("Groups with one donor are left out of the comparison: %s.", listing(lone))
    kept = np.isin(group, n_donors.index[n_donors > 1])
    present, group = np.unique(group[kept], return_inverse=True)
    units = Units.cross(cells[kept], donor[kept], group)
    if np.median(np.bincount(units.of_cell)[units.of_cell]) < SMALLEST_UNIT:
        units = Units.cross(units.cells, _pool_donors(units), group)
    return units, groups.categories.to_numpy(dtype=object)[present]


def _pool_donors(units: Units) -> np.ndarray:
    """Pool donors with too few cells for a slope, as in bulk data. Pools are as independent as their donors."""
    donor, group = units.donor[units.of_cell], units.group[units.of_cell]
    first_group = units.group[np.unique(units.donor, return_index=True)[1]][donor]
    pools, rng = np.zeros_like(donor), np.random.default_rng(0)
    for index in np.unique(first_group):
        members = first_group == index
        n_pools = int(np.clip((group[members] == index).sum() // SMALLEST_UNIT, 3, MOST_POOLS))
        pools[members] = index * MOST_POOLS + deal(donor[members], n_pools, rng)
    return pools


def _unit_covariates(fit: FitResult, posterior: Posterior, units: Units) -> np.ndarray:
    """Find the covariates whose effects were estimated from differences between these units."""
    design, n_units = posterior.problem.design[units.cells], len(units.group)
    acts = fit.structure.slope_mask[:, : design.shape[1]].any(axis=0)
    columns = acts & constant_within(units.of_cell, design, n_units) & (np.ptp(design, axis=0) > 0)
    return mean_by(units.of_cell, design[:, columns], n_units)


def _beyond_the_factors(
    deviations: Deviations,
    units: Units,
    loadings: np.ndarray,
    offset_variance: np.ndarray | float,
    nuisance: np.ndarray,
) -> Differences:
    """Compare the groups after taking out what lies along the loadings, as the features that agree determine it."""
    seen = deviations.size > 0
    precision = (seen / (deviations.variance + offset_variance)).sum(axis=0) / np.maximum(seen.sum(axis=0), 1)
    first = group_differences(_project_out(deviations, loadings, precision), units, nuisance)
    difference = np.nan_to_num(first.inside - first.outside).swapaxes(0, 1).reshape(len(loadings), -1)
    anchors = _anchor_weights(difference, loadings, precision)
    found = group_differences(_project_out(deviations, loadings, anchors), units, nuisance)
    # An anchor has pulled the factors toward itself. Undo that, unless no other feature measures them.
    kept = 1 - anchors * (loadings @ np.linalg.pinv((loadings.T * anchors) @ loadings) * loadings).sum(axis=1)
    kept = np.where(kept > 0.02, kept, np.nan)[:, None]
    inside, outside, variance, df, least = found
    return Differences(inside / kept, outside / kept, variance / kept**2, df, least / kept)


def _project_out(deviations: Deviations, loadings: np.ndarray, weight: np.ndarray) -> Deviations:
    weights = (deviations.size > 0) * weight
    inverse = np.linalg.pinv(linalg.RowProducts(loadings, len(weights)).grams(weights), hermitian=True)
    along = inverse @ (loadings.T @ (weights[:, :, None] * deviations.values))
    return deviations._replace(values=deviations.values - loadings @ along)


def _anchor_weights(difference: np.ndarray, loadings: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Weight down the features that differ, or their difference would be blamed on the rest of their factor."""
    weight, seen = precision, precision > 0
    for _ in range(10 if seen.any() else 0):
        along = np.linalg.pinv((loadings.T * weight) @ loadings) @ (loadings.T * weight) @ difference
        residual = np.abs(difference - loadings @ along) * np.sqrt(precision)[:, None]
        spread = np.maximum(np.median(residual[seen], axis=0) / special.ndtri(0.75), 1e-12)
        weight = precision / np.maximum((residual / spread).max(axis=1) / OUTLYING, 1) ** 2
    return weight


def _table(
    kind: str, differences: Differences, features: _Features, groups: np.ndarray, factors: list[str]
) -> pd.DataFrame:
    """Describe each feature by its clearest difference, with Simes's p-value over its groups and factors."""
    variance, df = _moderated(differences, features.modality)
    difference, se = differences.inside - differences.outside, np.sqrt(variance)
    pvalues = 2 * special.stdtr(df, -np.abs(difference) / se)
    if kind == "residual_variances":
        # A feature that is constant in one group has no variance there.
        floor = np.maximum(np.maximum(differences.inside, differences.outside), 1e-6) / LARGEST_RATIO
        ratio = np.log(np.maximum(differences.inside, floor) / np.maximum(differences.outside, floor))
        difference, se = ratio, se * np.divide(ratio, difference, out=np.ones_like(se), where=difference != 0)
        features = features._replace(scale=np.ones(len(features.scale)), yardstick=np.ones(len(features.scale)))
    pvalues, difference, se, df = (a.swapaxes(0, 1).reshape(a.shape[1], -1) for a in (pvalues, difference, se, df))
    best = np.arange(len(pvalues)), np.nan_to_num(pvalues, nan=2).argmin(axis=1)
    n_tests, (group, factor) = np.isfinite(pvalues).sum(axis=1), np.divmod(best[1], variance.shape[2])
    simes = np.fmin.reduce(np.sort(pvalues, axis=1) * n_tests[:, None] / np.arange(1, pvalues.shape[1] + 1), axis=1)
    labels = {"group": pd.Categorical.from_codes(np.where(n_tests, group, -1), pd.Index(groups, dtype=object))}
    if kind == "loadings":
        labels["factor"] = pd.Categorical.from_codes(np.where(n_tests, factor, -1), pd.Index(factors, dtype=object))
    estimates = {"difference": difference[best] * features.scale, "se": se[best] * features.scale}
    size = np.abs(difference[best]) / features.yardstick
    return pd.DataFrame(labels | estimates | {"size": size, "df": df[best], "pvalue": simes})


def _moderated(differences: Differences, modality_of_feature: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    variance, df, least = differences.variance.copy(), differences.df.copy(), differences.least_variance
    for group, modality, column in np.ndindex(len(variance), modality_of_feature.max() + 1, variance.shape[2]):
        at = group, (modality_of_feature == modality) & np.isfinite(variance[group, :, column]), column
        if at[1].any():
            variance[at], df[at] = moderate(variance[at], df[at], least[at])
    # Donors that agree by chance, as when none has a count, are no surer than their cells allow.
    return np.maximum(variance, least), df


def _flag(table: pd.DataFrame, threshold: float, fdr: float) -> pd.DataFrame:
    tested, qvalues = table["pvalue"].notna().to_numpy(), np.full(len(table), np.nan)
    qvalues[tested] = stats.false_discovery_control(table["pvalue"][tested])
    return table.assign(qvalue=qvalues, flagged=(qvalues < fdr) & (table["size"] > threshold))
