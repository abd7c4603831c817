"""The iteration: parameter-expanded EM steps, with Anderson acceleration that is kept only where it gains."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from tqdm.auto import tqdm

from .parameters import Parameters
from .priors import Prior
from .problem import Problem
from .structure import Structure
from .summaries import Summaries
from .update import Step, Updater

if TYPE_CHECKING:
    from .posterior import Posterior

MEMORY = 8
PATIENCE = 3


class State(NamedTuple):
    """The parameters, and whatever else an engine carries between passes."""

    parameters: Parameters
    means: tuple[np.ndarray, ...] = ()
    """Extrapolated together with the parameters."""
    variances: tuple[np.ndarray, ...] = ()
    """Taken from the last pass."""


class Engine(Protocol):
    """Computes expectations. The exact and the general engine both end in the same donor posterior."""

    problem: Problem
    default_tol: float

    def summarise(self, state: State) -> tuple[State, Summaries]: ...
    def advance(self, state: State, summaries: Summaries, step: Step) -> State: ...
    def change_basis(self, state: State, basis: np.ndarray) -> State: ...
    def posterior(self, state: State) -> Posterior: ...


class Solution(NamedTuple):
    """The end of an iteration, and the objective at each state that it accepted."""

    state: State
    converged: bool
    objectives: list[float]
    weight: np.ndarray
    """Each feature's weights, summed over cells."""


def solve(
    engine: Engine, structure: Structure, start: State, *, strength: float, tol: float, max_iter: int, progress: bool
) -> Solution:
    """Iterate until the last few steps together gain less than `tol` for each entry of the data."""
    problem = engine.problem
    update, anderson = Updater(problem, structure), _Anderson()
    threshold = tol * problem.observed.sum(axis=0) @ np.bincount(problem.modality_of_feature)
    gains: deque[float] = deque(maxlen=PATIENCE)
    state, summaries = engine.summarise(start)
    proposed, objectives, converged = start, [summaries.objective], False
    with tqdm(desc="Fitting", unit=" steps", delay=3, leave=False, disable=not progress) as bar:
        while not converged and len(objectives) <= max_iter:
            prior = Prior(problem, structure, strength, state.parameters, summaries.slopes)
            stepped = engine.advance(state, summaries, update(state.parameters, summaries, prior))
            current = summaries.objective + prior.log_density(state.parameters)
            for proposed in anderson.proposals(proposed, stepped, summaries):  # noqa: B020
                state, summaries = engine.summarise(proposed)
                gain = summaries.objective + prior.log_density(state.parameters) - current
                if gain >= 0:
                    break
            if not np.isfinite(gain):
                raise FloatingPointError("The fit diverged. Check the data for extreme values, or use fewer factors.")
            gains.append(abs(gain))
            objectives.append(summaries.objective)
            converged = len(gains) == PATIENCE and sum(gains) < threshold
            bar.set_postfix_str(f"gain {gain:.3g}", refresh=False)
            bar.update()
    return Solution(state, bool(converged), objectives, summaries.donors.evidence.weight.sum(axis=0))


class _Anderson:
    """Combines recent steps so that their changes to the parameters cancel as far as they can."""

    def __init__(self) -> None:
        self.outputs: deque[list[np.ndarray]] = deque(maxlen=MEMORY)
        self.changes: deque[np.ndarray] = deque(maxlen=MEMORY)
        self.metric: np.ndarray | None = None

    def proposals(self, state: State, stepped: State, summaries: Summaries) -> Iterator[State]:
        """Yield states to try in turn. The last is the plain step."""
        before, after = state.parameters.unconstrained(), stepped.parameters.unconstrained()
        if self.metric is None:
            self.metric = _metric(state.parameters, summaries)
        self.outputs.append([*after, *stepped.means])
        self.changes.append(self.metric * np.concatenate([(a - b).ravel() for a, b in zip(after, before, strict=True)]))
        if len(self.changes) > 1:
            changes = np.array(self.changes)
            gram = changes @ changes.T
            weights = np.linalg.solve(gram + np.diag(1e-8 * np.diag(gram) + 1e-300), np.ones(len(gram)))
            weights = (weights / weights.sum()).tolist()
            mixed = [sum(map(np.multiply, weights, history)) for history in zip(*self.outputs, strict=True)]
            yield State(stepped.parameters.moved_to(mixed[: len(after)]), tuple(mixed[len(after) :]), stepped.variances)
            for history in (self.outputs, self.changes):
                while len(history) > 1:
                    history.popleft()
        yield stepped


def _metric(parameters: Parameters, summaries: Summaries) -> np.ndarray:
    """Weigh each coordinate by roughly the root of its information per cell."""
    n_cells = summaries.donors.problem.n_cells
    feature = np.sqrt(np.minimum(summaries.donors.evidence.weight.sum(axis=0) / n_cells, 4))
    noise = np.sqrt(2 * summaries.slopes.dispersion_information / n_cells)
    weights = [feature[:, None], feature[:, None], 1, 1, 1, 1, noise, 0.1, feature, feature]
    pairs = zip(weights, parameters.unconstrained(), strict=True)
    return np.concatenate([np.broadcast_to(weight, values.shape).ravel() for weight, values in pairs])
