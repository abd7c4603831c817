"""Cells that have no modality. The engine leaves them out, as it would tie their scores to their sample's mean."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..._model.problem import Problem
from ..._posterior.cells import Posterior
from ..._posterior.shared_error import SharedError
from ..._util import linalg
from ..._util.grouping import cross


def find_unmeasured(problem: Problem) -> np.ndarray:
    """Mark the cells to leave out. A sample that has no others keeps them, which does no harm."""
    has_values = np.isin(problem.hierarchy.sample_of_cell, problem.measured_samples)
    return has_values & ~problem.is_measured


def with_unmeasured(posterior: Posterior, problem: Problem, is_left_out: np.ndarray) -> Posterior:
    """Widen a posterior to all of the problem's cells. Given their sample's effects, the others keep their prior."""
    parameters = posterior.parameters
    donors = posterior.shared.donors
    samples = problem.hierarchy.sample_of_cell
    prior = linalg.pack(parameters.cell_covariance[None])[: posterior.own_covariance.shape[1], 0]

    def widened(of_kept: np.ndarray, of_others: np.ndarray | int) -> np.ndarray:
        values = np.empty((problem.n_cells, *of_kept.shape[1:]), of_kept.dtype)
        values[~is_left_out] = of_kept
        values[is_left_out] = of_others
        return values

    groups = cross(samples, is_left_out)
    sample_of_group = samples[groups.first_row]
    is_new = is_left_out[groups.first_row]
    coupling = posterior.shared.coupling
    coupling = coupling._replace(
        group_of_cell=groups.of_row,
        sample=sample_of_group,
        reach=np.where(is_new[:, None], 0, coupling.reach[sample_of_group]),
        covariance=np.where(is_new[:, None, None], parameters.cell_covariance, coupling.covariance[sample_of_group]),
    )
    expected = donors.location[samples[is_left_out]] + problem.design[is_left_out] @ parameters.latent_coefficients.T
    assert posterior.projected is not None
    whole = replace(
        posterior,
        problem=problem,
        scores=widened(posterior.scores, expected),
        misfit=widened(posterior.misfit, 0),
        shared=SharedError(donors, coupling),
        projected=posterior.projected._replace(values=widened(posterior.projected.values, 0)),
    )
    if posterior.own_index is None or posterior.own_variance is None:
        return replace(whole, own_covariance=widened(posterior.own_covariance, prior))
    return replace(
        whole,
        own_covariance=np.vstack([posterior.own_covariance, prior]),
        own_index=widened(posterior.own_index, len(posterior.own_covariance)),
        own_variance=widened(posterior.own_variance, np.diag(linalg.unpack(prior[:, None])[0])),
    )
