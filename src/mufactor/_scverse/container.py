"""One view of an AnnData or a MuData: its modalities, its cells, and their annotations. It changes nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from .._model.inputs import SINGLE
from .._model.labels import as_categorical, listing, unknown

Data: TypeAlias = AnnData | MuData


class Container:
    """Aligns by name, since a MuData's own maps are stale until `update()`. An AnnData is one modality, `"X"`."""

    def __init__(self, data: Data) -> None:
        if not isinstance(data, AnnData | MuData):
            raise TypeError(
                f"Expected an AnnData or a MuData, not {type(data).__name__}. For arrays, use `FactorModel`."
            )
        self.data, self.is_multimodal = data, isinstance(data, MuData)
        self.modalities: dict[str, AnnData] = dict(data.mod) if self.is_multimodal else {SINGLE: data}
        if self.is_multimodal and data.axis == 1:
            raise ValueError("This MuData has axis=1: its parts hold different cells. Join them with `anndata.concat`.")
        if nested := [name for name, modality in self.modalities.items() if isinstance(modality, MuData)]:
            raise ValueError(f"Modality {listing(nested)} is itself a MuData. Put all modalities in one flat MuData.")

    def modality(self, name: str) -> AnnData:
        if name not in self.modalities:
            raise KeyError(unknown("modality", name, self.modalities))
        return self.modalities[name]

    @cached_property
    def cells(self) -> pd.Index:
        """The cells as `update()` would leave them, though perhaps in another order."""
        own, names = self.data.obs_names, [modality.obs_names for modality in self.modalities.values()]
        if all(index.equals(own) for index in names):
            return own
        for name, index in zip(self.modalities, names, strict=True):
            if index.has_duplicates:
                raise ValueError(
                    f"Modality {name!r} repeats cell names, such as {listing(index[index.duplicated()], 2)}, so its "
                    "cells can't be matched with the others'. Make them unique, for example with the sample's name."
                )
        union = names[0].append(names[1:]).unique()
        return own if len(own) == len(union) and union.isin(own).all() else union

    def rows(self, name: str) -> np.ndarray:
        """Find each cell's row in a modality, or -1."""
        index = self.modality(name).obs_names
        return np.arange(len(index)) if index.equals(self.cells) else index.get_indexer(self.cells)

    @cached_property
    def own_rows(self) -> np.ndarray:
        """Each cell's row in the object's own `obs` and `obsm`, or -1."""
        own = self.data.obs_names
        if own.equals(self.cells):
            return np.arange(len(own))
        rows = own.get_indexer(self.cells) if own.is_unique else np.full(len(self.cells), -1)
        for name, modality in self.modalities.items():
            old = np.ravel(self.data.obsmap.get(name, [])).astype(np.intp)
            if (old > 0).sum() == modality.n_obs and not modality.obs_names.isin(own).any():
                # The cells were renamed, so the old map still holds.
                rows[self.cells.get_indexer(modality.obs_names)[old[old > 0] - 1]] = np.flatnonzero(old > 0)
        return rows

    def column(self, key: str, *, prefer: str | None = None, strict: bool = False) -> pd.Series:
        """Find an `obs` column for all cells, wherever it is kept. Cells without a value get a missing one.

        The object's own column wins over its modalities', unless one of them is `prefer`red. With `strict` it must
        group the cells as they do.
        """
        sources = list(self._sources(key))
        if not sources:
            raise KeyError(unknown("obs column", key, self.column_names()))
        named, _, bare = str(key).partition(":")
        if strict and named in self.modalities:
            sources += [source for source in self._sources(bare) if source[0] not in (None, named)]
        (first, column), *others = sorted(sources, key=lambda source: (source[0] != prefer, source[0] is not None))
        for owner, other in others:
            both = (column.notna() & other.notna()).to_numpy()
            decided = first in (None, prefer)
            if (strict or not decided) and not _agree(column[both], other[both], up_to_names=decided):
                places = [f"modality {name!r}" if name else "`.obs`" for name in (first, owner)]
                raise ValueError(
                    f"{places[0]} and {places[1]} disagree on {key!r} for some cells. "
                    f"Correct one, or name the one to use, as in '{owner}:{key}' (in backticks in a formula)."
                )
            column = _fill(column, other)
        return column.set_axis(self.cells).rename(key)

    def table(self, keys: Iterable[str]) -> pd.DataFrame:
        return pd.DataFrame({key: self.column(key).array for key in keys}, index=self.cells)

    def obs(self) -> pd.DataFrame:
        """Copy the object's own `obs`, with the columns that only one of its modalities has."""
        table = self.data.obs.reset_index(drop=True).reindex(self.own_rows).set_axis(self.cells)
        names = Counter(name for modality in self.modalities.values() for name in modality.obs if name not in table)
        return pd.concat([table, self.table(name for name, count in names.items() if count == 1)], axis=1)

    def embeddings(self) -> dict[str, np.ndarray]:
        """Copy the object's own `obsm` arrays whose names start with `X_`."""
        arrays = {name: values for name, values in self.data.obsm.items() if name.startswith("X_")}
        return {
            name: np.asarray(values)[self.own_rows] for name, values in arrays.items() if isinstance(values, np.ndarray)
        }

    def column_names(self) -> list[str]:
        """Name the columns that `column` can find."""
        own = (name for modality in self.modalities.values() for name in modality.obs)
        return list(dict.fromkeys([*self.data.obs, *own]))

    def _sources(self, key: str) -> Iterator[tuple[str | None, pd.Series]]:
        def aligned(values: pd.Series, rows: np.ndarray) -> pd.Series:
            return pd.Series(values.array.take(rows, allow_fill=True))

        named, _, bare = str(key).partition(":")
        if self.is_multimodal and named in self.modalities and bare in self.modalities[named].obs:
            yield named, aligned(self.modalities[named].obs[bare], self.rows(named))
        elif key in self.data.obs:
            yield None, aligned(self.data.obs[key], self.own_rows)
        for name, modality in self.modalities.items() if self.is_multimodal else ():
            if key in modality.obs:
                yield name, aligned(modality.obs[key], self.rows(name))
            elif f"{name}:{key}" in self.data.obs:
                yield name, aligned(self.data.obs[f"{name}:{key}"], self.own_rows)


def _agree(first: pd.Series, second: pd.Series, up_to_names: bool) -> bool:
    if first.equals(second):
        return True
    if pd.api.types.is_numeric_dtype(first) and pd.api.types.is_numeric_dtype(second):
        left, right = first.to_numpy(dtype=float), second.to_numpy(dtype=float)
    else:
        left, right = np.asarray(as_categorical(first)), np.asarray(as_categorical(second))
    return np.array_equal(*((pd.factorize(left)[0], pd.factorize(right)[0]) if up_to_names else (left, right)))


def _fill(column: pd.Series, other: pd.Series) -> pd.Series:
    gaps = column.isna() & other.notna()
    if not gaps.any():
        return column
    if column.dtype == other.dtype or (pd.api.types.is_numeric_dtype(column) and pd.api.types.is_numeric_dtype(other)):
        return column.where(~gaps, other)
    return column.astype(object).where(~gaps, other.astype(object))
