"""The iteration. Every step that it accepts raises the penalised objective."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from .._model.options import Options
from .._model.structure import Structure
from .anderson import Anderson, coordinates_of, mix
from .engine import Engine, State
from .priors import Prior
from .summaries import Summaries
from .update import Updater

FINE_THRESHOLD = 0.5
"""In nats. Smaller gains vary erratically from step to step, so three are added up, and not two. Fits that are large
enough for single precision mostly lie above this, and rounding would decide their third step."""
MOST_HALVINGS = 8
FINE_GAIN = 5e-7
"""For each parameter. A `tol` that asks for less also has the prior's constants estimated more closely."""
MOST_RECENTRINGS = 50
"""After this many, the prior's constants stay as they are, so that the iteration must end."""
PROGRESS_DELAY = 3


class Solution(NamedTuple):
    """The end of an iteration."""

    state: Any
    """Of the engine's own kind."""
    converged: bool
    objectives: list[float]
    """The penalised objective at the start and after each step."""
    log_likelihood: float
    summaries: Summaries
    """From the last pass. The state may since have changed its basis."""

    @property
    def weight(self) -> np.ndarray:
        """Each feature's weights, summed over cells."""
        return self.summaries.donors.evidence.weight.sum(axis=0)


class _Point(NamedTuple):
    """A state whose objective is known."""

    state: State
    improved: State
    """The same parameters, with the posterior after one more pass."""
    summaries: Summaries

    def objective(self, prior: Prior) -> float:
        return self.summaries.objective + prior.log_density(self.state.parameters)


def solve(
    engine: Engine,
    structure: Structure,
    start: State,
    *,
    strength: float,
    tol: float | None,
    max_iter: int,
    progress: bool,
) -> Solution:
    """Iterate until the estimates move by under the engine's `precision`, or gain under `tol` for each entry."""
    problem = engine.problem
    # Near the optimum, moving one parameter by d standard errors gains d² / 2.
    n_parameters = structure.count_parameters(problem, structure.n_links)
    negligible = engine.precision**2 / 2 * n_parameters
    n_entries = int(problem.observed.sum(axis=0) @ np.bincount(problem.modality_of_feature))
    threshold = negligible if tol is None else tol * n_entries

    patience = 3 if tol is not None or threshold < FINE_THRESHOLD else 2
    climb = _Climb(engine, structure, start, strength, allowed_drift=min(threshold / (FINE_GAIN * n_parameters), 1))
    gains: list[float] = []
    converged = False
    with tqdm(desc="Fitting", unit=" steps", delay=PROGRESS_DELAY, leave=False, disable=not progress) as bar:
        while not converged and len(gains) < max_iter:
            gain = climb.step(rounding=negligible / 10)
            if gain <= 0:
                # At the optimum a step loses only by rounding.
                converged = -gain < max(threshold, negligible)
                break
            gains.append(gain)
            converged = len(gains) >= patience and sum(gains[-patience:]) < threshold
            bar.set_postfix_str(f"gain {gain:.3g}", refresh=False)
            bar.update()

    # The prior is known only up to a constant. Counting back from the end puts all steps on the final one's scale.
    remaining = np.cumsum([0, *reversed(gains)])[::-1]
    summaries = climb.point.summaries
    return Solution(
        state=climb.point.improved,
        converged=bool(converged),
        objectives=list(climb.objective - remaining),
        log_likelihood=float(summaries.objective),
        summaries=summaries,
    )


def solve_as_asked(engine: Engine, structure: Structure, start: State, options: Options) -> Solution:
    """Iterate under the user's priors and limits."""
    return solve(
        engine,
        structure,
        start,
        strength=float(options.moderate),
        tol=options.tol,
        max_iter=options.max_iter,
        progress=options.progress,
    )


class _Climb:
    """Parameter-expanded EM steps: extrapolated where that gains, and shortened where a whole one doesn't."""

    def __init__(
        self, engine: Engine, structure: Structure, start: State, strength: float, allowed_drift: float
    ) -> None:
        self.engine = engine
        self.allowed_drift = allowed_drift
        self.update = Updater(engine.problem, structure)
        self.point = _Point(start, *engine.summarise(start))
        self.prior = Prior(structure, strength, self.point.summaries)
        self.objective = self.point.objective(self.prior)
        if not np.isfinite(self.objective):
            raise FloatingPointError("The fit diverged. Check the data for extreme values, or use fewer factors.")
        self.anderson = Anderson(self.point.summaries)
        self.n_recentrings = 0

    def step(self, rounding: float) -> float:
        """Move to a better point and return the gain. If there is none, stay, and return the plain step's loss."""
        state, improved, summaries = self.point
        stepped = self.engine.advance(improved, summaries, self.update(state.parameters, summaries, self.prior))

        extrapolated = self.anderson.extrapolate(state, stepped)
        if extrapolated is not None:
            bounded = self.update.within_bounds(extrapolated.parameters)
            gain = self._try(extrapolated.moved_to(bounded, extrapolated.means()))
            if gain > 0:
                return gain
            self.anderson.refuse()

        plain_gain = self._try(stepped)
        if plain_gain > -rounding:
            return plain_gain
        for shortened in _shortened(state, stepped):
            gain = self._try(shortened)
            if gain > 0:
                return gain
        return plain_gain

    def _try(self, state: State) -> float:
        """Find what a state would gain, and move there if it does."""
        try:
            with np.errstate(all="ignore"):
                point = _Point(state, *self.engine.summarise(state))
                objective = point.objective(self.prior)
        except np.linalg.LinAlgError:
            return -np.inf
        if not np.isfinite(objective):
            return -np.inf
        gain = objective - self.objective
        if gain > 0:
            self.point = point
            self.objective = objective
            self._recentre()
        return gain

    def _recentre(self) -> None:
        """Replace the prior's constants, if the start gave poor ones."""
        if self.n_recentrings == MOST_RECENTRINGS:
            return
        fresh = Prior(self.prior.structure, self.prior.strength, self.point.summaries)
        if self.prior.drift(fresh, self.point.state.parameters) > self.allowed_drift:
            self.prior = fresh
            self.objective = self.point.objective(fresh)
            self.n_recentrings += 1


def _shortened(state: State, stepped: State) -> Iterator[State]:
    """Yield the points a half, a quarter and so on of the way."""
    ends = [coordinates_of(state), coordinates_of(stepped)]
    for share in 0.5 ** np.arange(1, MOST_HALVINGS + 1):
        # The template sets floors for variances and weights. Those of `stepped` may lie above the state's own values.
        yield mix(state, ends, [1 - float(share), float(share)])
