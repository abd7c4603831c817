"""Starting values for the variational engine: a short exact fit of the data, transformed to look Gaussian."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..._data import matrices
from ..._data.blocks import Blocks
from ..._data.matrices import Matrix
from ..._model.families.gaussian import Gaussian
from ..._model.parameters import Parameters
from ..._model.problem import Modality, Problem
from ..._model.structure import Structure
from ..._posterior.cells import Posterior
from ..._util import linalg
from ..._util.grouping import ByGroup
from ..exact.engine import ExactEngine
from ..solver import solve
from .state import VariationalState

LARGEST_START = 6.0


def rough_start(problem: Problem, structure: Structure, dtype: type, rng: np.random.Generator) -> VariationalState:
    """Estimate every parameter and score roughly."""
    exact = ExactEngine(_gaussian_problem(problem))
    start = exact.start(structure, rng, roughly=True)
    solution = solve(exact, structure, start, strength=1, tol=1e-6, max_iter=10, progress=False)
    fit = exact.posterior(solution.state)
    parameters = _on_link_scale(problem, exact, fit)

    donors = fit.shared.donors
    prior_mean = problem.design @ parameters.latent_coefficients.T + donors.location[problem.hierarchy.sample_of_cell]
    zeta = (fit.scores - prior_mean)[:, : structure.n_varying].astype(dtype)
    n_packed = len(linalg.triangle(structure.n_varying)[0])
    covariance: np.ndarray = fit.own_covariance[:, :n_packed].astype(dtype)[fit.own_index]
    offsets = donors.sample_offsets * ~problem.has_curved_link
    return VariationalState(parameters, zeta, donors.location, offsets, covariance, np.zeros_like(offsets))


def match_totals(problem: Problem, state: VariationalState, sums: Sequence[ByGroup]) -> VariationalState:
    """Set intercepts and offsets on log and logit scales so that expected and observed totals agree."""
    parameters = state.parameters
    curved = problem.has_curved_link
    totals = np.concatenate([of_modality.full(len(state.offsets)) for of_modality in sums], axis=2)
    observed, expected = totals[..., curved].swapaxes(0, 1)
    ratio = observed.sum(axis=0) / expected.sum(axis=0)
    coefficients = parameters.coefficients.copy()
    coefficients[curved, 0] += np.log(ratio)
    for modality in problem.modalities:
        coefficients[modality.features, 0] += modality.family.start_intercept_shift(modality.mean)
    variance = parameters.offset_variances.sum(axis=0)[curved]
    offsets = state.offsets.copy()
    offsets[:, curved] = np.log1p(variance * observed) - np.log1p(variance * expected * ratio)
    return state._replace(parameters=replace(parameters, coefficients=coefficients), offsets=offsets)


def _on_link_scale(problem: Problem, exact: ExactEngine, fit: Posterior) -> Parameters:
    """Take the parameters of the transformed values to the scale of η."""
    gaussian = fit.parameters
    groups = exact.groups
    standardised_mean = (groups.means.T @ groups.size) / groups.feature_size.sum(axis=0)
    transformed_mean = exact.problem.center + exact.problem.scale * standardised_mean
    stretch = exact.problem.scale / problem.scale
    dispersion = np.empty(problem.n_features)
    for modality in problem.modalities:
        features = modality.features
        stretch[features] *= modality.family.start_stretch(transformed_mean[features])
        residual_variance = gaussian.dispersion[features] * stretch[features] ** 2
        dispersion[features] = modality.family.start_dispersion(residual_variance, modality.mean)

    curved = problem.has_curved_link
    slopes = gaussian.slopes * stretch[:, None]
    slopes[curved, 0] = np.log(np.concatenate([modality.mean for modality in problem.modalities])[curved])
    extent = np.abs(np.hstack([problem.design, fit.scores])).max(axis=0)
    reach = np.linalg.norm((slopes * extent)[:, 1:], axis=1)
    slopes[:, 1:] /= np.maximum(curved * reach / LARGEST_START, 1)[:, None]
    largest_variance = np.where(curved, 0.5, np.inf)
    n_design = problem.design.shape[1]
    return replace(
        gaussian,
        coefficients=slopes[:, :n_design],
        loadings=slopes[:, n_design:],
        dispersion=dispersion,
        offset_variances=np.minimum(gaussian.offset_variances * stretch**2, largest_variance),
    )


def _gaussian_problem(problem: Problem) -> Problem:
    sources = []
    modalities = []
    for modality, source, log_size in zip(problem.modalities, problem.blocks.sources, problem.log_size.T, strict=True):
        if not modality.is_exact:
            source = replace(source, transform=partial(_transformed, modality), transform_argument=np.exp(log_size))
        sources.append(source)
        center = modality.family.start_typical(modality.mean).astype(np.float32).astype(float)
        scale = modality.family.start_scale(modality.mean, modality.scale)
        modalities.append(modality._replace(family=Gaussian(), center=center, scale=scale, has_gaps=False))
    return replace(problem, blocks=Blocks(sources, problem.blocks.cells), modalities=modalities)


def _transformed(modality: Modality, matrix: Matrix, size: np.ndarray) -> Matrix:
    values = modality.family.start_values(matrix, size, modality.mean, modality.scale)
    if modality.has_gaps:
        typical = matrices.by_entry(matrix, modality.family.start_typical(modality.mean), axis=1)
        values = np.where(np.isnan(values), typical, values)
    return matrices.with_values(matrix, values)
