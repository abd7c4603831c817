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
from .._model.families import Family, Sites
from .._model.parameters import Parameters
from .._model.problem import Modality, Problem
from .._model.structure import Structure
from .._util import scratch
from .._util.grouping import constant_within, sum_by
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
    problem = posterior.problem
    parameters = posterior.parameters
    loadings = parameters.loadings[:, structure.scored]

    if posterior.projected is not None and included is None:
        weighted_loadings = loadings * posterior.projected.weight[:, None]
        of_data = posterior.projected.values[:, :, structure.scored]
    else:
        weight = feature_weight(posterior.weight, parameters)
        weighted_loadings = loadings * (weight if included is None else weight * included)[:, None]
        of_data = _project_data(posterior, weighted_loadings)

    subtracted = parameters.coefficients * _subtracted_columns(problem, parameters)
    design = problem.design.astype(np.float32)
    n_modalities = len(problem.modalities)
    n_scores = loadings.shape[1]
    values = np.zeros((problem.n_cells, n_modalities, n_scores), np.float32)
    information = np.zeros((n_modalities, n_scores, n_scores))
    for index, modality in enumerate(problem.modalities):
        features = modality.features
        design_slopes = (subtracted[features].T @ weighted_loadings[features]).astype(np.float32)
        has_modality = problem.observed[:, index, None]
        np.subtract(of_data[:, index], np.dot(design, design_slopes), out=values[:, index], where=has_modality)
        information[index] = loadings[features].T @ weighted_loadings[features]
    return Projections(values, information)


def feature_weight(weight: np.ndarray, parameters: Parameters) -> np.ndarray:
    """Find W from the samples' summed weights. It is best for the mean of a typical sample, and the same for all."""
    n_measuring = np.maximum((weight > 0).sum(axis=0), 1)
    return weight_of_mean(weight.sum(axis=0) / n_measuring, parameters)


def weight_of_mean(summed_weight: np.ndarray, parameters: Parameters) -> np.ndarray:
    """Find the precision of a sample's mean on each feature, which its offsets limit however many cells it has."""
    return summed_weight / (1 + summed_weight * parameters.offset_variances.sum(axis=0))


def _subtracted_columns(problem: Problem, parameters: Parameters) -> np.ndarray:
    """Pick the intercept, and the covariates that vary within a sample among the cells that they act on.

    `Problem.of_samples` looks at all cells. By that rule a sample's antibody dose would vary, and be subtracted,
    if it were recorded as zero in the cells that lack the antibodies.
    """
    hierarchy = problem.hierarchy
    acts_on = np.array([parameters.coefficients[modality.features].any(axis=0) for modality in problem.modalities])
    n_columns = problem.design.shape[1]
    subtracted = np.zeros(n_columns, dtype=bool)
    subtracted[0] = True
    for column in range(1, n_columns):
        cells = problem.observed[:, acts_on[:, column]].any(axis=1)
        if cells.any():
            values = problem.design[cells, column, None]
            subtracted[column] = not constant_within(hierarchy.sample_of_cell[cells], values, hierarchy.n_samples).all()
    return subtracted


def _project_data(posterior: Posterior, weighted_loadings: np.ndarray) -> np.ndarray:
    """`Λ' W t`, (cells, modalities, D)."""
    problem = posterior.problem
    if problem.is_exact:
        work = partial(_project_values, problem.modalities, weighted_loadings.astype(np.float32))
        pieces = problem.blocks.total(work, np.arange(problem.n_cells))
    else:
        pieces = posterior.total(
            partial(_project_working_values, weighted_loadings, mean_weight(problem, posterior.weight))
        )
    return problem.blocks.per_cell(pieces, problem.n_cells)


def mean_weight(problem: Problem, weight: np.ndarray) -> np.ndarray:
    """Average each feature's weight over the cells of a sample that have its modality, (samples, p)."""
    n_cells = sum_by(problem.hierarchy.sample_of_cell, problem.observed, problem.hierarchy.n_samples)
    return np.maximum(weight / np.maximum(n_cells, 1)[:, problem.modality_of_feature], 1e-12)


def _project_values(
    modalities: list[Modality], weighted_loadings: np.ndarray, block: Block, cells: np.ndarray
) -> list[np.ndarray]:
    """Gaussian values are on the scale of η already, and needn't be made dense."""
    projected = np.zeros((len(cells), len(modalities), weighted_loadings.shape[1]), np.float32)
    for index, modality in enumerate(modalities):
        part = block[index]
        projected[part.cells, index] = modality.times(part.matrix, weighted_loadings[modality.features])
    return [projected]


def _project_working_values(
    weighted_loadings: np.ndarray, sample_weight: np.ndarray, predictions: list[Prediction]
) -> list[np.ndarray]:
    projected = []
    for prediction in predictions:
        modality = prediction.modality
        eta = prediction.mean - prediction.log_size[:, None]
        typical_weight = sample_weight[prediction.samples, modality.features]
        working = working_values(modality.family, eta, prediction.sites, typical_weight)
        projected.append(working @ weighted_loadings[modality.features])
    return [np.stack(projected, axis=1).astype(np.float32)]


def working_values(family: Family, eta: np.ndarray, sites: Sites, typical_weight: np.ndarray) -> np.ndarray:
    """Bring values to the scale of η by one Newton step from the fitted η, which lacks the size factors here."""
    # Dividing by each entry's own weight would let a single count in a silent gene decide the mean.
    step = np.divide(sites.gradient, typical_weight, out=scratch.empty(eta.shape, np.result_type(eta, typical_weight)))
    if family.is_discrete:
        relative_depth = sites.weight.sum(axis=1) / typical_weight.sum(axis=1)
        step /= np.maximum(relative_depth, 1e-6)[:, None]
    step += eta
    return step
