"""A fit that leaves outlying cells out of the parameters, and still scores them."""

from __future__ import annotations

import numpy as np

from ..._model.problem import Problem
from ..._posterior.effects import Effects
from ..._util.grouping import mean_by
from ..._util.messages import logger
from ..engine import Engine
from ..solver import Solution
from .rare import OUTLYING_SHARE, outlying_cells

TAKEN_SHARE = 0.7
"""Of a factor's variance, in a handful of cells. Only then is a fit with a given number of factors made again."""
CURVED_DISCOUNT = 0.6
"""On a log or logit scale the same cells lie less far out, and hold less of the factor that they take."""
LEAST_OF_ONE_CELL = 0.01
"""If no cell holds this share of a factor, no handful has taken one, and the search is spared."""
MOST_REFITS = 3
"""Further outlying cells may show only when the first no longer take the factors."""


def outlying_among(problem: Problem, samples: np.ndarray, scores: np.ndarray, share: float) -> np.ndarray:
    """Find the cells that hold this share of some direction of the `scores`, within their `samples`."""
    if problem.has_curved_link.any():
        share *= CURVED_DISCOUNT
    return outlying_cells(scores - mean_by(samples, scores, samples.max() + 1)[samples], share)


def without_outliers(problem: Problem, scores: np.ndarray, is_rare: np.ndarray | None, kept: np.ndarray) -> np.ndarray:
    """Take the outlying cells from those `kept`, if some of them have taken one of the rare factors."""
    if is_rare is None or not is_rare.any():
        return kept
    if max(scores.max(), -scores.min()) ** 2 < LEAST_OF_ONE_CELL * len(kept):
        return kept
    samples = problem.hierarchy.sample_of_cell[kept]
    takers = outlying_among(problem, samples, scores[:, is_rare][kept], TAKEN_SHARE)
    if not len(takers):
        return kept
    outlying = np.union1d(takers, outlying_among(problem, samples, scores[kept], OUTLYING_SHARE))
    return others_than(outlying, kept, problem)


def report_outliers(problem: Problem, kept: np.ndarray) -> None:
    if len(kept) < problem.n_cells:
        outlying = np.delete(np.arange(problem.n_cells), kept)
        logger.warning(
            "%d outlying cells would take factors for themselves. They are scored, but don't shape the loadings. "
            "Their positions are %s.",
            len(outlying),
            outlying.tolist(),
        )


def others_than(outlying: np.ndarray, cells: np.ndarray, problem: Problem) -> np.ndarray:
    """Take those at some positions from the `cells`. A sample that would have under two measured ones keeps all."""
    samples = problem.hierarchy.sample_of_cell[cells]
    is_kept = np.ones(len(cells), dtype=bool)
    is_kept[outlying] = False
    n_left = np.bincount(samples, is_kept & problem.is_measured[cells])
    return cells[is_kept | (n_left[samples] < 2)]


def rejoin(problem: Problem, whole: Engine, part: Engine, kept: np.ndarray, solution: Solution) -> Solution:
    """Carry the solution for the `kept` cells over to all of them. The parameters stay as they are."""
    posterior = part.posterior(solution.state)
    known = Effects.of(posterior).known(problem)
    scores = known.location[problem.hierarchy.sample_of_cell]
    scores[kept] = posterior.scores
    state, summaries = whole.summarise(whole.settle(whole.resume(posterior.parameters, scores, known)))
    return solution._replace(state=state, log_likelihood=float(summaries.objective), summaries=summaries)
