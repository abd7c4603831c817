"""A fit's parameters as users read them: in the data's units, or on the log or logit scale."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from .._model.design import LATENT
from .._model.families import FAMILIES
from .._model.levels import DONOR, SAMPLE
from .._prepare.twins import Reported
from .result import FitResult


@dataclass(frozen=True)
class Estimates:
    """Every array and table has a row for each fitted feature, unless it says otherwise."""

    fit: FitResult

    @property
    def _scale(self) -> np.ndarray:
        return self.fit.schema.scale

    @property
    def loadings(self) -> np.ndarray:
        """Λ, shrunk."""
        return self.fit.shrunk_loadings * self._scale[:, None]

    @property
    def unshrunk_loadings(self) -> np.ndarray:
        return self.fit.loadings * self._scale[:, None]

    @property
    def donor_loadings(self) -> np.ndarray:
        """Γ."""
        return self.fit.parameters.loadings[:, self.fit.structure.donor_factors] * self._scale[:, None]

    @property
    def _link_loadings(self) -> np.ndarray:
        return self.fit.parameters.loadings[:, self.fit.structure.links] * self._scale[:, None]

    @property
    def intercepts(self) -> np.ndarray:
        """ν."""
        return self.fit.schema.center + self.fit.parameters.coefficients[:, 0] * self._scale

    @property
    def psi(self) -> np.ndarray:
        """ψ, α, or zero for a family that has neither. A linked residual counts as part of ψ."""
        has_dispersion = np.array([FAMILIES[name].has_dispersion for name in self.likelihoods.values()])
        unlinked = has_dispersion[self.fit.features.modality] * self.fit.parameters.dispersion * self._scale**2
        return unlinked + (self._link_loadings**2).sum(axis=1)

    @property
    def total_variance(self) -> np.ndarray:
        return self.fit.total_variance * self._scale**2

    @property
    def donor_variance(self) -> np.ndarray:
        """τ²."""
        return self.fit.effects.of_level(DONOR, self.fit.parameters.offset_variances) * self._scale**2

    @property
    def sample_variance(self) -> np.ndarray:
        """ω²."""
        return self.fit.effects.of_level(SAMPLE, self.fit.parameters.offset_variances) * self._scale**2

    def level_covariance(self, name: str) -> np.ndarray:
        """Give Σ of the donors' or the samples' effects on the factors."""
        factors = slice(self.fit.structure.n_factors)
        return self.fit.effects.of_level(name, self.fit.parameters.level_covariances)[factors, factors]

    @property
    def donor_effects(self) -> np.ndarray:
        """b_j with the donor factors' share, and a column for each donor."""
        effects = self.fit.effects
        donor_factor_scores = effects.donor_location[:, self.fit.structure.donor_factors]
        offsets = effects.donor_offsets.T * self._scale[:, None] + self.donor_loadings @ donor_factor_scores.T
        return offsets[:, : len(self.fit.donors)]

    @property
    def likelihoods(self) -> dict[str, str]:
        """Each modality's family."""
        return {modality.name: modality.likelihood for modality in self.fit.schema.modalities}

    @property
    def degrees_of_freedom(self) -> dict[str, float]:
        """Of each modality whose family has them."""
        return {
            modality: float(self.fit.parameters.df[self.fit.features.fitted_of(modality).start])
            for modality, family in self.likelihoods.items()
            if FAMILIES[family].has_df
        }

    @property
    def coefficients(self) -> pd.DataFrame:
        """C, for a unit of each column of `covariates`. It is zero where a column doesn't act."""
        design = self.fit.schema.design
        acts = self.fit.structure.slope_mask[:, : design.n_columns].any(axis=0)
        per_unit = self.fit.parameters.coefficients / design.scale * self._scale[:, None]
        # Two modalities' formulas may each have a column of the same name.
        columns: dict[str, np.ndarray] = {}
        for column in np.flatnonzero(acts)[1:]:
            name = design.names[column]
            columns[name] = columns.get(name, 0) + per_unit[:, column]
        return pd.DataFrame(columns, index=self.fit.features.index)

    @property
    def latent_coefficients(self) -> pd.DataFrame:
        """B, with a row for each factor, for a unit of each column of `latent_covariates`."""
        design = self.fit.schema.design
        columns = np.flatnonzero(design.acts_on(LATENT))
        per_unit = self.fit.parameters.latent_coefficients[: self.fit.n_factors] / design.scale
        return pd.DataFrame(per_unit[:, columns], self.fit.factor_names, [design.names[column] for column in columns])

    @property
    def residual_links(self) -> pd.DataFrame:
        """A row for each link: its two features, and the covariance and correlation of their residuals."""
        first, second = self.fit.layout.links.T
        covariance = (self._link_loadings[first] * self._link_loadings[second]).sum(axis=1)
        index = self.fit.features.index
        return pd.DataFrame(
            {
                "first": [":".join(pair) for pair in index[first]],
                "second": [":".join(pair) for pair in index[second]],
                "covariance": covariance,
                "correlation": covariance / np.sqrt(self.psi[first] * self.psi[second]),
            }
        )

    @property
    def variance_explained(self) -> pd.DataFrame:
        """The shares of variance, with a column for each term."""
        terms = [*self.fit.score_names, *self.fit.term_names]
        return pd.DataFrame(self.fit.variance_shares, index=self.fit.features.index, columns=terms)

    def covariance(self) -> np.ndarray:
        """Find `Λ Φ Λ' + Ψ` between the fitted features."""
        latent = np.hstack([self.loadings, self._link_loadings, self.donor_loadings])
        covariance = latent @ self.fit.parameters.cell_covariance @ latent.T
        unlinked_noise = self.fit.variance_parts[:, -1] * self._scale**2 - (self._link_loadings**2).sum(axis=1)
        covariance[np.diag_indices_from(covariance)] += unlinked_noise
        return covariance


@dataclass(frozen=True)
class OverInputs:
    """Widens arrays from the fitted features to all input features.

    Twins share their original's values. Other features that weren't fitted get zero effects, and NaN otherwise.
    """

    fit: FitResult

    @property
    def _reported(self) -> Reported:
        return self.fit.schema.reported

    def _widened(self, values: np.ndarray, fill: float | bool) -> np.ndarray:
        return self._reported.among(self.fit.features).over_inputs(values, fill)

    @property
    def used(self) -> np.ndarray:
        """Which features have results."""
        return self._widened(np.ones(len(self._reported.rows.inputs), dtype=bool), fill=False)

    def effects(self, values: np.ndarray, fill: float = 0.0) -> np.ndarray:
        return self._widened(self._reported.effects(values), fill)

    def standardised_effects(self, values: np.ndarray) -> np.ndarray:
        return self._widened(self._reported.signed(values), fill=0.0)

    def probabilities(self, values: np.ndarray) -> np.ndarray:
        return self._widened(self._reported.copied(values), fill=0.0)

    def variances(self, values: np.ndarray) -> np.ndarray:
        return self._widened(self._reported.variances(values), fill=np.nan)

    def intercepts(self, values: np.ndarray) -> np.ndarray:
        return self._widened(self._reported.intercepts(values), fill=np.nan)
