"""The forms in which users give programs, and the one form in which a fit keeps them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

FeatureName: TypeAlias = str | int
"""A name, `"modality:name"`, or a position among all features."""
Member: TypeAlias = FeatureName | list[Any]
"""A feature, or `[feature, -1]` for one that falls as its program rises."""


def as_sets(programs: Any) -> dict[str, list[Member]]:
    """Accept a mapping, or decoupler's table with `source`, `target` and perhaps `weight`."""
    if programs is None:
        return {}
    if isinstance(programs, pd.DataFrame) and {"source", "target"} <= set(programs):
        programs = {
            name: zip(rows["target"], rows.get("weight", np.ones(len(rows))), strict=True)
            for name, rows in programs.groupby("source", sort=False, observed=True)
        }
    if isinstance(programs, pd.Series):
        programs = programs.to_dict()
    if not isinstance(programs, Mapping) or any(isinstance(features, str) for features in programs.values()):
        raise ValueError("`programs` must map names to lists of features, or be a table with 'source' and 'target'.")
    return {str(name): [_member(*signed(entry)) for entry in _entries(features)] for name, features in programs.items()}


def signed(entry: Any) -> tuple[FeatureName, int]:
    """Read a feature, or a pair of a feature and its weight, as a name and a sign."""
    if not (isinstance(entry, list | tuple) and len(entry) == 2):
        return plain_name(entry), 1
    feature, weight = entry
    return plain_name(feature), -1 if isinstance(weight, Real) and weight < 0 else 1


def renamed(
    programs: Mapping[str, list[Member]], new_names: Callable[[FeatureName], list[FeatureName]]
) -> dict[str, list[Member]]:
    """Replace each feature with any number of others, which keep its sign."""
    return {
        program: [_member(new_name, sign) for name, sign in map(signed, members) for new_name in new_names(name)]
        for program, members in programs.items()
    }


def plain_name(feature: Any) -> FeatureName:
    return int(feature) if isinstance(feature, Integral) else str(feature)


def _member(name: FeatureName, sign: int) -> Member:
    return name if sign > 0 else [name, sign]


def _entries(features: Iterable[Any]) -> Iterable[Any]:
    """Read flags as the features that they mark, and a Series of weights as those whose weight isn't zero."""
    if isinstance(features, pd.Series) and features.dtype.kind in "biuf":
        if features.dtype.kind in "iu" and features.index.dtype.kind in "iu":
            return features  # It lists positions.
        weights = features.to_numpy(dtype=float, na_value=0)
        return zip(features.index[weights != 0], weights[weights != 0], strict=True)
    if isinstance(features, np.ndarray) and features.dtype.kind == "b":
        return np.flatnonzero(features)
    return features.items() if isinstance(features, Mapping) else features
