"""Read matrices and annotations into what `FactorModel` takes."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._model.families import Censored
from .._model.formula import columns_of
from .._model.gene_sets import as_pairs, as_sets
from .._model.inputs import Aligned, align
from .._model.labels import unknown
from .._model.schema import Metadata, by_modality
from .container import Container

logger = logging.getLogger("mufactor")


class _WherePresent(str):
    """A column name that a modality is allowed to lack."""


HIGHLY_VARIABLE = _WherePresent("highly_variable")


def choose_modalities(container: Container, wanted: str | Iterable[str] | None, layer: Any) -> dict[str, str | None]:
    """Find the modalities to fit, in alphabetical order, each with its layer."""
    layers = by_modality(layer, list(container.modalities), None)
    names = sorted(container.modalities if wanted is None else {wanted} if isinstance(wanted, str) else set(wanted))
    for name in list(names):
        modality = container.modality(name)
        if (
            wanted is None
            and container.is_multimodal
            and (modality.n_vars == 0 or (modality.X is None and layers[name] not in _layers(modality)))
        ):
            logger.info("Skipping modality %r, which has no matrix.", name)
            names.remove(name)
    if not names:
        raise ValueError("There is no modality with a matrix to fit.")
    return {name: layers[name] for name in names}


def read_modality(container: Container, name: str, layer: str | None, **details: Any) -> Aligned:
    """Point at a modality's matrix."""
    modality, rows = container.modality(name), container.rows(name)
    if layer is not None and layer not in _layers(modality):
        raise KeyError(
            f"In modality {name!r}: {unknown('layer', layer, _layers(modality))} A dict gives each modality its own."
        )
    matrix = modality.X if layer is None else modality.layers[layer]
    if matrix is None or modality.n_vars == 0:
        raise ValueError(f"Modality {name!r} has no matrix. Name a layer, or leave the modality out.")
    totals = modality.obs.get("total_counts")
    is_cut = "highly_variable" in modality.var and modality.var["highly_variable"].isin([True]).all()
    if totals is not None and pd.api.types.is_numeric_dtype(totals):
        details["is_cut"] = is_cut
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


def read_masks(container: Container, names: list[str], mask_var: Any) -> dict[str, np.ndarray | None]:
    """Find the features to fit. One column name applies to the modalities that have it."""
    requests = by_modality(mask_var, list(container.modalities), HIGHLY_VARIABLE)
    is_shared = isinstance(mask_var, str) and any(mask_var in container.modality(name).var for name in names)
    return {name: _mask(container, name, _WherePresent(mask_var) if is_shared else requests[name]) for name in names}


def _mask(container: Container, name: str, request: Any) -> np.ndarray | None:
    modality, values = container.modality(name), request
    if isinstance(request, str):
        values = modality.var.get(request)
        if values is None and not isinstance(request, _WherePresent):
            shared = container.data.var
            if request not in shared or not shared.index.is_unique:
                raise KeyError(f"In modality {name!r}: {unknown('var column', request, modality.var)}")
            values = shared[request].reindex(modality.var_names)
    if values is None:
        return None
    flags = pd.Series(np.asarray(values, dtype=object))
    if len(flags) != modality.n_vars or not flags.dropna().isin([True, False]).all():
        raise ValueError(f"`mask_var` must be True or False for each of the {modality.n_vars} features of {name!r}.")
    return flags.isin([True]).to_numpy()


def read_metadata(
    container: Container, modalities: Mapping[str, str], params: Mapping[str, Any], options: Mapping[str, Any]
) -> Metadata:
    """Read labels, covariates and size factors. `modalities` maps the model's names to the object's."""
    groups, samples = [
        None if key is None else container.column(key, strict=True)
        for key in (params["donor_key"], params["sample_key"])
    ]
    covariates = options["covariates"]
    columns: dict[str, Any] = {}
    for formula in (options["latent_covariates"], None if isinstance(covariates, Mapping) else covariates):
        columns |= {key: container.column(key).array for key in (columns_of(formula) if formula is not None else ())}
    for name, formula in covariates.items() if isinstance(covariates, Mapping) else ():
        for key in columns_of(formula) if formula is not None else ():
            if name in modalities or key in container.data.obs:
                columns[f"{name}:{key}"] = container.column(key, prefer=modalities.get(name)).array
    keys = params["size_factor_key"]
    sizes = {}
    for name, own in modalities.items():
        size: Any = keys.get(name) if isinstance(keys, Mapping) else keys
        is_column = size is not None and size is not False
        sizes[name] = container.column(size, prefer=own).to_numpy(dtype=float, na_value=np.nan) if is_column else size
    return Metadata(groups, samples, pd.DataFrame(columns, index=pd.RangeIndex(len(container.cells))), sizes)


def only_for(container: Container, names: list[str], value: Any) -> Any:
    """Drop the entries of a dict by modality that are for modalities left out of the fit."""
    if not isinstance(value, Mapping):
        return value
    by_modality(value, list(container.modalities), None)
    return {name: item for name, item in value.items() if name in names}


def resolve_limits(container: Container, names: list[str], likelihood: Any) -> Any:
    """Replace the names of `var` columns in `Censored` by their values."""

    def resolve(name: str, limit: Any) -> Any:
        var = container.modality(name).var
        if isinstance(limit, str) and limit not in var:
            raise KeyError(f"In modality {name!r}: {unknown('var column', limit, var)}")
        if isinstance(limit, pd.Series) and not limit.index.equals(var.index):
            return limit.reindex(var.index).to_numpy(dtype=float)
        return var[limit].to_numpy(dtype=float, na_value=np.nan) if isinstance(limit, str) else limit

    requests = by_modality(only_for(container, names, likelihood), names, "auto")
    censored = {
        name: Censored(resolve(name, request.lower), resolve(name, request.upper))
        for name, request in requests.items()
        if isinstance(request, Censored)
    }
    return requests | censored if censored else only_for(container, names, likelihood)


def resolve_symbols(
    container: Container, names: list[str], gene_symbols: str, programs: Any, links: Any
) -> tuple[Any, Any]:
    """Rewrite programs and links, which use symbols, with the features' own names."""
    check_var_column(container, gene_symbols)
    features: dict[Any, list[str]] = {}
    for name in names:
        modality = container.modality(name)
        for symbol, feature in zip(feature_names(modality, gene_symbols), feature_names(modality), strict=True):
            for key in (symbol, f"{name}:{symbol}"):
                features.setdefault(key, []).append(f"{name}:{feature.removeprefix(f'{name}:')}")
    pairs = as_pairs(links)
    if repeated := [symbol for pair in pairs for symbol in pair if len(features.get(symbol, ())) > 1]:
        raise ValueError(f"Several features have the symbol {repeated[0]!r}. Write 'modality:symbol', or use the name.")
    sets = {
        name: [f for symbol in symbols for f in features.get(symbol, [symbol])]
        for name, symbols in as_sets(programs).items()
    }
    return sets or None, [[features.get(symbol, [symbol])[0] for symbol in pair] for pair in pairs] or None


def _layers(modality: AnnData) -> list[str]:
    return [name for name in modality.layers if name is not None]
