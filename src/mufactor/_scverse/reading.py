"""Read an object's matrices and annotations as a model's `Observations`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._data.inputs import Aligned, Observations, SomeColumns, as_array, readable
from .._model.options import Options
from .._store.record import Origin
from .._util.formula import columns_of
from .._util.labels import as_categorical
from .._util.messages import unknown
from .assays import Assay
from .container import Container


class MatrixReader:
    """Points at an object's matrices. One that must be converted first is converted once for all its assays."""

    def __init__(self) -> None:
        self._matrices: dict[tuple[str, str | None, bool], Any] = {}

    def read(self, assay: Assay, layer: str | None, **details: Any) -> Aligned:
        """Point at an assay's values. `details` are fields of `Aligned`."""
        place = (assay.modality, layer, assay.use_raw)
        if place not in self._matrices:
            self._matrices[place] = _read_matrix(assay, layer)
        matrix = self._matrices[place]
        if not assay.is_whole:
            matrix = SomeColumns(matrix, assay.columns)
        rows = assay.container.rows(assay.modality)
        totals = assay.adata.obs.get("total_counts")
        if totals is not None and pd.api.types.is_numeric_dtype(totals):
            details["recorded_totals"] = totals.to_numpy(dtype=float, na_value=np.nan)[rows]
        return Aligned(matrix, rows, assay.feature_names(), **details)


def _read_matrix(assay: Assay, layer: str | None) -> Any:
    adata = assay.adata
    name = assay.modality
    if layer is not None and assay.use_raw:
        raise ValueError(f"Modality {name!r} can be read from `.raw` or from a layer. Drop `use_raw` or `layer`.")
    if layer is not None and layer not in layer_names(adata):
        problem = unknown("layer", layer, layer_names(adata))
        raise KeyError(f"In modality {name!r}: {problem} A dict gives each modality its own.")
    matrix = _matrix_of(adata, layer, assay.use_raw)
    if matrix is None or adata.n_vars == 0:
        raise ValueError(f"Modality {name!r} has no matrix. Name a layer, or leave the modality out.")
    # anndata has no public way to a view's parent.
    of_parent = _matrix_of(adata._adata_ref, layer, assay.use_raw) if adata.is_view else None
    if np.ma.isMaskedArray(of_parent) and not np.ma.isMaskedArray(matrix) and np.ma.is_masked(of_parent):
        raise ValueError(
            f"Modality {name!r} is a view of a masked array, and anndata drops the mask from views. "
            "Replace the parent's matrix by its `.filled(np.nan)` first."
        )
    return readable(name, as_array(name, matrix) if isinstance(matrix, pd.DataFrame) else matrix)


def _matrix_of(adata: AnnData, layer: str | None, use_raw: bool) -> Any:
    if use_raw:
        return adata.raw.X
    return adata.X if layer is None else adata.layers[layer]


def check_var_column(container: Container, key: str | None) -> None:
    """Refuse a `var` column that no modality has."""
    columns: list[str] = []
    for modality in container.modalities.values():
        columns.extend(modality.var)
        columns.extend(() if modality.raw is None else modality.raw.var)
    if key is not None and key not in columns:
        raise KeyError(unknown("var column", key, columns))


def layer_names(modality: AnnData) -> list[str]:
    return [name for name in modality.layers if name is not None]


def read_observations(
    container: Container, modalities: dict[str, Aligned], origin: Origin, options: Options
) -> Observations:
    """Add the labels, covariates and size factors that `origin` and the formulas name."""
    size_factors = {}
    for name, object_name in origin.modalities.items():
        request: Any = origin.size_factor_key
        if isinstance(request, Mapping):
            request = request.get(name)
        if request is None or request is False:
            size_factors[name] = request
        else:
            size_factors[name] = container.column(request, prefer=object_name).to_numpy(dtype=float, na_value=np.nan)
    return Observations(
        modalities,
        donors=read_labels(container, origin.donor_key),
        samples=read_labels(container, origin.sample_key),
        obs=read_covariates(container, origin, options),
        size_factors=size_factors,
    )


def read_labels(container: Container, key: str | None) -> pd.Categorical | None:
    """Read a column of donors or samples, on which the modalities must agree."""
    return None if key is None else as_categorical(container.column(key, strict=True))


def read_covariates(container: Container, origin: Origin, options: Options) -> pd.DataFrame:
    """Read the formulas' columns. Those of a modality's own formula are named `"modality:column"`."""
    shared = [options.latent_covariates]
    of_modalities: Mapping[str, str] = {}
    if isinstance(options.covariates, Mapping):
        of_modalities = options.covariates
    else:
        shared.append(options.covariates)
    columns = {}
    for formula in filter(None, shared):
        for key in columns_of(formula):
            columns[key] = container.column(key).array
    for name, formula in of_modalities.items():
        object_name = origin.modalities.get(name)
        for key in columns_of(formula) if formula else ():
            if object_name in container.modalities or key in container.data.obs:
                columns[f"{name}:{key}"] = container.column(key, prefer=object_name).array
    return pd.DataFrame(columns, index=pd.RangeIndex(len(container.cells)))
