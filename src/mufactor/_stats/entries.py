"""Gather a result for every entry of one modality: residuals, fitted values or imputed ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from .._model import memory
from .._model.posterior import Posterior
from .._model.prediction import Prediction


def gather(
    posterior: Posterior,
    name: str,
    columns: np.ndarray,
    compute: Callable[[Prediction], Sequence[np.ndarray]],
    cells: np.ndarray | None = None,
) -> np.ndarray:
    """Stack the arrays that `compute` makes, as (arrays, cells, columns). `columns` must be used features."""
    n_cells = posterior.problem.n_cells if cells is None else len(cells)
    memory.require(32 * n_cells * len(columns), "This table", "Ask for fewer cells or features.")
    return np.concatenate(posterior.total(partial(_of_tile, name, columns, compute), cells), axis=1)


def _of_tile(
    name: str, columns: np.ndarray, compute: Callable[[Prediction], Sequence[np.ndarray]], predictions: list[Prediction]
) -> list[np.ndarray]:
    own = [prediction for prediction in predictions if prediction.modality.name == name]
    computed = np.concatenate([prediction.modality.columns for prediction in own])
    order = np.argsort(computed)
    values = np.concatenate([np.stack(compute(prediction)) for prediction in own], axis=2)
    return [values[:, :, order[np.searchsorted(computed, columns, sorter=order)]]]
