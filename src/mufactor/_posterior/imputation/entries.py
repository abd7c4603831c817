"""Every entry of some features, imputed."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..cells import Posterior
from ..entries import gather
from ..prediction import Prediction
from .corrected import Corrector
from .refinement import Refinement


def impute_entries(
    corrector: Corrector, posterior: Posterior, features: np.ndarray, teacher: tuple[Corrector, Posterior]
) -> np.ndarray:
    """Find the predictive means, their variances and the observed values, as (3, cells, features).

    What the model misses is learnt from the `teacher`'s cells, which may be the same ones.
    """
    problem = posterior.problem
    refinements = []
    for index, modality in enumerate(problem.modalities):
        is_asked = index in problem.modality_of_feature[features]
        if corrector.calibration is None or modality.family.has_bounds or not is_asked:
            continue
        has_modality = problem.observed[:, index]
        if has_modality.any() and (modality.has_gaps or not modality.present.all()):
            refinements.append(Refinement(*teacher, index, of_gaps=True))
        if not has_modality.all():
            refinements.append(Refinement(*teacher, index, of_gaps=False))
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
