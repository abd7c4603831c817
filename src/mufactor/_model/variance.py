"""How each feature's variance divides among the model's terms, on the scale of η.

Putting z into η gives, for a feature with loadings λ and γ and coefficients c,

    η = ν + c'w + λ'B x + λ'ζ + (λ'u_s + b_s) + (λ'u_j + b_j)

Its terms are independent, but for the two of covariates, so the variance is the sum of these:

    factor k            λ_k²
    donor factor k      γ_k²
    shared              λ'(Φ - I)λ + 2 cov(c'w, λ'B x)
    covariates          var(c'w)
    latent_covariates   var(λ'B x)
    samples             λ'Σ_sample λ + ω²
    donors              λ'Σ_donor λ + τ²
    residual            ψ, or the family's like of it, and what linked residuals share
"""

from __future__ import annotations

import numpy as np

from .levels import DONOR, SAMPLE
from .parameters import Parameters
from .problem import Problem
from .structure import Structure

TERMS = ("shared", "covariates", "latent_covariates", "samples", "donors", "residual")


def term_names(problem: Problem, structure: Structure, correlated: bool) -> list[str]:
    """Name the terms, besides the factors and donor factors, that this model has."""
    has_covariates = structure.slope_mask[:, 1 : problem.design.shape[1]].any()
    has_latent = structure.latent_columns.any()
    has_term = {
        "shared": correlated or (has_covariates and has_latent),
        "covariates": has_covariates,
        "latent_covariates": has_latent,
        "samples": problem.hierarchy.has_samples,
        "donors": True,
        "residual": True,
    }
    return [name for name in TERMS if has_term[name]]


def components(
    problem: Problem, structure: Structure, parameters: Parameters, weight: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Split each feature's variance into a part for each factor and donor factor (p, D), and the other terms (p,).

    `weight` is each feature's mean weight. Its inverse is the noise of a discrete feature on the link's scale.
    """
    factors = slice(structure.n_factors)
    loadings = parameters.loadings[:, factors]  # Λ
    donor_loadings = parameters.loadings[:, structure.donor_factors]  # Γ
    link_loadings = parameters.loadings[:, structure.links]
    phi = parameters.cell_covariance[factors, factors]

    def of_level(name: str) -> np.ndarray:
        sigma = problem.hierarchy.of_level(name, parameters.level_covariances)[factors, factors]
        return _quadratic(loadings, sigma) + problem.hierarchy.of_level(name, parameters.offset_variances)

    # w and x are columns of one design, so both kinds of covariate are slopes on it.
    direct = parameters.coefficients  # C
    through_factors = parameters.loadings @ parameters.latent_coefficients  # Λ B
    design = _DesignCovariance(problem)

    of_factors = np.hstack([loadings, donor_loadings]) ** 2
    of_terms = {
        "shared": _quadratic(loadings, phi - np.eye(len(phi))) + 2 * design.between(direct, through_factors),
        "covariates": design.between(direct, direct),
        "latent_covariates": design.between(through_factors, through_factors),
        "samples": of_level(SAMPLE),
        "donors": of_level(DONOR),
        "residual": _noise(problem, parameters, weight) + (link_loadings**2).sum(axis=1),
    }
    return of_factors, of_terms


def total(problem: Problem, structure: Structure, parameters: Parameters, weight: np.ndarray) -> np.ndarray:
    """Find each feature's whole variance, (p,)."""
    of_factors, of_terms = components(problem, structure, parameters, weight)
    return of_factors.sum(axis=1) + sum(of_terms.values())


class _DesignCovariance:
    """The design's covariance, among the cells that have each modality."""

    def __init__(self, problem: Problem) -> None:
        self.modalities = problem.modalities
        self.covariances = []
        for has_modality in problem.observed.T:
            covariance = np.cov(problem.design[has_modality], rowvar=False, bias=True)
            self.covariances.append(np.atleast_2d(covariance))

    def between(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Find each feature's `cov(left'x, right'x)`, from slopes (p, c)."""
        result = np.empty(len(left))
        for modality, covariance in zip(self.modalities, self.covariances, strict=True):
            features = modality.features
            result[features] = (left[features] @ covariance * right[features]).sum(axis=1)
        return result


def _quadratic(loadings: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """`λ' covariance λ` for each feature."""
    return (loadings @ covariance * loadings).sum(axis=1)


def _noise(problem: Problem, parameters: Parameters, weight: np.ndarray) -> np.ndarray:
    noise = np.empty(problem.n_features)
    for modality in problem.modalities:
        features = modality.features
        noise[features] = modality.family.noise_on_link_scale(parameters.dispersion[features], weight[features])
    return noise
