"""Which features of a modality are worth fitting. It doesn't depend on the number of factors."""

from __future__ import annotations

import numpy as np

from .._data.inputs import Aligned
from .._data.moments import Ranges, Spread, farthest_values, shares_of_variance
from .._model.families import Family

# A feature is fitted if it is detected in this many cells, or in this share of those that measure it.
FEWEST_DETECTIONS = 20
FEWEST_DETECTIONS_SHARE = 0.05
LEAST_REMAINING_VARIANCE = 0.05
"""The share of a feature's variance that must remain without its few farthest values."""
FEWEST_VALUES = 30
"""A feature with gaps needs this many values, or half as many as the best measured."""
FEW_REPEATS = 0.25
"""Where a smaller share of a feature's values repeat a sample, they don't tell its spread."""

CONSTANT_WITHIN = "constant within each donor or sample"


def cell_variance(spread: Spread) -> np.ndarray:
    """Find each feature's variance within samples, or overall if most samples measured it only once."""
    is_repeated = spread.n_repeats >= FEW_REPEATS * spread.count
    return np.where(is_repeated & ~_is_constant_within(spread), spread.within_variance, spread.variance)


def uninformative_features(
    name: str, family: type[Family], aligned: Aligned, columns: np.ndarray, ranges: Ranges, spread: Spread
) -> dict[str, np.ndarray]:
    """Mark the columns that can't be fitted, each under its first reason.

    One that few cells express or measure would get a factor of its own.
    """
    fewest_values = min(FEWEST_VALUES, ranges.count.max() / 2)
    fewest_detections = np.minimum(FEWEST_DETECTIONS, np.ceil(FEWEST_DETECTIONS_SHARE * ranges.count)).astype(int)
    is_rare = family.n_detected(ranges) < fewest_detections
    is_held = np.zeros(len(columns), dtype=bool)
    # Other families allow for far values.
    if family.is_conjugate:
        is_held = _held_by_few(aligned, columns, ranges, spread, n_few=fewest_detections - 1)
        if is_held.mean() > 0.5:
            _refuse_wild_cells(name, aligned, columns, spread, is_held, n_few=fewest_detections.max() - 1)
    reasons = {
        "constant or never measured": ~(ranges.maximum > ranges.minimum),
        f"measured in fewer than {np.ceil(fewest_values):.0f} cells": ranges.count < fewest_values,
        f"detected in fewer than {fewest_detections.max()} cells": is_rare,
        f"nearly constant but for fewer than {fewest_detections.max()} far values": is_held,
        CONSTANT_WITHIN: _is_constant_within(spread) & (spread.n_repeats > 0),
    }
    is_explained = np.zeros(len(columns), dtype=bool)
    for is_dropped in reasons.values():
        is_dropped &= ~is_explained
        is_explained |= is_dropped
    return reasons


def _is_constant_within(spread: Spread) -> np.ndarray:
    return spread.within_variance <= 1e-10 * spread.variance


def _held_by_few(
    aligned: Aligned, columns: np.ndarray, ranges: Ranges, spread: Spread, n_few: np.ndarray
) -> np.ndarray:
    """Mark the features that hardly vary beside `n_few` of their values.

    That finds rare genes whose zeros are no longer tied, as after `sc.pp.regress_out`, and rare signed values.
    """
    squares = spread.count * spread.variance
    farthest = np.where(ranges.count > 0, np.maximum(ranges.maximum - spread.mean, spread.mean - ranges.minimum), 0)
    # Only a feature with a very far value can be such. Where most are tied at the minimum, they have been counted.
    is_suspect = n_few * farthest**2 > (1 - 2 * LEAST_REMAINING_VARIANCE) * squares
    suspects = np.flatnonzero(is_suspect & (ranges.at_minimum < ranges.count / 2))
    is_held = np.zeros(len(columns), dtype=bool)
    if len(suspects) == 0:
        return is_held

    deviations = farthest_values(aligned.source(columns[suspects]), spread.mean[suspects], n_few.max())
    deviations *= np.arange(len(deviations))[:, None] < n_few[suspects]
    # The other values have a mean of their own.
    n_others = (spread.count - n_few)[suspects]
    remaining = squares[suspects] - (deviations**2).sum(axis=0) - deviations.sum(axis=0) ** 2 / n_others
    is_held[suspects] = remaining < LEAST_REMAINING_VARIANCE * squares[suspects]
    return is_held


def _refuse_wild_cells(
    name: str, aligned: Aligned, columns: np.ndarray, spread: Spread, is_held: np.ndarray, n_few: int
) -> None:
    """Rare genes are each held by other cells. Where the same few hold most features, those cells are at fault."""
    squares = spread.count * spread.variance
    shares = shares_of_variance(aligned.source(columns[is_held]), spread.mean[is_held], squares[is_held])
    if np.sort(shares)[-n_few:].sum() > 1 - 2 * LEAST_REMAINING_VARIANCE:
        raise ValueError(
            f"A few cells hold nearly all the variance of most features of modality {name!r}, above all the one at "
            f"position {np.flatnonzero(aligned.rows >= 0)[shares.argmax()]}. Remove them, set their values to NaN, or "
            "pass likelihood='student_t'."
        )
