"""`invariance`: whether the factors mean the same in every group of cells, and in every donor."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd
from scipy import special

from ..._compare.invariance import THRESHOLDS, invariance
from ..residual_structure import FALSE_ALARMS
from .checked import Checked
from .explained import by_own_slopes
from .finding import BLUNT, Finding

MOST_GROUPINGS, OF_RESIDUALS = 2, 0.01
REMEDY = "Leave such features out with `mask_var`, raise `n_factors` if a group has states of its own, or fit it alone."


def group_findings(
    checked: Checked, groupings: pd.DataFrame, wanted: Collection[str], donors: np.ndarray | None
) -> list[Finding]:
    """Screen all groupings. Then compare, feature by feature, the `wanted` ones and those that differ most."""
    hierarchy, level = checked.problem.hierarchy, FALSE_ALARMS / (4 * groupings.shape[1] + 1)
    pooled = {name: _pooled(checked, repr(name), own.cat.codes.to_numpy(), level) for name, own in groupings.items()}
    findings, n_done = [finding for finding in pooled.values() if not np.isnan(finding.value)], 0
    if hierarchy.has_donors:
        findings.append(_pooled(checked, "donor", hierarchy.donor_of_cell, level))
    for name in sorted(groupings, key=lambda name: (name not in wanted, -pooled[name].severity)):
        if name in wanted or n_done < MOST_GROUPINGS:
            own = list(_by_feature(checked, groupings[name], donors, level, name in wanted))
            findings, n_done = [*findings, *own], n_done + bool(own)
    reason = "`obs` has no groups to compare. Name a column in `groupby`."
    return findings or [Finding("invariance", "groups", "a difference between groups", observation=reason)]


def _pooled(checked: Checked, name: str, groups: np.ndarray, level: float) -> Finding:
    header = "invariance", f"{name}: all loadings", f"the share of the residuals that loadings by {name} would explain"
    if (found := by_own_slopes(checked, groups, level)) is None:
        return Finding(*header, observation=f"loadings by {name}, since each has too few cells.")
    share, noise, shares = found
    worst = checked.sample.features[np.argsort(-shares)[: max((shares > 3 * max(share, noise)).sum(), 3)]]
    seen = f"Loadings differ by {name} ({share:.1%} of the residuals), most of all for {checked.names(worst)}."
    return Finding(*header, share, OF_RESIDUALS, noise, seen, REMEDY, features=worst)


def _by_feature(
    checked: Checked, column: pd.Series, donors: np.ndarray | None, fdr: float, is_wanted: bool
) -> Iterator[Finding]:
    name, groups = str(column.name), column.array if is_wanted else _replicated(column.array, donors)
    try:
        tables = invariance(checked.fit, checked.posterior, groups, donors, fdr=fdr)
    except ValueError as error:
        if is_wanted:
            yield Finding("invariance", repr(name), "a difference between groups", observation=f"{name!r}. {error}")
        return
    for kind, table in tables.items():
        if table["pvalue"].notna().any():
            yield _finding(checked, name, kind, table, fdr)


def _replicated(groups: pd.Categorical, donors: np.ndarray | None) -> pd.Categorical:
    """Drop the levels that one donor has, so that nobody is warned about a column that they didn't name."""
    n_donors = pd.Series(np.arange(len(groups)) if donors is None else donors).groupby(groups, observed=True).nunique()
    return groups.remove_categories(list(n_donors.index[n_donors < 2]))


def _finding(checked: Checked, name: str, kind: str, table: pd.DataFrame, fdr: float) -> Finding:
    size, words, least = table["size"].where(table["qvalue"] < fdr, 0), kind.replace("_", " "), THRESHOLDS[kind]
    faulty = size.sort_values(ascending=False, kind="stable").index[: max(table["flagged"].sum(), 1)].to_numpy()
    critical = -special.stdtrit(table["df"], fdr / (2 * len(table)))
    detectable = (table["size"] * table["se"] / table["difference"].abs() * critical).median()
    blunt = f"Little power: one feature's {words} must differ by {detectable:.2g} to show, where {least:.2g} matters."
    return Finding(
        "invariance",
        f"{name!r}: {words}",
        f"the largest significant difference in {words} by {name!r}",
        size.max(),
        least,
        observation=f"The {words} differ by {name!r} in {len(faulty)} of {len(table)} features, "
        f"most of all {checked.names(faulty)}: see `mf.tl.invariance`.",
        remedy=REMEDY,
        blind_spot=blunt if detectable > BLUNT * least else "",
        features=faulty,
    )
