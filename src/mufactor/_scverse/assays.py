"""Which of an object's matrices, and which of its columns, each of a model's modalities reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._util.labelled import by_feature
from .._util.labels import as_categorical, by_modality, match
from .._util.messages import unknown
from .container import Container, take_values


@dataclass(frozen=True)
class Assay:
    """All of a modality's features, or those of one type where a `var` column says that it holds several."""

    container: Container
    modality: str
    use_raw: bool
    columns: np.ndarray
    """Of the matrix, which with `use_raw` is that of `.raw`."""
    var_rows: np.ndarray
    """Each of those columns' row in the modality's `var`, or -1 for one that only `.raw` has."""
    feature_type: str | None = None
    is_whole: bool = True
    """Whether the modality holds no other assay."""

    @classmethod
    def whole(cls, container: Container, modality: str, use_raw: bool) -> Assay:
        adata = container.modality(modality)
        var_rows = match(adata.raw.var_names, adata.var_names) if use_raw else np.arange(adata.n_vars)
        return cls(container, modality, use_raw, columns=np.arange(len(var_rows)), var_rows=var_rows)

    @property
    def adata(self) -> AnnData:
        return self.container.modality(self.modality)

    @property
    def name(self) -> str:
        """What the model calls it."""
        if self.is_whole:
            return self.modality
        return f"{self.modality} ({self.feature_type})" if self.container.is_multimodal else str(self.feature_type)

    def feature_names(self, gene_symbols: str | None = None) -> np.ndarray:
        """Name the features, by their symbols where they have them."""
        holder = self.adata.raw if self.use_raw else self.adata
        names = np.array(holder.var_names.astype(str), dtype=object)[self.columns]
        symbols = None if gene_symbols is None else self.annotation(gene_symbols)
        if symbols is None:
            return names
        return np.where(symbols.isna(), names, symbols.astype(str).to_numpy(dtype=object))

    def annotation(self, key: str) -> pd.Series | None:
        """Read a `var` column for these features, if there is one. `.raw.var` fills its gaps."""
        var = self.adata.var
        column = take_values(var[key], self.var_rows) if key in var else None
        if not self.use_raw or key not in self.adata.raw.var:
            return column
        of_raw = take_values(self.adata.raw.var[key], self.columns)
        return of_raw if column is None else column.astype(object).where(column.notna(), of_raw.astype(object))

    def per_feature(self, given: Any, what: str) -> pd.Series:
        """Read a `var` column's name, a labelled Series, or a value for each row of `var`, as one for each feature."""
        adata = self.adata
        shared_var = self.container.data.var
        if isinstance(given, str):
            if (column := self.annotation(given)) is not None:
                return column
            if given not in shared_var:
                raise KeyError(f"In modality {self.modality!r}: {unknown('var column', given, adata.var)}")
            given = shared_var[given]
        if isinstance(given, pd.Series) and self.container.is_multimodal and given.index.equals(shared_var.index):
            given = take_values(given, self.container.var_rows(self.modality))
        values = by_feature(given, adata.var_names, f"{what} of {self.name!r}")

        own_rows = np.sort(self.var_rows[self.var_rows >= 0])
        if np.shape(values) == (adata.n_vars,):
            return take_values(pd.Series(values), self.var_rows)
        if np.shape(values) == own_rows.shape:
            return take_values(pd.Series(values), pd.Index(own_rows).get_indexer(self.var_rows))
        raise ValueError(f"{what} must have a value for each of the {len(own_rows)} features of {self.name!r}.")

    def split(self, assay_key: str | None) -> list[Assay]:
        """Make an assay of each type of feature. Where there are several, features without a type are in none."""
        column = None if assay_key is None else self.annotation(assay_key)
        if column is None:
            return [self]
        types = as_categorical(column)
        if len(types.categories) < 2:
            return [replace(self, feature_type=next(iter(types.categories), None))]
        assays = []
        for feature_type in types.categories:
            is_member = np.asarray(types == feature_type)
            part = replace(self, columns=self.columns[is_member], var_rows=self.var_rows[is_member])
            assays.append(replace(part, feature_type=feature_type, is_whole=False))
        return assays


def find_assays(container: Container, assay_key: str | None, use_raw: Mapping[str, bool]) -> dict[str, Assay]:
    """List all the assays of an object by name. `use_raw` has an entry for each of its modalities."""
    assays = {}
    for modality in container.modalities:
        for assay in Assay.whole(container, modality, use_raw[modality]).split(assay_key):
            assays[assay.name] = assay
    return assays


def by_assay(value: Any, assays: Mapping[str, Assay], default: Any) -> dict[str, Any]:
    """Spread one value, or a mapping, over the assays. A modality's entry holds for each of its assays."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(assays, value)
    modalities = [assay.modality for assay in assays.values()]
    by_modality(value, [*assays, *modalities], default)
    return {name: value.get(name, value.get(assay.modality, default)) for name, assay in assays.items()}


def read_use_raw(container: Container, use_raw: bool | Mapping[str, bool]) -> dict[str, bool]:
    """Say which modalities to read from `.raw`. One `True` applies to those that have it."""
    has_raw = {name: modality.raw is not None for name, modality in container.modalities.items()}
    if not isinstance(use_raw, Mapping) and use_raw and any(has_raw.values()):
        return has_raw
    wanted = {name: bool(flag) for name, flag in by_modality(use_raw, list(has_raw), False).items()}
    for name in wanted:
        if wanted[name] and not has_raw[name]:
            raise ValueError(f"Modality {name!r} has no `.raw`. Pass use_raw=False, or name a layer.")
    return wanted
