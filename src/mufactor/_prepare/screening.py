"""Decisions about a modality before any fit: its family, its empty cells, and the features worth fitting."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from .._data.inputs import Aligned
from .._data.moments import Ranges, Spread, Survey, has_positive, survey
from .._model.families import FAMILIES, Family, Likelihood
from .._model.levels import Hierarchy
from .._util.grouping import sum_by
from .._util.messages import listing, logger, warn
from .size_factors import FEWEST_COUNTS

FEWEST_DETECTIONS, FEWEST_DETECTIONS_SHARE = 20, 0.05
VALUES_PER_FACTOR = 5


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
    if (infinite := np.isneginf(found.ranges.minimum) | np.isposinf(found.ranges.maximum)).any():
        features = columns[infinite] if aligned.names is None else aligned.names[columns[infinite]]
        raise ValueError(
            f"Modality {name!r} has infinite values, in {listing(features)}. Set them to NaN, or use log1p."
        )
    blanks = _learn_blanks(found) if learn and not blanks.zeros_are_data else blanks
    blank = np.arange(0) if blanks.zeros_are_data or aligned.screened else _blank_cells(found, blanks.empty_row)
    if len(blank) and len(others := np.setdiff1d(np.arange(aligned.matrix.shape[1]), columns)):
        blank = blank[~has_positive(aligned.source(others), blank)]
    if len(blank):
        logger.info("%s: %d cells have no counts, and are taken to lack this modality.", name, len(blank))
    if len(empty := np.concatenate([blank, *found.all_nan])) == 0:
        return aligned, found.ranges, blanks
    aligned = aligned.without_cells(empty)
    return aligned, survey(aligned.source(columns)).ranges if (aligned.rows >= 0).any() else None, blanks


def _blank_cells(found: Survey, empty_row: np.ndarray | None) -> np.ndarray:
    lowest = [cells for cells, values in found.all_lowest if (values == empty_row).all()]
    return np.unique(np.concatenate([np.arange(0), *found.all_zero, *lowest]))


def _learn_blanks(found: Survey) -> Blanks:
    """Where cells have only a few non-zero values, as with mutations, a row of zeros is an ordinary observation."""
    ranges = found.ranges
    is_scaled = np.median(ranges.at_minimum) > 1 and len(_blank_cells(found._replace(all_zero=[]), ranges.minimum))
    empty_row = ranges.minimum if is_scaled else None
    n_others = max(ranges.count.max() - len(_blank_cells(found, empty_row)), 1)
    detected = (ranges.count - ranges.at_minimum).sum() / n_others
    return Blanks(bool(len(ranges.count) == 1 or detected < min(FEWEST_COUNTS, 0.8 * len(ranges.count))), empty_row)


def requested_family(request: str | Likelihood) -> type[Family] | None:
    """Find the family that was asked for, or `None` for `"auto"`."""
    return FAMILIES.get(request.family if isinstance(request, Likelihood) else request)


def guess_family(name: str, ranges: Ranges, spread: Spread) -> type[Family]:
    """Choose the family that the values call for."""
    if ranges.minimum.min() < 0:
        return FAMILIES["gaussian"]
    if ranges.whole:
        return FAMILIES["bernoulli" if ranges.maximum.max() <= 1 else "negative_binomial"]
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
    if ranges.non_zero.sum() > 0.7 * ranges.count.sum() or judged.sum() < 5:
        return False
    n, share = ranges.non_zero[judged], (ranges.non_zero / spread.count)[judged]
    mean, square = spread.mean[judged] / share, (spread.variance + spread.mean**2)[judged] / share
    sd = np.sqrt(np.maximum(square - mean**2, 1e-12 * square))
    skewness = (ranges.cubes[judged] / n - 3 * mean * sd**2 - mean**3) / sd**3
    return bool(np.average((skewness > 2) & (sd > 0.6 * mean), weights=n) > 0.05)


def informative_features(name: str, family: type[Family], ranges: Ranges, spread: Spread, n_factors: int) -> np.ndarray:
    """Say which features can be fitted. One that few cells express or measure would get a factor of its own."""
    fewest_values = min(VALUES_PER_FACTOR * (n_factors + 1), ranges.count.max() / 2)
    detected = family.n_detected(ranges)
    fewest = np.minimum(FEWEST_DETECTIONS, np.ceil(FEWEST_DETECTIONS_SHARE * ranges.count))
    reasons = {
        "constant or never measured": ~(ranges.maximum > ranges.minimum),
        f"measured in fewer than {np.ceil(fewest_values):.0f} cells": ranges.count < fewest_values,
        f"detected in fewer than {fewest.max():.0f} cells": detected < fewest,
        "constant within each donor or sample": spread.within_variance <= 1e-10 * spread.variance,
    }
    kept = np.ones(len(detected), dtype=bool)
    for reason, dropped in reasons.items():
        if n_dropped := int((kept & dropped).sum()):
            logger.info("%s: leaving out %d features that are %s.", name, n_dropped, reason)
        kept &= ~dropped
    return kept


def duplicates(sketches: np.ndarray, n_cells: int) -> np.ndarray:
    """Say which features repeat an earlier one, up to units. The pair would get a factor and no noise."""
    repeated = np.zeros(len(sketches), dtype=bool)
    if n_cells < 10 or len(sketches) < 2:
        return repeated
    sketches = sketches * np.sign(sketches[:, :1])
    # Sorting by the first coordinate rules out nearly all features at no cost.
    order, radius = np.argsort(sketches[:, 0]), 0.03
    close = np.diff(sketches[order, 0]) < radius
    suspects = np.sort(order[np.r_[close, False] | np.r_[False, close]])
    repeated[suspects[KDTree(sketches[suspects]).query_pairs(radius, output_type="ndarray")[:, 1]]] = True
    if repeated.any():
        logger.info("Leaving out %d features that duplicate another.", repeated.sum())
    return repeated


def warn_of_padding(name: str, names: np.ndarray, ranges: Ranges, spread: Spread, hierarchy: Hierarchy) -> None:
    """Warn of features that whole donors lack though they are common in the rest, as after an outer join."""
    if not hierarchy.has_donors:
        return
    excess, count = (
        sum_by(hierarchy.donor_of_sample, values, hierarchy.n_donors)
        for values in (spread.sample_excess, spread.sample_count)
    )
    silent = np.abs(excess) <= 1e-9 * np.sqrt(spread.variance) * count
    n_silent = (silent * count).sum(axis=0)
    rate = (ranges.count - ranges.at_minimum) / np.maximum(ranges.count - n_silent, 1)
    padded = (rate > 0.2) & ((silent * count).max(axis=0) * rate > 20)
    # A few such genes are ordinary: those of the sex chromosomes, and common deletions.
    if padded.sum() > min(10, 0.02 * len(padded)):
        warn(
            f"{name}: {padded.sum()} features, such as {listing(names[padded], 3)}, are zero in every cell of "
            "some donors and common in the rest. If cohorts were joined with join='outer', keep their common "
            "features, or set the unmeasured values to NaN.",
        )
