"""Values from a fitted model: those expected at given scores, and new cells drawn at random."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from .._model.families import Family, Noise
from .._model.levels import Hierarchy
from .._model.sampling import draw_latent
from .._util.labels import by_modality
from .result import FitResult


def expected_values(fit: FitResult, scores: np.ndarray) -> np.ndarray:
    """Find the means of all input features, for a typical donor, the covariates' means and size factor 1."""
    eta = fit.parameters.coefficients[:, 0] + scores @ fit.predicting_loadings.T
    return _observe(fit, eta, lambda family, mean, noise: family.moments(mean, np.zeros_like(mean), noise)[0])


def draw_cells(
    fit: FitResult, hierarchy: Hierarchy, obs: pd.DataFrame | None, size_factors: Any, rng: np.random.Generator
) -> np.ndarray:
    """Draw all input features for new donors, samples and cells."""
    schema = fit.schema
    has_everything = np.ones((len(hierarchy.sample_of_cell), len(schema.names)), dtype=bool)
    design = schema.design.encode(obs, schema.names, has_everything)
    scores, offsets = draw_latent(fit.parameters, hierarchy, design, rng)
    eta = np.hstack([design, scores]) @ fit.parameters.slopes.T + offsets[hierarchy.sample_of_cell]
    sizes = by_modality(size_factors, schema.names, None)
    for modality, features in zip(schema.modalities, schema.spans, strict=True):
        if sizes[modality.name] is not None and modality.depth.method != "none":
            eta[:, features] += np.log(np.asarray(sizes[modality.name], dtype=float))[:, None]
    return _observe(fit, eta, lambda family, mean, noise: family.sample(mean, noise, rng))


def _observe(fit: FitResult, eta: np.ndarray, observe: Callable[[Family, np.ndarray, Noise], np.ndarray]) -> np.ndarray:
    """Take η of the fitted features to values of all input features. Those that weren't used get their mean."""
    input_mean = np.concatenate([modality.input_mean for modality in fit.schema.modalities])
    values = np.tile(input_mean, (len(eta), 1))
    for modality, features in zip(fit.schema.modalities, fit.schema.spans, strict=True):
        standardised = observe(modality.family(), eta[:, features], fit.parameters.noise(features))
        values[:, fit.features.fitted[features]] = modality.center + modality.scale * standardised
    twins = fit.schema.twins
    values[:, twins.inputs] = twins.shift + twins.slope * values[:, fit.features.fitted[twins.originals]]
    return values
