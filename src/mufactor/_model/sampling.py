"""Draw new data from a fitted model."""

from __future__ import annotations

import numpy as np

from .._util import linalg
from .levels import Hierarchy
from .parameters import Parameters


def draw_latent(
    parameters: Parameters, hierarchy: Hierarchy, design: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw new donors, samples and cells. Return the cells' latent columns and the samples' offsets."""

    def correlated(n_units: int, covariance: np.ndarray) -> np.ndarray:
        return rng.standard_normal((n_units, len(covariance))) @ linalg.root(covariance)

    def independent(n_units: int, variance: np.ndarray) -> np.ndarray:
        return rng.standard_normal((n_units, len(variance))) * np.sqrt(variance)

    n_donors, n_samples, donor = hierarchy.n_donors, hierarchy.n_samples, hierarchy.donor_of_sample
    location = correlated(n_donors, parameters.donor_covariance)[donor] + correlated(
        n_samples, parameters.sample_covariance
    )
    offsets = independent(n_donors, parameters.donor_variance)[donor] + independent(
        n_samples, parameters.sample_variance
    )
    scores = design @ parameters.latent_coefficients.T + location[hierarchy.sample_of_cell]
    return scores + correlated(len(design), parameters.cell_covariance), offsets
