"""The donors, samples and batches that a mixture's effects and proportions belong to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._util.labels import complete_labels


@dataclass(frozen=True)
class Labels:
    """For U units, and L levels in F columns."""

    columns: list[str]
    """`"groups"`, `"samples"` and the batches' names, less any with one label in all or one for each cell."""
    of_units: np.ndarray
    """Each unit's label in each of `columns`."""
    effect_columns: np.ndarray
    """The F columns that have effects: all but the samples."""
    levels: np.ndarray
    """(U, F)."""

    @classmethod
    def read(
        cls, n_cells: int, groups: Any, samples: Any, batches: Any, like: Labels | None = None
    ) -> tuple[Labels, np.ndarray]:
        """Find the units, and each cell's. `like` are the fitted labels, whose columns are then needed."""
        given = {"groups": groups, "samples": samples}
        given |= {} if batches is None else {f"batches[{name!r}]": own for name, own in pd.DataFrame(batches).items()}
        labels = {
            name: complete_labels(own, n_cells, f"label in `{name}`") for name, own in given.items() if own is not None
        }
        if like is None:
            labels = {name: own for name, own in labels.items() if 1 < len(own.categories) < n_cells}
        else:
            for name in (name for name in like.columns if name not in labels):
                raise ValueError(f"This model was fitted with `{name}`, so it needs `{name}` here too.")
            labels = {name: labels[name] for name in like.columns}
        unit, first = np.zeros(n_cells, np.intp), np.zeros(1, np.intp)
        for own in labels.values():
            _, first, unit = np.unique(unit * len(own.categories) + own.codes, return_index=True, return_inverse=True)
        of_units, levels = np.empty((len(first), len(labels)), dtype=object), np.empty((len(first), 0), np.intp)
        for column, (name, own) in enumerate(labels.items()):
            of_units[:, column] = own[first]
            if name != "samples":
                levels = np.column_stack([levels, levels.max(initial=-1) + 1 + own.codes[first].astype(np.intp)])
        return cls(list(labels), of_units, np.flatnonzero([name != "samples" for name in labels]), levels), unit

    def of_levels(self) -> list[tuple[str, str]]:
        """Name each level by its column and its label."""
        first = np.unique(self.levels, return_index=True)[1]
        units, columns = np.divmod(first, max(self.levels.shape[1], 1))
        return [
            (self.columns[c], self.of_units[u, c]) for u, c in zip(units, self.effect_columns[columns], strict=True)
        ]

    def find(self, other: Labels, *, reuse: bool) -> tuple[np.ndarray, np.ndarray]:
        """Find the other's levels and units among these, or -1. Without `reuse`, all that have a label are new."""

        def places(own: list[Any], wanted: list[Any]) -> np.ndarray:
            place = {name: index for index, name in enumerate(own)} if reuse or not self.columns else {}
            return np.array([place.get(name, -1) for name in wanted], dtype=np.intp)

        units = ([tuple(row) for row in labels.of_units] for labels in (self, other))
        return places(self.of_levels(), other.of_levels()), places(*units)


def take_known(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Take rows, with zeros for a place of -1."""
    return np.concatenate([values, np.zeros((1, *values.shape[1:]), values.dtype)])[places]
