"""Turn the arguments of `tl.factor` into the data to fit and the options of the model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data.inputs import Observations
from .._model.families import Likelihood
from .._model.options import FeatureName, Options
from .._prepare.features import Features
from .._store.record import Origin
from .._util.labels import as_names, by_modality
from .._util.messages import logger, unknown
from .container import Container
from .reading import check_var_column, feature_names, layer_names, read_modality, read_observations


class _WherePresent(str):
    """A column name that a modality is allowed to lack."""


HIGHLY_VARIABLE = _WherePresent("highly_variable")


@dataclass(frozen=True)
class Selection:
    """The arguments of `tl.factor` that say which of an object's data to fit. `Options` holds the others."""

    donor_key: str | None = None
    sample_key: str | None = None
    modalities: str | Iterable[str] | None = None
    layer: str | Mapping[str, str | None] | None = None
    mask_var: Any = HIGHLY_VARIABLE
    size_factor_key: Any = None
    gene_symbols: str | None = None


class Request(NamedTuple):
    """The data, the options in terms of those data, and where the data came from."""

    observations: Observations
    options: Options
    origin: Origin


def read_request(container: Container, selection: Selection, options: Options) -> Request:
    layers = _choose_modalities(container, selection.modalities, selection.layer)
    names = list(layers)
    masks = _read_masks(container, names, selection.mask_var)
    modalities = {name: read_modality(container, name, layers[name], mask=masks[name]) for name in names}
    if selection.gene_symbols is not None:
        options = _without_symbols(container, names, selection.gene_symbols, options)
    options = replace(
        options,
        likelihood=_resolve_settings(container, names, options.likelihood),
        covariates=_only_for(container, names, options.covariates),
    )
    origin = Origin(
        donor_key=selection.donor_key,
        sample_key=selection.sample_key,
        modalities={name: name for name in names},
        layer=layers,
        size_factor_key=_only_for(container, names, selection.size_factor_key),
    )
    return Request(read_observations(container, modalities, origin, options), options, origin)


def _choose_modalities(container: Container, wanted: str | Iterable[str] | None, layer: Any) -> dict[str, str | None]:
    """Find the modalities to fit, in alphabetical order, each with its layer."""
    layers = by_modality(layer, list(container.modalities), None)
    chosen = {}
    for name in sorted(container.modalities if wanted is None else as_names(wanted)):
        modality = container.modality(name)
        has_matrix = modality.n_vars > 0 and (modality.X is not None or layers[name] in layer_names(modality))
        if has_matrix or wanted is not None or not container.is_multimodal:
            chosen[name] = layers[name]
        else:
            logger.info("Skipping modality %r, which has no matrix.", name)
    if not chosen:
        raise ValueError("There is no modality with a matrix to fit.")
    return chosen


def _read_masks(container: Container, names: list[str], mask_var: Any) -> dict[str, np.ndarray | None]:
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


def _only_for(container: Container, names: list[str], value: Any) -> Any:
    """Drop the entries of a dict by modality that are for modalities left out of the fit."""
    if not isinstance(value, Mapping):
        return value
    by_modality(value, list(container.modalities), None)
    return {name: item for name, item in value.items() if name in names}


def _resolve_settings(container: Container, names: list[str], likelihood: Any) -> Any:
    """Replace the names of `var` columns in a family's settings, such as `Censored`'s limits, by their values."""
    likelihood = _only_for(container, names, likelihood)
    requests = by_modality(likelihood, names, "auto")
    if not any(isinstance(request, Likelihood) for request in requests.values()):
        return likelihood
    for name, request in requests.items():
        if isinstance(request, Likelihood):
            settings = {key: _setting(container, name, value) for key, value in vars(request).items()}
            requests[name] = replace(request, **settings)
    return requests


def _setting(container: Container, name: str, value: Any) -> Any:
    var = container.modality(name).var
    if isinstance(value, pd.Series) and not value.index.equals(var.index):
        return value.reindex(var.index).to_numpy(dtype=float)
    if not isinstance(value, str):
        return value
    if value not in var:
        raise KeyError(f"In modality {name!r}: {unknown('var column', value, var)}")
    return var[value].to_numpy(dtype=float, na_value=np.nan)


def _without_symbols(container: Container, names: list[str], gene_symbols: str, options: Options) -> Options:
    """Rewrite programs and links, which use symbols, with the features' own names."""
    check_var_column(container, gene_symbols)
    by_symbol = Features.named({name: feature_names(container.modality(name), gene_symbols) for name in names})
    by_name = Features.named({name: feature_names(container.modality(name)) for name in names})

    def translated(symbol: FeatureName) -> list[FeatureName]:
        return [by_name.full_name(place) for place in by_symbol.find_inputs(symbol)] or [symbol]

    def only(symbol: FeatureName) -> FeatureName:
        feature, *others = translated(symbol)
        if others:
            raise ValueError(f"Several features have the symbol {symbol!r}. Write 'modality:symbol', or use the name.")
        return feature

    programs = {
        program: [feature for symbol in symbols for feature in translated(symbol)]
        for program, symbols in options.programs.items()
    }
    links = [[only(symbol) for symbol in pair] for pair in options.residual_links]
    return replace(options, programs=programs, residual_links=links)
