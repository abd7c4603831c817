"""The model's parameters, on the standardised scale that the solvers use."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .._util import linalg
from .families import Noise

FEATURE_FIELDS = ("loadings", "coefficients", "dispersion", "df", "donor_variance", "sample_variance")
"""The fields that have a row for each feature."""

# How far one extrapolation may go.
LARGEST_LOG_DISPERSION_MOVE = 2
LARGEST_LOG_DF_MOVE = 1
LARGEST_VARIANCE_FALL = 10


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
    sample_covariance: np.ndarray
    """Σ_sample, (L, L)."""
    donor_covariance: np.ndarray
    """Σ_donor, (L, L)."""
    dispersion: np.ndarray
    """ψ or α, and 1 for a family that has none, (p,)."""
    df: np.ndarray
    """Student's degrees of freedom, (p,)."""
    donor_variance: np.ndarray
    """τ², (p,)."""
    sample_variance: np.ndarray
    """ω², (p,)."""

    @property
    def slopes(self) -> np.ndarray:
        """Each feature's coefficients on the design and on the latent columns, (p, c + L)."""
        return np.hstack([self.coefficients, self.loadings])

    def noise(self, features: slice | np.ndarray, dtype: type = np.float64) -> Noise:
        return Noise(dispersion=self.dispersion[features].astype(dtype), df=self.df[features].astype(dtype))

    def take(self, features: np.ndarray) -> Parameters:
        """Keep some features."""
        return replace(self, **{name: getattr(self, name)[features] for name in FEATURE_FIELDS})

    def change_basis(self, basis: np.ndarray) -> Parameters:
        """Describe the same model by new latent variables, with `old = basis @ new`."""
        inverse = np.linalg.inv(basis)
        return replace(
            self,
            loadings=self.loadings @ basis,
            latent_coefficients=inverse @ self.latent_coefficients,
            cell_covariance=linalg.symmetric(inverse @ self.cell_covariance @ inverse.T),
            sample_covariance=linalg.symmetric(inverse @ self.sample_covariance @ inverse.T),
            donor_covariance=linalg.symmetric(inverse @ self.donor_covariance @ inverse.T),
        )

    def unconstrained(self) -> list[np.ndarray]:
        """Give coordinates in which any extrapolation is still a valid model, one array for each field."""
        coordinates = _Unconstrained(
            loadings=self.loadings,
            coefficients=self.coefficients,
            latent_coefficients=self.latent_coefficients,
            cell_root=linalg.root(self.cell_covariance),
            sample_root=linalg.root(self.sample_covariance),
            donor_root=linalg.root(self.donor_covariance),
            log_dispersion=np.log(self.dispersion),
            log_df=np.log(self.df),
            donor_sd=np.sqrt(self.donor_variance),
            sample_sd=np.sqrt(self.sample_variance),
        )
        return list(coordinates)

    def moved_to(self, coordinates: list[np.ndarray]) -> Parameters:
        """Invert `unconstrained`, staying near enough to `self` that no variance collapses by accident."""
        target = _Unconstrained._make(coordinates)
        return Parameters(
            loadings=target.loadings,
            coefficients=target.coefficients,
            latent_coefficients=target.latent_coefficients,
            cell_covariance=_moved_covariance(self.cell_covariance, target.cell_root),
            sample_covariance=_moved_covariance(self.sample_covariance, target.sample_root),
            donor_covariance=_moved_covariance(self.donor_covariance, target.donor_root),
            dispersion=_moved_by_log(self.dispersion, target.log_dispersion, LARGEST_LOG_DISPERSION_MOVE),
            df=_moved_by_log(self.df, target.log_df, LARGEST_LOG_DF_MOVE),
            donor_variance=_moved_variance(self.donor_variance, target.donor_sd),
            sample_variance=_moved_variance(self.sample_variance, target.sample_sd),
        )


class _Unconstrained(NamedTuple):
    loadings: np.ndarray
    coefficients: np.ndarray
    latent_coefficients: np.ndarray
    cell_root: np.ndarray
    sample_root: np.ndarray
    donor_root: np.ndarray
    log_dispersion: np.ndarray
    log_df: np.ndarray
    donor_sd: np.ndarray
    sample_sd: np.ndarray


def _moved_covariance(current: np.ndarray, root: np.ndarray) -> np.ndarray:
    # Zeros are part of the model's structure, and stay.
    return np.where(current == 0, 0, root @ root.T)


def _moved_by_log(current: np.ndarray, log_target: np.ndarray, largest_move: float) -> np.ndarray:
    move = np.clip(log_target - np.log(current), -largest_move, largest_move)
    return current * np.exp(move)


def _moved_variance(current: np.ndarray, sd: np.ndarray) -> np.ndarray:
    return np.maximum(np.maximum(sd, 0) ** 2, current / LARGEST_VARIANCE_FALL)
