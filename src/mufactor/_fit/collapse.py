"""Restores the scale of factors that a wide modality in few cells has squeezed.

Such a modality decides the scores of the cells that have it. The likelihood then gains by giving those cells tiny
scores and the modality huge loadings, which frees the same factor to mean something else in all other cells.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._model.structure import Structure
from .._posterior.calibration import FEWEST_ANCHORS, Anchors
from .._posterior.information import Information
from .._util import linalg
from .engine import Engine
from .solver import Solution

SQUEEZED = 0.5
"""More modalities can only add to the variance of scores. Below this share of what the others give, it is no chance."""


def with_scale_restored(engine: Engine, structure: Structure, solution: Solution, mean_weight: np.ndarray) -> Solution:
    """Shrink the loadings of each such modality until its cells spread as far as the other modalities say."""
    problem = engine.problem
    n_cells = problem.observed.sum(axis=0)
    is_suspect = (np.bincount(problem.modality_of_feature) > n_cells) & (n_cells < problem.is_measured.sum())
    if not (is_suspect.any() and structure.n_free):
        return solution

    posterior = engine.posterior(solution.state)
    parameters = posterior.parameters
    information = Information.of(posterior.problem, structure, parameters, mean_weight)
    anchors = Anchors.of(posterior, information, Anchors.choose(posterior.problem.observed))
    free = structure.free
    root = linalg.root(information.spread[free, free])
    loadings = parameters.loadings.copy()
    for index in np.flatnonzero(is_suspect):
        rows = anchors.observed[:, index]
        if rows.sum() < max(FEWEST_ANCHORS, structure.n_free + 2):
            continue
        others = anchors.observed[rows].any(axis=0) & (np.arange(len(n_cells)) != index)
        gains = anchors.gradients[rows, index] @ information.model_covariance(others)[:, free]
        full = np.linalg.solve(root, anchors.scores[rows, free].T)
        partial = full - np.linalg.solve(root, gains.T)

        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(full)))
        ratios = variances / np.clip((axes.T @ partial).var(axis=1, ddof=1), 1e-12, 1)
        if ratios.min() >= SQUEEZED:
            continue
        scales = np.sqrt(np.clip(ratios, 1e-4, 1))
        directions = root @ axes
        loadings[problem.modalities[index].features, free] @= directions * scales @ np.linalg.inv(directions)
    if np.allclose(loadings, parameters.loadings):
        return solution
    restored = engine.resume(replace(parameters, loadings=loadings), None, None)
    state, summaries = engine.summarise(engine.settle(restored))
    return solution._replace(state=state, summaries=summaries, log_likelihood=float(summaries.objective))
