"""Read an object's matrices and annotations as a model's `Observations`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._data.inputs import Aligned, Observations, align
from .._model.options import Options
from .._store.record import Origin
from .._util.formula import columns_of
from .._util.labels import as_categorical
from .._util.messages import unknown
from .container import Container


def read_modality(container: Container, name: str, layer: str | None, **details: Any) -> Aligned:
    """Point at a modality's matrix."""
    modality, rows = container.modality(name), container.rows(name)
    if layer is not None and layer not in layer_names(modality):
        problem = unknown("layer", layer, layer_names(modality))
        raise KeyError(f"In modality {name!r}: {problem} A dict gives each modality its own.")
    matrix = modality.X if layer is None else modality.layers[layer]
    if matrix is None or modality.n_vars == 0:
        raise ValueError(f"Modality {name!r} has no matrix. Name a layer, or leave the modality out.")
    totals = modality.obs.get("total_counts")
    if totals is not None and pd.api.types.is_numeric_dtype(totals):
        details["recorded_totals"] = totals.to_numpy(dtype=float, na_value=np.nan)[rows]
    matrix = matrix.to_numpy() if isinstance(matrix, pd.DataFrame) else matrix
    return align({name: Aligned(matrix, rows, feature_names(modality), **details)})[name]


def feature_names(modality: AnnData, gene_symbols: str | None = None) -> np.ndarray:
    """Name the features, by their symbols where the modality has them."""
    names = np.array(modality.var_names.astype(str), dtype=object)
    if gene_symbols is None or gene_symbols not in modality.var:
        return names
    symbols = modality.var[gene_symbols]
    return np.where(symbols.isna(), names, symbols.astype(str).to_numpy(dtype=object))


def check_var_column(container: Container, key: str | None) -> None:
    """Refuse a `var` column that no modality has."""
    columns = [column for modality in container.modalities.values() for column in modality.var]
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
