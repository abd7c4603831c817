"""Passes over all cells of a problem, at fixed parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..._model.families import Slopes
from ..._model.problem import Problem
from ..._posterior import unshrunk
from ..._posterior.cells import Posterior, Projected
from ..._posterior.donors import DonorPosterior
from ..._posterior.shared_error import Coupling, SharedError
from ..._util import linalg, parallel
from ..._util.grouping import ByGroup, mean_by, sum_by, tiles
from ..summaries import Summaries
from . import regressions
from .cell_pass import LARGE_COUNTS, CellPass, PassSums, Terms
from .last_pass import LastPass, LastSums
from .samples import Samples, common_zeta, describe_samples, infer_donors, measure_means
from .state import VariationalState

SINGLE_PRECISION_ENTRIES = 2**19
"""Single precision doubles the speed, and its rounding averages out over more entries than this."""


class Improvement(NamedTuple):
    """A pass, and the state that it led to."""

    state: VariationalState
    objective: float
    """The bound at the state that the pass started from."""
    sums: PassSums
    samples: Samples
    """Before the pass."""
    mean_step: np.ndarray
    """Of each sample's cells, which has been moved from their deviations into its response: (samples, V)."""


class Passes:
    """Turns a state into the constants of a pass, and the sums that come back into a better state."""

    def __init__(self, problem: Problem, n_varying: int) -> None:
        hierarchy = problem.hierarchy
        self.problem = problem
        self.n_varying = n_varying
        self.dtype = np.float32 if problem.n_cells * problem.n_features > SINGLE_PRECISION_ENTRIES else np.float64
        self.blocks = problem.blocks.sorted_by(hierarchy.sample_of_cell).for_dense_work()
        self.sample_design = mean_by(hierarchy.sample_of_cell, problem.design, hierarchy.n_samples)
        self.varying = np.flatnonzero(~problem.of_samples)
        """The design columns that vary within samples."""
        design_deviations = problem.design - self.sample_design[hierarchy.sample_of_cell]
        self.design_deviations = design_deviations[:, self.varying].astype(self.dtype)
        self.columns = np.r_[self.varying, problem.design.shape[1] + np.arange(n_varying)]
        """The slopes whose regressors vary within samples."""

    def improve(self, state: VariationalState) -> Improvement:
        """Evaluate the bound, and take a step for every cell and sample."""
        problem = self.problem
        samples = describe_samples(problem, state, self.sample_design)
        cell_pass = self.constants(state, samples)
        sums: PassSums = self.run(cell_pass.improve, state)
        objective = sums.objective + samples.objective - sums.by_feature[0] @ np.log(problem.scale)

        improved, mean_step = self._with_new_means(state, samples, sums.deviations, sums.by_sample)
        precisions = state.precisions.improved(
            self.blocks.per_cell(sums.precisions, problem.n_cells),
            sums.by_bin,
            state.parameters.loadings[:, : self.n_varying],
            self.prior_precision(state),
        )
        return Improvement(improved._replace(precisions=precisions), objective, sums, samples, mean_step)

    def summarise(self, state: VariationalState) -> tuple[VariationalState, Summaries]:
        """Improve the state, and take expectations under the result."""
        problem = self.problem
        parameters = state.parameters
        improved, objective, sums, _, mean_step = self.improve(state)
        weight, gradient = sums.by_sample.full(problem.hierarchy.n_samples).swapaxes(0, 1)
        loadings = parameters.loadings[:, : self.n_varying]
        second = state.precisions.second_moments(sums.by_bin, loadings)
        base = np.linalg.inv(improved.precisions.sum_by(problem.hierarchy.sample_of_cell, len(weight)))

        # The pass's regressors still held the mean step, and its errors their sample's mean error.
        latent = slice(-self.n_varying, None)
        totals = sums.by_bin.weighted[:, 1 : 1 + len(self.columns)].sum(axis=0, dtype=np.float64)
        total_weight = np.maximum(weight.sum(axis=0), 1e-30)
        totals[latent] -= mean_step.T @ weight
        pull = second.pull.T - linalg.times_packed(parallel.product(linalg.pack(base), weight), loadings.T)
        # On a log scale, a loading also raises the expected count through the variance of η.
        totals[latent] += pull * problem.has_curved_link
        tilt = totals / total_weight
        cross = sums.cross - tilt * gradient.sum(axis=0)
        cross[latent] -= pull + mean_step.T @ gradient

        # Either information alone can be far too small, and the dispersions would then oscillate.
        slopes = Slopes(*sums.by_feature[1:])
        information = np.maximum(slopes.dispersion_information, slopes.dispersion_curvature)

        donors = self.donors(improved)
        summaries = Summaries(
            objective=objective,
            donors=donors,
            within=regressions.within_sums(problem, parameters.slopes, self.columns, second.gram, cross.T, tilt.T),
            cell_moments=regressions.cell_moments(donors, improved.deviations, second, base),
            slopes=slopes._replace(dispersion_information=information),
            extremes=regressions.extreme_regressors(donors, improved.deviations),
        )
        return improved, summaries

    def posterior(self, state: VariationalState, keep_covariances: bool) -> Posterior:
        """Take a last step with full covariances. Unless these are kept, the cells of a bin share their mean."""
        problem = self.problem
        parameters = state.parameters
        sizes = problem.hierarchy.sample_sizes
        samples = describe_samples(problem, state, self.sample_design)
        information = state.weight.copy()
        for modality in problem.modalities:
            information[:, modality.features] *= modality.family.information_share(parameters.noise(modality.features))
        feature_weight = unshrunk.feature_weight(information, parameters)
        last_pass = LastPass(
            self.constants(state, samples),
            weighted_loadings=(parameters.loadings * feature_weight[:, None]).astype(self.dtype),
            mean_weight=unshrunk.mean_weight(problem, information).astype(self.dtype),
            keeps_covariances=keep_covariances,
        )
        sums: LastSums = self.run(last_pass.finish, state)
        state, _ = self._with_new_means(state, samples, sums.deviations, sums.by_sample)
        donors = self.donors(state)

        precision = linalg.unpack(sums.precision.full(len(sizes)).T)
        varying = np.s_[:, : self.n_varying, : self.n_varying]
        base = np.zeros_like(donors.evidence.cell_covariance)
        base[varying] = np.linalg.inv(precision)
        removed = np.zeros_like(base)
        removed[varying] = precision - sizes[:, None, None] * self.prior_precision(state)
        coupling = Coupling.of(
            base,
            removed,
            group_of_cell=problem.hierarchy.sample_of_cell,
            sample=np.arange(len(sizes)),
            reach=1 / sizes[:, None],
            covariance=base * sizes[:, None, None],
        )
        posterior = Posterior(
            problem=problem,
            parameters=parameters,
            scores=self.scores(state, donors),
            own_covariance=self.blocks.per_cell(sums.covariances, problem.n_cells),
            own_index=None,
            shared=SharedError(donors, coupling),
            weight=donors.evidence.weight,
            misfit=self.blocks.per_cell(sums.misfit, problem.n_cells),
            projected=Projected(feature_weight, self.blocks.per_cell(sums.projections, problem.n_cells)),
        )
        if keep_covariances:
            return posterior
        bins = state.precisions.bin_of_cell
        of_bins = sums.of_bins / np.bincount(bins)[:, None]
        return replace(posterior, own_covariance=of_bins, own_index=bins, own_variance=posterior.own_covariance)

    def donors(self, state: VariationalState) -> DonorPosterior:
        return infer_donors(self.problem, state.parameters, self.sample_design, state.response, state.weight)

    def scores(self, state: VariationalState, donors: DonorPosterior) -> np.ndarray:
        """Find the posterior mean of z, (cells, L)."""
        scores = donors.mean[self.problem.hierarchy.sample_of_cell, 0]
        scores[:, : self.n_varying] += state.deviations
        if len(self.varying):
            scores += self.design_deviations @ state.parameters.latent_coefficients[:, self.varying].T
        return scores

    def centre(self, values: np.ndarray) -> np.ndarray:
        """Subtract each sample's mean from its cells' rows, in place, and return the means."""
        hierarchy = self.problem.hierarchy
        pieces = tiles(len(values), values.shape[1], entries=2**21)
        means = np.zeros((hierarchy.n_samples, values.shape[1]))
        for cells in pieces:
            means += sum_by(hierarchy.sample_of_cell[cells], values[cells], hierarchy.n_samples)
        means /= hierarchy.sample_sizes[:, None]
        for cells in pieces:
            values[cells] -= means.astype(values.dtype)[hierarchy.sample_of_cell[cells]]
        return means

    def prior_precision(self, state: VariationalState) -> np.ndarray:
        return np.linalg.inv(state.parameters.cell_covariance[: self.n_varying, : self.n_varying])

    def constants(self, state: VariationalState, samples: Samples) -> CellPass:
        """Gather what the blocks need."""
        parameters = state.parameters
        slopes = parameters.slopes[:, self.columns]
        terms = []
        for modality in self.problem.modalities:
            features = modality.features
            loadings = slopes[features, -self.n_varying :]
            arrays = slopes[features], loadings, samples.eta[:, features], samples.eta_variance[:, features]
            noise = parameters.noise(features, np.float64 if modality.count_size > LARGE_COUNTS else self.dtype)
            terms.append(Terms(modality, noise, *(np.ascontiguousarray(values, self.dtype) for values in arrays)))
        prior_precision = self.prior_precision(state)
        latent_slopes = parameters.latent_coefficients[: self.n_varying, self.varying]
        frames = state.precisions.frames(prior_precision)
        shared = prior_precision, latent_slopes, common_zeta(samples.donors)[:, : self.n_varying]
        return CellPass(terms, frames, *(values.astype(self.dtype) for values in shared))

    def run(self, work: Callable[..., Any], state: VariationalState) -> Any:
        """Add up `work(block, *CellInputs)` over the blocks."""
        return self.blocks.total(
            work,
            self.problem.hierarchy.sample_of_cell,
            self.design_deviations,
            self.problem.log_size,
            state.deviations,
            state.precisions.bin_of_cell,
            state.precisions.of_cells,
        )

    def _with_new_means(
        self, state: VariationalState, samples: Samples, pieces: list[np.ndarray], by_sample: ByGroup
    ) -> tuple[VariationalState, np.ndarray]:
        """Take over the cells' steps and the samples' sums. Also return each sample's mean step."""
        deviations = self.blocks.per_cell(pieces, self.problem.n_cells)
        mean_step = self.centre(deviations)
        weight, gradient = by_sample.full(len(mean_step)).swapaxes(0, 1)
        # That step is taken back, and left to the joint posterior of the sample's effects.
        gradient = gradient + weight * (mean_step @ state.parameters.loadings[:, : self.n_varying].T)
        response, weight = measure_means(samples, gradient, weight)
        return state._replace(deviations=deviations, response=response, weight=weight), mean_step
