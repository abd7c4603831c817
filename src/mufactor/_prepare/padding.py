"""Features that a cohort didn't measure, and that `anndata.concat(join="outer")` filled with zeros.

Fitted as data, such zeros make the cohorts differ in every factor. A cohort is some donors, some samples, or some runs
of consecutive cells. Those have real zeros too, so padding must show three signs: many features are zero in just the
same groups, hardly any are merely low there, and all cells of the other groups have some of them.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.ndimage import binary_dilation

from .._data.inputs import Aligned
from .._data.moments import GroupSums, Ranges, Spread, count_above
from .._model.families import Family
from .._model.levels import Hierarchy
from .blanks import is_a_scale
from .size_factors import Depth

MANY_EXPECTED = 20
"""A feature isn't absent by chance from cells in which so many detections were expected."""
HIGHEST_RATE = 0.9
"""No feature is taken to be detected more surely."""
COMMON_SHARE = 0.05
"""Of the other donors' cells. Cohorts drop rarer genes for having hardly any counts, so those zeros are right."""
ENOUGH_CELLS = 20
"""Donors with fewer, and with fewer than the typical donor, lack features by chance."""
MOST_COHORTS = 8
"""Only the sets of groups in which the most features are silent are tried."""
LOW_RATIO = 0.25
"""A feature is low in some donors if it has less than this of the mean that it has elsewhere, after depth."""
MOST_LOW = 0.5
"""For each absent feature. Between cell lines or tissues, many more features are low than absent."""
MOST_CELLS_WITHOUT = 0.1
"""If a larger share of the other donors' cells lack all the features too, they mark a type of cell."""
FEWEST_SPARSE = 3
"""One or two features must be in nearly all other cells. Of more, the cells that lack all by chance are allowed for."""
FEWEST_RUNS_WITH = 0.4
"""Features that a smaller share of the runs have are taken for the markers of a sorted type."""


def may_be_padded(family: Family | type[Family], depth: Depth, ranges: Ranges) -> bool:
    """Rule out genotypes and copy numbers, which donors do lack, and values with a limit of detection."""
    return not (family.zeros_are_data or (depth.method == "none" and is_a_scale(ranges)))


def find_padding(
    aligned: Aligned, columns: np.ndarray, ranges: Ranges, spread: Spread, hierarchy: Hierarchy
) -> np.ndarray:
    """Find the columns that look padded in one cohort, if there are any."""
    for groups, are_runs in _groupings(spread, hierarchy):
        for in_cohort, absent, rates in _cohorts(groups, are_runs, ranges, spread):
            # A cohort may end anywhere in the run beside it.
            is_near = binary_dilation(in_cohort) if are_runs else in_cohort
            is_other = _is_judged(groups) & ~is_near
            other_cells = np.flatnonzero(is_other[groups.of_cell] & (groups.of_cell >= 0) & (aligned.rows >= 0))
            if len(other_cells) == 0:
                continue
            n_detected = count_above(aligned.source(columns[absent]), other_cells, ranges.minimum[absent])
            by_chance = np.prod(1 - rates) if len(absent) >= FEWEST_SPARSE else 0
            if np.mean(n_detected == 0) <= MOST_CELLS_WITHOUT + by_chance:
                return columns[absent]
    return columns[:0]


def _groupings(spread: Spread, hierarchy: Hierarchy) -> Iterator[tuple[GroupSums, bool]]:
    """Yield each way to group the cells, and whether it is by runs."""
    if hierarchy.has_donors:
        yield spread.samples.merged(hierarchy.donor_of_sample), False
    if hierarchy.has_samples:
        yield spread.samples, False
    if len(spread.runs.n_values):
        yield spread.runs, True


def _cohorts(
    groups: GroupSums, are_runs: bool, ranges: Ranges, spread: Spread
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each set of groups that lacks too many common features, with those and their rates elsewhere."""
    _, excess, count = groups
    is_judged = _is_judged(groups)
    # Scaling turns the zeros into a negative minimum.
    is_silent = (np.abs(excess) <= 1e-9 * np.sqrt(spread.variance) * count) & (count > 0) & (ranges.minimum <= 0)
    is_silent &= is_judged[:, None]

    silent_cells = count * is_silent
    n_summed = np.maximum(count.sum(axis=0), 1)
    n_elsewhere = ranges.count * (1 - silent_cells.sum(axis=0) / n_summed)
    rates = np.minimum((ranges.count - ranges.at_minimum) / (n_elsewhere + 1), 1)
    depths = relative_depth(excess, usual=(count - silent_cells) * excess.sum(axis=0) / n_summed)
    # A feature that only one of several donors has is that donor's own, as the markers of a cell line are.
    fewest_groups = FEWEST_RUNS_WITH * len(count) if are_runs else min(2, is_judged.sum() - 1)
    is_shared = (is_judged[:, None] & ~is_silent).sum(axis=0) >= fewest_groups
    suspects = np.flatnonzero(is_common(rates, depths @ silent_cells) & is_shared)
    if not are_too_many(len(suspects), len(rates)):
        return

    cohorts, n_features = np.unique(is_silent[:, suspects].T, axis=0, return_counts=True)
    for in_cohort in cohorts[np.argsort(-n_features, kind="stable")[:MOST_COHORTS]]:
        # A padded feature may also be silent in other groups, by chance.
        is_absent = is_silent[in_cohort].all(axis=0) & is_common(rates, depths[in_cohort] @ count[in_cohort])
        absent = suspects[is_absent[suspects]]
        if not are_too_many(len(absent), len(rates)):
            continue
        ratios = _ratios(in_cohort, groups, rates)
        # A sorted type of cell also has markers of its own, which are low in the other runs.
        is_a_type = many_are_low(ratios, len(absent)) or (are_runs and many_are_low(1 / ratios, len(absent)))
        if not is_a_type:
            yield in_cohort, absent, rates[absent]


def _is_judged(groups: GroupSums) -> np.ndarray:
    n_cells = groups.n_values.max(axis=1)
    # Runs differ by a cell.
    return n_cells >= np.clip(np.median(n_cells[n_cells > 0]) - 1, 1, ENOUGH_CELLS)


def is_common(rates: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
    """Mark the features that so many cells of the usual depth wouldn't all lack, by their rates of detection."""
    return (rates > COMMON_SHARE) & (n_cells * -np.log1p(-np.minimum(rates, HIGHEST_RATE)) > MANY_EXPECTED)


def relative_depth(found: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Find how shallow some cells are, from 0 to 1, by their sums in the features that they have, (..., features)."""
    return np.minimum(found.sum(axis=-1) / np.maximum(usual.sum(axis=-1), 1e-300), 1)


def are_too_many(n_absent: int, n_features: int) -> bool:
    """Donors may well lack a few features together: those of the Y chromosome, or of a common deletion."""
    return n_absent >= n_features / 10 or n_absent > 10 + n_features / 200


def many_are_low(ratios: np.ndarray, n_absent: int) -> bool:
    """Say whether the absent features are only the tail of the others, whose means have these ratios to the usual."""
    return len(ratios) > 0 and bool(np.sum(ratios < LOW_RATIO * np.median(ratios)) > MOST_LOW * n_absent)


def _ratios(in_cohort: np.ndarray, groups: GroupSums, rates: np.ndarray) -> np.ndarray:
    """Compare these groups with the rest, in the common features that both have."""
    n_inside = groups.n_values[in_cohort].sum(axis=0)
    n_outside = groups.n_values[~in_cohort].sum(axis=0)
    inside = groups.excess[in_cohort].sum(axis=0)
    outside = groups.excess[~in_cohort].sum(axis=0)
    compared = (n_inside * rates > MANY_EXPECTED) | is_common(rates, n_inside)
    compared &= (inside > 1e-9 * outside) & (outside > 0)
    return (inside * n_outside)[compared] / (outside * n_inside)[compared]
