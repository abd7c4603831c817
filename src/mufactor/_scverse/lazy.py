"""The annotations of an AnnData that `anndata.experimental.read_lazy` has left on disk."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

from .._store.record import is_record


def is_lazily_read(adata: AnnData) -> bool:
    return not isinstance(adata.obs, pd.DataFrame) or not isinstance(adata.var, pd.DataFrame)


def with_annotations(adata: AnnData) -> AnnData:
    """Give the object itself, or a stand-in with its `obs`, `var` and fits in memory, and the same lazy matrices."""
    if not is_lazily_read(adata):
        return adata
    stand_in = AnnData(adata.X, obs=loaded(adata.obs), var=loaded(adata.var), layers=_named(adata.layers))
    stand_in.obsm = {name: _with_index(entry, stand_in.obs_names) for name, entry in adata.obsm.items()}
    stand_in.varm = {name: _with_index(entry, stand_in.var_names) for name, entry in adata.varm.items()}
    # Other entries of `uns` may be large, as images are.
    stand_in.uns = {
        name: loaded(entry) if is_record(entry) or _is_table(entry) else entry for name, entry in adata.uns.items()
    }
    if adata.raw is not None:
        stand_in.raw = AnnData(adata.raw.X, var=loaded(adata.raw.var))
    return stand_in


def loaded(entry: Any) -> Any:
    """Bring a table, an array or a group of them into memory."""
    if _is_table(entry):
        return entry.to_memory()
    if isinstance(entry, Mapping):
        return {name: loaded(item) for name, item in entry.items()}
    return entry.compute() if hasattr(entry, "__dask_graph__") else entry


def _is_table(entry: Any) -> bool:
    return hasattr(entry, "to_memory") and hasattr(entry, "columns")


def _named(layers: Mapping[str | None, Any]) -> dict[str, Any]:
    """Leave out `.X`, which anndata 0.13 lists as the layer `None`."""
    return {name: layer for name, layer in layers.items() if name is not None}


def _with_index(entry: Any, index: pd.Index) -> Any:
    return entry.to_memory().set_axis(index) if _is_table(entry) else entry
