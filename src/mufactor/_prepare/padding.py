"""Features that a cohort didn't measure, and that `anndata.concat(join="outer")` filled with zeros.

Fitted as data, such zeros make the cohorts differ in every factor. Donors have real zeros too, so padding must show
three signs: many features are zero in just the same donors, hardly any are merely low there, and all cells of the other
donors have some of them.
"""

from __future__ import annotations

import numpy as np

from .._data.inputs import Aligned
from .._data.moments import Ranges, Spread, count_above
from .._model.families import Family
from .._model.levels import Hierarchy
from .._util.grouping import sum_by
from .blanks import is_a_scale
from .size_factors import Depth

MANY_EXPECTED = 20
"""A feature isn't absent by chance from cells in which so many detections were expected."""
COMMON_SHARE = 0.05
"""Of the other donors' cells. Cohorts drop rarer genes for having hardly any counts, so those zeros are right."""
ENOUGH_CELLS = 20
"""Donors with fewer, and with fewer than the typical donor, lack features by chance."""
LOW_RATIO = 0.25
"""A feature is low in some donors if it has less than this of the mean that it has elsewhere, after depth."""
MOST_LOW = 0.5
"""For each absent feature. Between cell lines or tissues, many more features are low than absent."""
MOST_CELLS_WITHOUT = 0.1
"""If a larger share of the other donors' cells lack all the features too, they mark a type of cell."""


def may_be_padded(family: Family | type[Family], depth: Depth, ranges: Ranges) -> bool:
    """Rule out genotypes and copy numbers, which donors do lack, and values with a limit of detection."""
    return not (family.zeros_are_data or (depth.method == "none" and is_a_scale(ranges)))


def find_padding(
    aligned: Aligned, columns: np.ndarray, ranges: Ranges, spread: Spread, hierarchy: Hierarchy
) -> np.ndarray:
    """Find the columns that look padded in one cohort, if there are any."""
    excess = sum_by(hierarchy.donor_of_sample, spread.sample_excess, hierarchy.n_donors)
    count = sum_by(hierarchy.donor_of_sample, spread.sample_count, hierarchy.n_donors)
    # Scaling turns the zeros into a negative minimum.
    is_silent = (np.abs(excess) <= 1e-9 * np.sqrt(spread.variance) * count) & (count > 0) & (ranges.minimum <= 0)
    n_cells = count.max(axis=1)
    is_judged = n_cells >= min(ENOUGH_CELLS, np.median(n_cells[n_cells > 0]))
    is_silent &= is_judged[:, None]

    silent_cells = count * is_silent
    rate = (ranges.count - ranges.at_minimum) / np.maximum(ranges.count - silent_cells.sum(axis=0), 1)
    depths = relative_depth(excess, usual=(count - silent_cells) * excess.sum(axis=0) / spread.count)
    n_expected = depths @ silent_cells * rate
    # A feature that only one of several donors has is that donor's own, as the markers of a cell line are.
    is_shared = (is_judged[:, None] & ~is_silent).sum(axis=0) >= min(2, is_judged.sum() - 1)
    suspects = np.flatnonzero((n_expected > MANY_EXPECTED) & (rate > COMMON_SHARE) & is_shared)

    cohorts, cohort_of_suspect, n_absent = np.unique(
        is_silent[:, suspects].T, axis=0, return_inverse=True, return_counts=True
    )
    for index in np.flatnonzero(n_absent > most_absent(len(columns))):
        in_cohort = cohorts[index]
        if many_are_low(_ratios_of_means(in_cohort, excess, count, ranges), n_absent[index]):
            continue
        absent = suspects[cohort_of_suspect.ravel() == index]
        is_other = (is_judged & ~in_cohort)[hierarchy.donor_of_sample[hierarchy.sample_of_cell]]
        other_cells = np.flatnonzero(is_other & (aligned.rows >= 0))
        n_detected = count_above(aligned.source(columns[absent]), other_cells, ranges.minimum[absent])
        if np.mean(n_detected == 0) <= MOST_CELLS_WITHOUT:
            return columns[absent]
    return columns[:0]


def relative_depth(found: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Find how shallow some cells are, from 0 to 1, by their sums in the features that they have, (..., features)."""
    return np.minimum(found.sum(axis=-1) / np.maximum(usual.sum(axis=-1), 1e-300), 1)


def most_absent(n_features: int) -> float:
    """Find how many features donors may well lack together: those of the Y chromosome, or of a common deletion."""
    return max(2, min(n_features / 10, 10 + n_features / 200))


def many_are_low(ratios: np.ndarray, n_absent: int) -> bool:
    """Say whether the absent features are only the tail of the others, whose means have these ratios to the usual."""
    return len(ratios) > 0 and bool(np.sum(ratios < LOW_RATIO * np.median(ratios)) > MOST_LOW * n_absent)


def _ratios_of_means(in_cohort: np.ndarray, excess: np.ndarray, count: np.ndarray, ranges: Ranges) -> np.ndarray:
    """Compare these donors with the rest, in the common features that both have. The sums are (donors, features)."""
    n_inside = count[in_cohort].sum(axis=0)
    n_outside = np.maximum(ranges.count - n_inside, 1)
    inside = excess[in_cohort].sum(axis=0)
    outside = excess[~in_cohort].sum(axis=0)
    n_expected = n_inside * (ranges.count - ranges.at_minimum) / n_outside
    compared = (n_expected > MANY_EXPECTED) & (inside > 1e-9 * outside) & (outside > 0)
    return (inside * n_outside)[compared] / (outside * n_inside)[compared]
