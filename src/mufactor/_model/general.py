"""The engine for every family: a Gaussian posterior for each cell, improved by one Newton step in each pass.

A pass replaces each entry's likelihood by a Gaussian with the same gradient and weight. The donor posterior and
the parameter update then treat those as the exact engine treats data.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from . import packed
from .cell_pass import CellPass, ModalitySums, PassSums, limit_steps
from .donor_posterior import DonorPosterior, Evidence
from .families import Slopes
from .hierarchy import mean_by
from .parameters import Parameters
from .posterior import Posterior
from .problem import Problem
from .shared_error import Coupling, SharedError
from .solver import State
from .summaries import Summaries, WithinSums
from .update import LARGEST_ETA_STEP, Step


class GeneralEngine:
    """A state's means are ζ, the samples' `u_j + u_s` and their offsets.

    Its variances are the cells' packed covariances, and what the samples' effects add to the variance of η.
    """

    default_tol = 1e-6

    def __init__(self, problem: Problem, n_varying: int) -> None:
        self.problem, self.n_varying = problem, n_varying
        hierarchy = problem.hierarchy
        self.blocks = problem.blocks.sorted_by(hierarchy.sample_of_cell)
        self.sample_design = mean_by(hierarchy.sample_of_cell, problem.design, hierarchy.n_samples)
        self.varying = np.flatnonzero(~problem.of_samples)
        self.design_deviations = (problem.design - self.sample_design[hierarchy.sample_of_cell])[:, self.varying]
        # Single precision doubles the speed. Its rounding averages out only over many moderate counts.
        single = problem.n_cells * problem.n_features > 2**19 and max(m.count_size for m in problem.modalities) < 5000
        self.dtype = np.float32 if single else np.float64

    def initial_state(self, parameters: Parameters, scores: np.ndarray | None = None) -> State:
        """Start from the known effects or the prior, and from these scores if there are any."""
        problem, n_samples = self.problem, self.problem.hierarchy.n_samples
        location, offsets = (
            np.zeros((n_samples, len(parameters.cell_covariance))),
            np.zeros((n_samples, problem.n_features)),
        )
        eta_variance = np.zeros_like(offsets)
        if problem.known is not None:
            location, offsets, eta_variance = problem.known[2:]
        zeta = np.zeros((problem.n_cells, self.n_varying), self.dtype)
        if scores is not None:
            prior_mean = problem.design @ parameters.latent_coefficients.T + location[problem.hierarchy.sample_of_cell]
            zeta[:, : scores.shape[1]] = scores - prior_mean[:, : scores.shape[1]]
        covariance = np.zeros((problem.n_cells, len(packed.triangle(self.n_varying)[0])), self.dtype)
        return State(parameters, (zeta, location, offsets), (covariance, eta_variance))

    def summarise(self, state: State) -> tuple[State, Summaries]:
        """Run the E-step."""
        return self._pass(state, for_update=True)[:2]

    def infer(self, state: State, max_iter: int = 200, tol: float = 1e-4) -> tuple[State, float, bool]:
        """Run E-steps alone until the scores settle. Return the state, the objective and whether they did."""
        for _ in range(max_iter):
            previous, (state, summaries, _) = state, self._pass(state, for_update=False)
            change = np.abs(state.means[0] - previous.means[0]).max(axis=1)
            if (
                settled := max(change.mean(), change.max() / 100, np.abs(state.means[1] - previous.means[1]).max() / 10)
                < tol
            ):
                break
        return state, summaries.objective, bool(settled)

    def posterior(self, state: State) -> Posterior:
        """Take a last E-step, and keep the whole posterior."""
        problem = self.problem
        state, summaries, coupling = self._pass(state, for_update=False, final=True)
        zeta, location, _ = state.means
        scores = problem.design @ state.parameters.latent_coefficients.T + location[problem.hierarchy.sample_of_cell]
        scores[:, : self.n_varying] += zeta
        shared = SharedError(summaries.donors, coupling)
        return Posterior(
            problem, state.parameters, scores, state.variances[0], None, shared, summaries.donors.evidence.weight
        )

    def advance(self, state: State, summaries: Summaries, step: Step) -> State:
        """Carry the posterior over to the updated parameters."""
        donors, (zeta, _, offsets) = summaries.donors, state.means
        moved = np.hstack([self.sample_design, donors.mean[:, 0]]) @ step.slope_change.T
        for modality, within in zip(self.problem.modalities, summaries.within, strict=True):
            if within.tilt is not None:
                moved[:, modality.features] += np.einsum(
                    "spd,pd->sp", within.tilt, step.slope_change[modality.features]
                )
        offsets = self._limit_offsets(offsets, donors.offsets.of_samples(donors.residual - moved))
        zeta = zeta - (self.problem.design @ step.cell_shift[: self.n_varying].T).astype(self.dtype)
        shifted = State(state.parameters, (zeta, step.location, offsets), state.variances)
        return self.change_basis(shifted, step.basis)._replace(parameters=step.parameters)

    def change_basis(self, state: State, basis: np.ndarray) -> State:
        (zeta, location, offsets), (covariance, eta_variance) = state.means, state.variances
        inverse = np.linalg.inv(basis)
        own = inverse[: self.n_varying, : self.n_varying]
        units = packed.unpack(np.eye(covariance.shape[1]))
        covariance = covariance @ packed.pack(own @ units @ own.T).T.astype(self.dtype)
        means = zeta @ own.T.astype(self.dtype), location @ inverse.T, offsets
        return State(state.parameters.change_basis(basis), means, (covariance, eta_variance))

    def sample_means(self, state: State) -> np.ndarray:
        """η at each sample's mean covariates, with ζ = 0 and without the size factors."""
        parameters, (_, location, offsets) = state.parameters, state.means
        scores = self.sample_design @ parameters.latent_coefficients.T + location
        return np.hstack([self.sample_design, scores]) @ parameters.slopes.T + offsets

    def run(self, cell_pass: CellPass, method: Callable[..., Any], state: State) -> Any:
        """Add up one of `CellPass`'s methods over the blocks."""
        per_cell = self.problem.hierarchy.sample_of_cell, self.design_deviations, self.problem.log_size
        return self.blocks.total(partial(method, cell_pass), *per_cell, state.means[0], state.variances[0])

    def cell_pass(self, state: State, for_update: bool = False, final: bool = False) -> CellPass:
        constants = self.varying, self.sample_means(state), state.variances[1]
        return CellPass(
            self.problem.modalities, state.parameters, *constants, self.n_varying, self.dtype, for_update, final
        )

    def _pass(self, state: State, for_update: bool, final: bool = False) -> tuple[State, Summaries, Coupling]:
        problem, parameters, n_varying = self.problem, state.parameters, self.n_varying
        sizes, n_latent = problem.hierarchy.sample_sizes, len(parameters.cell_covariance)
        cell_pass = self.cell_pass(state, for_update, final)
        sums: PassSums = self.run(cell_pass, CellPass.improve, state)
        zeta, covariance = (self.blocks.per_cell(pieces, problem.n_cells) for pieces in (sums.zeta, sums.covariance))
        mean_zeta = mean_by(problem.hierarchy.sample_of_cell, zeta, len(sizes))
        precision = packed.unpack(sums.precision.full(len(sizes)).T)
        base, removed = np.zeros((2, len(sizes), n_latent, n_latent))
        base[:, :n_varying, :n_varying] = np.linalg.inv(precision)
        removed[:, :n_varying, :n_varying] = precision - sizes[:, None, None] * cell_pass.prior_precision
        groups = (
            problem.hierarchy.sample_of_cell,
            np.arange(len(sizes)),
            1 / sizes[:, None],
            base * sizes[:, None, None],
        )
        coupling = Coupling.of(base, removed, *groups)

        by_sample = [own.by_sample.full(len(sizes)) for own in sums.modalities]
        weight = np.hstack([values[:, 0] for values in by_sample])
        residual = np.hstack([values[:, 1] for values in by_sample]) / np.where(weight > 0, weight, 1)
        fitted = self.sample_means(state) + mean_zeta @ parameters.loadings[:, :n_varying].T
        evidence = Evidence(
            fitted + residual,
            weight,
            np.zeros(len(problem.modalities), dtype=np.intp),
            self.sample_design[:, None],
            np.zeros((len(sizes), 1, n_latent)),
            parameters.cell_covariance / sizes[:, None, None],
        )
        donors = DonorPosterior(problem, parameters, evidence)
        # The cells' share of the objective held the samples' effects fixed. Swap that for integrating them out.
        objective = (
            sums.objective
            + donors.log_evidence
            + 0.5
            * (
                np.vdot(weight, residual**2 + state.variances[1])
                + np.vdot(sizes[:, None] * mean_zeta @ cell_pass.prior_precision, mean_zeta)
                + np.linalg.slogdet(coupling.widen)[1].sum()
            )
        )
        objective -= sums.n_densities @ np.log(problem.scale)

        _, location, offsets = state.means
        shift = donors.mean[:, 0] - self.sample_design @ parameters.latent_coefficients.T - location
        shift[:, :n_varying] -= mean_zeta
        share = limit_steps(shift, parameters.loadings[problem.discrete])[:, None]
        location_shift = share * (donors.location - location)
        zeta += (share * shift - location_shift)[:, :n_varying].astype(self.dtype)[problem.hierarchy.sample_of_cell]
        means = zeta, location + location_shift, self._limit_offsets(offsets, donors.sample_offsets)
        improved = State(parameters, means, (covariance, self._damped(state.variances[1], donors.eta_variance(base))))
        if not for_update:
            return improved, Summaries(objective, donors, [], np.empty(0), Slopes()), coupling
        within = [
            self._within(parameters, own, values, mean_zeta, base)
            for own, values in zip(sums.modalities, by_sample, strict=True)
        ]
        moments, extent = self._cell_moments(improved, donors, base)
        slopes = Slopes(*np.hstack([own.slopes for own in sums.modalities]))
        return improved, Summaries(objective, donors, within, moments, slopes, extent), coupling

    def _damped(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Step toward a new variance of η. A large one raises the weights that then lower it, and would oscillate."""
        return old + (new - old) / (1 + self.problem.discrete * np.maximum(old, new) / 2)

    def _limit_offsets(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        limit = np.where(self.problem.discrete, LARGEST_ETA_STEP / 2, np.inf)
        return np.clip(new, old - limit, old + limit)

    def _within(
        self, parameters: Parameters, sums: ModalitySums, by_sample: np.ndarray, mean_zeta: np.ndarray, base: np.ndarray
    ) -> WithinSums:
        """Centre a modality's sums on each feature's own weighted means, and widen them to all regressors."""
        n_latent, n_design = parameters.latent_coefficients.shape
        columns, size = np.r_[self.varying, n_design : n_design + self.n_varying], n_design + n_latent
        weight, totals = by_sample[:, 0], by_sample[:, 3:].transpose(2, 0, 1)
        means = totals / np.where(weight > 0, weight, 1).T[:, :, None]
        rows, others = packed.triangle(len(columns))
        gram, cross = np.zeros((len(packed.triangle(size)[0]), weight.shape[1])), np.zeros((size, weight.shape[1]))
        gram[packed.positions(size)[columns[rows], columns[others]]] = sums.gram - packed.pack(totals.mT @ means)
        gram[packed.positions(size)[n_design:, n_design:][packed.triangle(n_latent)]] -= packed.pack(base) @ weight
        cross[columns] = sums.cross - np.einsum("psd,sp->dp", means, by_sample[:, 2])
        tilt = np.zeros((*weight.shape, size))
        tilt[:, :, columns] = means.transpose(1, 0, 2)
        tilt[:, :, n_design : n_design + self.n_varying] -= mean_zeta[:, None]
        return WithinSums(gram, None, cross, tilt)

    def _cell_moments(self, state: State, donors: DonorPosterior, base: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`E Σ (x, ζ)(x, ζ)'`, and the largest size of each regressor."""
        problem, (zeta, location, _), prior = self.problem, state.means, donors.evidence.cell_covariance
        n_design, own = problem.design.shape[1], self.n_varying
        both = np.hstack([problem.design, zeta, np.zeros((len(zeta), base.shape[1] - own))])
        moments = both.T @ both
        shared = prior - prior @ donors.sample_curvature @ prior - base
        moments[n_design:, n_design:] += np.tensordot(problem.hierarchy.sample_sizes, shared, axes=1)
        covariance = packed.unpack(state.variances[0].sum(axis=0, dtype=np.float64)[:, None])[0]
        moments[n_design : n_design + own, n_design : n_design + own] += covariance
        both[:, n_design:] += location[problem.hierarchy.sample_of_cell]
        return moments, np.abs(both).max(axis=0)
