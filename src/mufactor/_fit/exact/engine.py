"""The exact engine, for Gaussian modalities that each cell has whole or not at all."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._model.families import Slopes
from ..._model.parameters import Parameters
from ..._model.problem import KnownEffects, Problem
from ..._model.structure import Structure
from ..._posterior.cells import Posterior
from ..._posterior.donors import DonorPosterior
from ..._posterior.shared_error import SharedError
from ..._util import linalg
from ..summaries import Summaries, WithinSums
from ..update import Step
from .group_posterior import GroupPosterior
from .groups import Groups
from .scatter import Scatter
from .scores import score_cells
from .start import Seeds, gaussian_start

PRECISION_RANGE = 0.001, 0.03
"""In standard errors. The coarser is ample, but with few features steps cost so little that the finer is free."""
FEATURES_AT_COARSEST = 1000
ROUGH_PRECISION = 0.3


class ExactState(NamedTuple):
    """The posterior follows from the parameters alone."""

    parameters: Parameters

    def means(self) -> list[np.ndarray]:
        return []

    def moved_to(self, parameters: Parameters, means: list[np.ndarray]) -> ExactState:
        return ExactState(parameters)


class ExactEngine:
    """Expectations under the exact posterior. After the first passes, only wide patterns read the data."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.groups = Groups(problem)
        finest, coarsest = PRECISION_RANGE
        self.precision = float(np.clip(coarsest * problem.n_features / FEATURES_AT_COARSEST, finest, coarsest))

    @cached_property
    def scatter(self) -> Scatter:
        return Scatter(self.problem, self.groups)

    def start(
        self, structure: Structure, rng: np.random.Generator, seeds: Seeds | None = None, *, roughly: bool = False
    ) -> ExactState:
        precision = ROUGH_PRECISION if roughly else self.precision
        return ExactState(gaussian_start(self.scatter, structure, precision, seeds))

    def resume(self, parameters: Parameters, scores: np.ndarray | None, known: KnownEffects | None) -> ExactState:
        return ExactState(parameters)

    def settle(self, state: ExactState, *, roughly: bool = False) -> ExactState:
        return state

    def objective(self, state: ExactState) -> float:
        return self.summarise(state)[1].objective

    def advance(self, state: ExactState, summaries: Summaries, step: Step) -> ExactState:
        return ExactState(step.parameters)

    def change_basis(self, state: ExactState, basis: np.ndarray) -> ExactState:
        return ExactState(state.parameters.change_basis(basis))

    def summarise(self, state: ExactState) -> tuple[ExactState, Summaries]:
        """Run the E-step."""
        parameters = state.parameters
        groups = self.groups
        fit = GroupPosterior(self.problem, groups, parameters)
        cross, grams = self.scatter.products(fit.weights, fit.design_weights[:, groups.varying], fit.covariance)
        cross += groups.deviations.T @ (groups.size[:, None] * fit.mean)[groups.partial]
        moments = fit.pattern_moments(grams)

        # The features are regressed on the scores `z = B x + ζ`, and not on ζ.
        n_design = parameters.coefficients.shape[1]
        to_scores = np.eye(moments.shape[1])
        to_scores[n_design:, :n_design] = parameters.latent_coefficients
        channel_grams = to_scores @ fit.channel_moments(moments) @ to_scores.T
        cross = np.hstack([groups.design_cross, cross]) @ to_scores.T

        precision = 1 / parameters.dispersion
        within = []
        for modality, channel in zip(self.problem.modalities, groups.channel_of_modality, strict=True):
            scale = precision[modality.features]
            within.append(
                WithinSums(linalg.pack(channel_grams[None, channel]), scale, cross[modality.features].T * scale)
            )
        squares = self._residual_squares(parameters.slopes, cross, channel_grams)
        noise = Slopes((squares * precision - groups.n_free) / 2, groups.n_free / 2)

        fixed = parameters.coefficients + parameters.loadings @ parameters.latent_coefficients
        beside_design = self._residual_squares(fixed, groups.design_cross, channel_grams[:, :n_design, :n_design])
        n_varying = len(groups.varying)
        explained = np.vdot(fit.covariance, grams[:, n_varying:, n_varying:])
        objective = fit.log_density + (explained - (beside_design * precision)[self.problem.present].sum()) / 2
        of_means = _slopes_of_means(groups, fit.donors)
        return state, Summaries(objective, fit.donors, within, moments.sum(axis=0), noise, of_means)

    def posterior(self, state: ExactState) -> Posterior:
        """Infer every cell's scores."""
        problem = self.problem
        groups = self.groups
        parameters = state.parameters
        fit = GroupPosterior(problem, groups, parameters)
        scores, misfit = score_cells(problem, groups, fit)
        return Posterior(
            problem,
            parameters,
            scores=scores,
            own_covariance=linalg.pack(fit.covariance).T,
            own_index=problem.patterns[1],
            shared=SharedError(fit.donors, fit.coupling),
            weight=fit.donors.evidence.weight,
            misfit=misfit,
        )

    def _residual_squares(self, slopes: np.ndarray, cross: np.ndarray, channel_grams: np.ndarray) -> np.ndarray:
        """Sum each feature's squared residuals within samples. `slopes` and `cross` are (p, d), the grams (M, d, d)."""
        terms = -2 * cross
        for modality, channel in zip(self.problem.modalities, self.groups.channel_of_modality, strict=True):
            terms[modality.features] += slopes[modality.features] @ channel_grams[channel]
        return self.groups.squares + np.einsum("pd,pd->p", slopes, terms)


def _slopes_of_means(groups: Groups, donors: DonorPosterior) -> Slopes:
    """Find what the samples' means say about ψ."""
    observed, expected = donors.squared_residuals
    # A sample's mean has the variance ψ / n.
    half_psi = donors.parameters.dispersion / 2
    of_observed = np.einsum("sp,sp->p", observed, groups.inverse_size)
    of_expected = np.einsum("sp,sp->p", expected, groups.inverse_size)
    return Slopes(half_psi * (of_observed - of_expected), half_psi * of_expected)
