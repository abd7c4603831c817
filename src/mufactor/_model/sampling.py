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
    u_donor = _correlated(hierarchy.n_donors, parameters.donor_covariance, rng)  # N(0, Σ_donor)
    u_sample = _correlated(hierarchy.n_samples, parameters.sample_covariance, rng)  # N(0, Σ_sample)
    b_donor = _independent(hierarchy.n_donors, parameters.donor_variance, rng)  # N(0, diag τ²)
    b_sample = _independent(hierarchy.n_samples, parameters.sample_variance, rng)  # N(0, diag ω²)
    zeta = _correlated(len(design), parameters.cell_covariance, rng)  # N(0, Φ)

    u = u_donor[hierarchy.donor_of_sample] + u_sample
    b = b_donor[hierarchy.donor_of_sample] + b_sample
    z = design @ parameters.latent_coefficients.T + u[hierarchy.sample_of_cell] + zeta
    return z, b


def _correlated(n_draws: int, covariance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw rows from `N(0, covariance)`, which may be singular."""
    return rng.standard_normal((n_draws, len(covariance))) @ linalg.root(covariance)


def _independent(n_draws: int, variance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw rows from `N(0, diag variance)`."""
    return rng.standard_normal((n_draws, len(variance))) * np.sqrt(variance)
