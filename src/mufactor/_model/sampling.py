"""Draw new data from a fitted model."""

from __future__ import annotations

import numpy as np

from .._util import linalg
from .levels import Hierarchy
from .parameters import Parameters


def draw_latent(
    parameters: Parameters, hierarchy: Hierarchy, design: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw new donors, samples and cells. Return the cells' z (cells, L) and the samples' `b_j + b_s` (samples, p).

        z_i = B x_i + u_j + u_s + ζ_i

    Donor factors are columns of z that vary between donors only, so the offsets leave out their `Γ Γ'`.
    """
    n_features, n_latent = parameters.loadings.shape
    u = np.zeros((hierarchy.n_samples, n_latent))
    for level, covariance in zip(hierarchy.levels, parameters.level_covariances, strict=True):
        u += _correlated(level.n_units, covariance, rng)[level.unit_of_sample]  # N(0, Σ)
    b = np.zeros((hierarchy.n_samples, n_features))
    for level, variance in zip(hierarchy.levels, parameters.offset_variances, strict=True):
        b += _independent(level.n_units, variance, rng)[level.unit_of_sample]  # N(0, diag τ²)
    zeta = _correlated(len(design), parameters.cell_covariance, rng)  # N(0, Φ)
    z = design @ parameters.latent_coefficients.T + u[hierarchy.sample_of_cell] + zeta
    return z, b


def _correlated(n_draws: int, covariance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw rows from `N(0, covariance)`, which may be singular."""
    return rng.standard_normal((n_draws, len(covariance))) @ linalg.root(covariance)


def _independent(n_draws: int, variance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw rows from `N(0, diag variance)`."""
    return rng.standard_normal((n_draws, len(variance))) * np.sqrt(variance)
