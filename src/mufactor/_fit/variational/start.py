"""Starting values for the variational engine: a short exact fit of the data, transformed to look Gaussian."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ..._data import matrices
from ..._data.blocks import Blocks
from ..._data.matrices import Matrix
from ..._data.source import Block
from ..._model.families.gaussian import Gaussian
from ..._model.families.quadrature import bounded_exp
from ..._model.parameters import Parameters
from ..._model.problem import KnownEffects, Modality, Problem
from ..._model.structure import Structure
from ..._posterior.cells import Posterior
from ..._util import scratch
from ..._util.grouping import ByGroup, mean_by
from ..exact.engine import ExactEngine
from ..exact.start import Seeds
from ..solver import solve
from .binned import BinnedPrecisions, bin_coordinates, make_bins
from .cell_pass import CellInputs, CellPass, SampleSums
from .passes import Passes
from .precisions import FullPrecisions, Precisions
from .samples import describe_samples
from .state import VariationalState

GAUSSIAN_STEPS = 2
LARGEST_START = 6.0
OVERCONFIDENCE = 30.0
FEW_FACTORS = 5
FULL_OPERATIONS = 2**27
MOST_BINS = 16
CELLS_IN_BIN = 100
BIN_ENTRIES = 2**22
"""Bounds the sums that each block returns."""


def has_bins(problem: Problem, n_varying: int) -> bool:
    """Say whether the cells' precisions are restricted. With few factors, or few entries, that would save little."""
    n_operations = problem.n_cells * max(problem.n_features, 10 * n_varying) * n_varying**2
    return n_varying > FEW_FACTORS and n_operations > FULL_OPERATIONS


def from_nothing(
    passes: Passes, structure: Structure, rng: np.random.Generator, seeds: Seeds | None
) -> VariationalState:
    """Estimate every parameter and score roughly."""
    problem = passes.problem
    exact = ExactEngine(gaussian_problem(problem))
    rough = exact.start(structure, rng, seeds, roughly=True)
    solution = solve(exact, structure, rough, strength=1, tol=1e-6, max_iter=GAUSSIAN_STEPS, progress=False)
    fit = exact.posterior(solution.state)
    offsets = fit.shared.donors.sample_offsets * ~problem.has_curved_link
    state = from_scores(passes, _on_link_scale(problem, exact, fit), fit.scores, offsets)
    return _match_totals(passes, state) if problem.has_curved_link.any() else state


def from_parameters(
    passes: Passes, parameters: Parameters, scores: np.ndarray | None, known: KnownEffects | None
) -> VariationalState:
    """Start from the known effects or the prior, and from these leading scores if there are any."""
    problem = passes.problem
    all_scores = problem.design @ parameters.latent_coefficients.T
    if known is not None:
        all_scores += known.location[problem.hierarchy.sample_of_cell]
    if scores is not None:
        all_scores[:, : scores.shape[1]] = scores
    return from_scores(passes, parameters, all_scores, 0.0 if known is None else known.offsets)


def from_scores(
    passes: Passes, parameters: Parameters, scores: np.ndarray, offsets: np.ndarray | float
) -> VariationalState:
    """Make a state with these scores (cells, L) and offsets (samples, p), and little uncertainty about them."""
    problem = passes.problem
    hierarchy = problem.hierarchy
    n_varying = passes.n_varying
    mean_scores = mean_by(hierarchy.sample_of_cell, scores, hierarchy.n_samples)
    deviations: np.ndarray = scores[:, :n_varying].astype(passes.dtype)
    deviations -= passes.design_deviations @ parameters.latent_coefficients[:n_varying, passes.varying].T
    passes.centre(deviations)
    response = np.hstack([passes.sample_design, mean_scores]) @ parameters.slopes.T + offsets

    # Too large a variance would inflate every expected count, and too small a one does no harm.
    weight = OVERCONFIDENCE * typical_weight(problem, parameters)
    summed_weight = hierarchy.sample_sizes[:, None] * weight
    loadings = parameters.loadings[:, :n_varying]
    prior = np.linalg.inv(parameters.cell_covariance[:n_varying, :n_varying])
    precision = (loadings.T * weight) @ loadings + OVERCONFIDENCE * prior
    precisions: Precisions
    if has_bins(problem, n_varying):
        precisions = BinnedPrecisions.common(precision, prior, problem.n_cells, passes.dtype)
    else:
        precisions = FullPrecisions(
            np.tile(np.linalg.cholesky(precision).astype(passes.dtype), (problem.n_cells, 1, 1))
        )
    return VariationalState(parameters, deviations, precisions, response, summed_weight)


def rebinned(passes: Passes, state: VariationalState) -> VariationalState:
    """Sort the cells into bins by their present scores, if their precisions are restricted."""
    if not isinstance(state.precisions, BinnedPrecisions):
        return state
    problem = passes.problem
    scores = passes.scores(state, passes.donors(state))[:, : passes.n_varying]
    n_bins = min(MOST_BINS, problem.n_cells // CELLS_IN_BIN, BIN_ENTRIES // (problem.n_features * passes.n_varying))
    bins = make_bins(bin_coordinates(scores, problem.observed), n_bins)
    return state._replace(precisions=state.precisions.rebinned(bins, passes.prior_precision(state)))


def typical_weight(problem: Problem, parameters: Parameters) -> np.ndarray:
    """Find the weight of each feature's mean value at its intercept."""
    weights = []
    for modality in problem.modalities:
        y = modality.standardise(modality.mean[None])
        eta = parameters.coefficients[None, modality.features, 0].copy()
        sites = modality.family.sites(y, eta, np.zeros_like(eta), parameters.noise(modality.features))
        weights.append(sites.weight[0])
    return np.concatenate(weights)


def _match_totals(passes: Passes, state: VariationalState) -> VariationalState:
    """Set intercepts and offsets on log and logit scales so that expected and observed totals agree."""
    problem = passes.problem
    parameters = state.parameters
    curved = problem.has_curved_link
    samples = describe_samples(problem, state, passes.sample_design)
    cell_pass = passes.constants(state, samples._replace(eta=state.response))
    totals = passes.run(partial(_totals, cell_pass), state).full(problem.hierarchy.n_samples)
    observed, expected = totals[..., curved].swapaxes(0, 1)
    # A sample of the cells may have no count of a rare feature.
    ratio = np.maximum(observed.sum(axis=0), 0.5) / np.maximum(expected.sum(axis=0), 1e-30)
    shift = np.zeros(problem.n_features)
    shift[curved] = np.log(ratio)
    for modality in problem.modalities:
        shift[modality.features] += modality.family.start_intercept_shift(modality.mean)
    coefficients = parameters.coefficients.copy()
    coefficients[:, 0] += shift
    variance = parameters.offset_variances.sum(axis=0)[curved]
    response = state.response + shift
    response[:, curved] += np.log1p(variance * observed) - np.log1p(variance * expected * ratio)
    return state._replace(parameters=replace(parameters, coefficients=coefficients), response=response)


@scratch.reusing()
def _totals(cell_pass: CellPass, block: Block, *per_cell: np.ndarray) -> ByGroup:
    """Sum each sample's observed values and `exp(η)`, (samples, 2, p)."""
    cells = CellInputs(*per_cell)
    sums = SampleSums(cell_pass, cells)
    for tile in cell_pass.tiles(block, cells):
        pairs = []
        for terms, part, eta in zip(cell_pass.terms, tile.parts, cell_pass.eta(tile), strict=True):
            y = terms.modality.standardise(part.matrix, eta.dtype.type)
            missing = np.isnan(y)
            pairs.append((np.where(missing, 0, y), np.where(missing, 0, bounded_exp(eta))))
        sums.add(tile, pairs)
    return sums.result()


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


def gaussian_problem(problem: Problem) -> Problem:
    """Transform the values to look Gaussian, and fill their gaps."""
    sources = []
    modalities = []
    for modality, source, log_size in zip(problem.modalities, problem.blocks.sources, problem.log_size.T, strict=True):
        if not modality.is_exact:
            source = replace(source, transform=partial(_transformed, modality), transform_argument=np.exp(log_size))
        sources.append(source)
        center = matrices.with_single_digits(modality.family.start_typical(modality.mean))
        scale = modality.family.start_scale(modality.mean, modality.scale)
        modalities.append(modality._replace(family=Gaussian(), center=center, scale=scale, has_gaps=False))
    return replace(problem, blocks=Blocks(sources, problem.blocks.cells), modalities=modalities)


def _transformed(modality: Modality, matrix: Matrix, size: np.ndarray) -> Matrix:
    values = modality.family.start_values(matrix, size, modality.mean, modality.scale)
    if modality.has_gaps:
        typical = matrices.by_entry(matrix, modality.family.start_typical(modality.mean), axis=1)
        values = np.where(np.isnan(values), typical, values)
    return matrices.with_values(matrix, values)
