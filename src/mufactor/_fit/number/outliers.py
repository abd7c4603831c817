"""A fit that leaves outlying cells out of the parameters, and still scores them."""

from __future__ import annotations

import numpy as np

from ..._model.problem import Problem
from ..._posterior.effects import Effects
from ..._util.messages import logger
from ..engine import Engine
from ..solver import Solution


def others_than(outlying: np.ndarray, problem: Problem) -> np.ndarray:
    """List the cells to fit. A sample that would be left with no measured cell keeps all."""
    samples = problem.hierarchy.sample_of_cell
    is_kept = np.ones(problem.n_cells, dtype=bool)
    is_kept[outlying] = False
    n_left = np.bincount(samples, is_kept & problem.is_measured)
    return np.flatnonzero(is_kept | (n_left[samples] == 0))


def rejoin(problem: Problem, whole: Engine, part: Engine, kept: np.ndarray, solution: Solution) -> Solution:
    """Carry the solution for the `kept` cells over to all of them. The parameters stay as they are."""
    logger.warning(
        "%d outlying cells would take factors for themselves. They are scored, but don't shape the loadings.",
        problem.n_cells - len(kept),
    )
    posterior = part.posterior(solution.state)
    known = Effects.of(posterior).known(problem)
    scores = known.location[problem.hierarchy.sample_of_cell]
    scores[kept] = posterior.scores
    state, summaries = whole.summarise(whole.settle(whole.resume(posterior.parameters, scores, known)))
    return solution._replace(state=state, log_likelihood=float(summaries.objective), summaries=summaries)
