"""The engine for every family: a Gaussian posterior for each cell, improved by one Newton step in each pass.

A pass replaces each entry's likelihood by a Gaussian with the same gradient and weight. The donor posterior and
the parameter update then treat those as the exact engine treats data.
"""

from __future__ import annotations

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..._model.parameters import Parameters
from ..._model.problem import KnownEffects, Problem
from ..._model.structure import Structure
from ..._posterior.cells import Posterior
from ..._util.messages import warn
from ..exact.start import Seeds
from ..solver import solve
from ..summaries import Summaries
from ..update import Step
from . import pilot, start
from .binned import BinnedPrecisions
from .passes import Passes
from .state import VariationalState
from .unmeasured import find_unmeasured, with_unmeasured

SCORE_PRECISION = 0.1
"""Steps go on while they gain as much as moving all scores by this many posterior standard deviations does."""
CELLS_PER_STANDARD_ERROR = 70_000
FINEST_PRECISION = 0.01
"""With few cells steps are cheap, so the parameters must settle too: to a share of their standard errors that is
proportional to the cells, but no finer than this."""
MOST_PILOT_STEPS = 8
"""Later steps mostly fit what is peculiar to the pilot's cells."""
UNDAMPED_PASSES = 15
STALLED = 0.99
LEAST_SHARE = 0.2
"""Of a pass's step, that is taken once the largest step stalls."""
MOST_SETTLING_PASSES = 200
KEPT_COVARIANCE_ENTRIES = 2**26


def covariances_fit(problem: Problem, n_varying: int) -> bool:
    """Say whether a full covariance for each cell takes little enough memory to be had without need."""
    return problem.n_cells * n_varying**2 / 2 <= KEPT_COVARIANCE_ENTRIES


class VariationalEngine:
    """Expectations under a Gaussian posterior. Every step reads the data."""

    def __init__(self, problem: Problem, n_varying: int, *, lean: bool = False) -> None:
        """With `lean`, the posterior of very many cells has their variances, but shares covariances within bins."""
        self._whole_problem = problem
        self.is_left_out = find_unmeasured(problem)
        if self.is_left_out.any():
            problem = problem.take(np.flatnonzero(~self.is_left_out))
        self.problem = problem
        self.n_varying = n_varying
        # There are N K scores, and about p K parameters.
        for_scores = SCORE_PRECISION * (problem.n_cells / problem.n_features) ** 0.5
        self.precision = max(min(for_scores, problem.n_cells / CELLS_PER_STANDARD_ERROR), FINEST_PRECISION)
        self.passes = Passes(problem, n_varying)
        self._keeps_covariances = covariances_fit(problem, n_varying) or not lean

    def start(self, structure: Structure, rng: np.random.Generator, seeds: Seeds | None = None) -> VariationalState:
        cells = pilot.choose_cells(self.problem, self.n_varying, rng)
        if cells is None:
            state = start.rebinned(self.passes, start.from_nothing(self.passes, structure, rng, seeds))
        else:
            engine = VariationalEngine(self.problem.take(cells), self.n_varying)
            rough = engine.start(structure, rng, seeds)
            solution = solve(engine, structure, rough, strength=1, tol=None, max_iter=MOST_PILOT_STEPS, progress=False)
            state = pilot.extend(self.passes, engine.passes, cells, solution.state)
            if isinstance(solution.state.precisions, BinnedPrecisions):
                return state
        # The first update would be misled by variances that no pass has fitted.
        return self.passes.improve(state).state

    def resume(self, parameters: Parameters, scores: np.ndarray | None, known: KnownEffects | None) -> VariationalState:
        """Start from the known effects or the prior, and from these scores if there are any."""
        if scores is not None and self.is_left_out.any():
            scores = scores[~self.is_left_out]
        state = start.from_parameters(self.passes, parameters, scores, known)
        if scores is None and isinstance(state.precisions, BinnedPrecisions):
            state, _ = self._repeat_passes(state, tolerance=0.5)
        return start.rebinned(self.passes, state)

    def summarise(self, state: VariationalState) -> tuple[VariationalState, Summaries]:
        """Run the E-step."""
        return self.passes.summarise(state)

    def settle(self, state: VariationalState, *, roughly: bool = False) -> VariationalState:
        # With bins, the last pass takes a full Newton step, which does the rest.
        tolerance = 0.01 if isinstance(state.precisions, BinnedPrecisions) else 1e-4
        return self._repeat_passes(state, tolerance=0.03 if roughly else tolerance)[0]

    def objective(self, state: VariationalState) -> float:
        """Bins cost more of the bound the more factors there are, so they are dropped if memory allows."""
        state = self.settle(state)
        if isinstance(state.precisions, BinnedPrecisions) and covariances_fit(self.problem, self.n_varying):
            state = state._replace(precisions=state.precisions.unrestricted())
        return self._repeat_passes(state, tolerance=0.003)[1]

    def posterior(self, state: VariationalState) -> Posterior:
        """Take a last E-step, and keep the whole posterior."""
        posterior = self.passes.posterior(state, self._keeps_covariances)
        if self.is_left_out.any():
            return with_unmeasured(posterior, self._whole_problem, self.is_left_out)
        return posterior

    def advance(self, state: VariationalState, summaries: Summaries, step: Step) -> VariationalState:
        """Carry the posterior over to the updated parameters."""
        # A feature's weights aren't centred on a sample's mean cell, so new slopes alone shift its weighted mean η.
        tilt = np.vstack([within.tilt for within in summaries.within if within.tilt is not None])
        state = state._replace(response=state.response - (tilt * step.slope_change).sum(axis=1))
        if len(self.passes.varying):
            shift = step.cell_shift[: self.n_varying, self.passes.varying].astype(self.passes.dtype)
            state = state._replace(deviations=state.deviations - self.passes.design_deviations @ shift.T)
        return self.change_basis(state, step.basis)._replace(parameters=step.parameters)

    def change_basis(self, state: VariationalState, basis: np.ndarray) -> VariationalState:
        of_cells = np.linalg.inv(basis)[: self.n_varying, : self.n_varying]
        return state._replace(
            parameters=state.parameters.change_basis(basis),
            deviations=state.deviations @ of_cells.T.astype(self.passes.dtype),
            precisions=state.precisions.change_basis(np.linalg.inv(of_cells)),
        )

    def _repeat_passes(self, state: VariationalState, tolerance: float) -> tuple[VariationalState, float]:
        """Run E-steps alone until a typical cell's scores change by less than this. Also return the objective."""
        mean_scores: np.ndarray | float = np.inf
        last_change = np.inf
        share = 1.0
        for n_passes in range(MOST_SETTLING_PASSES):
            improved, objective, _, samples, mean_step = self.passes.improve(state)
            cell_change = np.abs(improved.deviations - state.deviations).max(axis=1)
            sample_change = max(np.abs(samples.donors.mean - mean_scores).max(), np.abs(mean_step).max())
            if max(cell_change.mean(), cell_change.max() / 100, sample_change / 10) < tolerance:
                return improved, objective
            # A cell with only a few binary values can overshoot back and forth for ever.
            if n_passes >= UNDAMPED_PASSES and cell_change.max() > STALLED * last_change:
                share = max(share / 2, LEAST_SHARE)
            last_change = cell_change.max()
            if share < 1:
                between = [old + share * (new - old) for old, new in zip(state.means(), improved.means(), strict=True)]
                improved = improved.moved_to(improved.parameters, between)
            state = improved
            mean_scores = samples.donors.mean
        warn("The scores did not converge. These cells may be unlike those that were fitted.", ConvergenceWarning)
        return state, objective
