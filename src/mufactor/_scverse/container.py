"""One view of an AnnData or a MuData: its modalities, its cells, and their annotations. It changes nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from .._data.inputs import SINGLE
from .._util.labels import as_categorical, match
from .._util.messages import listing, unknown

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
        listed = self.data.obs_names
        names = [modality.obs_names for modality in self.modalities.values()]
        if all(index.equals(listed) for index in names):
            return listed
        for name, index in zip(self.modalities, names, strict=True):
            if index.has_duplicates:
                raise ValueError(
                    f"Modality {name!r} repeats cell names, such as {listing(index[index.duplicated()], 2)}, so its "
                    "cells can't be matched with the others'. Make them unique, for example with the sample's name."
                )
        union = names[0].append(names[1:]).unique()
        return listed if len(listed) == len(union) and union.isin(listed).all() else union

    def part(self, name: str | None) -> Data:
        """Find a modality, or the object itself for `None`."""
        return self.data if name is None else self.modality(name)

    def rows(self, name: str) -> np.ndarray:
        """Find each cell's row in a modality, or -1."""
        index = self.modality(name).obs_names
        return np.arange(len(index)) if index.equals(self.cells) else index.get_indexer(self.cells)

    @cached_property
    def table_rows(self) -> np.ndarray:
        """Each cell's row in the object's own `obs` and `obsm`, or -1."""
        names = self.data.obs_names
        if names.equals(self.cells):
            return np.arange(len(names))
        rows = names.get_indexer(self.cells) if names.is_unique else np.full(len(self.cells), -1)
        for name, modality in self.modalities.items():
            cells = self.cells.get_indexer(modality.obs_names)
            rows[cells] = _following_renames(rows[cells], self.data.obsmap.get(name))
        return rows

    def var_rows(self, name: str) -> np.ndarray:
        """Find each of a modality's features in the MuData's own `var`, or -1."""
        if self.data.axis == -1:
            rows = match(self.modalities[name].var_names, self.data.var_names)
        else:
            first, *others = (modality.var_names for modality in self.modalities.values())
            stacked = first.append(others)
            is_current = stacked.equals(self.data.var_names)
            of_all = np.arange(len(stacked)) if is_current else match(stacked, self.data.var_names)
            stops = np.cumsum([modality.n_vars for modality in self.modalities.values()])
            rows = np.split(of_all, stops[:-1])[list(self.modalities).index(name)]
        return _following_renames(rows, self.data.varmap.get(name))

    @property
    def has_renamed(self) -> bool:
        """Whether modalities have renamed cells or features that the MuData still has under their old names."""
        if not self.is_multimodal:
            return False
        pairs = [(self.cells, self.data.obs_names, self.table_rows)]
        for name, modality in self.modalities.items():
            pairs.append((modality.var_names, self.data.var_names, self.var_rows(name)))
        return any(not new[rows >= 0].equals(old[rows[rows >= 0]]) for new, old, rows in pairs)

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
        table = self.data.obs.reset_index(drop=True).reindex(self.table_rows).set_axis(self.cells)
        names = Counter(name for modality in self.modalities.values() for name in modality.obs if name not in table)
        return pd.concat([table, self.table(name for name, count in names.items() if count == 1)], axis=1)

    def embeddings(self) -> dict[str, np.ndarray]:
        """Copy the object's own `obsm` arrays whose names start with `X_`."""
        arrays = {name: values for name, values in self.data.obsm.items() if name.startswith("X_")}
        return {
            name: np.asarray(values)[self.table_rows]
            for name, values in arrays.items()
            if isinstance(values, np.ndarray)
        }

    def column_names(self) -> list[str]:
        """Name the columns that `column` can find."""
        of_modalities = (name for modality in self.modalities.values() for name in modality.obs)
        return list(dict.fromkeys([*self.data.obs, *of_modalities]))

    def _sources(self, key: str) -> Iterator[tuple[str | None, pd.Series]]:
        def aligned(values: pd.Series, rows: np.ndarray) -> pd.Series:
            return pd.Series(values.array.take(rows, allow_fill=True))

        named, _, bare = str(key).partition(":")
        if self.is_multimodal and named in self.modalities and bare in self.modalities[named].obs:
            yield named, aligned(self.modalities[named].obs[bare], self.rows(named))
        elif key in self.data.obs:
            yield None, aligned(self.data.obs[key], self.table_rows)
        for name, modality in self.modalities.items() if self.is_multimodal else ():
            if key in modality.obs:
                yield name, aligned(modality.obs[key], self.rows(name))
            elif f"{name}:{key}" in self.data.obs:
                yield name, aligned(self.data.obs[f"{name}:{key}"], self.table_rows)


def _following_renames(rows_by_name: np.ndarray, old_map: Any) -> np.ndarray:
    """Where names no longer match, use the MuData's last map of a modality, if all other names confirm it."""
    if old_map is None or (rows_by_name >= 0).all():
        return rows_by_name
    # The map gives each of the MuData's rows its row in the modality, from 1, or 0 for none.
    places = np.ravel(old_map).astype(np.intp) - 1
    mapped_rows = np.flatnonzero(places >= 0)
    if len(mapped_rows) != len(rows_by_name):
        return rows_by_name
    rows = mapped_rows[np.argsort(places[mapped_rows])]
    is_confirmed = ((rows == rows_by_name) | (rows_by_name < 0)).all()
    return rows if is_confirmed else rows_by_name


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
