"""The iteration: parameter-expanded EM steps, with Anderson acceleration that is kept only where it gains."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from .._model.parameters import Parameters
from .._model.structure import Structure
from .engine import Engine, State
from .priors import Prior
from .summaries import Summaries
from .update import Updater

MEMORY = 8
PATIENCE = 3
PROGRESS_DELAY = 3


class Solution(NamedTuple):
    """The end of an iteration, and the objective at each state that it accepted."""

    state: Any
    """Of the engine's own kind."""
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
    prior = Prior(structure, strength, summaries)
    proposed, objectives, converged = start, [summaries.objective], False
    with tqdm(desc="Fitting", unit=" steps", delay=PROGRESS_DELAY, leave=False, disable=not progress) as bar:
        while not converged and len(objectives) <= max_iter:
            before, old_prior = state.parameters, prior
            stepped = engine.advance(state, summaries, update(before, summaries, prior))
            for proposed in anderson.proposals(proposed, stepped, summaries):  # noqa: B020
                state, summaries = engine.summarise(proposed)
                prior = Prior(structure, strength, summaries)
                # The priors' centres move with the parameters, so the step is judged under both and averaged.
                gain = (
                    sum(judge.log_density(state.parameters) - judge.log_density(before) for judge in (old_prior, prior))
                    / 2
                )
                if (gain := gain + summaries.objective - objectives[-1]) >= -threshold / 10:
                    break
            if not np.isfinite(gain):
                raise FloatingPointError("The fit diverged. Check the data for extreme values, or use fewer factors.")
            gains.append(abs(gain))
            objectives.append(summaries.objective)
            converged = bool(len(gains) == PATIENCE and sum(gains) < threshold)
            bar.set_postfix_str(f"gain {gain:.3g}", refresh=False)
            bar.update()
    return Solution(state, converged, objectives, summaries.donors.evidence.weight.sum(axis=0))


class _Anderson:
    """Combines recent steps so that their changes to the parameters cancel as far as they can.

    The combination stays within a radius of the plain step, which shrinks whenever it is refused.
    """

    def __init__(self) -> None:
        self.outputs: list[list[np.ndarray]] = []
        self.ends, self.changes = _Differences(), _Differences()
        self.metric: np.ndarray | None = None
        self.radius = np.inf

    def proposals(self, state: State, stepped: State, summaries: Summaries) -> Iterator[State]:
        """Yield states to try in turn. The last is the plain step."""
        before, after = state.parameters.unconstrained(), stepped.parameters.unconstrained()
        if self.metric is None:
            self.metric = _metric(state.parameters, summaries)
        start, end = (self.metric * np.concatenate([values.ravel() for values in point]) for point in (before, after))
        change = end - start
        self.outputs.append([*after, *stepped.means()])
        self.ends.append(end)
        self.changes.append(change)
        self._keep(MEMORY)
        if len(self.outputs) > 1:
            weights, length = self._weights(change)
            mixed = [reduce(np.add, map(np.multiply, weights, history)) for history in zip(*self.outputs, strict=True)]
            self.radius = max(2 * length, self.radius if np.isfinite(self.radius) else 0)
            yield stepped.moved_to(stepped.parameters.moved_to(mixed[: len(after)]), mixed[len(after) :])
            self.radius = max(length / 4, float(np.linalg.norm(change)))
            self._keep(2)
        yield stepped

    def _weights(self, change: np.ndarray) -> tuple[list[float], float]:
        """Weigh the recent outputs, and say how far their mix is from the last."""
        gram, overlap = self.changes.gram, [difference @ change for difference in self.changes.differences]
        shares = np.linalg.solve(gram + np.diag(1e-9 * np.diag(gram) + 1e-300), overlap)
        length = float(np.sqrt(np.abs(shares @ self.ends.gram @ shares)))
        if length > self.radius:
            shares, length = shares * self.radius / length, self.radius
        return np.diff(shares, prepend=0, append=1).tolist(), length

    def _keep(self, n_steps: int) -> None:
        del self.outputs[:-n_steps]
        self.ends.keep(n_steps - 1)
        self.changes.keep(n_steps - 1)


class _Differences:
    """The differences between successive vectors, and their inner products."""

    def __init__(self) -> None:
        self.last: np.ndarray | None = None
        self.differences: list[np.ndarray] = []
        self.gram = np.zeros((0, 0))

    def append(self, vector: np.ndarray) -> None:
        if self.last is not None:
            self.differences.append(vector - self.last)
            self.gram = np.pad(self.gram, (0, 1))
            self.gram[-1] = self.gram[:, -1] = [other @ self.differences[-1] for other in self.differences]
        self.last = vector

    def keep(self, n: int) -> None:
        self.differences, self.gram = self.differences[-n:], self.gram[-n:, -n:]


def _metric(parameters: Parameters, summaries: Summaries) -> np.ndarray:
    """Weigh each coordinate by roughly the root of its information per cell."""
    n_cells = summaries.donors.problem.n_cells
    feature = np.sqrt(np.minimum(summaries.donors.evidence.weight.sum(axis=0) / n_cells, 4))
    noise = np.sqrt(2 * summaries.slopes.dispersion_information / n_cells)
    weights: list[np.ndarray | float] = [feature[:, None], feature[:, None], 1, 1, 1, 1, noise, 0.1, feature, feature]
    pairs = zip(weights, parameters.unconstrained(), strict=True)
    return np.concatenate([np.broadcast_to(weight, values.shape).ravel() for weight, values in pairs])
