"""The engine for every family: a Gaussian posterior for each cell, improved by one Newton step in each pass.

A pass replaces each entry's likelihood by a Gaussian with the same gradient and weight. The donor posterior and
the parameter update then treat those as the exact engine treats data.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..._model.families import Slopes
from ..._model.parameters import Parameters
from ..._model.problem import KnownEffects, Problem
from ..._model.structure import Structure
from ..._posterior.cells import Posterior
from ..._posterior.donors import DonorPosterior, SampleMeans
from ..._posterior.shared_error import Coupling, SharedError
from ..._util import linalg
from ..._util.grouping import mean_by
from ..._util.messages import warn
from ..slopes import LARGEST_ETA_STEP
from ..summaries import Summaries, WithinSums
from ..update import Step
from .cell_pass import CellPass, ModalitySums, PassSums, limit_steps
from .start import match_totals, rough_start
from .state import VariationalState


class VariationalEngine:
    """Expectations under a Gaussian posterior. Every step reads the data."""

    precision = 0.02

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

    def start(self, structure: Structure, rng: np.random.Generator) -> VariationalState:
        state = rough_start(self.problem, structure, self.dtype, rng)
        if not self.problem.has_curved_link.any():
            return state
        return match_totals(self.problem, state, self.run(self.cell_pass(state), CellPass.totals, state))

    def resume(self, parameters: Parameters, scores: np.ndarray | None, known: KnownEffects | None) -> VariationalState:
        """Start from the known effects or the prior, and from these scores if there are any."""
        problem, n_samples = self.problem, self.problem.hierarchy.n_samples
        location, offsets = (
            np.zeros((n_samples, len(parameters.cell_covariance))),
            np.zeros((n_samples, problem.n_features)),
        )
        eta_variance = np.zeros_like(offsets)
        if known is not None:
            location, offsets, eta_variance = known.location, known.offsets, known.eta_variance
        zeta = np.zeros((problem.n_cells, self.n_varying), self.dtype)
        if scores is not None:
            prior_mean = problem.design @ parameters.latent_coefficients.T + location[problem.hierarchy.sample_of_cell]
            zeta[:, : scores.shape[1]] = scores - prior_mean[:, : scores.shape[1]]
        covariance = np.zeros((problem.n_cells, len(linalg.triangle(self.n_varying)[0])), self.dtype)
        return VariationalState(parameters, zeta, location, offsets, covariance, eta_variance)

    def summarise(self, state: VariationalState) -> tuple[VariationalState, Summaries]:
        """Run the E-step."""
        return self._pass(state, for_update=True)[:2]

    def settle(self, state: VariationalState, *, roughly: bool = False) -> VariationalState:
        return self._repeat_passes(state, roughly)[0]

    def objective(self, state: VariationalState) -> float:
        return self._repeat_passes(state, roughly=False)[1]

    def _repeat_passes(self, state: VariationalState, roughly: bool) -> tuple[VariationalState, float]:
        """Run E-steps alone until the scores settle. Return the state and the objective."""
        for _ in range(200):
            previous = state
            state, summaries, _coupling = self._pass(state, for_update=False)
            cell_change = np.abs(state.zeta - previous.zeta).max(axis=1)
            sample_change = np.abs(state.location - previous.location).max()
            if max(cell_change.mean(), cell_change.max() / 100, sample_change / 10) < (0.03 if roughly else 1e-4):
                return state, summaries.objective
        if not roughly:
            warn("The scores did not converge. These cells may be unlike those that were fitted.", ConvergenceWarning)
        return state, summaries.objective

    def posterior(self, state: VariationalState) -> Posterior:
        """Take a last E-step, and keep the whole posterior."""
        problem = self.problem
        state, summaries, coupling = self._pass(state, for_update=False, final=True)
        zeta, location, _ = state.means()
        scores = problem.design @ state.parameters.latent_coefficients.T + location[problem.hierarchy.sample_of_cell]
        scores[:, : self.n_varying] += zeta
        shared = SharedError(summaries.donors, coupling)
        return Posterior(
            problem, state.parameters, scores, state.covariance, None, shared, summaries.donors.evidence.weight
        )

    def advance(self, state: VariationalState, summaries: Summaries, step: Step) -> VariationalState:
        """Carry the posterior over to the updated parameters."""
        donors, (zeta, _, offsets) = summaries.donors, state.means()
        moved = np.hstack([self.sample_design, donors.mean[:, 0]]) @ step.slope_change.T
        for modality, within in zip(self.problem.modalities, summaries.within, strict=True):
            if within.tilt is not None:
                moved[:, modality.features] += np.einsum(
                    "spd,pd->sp", within.tilt, step.slope_change[modality.features]
                )
        offsets = self._limit_offsets(offsets, donors.offsets.of_samples(donors.residual - moved))
        zeta = zeta - (self.problem.design @ step.cell_shift[: self.n_varying].T).astype(self.dtype)
        shifted = state.moved_to(state.parameters, [zeta, step.location, offsets])
        return self.change_basis(shifted, step.basis)._replace(parameters=step.parameters)

    def change_basis(self, state: VariationalState, basis: np.ndarray) -> VariationalState:
        _, zeta, location, offsets, covariance, eta_variance = state
        inverse = np.linalg.inv(basis)
        of_cells = inverse[: self.n_varying, : self.n_varying]
        units = linalg.unpack(np.eye(covariance.shape[1]))
        covariance = covariance @ linalg.pack(of_cells @ units @ of_cells.T).T.astype(self.dtype)
        means = zeta @ of_cells.T.astype(self.dtype), location @ inverse.T, offsets
        return VariationalState(state.parameters.change_basis(basis), *means, covariance, eta_variance)

    def sample_means(self, state: VariationalState) -> np.ndarray:
        """η at each sample's mean covariates, with ζ = 0 and without the size factors."""
        parameters, (_, location, offsets) = state.parameters, state.means()
        scores = self.sample_design @ parameters.latent_coefficients.T + location
        return np.hstack([self.sample_design, scores]) @ parameters.slopes.T + offsets

    def run(self, cell_pass: CellPass, method: Callable[..., Any], state: VariationalState) -> Any:
        """Add up one of `CellPass`'s methods over the blocks."""
        per_cell = self.problem.hierarchy.sample_of_cell, self.design_deviations, self.problem.log_size
        return self.blocks.total(partial(method, cell_pass), *per_cell, state.zeta, state.covariance)

    def cell_pass(self, state: VariationalState, for_update: bool = False, final: bool = False) -> CellPass:
        constants = self.varying, self.sample_means(state), state.eta_variance
        return CellPass(
            self.problem.modalities, state.parameters, *constants, self.n_varying, self.dtype, for_update, final
        )

    def _pass(
        self, state: VariationalState, for_update: bool, final: bool = False
    ) -> tuple[VariationalState, Summaries, Coupling]:
        problem, parameters, n_varying = self.problem, state.parameters, self.n_varying
        sizes, n_latent = problem.hierarchy.sample_sizes, len(parameters.cell_covariance)
        cell_pass = self.cell_pass(state, for_update, final)
        sums: PassSums = self.run(cell_pass, CellPass.improve, state)
        zeta, covariance = (self.blocks.per_cell(pieces, problem.n_cells) for pieces in (sums.zeta, sums.covariance))
        mean_zeta = mean_by(problem.hierarchy.sample_of_cell, zeta, len(sizes))
        precision = linalg.unpack(sums.precision.full(len(sizes)).T)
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

        by_sample = [of_modality.by_sample.full(len(sizes)) for of_modality in sums.modalities]
        weight = np.hstack([values[:, 0] for values in by_sample])
        residual = np.hstack([values[:, 1] for values in by_sample]) / np.where(weight > 0, weight, 1)
        fitted = self.sample_means(state) + mean_zeta @ parameters.loadings[:, :n_varying].T
        evidence = SampleMeans(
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
                np.vdot(weight, residual**2 + state.eta_variance)
                + np.vdot(sizes[:, None] * mean_zeta @ cell_pass.prior_precision, mean_zeta)
                + np.linalg.slogdet(coupling.widen)[1].sum()
            )
        )
        objective -= sums.n_densities @ np.log(problem.scale)

        _, location, offsets = state.means()
        shift = donors.mean[:, 0] - self.sample_design @ parameters.latent_coefficients.T - location
        shift[:, :n_varying] -= mean_zeta
        share = limit_steps(shift, parameters.loadings[problem.has_curved_link])[:, None]
        location_shift = share * (donors.location - location)
        zeta += (share * shift - location_shift)[:, :n_varying].astype(self.dtype)[problem.hierarchy.sample_of_cell]
        means = zeta, location + location_shift, self._limit_offsets(offsets, donors.sample_offsets)
        improved = VariationalState(
            parameters, *means, covariance, self._damped(state.eta_variance, donors.eta_variance(base))
        )
        if not for_update:
            return improved, Summaries(objective, donors, [], np.empty(0), Slopes()), coupling
        within = [
            self._within(parameters, of_modality, values, mean_zeta, base)
            for of_modality, values in zip(sums.modalities, by_sample, strict=True)
        ]
        moments, extent = self._cell_moments(improved, donors, base)
        slopes = Slopes(*np.hstack([of_modality.slopes for of_modality in sums.modalities]))
        return improved, Summaries(objective, donors, within, moments, slopes, extent=extent), coupling

    def _damped(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Step toward a new variance of η. A large one raises the weights that then lower it, and would oscillate."""
        return old + (new - old) / (1 + self.problem.has_curved_link * np.maximum(old, new) / 2)

    def _limit_offsets(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        limit = np.where(self.problem.has_curved_link, LARGEST_ETA_STEP / 2, np.inf)
        return np.clip(new, old - limit, old + limit)

    def _within(
        self, parameters: Parameters, sums: ModalitySums, by_sample: np.ndarray, mean_zeta: np.ndarray, base: np.ndarray
    ) -> WithinSums:
        """Centre a modality's sums on each feature's own weighted means, and widen them to all regressors."""
        n_latent, n_design = parameters.latent_coefficients.shape
        columns, size = np.r_[self.varying, n_design : n_design + self.n_varying], n_design + n_latent
        weight, totals = by_sample[:, 0], by_sample[:, 3:].transpose(2, 0, 1)
        means = totals / np.where(weight > 0, weight, 1).T[:, :, None]
        rows, others = linalg.triangle(len(columns))
        gram, cross = np.zeros((len(linalg.triangle(size)[0]), weight.shape[1])), np.zeros((size, weight.shape[1]))
        gram[linalg.positions(size)[columns[rows], columns[others]]] = sums.gram - linalg.pack(totals.mT @ means)
        gram[linalg.positions(size)[n_design:, n_design:][linalg.triangle(n_latent)]] -= linalg.pack(base) @ weight
        cross[columns] = sums.cross - np.einsum("psd,sp->dp", means, by_sample[:, 2])
        tilt = np.zeros((*weight.shape, size))
        tilt[:, :, columns] = means.transpose(1, 0, 2)
        tilt[:, :, n_design : n_design + self.n_varying] -= mean_zeta[:, None]
        return WithinSums(gram, None, cross, tilt)

    def _cell_moments(
        self, state: VariationalState, donors: DonorPosterior, base: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`E Σ (x, ζ)(x, ζ)'`, and the largest size of each regressor."""
        problem, (zeta, location, _), prior = self.problem, state.means(), donors.evidence.cell_covariance
        n_design, n_varying = problem.design.shape[1], self.n_varying
        both = np.hstack([problem.design, zeta, np.zeros((len(zeta), base.shape[1] - n_varying))])
        moments = both.T @ both
        shared = prior - prior @ donors.sample_curvature @ prior - base
        moments[n_design:, n_design:] += np.tensordot(problem.hierarchy.sample_sizes, shared, axes=1)
        covariance = linalg.unpack(state.covariance.sum(axis=0, dtype=np.float64)[:, None])[0]
        moments[n_design : n_design + n_varying, n_design : n_design + n_varying] += covariance
        both[:, n_design:] += location[problem.hierarchy.sample_of_cell]
        return moments, np.abs(both).max(axis=0)
