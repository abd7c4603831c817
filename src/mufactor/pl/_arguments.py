"""Read and check the arguments that many plots take."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._util.messages import unknown

Factors: TypeAlias = str | int | Iterable[str | int] | None


def one_or_several(value: Any) -> list[Any]:
    """Accept one name or number, or several."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    return list(value)


def pick_factors(names: Sequence[str], factors: Factors, default: int | None = None) -> list[int]:
    """Find factors by name, where `3` stands for `"Factor3"`. `None` is the first `default`, or all."""
    if factors is None:
        return list(range(len(names)))[:default]
    chosen = []
    for factor in one_or_several(factors):
        name = factor if isinstance(factor, str) else f"Factor{factor}"
        if name not in names:
            raise KeyError(unknown("factor", name, names))
        if names.index(name) not in chosen:
            chosen.append(names.index(name))
    if not chosen:
        raise ValueError("`factors` is empty. Name at least one factor.")
    return chosen


def check_positive(**counts: Any) -> None:
    """Refuse a count that isn't a whole number above zero."""
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"`{name}` must be a whole number of at least 1, not {count!r}.")
