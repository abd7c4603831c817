"""`invariance`: whether the factors mean the same in every group of cells, and in every donor."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd
import scipy.linalg
from scipy import special, stats

from ..._model.hierarchy import mean_by
from ..invariance import THRESHOLDS, invariance
from ..residual_structure import FALSE_ALARMS
from .checked import Checked
from .finding import BLUNT, Finding

MOST_GROUPINGS = 2


def group_findings(
    checked: Checked, groupings: pd.DataFrame, wanted: Collection[str], donors: np.ndarray | None
) -> Iterator[Finding]:
    """Compare the `wanted` groupings in full, and then those in which loadings seem to differ most."""
    others = [name for name in groupings if name not in wanted]
    if len(wanted) + len(others) > MOST_GROUPINGS:
        others.sort(key=lambda name: -np.divide(*_own_slopes(checked, groupings[name].cat.codes.to_numpy())[:2]))
    fdr, n_done = FALSE_ALARMS / (len(THRESHOLDS) * max(groupings.shape[1], 1)), 0
    for name in (*wanted, *others):
        if n_done >= MOST_GROUPINGS and name not in wanted:
            break
        groups = groupings[name].array if name in wanted else _replicated(groupings[name].array, donors)
        try:
            tables = invariance(checked.fit, checked.posterior, groups, donors, fdr=fdr)
        except ValueError as error:
            if name in wanted:
                yield Finding("invariance", name, "a difference between groups", observation=f"{name!r}. {error}")
            continue
        n_done += 1
        yield from (_finding(checked, name, kind, table, fdr) for kind, table in tables.items())
    if checked.problem.hierarchy.has_donors:
        yield _between_donors(checked)
    if not n_done and not wanted:
        reason = "`obs` has no groups with two donors each. Name a column in `groupby`."
        yield Finding("invariance", "groups", "a difference between groups", observation=reason)


def _replicated(groups: pd.Categorical, donors: np.ndarray | None) -> pd.Categorical:
    """Drop the levels that one donor has, so that nobody is warned about a column that they didn't name."""
    n_donors = pd.Series(np.arange(len(groups)) if donors is None else donors).groupby(groups, observed=True).nunique()
    return groups.remove_categories(n_donors.index[n_donors < 2])


def _finding(checked: Checked, name: str, kind: str, table: pd.DataFrame, fdr: float) -> Finding:
    table = table.iloc[checked.fit.layout.schema.positions(checked.problem)].reset_index(drop=True)
    size, words = table["size"].where(table["qvalue"] < fdr, 0), kind.replace("_", " ")
    header = "invariance", f"{name}: {words}", f"the largest significant difference in {words} by {name!r}"
    if table["pvalue"].isna().all():
        return Finding(*header, observation=f"the {words} by {name!r}, which these data don't define.")
    faulty = size.sort_values(ascending=False, kind="stable").index[: max(table["flagged"].sum(), 1)].to_numpy()
    critical = -special.stdtrit(table["df"], fdr / (2 * len(table)))
    detectable = (table["size"] * table["se"] / table["difference"].abs() * critical).median()
    return Finding(
        *header,
        size.max(),
        THRESHOLDS[kind],
        observation=f"The {words} of {len(faulty)} feature{'s' * (len(faulty) > 1)} differ by {name!r}, "
        f"most of all {checked.names(faulty)}.",
        remedy=f"`mf.tl.invariance(data, {name!r})` lists them. Leave them out with `mask_var`, or fit each group alone.",
        blind_spot=f"Little power: {words} must differ by about {detectable:.2g} to show by {name!r}, "
        f"where {THRESHOLDS[kind]:.2g} matters." * bool(detectable > BLUNT * THRESHOLDS[kind]),
        features=faulty,
    )


def _between_donors(checked: Checked) -> Finding:
    share, noise, by_feature = _own_slopes(checked, checked.problem.hierarchy.donor_of_cell)
    header = "invariance", "donors: loadings", "the share of the residuals that donors' own loadings would explain"
    if not np.isfinite(noise):
        return Finding(*header, observation="loadings by donor, since the donors have too few cells.")
    worst = checked.sample.features[np.argsort(-by_feature)[: max((by_feature > 3 * max(share, noise)).sum(), 3)]]
    return Finding(
        *header,
        max(share, 0),
        0.01,
        noise,
        f"Loadings differ between donors by {share:.1%} of the residual variance, most of all for {checked.names(worst)}.",
        "Leave such features out with `mask_var`, or raise `n_factors` if donors have cell states of their own.",
        features=worst,
    )


def _own_slopes(checked: Checked, groups: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Regress the residuals on the scores in each group. Find what that adds to one regression, beyond chance.

    Return the mean share, its limit by chance, and each feature's share.
    """
    sample, hierarchy = checked.sample, checked.problem.hierarchy
    scores = (
        checked.scores
        - mean_by(hierarchy.sample_of_cell, checked.scores, hierarchy.n_samples)[hierarchy.sample_of_cell]
    )
    sizes = np.bincount(groups + 1)[groups + 1]
    used = (groups >= 0) & (sizes > 2 * scores.shape[1])
    if len(levels := np.unique(groups[used])) < 2:
        return 0.0, np.inf, np.empty(0)

    def explained(cells: np.ndarray) -> np.ndarray:
        basis = scipy.linalg.orth(scores[cells]).astype(np.float32)
        cross, chance = basis.T @ sample.residuals[cells], (basis**2).sum(axis=1) @ sample.ones[cells]
        return np.stack([(cross**2).sum(axis=0), chance])

    gain, df = sum(explained(used & (groups == level)) for level in levels) - explained(used)
    chance = np.maximum(df, 0) / np.maximum(used.astype(np.float32) @ sample.ones * sample.free_share, 1)
    share, pooled = gain / np.maximum(sample.squares(used), 1e-12) - chance, max(float(df.sum()), 1)
    return float(share.mean()), float(chance.mean() * (stats.chi2.isf(FALSE_ALARMS / 2, pooled) / pooled - 1)), share
