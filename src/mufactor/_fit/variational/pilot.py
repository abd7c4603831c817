"""With many cells, the first steps are taken on a sample of them, so that fewer passes see them all."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..._data.source import Block
from ..._model.parameters import Parameters
from ..._model.problem import Modality, Problem
from ..._util.grouping import mean_by, tiles
from ..._util.subsample import pick, top_up
from . import start
from .binned import BinnedPrecisions, bin_coordinates
from .passes import Passes
from .state import VariationalState

REDUCTION = 5
"""A pilot has this many times fewer cells. It may have a pilot of its own."""
FEWEST_CELLS = 5000
FEWEST_FOR_EACH_FACTOR = 400
"""With fewer, a pilot finds other weak factors than all cells do, and is a worse start than none."""
FEWEST_IN_SAMPLE = 10
"""On average."""
AT_LEAST_FROM_SAMPLE = 2


def choose_cells(problem: Problem, n_varying: int, rng: np.random.Generator) -> np.ndarray | None:
    """Draw cells from every sample and modality, unless too few would be left to learn from."""
    hierarchy = problem.hierarchy
    size = problem.n_cells // REDUCTION
    if size < max(FEWEST_CELLS, FEWEST_FOR_EACH_FACTOR * n_varying, FEWEST_IN_SAMPLE * hierarchy.n_samples):
        return None
    # Samples keep their proportions, or the pilot would head for the factors of the small ones.
    everyone = np.arange(problem.n_cells)
    from_each = pick(everyone, AT_LEAST_FROM_SAMPLE * hierarchy.n_samples, rng, strata=hierarchy.sample_of_cell)
    cells = np.union1d(pick(everyone, size, rng), from_each)
    return top_up(cells, problem.observed, FEWEST_CELLS // 2, rng)


def extend(passes: Passes, pilot: Passes, cells: np.ndarray, fitted: VariationalState) -> VariationalState:
    """Carry a state of the pilot, which has these `cells`, over to all cells."""
    problem = passes.problem
    hierarchy = problem.hierarchy
    donors = pilot.donors(fitted)
    pilot_scores = pilot.scores(fitted, donors)
    scores = _guess_scores(passes, fitted.parameters, cells, pilot_scores)
    state = start.from_scores(passes, fitted.parameters, scores, donors.sample_offsets)
    growth = hierarchy.sample_sizes / pilot.problem.hierarchy.sample_sizes
    state = state._replace(weight=fitted.weight * growth[:, None])
    if not isinstance(fitted.precisions, BinnedPrecisions):
        return start.rebinned(passes, state)

    # Each new cell joins the nearest of the pilot's bins, whose bases are fitted already.
    pilot_bins = fitted.precisions.bin_of_cell
    bases = fitted.precisions.bases
    log_precisions = fitted.precisions.of_cells
    points = bin_coordinates(scores[:, : passes.n_varying], problem.observed)
    centres = mean_by(pilot_bins, points[cells], len(bases)).astype(points.dtype)
    bins = np.argmin((centres**2).sum(axis=1) - 2 * points @ centres.T, axis=1).astype(pilot_bins.dtype)
    bins[cells] = pilot_bins
    of_cells = mean_by(pilot_bins, log_precisions, len(bases)).astype(passes.dtype)[bins]
    of_cells[cells] = log_precisions
    return state._replace(precisions=BinnedPrecisions(bins, bases, of_cells))


def _guess_scores(passes: Passes, parameters: Parameters, cells: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Predict all cells' scores from their transformed values, by a regression among the pilot's `cells`.

    That touches only the stored values, and saves a few Newton steps, each of which touches every entry.
    """
    problem = passes.problem
    samples = problem.hierarchy.sample_of_cell
    n_samples = problem.hierarchy.n_samples
    transformed = start.gaussian_problem(problem)
    weight = start.typical_weight(problem, parameters) * transformed.scale / problem.scale
    for modality, gaussian in zip(problem.modalities, transformed.modalities, strict=True):
        weight[modality.features] *= modality.family.start_stretch(gaussian.center)
    directions = parameters.loadings[:, : passes.n_varying] * weight[:, None]
    pieces = transformed.blocks.total(partial(_project, transformed.modalities, directions), samples)
    projections = transformed.blocks.per_cell(pieces, problem.n_cells)
    predictors = np.hstack([projections, problem.design, problem.log_size], dtype=np.float32)
    del projections

    mean_scores = mean_by(samples[cells], known, n_samples)
    mean_predictors = mean_by(samples[cells], predictors[cells], n_samples)
    centred = predictors[cells] - mean_predictors[samples[cells]]
    gram = centred.T @ centred
    gram += np.diag(1e-4 * np.diag(gram) + 1e-6)
    slopes = np.linalg.solve(gram, centred.T @ known)
    intercepts = mean_scores - mean_predictors @ slopes

    scores = np.empty((problem.n_cells, known.shape[1]), passes.dtype)
    lowest = known.min(axis=0)
    highest = known.max(axis=0)
    for rows in tiles(problem.n_cells, len(slopes)):
        scores[rows] = np.clip(intercepts[samples[rows]] + predictors[rows] @ slopes, lowest, highest)
    scores[cells] = known
    return scores


def _project(modalities: list[Modality], directions: np.ndarray, block: Block, samples: np.ndarray) -> list[np.ndarray]:
    """Give each modality's projections side by side, and zeros where a cell lacks it."""
    projections = np.zeros((len(samples), len(modalities), directions.shape[1]), np.float32)
    for index, (modality, part) in enumerate(zip(modalities, block, strict=True)):
        projections[part.cells, index] = modality.times(part.matrix, directions[modality.features])
    return [projections.reshape(len(samples), -1)]
