"""How the fitted values were prepared, as far as they show it. A query is held against this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .fields import Fields, numbered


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


def write_preparations(preparations: Sequence[Preparation]) -> dict[str, Any]:
    return numbered(preparation._asdict() for preparation in preparations)


def read_preparations(source: Fields) -> list[Preparation]:
    return [
        Preparation(
            whole_share=fields.number("whole_share", least=0),
            log_base=fields.number("log_base", least=0),
            target_sum=float(fields.array("target_sum", "", finite=False)),
            means=fields.array("means", "*"),
            total_range=fields.array("total_range", "*"),
            floors=fields.array("floors", "*", finite=False),
        )
        for fields in source.groups("preparations", "M")
    ]
