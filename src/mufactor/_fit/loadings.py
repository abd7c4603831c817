"""The loadings that users read: shrunk by what each modality's features say of each factor.

Scores keep using the fitted loadings. Those hold some of the fitted cells' own noise, so scoring the same cells with
smaller ones would only inflate their scores.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from .._model.problem import Problem
from .._model.shrinkage import Shrunk, shrink
from .._posterior.information import Information
from .._util import parallel
from .._util.grouping import tiles
from .slopes import loading_variances
from .summaries import Summaries

PIECE_ENTRIES = 2**14


def posterior_of_loadings(
    summaries: Summaries, basis: np.ndarray, information: Information, moderate: bool, n_programs: int
) -> Shrunk:
    """Summarise the factors' loadings, (p, K). `summaries` come from before the change to this `basis`."""
    problem = summaries.donors.problem
    structure = information.structure
    factors = slice(structure.n_factors)
    loadings = information.parameters.loadings[:, factors]
    is_free = structure.loading_mask[:, factors]
    variances = loading_variances(structure, summaries, basis[:, factors])

    reliabilities = _reliabilities(problem, information)[:, factors]
    for index, modality in enumerate(problem.modalities):
        features = modality.features
        t_squared = loadings[features] ** 2 / variances[features] + 1e-12
        z_squared = _as_normal(t_squared, information.psi_error[index])
        # Scores with errors tell the loadings less well. At worst, the whole column is noise.
        inflation = np.minimum(1 / reliabilities[index], np.maximum(z_squared.mean(axis=0), 1))
        variances[features] *= inflation * t_squared / z_squared
    if not moderate:
        return Shrunk(loadings, special.ndtr(np.abs(loadings) / np.sqrt(variances)) * is_free)

    shrunk = Shrunk(*np.zeros((2, *loadings.shape)))

    def shrink_piece(piece: tuple[slice, slice]) -> None:
        for whole, part in zip(shrunk, shrink(loadings[piece], variances[piece], is_free[piece]), strict=True):
            whole[piece] = part

    pieces = [
        (modality.features, columns)
        for modality in problem.modalities
        for columns in tiles(structure.n_factors, len(modality.scale), entries=PIECE_ENTRIES)
    ]
    parallel.total(shrink_piece, pieces, worthwhile=loadings.size > PIECE_ENTRIES)
    # Programs have zeros of their own.
    shrunk.mean[:, :n_programs] = loadings[:, :n_programs]
    return shrunk


def _as_normal(t_squared: np.ndarray, inverse_df: float) -> np.ndarray:
    """Find the squared normal deviates that are as rare as these of Student's t, by Wallace's approximation."""
    return (1 / inverse_df - 0.5) * np.log1p(t_squared * inverse_df) if inverse_df else t_squared


def _reliabilities(problem: Problem, information: Information) -> np.ndarray:
    """Average the scores' reliability over the cells that have each modality, (modalities, V)."""
    patterns, pattern_of_cell = problem.patterns
    n_cells = patterns * np.bincount(pattern_of_cell)[:, None]
    is_measured = patterns.any(axis=1)
    of_patterns = np.array([information.reliability(modalities) for modalities in patterns[is_measured]])
    return (n_cells / n_cells.sum(axis=0))[is_measured].T @ of_patterns
