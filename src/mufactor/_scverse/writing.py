"""Write results. Everything is computed before the first slot is touched."""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .._model import packed, parallel
from .._model.estimator import FactorModel
from .._model.labels import match
from .._model.posterior import Posterior
from .._model.projections import unshrunk_projections
from .._model.state import to_state
from .container import Container, Data
from .keys import FORMAT_VERSION, Keys


@parallel.instead_of_blas()
def write_fit(
    data: Data,
    cells: pd.Index,
    keys: Keys,
    model: FactorModel,
    posterior: Posterior,
    arguments: Mapping[str, Any],
    positions: Mapping[str, np.ndarray],
    *,
    projected: bool = False,
) -> None:
    """Store a fit or a projection, and clear all that an earlier one left under the key.

    `arguments["modalities"]` maps the model's modalities to the object's, and `positions` gives each of their
    features' place among the model's, or -1.
    """
    layout = model.fit_.layout
    projections = unshrunk_projections(posterior, layout.structure, layout.schema.names)
    obsm = _cell_results(keys, model, posterior) | {keys.projections: projections.values.reshape(len(cells), -1)}
    features = _feature_results(keys, model)
    record = _record(model, arguments) | {"projected": projected, "projection_information": projections.information}
    targets = {arguments["modalities"][name]: places for name, places in positions.items()}
    record |= {"id": zlib.crc32(obsm[keys.scores].data), "n_cells": len(cells)}
    clear(writable(data), keys, targets)
    write_cells(data, cells, obsm=obsm)
    write_features(data, features, targets)
    for name in targets:
        Container(data).modalities[name].uns[keys.stamp] = record["id"]
    data.uns[keys.uns] = record


def check_writable(data: Data, copy: bool = False) -> None:
    """Refuse, before any work, an object that the results couldn't be written to."""
    for part in (data, *Container(data).modalities.values()):
        if part.isbacked and (copy or part.is_view):
            raise ValueError(
                "A backed object can't be copied, nor a view of one written to. Call `.to_memory()` first."
            )


def writable(data: Data) -> Data:
    """Detach a view from its parent, and bring a MuData up to date with its modalities."""
    container = Container(data)
    if data.is_view:
        # scanpy and muon do the same. Neither library has a public way to detach in place.
        data._init_as_actual(data.copy())
    for modality in data.mod.values() if container.is_multimodal else ():
        if modality.is_view:
            modality._init_as_actual(modality.copy())
    if container.is_multimodal and not (container.cells.equals(data.obs_names) and _features_are_current(data)):
        data.update()
    return data


def clear(data: Data, keys: Keys, targets: Collection[str]) -> None:
    """Remove an earlier fit with its derived results and pulled copies, and any fit's features from `targets`."""
    modalities, earlier = Container(data).modalities, data.uns.get(keys.uns)
    old = earlier.get("id") if isinstance(earlier, Mapping) else None
    stamped = {name: own for name, own in modalities.items() if keys.stamp in own.uns}
    written = [own for name, own in stamped.items() if name in targets or own.uns[keys.stamp] == old]
    for modality in written:
        del modality.uns[keys.stamp]
    was_fitted = old is not None or keys.scores in data.obsm
    for slot, names in keys.by_slot().items():
        pulled = [f"{modality}:{name}" for modality in modalities for name in names]
        for owner in (*[data] * was_fitted, *(written if slot.startswith("var") else ())):
            for name in (*names, *pulled):
                if name in getattr(owner, slot):
                    del getattr(owner, slot)[name]


def write_cells(
    data: Data, cells: pd.Index, *, obsm: Mapping[str, np.ndarray] | None = None, obs: Mapping[str, Any] | None = None
) -> None:
    """Write results that are in the order of `cells` to a writable object."""
    order = slice(None) if cells.equals(data.obs_names) else cells.get_indexer(data.obs_names)
    for name, values in (obsm or {}).items():
        data.obsm[name] = values[order]
    for name, values in (obs or {}).items():
        data.obs[name] = values[order]


def write_features(data: Data, results: Mapping[str, np.ndarray], positions: Mapping[str, np.ndarray]) -> None:
    """Write results for the model's features to each modality's `var` and `varm`, and to the MuData's."""
    container = Container(data)
    targets = [(container.modalities[name], places) for name, places in positions.items()]
    if container.is_multimodal:
        combined = np.full(data.n_vars, -1)
        for name, places in reversed(list(positions.items())):
            rows = _feature_rows(data, name)
            combined[rows >= 0] = places[rows[rows >= 0]]
        targets.append((data, combined))
    for target, places in targets:
        for name, values in results.items():
            taken = values[places]
            taken[places < 0] = 0 if values.ndim == 2 else {"f": np.nan, "b": False, "i": -1}[values.dtype.kind]
            (target.varm if values.ndim == 2 else target.var)[name] = taken


def _feature_rows(data: Data, name: str) -> np.ndarray:
    """Find each of a MuData's features in one modality, or -1."""
    names, stacked = data.mod[name].var_names, _stacked_names(data)
    if data.axis == -1:
        return match(data.var_names, names)
    start = sum(data.mod[other].n_vars for other in list(data.mod)[: list(data.mod).index(name)])
    rows = (np.arange(len(stacked)) if stacked.equals(data.var_names) else match(data.var_names, stacked)) - start
    return np.where((rows >= 0) & (rows < len(names)), rows, -1)


def _stacked_names(data: Data) -> pd.Index:
    first, *others = (modality.var_names for modality in data.mod.values())
    return first.append(others)


def _features_are_current(data: Data) -> bool:
    names = _stacked_names(data)
    return bool((names.unique() if data.axis == -1 else names).equals(data.var_names))


def _cell_results(keys: Keys, model: FactorModel, posterior: Posterior) -> dict[str, np.ndarray]:
    problem, schema = posterior.problem, model.fit_.layout.schema
    scores, loadings = np.ascontiguousarray(posterior.scores[:, : model.n_components_]), model.standardized_components_
    owner = np.array([schema.names.index(modality.name) for modality in problem.modalities])
    first = np.unique(owner, return_index=True)[1]
    results = {
        keys.scores: scores,
        keys.variance: posterior.variances(model.n_components_),
        keys.scaled: scores @ packed.root(loadings @ loadings.T),
        keys.observed: problem.observed[:, first],
    }
    if problem.discrete.any():
        results[keys.size_factors] = np.exp(problem.log_size[:, first])
    return results


def _feature_results(keys: Keys, model: FactorModel) -> dict[str, np.ndarray]:
    results = {
        keys.loadings: model.components_.T,
        keys.donor_effects: model.donor_effects_.T,
        keys.psi: model.noise_variance_,
        keys.donor_var: model.donor_variance_,
        keys.mean: model.mean_,
        keys.used: model.used_features_,
        keys.index: np.arange(model.n_features_in_),
    }
    if model.n_donor_factors:
        results[keys.donor_loadings] = model.donor_components_.T
    if model.fit_.effects.has_samples:
        results[keys.sample_var] = model.sample_variance_
    return results


def _record(model: FactorModel, arguments: Mapping[str, Any]) -> dict[str, Any]:
    state, layout = to_state(model), model.fit_.layout
    options = json.loads(state["options"])
    params = options | dict(arguments) | {"n_factors": layout.structure.n_free, "likelihood": model.likelihoods_}
    del params["n_components"], params["progress"], params["target_sums"]
    params["modalities"] = layout.schema.names
    return {
        "format_version": FORMAT_VERSION,
        "params": {name: _storable(value) for name, value in params.items() if value is not None},
        "arguments": json.dumps(arguments),
        "factor_names": np.array(layout.factor_names, dtype=object),
        "donors": model.donors_.copy(),
        "log_likelihood": model.log_likelihood_,
        "objective": model.objective_,
        "aic": model.aic_,
        "bic": model.bic_,
        "converged": model.converged_,
        "n_iter": model.n_iter_,
        "factor_covariance": model.factor_covariance_.copy(),
        "model": state,
    }


def _storable(value: Any) -> Any:
    """Keep a parameter as it is where `uns` can, and as JSON where it can't."""
    if isinstance(value, Mapping) and all(
        "/" not in key and isinstance(item, str | None) for key, item in value.items()
    ):
        return {key: item for key, item in value.items() if item is not None}
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return np.array(value, dtype=object)
    return value if isinstance(value, str | int | float) else json.dumps(value)
