"""Gather a result for every entry of some features: residuals, fitted values or imputed ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from .._util.memory import require_memory
from .cells import Posterior
from .prediction import Prediction

Compute: TypeAlias = Callable[[list[Prediction], int], Sequence[np.ndarray]]
"""Takes a tile's predictions and a modality's place among them."""

BYTES_PER_ENTRY = 32


def gather(posterior: Posterior, features: np.ndarray, compute: Compute) -> np.ndarray:
    """Stack the arrays that `compute` makes of each modality, as (arrays, cells, features)."""
    n_entries = posterior.problem.n_cells * len(features)
    require_memory(BYTES_PER_ENTRY * n_entries, "This table", "Ask for fewer cells or features.")
    return np.concatenate(posterior.total(partial(_of_tile, features, compute)), axis=1)


def _of_tile(features: np.ndarray, compute: Compute, predictions: list[Prediction]) -> list[np.ndarray]:
    pieces = []
    places = []
    for index, prediction in enumerate(predictions):
        span = prediction.modality.features
        wanted = np.flatnonzero((features >= span.start) & (features < span.stop))
        if len(wanted):
            arrays = np.stack(compute(predictions, index))
            pieces.append(arrays[:, :, features[wanted] - span.start])
            places.append(wanted)
    as_asked = np.argsort(np.concatenate(places))
    return [np.concatenate(pieces, axis=2)[:, :, as_asked]]
