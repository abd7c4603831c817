"""Store a fit or a projection."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from .._data.hashes import hash_blocks
from .._data.inputs import Observations
from .._fit.result import FitResult
from .._model.problem import Problem
from .._posterior.cells import Posterior
from .._posterior.unshrunk import unshrunk_projections
from .._prepare.preparation import Preparation
from .._store.fingerprint import hash_column, hash_labels, hash_numbers, to_slot
from .._store.keys import Keys
from .._store.record import Record, write_record
from .._util import parallel
from .container import Container
from .ownership import release_fit
from .request import Request
from .slots import CellResults, feature_slots, places_of, raw_columns
from .transaction import Slot, Transaction, check_cells_listed
from .update import Update


def check_room(container: Container, keys: Keys, targets: Collection[str]) -> None:
    """Refuse, before any work, to fit these modalities where the result couldn't be stored."""
    transaction = Transaction(container)
    check_cells_listed(container)
    release_fit(transaction, keys, targets)
    needed = keys.of_every_fit()
    transaction.require_free(Slot(None, "uns", keys.uns))
    for name in needed["obsm"]:
        transaction.require_free(Slot(None, "obsm", name))
    for modality in (*targets, None):
        for attribute in ("var", "varm"):
            for name in needed[attribute]:
                transaction.require_free(transaction.slot(modality, attribute, name))
    for modality in targets:
        transaction.require_free(transaction.slot(modality, "uns", keys.stamp))


@parallel.instead_of_blas()
def stage_fit(
    container: Container,
    keys: Keys,
    request: Request,
    fit: FitResult,
    posterior: Posterior,
    cells: CellResults,
    *,
    preparations: list[Preparation],
    is_projection: bool,
) -> Update:
    """Prepare to write a fit in place of any earlier one under the key, and of all that was derived from that."""
    observations = request.observations
    origin = replace(request.origin, raw_columns=raw_columns(fit, observations.modalities, request.assays))
    projections = unshrunk_projections(posterior, fit.structure)
    obsm = {
        keys.scores: cells.scores,
        keys.variance: cells.variances,
        keys.scaled: parallel.product(cells.scores, fit.embedding_scale),
        keys.observed: cells.observed,
        keys.projections: projections.values.reshape(len(cells.scores), -1),
    }
    if any(modality.family.takes_size_factors for modality in posterior.problem.modalities):
        obsm[keys.size_factors] = np.exp(posterior.problem.log_size)
    fit_id = zlib.crc32(cells.scores.data)
    fingerprint = _fingerprint(fit_id, fit, observations, posterior.problem, obsm)
    obsm[keys.fingerprint] = to_slot(fingerprint.values())
    of_features = feature_slots(keys, fit)
    places = places_of(fit, observations.modalities, request.assays)

    transaction = Transaction(container)
    users_entries = release_fit(transaction, keys, places)
    for name, values in obsm.items():
        transaction.put_cells("obsm", name, values)
    for name, values in of_features.items():
        transaction.put_features(name, values, places)
    for modality in places:
        transaction.put(transaction.slot(modality, "uns", keys.stamp), fit_id)
    slots = {
        "obsm": list(obsm),
        "varm": [name for name, values in of_features.items() if values.ndim == 2],
        "var": [name for name, values in of_features.items() if values.ndim == 1],
    }
    record = Record(fit, origin, preparations, fit_id, is_projection, projections.information, list(fingerprint), slots)
    return Update(transaction, keys, users_entries | write_record(record), {}, places)


def _fingerprint(
    fit_id: int, fit: FitResult, observations: Observations, problem: Problem, obsm: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Say of each cell which fit scored it and which cell it was, and hash its results and all that they came from."""
    n_cells = observations.n_cells
    columns = {"fit": np.full(n_cells, fit_id, dtype=np.uint32), "cell": np.arange(n_cells, dtype=np.uint32)}
    columns |= parallel.total(lambda name: {f"obsm {name}": hash_numbers(obsm[name])}, list(obsm))
    if fit.has_donors:
        columns["donor"] = hash_labels(observations.donors)
    if fit.has_samples:
        columns["sample"] = hash_labels(observations.samples)
    assert observations.obs is not None
    for covariate, column in observations.obs.items():
        columns[f"covariate {covariate}"] = hash_column(column)
    for name, hashes in _hash_modalities(fit, observations, problem).items():
        columns[f"values {name}"] = hashes
    return columns


def _hash_modalities(fit: FitResult, observations: Observations, problem: Problem) -> dict[str, np.ndarray]:
    """Hash each cell's values from the problem's blocks, which may be cached. What those leave out is read anew."""
    of_blocks = hash_blocks(problem.blocks)
    hashes = {}
    for name, aligned in observations.modalities.items():
        index = fit.features.modality_index(name)
        is_done = problem.observed[:, index] & problem.modalities[index].present.all()
        of_others = fit.schema.modalities[index].hash_values(aligned.without_cells(np.flatnonzero(is_done)))
        hashes[name] = np.where(is_done, of_blocks[:, index], of_others)
    return hashes
