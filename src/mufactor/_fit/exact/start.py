"""Starting values for the exact engine: the fit within samples, and then moments of the samples' means."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.linalg

from ..._model.parameters import Parameters
from ..._model.structure import Structure
from .between import fit_between
from .covariance import WithinCovariance
from .scatter import Scatter
from .within import fit_within

FIRST_DF = 8.0


class Seeds(NamedTuple):
    """First loadings of factors that the leading eigenvectors within samples don't show, (p, any)."""

    of_programs: np.ndarray
    """Of the last programs."""
    of_free: np.ndarray
    """Of the last free factors."""


def gaussian_start(scatter: Scatter, structure: Structure, precision: float, seeds: Seeds | None = None) -> Parameters:
    """Estimate every parameter. `precision` is that of the fit within samples, in standard errors."""
    problem = scatter.problem
    hierarchy = problem.hierarchy
    n_features, n_latent = structure.loading_mask.shape
    covariance = WithinCovariance(scatter, structure)
    # Where cells lack modalities that covariance is biased, and a precise fit to it would be wasted.
    precision = max(precision, 1 - covariance.n_free.mean() / covariance.n_free.max())
    seeds = seeds or Seeds(np.zeros((n_features, 0)), np.zeros((n_features, 0)))
    n_programs = structure.n_programs - seeds.of_programs.shape[1]
    n_free = structure.n_free - seeds.of_free.shape[1]
    axes, psi = fit_within(covariance, max(n_programs + n_free, 1), structure.noise_groups, precision)

    sd = np.sqrt(psi)[:, None]
    # A model may have more factors than features, if its user insists.
    padding = 0.01 * np.random.default_rng(0).standard_normal((n_features, max(structure.n_factors - axes.shape[1], 0)))
    found = sd * _split_subspace(np.hstack([axes / sd, padding]), structure.loading_mask[:, :n_programs], n_free)
    factor_loadings = np.hstack([found[:, :n_programs], seeds.of_programs, found[:, n_programs:], seeds.of_free])
    between = fit_between(covariance, structure, factor_loadings, psi)
    links = structure.loading_mask[:, structure.links]
    # Only a link's first feature starts non-zero, so that the first step finds the sign of the others.
    link_loadings = 0.5 * sd * (links & (links.cumsum(axis=0) == 1))

    level_covariances = np.zeros((len(hierarchy.levels), n_latent, n_latent))
    for index, level in enumerate(hierarchy.levels):
        level_factors = structure.factors_of_level(level)
        level_covariances[index, : structure.n_factors, : structure.n_factors] = between.level_covariances[index]
        np.fill_diagonal(level_covariances[index, level_factors, level_factors], 1)
    return Parameters(
        loadings=np.hstack([factor_loadings, link_loadings, between.donor_loadings]),
        coefficients=between.coefficients,
        latent_coefficients=np.zeros((n_latent, problem.design.shape[1])),
        cell_covariance=np.diag(np.arange(n_latent) < structure.n_varying).astype(float),
        level_covariances=level_covariances,
        dispersion=psi,
        df=np.full(n_features, FIRST_DF),
        offset_variances=np.reshape(between.offset_variances, (len(hierarchy.levels), n_features)),
    )


def _split_subspace(loadings: np.ndarray, mask: np.ndarray, n_free: int) -> np.ndarray:
    """Give each program the direction that lies most within its features, and the free factors the rest."""
    if not mask.size:
        return loadings[:, :n_free]
    total = loadings.T @ loadings + np.eye(loadings.shape[1])
    directions = np.column_stack(
        [scipy.linalg.eigh(loadings[inside].T @ loadings[inside], total)[1][:, -1] for inside in mask.T]
    )
    programs = loadings @ (directions / np.linalg.norm(directions, axis=0)) * mask
    programs += 0.05 * mask * np.where(programs.sum(axis=0) < 0, -1, 1)
    rest = loadings - loadings @ directions @ np.linalg.pinv(directions)
    return np.hstack([programs, rest @ np.linalg.eigh(rest.T @ rest)[1][:, ::-1][:, :n_free]])
