"""Any cells under a fitted model: their posterior, and their likelihood."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._data.inputs import Observations
from .._model.problem import Problem
from .._model.structure import Structure
from .._posterior.cells import Posterior
from .._util import parallel
from .engine import Engine
from .exact.engine import ExactEngine
from .memory import check_memory
from .result import FitResult
from .variational.engine import VariationalEngine


def engine_for(problem: Problem, structure: Structure, *, lean: bool = False) -> Engine:
    """Choose the exact engine wherever it applies. `lean` says that the posterior only has to give stored results."""
    check_memory(problem, structure, lean=lean)
    return ExactEngine(problem) if problem.is_exact else VariationalEngine(problem, structure.n_varying, lean=lean)


def pose(fit: FitResult, observations: Observations) -> Problem:
    """Put any cells in the fit's terms."""
    hierarchy = fit.hierarchy_of(observations.n_cells, observations.donors, observations.samples)
    return fit.schema.pose(observations, hierarchy, fit.parameters)


@parallel.instead_of_blas()
def infer(
    fit: FitResult, observations: Observations, *, reuse: bool = True, start: np.ndarray | None = None
) -> Posterior:
    """Find the cells' posterior, from the scores `start` if there are any.

    With `reuse`, donors and samples that were fitted keep their effects.
    """
    problem = pose(fit, observations)
    if reuse:
        problem = replace(problem, known=fit.effects.known(problem))
    engine = engine_for(problem, fit.structure)
    posterior = engine.posterior(engine.settle(engine.resume(fit.parameters, start, problem.known)))
    if reuse:
        posterior.known_covariance = fit.effects.known_covariance(posterior)
    return posterior


def log_likelihood(fit: FitResult, observations: Observations) -> float:
    """Evaluate the cells, with the effects of their donors and samples integrated out."""
    engine = engine_for(pose(fit, observations), fit.structure)
    return engine.objective(engine.resume(fit.parameters, scores=None, known=None))
