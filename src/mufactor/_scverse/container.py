"""One view of an AnnData or a MuData: its modalities, its cells, and their annotations. It changes nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from .._data.inputs import SINGLE
from .._store.keys import Keys
from .._store.record import is_record
from .._util.labels import as_categorical, match
from .._util.messages import listing, unknown
from .lazy import with_annotations

Data: TypeAlias = AnnData | MuData


class _ColumnCopy(NamedTuple):
    """One place's version of an `obs` column."""

    modality: str | None
    """`None` is the object's own `obs`."""
    values: pd.Series
    """In the order of the container's `cells`."""

    @property
    def place(self) -> str:
        return f"modality {self.modality!r}" if self.modality else "`.obs`"


class Container:
    """Aligns by name, since a MuData's own maps are stale until `update()`. An AnnData is one modality, `"X"`."""

    def __init__(self, data: Data) -> None:
        if not isinstance(data, AnnData | MuData):
            raise TypeError(
                f"Expected an AnnData or a MuData, not {type(data).__name__}. For arrays, use `FactorModel`."
            )
        self.is_multimodal = isinstance(data, MuData)
        self.original = data
        """The user's object, which is written to. It differs from `data` only if it was read lazily."""
        parts = data.mod if self.is_multimodal else {SINGLE: data}
        self.modalities: dict[str, AnnData] = {name: with_annotations(part) for name, part in parts.items()}
        self.data = data if self.is_multimodal else self.modalities[SINGLE]
        if self.is_multimodal and data.axis == 1:
            raise ValueError("This MuData has axis=1: its parts hold different cells. Join them with `anndata.concat`.")
        nested = [name for name, modality in self.modalities.items() if isinstance(modality, MuData)]
        if nested:
            raise ValueError(f"Modality {listing(nested)} is itself a MuData. Put all modalities in one flat MuData.")

    def modality(self, name: str) -> AnnData:
        if name not in self.modalities:
            raise KeyError(unknown("modality", name, self.modalities))
        return self.modalities[name]

    @cached_property
    def cells(self) -> pd.Index:
        """The cells as `update()` would leave them, though perhaps in another order."""
        listed = self.data.obs_names
        if all(modality.obs_names.equals(listed) for modality in self.modalities.values()):
            return listed
        for name, modality in self.modalities.items():
            if modality.obs_names.has_duplicates:
                repeated = modality.obs_names[modality.obs_names.duplicated()]
                raise ValueError(
                    f"Modality {name!r} repeats cell names, such as {listing(repeated, 2)}, so its "
                    "cells can't be matched with the others'. Make them unique, for example with the sample's name."
                )
        union = _joined([modality.obs_names for modality in self.modalities.values()]).unique()
        is_current = len(listed) == len(union) and union.isin(listed).all()
        return listed if is_current else union

    def part(self, name: str | None) -> Data:
        """Find a modality, or the object itself for `None`."""
        return self.data if name is None else self.modality(name)

    def rows(self, name: str) -> np.ndarray:
        """Find each cell's row in a modality, or -1, (cells,)."""
        index = self.modality(name).obs_names
        return np.arange(len(index)) if index.equals(self.cells) else index.get_indexer(self.cells)

    @cached_property
    def table_rows(self) -> np.ndarray:
        """Each cell's row in the object's own `obs` and `obsm`, or -1, (cells,)."""
        names = self.data.obs_names
        if names.equals(self.cells):
            return np.arange(len(names))
        rows = names.get_indexer(self.cells) if names.is_unique else np.full(len(self.cells), -1)
        for name, modality in self.modalities.items():
            cells = self.cells.get_indexer(modality.obs_names)
            rows[cells] = _following_renames(rows[cells], self.data.obsmap.get(name))
        return rows

    def var_rows(self, name: str) -> np.ndarray:
        """Find each of a modality's features in the MuData's own `var`, or -1, (the modality's features,)."""
        shares_features = self.data.axis == -1
        if shares_features:
            rows = match(self.modalities[name].var_names, self.data.var_names)
        else:
            rows = self._stacked_var_rows()[name]
        return _following_renames(rows, self.data.varmap.get(name))

    def _stacked_var_rows(self) -> dict[str, np.ndarray]:
        """Match all modalities' features at once, so that a name that several have finds the right copy."""
        stacked = _joined([modality.var_names for modality in self.modalities.values()])
        is_current = stacked.equals(self.data.var_names)
        rows = np.arange(len(stacked)) if is_current else match(stacked, self.data.var_names)
        stops = np.cumsum([modality.n_vars for modality in self.modalities.values()])
        return dict(zip(self.modalities, np.split(rows, stops[:-1]), strict=True))

    @property
    def has_renamed(self) -> bool:
        """Whether modalities have renamed cells or features that the MuData still has under their old names."""
        if not self.is_multimodal:
            return False
        if _is_renamed(self.cells, self.data.obs_names, self.table_rows):
            return True
        return any(
            _is_renamed(modality.var_names, self.data.var_names, self.var_rows(name))
            for name, modality in self.modalities.items()
        )

    def column(self, key: str, *, prefer: str | None = None, strict: bool = False) -> pd.Series:
        """Find an `obs` column for all cells, wherever it is kept. Cells without a value get a missing one.

        The object's own column wins over its modalities', unless one of them is `prefer`red. With `strict` it must
        group the cells as they do.
        """
        if not isinstance(key, Hashable):
            raise TypeError(
                f"Expected the name of an `obs` column, not a {type(key).__name__}. Store it in `obs` first."
            )
        copies = list(self._copies(key))
        if not copies:
            raise KeyError(unknown("obs column", key, self.column_names()))
        prefix, _, bare = str(key).partition(":")
        if strict and prefix in self.modalities:
            copies += [copy for copy in self._copies(bare) if copy.modality not in (None, prefix)]
        # The preferred copy comes first, then the object's own, and then the other modalities'.
        first, *others = sorted(copies, key=lambda copy: (copy.modality != prefer, copy.modality is not None))
        first_wins = first.modality in (None, prefer)
        must_agree = strict or not first_wins

        column = first.values
        for other in others:
            if must_agree and not _agree(column, other.values, up_to_names=first_wins):
                raise ValueError(
                    f"{first.place} and {other.place} disagree on {key!r} for some cells. "
                    f"Correct one, or name the one to use, as in '{other.modality}:{key}' (in backticks in a formula)."
                )
            column = _fill(column, other.values)
        return column.set_axis(self.cells).rename(key)

    def table(self, keys: Iterable[str]) -> pd.DataFrame:
        return pd.DataFrame({key: self.column(key).array for key in keys}, index=self.cells)

    def obs(self) -> pd.DataFrame:
        """Copy the object's own `obs`, with the columns that only one of its modalities has."""
        table = self.data.obs.reset_index(drop=True).reindex(self.table_rows).set_axis(self.cells)
        n_modalities: Counter[str] = Counter()
        for modality in self.modalities.values():
            n_modalities.update(name for name in modality.obs if name not in table)
        of_one_modality = [name for name, count in n_modalities.items() if count == 1]
        return pd.concat([table, self.table(of_one_modality)], axis=1)

    def embeddings(self) -> dict[str, np.ndarray]:
        """Copy the object's own embeddings, in the order of `cells`."""
        return {name: np.asarray(self.data.obsm[name])[self.table_rows] for name in self.embedding_names(None)}

    def embedding_names(self, modality: str | None) -> list[str]:
        """Name a part's dense `obsm` entries of numbers, but for those that fits keep beside their scores."""
        part = self.part(modality)
        fits = [name for name, entry in part.uns.items() if is_record(entry)]
        kept_by_fits = {name for key in fits for name in Keys(key).beside_scores()}
        return [name for name, values in part.obsm.items() if name not in kept_by_fits and _holds_coordinates(values)]

    def column_names(self) -> list[str]:
        """Name the columns that `column` can find."""
        names = list(self.data.obs)
        for modality in self.modalities.values():
            names.extend(modality.obs)
        return list(dict.fromkeys(names))

    def _copies(self, key: str) -> Iterator[_ColumnCopy]:
        """Yield each version of a column. A key such as `"rna:batch"` means that modality's `batch`."""
        prefix, _, bare = str(key).partition(":")
        if self.is_multimodal and prefix in self.modalities and bare in self.modalities[prefix].obs:
            yield _ColumnCopy(prefix, take_values(self.modalities[prefix].obs[bare], self.rows(prefix)))
        elif key in self.data.obs:
            yield _ColumnCopy(None, take_values(self.data.obs[key], self.table_rows))
        if not self.is_multimodal:
            return
        for name, modality in self.modalities.items():
            if key in modality.obs:
                yield _ColumnCopy(name, take_values(modality.obs[key], self.rows(name)))
            elif f"{name}:{key}" in self.data.obs:
                yield _ColumnCopy(name, take_values(self.data.obs[f"{name}:{key}"], self.table_rows))


def _holds_coordinates(values: Any) -> bool:
    if isinstance(values, pd.DataFrame):
        return all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in values.dtypes)
    # A Dask array says in `_meta` what its chunks are.
    is_dense = isinstance(getattr(values, "_meta", values), np.ndarray)
    return is_dense and values.dtype.kind in "iuf"


def _joined(indexes: list[pd.Index]) -> pd.Index:
    return indexes[0].append(indexes[1:])


def take_values(values: pd.Series, rows: np.ndarray) -> pd.Series:
    """Take some rows, with a missing value for -1."""
    return pd.Series(values.array.take(rows, allow_fill=True))


def _is_renamed(names: pd.Index, listed: pd.Index, rows: np.ndarray) -> bool:
    """Say whether any name differs from the one that is `listed` in its row. A row of -1 is none."""
    is_listed = rows >= 0
    return not names[is_listed].equals(listed[rows[is_listed]])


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
    """Compare two columns where both have a value. `up_to_names`, they need only group the cells alike."""
    in_both = (first.notna() & second.notna()).to_numpy()
    first = first[in_both]
    second = second[in_both]
    if first.equals(second):
        return True
    as_numbers = _fit_in_floats(first, second)

    def comparable(column: pd.Series) -> np.ndarray:
        values = column.to_numpy(dtype=float) if as_numbers else np.asarray(as_categorical(column))
        return pd.factorize(values)[0] if up_to_names else values

    return np.array_equal(comparable(first), comparable(second))


def _fill(column: pd.Series, other: pd.Series) -> pd.Series:
    """Fill a column's gaps from another."""
    gaps = column.isna() & other.notna()
    if not gaps.any():
        return column
    if column.dtype == other.dtype or _fit_in_floats(column, other):
        return column.where(~gaps, other)
    return column.astype(object).where(~gaps, other.astype(object))


def _fit_in_floats(first: pd.Series, second: pd.Series) -> bool:
    """Say whether both are stored as numbers or flags. Unlike `is_number`, it doesn't say what they mean."""
    return pd.api.types.is_numeric_dtype(first) and pd.api.types.is_numeric_dtype(second)
