"""What the solver asks of an engine. Each engine has its own kind of state, and only it looks inside."""

from __future__ import annotations

from typing import Any, Protocol, Self

import numpy as np

from .._model.parameters import Parameters
from .._model.problem import KnownEffects, Problem
from .._model.structure import Structure
from .._posterior.cells import Posterior
from .exact.start import Seeds
from .summaries import Summaries
from .update import Step


class State(Protocol):
    """The parameters, and whatever else an engine carries between passes."""

    @property
    def parameters(self) -> Parameters: ...

    def means(self) -> list[np.ndarray]:
        """List the arrays that are extrapolated together with the parameters."""

    def moved_to(self, parameters: Parameters, means: list[np.ndarray]) -> Self:
        """Replace the parameters and the `means`."""


class Engine(Protocol):
    """Computes expectations for one problem. Both engines end in the same donor posterior."""

    problem: Problem
    precision: float
    """A fit stops when its estimates move by less than this many standard errors."""

    def start(self, structure: Structure, rng: np.random.Generator, seeds: Seeds | None = None) -> Any:
        """Make a state from nothing."""

    def resume(self, parameters: Parameters, scores: np.ndarray | None, known: KnownEffects | None) -> Any:
        """Make a state from fitted parameters, and from scores and effects where there are any."""

    def settle(self, state: Any, *, roughly: bool = False) -> Any:
        """Fit the posterior to the state's parameters, which stay as they are."""

    def objective(self, state: Any) -> float:
        """Settle, and give the log-likelihood or its bound."""

    def summarise(self, state: Any) -> tuple[Any, Summaries]:
        """Run the E-step."""

    def advance(self, state: Any, summaries: Summaries, step: Step) -> Any:
        """Carry the state over to updated parameters."""

    def change_basis(self, state: Any, basis: np.ndarray) -> Any:
        """Describe the same state by new latent variables, with `old = basis @ new`."""

    def posterior(self, state: Any) -> Posterior:
        """Find every cell's posterior."""
