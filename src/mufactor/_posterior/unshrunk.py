"""Unshrunk scores, in a form that can be averaged over any set of cells.

For each cell and modality this is `Λ' W (t - ν - C w)`, with t the data on the scale of η. Its mean over a unit,
multiplied by the inverse of `Λ' W Λ`, estimates the unit's mean score without pulling it toward any other unit.
Only covariates that vary within samples are subtracted. The others belong in the test's own design.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from .._data.source import Block
from .._model.parameters import Parameters
from .._model.problem import Modality, Problem
from .._model.structure import Structure
from .._util.grouping import constant_within
from .cells import Posterior
from .prediction import Prediction


class Projections(NamedTuple):
    """For the factors and then the donor factors: D columns in all."""

    values: np.ndarray
    """(cells, modalities, D), and zero where a cell lacks the modality."""
    information: np.ndarray
    """`Λ' W Λ` for each modality, (modalities, D, D)."""


def unshrunk_projections(posterior: Posterior, structure: Structure, included: np.ndarray | None = None) -> Projections:
    """Project onto the loadings. `included` leaves out some of the fitted features."""
    problem, parameters, hierarchy = posterior.problem, posterior.parameters, posterior.problem.hierarchy
    loadings = parameters.loadings[:, structure.scored]
    # These weights are best for the mean of a typical sample, and are the same for all cells.
    weight = posterior.weight.sum(axis=0) / np.maximum((posterior.weight > 0).sum(axis=0), 1)
    weight = weight_of_mean(weight, parameters)
    weighted = loadings * (weight if included is None else weight * included)[:, None]
    removed = _subtracted_columns(problem, parameters)

    if problem.is_exact:
        pieces = problem.blocks.total(partial(_of_data, problem.modalities, weighted), np.arange(problem.n_cells))
    else:
        counts = [np.bincount(hierarchy.sample_of_cell, own, hierarchy.n_samples) for own in problem.observed.T]
        mean_weight = posterior.weight / np.maximum(np.column_stack(counts), 1)[:, problem.modality_of_feature]
        pieces = posterior.total(partial(_of_working_data, weighted, np.maximum(mean_weight, 1e-12)))
    own_values = problem.blocks.per_cell(pieces, problem.n_cells)
    design = problem.design.astype(np.float32)
    values = np.zeros((problem.n_cells, len(problem.modalities), loadings.shape[1]), np.float32)
    information = np.zeros((len(problem.modalities), *[loadings.shape[1]] * 2))
    for index, modality in enumerate(problem.modalities):
        own, cells = modality.features, problem.observed[:, index]
        fixed = ((parameters.coefficients[own] * removed).T @ weighted[own]).astype(np.float32)
        np.subtract(own_values[:, index], np.dot(design, fixed), out=values[:, index], where=cells[:, None])
        information[index] = loadings[own].T @ weighted[own]
    return Projections(values, information)


def weight_of_mean(summed_weight: np.ndarray, parameters: Parameters) -> np.ndarray:
    """Find the precision of a sample's mean on each feature, which its offsets limit however many cells it has."""
    return summed_weight / (1 + summed_weight * (parameters.donor_variance + parameters.sample_variance))


def _subtracted_columns(problem: Problem, parameters: Parameters) -> np.ndarray:
    """Pick the intercept, and the covariates that vary within a sample among the cells that they act on."""
    hierarchy, removed = problem.hierarchy, np.ones(problem.design.shape[1], dtype=bool)
    acts = np.array([parameters.coefficients[modality.features].any(axis=0) for modality in problem.modalities])
    for column in range(1, len(removed)):
        cells = problem.observed[:, acts[:, column]].any(axis=1)
        values = problem.design[cells, column, None]
        removed[column] = (
            cells.any() and not constant_within(hierarchy.sample_of_cell[cells], values, hierarchy.n_samples).all()
        )
    return removed


def _of_data(modalities: list[Modality], weighted: np.ndarray, block: Block, cells: np.ndarray) -> list[np.ndarray]:
    values = np.zeros((len(cells), len(modalities), weighted.shape[1]), np.float32)
    for index, (modality, part) in enumerate(zip(modalities, block, strict=True)):
        values[part.cells, index] = modality.times(part.matrix, weighted[modality.features])
    return [values]


def _of_working_data(weighted: np.ndarray, mean_weight: np.ndarray, predictions: list[Prediction]) -> list[np.ndarray]:
    values = []
    for prediction in predictions:
        modality, sites = prediction.modality, prediction.sites
        # Dividing by each entry's own weight would let a single count in a silent gene decide the mean.
        typical = mean_weight[:, modality.features][prediction.samples] * modality.family.information_share(
            prediction.noise
        )
        if modality.family.is_discrete:
            typical *= np.maximum(sites.weight.sum(axis=1) / typical.sum(axis=1), 1e-6)[:, None]
        working = prediction.mean - prediction.log_size[:, None] + sites.gradient / typical
        values.append(working @ weighted[modality.features])
    return [np.stack(values, axis=1).astype(np.float32)]
