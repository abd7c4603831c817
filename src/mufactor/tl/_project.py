from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from .._classes.embedding import adjusted_scores
from .._fit.inference import infer
from .._scverse.assays import find_assays, read_use_raw
from .._scverse.classes import (
    ScoredCells,
    class_names,
    load_classes,
    read_batch,
    read_measurements,
    stage_classes,
)
from .._scverse.container import Container, Data
from .._scverse.matching import Match, match_query
from .._scverse.query import check_query
from .._scverse.reading import MatrixReader, check_var_column, read_observations
from .._scverse.request import Request
from .._scverse.results import result_names
from .._scverse.slots import CellResults
from .._scverse.stored import Stored
from .._scverse.update import Update
from .._scverse.writing import check_room, stage_fit
from .._store.classes import Classes, write_classes
from .._store.keys import CLASSES, Keys
from .._util.labels import by_modality
from .._util.messages import logger


def project(
    query: Data,
    reference: Data,
    *,
    same_donors: bool = False,
    donor_key: str | None = None,
    sample_key: str | None = None,
    modality: str | None = None,
    layer: str | bool | Mapping[str, str | None] | None = None,
    use_raw: bool | Mapping[str, bool] | None = None,
    size_factor_key: str | Mapping[str, str] | None = None,
    gene_symbols: str | None = None,
    check_values: bool = True,
    key: str = "factor",
    key_added: str | None = None,
) -> None:
    """Score new cells and donors with a model that was fitted to others.

    Features are matched by name. Those that the query lacks, and whole modalities, count as unobserved.
    Preprocess the query as the reference was, with the same `target_sum`.

    Parameters
    ----------
    query
        The new cells.
    reference
        An object with a fit. Its matrices aren't read. If its features have been renamed, the query may have either
        their new names or their old ones.
    same_donors
        Whether a donor label that the reference has means the same donor, whose fitted effects are then reused.
        Otherwise all effects are inferred from the query.
    donor_key, sample_key, layer, size_factor_key
        Where to find these in the query, if not where the reference had them. `layer=False` means `.X`.
    use_raw
        Whether to read the query's `.raw`. By default it is read if the reference's was, unless `layer` is given.
    modality
        Where one object is an AnnData and the other a MuData: the modality that the AnnData stands for.
        By default, the one whose features it has.
    gene_symbols
        A `var` column of the query to match with the reference's feature names.
    check_values
        Whether to refuse a query that is evidently preprocessed differently, such as raw counts for logged data.
    key
        The reference's fit.
    key_added
        The key to write. By default `key`.

    Returns
    -------
    `None`. It writes the slots of :func:`factor` to `query`, with the reference's parameters and the query's own
    scores and donor effects, so that the other tools work on it. If the reference has :func:`latent_classes`, the
    query gets those classes and a place in that embedding. Its batches follow `same_donors`, and where it lacks one of
    the reference's `batch_key` columns, it counts as one new batch.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=800, n_factors=3)
    >>> is_new = (mdata.obs["donor"] == "donor1").to_numpy()
    >>> reference, query = mdata[~is_new].copy(), mdata[is_new].copy()
    >>> mf.tl.factor(reference, 3, donor_key="donor")
    >>> mf.tl.project(query, reference)
    >>> query.obsm["X_factor"].shape
    (100, 3)
    """
    stored = Stored(reference, key)
    container = Container(query)
    keys = Keys(key_added or key)
    if same_donors:
        stored.provenance.check_labels()
    check_var_column(container, gene_symbols)
    matched = _find_modalities(stored, container, modality, gene_symbols, use_raw, has_layer=layer is not None)
    assays = {name: found.assay for name, found in matched.items()}
    layers = stored.origin.layer if layer is None else by_modality(layer or None, stored.fit.modality_names, None)
    origin = replace(
        stored.origin,
        donor_key=donor_key or _inherited(stored.origin.donor_key, stored.fit.has_donors, container),
        sample_key=sample_key or _inherited(stored.origin.sample_key, stored.fit.has_samples, container),
        modalities={name: assay.modality for name, assay in assays.items()},
        layer={name: None if assay.use_raw and layer is None else layers.get(name) for name, assay in assays.items()},
        from_raw=[name for name, assay in assays.items() if assay.use_raw],
        size_factor_key=stored.origin.size_factor_key if size_factor_key is None else size_factor_key,
    )
    reader = MatrixReader()
    modalities = {
        name: reader.read(found.assay, origin.layer[name], columns=found.columns) for name, found in matched.items()
    }
    observations = read_observations(container, modalities, origin, stored.fit.options)
    check_room(container, keys, origin.modalities.values())

    posterior = infer(stored.fit, observations, reuse=same_donors)
    if check_values:
        check_query(stored, container, modalities, posterior)
    fit = replace(stored.fit, effects=stored.fit.effects.of_projection(posterior))

    results = CellResults.of(fit, posterior)
    request = Request(observations, fit.options, origin, assays)
    preparations = stored.record.preparations
    update = stage_fit(container, keys, request, fit, posterior, results, preparations=preparations, is_projection=True)
    cells = ScoredCells(fit, results, posterior.problem.hierarchy, observations.obs)
    for name in result_names(stored, "latent_classes"):
        _carry_classes(stored, name, cells, origin.sample_key, update, same_donors)
    update.commit()


def _find_modalities(
    reference: Stored,
    query: Container,
    chosen: str | None,
    gene_symbols: str | None,
    use_raw: bool | Mapping[str, bool] | None,
    *,
    has_layer: bool,
) -> dict[str, Match]:
    """Match the model's modalities. By default those that were fitted from `.raw` are read there, if there is one."""

    def match_in(wanted: bool | Mapping[str, bool]) -> dict[str, Match]:
        assays = find_assays(query, reference.origin.assay_key, read_use_raw(query, wanted))
        return match_query(reference, assays, chosen, gene_symbols)

    if use_raw is not None:
        return match_in(use_raw)
    from_raw = reference.origin.from_raw
    if has_layer or not from_raw or all(modality.raw is None for modality in query.modalities.values()):
        return match_in(False)
    in_raw = match_in(True)
    if in_raw.keys() <= set(from_raw):
        return in_raw
    return match_in({found.assay.modality: found.assay.use_raw and name in from_raw for name, found in in_raw.items()})


def _inherited(key: str | None, is_modelled: bool, query: Container) -> str | None:
    """Keep the reference's column, unless the model doesn't need it and the query lacks it."""
    return key if is_modelled or key in query.column_names() else None


def _carry_classes(
    reference: Stored, name: str, query: ScoredCells, sample_key: str | None, update: Update, same_donors: bool
) -> None:
    """Give the query's cells the reference's classes, and a place in its embedding."""
    classes = load_classes(reference, name)
    batches = _read_batches(update.transaction.container, classes, sample_key)
    measurements, annotations = read_measurements(query, batches, classes.sample_key)
    fit, cells = classes.fit.infer(measurements.values, annotations, reuse=same_donors)
    probabilities, scores = adjusted_scores(fit, cells, measurements, np.random.default_rng(0))
    known_levels, _ = classes.fit.labels.find(fit.labels, reuse=same_donors)
    points = scores @ query.fit.embedding_scale
    alignment, embedding = classes.alignment.carry(points, probabilities, cells.levels[cells.unit], known_levels)

    # Classes with a name of their own have slots that don't start with the key, and these could collide.
    is_rekeyed = name != CLASSES and update.keys.uns != reference.keys.uns
    new_name = f"{update.keys.uns}_{name}" if is_rekeyed else name
    keys = update.keys.classes(new_name)
    info = replace(reference.index[name], entries=[new_name], slots=keys.slots())
    carried = replace(classes, fit=fit, alignment=alignment)
    update.make_room(new_name, info.tool, info.entries, info.slots)
    stage_classes(update.transaction, keys, carried, class_names(reference, name, classes), probabilities, embedding)
    update.add(new_name, info, [write_classes(carried, query.fit.factor_names)])


def _read_batches(query: Container, classes: Classes, sample_key: str | None) -> pd.DataFrame:
    """Read the columns that the reference's classes were mixed over, under the reference's names."""
    batches = pd.DataFrame(index=pd.RangeIndex(len(query.cells)))
    for key in classes.batch_keys:
        query_key = sample_key if sample_key and key == classes.sample_key else key
        try:
            batches[key] = read_batch(query, query_key)
        except KeyError:
            logger.info("The query has no %r, and counts as one new batch.", query_key)
            batches[key] = "(query)"
    return batches
