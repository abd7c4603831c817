"""The donors, samples and batches that a mixture's effects and proportions belong to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._util.grouping import cross
from .._util.labels import complete_labels


@dataclass(frozen=True)
class Labels:
    """For U units, and L levels in F columns. A level is one donor or one batch."""

    columns: list[str]
    """`"groups"`, `"samples"` and the batches' names, less any with one label in all or one for each cell."""
    of_units: np.ndarray
    """Each unit's label in each of `columns`, (U, columns)."""
    effect_columns: np.ndarray
    """The places in `columns` of those that have effects, which are all but the samples, (F,)."""
    levels: np.ndarray
    """Each unit's levels, (U, F). Their numbers run on from one column to the next."""

    @classmethod
    def read(
        cls, n_cells: int, groups: Any, samples: Any, batches: Any, like: Labels | None = None
    ) -> tuple[Labels, np.ndarray]:
        """Find the units, and each cell's. `like` are the fitted labels, whose columns are then needed."""
        given = _read_columns(n_cells, groups, samples, batches)
        if like is None:
            columns = [name for name, labels in given.items() if 1 < len(labels.categories) < n_cells]
        else:
            columns = list(like.columns)
        for name in columns:
            if name not in given:
                raise ValueError(f"This model was fitted with `{name}`, so it needs `{name}` here too.")

        # With no labels, all cells are one unit.
        codes = [given[name].codes for name in columns] or [np.zeros(n_cells, np.intp)]
        units = cross(*codes)
        n_units = len(units.first_row)
        of_units = np.empty((n_units, len(columns)), dtype=object)
        for place, name in enumerate(columns):
            of_units[:, place] = given[name][units.first_row]

        effect_columns = np.flatnonzero([name != "samples" for name in columns])
        levels = np.empty((n_units, len(effect_columns)), np.intp)
        first_level = 0
        for effect, place in enumerate(effect_columns.tolist()):
            levels[:, effect] = first_level + codes[place][units.first_row].astype(np.intp)
            first_level += len(given[columns[place]].categories)
        return cls(columns=columns, of_units=of_units, effect_columns=effect_columns, levels=levels), units.of_row

    def of_levels(self) -> list[tuple[str, str]]:
        """Name each level by its column and its label."""
        names = []
        for effect, place in enumerate(self.effect_columns):
            _, first_units = np.unique(self.levels[:, effect], return_index=True)
            for label in self.of_units[first_units, place]:
                names.append((self.columns[place], label))
        return names

    def find(self, other: Labels, *, reuse: bool) -> tuple[np.ndarray, np.ndarray]:
        """Find the other's levels and units among these, or -1. Without `reuse`, all that have a label are new."""
        known_levels = []
        known_units = []
        if reuse or not self.columns:
            known_levels = self.of_levels()
            known_units = self._unit_names()
        return _places(other.of_levels(), known_levels), _places(other._unit_names(), known_units)

    def _unit_names(self) -> list[tuple[str, ...]]:
        return [tuple(row) for row in self.of_units]


def take_known(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Take rows, with zeros for a place of -1."""
    zeros = np.zeros((1, *values.shape[1:]), values.dtype)
    return np.concatenate([values, zeros])[places]


def _read_columns(n_cells: int, groups: Any, samples: Any, batches: Any) -> dict[str, pd.Categorical]:
    """Check each column that was given, and name it as the messages do."""
    given = {"groups": groups, "samples": samples}
    if batches is not None:
        for name, column in pd.DataFrame(batches).items():
            given[f"batches[{name!r}]"] = column
    columns = {}
    for name, column in given.items():
        if column is not None:
            columns[name] = complete_labels(column, n_cells, f"label in `{name}`")
    return columns


def _places(wanted: list[Any], known: list[Any]) -> np.ndarray:
    place_of = {name: place for place, name in enumerate(known)}
    return np.array([place_of.get(name, -1) for name in wanted], dtype=np.intp)
