"""Moment estimates of the parameters that only the samples' means determine, given the fit within samples.

Shapes are in S samples, p features, K factors and c design columns.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._model.problem import Problem
from ..._model.structure import Structure
from ..._util import linalg
from ..._util.grouping import mean_by, sum_by
from ..level_prior import NEGLIGIBLE, OFFSET_DF
from .covariance import WithinCovariance

FIRST_RATIO = 0.02
"""The τ²/ψ that weighs the samples before any is estimated."""
MOST_ROUNDS = 8
SETTLED_CHANGE = 0.05
"""Of the typical log τ² in one round."""


class BetweenFit(NamedTuple):
    """The lists have an entry for each level, the coarsest first."""

    coefficients: np.ndarray
    """(p, c)."""
    donor_loadings: np.ndarray
    """Γ, (p, donor factors)."""
    level_covariances: list[np.ndarray]
    """Each (K, K)."""
    offset_variances: list[np.ndarray]
    """Each (p,)."""


def fit_between(
    covariance: WithinCovariance, structure: Structure, loadings: np.ndarray, psi: np.ndarray
) -> BetweenFit:
    """Split the samples' means into covariates, factors and offsets, and the last two among the levels."""
    problem = covariance.scatter.problem
    groups = covariance.scatter.groups
    hierarchy = problem.hierarchy
    units_of_levels = [level.unit_of_sample for level in hierarchy.levels]
    coefficients, residuals = regress_means(covariance, structure)
    if not units_of_levels:
        return BetweenFit(coefficients, np.zeros((len(psi), 0)), [], [])

    # From here on each feature is in units of its noise.
    sd = np.sqrt(psi)
    residuals /= sd
    loadings = loadings / sd[:, None]
    weight = 1 / (1 / np.maximum(groups.feature_size, 1e-12) + FIRST_RATIO)
    information = linalg.RowProducts(loadings, n_uses=len(weight)).grams(weight)
    error = np.linalg.inv(information + np.eye(loadings.shape[1]))
    locations = np.einsum("skl,sl->sk", error, (weight * residuals) @ loadings)
    residuals -= locations @ loadings.T

    donor_loadings = np.zeros((len(psi), 0))
    if structure.n_donor_factors:
        donor_loadings, residuals = _split_donor_factors(problem, structure, residuals, groups.feature_size > 0)

    ratios = _offset_ratios(problem, units_of_levels, residuals, groups.feature_size)
    covariances = _location_covariances(units_of_levels, locations, hierarchy.sample_sizes)
    return BetweenFit(coefficients, donor_loadings * sd[:, None], covariances, [ratio * psi for ratio in ratios])


def regress_means(covariance: WithinCovariance, structure: Structure) -> tuple[np.ndarray, np.ndarray]:
    """Add the coefficients that don't vary within samples. Also return what is left of the means, (S, p)."""
    problem = covariance.scatter.problem
    groups = covariance.scatter.groups
    coefficients = covariance.coefficients.copy()
    residuals = np.zeros(groups.sample_means.shape)
    for modality, channel, varies in zip(
        problem.modalities, groups.channel_of_modality, covariance.varies, strict=True
    ):
        features = modality.features
        sizes = groups.channel_size[:, channel]
        design = groups.channel_design[:, channel]
        means = groups.sample_means[:, features] - design @ coefficients[features].T
        columns = np.flatnonzero(structure.slope_mask[features.start, : design.shape[1]] & ~varies)
        root_weight = np.sqrt(sizes / (1 + FIRST_RATIO * sizes))[:, None]
        slopes = np.linalg.pinv(root_weight * design[:, columns]) @ (root_weight * means)
        coefficients[features, columns] += slopes.T
        residuals[:, features] = (means - design[:, columns] @ slopes) * (sizes > 0)[:, None]
    return coefficients, residuals


def _split_donor_factors(
    problem: Problem, structure: Structure, residuals: np.ndarray, is_observed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Take the leading directions of the donors' residuals. Return their loadings, and what they leave."""
    hierarchy = problem.hierarchy
    means = mean_by(hierarchy.donor_of_sample, residuals * is_observed, hierarchy.n_donors)
    means -= means.mean(axis=0)
    _, values, directions = np.linalg.svd(means, full_matrices=False)
    leading = directions[: structure.n_donor_factors]
    loadings = leading.T * values[: len(leading)] / np.sqrt(len(means))
    return loadings, residuals - (means @ leading.T @ leading)[hierarchy.donor_of_sample]


def _offset_ratios(
    problem: Problem, units_of_levels: list[np.ndarray], residuals: np.ndarray, sizes: np.ndarray
) -> list[np.ndarray]:
    """Estimate each level's τ²/ψ, the finest first, from how its units differ within those of the level above."""
    modality = problem.modality_of_feature
    means = residuals
    precision = np.maximum(sizes, 1e-12)
    ratios = []
    for parent in parents_of(units_of_levels):
        n_parents = parent.max() + 1
        least = NEGLIGIBLE / np.maximum(mean_by(modality, precision.mean(axis=0), modality[-1] + 1), 1)[modality]
        ratio = np.full(len(modality), FIRST_RATIO)
        for _ in range(MOST_ROUNDS):
            weight = precision / (1 + ratio * precision)
            parent_precision = sum_by(parent, weight, n_parents)
            parent_means = sum_by(parent, weight * means, n_parents) / parent_precision
            whitened = weight * (means - parent_means[parent])
            expected = weight * (1 - weight / parent_precision[parent])
            excess = np.einsum("up,up->p", whitened, whitened) - expected.sum(axis=0)
            information = np.einsum("up,up->p", expected, expected)
            previous = ratio
            ratio = _moderated_ratio(ratio, ratio * excess, ratio**2 * information, modality, least)
            if np.median(np.abs(np.log(ratio / previous))) < SETTLED_CHANGE:
                break
        ratios.append(ratio)
        means = parent_means
        precision = parent_precision
    return ratios[::-1]


def _moderated_ratio(
    ratio: np.ndarray, gradient: np.ndarray, information: np.ndarray, modality: np.ndarray, least: np.ndarray
) -> np.ndarray:
    """Take a scoring step for each modality's centre, then for each ratio. The derivatives are in logs, and doubled."""
    held = OFFSET_DF / (OFFSET_DF + information)
    centre_step = np.bincount(modality, held * gradient) / np.maximum(np.bincount(modality, held * information), 1e-300)
    harmonic_mean = np.bincount(modality) / np.bincount(modality, 1 / ratio)
    centre = np.maximum((harmonic_mean * np.clip(1 + centre_step, 0.3, 3))[modality], least)
    step = (gradient + OFFSET_DF * (centre / ratio - 1)) / (information + OFFSET_DF)
    return ratio * np.maximum(1 + step, 0.2)


def _location_covariances(
    units_of_levels: list[np.ndarray], locations: np.ndarray, sizes: np.ndarray
) -> list[np.ndarray]:
    """Estimate each level's Σ in the same way, drawn toward a multiple of the identity."""
    n_factors = locations.shape[1]
    noise = 1 / sizes
    covariances = []
    for parent in parents_of(units_of_levels):
        n_parents = parent.max() + 1
        parent_means = mean_by(parent, locations, n_parents)
        deviations = locations - parent_means[parent]
        n_free = max(len(parent) - n_parents, 1)
        squares = deviations.T @ deviations
        total = np.trace(squares) / (n_free * n_factors)
        spread = max(total - noise.mean(), NEGLIGIBLE * noise.mean())
        shape = (squares / max(total, 1e-12) + n_factors * np.eye(n_factors)) / (n_free + n_factors)
        covariances.append(spread * shape)
        locations = parent_means
        noise = mean_by(parent, noise + spread, n_parents) / np.bincount(parent)
    return covariances[::-1]


def parents_of(units_of_levels: list[np.ndarray]) -> list[np.ndarray]:
    """For each level from the finest, find each unit's unit in the level above. Above the coarsest there is one."""
    above = np.zeros_like(units_of_levels[0])
    parents = []
    for unit_of_sample in units_of_levels:
        parent = np.zeros(unit_of_sample.max() + 1, dtype=np.intp)
        parent[unit_of_sample] = above
        parents.append(parent)
        above = unit_of_sample
    return parents[::-1]
