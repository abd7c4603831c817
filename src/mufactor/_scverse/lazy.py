"""The annotations of an AnnData that `anndata.experimental.read_lazy` has left on disk."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

from .._store.record import is_record


def is_lazily_read(adata: AnnData) -> bool:
    """Say whether any table or fit is still on disk. Some stay there when `obs` and `var` are loaded."""
    tables = [adata.obs, adata.var, None if adata.raw is None else adata.raw.var, *adata.uns.values()]
    if not adata.is_view:
        tables += adata.obsm.values()
    fits = [entry for entry in adata.uns.values() if is_record(entry)]
    return any(map(is_lazy_table, tables)) or any(_is_dask(fit.get("factor_covariance")) for fit in fits)


def with_annotations(adata: AnnData) -> AnnData:
    """Give the object itself, or a stand-in with its `obs`, `var` and fits in memory, and the same lazy matrices."""
    if not is_lazily_read(adata):
        return adata
    stand_in = AnnData(adata.X, obs=loaded(adata.obs), var=loaded(adata.var), layers=_named(adata.layers))
    stand_in.obsm = {name: _with_index(entry, stand_in.obs_names) for name, entry in adata.obsm.items()}
    stand_in.varm = {name: _with_index(entry, stand_in.var_names) for name, entry in adata.varm.items()}
    # Other entries of `uns` may be large, as images are.
    stand_in.uns = {
        name: loaded(entry) if is_record(entry) or is_lazy_table(entry) else entry for name, entry in adata.uns.items()
    }
    if adata.raw is not None:
        stand_in.raw = AnnData(adata.raw.X, var=loaded(adata.raw.var))
    return stand_in


def loaded(entry: Any) -> Any:
    """Bring a table, an array or a group of them into memory."""
    if is_lazy_table(entry):
        return entry.to_memory()
    if isinstance(entry, Mapping):
        return {name: loaded(item) for name, item in entry.items()}
    return entry.compute() if _is_dask(entry) else entry


def _is_dask(entry: Any) -> bool:
    return hasattr(entry, "__dask_graph__")


def is_lazy_table(entry: Any) -> bool:
    return hasattr(entry, "to_memory") and hasattr(entry, "columns")


def _named(layers: Mapping[str | None, Any]) -> dict[str, Any]:
    """Leave out `.X`, which anndata 0.13 lists as the layer `None`."""
    return {name: layer for name, layer in layers.items() if name is not None}


def _with_index(entry: Any, index: pd.Index) -> Any:
    return entry.to_memory().set_axis(index) if is_lazy_table(entry) else entry
