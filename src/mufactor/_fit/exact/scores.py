"""The pass that ends an exact fit or projection: every cell's scores, and what no scores could fit."""

from __future__ import annotations

import numpy as np

from ..._data import matrices
from ..._data.source import Block
from ..._model.parameters import Parameters
from ..._model.problem import Problem
from ..._posterior.cells import misfit_of
from ..._util import linalg
from ..._util.grouping import each_group
from .group_posterior import GroupPosterior, times_each
from .groups import Groups


def score_cells(problem: Problem, groups: Groups, fit: GroupPosterior) -> tuple[np.ndarray, np.ndarray]:
    """Find the scores (cells, L), and the misfit (cells, modalities) that `Posterior` describes."""
    scores, misfit = problem.blocks.total(_Scorer(problem, groups, fit), groups.of_cell, groups.design_deviations)
    return problem.blocks.per_cell(scores, problem.n_cells), problem.blocks.per_cell(misfit, problem.n_cells)


class _Scorer:
    """Scores one block. Slopes are those of the covariates that vary within groups, and then the loadings."""

    def __init__(self, problem: Problem, groups: Groups, fit: GroupPosterior) -> None:
        parameters: Parameters = fit.parameters
        latent_slopes = parameters.latent_coefficients.T
        self.modalities = problem.modalities
        self.pattern_of_group = groups.pattern
        self.covariance = fit.covariance
        self.design_weights = (fit.design_weights @ fit.covariance + latent_slopes)[:, groups.varying]
        # What a cell's score adds to its own projection is the same throughout its group.
        self.group_scores = fit.mean + fit.donors.location[groups.sample] + groups.design @ latent_slopes
        self.group_scores -= times_each(fit.coupling.covariance, groups.means @ fit.weights)

        precision = problem.present / parameters.dispersion
        slopes = np.hstack([parameters.coefficients[:, groups.varying], parameters.loadings])
        baseline = fit.donors.sample_offsets[groups.sample] + groups.design @ parameters.coefficients.T
        self.weighted_slopes = slopes * precision[:, None]
        self.raw_precision = precision / problem.scale**2
        self.raw_baselines = []
        self.projected_baselines = []
        self.inverse_grams = []
        for modality in self.modalities:
            features = modality.features
            self.raw_baselines.append(modality.center + modality.scale * baseline[:, features])
            self.projected_baselines.append(baseline[:, features] @ self.weighted_slopes[features])
            self.inverse_grams.append(linalg.pseudo_inverse(slopes[features].T @ self.weighted_slopes[features]))

    def __call__(self, block: Block, groups: np.ndarray, design: np.ndarray) -> tuple[list, list]:
        n_cells, n_design = design.shape
        scores = np.zeros((n_cells, self.group_scores.shape[1]))
        rows = [part.cells if len(part.cells) < n_cells else np.s_[:] for part in block]
        projections = []
        for modality, part, cells in zip(self.modalities, block, rows, strict=True):
            projections.append(modality.times(part.matrix, self.weighted_slopes[modality.features]))
            scores[cells] += projections[-1][:, n_design:]
        for pattern, cells in each_group(self.pattern_of_group[groups]):
            scores[cells] = scores[cells] @ self.covariance[pattern]
            if n_design:
                scores[cells] += design[cells] @ self.design_weights[pattern]
        scores += self.group_scores[groups]

        misfit = np.zeros((n_cells, len(block)))
        for index, (modality, part, cells) in enumerate(zip(self.modalities, block, rows, strict=True)):
            precision = self.raw_precision[modality.features]
            squares = matrices.row_squares(part.matrix, groups[cells], self.raw_baselines[index], precision)
            cross = projections[index] - self.projected_baselines[index][groups[cells]]
            squares -= np.einsum("nd,nd->n", cross @ self.inverse_grams[index], cross)
            misfit[cells, index] = misfit_of(squares, modality.present.sum(), cross.shape[1])
        return [scores], [misfit]
