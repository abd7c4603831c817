"""Every entry of some features, imputed."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..cells import Posterior
from ..entries import gather
from ..prediction import Prediction
from .corrected import Corrector
from .refinement import Refinement


def impute_entries(posterior: Posterior, corrector: Corrector, features: np.ndarray) -> np.ndarray:
    """Find the predictive means, their variances and the observed values, as (3, cells, features)."""
    problem = posterior.problem
    refinements = []
    for index, modality in enumerate(problem.modalities):
        # All of a modality's features are learnt together, so that a result doesn't depend on which were asked for.
        targets = np.flatnonzero(modality.present)
        if corrector.calibration is None or index not in problem.modality_of_feature[features] or len(targets) == 0:
            continue
        if modality.has_gaps:
            refinements.append(Refinement(posterior, corrector, index, targets, of_gaps=True))
        if not problem.observed[:, index].all():
            refinements.append(Refinement(posterior, corrector, index, targets, of_gaps=False))
    return gather(posterior, features, partial(_of_modality, corrector, refinements))


def _of_modality(
    corrector: Corrector, refinements: list[Refinement], predictions: list[Prediction], index: int
) -> tuple[np.ndarray, ...]:
    tile = corrector.tile(predictions)
    mean, variance = corrector.expected(tile, index)
    for refinement in refinements:
        if refinement.index == index:
            refinement.refine(tile, mean, variance)
    return mean, variance, predictions[index].raw_values
