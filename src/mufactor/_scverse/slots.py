"""What a fit puts in the slots of cells and of features."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from anndata import AnnData

from .._data.inputs import Aligned
from .._fit.estimates import Estimates, OverInputs
from .._fit.result import FitResult
from .._posterior.cells import Posterior
from .._store.keys import Keys
from .._util.labels import match
from .assays import Assay
from .container import Data


class CellResults(NamedTuple):
    """What is kept of the cells' posterior."""

    scores: np.ndarray
    variances: np.ndarray
    observed: np.ndarray
    """Which cells had which of the model's modalities."""

    @classmethod
    def of(cls, fit: FitResult, posterior: Posterior) -> CellResults:
        return cls(fit.scores(posterior), fit.variances(posterior), posterior.problem.observed)

    def uncalibrated(self, fit: FitResult) -> CellResults:
        """Give the model's own results, for methods that undo its shrinkage."""
        if fit.calibration is None:
            return self
        return CellResults(*fit.calibration.undo(*self), self.observed)


def feature_slots(keys: Keys, fit: FitResult) -> dict[str, np.ndarray]:
    """Make the public copies of the model, with a row for each input feature. Matrices go to `varm`."""
    estimates = Estimates(fit)
    over_inputs = OverInputs(fit)
    slots = {
        keys.loadings: over_inputs.effects(estimates.loadings),
        keys.donor_effects: over_inputs.effects(estimates.donor_effects),
        keys.psi: over_inputs.variances(estimates.psi),
        keys.donor_var: over_inputs.variances(estimates.donor_variance),
        keys.mean: over_inputs.intercepts(estimates.intercepts),
        keys.used: over_inputs.used,
        keys.index: np.arange(len(fit.features.input_names)),
    }
    if fit.sign_probabilities is not None:
        slots[keys.sign_probability] = over_inputs.probabilities(fit.sign_probabilities)
    if fit.donor_factor_names:
        slots[keys.donor_loadings] = over_inputs.effects(estimates.donor_loadings)
    if fit.has_samples:
        slots[keys.sample_var] = over_inputs.variances(estimates.sample_variance)
    return slots


def read_places(part: Data, keys: Keys) -> np.ndarray:
    """Read each of a part's features' place among the model's input features, or -1."""
    return part.var[keys.index].to_numpy(dtype=float, na_value=-1).astype(np.intp)


def places_of(fit: FitResult, modalities: Mapping[str, Aligned], assays: Mapping[str, Assay]) -> dict[str, np.ndarray]:
    """Give each feature in the `var` of the assays' modalities its place among the model's input features, or -1."""
    places: dict[str, np.ndarray] = {}
    for name, assay in assays.items():
        columns = modalities[name].columns
        var_rows = assay.var_rows if columns is None else np.where(columns >= 0, assay.var_rows[columns], -1)
        inputs = np.r_[fit.features.inputs_of(name)]
        of_modality = places.setdefault(assay.modality, np.full(assay.adata.n_vars, -1))
        of_modality[var_rows[var_rows >= 0]] = inputs[var_rows >= 0]
    return places


def raw_columns(fit: FitResult, modalities: Mapping[str, Aligned], assays: Mapping[str, Assay]) -> dict[str, list[int]]:
    """List the input features' columns of `.raw`, for the modalities in which `raw_columns_by_name` finds others."""
    listed = {}
    for name, assay in assays.items():
        if not assay.use_raw:
            continue
        found = modalities[name].columns
        columns = assay.columns if found is None else np.where(found >= 0, assay.columns[found], -1)
        if not np.array_equal(columns, raw_columns_by_name(fit, name, assay.adata)):
            listed[name] = columns.tolist()
    return listed


def raw_columns_by_name(fit: FitResult, modality: str, adata: AnnData) -> np.ndarray:
    """Find a modality's input features in `.raw`, which keeps its names when those of `var` are changed."""
    return match(fit.features.input_names[fit.features.inputs_of(modality)], adata.raw.var_names.astype(str))
