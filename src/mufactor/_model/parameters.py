"""The model's parameters, on the standardised scale that the solvers use."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from .._util import linalg
from .families import Noise

FEATURE_FIELDS = ("loadings", "coefficients", "dispersion", "df", "donor_variance", "sample_variance")
_COVARIANCES = ("cell_covariance", "sample_covariance", "donor_covariance")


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
    sample_covariance: np.ndarray
    donor_covariance: np.ndarray
    dispersion: np.ndarray
    """ψ or α, and 1 for a family that has none."""
    df: np.ndarray
    donor_variance: np.ndarray
    """τ²."""
    sample_variance: np.ndarray
    """ω²."""

    @property
    def slopes(self) -> np.ndarray:
        """Each feature's coefficients on the design and on the latent columns, (p, c + L)."""
        return np.hstack([self.coefficients, self.loadings])

    def noise(self, features: slice | np.ndarray, dtype: type = np.float64) -> Noise:
        return Noise(self.dispersion[features].astype(dtype), self.df[features].astype(dtype))

    def take(self, features: np.ndarray) -> Parameters:
        return replace(self, **{name: getattr(self, name)[features] for name in FEATURE_FIELDS})

    def change_basis(self, basis: np.ndarray) -> Parameters:
        """Describe the same model by new latent variables, with `old = basis @ new`."""
        inverse = np.linalg.inv(basis)
        covariances = {name: linalg.symmetric(inverse @ getattr(self, name) @ inverse.T) for name in _COVARIANCES}
        slopes = {"loadings": self.loadings @ basis, "latent_coefficients": inverse @ self.latent_coefficients}
        return replace(self, **slopes, **covariances)

    def unconstrained(self) -> list[np.ndarray]:
        """Coordinates in which any extrapolation is still a valid model."""
        return [
            self.loadings,
            self.coefficients,
            self.latent_coefficients,
            *(linalg.root(getattr(self, name)) for name in _COVARIANCES),
            np.log(self.dispersion),
            np.log(self.df),
            np.sqrt(self.donor_variance),
            np.sqrt(self.sample_variance),
        ]

    def moved_to(self, coordinates: list[np.ndarray]) -> Parameters:
        """Invert `unconstrained`, staying near enough to `self` that no variance collapses by accident."""
        loadings, coefficients, latent, *roots, dispersion, df, donor_sd, sample_sd = coordinates
        cell, sample, donor = [
            np.where(getattr(self, name) == 0, 0, root @ root.T) for name, root in zip(_COVARIANCES, roots, strict=True)
        ]
        return Parameters(
            loadings,
            coefficients,
            latent,
            cell,
            sample,
            donor,
            dispersion=self.dispersion * np.exp(np.clip(dispersion - np.log(self.dispersion), -2, 2)),
            df=self.df * np.exp(np.clip(df - np.log(self.df), -1, 1)),
            donor_variance=np.maximum(np.maximum(donor_sd, 0) ** 2, self.donor_variance / 10),
            sample_variance=np.maximum(np.maximum(sample_sd, 0) ** 2, self.sample_variance / 10),
        )
