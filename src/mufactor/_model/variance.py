"""How each feature's variance divides among the model's terms, on the scale of η."""

from __future__ import annotations

from itertools import compress

import numpy as np

from .parameters import Parameters
from .problem import Problem
from .structure import Structure

TERMS = ("shared", "covariates", "latent_covariates", "samples", "donors", "residual")


def term_names(problem: Problem, structure: Structure, correlated: bool) -> list[str]:
    """Name the terms, besides the factors and donor factors, that this model has."""
    has_covariates = structure.slope_mask[:, 1 : problem.design.shape[1]].any()
    has_latent = structure.latent_columns.any()
    has_shared = correlated or (has_covariates and has_latent)
    return list(compress(TERMS, (has_shared, has_covariates, has_latent, problem.hierarchy.has_samples, True, True)))


def components(
    problem: Problem, structure: Structure, parameters: Parameters, weight: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Split each feature's variance into one part for each factor and donor factor, and the other terms.

    `weight` is each feature's mean weight. Its inverse is the noise of a discrete feature on the link's scale.
    """
    factors = np.s_[: structure.n_factors]
    loadings, latent = parameters.loadings[:, factors], parameters.loadings @ parameters.latent_coefficients
    own = np.hstack([loadings, parameters.loadings[:, structure.donor_factors]]) ** 2
    designs = [np.atleast_2d(np.cov(problem.design[cells], rowvar=False, bias=True)) for cells in problem.observed.T]

    def form(left: np.ndarray, middle: np.ndarray) -> np.ndarray:
        return (left @ middle * left).sum(axis=1)

    def of_design(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        products = [
            left[modality.features] @ design for modality, design in zip(problem.modalities, designs, strict=True)
        ]
        return (np.vstack(products) * right).sum(axis=1)

    noise = np.empty(problem.n_features)
    for modality in problem.modalities:
        features = modality.features
        noise[features] = modality.family.noise_on_link_scale(parameters.dispersion[features], weight[features])
    correlation = parameters.cell_covariance[factors, factors] - np.eye(structure.n_factors)
    return own, {
        "shared": form(loadings, correlation) + 2 * of_design(parameters.coefficients, latent),
        "covariates": of_design(parameters.coefficients, parameters.coefficients),
        "latent_covariates": of_design(latent, latent),
        "samples": form(loadings, parameters.sample_covariance[factors, factors]) + parameters.sample_variance,
        "donors": form(loadings, parameters.donor_covariance[factors, factors]) + parameters.donor_variance,
        "residual": noise + (parameters.loadings[:, structure.links] ** 2).sum(axis=1),
    }


def total(problem: Problem, structure: Structure, parameters: Parameters, weight: np.ndarray) -> np.ndarray:
    own, terms = components(problem, structure, parameters, weight)
    return own.sum(axis=1) + sum(terms.values())
