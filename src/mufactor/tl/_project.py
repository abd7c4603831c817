from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .._model.labels import listing, match, unknown
from .._model.schema import ModalitySchema, by_modality
from .._scverse import reading, writing
from .._scverse.classes import Classes, read_batch
from .._scverse.container import Container, Data
from .._scverse.keys import Keys
from .._scverse.preprocessing import check_query
from .._scverse.stored import Stored
from ._latent_classes import carry_classes

logger = logging.getLogger("mufactor")


def project(
    query: Data,
    reference: Data,
    *,
    same_donors: bool = False,
    donor_key: str | None = None,
    sample_key: str | None = None,
    modality: str | None = None,
    layer: str | bool | Mapping[str, str | None] | None = None,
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
        An object with a fit. Only its `uns[key]` is read.
    same_donors
        Whether a donor label that the reference has means the same donor, whose fitted effects are then reused.
        Otherwise all effects are inferred from the query.
    donor_key, sample_key, layer, size_factor_key
        Where to find these in the query, if not where the reference had them. `layer=False` means `.X`.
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
    stored, container, keys = Stored(reference, key), Container(query), Keys(key_added or key)
    writing.check_writable(query)
    reading.check_var_column(container, gene_symbols)
    model = stored.model
    schema = model.fit_.layout.schema
    names = _pair_modalities(stored, container, modality, gene_symbols)
    overrides = {"donor_key": donor_key, "sample_key": sample_key, "size_factor_key": size_factor_key}
    arguments: dict[str, Any] = stored.arguments | {
        name: value for name, value in overrides.items() if value is not None
    }
    for name, is_modelled in (
        ("donor_key", model.fit_.effects.has_donors),
        ("sample_key", model.fit_.effects.has_samples),
    ):
        if not is_modelled and overrides[name] is None and arguments[name] not in container.column_names():
            arguments[name] = None
    layers = stored.arguments["layer"] if layer is None else by_modality(layer or None, schema.names, None)
    arguments |= {"modalities": names, "layer": {name: layers.get(name) for name in names}}
    inputs, positions = {}, {}
    for own in (own for own in schema.modalities if own.name in names):
        columns = _match_features(own, container, names[own.name], gene_symbols)
        logger.info(
            "%s: the query has %d of %d fitted features.", own.name, (columns[own.used] >= 0).sum(), len(own.used)
        )
        inputs[own.name] = reading.read_modality(container, names[own.name], layers.get(own.name), columns=columns)
        positions[own.name] = np.full(container.modality(names[own.name]).n_vars, -1)
        positions[own.name][columns[columns >= 0]] = model.modalities_[own.name].start + np.flatnonzero(columns >= 0)
    metadata = reading.read_metadata(container, names, arguments, model.get_params())
    classes = Classes.load(stored)
    batches = _read_batches(container, classes, arguments["sample_key"])
    posterior = model._infer(inputs, metadata, reuse=same_donors)
    if check_values:
        check_query(schema, stored.arguments["target_sums"], inputs, posterior)
    effects = model.fit_.effects.of_projection(posterior, schema.positions(posterior.problem))
    model._adopt(replace(model.fit_, effects=effects))
    writing.write_fit(query, container.cells, keys, model, posterior, arguments, positions, projected=True)
    if classes is not None:
        carry_classes(classes, Stored(query, keys.uns), batches, same_donors=same_donors)


def _read_batches(query: Container, classes: Classes | None, sample_key: str | None) -> pd.DataFrame:
    """Read the columns that the reference's classes were mixed over, under the reference's names."""
    batches = pd.DataFrame(index=pd.RangeIndex(len(query.cells)))
    if classes is None:
        return batches
    for key in classes.batch_keys:
        own = sample_key if sample_key and key == classes.sample_key else key
        try:
            batches[key] = read_batch(query, own)
        except KeyError:
            logger.info("The query has no %r, and counts as one new batch.", own)
            batches[key] = "(query)"
    return batches


def _match_features(schema: ModalitySchema, container: Container, name: str, gene_symbols: str | None) -> np.ndarray:
    """Match names, without the prefixes that `MuData.var_names_make_unique` adds."""
    found = reading.feature_names(container.modality(name), gene_symbols)
    wanted = (feature.removeprefix(f"{schema.name}:") for feature in schema.names)
    return match(wanted, (feature.removeprefix(f"{name}:").removeprefix(f"{schema.name}:") for feature in found))


def _pair_modalities(
    stored: Stored, container: Container, chosen: str | None, gene_symbols: str | None
) -> dict[str, str]:
    """Map the model's modalities to the query's."""
    schemas = stored.model.fit_.layout.schema.modalities
    if container.is_multimodal and (common := {s.name: s.name for s in schemas if s.name in container.modalities}):
        return common
    if container.is_multimodal and len(schemas) > 1:
        raise ValueError(f"The query has none of the modalities {listing(s.name for s in schemas)}. Rename its own.")
    pairs = [(schema, name) for schema in schemas for name in container.modalities]
    if chosen is not None:
        choices = [name if container.is_multimodal else schema.name for schema, name in pairs]
        if chosen not in choices:
            raise KeyError(unknown("modality", chosen, choices))
        pairs = [pairs[choices.index(chosen)]]
    shares = [
        (_match_features(schema, container, name, gene_symbols)[schema.used] >= 0).mean() for schema, name in pairs
    ]
    if sum(share > max(shares) / 2 for share in shares) > 1:
        raise ValueError("The features could belong to more than one modality. Say which with `modality=`.")
    schema, name = pairs[int(np.argmax(shares))]
    return {schema.name: name}
