"""A fit's results in the data's units, over all input features."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from .design import LATENT
from .families import FAMILIES
from .fit import Fit


class FittedAttributes:
    """`FactorModel`'s attributes. Features that weren't fitted have zero loadings and effects, and NaN otherwise."""

    fit_: Fit
    moderate: Any

    @property
    def _fitted(self) -> Fit:
        check_is_fitted(self)
        return self.fit_

    def _widen(self, values: np.ndarray, fill: float = np.nan, power: int = 1) -> np.ndarray:
        """Put rows for the used features among all features, with the scale restored."""
        schema = self._fitted.layout.schema
        out = np.full((len(schema.stacked("names")), *values.shape[1:]), fill)
        out[schema.used] = (values.T * schema.stacked("scale") ** power).T
        return out

    def _feature_index(self) -> pd.MultiIndex:
        modalities = self._fitted.layout.schema.modalities
        owner = np.repeat([modality.name for modality in modalities], [len(modality.names) for modality in modalities])
        return pd.MultiIndex.from_arrays(
            [owner, self._fitted.layout.schema.stacked("names")], names=["modality", "feature"]
        )

    @property
    def n_components_(self) -> int:
        """Number of factors, programs included."""
        return self._fitted.layout.structure.n_factors

    @property
    def modalities_(self) -> dict[str, slice]:
        """Where each modality stands among the features."""
        modalities = self._fitted.layout.schema.modalities
        stops = np.cumsum([len(modality.names) for modality in modalities]).tolist()
        return {m.name: slice(stop - len(m.names), stop) for m, stop in zip(modalities, stops, strict=True)}

    @property
    def likelihoods_(self) -> dict[str, str]:
        """Each modality's family."""
        return {modality.name: modality.likelihood for modality in self._fitted.layout.schema.modalities}

    @property
    def used_features_(self) -> np.ndarray:
        """Whether each feature was fitted."""
        return ~np.isnan(self._widen(self._fitted.mean_weight))

    @property
    def components_(self) -> np.ndarray:
        """Λ', (factors, features)."""
        return self._widen(self._fitted.parameters.loadings[:, : self.n_components_], 0.0).T

    @property
    def standardized_components_(self) -> np.ndarray:
        """Λ' with each feature's total variance scaled to one."""
        return np.nan_to_num(self.components_ / np.sqrt(self.feature_variance_))

    @property
    def feature_variance_(self) -> np.ndarray:
        """Each feature's total variance under the model, on the scale of η."""
        return self._widen(self._fitted.variance_parts.sum(axis=1), power=2)

    @property
    def donor_components_(self) -> np.ndarray:
        """Γ', (donor factors, features)."""
        return self._widen(self._fitted.parameters.loadings[:, self._fitted.layout.structure.donor_factors], 0.0).T

    @property
    def mean_(self) -> np.ndarray:
        """ν: η at the covariates' means, for a cell with scores of zero and size factor 1."""
        center = self._widen(self._fitted.layout.schema.stacked("center"), power=0)
        return center + self._widen(self._fitted.parameters.coefficients[:, 0])

    @property
    def noise_variance_(self) -> np.ndarray:
        """ψ, or the negative binomial's α. It is zero for Poisson and Bernoulli features."""
        fit, schema = self._fitted, self._fitted.layout.schema
        linked = (fit.parameters.loadings[:, fit.layout.structure.links] ** 2).sum(axis=1)
        has_one = np.repeat([FAMILIES[m.likelihood].has_dispersion for m in schema.modalities], np.diff(schema.edges))
        return self._widen(has_one * fit.parameters.dispersion + linked, power=2)

    @property
    def degrees_of_freedom_(self) -> dict[str, float]:
        """Of each modality with Student's t."""
        schema, df = self._fitted.layout.schema, self._fitted.parameters.df
        starts = zip(schema.modalities, schema.edges, strict=False)
        return {modality.name: float(df[start]) for modality, start in starts if modality.likelihood == "student_t"}

    @property
    def donor_variance_(self) -> np.ndarray:
        """τ²."""
        return self._widen(self._fitted.parameters.donor_variance, power=2)

    @property
    def sample_variance_(self) -> np.ndarray:
        """ω²."""
        return self._widen(self._fitted.parameters.sample_variance, power=2)

    @property
    def factor_covariance_(self) -> np.ndarray:
        """Cov ζ: the factors' correlations within a donor or sample."""
        return self._fitted.parameters.cell_covariance[: self.n_components_, : self.n_components_]

    @property
    def donor_covariance_(self) -> np.ndarray:
        """The covariance of u_j."""
        return self._fitted.parameters.donor_covariance[: self.n_components_, : self.n_components_]

    @property
    def sample_covariance_(self) -> np.ndarray:
        """The covariance of u_s."""
        return self._fitted.parameters.sample_covariance[: self.n_components_, : self.n_components_]

    @property
    def donors_(self) -> np.ndarray:
        """The donors' labels as text. It is empty if the model has no donor terms."""
        effects = self._fitted.effects
        return effects.donor_labels[: None if effects.has_donors else 0]

    @property
    def donor_effects_(self) -> np.ndarray:
        """b_j, the donor factors' share included, (donors, features)."""
        fit, own = self._fitted, self._fitted.layout.structure.donor_factors
        effects = fit.effects.donor_offsets + fit.effects.donor_location[:, own] @ fit.parameters.loadings[:, own].T
        return self._widen(effects[: len(self.donors_)].T, 0.0).T

    @property
    def coefficients_(self) -> pd.DataFrame:
        """C, features × columns of `covariates`, for a unit of each column. It is zero where a column doesn't act."""
        fit, design = self._fitted, self._fitted.layout.schema.design
        columns = np.flatnonzero(fit.layout.structure.slope_mask[:, : design.n_columns].any(axis=0))[1:]
        values = self._widen((fit.parameters.coefficients / design.scale)[:, columns])
        table = pd.DataFrame(
            values.T, index=[design.names[column] for column in columns], columns=self._feature_index()
        )
        return table.groupby(level=0, sort=False).sum(min_count=1).T

    @property
    def latent_coefficients_(self) -> pd.DataFrame:
        """B, factors × columns of `latent_covariates`, for a unit of each column."""
        fit, design = self._fitted, self._fitted.layout.schema.design
        columns = np.flatnonzero(design.acts_on(LATENT))
        values = (fit.parameters.latent_coefficients / design.scale)[: self.n_components_, columns]
        return pd.DataFrame(values, index=fit.layout.factor_names, columns=[design.names[column] for column in columns])

    @property
    def residual_links_(self) -> pd.DataFrame:
        """Each link's two features, and the covariance and correlation of their residuals."""
        fit, (first, second) = self._fitted, self._fitted.layout.schema.used[self._fitted.layout.links].T
        loadings, psi = self._widen(fit.parameters.loadings[:, fit.layout.structure.links]), self.noise_variance_
        covariance, index = (loadings[first] * loadings[second]).sum(axis=1), self._feature_index()
        names = {side: [":".join(pair) for pair in index[at]] for side, at in (("first", first), ("second", second))}
        return pd.DataFrame(
            {**names, "covariance": covariance, "correlation": covariance / np.sqrt(psi[first] * psi[second])}
        )

    @property
    def missing_program_features_(self) -> pd.DataFrame:
        """The features that each program had to do without."""
        return pd.DataFrame(self._fitted.layout.missing_program_features, columns=["program", "feature"])

    @property
    def variance_explained_(self) -> pd.DataFrame:
        """Each used feature's shares of variance, which sum to one."""
        fit = self._fitted
        columns = [*fit.layout.factor_names, *fit.layout.donor_factor_names, *fit.term_names]
        shares = fit.variance_parts / fit.variance_parts.sum(axis=1, keepdims=True)
        return pd.DataFrame(shares, index=self._feature_index()[fit.layout.schema.used], columns=columns)

    @property
    def log_likelihood_(self) -> float:
        """Of all fitted cells. Where `objective_` says so, it is a variational bound."""
        return float(self._fitted.objectives[-1])

    @property
    def objective_(self) -> str:
        """`"log_likelihood"` for complete Gaussian modalities, and `"variational_bound"` otherwise."""
        return "log_likelihood" if self._fitted.is_exact else "variational_bound"

    @property
    def n_iter_(self) -> int:
        """Number of steps taken."""
        return len(self._fitted.objectives) - 1

    @property
    def converged_(self) -> bool:
        """Whether `tol` was reached."""
        return self._fitted.converged

    @property
    def aic_(self) -> float:
        """Akaike's criterion. Only an exact fit with `moderate=False` has one, and others give NaN."""
        return self._criterion(2)

    @property
    def bic_(self) -> float:
        """The Bayesian criterion, with the number of cells as n. NaN where `aic_` is."""
        return self._criterion(np.log(self._fitted.effects.sample_sizes.sum()))

    def _criterion(self, penalty: float) -> float:
        is_maximum = self._fitted.is_exact and not self.moderate
        return float(penalty * self._fitted.n_parameters - 2 * self.log_likelihood_) if is_maximum else np.nan
