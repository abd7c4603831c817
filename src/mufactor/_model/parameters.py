"""The model's parameters, on the standardised scale that the solvers use."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .._util import linalg
from .families import Noise

LARGEST_VARIANCE_FALL = 10
"""Steps multiply a variance, so one that an extrapolation took to zero would never recover."""


@dataclass(frozen=True)
class Parameters:
    """With p features, c design columns and L latent columns.

    The latent columns are the factors, then one for each group of linked residuals, then the donor factors.
    They differ only in which covariances are zero, so one set of formulas serves them all.
    """

    loadings: np.ndarray
    """Λ and Γ, (p, L)."""
    coefficients: np.ndarray
    """ν and C, (p, c)."""
    latent_coefficients: np.ndarray
    """B, (L, c)."""
    cell_covariance: np.ndarray
    """Φ, (L, L)."""
    level_covariances: np.ndarray
    """Σ, the covariance of u at each level, (levels, L, L)."""
    dispersion: np.ndarray
    """ψ or α, and 1 for a family that has none, (p,)."""
    df: np.ndarray
    """Student's degrees of freedom, (p,)."""
    offset_variances: np.ndarray
    """τ², the variance of each feature's b at each level, (levels, p)."""

    @property
    def slopes(self) -> np.ndarray:
        """Each feature's coefficients on the design and on the latent columns, (p, c + L)."""
        return np.hstack([self.coefficients, self.loadings])

    @property
    def total_covariance(self) -> np.ndarray:
        """Of the latent columns over all cells, (L, L). The design's columns are taken to be uncorrelated."""
        of_covariates = self.latent_coefficients[:, 1:] @ self.latent_coefficients[:, 1:].T
        return self.cell_covariance + self.level_covariances.sum(axis=0) + of_covariates

    def noise(self, features: slice | np.ndarray, dtype: type = np.float64) -> Noise:
        return Noise(dispersion=self.dispersion[features].astype(dtype), df=self.df[features].astype(dtype))

    def take(self, features: np.ndarray) -> Parameters:
        """Keep some features."""
        return replace(
            self,
            loadings=self.loadings[features],
            coefficients=self.coefficients[features],
            dispersion=self.dispersion[features],
            df=self.df[features],
            offset_variances=self.offset_variances[:, features],
        )

    def change_basis(self, basis: np.ndarray) -> Parameters:
        """Describe the same model by new latent variables, with `old = basis @ new`."""
        inverse = np.linalg.inv(basis)
        return replace(
            self,
            loadings=self.loadings @ basis,
            latent_coefficients=inverse @ self.latent_coefficients,
            cell_covariance=linalg.symmetric(inverse @ self.cell_covariance @ inverse.T),
            level_covariances=linalg.symmetric(inverse @ self.level_covariances @ inverse.T),
        )

    def unconstrained(self) -> Coordinates:
        return Coordinates(
            loadings=self.loadings,
            coefficients=self.coefficients,
            latent_coefficients=self.latent_coefficients,
            cell_root=linalg.root(self.cell_covariance),
            level_roots=linalg.root(self.level_covariances),
            log_dispersion=np.log(self.dispersion),
            log_df=np.log(self.df),
            offset_sds=np.sqrt(self.offset_variances),
        )

    def moved_to(self, target: Coordinates) -> Parameters:
        """Invert `unconstrained`, keeping the zeros of `self`."""
        least_variances = self.offset_variances / LARGEST_VARIANCE_FALL
        return Parameters(
            loadings=target.loadings,
            coefficients=target.coefficients,
            latent_coefficients=target.latent_coefficients,
            cell_covariance=_moved_covariance(self.cell_covariance, target.cell_root),
            level_covariances=_moved_covariance(self.level_covariances, target.level_roots),
            dispersion=np.exp(target.log_dispersion),
            df=np.exp(target.log_df),
            offset_variances=np.maximum(np.maximum(target.offset_sds, 0) ** 2, least_variances),
        )


class Coordinates(NamedTuple):
    """The parameters, on scales where any extrapolation is still a valid model."""

    loadings: np.ndarray
    coefficients: np.ndarray
    latent_coefficients: np.ndarray
    cell_root: np.ndarray
    level_roots: np.ndarray
    log_dispersion: np.ndarray
    log_df: np.ndarray
    offset_sds: np.ndarray


def _moved_covariance(current: np.ndarray, root: np.ndarray) -> np.ndarray:
    # Zeros are part of the model's structure, and stay.
    return np.where(current == 0, 0, root @ root.mT)
