"""Hold a query against a stored fit."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .._data.inputs import Aligned
from .._fit.query import Reference
from .._posterior.cells import Posterior
from .container import Container
from .provenance import read_obsm
from .stored import Stored

LARGEST_MEAN_SHIFT = 0.1
"""Between the scores that the same cells have in the reference and in the query."""


def reference_of(stored: Stored) -> Reference:
    hashes = [stored.provenance.value_hashes(name) for name in stored.fit.modality_names]
    return Reference(stored.fit, stored.record.preparations, hashes)


def check_query(reference: Stored, query: Container, inputs: Mapping[str, Aligned], posterior: Posterior) -> None:
    """Refuse a query with traces of other preprocessing, unless its cells prove to be the reference's own."""
    objection = reference_of(reference).objection(inputs, posterior)
    if objection and not _has_fitted_scores(reference, query, posterior):
        raise ValueError(objection)


def _has_fitted_scores(reference: Stored, query: Container, posterior: Posterior) -> bool:
    """Say whether the reference has cells of these names, with much the same scores and the same mean."""
    cells = reference.cells
    has_scores = reference.keys.scores in reference.container.data.obsm and (reference.container.table_rows >= 0).all()
    if not (has_scores and cells.is_unique and query.cells.isin(cells).all()):
        return False
    stored = read_obsm(reference.container, reference.keys.scores)[cells.get_indexer(query.cells)]
    shifts = reference.fit.scores(posterior) - stored
    # Unrelated cells would be twice the prior's variance apart.
    return bool(np.mean(shifts**2) < 1 and np.abs(shifts.mean(axis=0)).max(initial=0) < LARGEST_MEAN_SHIFT)
