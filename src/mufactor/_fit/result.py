"""What a fit leaves, with a name for each thing that other code needs from it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._model.families import FAMILIES, Link
from .._model.levels import Hierarchy
from .._model.options import Options
from .._model.parameters import Parameters
from .._model.structure import Structure
from .._posterior.calibration import Calibration
from .._posterior.cells import Posterior
from .._posterior.effects import Effects
from .._posterior.imputation.corrected import Transfer
from .._prepare.features import Features
from .._prepare.layout import Layout
from .._prepare.schema import Schema
from .._util import linalg

LEAST_EXPLAINED = 1
"""In features' variances. Added to what each modality explains, so that one of pure noise isn't magnified."""


@dataclass(frozen=True)
class FitResult:
    """Arrays are over the p fitted features, on the standardised scale. `Estimates` gives the data's units."""

    options: Options
    layout: Layout
    parameters: Parameters
    """As they were fitted. All scores and residuals come from these."""
    shrunk_loadings: np.ndarray
    """The factors' loadings that users read, (p, K)."""
    sign_probabilities: np.ndarray | None
    """That each of those has the right sign. A fit from format 1 has none."""
    effects: Effects
    calibration: Calibration | None
    """Of the scores and their variances, where the fit is moderated."""
    transfer: Transfer
    is_exact: bool
    converged: bool
    objectives: np.ndarray
    """The penalised objective at the start and after each step."""
    log_likelihood: float
    """Of all fitted cells, or its bound."""
    n_parameters: int
    mean_weight: np.ndarray
    """Each feature's mean weight over the cells that have its modality."""
    term_names: list[str]
    variance_parts: np.ndarray
    """Each feature's variance from each factor, each donor factor, then each of `term_names`."""
    evens_modalities: bool
    """Whether the embedding gives each modality the same say, as it doesn't in a fit from format 1."""
    n_own: np.ndarray
    """How many of the free factors were held to each modality, as they are in refits."""
    supported: np.ndarray | None
    """Which factors are above the noise. A fit from format 1 has neither these marks nor the next."""
    rare: np.ndarray | None
    """Which factors few cells hold."""

    @property
    def schema(self) -> Schema:
        return self.layout.schema

    @property
    def structure(self) -> Structure:
        return self.layout.structure

    @property
    def features(self) -> Features:
        return self.schema.features

    @property
    def modality_names(self) -> list[str]:
        return self.schema.names

    @property
    def n_factors(self) -> int:
        """K, programs included."""
        return self.structure.n_factors

    @property
    def factor_names(self) -> list[str]:
        return self.layout.factor_names

    @property
    def donor_factor_names(self) -> list[str]:
        return self.layout.donor_factor_names

    @property
    def score_names(self) -> list[str]:
        """The D things that can be tested: the factors, then the donor factors."""
        return [*self.factor_names, *self.donor_factor_names]

    @property
    def loadings(self) -> np.ndarray:
        """Λ as it was fitted, (p, K)."""
        return self.parameters.loadings[:, : self.n_factors]

    @property
    def predicting_loadings(self) -> np.ndarray:
        """The shrunk Λ where the link is the identity. Under a curved one, smaller loadings would move the means."""
        is_linear = np.array([FAMILIES[each.likelihood].link is Link.IDENTITY for each in self.schema.modalities])
        return np.where(is_linear[self.features.modality, None], self.shrunk_loadings, self.loadings)

    @property
    def score_loadings(self) -> np.ndarray:
        """Λ and Γ, (p, D)."""
        return self.parameters.loadings[:, self.structure.scored]

    @property
    def factor_covariance(self) -> np.ndarray:
        """Φ, (K, K)."""
        return self.parameters.cell_covariance[: self.n_factors, : self.n_factors]

    @cached_property
    def total_variance(self) -> np.ndarray:
        """Each feature's variance under the model, on the scale of η."""
        return self.variance_parts.sum(axis=1)

    @property
    def variance_shares(self) -> np.ndarray:
        """`variance_parts`, as shares of each feature's total."""
        return self.variance_parts / self.total_variance[:, None]

    @property
    def standardised_loadings(self) -> np.ndarray:
        """The shrunk Λ with each feature's total variance scaled to one, (p, K)."""
        return self.shrunk_loadings / np.sqrt(self.total_variance)[:, None]

    @property
    def embedding_scale(self) -> np.ndarray:
        """The matrix that weights scores by the factors' strength, (K, K)."""
        loadings = self.standardised_loadings
        grams = np.array([loadings[features].T @ loadings[features] for features in self.schema.spans])
        weights = np.ones(len(grams))
        if self.evens_modalities:
            explained = np.einsum("mkl,kl->m", grams, self.factor_covariance) + LEAST_EXPLAINED
            weights = explained.mean() / explained
        return linalg.root(np.tensordot(weights, grams, axes=1))

    def scores(self, posterior: Posterior) -> np.ndarray:
        """Give the scores that users read, (cells, K)."""
        scores = np.ascontiguousarray(posterior.scores[:, : self.n_factors])
        return scores if self.calibration is None else self.calibration.scores(scores, posterior.problem.observed)

    def variances(self, posterior: Posterior) -> np.ndarray:
        """Give the variances of those."""
        if self.calibration is None:
            return posterior.variances(self.n_factors)
        return self.calibration.variances(posterior)

    @property
    def has_donors(self) -> bool:
        return self.effects.has_donors

    @property
    def has_samples(self) -> bool:
        return self.effects.has_samples

    @property
    def donors(self) -> np.ndarray:
        """The donors' labels. There are none if the model has no donor terms."""
        return self.effects.donor_labels if self.has_donors else self.effects.donor_labels[:0]

    @property
    def n_cells(self) -> int:
        """How many cells were fitted, or projected."""
        return int(self.effects.sample_sizes.sum())

    @property
    def n_steps(self) -> int:
        return len(self.objectives) - 1

    @property
    def objective_name(self) -> str:
        return "log_likelihood" if self.is_exact else "variational_bound"

    @property
    def aic(self) -> float:
        return self._criterion(penalty=2)

    @property
    def bic(self) -> float:
        return self._criterion(penalty=np.log(self.n_cells))

    def _criterion(self, penalty: float) -> float:
        is_maximum = self.is_exact and not (
            self.options.moderate or self.options.soft_programs or self.options.nonnegative
        )
        return float(penalty * self.n_parameters - 2 * self.log_likelihood) if is_maximum else np.nan

    def hierarchy_of(self, n_cells: int, donors: Any, samples: Any) -> Hierarchy:
        """Nest any cells in the levels that the model has."""
        if self.has_donors and donors is None:
            raise ValueError("This model was fitted with `groups`, so it needs `groups` here too.")
        if self.has_samples and samples is None:
            raise ValueError("This model was fitted with `samples`, so it needs `samples` here too.")
        return Hierarchy.build(n_cells, donors if self.has_donors else None, samples if self.has_samples else None)
