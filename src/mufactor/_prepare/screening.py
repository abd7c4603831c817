"""Decisions about a modality before any fit: its family, its empty cells, and the features worth fitting."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from .._data.inputs import Aligned
from .._data.moments import Ranges, Spread, Survey, has_positive, survey
from .._model.families import FAMILIES, Family, Likelihood
from .._model.levels import Hierarchy
from .._util.grouping import sum_by
from .._util.messages import listing, logger, warn
from .size_factors import FEWEST_COUNTS, binary_data_have_depth

# A feature is fitted if it is detected in this many cells, or in this share of those that measure it.
FEWEST_DETECTIONS = 20
FEWEST_DETECTIONS_SHARE = 0.05
VALUES_PER_FACTOR = 5
"""How many values a feature needs for each of its slopes."""

MOSTLY_DETECTED = 0.8
"""Where cells have this share of the features, a row of zeros stands out, however few features there are."""

# Sparse values aren't on a log scale if enough of them are in features that are both skewed and widely spread.
DENSEST_SPARSE = 0.7
FEWEST_JUDGED_FEATURES = 5
HIGH_SKEWNESS = 2
HIGH_VARIATION = 0.6
LARGEST_SKEWED_SHARE = 0.05

DUPLICATE_DISTANCE = 0.03
"""Between the sketches of two features."""
SEARCHED_COORDINATES = 3
FEWEST_CELLS_FOR_DUPLICATES = 10

# A feature is padded if it is common, and yet has no detection in a donor in which many were expected.
COMMON_RATE = 0.2
MANY_EXPECTED = 20
# A few such genes are ordinary: those of the sex chromosomes, and common deletions.
MOST_PADDED = 10
MOST_PADDED_SHARE = 0.02


class Blanks(NamedTuple):
    """What a cell without counts looks like, and whether it means anything."""

    zeros_are_data: bool
    empty_row: np.ndarray | None = None
    """Every feature's minimum, where scaling has made that of such cells."""


def drop_empty_cells(
    name: str, aligned: Aligned, columns: np.ndarray, blanks: Blanks, learn: bool
) -> tuple[Aligned, Ranges | None, Blanks]:
    """Mark the cells that are all NaN or have no counts as lacking the modality, and find the others' ranges.

    With `learn`, `blanks` is completed from these data.
    """
    if not (aligned.rows >= 0).any() or len(columns) == 0:
        return aligned.without_cells(np.arange(len(aligned.rows))), None, blanks
    found = survey(aligned.source(columns), blanks.empty_row)
    _refuse_infinite(name, aligned, columns, found.ranges)
    if learn and not blanks.zeros_are_data:
        blanks = _learn_blanks(found)

    blank = np.arange(0)
    if not blanks.zeros_are_data and not aligned.screened:
        blank = _blank_in_all_columns(aligned, columns, _blank_cells(found, blanks.empty_row))
    if len(blank):
        logger.info("%s: %d cells have no counts, and are taken to lack this modality.", name, len(blank))
    empty = np.concatenate([blank, *found.all_nan])
    if len(empty) == 0:
        return aligned, found.ranges, blanks

    aligned = aligned.without_cells(empty)
    if not (aligned.rows >= 0).any():
        return aligned, None, blanks
    return aligned, survey(aligned.source(columns)).ranges, blanks


def _refuse_infinite(name: str, aligned: Aligned, columns: np.ndarray, ranges: Ranges) -> None:
    infinite = columns[np.isneginf(ranges.minimum) | np.isposinf(ranges.maximum)]
    if len(infinite):
        features = infinite if aligned.names is None else aligned.names[infinite]
        raise ValueError(
            f"Modality {name!r} has infinite values, in {listing(features)}. Set them to NaN, or use log1p."
        )


def _blank_cells(found: Survey, empty_row: np.ndarray | None) -> np.ndarray:
    """Find the cells that are all zero, or equal to `empty_row`, in the surveyed columns."""
    return np.union1d(np.concatenate(found.all_zero), _cells_equal_to(found, empty_row))


def _cells_equal_to(found: Survey, row: np.ndarray | None) -> np.ndarray:
    equal = [np.arange(0)]
    for cells, lowest in found.all_lowest:
        if row is not None and (lowest == row).all():
            equal.append(cells)
    return np.concatenate(equal)


def _blank_in_all_columns(aligned: Aligned, columns: np.ndarray, blank: np.ndarray) -> np.ndarray:
    """Of the cells that are blank in `columns`, keep those that have no counts in the other columns either."""
    if len(blank) == 0:
        return blank
    other_columns = np.setdiff1d(np.arange(aligned.matrix.shape[1]), columns)
    if len(other_columns) == 0:
        return blank
    return blank[~has_positive(aligned.source(other_columns), blank)]


def _learn_blanks(found: Survey) -> Blanks:
    """Where cells have only a few non-zero values, as with mutations, a row of zeros is an ordinary observation."""
    ranges = found.ranges
    n_features = len(ranges.count)
    # Scaling turns each feature's zeros into its minimum, which many cells then share.
    is_scaled = np.median(ranges.at_minimum) > 1 and len(_cells_equal_to(found, ranges.minimum)) > 0
    empty_row = ranges.minimum if is_scaled else None

    n_other_cells = max(ranges.count.max() - len(_blank_cells(found, empty_row)), 1)
    detected_per_cell = (ranges.count - ranges.at_minimum).sum() / n_other_cells
    has_few = detected_per_cell < min(FEWEST_COUNTS, MOSTLY_DETECTED * n_features)
    return Blanks(zeros_are_data=bool(n_features == 1 or has_few), empty_row=empty_row)


def requested_family(request: str | Likelihood) -> type[Family] | None:
    """Find the family that was asked for, or `None` for `"auto"`."""
    return FAMILIES.get(request.family if isinstance(request, Likelihood) else request)


def guess_family(name: str, ranges: Ranges, spread: Spread, aligned: Aligned, given_sizes: Any) -> type[Family]:
    """Choose the family that the values call for."""
    if ranges.minimum.min() < 0:
        return FAMILIES["gaussian"]
    if ranges.whole and ranges.maximum.max() <= 1:
        ones_per_cell = ranges.non_zero.sum() / ranges.count.max()
        has_depth = binary_data_have_depth(aligned.matrix.shape[1], ones_per_cell, given_sizes)
        return FAMILIES["cloglog" if has_depth else "bernoulli"]
    if ranges.whole:
        return FAMILIES["negative_binomial"]
    if _too_skewed(ranges, spread):
        raise ValueError(
            f"Modality {name!r} is sparse, fractional and too skewed to be on a log scale. If it is normalised, apply "
            "`sc.pp.log1p`, or pass likelihood='gaussian' to fit it as it is. If it holds corrected counts, as from "
            "SoupX or alevin, pass likelihood='negative_binomial'."
        )
    return FAMILIES["gaussian"]


def _too_skewed(ranges: Ranges, spread: Spread) -> bool:
    """Judge by the shape of each feature's non-zero values, which no change of units alters."""
    judged = (ranges.non_zero >= FEWEST_DETECTIONS) & (ranges.minimum == 0)
    is_dense = ranges.non_zero.sum() > DENSEST_SPARSE * ranges.count.sum()
    if is_dense or judged.sum() < FEWEST_JUDGED_FEATURES:
        return False
    # Zeros add nothing to a sum of powers, so the moments without them follow from those with them.
    n_non_zero = ranges.non_zero[judged]
    share = n_non_zero / spread.count[judged]
    mean = spread.mean[judged] / share
    mean_square = (spread.variance + spread.mean**2)[judged] / share
    mean_cube = ranges.cubes[judged] / n_non_zero
    sd = np.sqrt(np.maximum(mean_square - mean**2, 1e-12 * mean_square))
    skewness = (mean_cube - 3 * mean * sd**2 - mean**3) / sd**3

    is_skewed = (skewness > HIGH_SKEWNESS) & (sd > HIGH_VARIATION * mean)
    return bool(np.average(is_skewed, weights=n_non_zero) > LARGEST_SKEWED_SHARE)


def informative_features(name: str, family: type[Family], ranges: Ranges, spread: Spread, n_factors: int) -> np.ndarray:
    """Say which features can be fitted. One that few cells express or measure would get a factor of its own."""
    fewest_values = min(VALUES_PER_FACTOR * (n_factors + 1), ranges.count.max() / 2)
    fewest_detections = np.minimum(FEWEST_DETECTIONS, np.ceil(FEWEST_DETECTIONS_SHARE * ranges.count))
    reasons = {
        "constant or never measured": ~(ranges.maximum > ranges.minimum),
        f"measured in fewer than {np.ceil(fewest_values):.0f} cells": ranges.count < fewest_values,
        f"detected in fewer than {fewest_detections.max():.0f} cells": family.n_detected(ranges) < fewest_detections,
        "constant within each donor or sample": spread.within_variance <= 1e-10 * spread.variance,
    }
    kept = np.ones(len(ranges.count), dtype=bool)
    for reason, dropped in reasons.items():
        n_dropped = int((kept & dropped).sum())
        if n_dropped:
            logger.info("%s: leaving out %d features that are %s.", name, n_dropped, reason)
        kept &= ~dropped
    return kept


def duplicates(sketches: np.ndarray, n_cells: int) -> np.ndarray:
    """Say which features repeat an earlier one, up to units. The pair would get a factor and no noise.

    `sketches` are those of `Spread`, (features, 8).
    """
    repeated = np.zeros(len(sketches), dtype=bool)
    if n_cells < FEWEST_CELLS_FOR_DUPLICATES or len(sketches) < 2:
        return repeated
    sketches = sketches * np.sign(sketches[:, :1])

    # In a few dimensions the tree finds its candidates much sooner, and they are still few.
    tree = KDTree(sketches[:, :SEARCHED_COORDINATES], balanced_tree=False)
    earlier, later = tree.query_pairs(DUPLICATE_DISTANCE, output_type="ndarray").T
    distances = np.linalg.norm(sketches[earlier] - sketches[later], axis=1)
    repeated[later[distances <= DUPLICATE_DISTANCE]] = True
    if repeated.any():
        logger.info("Leaving out %d features that duplicate another.", repeated.sum())
    return repeated


def warn_of_padding(name: str, names: np.ndarray, ranges: Ranges, spread: Spread, hierarchy: Hierarchy) -> None:
    """Warn of features that whole donors lack though they are common in the rest, as after an outer join."""
    if not hierarchy.has_donors:
        return
    donor_excess = sum_by(hierarchy.donor_of_sample, spread.sample_excess, hierarchy.n_donors)
    donor_count = sum_by(hierarchy.donor_of_sample, spread.sample_count, hierarchy.n_donors)
    is_silent = np.abs(donor_excess) <= 1e-9 * np.sqrt(spread.variance) * donor_count
    silent_cells = np.where(is_silent, donor_count, 0)

    n_detected = ranges.count - ranges.at_minimum
    rate_elsewhere = n_detected / np.maximum(ranges.count - silent_cells.sum(axis=0), 1)
    n_expected = silent_cells.max(axis=0) * rate_elsewhere
    padded = (rate_elsewhere > COMMON_RATE) & (n_expected > MANY_EXPECTED)
    if padded.sum() > min(MOST_PADDED, MOST_PADDED_SHARE * len(padded)):
        warn(
            f"{name}: {padded.sum()} features, such as {listing(names[padded], limit=3)}, are zero in every cell of "
            "some donors and common in the rest. If cohorts were joined with join='outer', keep their common "
            "features, or set the unmeasured values to NaN.",
        )
