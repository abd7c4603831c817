"""Anderson acceleration: combine recent steps so that their changes to the parameters cancel as far as they can."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._model.parameters import Coordinates, Parameters
from .engine import State
from .summaries import Summaries

MEMORY = 8
MEMORY_BYTES = 2**28
"""Of a state with very many cells, fewer steps are remembered, or none."""


class Anderson:
    """Remembers up to `MEMORY` steps. A mix stays within a radius of the last, which shrinks when one is refused."""

    def __init__(self, summaries: Summaries) -> None:
        self._metric = _metric(summaries)
        self._outputs: list[list[np.ndarray]] = []
        self._ends = _History()
        self._changes = _History()
        self._radius = np.inf
        self._length = 0.0
        self._plain_length = 0.0

    def extrapolate(self, state: State, stepped: State) -> State | None:
        """Remember a step, and propose a better end for it if there are earlier ones."""
        n_bytes = sum(values.nbytes for values in stepped.means())
        n_steps = min(MEMORY_BYTES // max(n_bytes, 1), MEMORY)
        if n_steps < 2:
            return None
        end = self._weighted(stepped.parameters)
        change = end - self._weighted(state.parameters)
        self._outputs.append(coordinates_of(stepped))
        self._ends.append(end)
        self._changes.append(change)
        self._keep(n_steps)
        if len(self._outputs) == 1:
            return None

        gram = self._changes.gram
        overlap = [difference @ change for difference in self._changes.differences]
        shares = np.linalg.solve(gram + np.diag(1e-9 * np.diag(gram) + 1e-300), overlap)
        self._length = float(np.sqrt(np.abs(shares @ self._ends.gram @ shares)))
        if self._length > self._radius:
            shares *= self._radius / self._length
            self._length = self._radius
        self._radius = max(2 * self._length, self._radius if np.isfinite(self._radius) else 0)
        self._plain_length = float(np.linalg.norm(change))
        return mix(stepped, self._outputs, np.diff(shares, prepend=0, append=1).tolist())

    def refuse(self) -> None:
        """Learn that the last proposal lost ground."""
        self._radius = max(self._length / 4, self._plain_length)
        self._keep(2)

    def _weighted(self, parameters: Parameters) -> np.ndarray:
        pairs = zip(self._metric, parameters.unconstrained(), strict=True)
        return np.concatenate([(weight * values).ravel() for weight, values in pairs])

    def _keep(self, n_steps: int) -> None:
        del self._outputs[:-n_steps]
        self._ends.keep(n_steps - 1)
        self._changes.keep(n_steps - 1)


def coordinates_of(state: State) -> list[np.ndarray]:
    return [*state.parameters.unconstrained(), *state.means()]


def mix(template: State, points: Sequence[list[np.ndarray]], weights: Sequence[float]) -> State:
    """Move a state to a weighted sum of some states' coordinates."""
    mixed = []
    for arrays in zip(*points, strict=True):
        total = weights[0] * arrays[0]
        for weight, array in zip(weights[1:], arrays[1:], strict=True):
            total += weight * array
        mixed.append(total)
    n_fields = len(Coordinates._fields)
    parameters = template.parameters.moved_to(Coordinates(*mixed[:n_fields]))
    return template.moved_to(parameters, mixed[n_fields:])


class _History:
    """The differences between successive vectors, and their inner products."""

    def __init__(self) -> None:
        self.last: np.ndarray | None = None
        self.differences: list[np.ndarray] = []
        self.gram = np.zeros((0, 0))

    def append(self, vector: np.ndarray) -> None:
        if self.last is not None:
            self.differences.append(vector - self.last)
            products = [other @ self.differences[-1] for other in self.differences]
            self.gram = np.pad(self.gram, (0, 1))
            self.gram[-1] = products
            self.gram[:, -1] = products
        self.last = vector

    def keep(self, n: int) -> None:
        self.differences = self.differences[-n:]
        self.gram = self.gram[-n:, -n:]


def _metric(summaries: Summaries) -> Coordinates:
    """Weigh each coordinate by roughly the root of its information per cell."""
    n_cells = summaries.donors.problem.n_cells
    of_features = np.sqrt(np.minimum(summaries.donors.evidence.weight.sum(axis=0) / n_cells, 4))
    one = np.ones(())
    return Coordinates(
        loadings=of_features[:, None],
        coefficients=of_features[:, None],
        latent_coefficients=one,
        cell_root=one,
        level_roots=one,
        log_dispersion=np.sqrt(2 * summaries.slopes.dispersion_information / n_cells),
        log_df=one / 10,
        offset_sds=of_features,
    )
