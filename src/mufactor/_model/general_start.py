"""Starting values for the general engine: a short exact fit of the data, transformed to look Gaussian."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from . import matrices, packed
from .blocks import Blocks, Source
from .cell_pass import CellPass
from .exact import ExactEngine
from .families import Bernoulli, Gaussian, NegativeBinomial, StudentT
from .general import GeneralEngine
from .problem import Modality, Problem
from .solver import State, solve
from .start import gaussian_start
from .structure import Structure

LARGEST_START = 6.0


def general_start(engine: GeneralEngine, structure: Structure, means: np.ndarray, rng: np.random.Generator) -> State:
    """Estimate every parameter and score roughly. `means` are the features' observed means."""
    problem = engine.problem
    exact = ExactEngine(_gaussian_problem(problem, means))
    start = State(gaussian_start(exact, structure, rng))
    fit = exact.posterior(solve(exact, structure, start, strength=1, tol=1e-6, max_iter=10, progress=False).state)
    parameters, discrete, groups = fit.parameters, problem.discrete, exact.groups

    # A unit of log1p(count) is about 1 / (1 - exp(-its mean)) units of log mean.
    logged = exact.problem.center + exact.problem.scale * (groups.means.T @ groups.size) / groups.feature_size.sum(
        axis=0
    )
    stretch = np.where(discrete, exact.problem.scale / -np.expm1(-np.maximum(logged, 1e-6)), 1)
    slopes, n_design = parameters.slopes * stretch[:, None], problem.design.shape[1]
    slopes[discrete, 0] = np.log(means[discrete])
    extent = np.abs(np.hstack([problem.design, fit.scores])).max(axis=0)
    slopes[:, 1:] /= np.maximum(discrete * np.linalg.norm((slopes * extent)[:, 1:], axis=1) / LARGEST_START, 1)[:, None]
    dispersion = np.where(discrete, 1, parameters.dispersion)
    for modality in problem.modalities:
        if isinstance(modality.family, NegativeBinomial):
            own = modality.features
            dispersion[own] = np.clip(parameters.dispersion[own] * stretch[own] ** 2 - 1 / means[own], 0.2, 2)
    parameters = replace(
        parameters,
        coefficients=slopes[:, :n_design],
        loadings=slopes[:, n_design:],
        dispersion=dispersion,
        donor_variance=np.minimum(parameters.donor_variance * stretch**2, np.where(discrete, 0.5, np.inf)),
        sample_variance=np.minimum(parameters.sample_variance * stretch**2, np.where(discrete, 0.5, np.inf)),
    )

    donors, n_varying = fit.shared.donors, engine.n_varying
    prior_mean = problem.design @ parameters.latent_coefficients.T + donors.location[problem.hierarchy.sample_of_cell]
    zeta = (fit.scores - prior_mean)[:, :n_varying].astype(engine.dtype)
    covariance = fit.own_covariance[:, : len(packed.triangle(n_varying)[0])].astype(engine.dtype)[fit.own_index]
    offsets = donors.sample_offsets * ~discrete
    state = State(parameters, (zeta, donors.location, offsets), (covariance, np.zeros_like(offsets)))
    return _match_totals(engine, state, means) if discrete.any() else state


def _match_totals(engine: GeneralEngine, state: State, means: np.ndarray) -> State:
    """Set intercepts and offsets of the discrete features so that expected and observed totals agree."""
    problem, parameters, (zeta, location, offsets) = engine.problem, state.parameters, state.means
    sums = engine.run(engine.cell_pass(state), CellPass.totals, state)
    observed, expected = np.concatenate([own.full(len(offsets)) for own in sums], axis=2)[
        ..., problem.discrete
    ].swapaxes(0, 1)
    ratio = observed.sum(axis=0) / expected.sum(axis=0)
    coefficients, variance = (
        parameters.coefficients.copy(),
        (parameters.donor_variance + parameters.sample_variance)[problem.discrete],
    )
    coefficients[problem.discrete, 0] += np.log(ratio)
    offsets[:, problem.discrete] = np.log1p(variance * observed) - np.log1p(variance * expected * ratio)
    for modality in problem.modalities:
        if isinstance(modality.family, Bernoulli):
            coefficients[modality.features, 0] -= np.log1p(-means[modality.features])
    return State(replace(parameters, coefficients=coefficients), (zeta, location, offsets), state.variances)


def _gaussian_problem(problem: Problem, means: np.ndarray) -> Problem:
    sources: list[Source] = []
    modalities = []
    for modality, source, log_size in zip(problem.modalities, problem.blocks.sources, problem.log_size.T, strict=True):
        mean = means[modality.features]
        if not modality.is_exact:
            source = replace(
                source, transform=partial(_gaussianise, modality, mean), transform_argument=np.exp(log_size)
            )
        if modality.family.discrete:
            modality = modality._replace(
                center=np.log1p(mean).astype(np.float32).astype(float), scale=np.sqrt(np.minimum(mean, 1))
            )
        sources.append(source)
        modalities.append(modality._replace(family=Gaussian(), has_gaps=False))
    return replace(problem, blocks=Blocks(sources, problem.blocks.cells), modalities=modalities)


def _gaussianise(modality: Modality, mean: np.ndarray, matrix: matrices.Matrix, size: np.ndarray) -> matrices.Matrix:
    values = matrices.stored_values(matrix)
    if modality.family.discrete:
        values = np.log1p(values / matrices.by_entry(matrix, size, 0), dtype=np.float32)
    elif isinstance(modality.family, StudentT):
        values = np.clip(values, *(matrices.by_entry(matrix, mean + k * modality.scale, 1) for k in (-2, 2)))
    if modality.has_gaps:
        fill = matrices.by_entry(matrix, np.log1p(mean) if modality.family.discrete else mean, 1)
        values = np.where(np.isnan(values), fill, values)
    return matrices.with_values(matrix, values)
