"""Turn the arguments of `tl.factor` into the data to fit and the options of the model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from .._data.inputs import Observations
from .._model.design import check_formulas
from .._model.families import Likelihood
from .._model.gene_sets import FeatureName, renamed
from .._model.options import Options
from .._prepare.features import Features
from .._store.record import Origin
from .._util.labels import as_names, by_modality
from .._util.messages import listing, logger
from .assays import Assay, by_assay, find_assays, read_use_raw
from .container import Container
from .reading import MatrixReader, check_var_column, layer_names, read_observations


class _WherePresent(str):
    """A column name that a modality is allowed to lack."""


HIGHLY_VARIABLE = _WherePresent("highly_variable")
FEATURE_TYPES = _WherePresent("feature_types")


@dataclass(frozen=True)
class Selection:
    """The arguments of `tl.factor` that say which of an object's data to fit. `Options` holds the others."""

    donor_key: str | None = None
    sample_key: str | None = None
    modalities: str | Iterable[str] | None = None
    assay_key: str | None = FEATURE_TYPES
    layer: str | Mapping[str, str | None] | None = None
    use_raw: bool | Mapping[str, bool] = False
    mask_var: Any = HIGHLY_VARIABLE
    size_factor_key: Any = None
    gene_symbols: str | None = None


class Request(NamedTuple):
    """The data, the options in terms of those data, and where the data came from."""

    observations: Observations
    options: Options
    origin: Origin
    assays: dict[str, Assay]
    """For each of the model's modalities that the object has."""


def read_request(container: Container, selection: Selection, options: Options) -> Request:
    if not isinstance(selection.assay_key, _WherePresent):
        check_var_column(container, selection.assay_key)
    available = find_assays(container, selection.assay_key, read_use_raw(container, selection.use_raw))
    layers = by_assay(selection.layer, available, None)
    wanted = _choose_assays(available, selection.modalities, layers)
    mask_requests = _mask_requests(selection.mask_var, available, wanted)
    masks = {name: _read_mask(assay, mask_requests[name]) for name, assay in wanted.items()}
    assays = wanted if selection.modalities is not None else _without_masked(wanted, masks)
    for name, assay in assays.items():
        _check_all_found(assay, available.values(), mask_requests[name], selection.assay_key)

    reader = MatrixReader()
    modalities = {name: reader.read(assay, layers[name], mask=masks[name]) for name, assay in assays.items()}
    options = _with_input_positions(assays, options)
    if selection.gene_symbols is not None:
        check_var_column(container, selection.gene_symbols)
        options = _without_symbols(assays, selection.gene_symbols, options)
    options = replace(
        options,
        likelihood=_resolve_settings(assays, _only_for(assays, available, options.likelihood)),
        covariates=_only_for(assays, available, options.covariates),
    )
    check_formulas(options.covariates, options.latent_covariates, container.column_names())
    origin = Origin(
        donor_key=selection.donor_key,
        sample_key=selection.sample_key,
        modalities={name: assay.modality for name, assay in assays.items()},
        layer={name: layers[name] for name in assays},
        size_factor_key=_only_for(assays, available, selection.size_factor_key),
        assay_key=selection.assay_key,
        feature_types={name: assay.feature_type for name, assay in assays.items() if assay.feature_type is not None},
        from_raw=[name for name, assay in assays.items() if assay.use_raw],
    )
    return Request(read_observations(container, modalities, origin, options), options, origin, assays)


def _choose_assays(
    available: dict[str, Assay], wanted: str | Iterable[str] | None, layers: Mapping[str, str | None]
) -> dict[str, Assay]:
    """Find the assays to fit, in alphabetical order. A modality's name stands for all of its own."""
    is_named = by_assay(dict.fromkeys(as_names(wanted), True), available, False)
    chosen = {}
    for name, assay in sorted(available.items()):
        adata = assay.adata
        has_values = assay.use_raw or adata.X is not None or layers[name] in layer_names(adata)
        has_matrix = adata.n_vars > 0 and has_values
        if is_named[name] or (wanted is None and (has_matrix or not assay.container.is_multimodal)):
            chosen[name] = assay
        elif wanted is None:
            logger.info("Skipping modality %r, which has no matrix.", name)
    if not chosen:
        raise ValueError("There is no modality with a matrix to fit.")
    return chosen


def _mask_requests(mask_var: Any, available: dict[str, Assay], wanted: dict[str, Assay]) -> dict[str, Any]:
    """Spread `mask_var` over the assays. One column name applies to the modalities that have it."""
    if isinstance(mask_var, str) and any(mask_var in assay.adata.var for assay in wanted.values()):
        mask_var = _WherePresent(mask_var)
    return by_assay(mask_var, available, HIGHLY_VARIABLE)


def _read_mask(assay: Assay, request: Any) -> np.ndarray | None:
    """Find the features to fit. Those that only `.raw` has count towards the size factors alone."""
    is_in_var = assay.var_rows >= 0
    if request is None or (isinstance(request, _WherePresent) and request not in assay.adata.var):
        return None if is_in_var.all() else is_in_var
    flags = assay.per_feature(request, "`mask_var`")
    if flags.dtype == bool:
        return flags.to_numpy() & is_in_var
    flags = flags.astype(object)
    if not flags.dropna().isin([True, False]).all():
        raise ValueError(f"`mask_var` must be True or False for each feature of {assay.name!r}.")
    return flags.isin([True]).to_numpy() & is_in_var


def _without_masked(assays: dict[str, Assay], masks: Mapping[str, np.ndarray | None]) -> dict[str, Assay]:
    """Leave out an assay that shares its matrix, if its mask lets none of its features through."""
    kept = {}
    for name, assay in assays.items():
        mask = masks[name]
        if assay.is_whole or mask is None or mask.any():
            kept[name] = assay
        else:
            logger.warning("Skipping %r, as `mask_var` marks none of its features.", name)
    return kept or assays


def _check_all_found(assay: Assay, available: Iterable[Assay], mask_request: Any, assay_key: str | None) -> None:
    """Refuse a feature of the assay's modality that is to be fitted, and that has no place in `.raw` or no type."""
    if assay.is_whole and not assay.use_raw:
        return
    adata = assay.adata
    is_lost = np.ones(adata.n_vars, dtype=bool)
    for other in available:
        if other.modality == assay.modality:
            is_lost[other.var_rows[other.var_rows >= 0]] = False
    is_unmatched = np.zeros(adata.n_vars, dtype=bool)
    if assay.use_raw:
        n_copies = adata.var_names.value_counts().reindex(adata.var_names).to_numpy()
        is_unmatched = n_copies != adata.raw.var_names.value_counts().reindex(adata.var_names).to_numpy()
    if not (is_lost | is_unmatched).any():
        return

    mask = _read_mask(Assay.whole(assay.container, assay.modality, use_raw=False), mask_request)
    is_wanted = True if mask is None else mask
    if (unmatched := adata.var_names[is_unmatched & is_wanted]).size:
        raise ValueError(
            f"`use_raw` matches features by name, and `.raw` of modality {assay.modality!r} lacks or repeats "
            f"{listing(unmatched, 3)}. Give both the same names, or leave those features out with `mask_var`."
        )
    if (untyped := adata.var_names[is_lost & is_wanted]).size:
        raise ValueError(
            f"Modality {assay.modality!r} holds several assays, and var[{assay_key!r}] has none for "
            f"{listing(untyped, 3)}. Fill it in, or pass assay_key=None to fit all features as one assay."
        )


def _only_for(assays: dict[str, Assay], available: dict[str, Assay], value: Any) -> Any:
    """Key a dict by the assays that are fitted, and drop its other entries."""
    if not isinstance(value, Mapping):
        return value
    entries = by_assay(value, available, None)
    return {name: entries[name] for name, assay in assays.items() if name in value or assay.modality in value}


def _resolve_settings(assays: dict[str, Assay], likelihood: Any) -> Any:
    """Give a family's settings, such as `Censored`'s limits, as one number or as an array over its features."""
    requests = by_modality(likelihood, list(assays), "auto")
    if not any(isinstance(request, Likelihood) for request in requests.values()):
        return likelihood
    for name, request in requests.items():
        if isinstance(request, Likelihood):
            settings = {key: _setting(assays[name], key, value) for key, value in vars(request).items()}
            requests[name] = replace(request, **settings)
    return requests


def _setting(assay: Assay, key: str, value: Any) -> Any:
    if np.ndim(value) == 0 and not isinstance(value, str):
        return value
    return assay.per_feature(value, f"`{key}`").to_numpy(dtype=float, na_value=np.nan)


def _with_input_positions(assays: dict[str, Assay], options: Options) -> Options:
    """Renumber the positions in programs and links, which count the rows of `var`, as the assays' features stand."""
    if not (options.programs or options.residual_links):
        return options
    sizes = dict(sorted((assay.modality, assay.adata.n_vars) for assay in assays.values()))
    starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    positions = [
        np.where(assay.var_rows >= 0, starts[assay.modality] + assay.var_rows, -1) for assay in assays.values()
    ]
    place_of = {position: place for place, position in enumerate(np.concatenate(positions).tolist()) if position >= 0}

    def renumbered(features: list[FeatureName]) -> list[FeatureName]:
        return [place_of.get(name, f"position {name}") if isinstance(name, int) else name for name in features]

    programs = renamed(options.programs, lambda name: renumbered([name]))
    return replace(options, programs=programs, residual_links=[renumbered(pair) for pair in options.residual_links])


def _without_symbols(assays: dict[str, Assay], gene_symbols: str, options: Options) -> Options:
    """Rewrite programs and links, which use symbols, with the features' own names."""
    by_symbol = Features.named({name: assay.feature_names(gene_symbols) for name, assay in assays.items()})
    by_name = Features.named({name: assay.feature_names() for name, assay in assays.items()})

    def translated(symbol: FeatureName) -> list[FeatureName]:
        return [by_name.full_name(place) for place in by_symbol.find_inputs(symbol)] or [symbol]

    def only(symbol: FeatureName) -> FeatureName:
        feature, *others = translated(symbol)
        if others:
            raise ValueError(f"Several features have the symbol {symbol!r}. Write 'modality:symbol', or use the name.")
        return feature

    programs = renamed(options.programs, translated)
    links = [[only(symbol) for symbol in pair] for pair in options.residual_links]
    return replace(options, programs=programs, residual_links=links)
