"""Notice a query that was preprocessed differently from the fitted data, which would give plausible wrong scores."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .._model import matrices
from .._model.blocks import Block, Blocks
from .._model.inputs import Aligned
from .._model.posterior import Posterior
from .._model.prediction import Prediction
from .._model.schema import Schema

LARGEST_DEPTH_RATIO, LARGEST_RESIDUAL = 1.25, 5.0
_REMEDY = "Preprocess the query as the reference was, or pass `check_values=False` if it is."


def target_sums(inputs: Mapping[str, Aligned]) -> dict[str, float]:
    """Find the `target_sum` of each modality that is `log1p` of normalised counts, from a few of its cells."""
    found = {}
    for name, aligned in inputs.items():
        cells, source = np.flatnonzero(aligned.rows >= 0)[:16], aligned.source(np.arange(aligned.matrix.shape[1]))
        totals = np.concatenate(Blocks([source], cells).total(_unlogged_totals)) if len(cells) else np.zeros(0)
        if len(totals := totals[totals > 0]) > 2 and np.ptp(totals) < 1e-3 * totals[0] < 1e6:
            found[name] = float(totals[0])
    return found


def check_query(
    schema: Schema, fitted_sums: Mapping[str, float], inputs: Mapping[str, Aligned], posterior: Posterior
) -> None:
    """Refuse another kind of values, another `target_sum`, or values far outside what the model expects."""
    problem, kinds = posterior.problem, {modality.name: modality.kind for modality in schema.modalities}
    for modality, observed in zip(problem.modalities, problem.observed.T, strict=True):
        if observed.sum() >= 10 and modality.kind != kinds[modality.name]:
            raise ValueError(
                f"Modality {modality.name!r} was fitted to {kinds[modality.name]}, "
                f"but the query has {modality.kind}. {_REMEDY}"
            )
    for name, total in target_sums(inputs).items():
        if abs(np.log(total / fitted_sums.get(name, total))) > np.log(LARGEST_DEPTH_RATIO):
            raise ValueError(
                f"Modality {name!r} was fitted after `normalize_total(target_sum={fitted_sums[name]:.6g})`, "
                f"but the query's cells sum to {total:.6g}. {_REMEDY}"
            )
    few = matrices.evenly_spaced(problem.n_cells, 64)
    for modality, sizes in zip(problem.modalities, np.hstack(posterior.total(_residual_sizes, few)), strict=True):
        if (sizes > LARGEST_RESIDUAL).sum() > (sizes > 0).sum() / 2:
            raise ValueError(f"The values of modality {modality.name!r} are far outside the fitted range. {_REMEDY}")


def _unlogged_totals(block: Block) -> list[np.ndarray]:
    return [np.expm1(np.minimum(matrices.to_dense(block[0].matrix), 50), dtype=np.float64).sum(axis=1)]


def _residual_sizes(predictions: list[Prediction]) -> list[np.ndarray]:
    """Find each cell's root mean squared residual in each modality, or zero."""
    residuals = [prediction.residuals() for prediction in predictions]
    return [np.sqrt([np.nansum(own**2, axis=1) / np.maximum(np.isfinite(own).sum(axis=1), 1) for own in residuals])]
