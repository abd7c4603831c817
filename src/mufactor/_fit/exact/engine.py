"""The exact engine, for Gaussian modalities that each cell has whole or not at all."""

from __future__ import annotations

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..._data.source import Block
from ..._model.families import Slopes
from ..._model.parameters import Parameters
from ..._model.problem import KnownEffects, Modality, Problem
from ..._model.structure import Structure
from ..._posterior.cells import Posterior
from ..._posterior.donors import DonorPosterior, SampleMeans
from ..._posterior.shared_error import Coupling, SharedError
from ..._util import linalg
from ..._util.grouping import each_group
from ..summaries import Summaries, WithinSums
from ..update import Step
from .groups import Groups
from .scatter import Scatter, project
from .start import gaussian_start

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


class _GroupPosterior(NamedTuple):
    covariance: np.ndarray
    """V: one cell's covariance in each pattern, given its sample's effects."""
    weights: np.ndarray
    """Ψ⁻¹Λ."""
    design_weights: np.ndarray
    """What the design takes from `y' weights` in each pattern, (patterns, c, L)."""
    mean: np.ndarray
    """Each group's mean ζ."""
    coupling: Coupling
    donors: DonorPosterior
    log_density: float
    """All of the log-likelihood but the terms in the scatter."""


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

    def start(self, structure: Structure, rng: np.random.Generator, *, roughly: bool = False) -> ExactState:
        precision = ROUGH_PRECISION if roughly else 2 * self.precision
        return ExactState(gaussian_start(self.scatter, structure, precision, rng))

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
        parameters, groups = state.parameters, self.groups
        fit = self._infer(parameters)
        cross, grams = self.scatter.products(fit.weights, fit.design_weights[:, groups.varying], fit.covariance)
        cross += groups.deviations.T @ (groups.size[:, None] * fit.mean)
        moments = self._pattern_moments(fit, grams)
        n_design, n_varying = parameters.coefficients.shape[1], len(groups.varying)
        to_scores = np.eye(moments.shape[1])
        to_scores[n_design:, :n_design] = parameters.latent_coefficients
        channel_grams = to_scores @ self._within_channels(fit, moments) @ to_scores.T
        cross = np.hstack([groups.design_cross, cross]) @ to_scores.T

        slopes, psi, within = parameters.slopes, parameters.dispersion, []
        fixed = parameters.coefficients + parameters.loadings @ parameters.latent_coefficients
        squares = groups.squares - 2 * (slopes * cross).sum(axis=1)
        unexplained = groups.squares - 2 * (fixed * groups.design_cross).sum(axis=1)
        for modality, channel in zip(self.problem.modalities, groups.channel_of_modality, strict=True):
            features, gram = modality.features, channel_grams[channel]
            squares[features] += (slopes[features] @ gram * slopes[features]).sum(axis=1)
            unexplained[features] += (fixed[features] @ gram[:n_design, :n_design] * fixed[features]).sum(axis=1)
            within.append(WithinSums(linalg.pack(gram[None]), 1 / psi[features], cross[features].T / psi[features]))
        explained = np.vdot(fit.covariance, grams[:, n_varying:, n_varying:])
        objective = fit.log_density + (explained - (unexplained / psi)[self.problem.present].sum()) / 2
        n_free = np.maximum(groups.feature_size - 1, 0).sum(axis=0)
        noise = Slopes((squares / psi - n_free) / 2, n_free / 2)
        return state, Summaries(objective, fit.donors, within, moments.sum(axis=0), noise, _slopes_of_means(fit.donors))

    def posterior(self, state: ExactState) -> Posterior:
        """Infer every cell's scores."""
        problem, groups, parameters = self.problem, self.groups, state.parameters
        fit = self._infer(parameters)
        # What a cell's score adds to its own projection is the same throughout its group.
        group_scores = fit.mean + fit.donors.location[groups.sample] + groups.design @ parameters.latent_coefficients.T
        group_scores -= _each(fit.covariance[groups.pattern], groups.means @ fit.weights)
        design_weights = (fit.design_weights @ fit.covariance + parameters.latent_coefficients.T)[:, groups.varying]
        constants = fit.weights, design_weights, fit.covariance, group_scores, groups.pattern
        work = partial(_block_scores, problem.modalities, *constants)
        pieces = problem.blocks.total(work, groups.of_cell, groups.design_deviations)
        return Posterior(
            problem,
            parameters,
            scores=problem.blocks.per_cell(pieces, problem.n_cells),
            own_covariance=linalg.pack(fit.covariance).T,
            own_index=problem.patterns[1],
            shared=SharedError(fit.donors, fit.coupling),
            weight=fit.donors.evidence.weight,
        )

    def _infer(self, parameters: Parameters) -> _GroupPosterior:
        groups, phi = self.groups, parameters.cell_covariance
        (n_samples, n_channels), n_latent = groups.channel_size.shape, len(phi)
        weights = parameters.loadings / parameters.dispersion[:, None] * self.problem.present[:, None]
        information, design_weights = self._channel_sums(parameters, weights)
        system = np.eye(n_latent) + phi @ np.tensordot(groups.pattern_channels, information, axes=1)
        covariance = linalg.symmetric(np.linalg.solve(system, phi[None]))

        design = groups.design[:, None] - groups.channel_design[groups.sample]
        design *= groups.pattern_channels[groups.pattern][:, :, None]
        gradient = groups.deviations @ weights + np.tensordot(design, design_weights, axes=2)
        mean = _each(covariance[groups.pattern], gradient)
        # The cells' own posteriors treat the samples' means as known. Taking that information back out
        # leaves what the deviations alone say about the channel means.
        blocks = (groups.overlap @ covariance.reshape(-1, n_latent**2)).reshape(-1, n_channels, n_channels, *phi.shape)
        base = blocks.transpose(0, 1, 3, 2, 4).reshape(n_samples, n_channels * n_latent, -1)
        removed = np.einsum("sm,mn,mkl->smknl", groups.channel_size, np.eye(n_channels), information).reshape(
            base.shape
        )
        coupling = Coupling.of(base, removed, groups.of_cell, groups.sample, groups.reach, covariance[groups.pattern])
        base_mean = groups.channel_means(mean).reshape(n_samples, -1)
        cell_mean = _each(coupling.widen, base_mean)
        evidence = SampleMeans(
            groups.sample_means,
            groups.feature_size / parameters.dispersion,
            groups.channel_of_modality,
            groups.channel_design,
            cell_mean.reshape(n_samples, n_channels, n_latent),
            linalg.symmetric(coupling.widen @ base),
        )
        donors = DonorPosterior(self.problem, parameters, evidence)

        restored = _each(removed, cell_mean)
        log_density = donors.log_evidence + 0.5 * (
            np.vdot(groups.size[:, None] * gradient, mean)
            + np.vdot(base_mean, restored)
            - groups.size @ np.linalg.slogdet(system)[1][groups.pattern]
            + np.linalg.slogdet(coupling.widen)[1].sum()
            - groups.feature_size.sum(axis=0) @ np.log(2 * np.pi * parameters.dispersion * self.problem.scale**2)
        )
        pull = (restored + _each(coupling.widen.mT, donors.pull.reshape(n_samples, -1))).reshape(donors.pull.shape)
        mean += _each(coupling.covariance, np.einsum("gm,gmk->gk", groups.reach, pull[groups.sample]))
        by_pattern = np.tensordot(groups.pattern_channels, design_weights, axes=1)
        return _GroupPosterior(covariance, weights, by_pattern, mean, coupling, donors, log_density)

    def _channel_sums(self, parameters: Parameters, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`Λ'Ψ⁻¹Λ` and `-(C + ΛB)'Ψ⁻¹Λ` over each channel's features."""
        n_design, slopes = parameters.coefficients.shape[1], parameters.slopes
        sums = np.zeros((self.groups.channel_size.shape[1], slopes.shape[1], weights.shape[1]))
        for modality, channel in zip(self.problem.modalities, self.groups.channel_of_modality, strict=True):
            sums[channel] += slopes[modality.features].T @ weights[modality.features]
        information = sums[:, n_design:]
        return information, -(sums[:, :n_design] + parameters.latent_coefficients.T @ information)

    def _pattern_moments(self, fit: _GroupPosterior, grams: np.ndarray) -> np.ndarray:
        """`E Σ (x, ζ)(x, ζ)'` over each pattern's cells."""
        groups, covariance = self.groups, fit.covariance
        (n_patterns, n_design, n_latent), n_varying = fit.design_weights.shape, len(groups.varying)
        embed = np.zeros((n_patterns, n_design + n_latent, n_varying + n_latent))
        embed[:, groups.varying, np.arange(n_varying)] = 1
        embed[:, n_design:, n_varying:] = covariance
        moments = embed @ grams @ embed.mT
        means = np.hstack([groups.design, fit.mean])
        for pattern in range(n_patterns):
            members = groups.pattern == pattern
            moments[pattern] += (means[members].T * groups.size[members]) @ means[members]
            moments[pattern, n_design:, n_design:] += groups.size[members].sum() * covariance[pattern]
        widen, n_channels = fit.coupling.widen, groups.reach.shape[1]
        shared = widen.mT @ (fit.coupling.removed - fit.donors.sample_curvature @ widen)
        shared = shared.reshape(-1, n_channels, n_latent, n_channels, n_latent).transpose(0, 1, 3, 2, 4)
        shared = (groups.overlap.T @ shared.reshape(-1, n_latent**2)).reshape(covariance.shape)
        moments[:, n_design:, n_design:] += covariance @ shared @ covariance
        return linalg.symmetric(moments)

    def _within_channels(self, fit: _GroupPosterior, moments: np.ndarray) -> np.ndarray:
        """`E Σ (x, ζ)(x, ζ)'` over each channel's cells, around their samples' means."""
        groups, prior = self.groups, fit.donors.evidence.cell_covariance
        (n_samples, n_channels), n_latent = groups.channel_size.shape, fit.mean.shape[1]
        means = groups.channel_means(np.hstack([groups.design, fit.mean])).transpose(1, 0, 2)
        within = np.tensordot(groups.pattern_channels.T, moments, axes=1)
        within -= (means.mT * groups.channel_size.T[:, None, :]) @ means
        covariance = prior - prior @ fit.donors.sample_curvature @ prior
        covariance = covariance.reshape(n_samples, n_channels, n_latent, n_channels, n_latent)
        within[:, -n_latent:, -n_latent:] -= np.einsum("sm,smkml->mkl", groups.channel_size, covariance)
        return linalg.symmetric(within)


def _slopes_of_means(donors: DonorPosterior) -> Slopes:
    """Find what the samples' means say about ψ."""
    observed, expected = donors.squared_residuals
    noise = 0.5 / np.where(donors.evidence.weight > 0, donors.evidence.weight, np.inf)
    return Slopes(((observed - expected) * noise).sum(axis=0), (expected * noise).sum(axis=0))


def _each(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[:, :, None])[:, :, 0]


def _block_scores(
    modalities: list[Modality],
    weights: np.ndarray,
    design_weights: np.ndarray,
    covariance: np.ndarray,
    group_scores: np.ndarray,
    pattern_of_group: np.ndarray,
    block: Block,
    groups: np.ndarray,
    design: np.ndarray,
) -> list[np.ndarray]:
    scores, patterns = project(modalities, weights, block, len(groups)), pattern_of_group[groups]
    for pattern, cells in each_group(patterns):
        scores[cells] = scores[cells] @ covariance[pattern] + design[cells] @ design_weights[pattern]
    scores += group_scores[groups]
    return [scores]
