"""Turn the feature names in programs and residual links into positions among the fitted features."""

from __future__ import annotations

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from .labels import listing, unknown
from .schema import Schema

logger = logging.getLogger("mufactor")


def as_sets(programs: Any) -> dict[str, list[Any]]:
    """Accept a mapping, or decoupler's table with `source` and `target` columns."""
    if isinstance(programs, pd.DataFrame) and {"source", "target"} <= set(programs):
        programs = {name: rows["target"] for name, rows in programs.groupby("source", sort=False, observed=True)}
    if programs is not None and (
        not isinstance(programs, Mapping) or any(isinstance(v, str) for v in programs.values())
    ):
        raise ValueError("`programs` must map names to lists of features, or be a table with 'source' and 'target'.")
    return {str(name): [_plain(feature) for feature in features] for name, features in (programs or {}).items()}


def as_pairs(links: Iterable[Any] | None) -> list[list[Any]]:
    pairs = [
        [link] if isinstance(link, str) else [_plain(feature) for feature in link]
        for link in (() if links is None else links)
    ]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("`residual_links` must be a list of pairs of features, such as [('rna:CD4', 'adt:CD4')].")
    return pairs


def _plain(feature: Any) -> int | str:
    return int(feature) if isinstance(feature, Integral) else str(feature)


class FeatureIndex:
    """Finds features by name, by `"modality:name"`, or by their position among all features."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.places = schema, defaultdict(list)
        named = ((modality.name, name) for modality in schema.modalities for name in modality.names)
        for place, (modality, name) in enumerate(named):
            bare = name.removeprefix(f"{modality}:")
            for key in (place, bare, f"{modality}:{bare}"):
                self.places[key].append(place)
        self.position = np.full(place + 1, -1)
        self.position[schema.used] = np.arange(len(schema.used))

    def programs(self, programs: Mapping[str, list[Any]]) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
        """Find each program's fitted features, and those that it has to do without.

        A name that several modalities have means all of those features.
        """
        found, lacking = {}, {}
        for name, features in programs.items():
            hits = {feature: self._fitted(feature) for feature in features}
            found[name] = np.unique(np.concatenate([np.arange(0), *hits.values()]))
            lacking[name] = [str(feature) for feature, positions in hits.items() if len(positions) == 0]
        if reports := [f"{name}: {listing(features, 3)}" for name, features in lacking.items() if features]:
            warnings.warn(
                f"Some features of {len(reports)} programs were not found, or are masked or barely detected. "
                + "; ".join(reports[:5]),
                UserWarning,
                stacklevel=2,
            )
        return found, lacking

    def links(self, pairs: list[list[Any]]) -> list[tuple[int, int]]:
        links = set()
        for pair in pairs:
            first, second = sorted(self._only(feature) for feature in pair)
            if first == second:
                raise ValueError(f"A residual link joins {pair[0]!r} to itself.")
            links.add((first, second))
        return sorted(links)

    def _fitted(self, feature: Any) -> np.ndarray:
        positions = self.position[self.places.get(feature, [])]
        return positions[positions >= 0]

    def _only(self, feature: Any) -> int:
        if feature not in self.places:
            raise KeyError(unknown("feature", feature, self.schema.stacked("names")))
        if len(self.places[feature]) > 1:
            raise ValueError(
                f"Several features are called {feature!r}. Write 'modality:name', or make the names unique."
            )
        if len(positions := self._fitted(feature)) == 0:
            raise ValueError(f"Feature {feature!r} is masked or barely detected, so it can't have a residual link.")
        return int(positions[0])
