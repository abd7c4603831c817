"""Starting values for the exact engine: the leading eigenvectors of the ψ-scaled scatter."""

from __future__ import annotations

import numpy as np
import scipy.linalg

from ..._model.parameters import Parameters
from ..._model.structure import Structure
from ..._util.grouping import mean_by
from .scatter import Scatter

ROUNDS = 6


def gaussian_start(scatter: Scatter, structure: Structure, rng: np.random.Generator) -> Parameters:
    """Estimate every parameter roughly."""
    problem = scatter.problem
    hierarchy, (n_features, n_latent) = problem.hierarchy, structure.loading_mask.shape
    coefficients = _within_coefficients(scatter, structure)
    wide_loadings, psi = _leading_subspace(scatter, structure, coefficients, rng)
    loadings = np.zeros((n_features, n_latent))
    loadings[:, : structure.n_factors] = _split_subspace(wide_loadings, structure)
    links = structure.loading_mask[:, structure.links]
    # Only a link's first feature starts non-zero, so that the first step finds the sign of the others.
    loadings[:, structure.links] = 0.5 * (links & (links.cumsum(axis=0) == 1))
    if structure.n_donor_factors:
        loadings[:, structure.donor_factors] = _donor_loadings(scatter, structure, loadings, psi)

    def diagonal(*blocks: tuple[slice, float]) -> np.ndarray:
        values = np.zeros(n_latent)
        for columns, value in blocks:
            values[columns] = value
        return np.diag(values)

    factors = slice(structure.n_factors)
    return Parameters(
        loadings=loadings * np.sqrt(psi)[:, None],
        coefficients=coefficients,
        latent_coefficients=np.zeros((n_latent, coefficients.shape[1])),
        cell_covariance=diagonal((slice(structure.n_varying), 1)),
        sample_covariance=diagonal((factors, 0.2 * hierarchy.has_samples)),
        donor_covariance=diagonal((factors, 0.3 * hierarchy.has_donors), (structure.donor_factors, 1)),
        dispersion=psi,
        df=np.full(n_features, 8.0),
        donor_variance=0.05 * psi * hierarchy.has_donors,
        sample_variance=0.02 * psi * hierarchy.has_samples,
    )


def _within_coefficients(scatter: Scatter, structure: Structure) -> np.ndarray:
    """Regress each feature on its covariates, within samples."""
    problem, hierarchy = scatter.problem, scatter.problem.hierarchy
    coefficients = np.zeros(scatter.groups.design_cross.shape)
    for modality, observed in zip(problem.modalities, problem.observed.T, strict=True):
        columns = np.flatnonzero(structure.slope_mask[modality.features.start, : coefficients.shape[1]])[1:]
        design, samples = problem.design[:, columns][observed], hierarchy.sample_of_cell[observed]
        design = design - mean_by(samples, design, hierarchy.n_samples)[samples]
        gram = design.T @ design + 1e-6 * len(design) * np.eye(len(columns))
        cross = scatter.groups.design_cross[modality.features, columns]
        coefficients[modality.features, columns] = np.linalg.solve(gram, cross.T).T
    return coefficients


def _leading_subspace(
    scatter: Scatter, structure: Structure, coefficients: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Run subspace iteration while re-estimating ψ. Return more columns of `Ψ^-½ Λ` than needed, and ψ."""
    groups, n_factors = scatter.groups, structure.n_factors
    n_free = np.maximum(np.maximum(groups.feature_size - 1, 0).sum(axis=0), 1)
    variance = np.maximum((groups.squares - (coefficients * groups.design_cross).sum(axis=1)) / n_free, 1e-4)
    width = min(n_factors + 12, len(variance))
    patterns = groups.pattern_channels[:, groups.channel_of_feature]
    mix = np.broadcast_to(np.eye(width), (len(patterns), width, width))

    def pooled(values: np.ndarray) -> np.ndarray:
        return mean_by(structure.noise_groups, values, structure.noise_groups.max() + 1)[structure.noise_groups]

    psi, vectors = pooled(variance), rng.standard_normal((len(variance), width))
    for round_ in range(ROUNDS):
        gram_values, gram_vectors = np.linalg.eigh(vectors.T @ vectors)
        basis = vectors @ (gram_vectors / np.sqrt(np.maximum(gram_values, 1e-14 * gram_values[-1])))
        scale = 1 / np.sqrt(n_free * psi)[:, None]
        weights = basis * scale
        design_weights = np.stack([-(coefficients[:, groups.varying].T * pattern) @ weights for pattern in patterns])
        product = scatter.products(weights, design_weights, mix).cross
        product = scale * (product + groups.deviations.T @ (groups.size[:, None] * (groups.deviations @ weights)))
        values, rotation = np.linalg.eigh((basis.T @ product + product.T @ basis) / 2)
        values, rotation = np.maximum(values[::-1], 1e-6), rotation[:, ::-1]
        vectors = product @ (rotation / values) + 1e-6 * basis @ rotation
        loadings = vectors * np.sqrt(psi)[:, None] * np.sqrt(np.maximum(values - 1, 0.05))
        if round_:
            old, psi = psi, pooled(np.maximum(variance - (loadings[:, :n_factors] ** 2).sum(axis=1), 0.05 * variance))
            vectors *= np.sqrt(old / psi)[:, None]
    padding = 0.01 * rng.standard_normal((len(psi), max(n_factors - width, 0)))
    return np.hstack([loadings / np.sqrt(psi)[:, None], padding]), psi


def _split_subspace(loadings: np.ndarray, structure: Structure) -> np.ndarray:
    """Give each program the direction that lies most within its features, and the free factors the rest."""
    if not structure.n_programs:
        return loadings[:, : structure.n_free]
    mask = structure.loading_mask[:, : structure.n_programs]
    total = loadings.T @ loadings + np.eye(loadings.shape[1])
    directions = np.column_stack(
        [scipy.linalg.eigh(loadings[inside].T @ loadings[inside], total)[1][:, -1] for inside in mask.T]
    )
    programs = loadings @ (directions / np.linalg.norm(directions, axis=0)) * mask
    programs += 0.05 * mask * np.where(programs.sum(axis=0) < 0, -1, 1)
    rest = loadings - loadings @ directions @ np.linalg.pinv(directions)
    return np.hstack([programs, rest @ np.linalg.eigh(rest.T @ rest)[1][:, ::-1][:, : structure.n_free]])


def _donor_loadings(scatter: Scatter, structure: Structure, loadings: np.ndarray, psi: np.ndarray) -> np.ndarray:
    """Take the leading directions of the donors' means that the factors and covariates leave."""
    hierarchy = scatter.problem.hierarchy
    means = mean_by(hierarchy.donor_of_sample, scatter.groups.sample_means, hierarchy.n_donors) / np.sqrt(psi)
    means -= means.mean(axis=0)
    factors = loadings[:, : structure.n_factors]
    means -= means @ np.linalg.pinv(factors.T) @ factors.T
    _, values, directions = np.linalg.svd(means, full_matrices=False)
    return (directions.T * values)[:, : structure.n_donor_factors] / np.sqrt(len(means))
