"""What each modality tells about a cell's scores, once the errors of its fitted loadings and ψ are allowed for.

Loadings that were fitted to n cells hold some of those cells' noise. Among p features that noise passes for
information, about γ = p / n in every direction, and the strongest direction of pure noise has `γ + 2 √γ`. The
formulas are those of the spiked covariance model (Paul 2007). V counts the latent columns that vary between cells.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._model.parameters import Parameters
from .._model.problem import Problem
from .._model.structure import Structure
from .._util import linalg

FEWEST_DF = 3
"""With fewer, the inverse of a fitted ψ has no mean."""


@dataclass(frozen=True)
class Information:
    """For a typical cell. Methods take a mask of the modalities that it has."""

    fitted: np.ndarray
    """`Λ' W Λ` of each modality, (modalities, V, V)."""
    values_per_cell: np.ndarray
    """How many of each modality's features a cell has on average."""
    n_within: np.ndarray
    """Each modality's cells, less one for each sample."""
    psi_error: np.ndarray
    """One over the degrees of freedom of each modality's ψ, or zero if it has none."""
    parameters: Parameters
    structure: Structure

    @classmethod
    def of(cls, problem: Problem, structure: Structure, parameters: Parameters, mean_weight: np.ndarray) -> Information:
        loadings = parameters.loadings[:, : structure.n_varying]
        fitted = []
        values_per_cell = []
        n_within: list[int] = []
        psi_error = []
        for modality, has_modality in zip(problem.modalities, problem.observed.T, strict=True):
            features = modality.features
            weight = mean_weight[features] * modality.family.information_share(parameters.noise(features))
            fitted.append((loadings[features].T * weight) @ loadings[features])

            n_samples = len(problem.hierarchy.samples_with(has_modality))
            n_cells = int(has_modality.sum())
            n_within.append(max(n_cells - n_samples, 1))
            values_per_cell.append(problem.n_values[features].sum() / n_cells)

            n_sharing_psi = np.bincount(structure.noise_groups)[structure.noise_groups[features.start]]
            df_of_psi = max((n_within[-1] - structure.n_factors) * n_sharing_psi, FEWEST_DF)
            psi_error.append(problem.has_variance[features.start] / df_of_psi)
        return cls(
            np.array(fitted), np.array(values_per_cell), np.array(n_within), np.array(psi_error), parameters, structure
        )

    @cached_property
    def prior_precision(self) -> np.ndarray:
        varying = slice(self.structure.n_varying)
        return np.linalg.inv(self.parameters.cell_covariance[varying, varying])

    def model_covariance(self, modalities: np.ndarray) -> np.ndarray:
        """Find the scores' posterior covariance, (V, V), as if the parameters were known."""
        return np.linalg.inv(self.prior_precision + self.fitted[modalities].sum(axis=0))

    def honest_covariance(self, modalities: np.ndarray) -> np.ndarray:
        """Find the same with the errors of the loadings and ψ."""
        strengths = np.einsum("mkk->m", self.fitted[modalities]) + 1e-300
        # Some of the information is owed to chance underestimates of ψ.
        steadiness = 1 - 2 * np.average(self.psi_error[modalities], weights=strengths)
        information = self._reduced(steadiness * self.fitted[modalities].sum(axis=0), modalities, _effective_strength)
        return np.linalg.inv(self.prior_precision + steadiness * information)

    def covariance_without_echo(self, modalities: np.ndarray) -> np.ndarray:
        """Find how far a gradient from further modalities moves the scores of a fitted cell, (V, V).

        The loadings of these modalities were fitted to the cell's full scores, and would echo them.
        """
        information = self._reduced(self.fitted[modalities].sum(axis=0), modalities, _strength_beyond_noise)
        return np.linalg.inv(self.prior_precision + information)

    def reliability(self, modalities: np.ndarray) -> np.ndarray:
        """Find the share of each factor's variance that its scores recover, (V,)."""
        return np.maximum(1 - np.diag(self.honest_covariance(modalities)) / np.diag(self.spread), 1e-6)

    @cached_property
    def spread(self) -> np.ndarray:
        """The scores' covariance over all cells, (V, V)."""
        return self.parameters.total_covariance[: self.structure.n_varying, : self.structure.n_varying]

    def _reduced(
        self, information: np.ndarray, modalities: np.ndarray, reduce: Callable[[np.ndarray, float], np.ndarray]
    ) -> np.ndarray:
        """Weaken each principal direction of the free factors. Programs and links have few loadings to overfit."""
        free = self.structure.free
        root = linalg.root(self.spread[free, free])
        strengths, axes = np.linalg.eigh(root @ information[free, free] @ root)
        strengths = np.maximum(strengths, 1e-12)
        kept_shares = reduce(strengths, (self.values_per_cell / self.n_within)[modalities].sum()) / strengths
        directions = root @ axes
        weakening = np.eye(len(information))
        weakening[free, free] = directions * np.sqrt(kept_shares) @ np.linalg.inv(directions)
        return weakening.T @ information @ weakening


def _strength_beyond_noise(fitted: np.ndarray, spurious: float) -> np.ndarray:
    return np.maximum(fitted - spurious, 0)


def _effective_strength(fitted: np.ndarray, spurious: float) -> np.ndarray:
    """Find the strength at which known loadings would give scores that follow the truth as closely."""
    # A true strength θ is fitted as θ + γ + γ / θ, which is least at θ = √γ.
    half_sum = np.maximum((fitted - spurious) / 2, np.sqrt(spurious))
    true = half_sum + np.sqrt(np.maximum(half_sum**2 - spurious, 0))
    return np.maximum(true**2 - spurious, 0) / (true + spurious)
