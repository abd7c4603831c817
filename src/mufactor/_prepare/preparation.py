"""How the fitted values were prepared, as far as they show it. A query is held against this."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .._data.inputs import Aligned
from .._data.normalisation import Probe
from .._model.problem import Problem
from .schema import Schema

FLOOR_SHARE = 0.1
"""A minimum that this share of the cells have is a floor, as zero counts are."""
FEWEST_AT_FLOOR = 5


class Preparation(NamedTuple):
    """One modality's. Zero and an empty array mean unknown."""

    whole_share: float
    """Of the values that aren't zero."""
    log_base: float = 0.0
    """1 for normalised counts that weren't logged."""
    target_sum: float = 0.0
    """Infinite for logged counts that weren't normalised."""
    means: np.ndarray = np.zeros(0)
    """Each input feature's mean in a few cells, with the logarithm undone, if they may be normalised counts."""
    total_range: np.ndarray = np.zeros(0)
    """The least and the greatest of those cells' totals, over their mean."""
    floors: np.ndarray = np.zeros(0)
    """Each fitted feature's minimum if many cells have it, and otherwise minus infinity."""
    detection_rates: np.ndarray = np.zeros(0)
    """The share of each fitted feature's values that aren't zero."""


def learn_preparations(schema: Schema, inputs: Mapping[str, Aligned], problem: Problem) -> list[Preparation]:
    """Describe each fitted modality, from its ranges and a few of its cells."""
    preparations = []
    for fitted, modality in zip(schema.modalities, problem.modalities, strict=True):
        ranges = modality.ranges
        assert ranges is not None
        preparation = Preparation(ranges.whole_share, detection_rates=ranges.non_zero / ranges.count)
        if not ranges.nearly_whole and ranges.minimum.min() >= 0:
            probe = Probe.sample(inputs[fitted.name])
            preparation = preparation._replace(log_base=probe.log_base, target_sum=probe.target_sum)
            if probe.may_be_normalised and not modality.has_gaps:
                values = probe.unlogged(probe.log_base)
                totals = values.sum(axis=1)
                total_range = np.array([totals.min(), totals.max()]) / totals.mean()
                preparation = preparation._replace(means=values.mean(axis=0), total_range=total_range)
        has_floor = ranges.at_minimum >= np.maximum(FLOOR_SHARE * ranges.count, FEWEST_AT_FLOOR)
        # A scale of whole numbers may have lower levels, and a family with settings has its own account of limits.
        if has_floor.any() and not ranges.nearly_whole and not fitted.settings:
            preparation = preparation._replace(floors=np.where(has_floor, ranges.minimum, -np.inf))
        preparations.append(preparation)
    return preparations
