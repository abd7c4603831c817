"""The one pass over the data that the test of invariance needs: sums over each unit's cells, for each feature."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from .._posterior.cells import Posterior
from .._posterior.prediction import Prediction
from .._util.grouping import ByGroup, rows_by
from .grouped_cells import GroupedCells

N_PLAIN_SUMS = 5
"""The sums that don't involve the scores."""


class UnitSums(NamedTuple):
    """Of one modality, as (units, features). Gradients and weights are the log-likelihood's derivatives in η."""

    gradient: np.ndarray
    weight: np.ndarray
    squared_gradient: np.ndarray
    absorbed: np.ndarray
    """The part of `weight` that goes into fitting the scores and offsets, and so isn't left in the residuals."""
    n_observed: np.ndarray
    gradient_by_scores: np.ndarray
    """(units, features, factors)."""
    weight_by_scores: np.ndarray
    """(units, features, factors)."""


class _EntryTerms(NamedTuple):
    """What is summed, as (cells, features)."""

    gradient: np.ndarray
    weight: np.ndarray
    """It is (features,) if all cells have the same."""
    eta_variance: np.ndarray
    is_observed: np.ndarray

    def take(self, rows: np.ndarray) -> _EntryTerms:
        weight = self.weight if self.weight.ndim == 1 else self.weight[rows]
        return _EntryTerms(self.gradient[rows], weight, self.eta_variance[rows], self.is_observed[rows])


def unit_sums(posterior: Posterior, grouped: GroupedCells, n_factors: int) -> list[UnitSums]:
    """Find the sums of each modality."""
    unit_of_cell = np.zeros(posterior.problem.n_cells, dtype=np.intp)
    unit_of_cell[grouped.cells] = grouped.units.of_cell
    cells = grouped.cells
    if posterior.problem.blocks.in_memory:
        # Most tiles then hold one unit, and needn't be split.
        cells = cells[np.argsort(grouped.units.of_cell, kind="stable")]
    totals = posterior.total(partial(_sum_tile, unit_of_cell, posterior.scores[:, :n_factors]), cells)
    return [_unstack(total.full(len(grouped.units))) for total in totals]


def _sum_tile(unit_of_cell: np.ndarray, scores: np.ndarray, predictions: list[Prediction]) -> tuple[ByGroup, ...]:
    """Find each modality's stacked sums, for the units that this tile of cells holds."""
    cells = predictions[0].cells
    tile_scores = scores[cells]
    units, place = np.unique(unit_of_cell[cells], return_inverse=True)
    rows_of_units = rows_by(place, len(units))
    of_modalities = []
    for prediction in predictions:
        terms = _entry_terms(prediction)
        if len(units) == 1:
            sums = [_stacked_sums(terms, tile_scores)]
        else:
            sums = [_stacked_sums(terms.take(rows), tile_scores[rows]) for rows in rows_of_units]
        of_modalities.append(ByGroup(units, np.stack(sums)))
    return tuple(of_modalities)


def _entry_terms(prediction: Prediction) -> _EntryTerms:
    is_observed = ~np.isnan(prediction.values)
    if prediction.modality.family.is_conjugate and is_observed.all():
        # The commonest case needs none of the objective that `sites` evaluates.
        weight = 1 / prediction.noise.dispersion
        gradient = (prediction.values - prediction.mean) * weight
        return _EntryTerms(gradient, weight, prediction.variance, is_observed)
    sites = prediction.sites
    eta_variance = prediction.leverage / np.maximum(sites.weight, 1e-300)
    return _EntryTerms(sites.gradient, sites.weight, eta_variance, is_observed)


def _stacked_sums(terms: _EntryTerms, scores: np.ndarray) -> np.ndarray:
    """Sum over one unit's cells. The fields of `UnitSums` are stacked in order, (sums, features), so that tiles add."""
    # The column of ones gives the plain sums in the same products.
    regressors = np.column_stack([np.ones(len(scores)), scores])
    gradients = regressors.T @ terms.gradient
    if terms.weight.ndim == 1:
        weights = np.outer(regressors.sum(axis=0), terms.weight)
        absorbed = terms.weight**2 * terms.eta_variance.sum(axis=0)
    else:
        weights = regressors.T @ terms.weight
        absorbed = np.einsum("np,np,np->p", terms.weight, terms.weight, terms.eta_variance)
    squared_gradient = np.einsum("np,np->p", terms.gradient, terms.gradient)
    n_observed = np.count_nonzero(terms.is_observed, axis=0)
    return np.vstack([gradients[0], weights[0], squared_gradient, absorbed, n_observed, gradients[1:], weights[1:]])


def _unstack(stacked: np.ndarray) -> UnitSums:
    """Name the parts of all units' stacked sums, (units, sums, features)."""
    gradient, weight, squared_gradient, absorbed, n_observed = stacked[:, :N_PLAIN_SUMS].swapaxes(0, 1)
    gradient_by_scores, weight_by_scores = np.split(stacked[:, N_PLAIN_SUMS:].mT, 2, axis=2)
    return UnitSums(
        gradient=gradient,
        weight=weight,
        squared_gradient=squared_gradient,
        absorbed=absorbed,
        n_observed=n_observed,
        gradient_by_scores=gradient_by_scores,
        weight_by_scores=weight_by_scores,
    )
