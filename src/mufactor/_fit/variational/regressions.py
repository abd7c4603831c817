"""From the sums of a pass to what the parameter update needs."""

from __future__ import annotations

import numpy as np

from ..._model.problem import Problem
from ..._posterior.donors import DonorPosterior
from ..._util import linalg
from ..._util.grouping import tiles
from ..summaries import WithinSums
from .precisions import SecondMoments
from .samples import common_zeta

N_LONGEST = 128


def within_sums(
    problem: Problem, slopes: np.ndarray, columns: np.ndarray, gram: np.ndarray, gradient: np.ndarray, tilt: np.ndarray
) -> list[WithinSums]:
    """Widen the sums from the R regressors that vary within samples, at `columns`, to all c + L of them.

    `gram` is packed, and `gradient` and `tilt` are (p, R).
    """
    n_features, size = slopes.shape
    rows, others = linalg.triangle(len(columns))
    wide_gram = np.zeros((size * (size + 1) // 2, n_features), gram.dtype)
    wide_gram[linalg.positions(size)[columns[rows], columns[others]]] = gram
    # With these right-hand sides the equations have the exact gradient, whatever the error of `gram`.
    cross = np.zeros((size, n_features))
    cross[columns] = gradient.T + linalg.times_packed(gram, slopes[:, columns].T)
    wide_tilt = np.zeros((n_features, size))
    wide_tilt[:, columns] = tilt
    return [
        WithinSums(wide_gram[:, features], None, cross[:, features], wide_tilt[features])
        for features in (modality.features for modality in problem.modalities)
    ]


def cell_moments(donors: DonorPosterior, deviations: np.ndarray, second: SecondMoments, base: np.ndarray) -> np.ndarray:
    """`E Σ (x, ζ)(x, ζ)'` over all cells."""
    problem = donors.problem
    sizes = problem.hierarchy.sample_sizes
    n_design = problem.design.shape[1]
    varying = slice(n_design, n_design + deviations.shape[1])
    prior = donors.evidence.cell_covariance
    common = common_zeta(donors)

    moments = np.zeros((n_design + common.shape[1],) * 2)
    for cells in tiles(problem.n_cells, len(moments)):
        both = np.hstack([problem.design[cells], common[problem.hierarchy.sample_of_cell[cells]]])
        both[:, varying] += deviations[cells]
        moments += both.T @ both
    moments[n_design:, n_design:] += np.tensordot(sizes, prior - prior @ donors.sample_curvature @ prior, axes=1)
    moments[varying, varying] += second.covariance - np.tensordot(sizes, base, axes=1)
    return moments


def extreme_regressors(donors: DonorPosterior, deviations: np.ndarray) -> np.ndarray:
    """Give `(x, z)` of the cells in which a change of slopes can change η most, (some cells, c + L)."""
    problem = donors.problem
    lengths = np.einsum("nk,nk->n", deviations, deviations)
    extremes = [np.argpartition(-lengths, min(N_LONGEST, len(lengths) - 1))[:N_LONGEST]]
    for column in problem.design.T:
        extremes.append(np.array([column.argmin(), column.argmax()]))
    cells = np.unique(np.concatenate(extremes))
    samples = problem.hierarchy.sample_of_cell[cells]
    design = problem.design[cells]
    scores = donors.mean[samples, 0]
    scores += (design - donors.evidence.design[samples, 0]) @ donors.parameters.latent_coefficients.T
    scores[:, : deviations.shape[1]] += deviations[cells]
    return np.hstack([design, scores])
