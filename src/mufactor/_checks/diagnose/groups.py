"""`invariance`: whether the factors mean the same in every group of cells, and in every donor."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from ..._compare.invariance import THRESHOLDS, invariance
from ..residual_structure import FALSE_ALARMS
from . import explained
from .checked import Checked
from .finding import BLUNT, Finding, largest_above

CHECK = "invariance"
MOST_GROUPINGS = 2
"""How many are compared feature by feature, unless more are wanted."""
TESTS_PER_GROUPING = 4
"""All loadings together, and then loadings, intercepts and residual variances by feature."""
LARGE_SHARE_OF_RESIDUALS = 0.01
REMEDY = "Leave such features out with `mask_var`, raise `n_factors` if a group has states of its own, or fit it alone."


def group_findings(
    checked: Checked, groupings: pd.DataFrame, wanted: Collection[str], donors: np.ndarray | None
) -> list[Finding]:
    """Screen all groupings. Then compare, feature by feature, the `wanted` ones and those that differ most.

    `groupings` has a categorical column for each. `donors` has each cell's code, (n,), unless cells are the replicates.
    """
    # The one further test is that of the donors.
    level = FALSE_ALARMS / (TESTS_PER_GROUPING * groupings.shape[1] + 1)
    screened = {}
    for name, column in groupings.items():
        screened[name] = _all_loadings(checked, repr(name), column.cat.codes.to_numpy(), level)
    findings = [finding for finding in screened.values() if not np.isnan(finding.value)]
    hierarchy = checked.problem.hierarchy
    if hierarchy.has_donors:
        findings.append(_all_loadings(checked, "donor", hierarchy.donor_of_cell, level))

    n_compared = 0
    wanted_then_worst = sorted(groupings, key=lambda name: (name not in wanted, -screened[name].severity))
    for name in wanted_then_worst:
        if name not in wanted and n_compared >= MOST_GROUPINGS:
            break
        by_feature = list(_by_feature(checked, groupings[name], donors, level, is_wanted=name in wanted))
        if by_feature:
            findings += by_feature
            n_compared += 1
    return findings or [_unchecked("groups", "`obs` has no groups to compare. Name a column in `groupby`.")]


def _unchecked(part: str, reason: str) -> Finding:
    return Finding(check=CHECK, part=part, statistic="a difference between groups", observation=reason)


def _all_loadings(checked: Checked, name: str, groups: np.ndarray, level: float) -> Finding:
    """Pool over the features what each group's own loadings would explain."""
    finding = Finding(
        check=CHECK,
        part=f"{name}: all loadings",
        statistic=f"the share of the residuals that loadings by {name} would explain",
    )
    gain = explained.of_group_slopes(checked, groups, level)
    if gain is None:
        return replace(finding, observation=f"loadings by {name}, since each has too few cells.")
    outstanding = 3 * max(gain.value, gain.noise)
    faulty = checked.sample.features[largest_above(gain.each, outstanding, fewest=3)]
    worst = checked.feature_listing(faulty)
    return replace(
        finding,
        value=gain.value,
        size=LARGE_SHARE_OF_RESIDUALS,
        noise=gain.noise,
        observation=f"Loadings differ by {name} ({gain.value:.1%} of the residuals), most of all for {worst}.",
        remedy=REMEDY,
        features=faulty,
    )


def _by_feature(
    checked: Checked, column: pd.Series, donors: np.ndarray | None, fdr: float, is_wanted: bool
) -> Iterator[Finding]:
    name = str(column.name)
    groups = column.array if is_wanted else _replicated(column.array, donors)
    try:
        tables = invariance(checked.fit, checked.posterior, groups, donors, fdr=fdr)
    except ValueError as error:
        if is_wanted:
            yield _unchecked(repr(name), f"{name!r}. {error}")
        return
    for kind, table in tables.items():
        if table["pvalue"].notna().any():
            yield _of_table(checked, name, kind, table, fdr)


def _replicated(groups: pd.Categorical, donors: np.ndarray | None) -> pd.Categorical:
    """Drop the levels that one donor has, so that nobody is warned about a column that they didn't name."""
    replicates = pd.Series(np.arange(len(groups)) if donors is None else donors)
    n_replicates = replicates.groupby(groups, observed=True).nunique()
    return groups.remove_categories(list(n_replicates.index[n_replicates < 2]))


def _of_table(checked: Checked, name: str, kind: str, table: pd.DataFrame, fdr: float) -> Finding:
    """Sum up one of the tables of `invariance`, which has a row for each feature."""
    words = kind.replace("_", " ")
    least = THRESHOLDS[kind]
    significant_sizes = table["size"].where(table["qvalue"] < fdr, 0)
    worst_first = significant_sizes.sort_values(ascending=False, kind="stable").index.to_numpy()
    faulty = worst_first[: max(table["flagged"].sum(), 1)]

    critical = -special.stdtrit(table["df"], fdr / (2 * len(table)))
    se_of_size = table["size"] * table["se"] / table["difference"].abs()
    detectable = (se_of_size * critical).median()
    blind_spot = ""
    if detectable > BLUNT * least:
        blind_spot = (
            f"Little power: one feature's {words} must differ by {detectable:.2g} to show, where {least:.2g} matters."
        )
    return Finding(
        check=CHECK,
        part=f"{name!r}: {words}",
        statistic=f"the largest significant difference in {words} by {name!r}",
        value=significant_sizes.max(),
        size=least,
        observation=f"The {words} differ by {name!r} in {len(faulty)} of {len(table)} features, "
        f"most of all {checked.feature_listing(faulty)}: see `mf.tl.invariance`.",
        remedy=REMEDY,
        blind_spot=blind_spot,
        features=faulty,
    )
