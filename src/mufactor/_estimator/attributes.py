"""`FactorModel`'s fitted attributes. All come from the last fit, whatever the parameters are now."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from .._fit.estimates import Estimates, OverInputs
from .._fit.result import FitResult
from .._model.levels import DONOR, SAMPLE


class FittedAttributes:
    """They cover all input features. Those that weren't used have zero loadings and effects, and NaN otherwise."""

    fit_: FitResult

    @property
    def _result(self) -> FitResult:
        check_is_fitted(self)
        return self.fit_

    @property
    def _estimates(self) -> Estimates:
        return Estimates(self._result)

    @property
    def _over_inputs(self) -> OverInputs:
        return OverInputs(self._result)

    @property
    def n_components_(self) -> int:
        """Number of factors, programs included."""
        return self._result.n_factors

    @property
    def sign_probabilities_(self) -> np.ndarray | None:
        """The chance that each of `components_` has the right sign. `None` where `supported_` is."""
        probabilities = self._result.sign_probabilities
        return None if probabilities is None else self._over_inputs.probabilities(probabilities).T

    @property
    def supported_(self) -> np.ndarray | None:
        """Whether each factor is above the noise. `None` for a fit that the first release stored."""
        return self._result.supported

    @property
    def rare_(self) -> np.ndarray | None:
        """Whether few cells hold much of each factor's variance. `None` where `supported_` is."""
        return self._result.rare

    @property
    def modalities_(self) -> dict[str, slice]:
        """Where each modality stands among the features."""
        return {name: self._result.features.inputs_of(name) for name in self._result.modality_names}

    @property
    def likelihoods_(self) -> dict[str, str]:
        """Each modality's family."""
        return self._estimates.likelihoods

    @property
    def used_features_(self) -> np.ndarray:
        """Whether each feature has results: it was fitted, or it duplicates one that was."""
        return self._over_inputs.used

    @property
    def components_(self) -> np.ndarray:
        """Λ', (factors, features)."""
        return self._over_inputs.effects(self._estimates.loadings).T

    @property
    def standardized_components_(self) -> np.ndarray:
        """Λ' with each feature's total variance scaled to one."""
        return self._over_inputs.standardised_effects(self._result.standardised_loadings).T

    @property
    def feature_variance_(self) -> np.ndarray:
        """Each feature's total variance under the model, on the scale of η."""
        return self._over_inputs.variances(self._estimates.total_variance)

    @property
    def donor_components_(self) -> np.ndarray:
        """Γ', (donor factors, features)."""
        return self._over_inputs.effects(self._estimates.donor_loadings).T

    @property
    def mean_(self) -> np.ndarray:
        """ν: η at the covariates' means, for a cell with scores of zero and size factor 1."""
        return self._over_inputs.intercepts(self._estimates.intercepts)

    @property
    def noise_variance_(self) -> np.ndarray:
        """ψ, or the negative binomial's α. It is zero for Poisson and Bernoulli features."""
        return self._over_inputs.variances(self._estimates.psi)

    @property
    def degrees_of_freedom_(self) -> dict[str, float]:
        """Of each modality with Student's t."""
        return self._estimates.degrees_of_freedom

    @property
    def donor_variance_(self) -> np.ndarray:
        """τ²."""
        return self._over_inputs.variances(self._estimates.donor_variance)

    @property
    def sample_variance_(self) -> np.ndarray:
        """ω²."""
        return self._over_inputs.variances(self._estimates.sample_variance)

    @property
    def factor_covariance_(self) -> np.ndarray:
        """Cov ζ: the factors' correlations within a donor or sample."""
        return self._result.factor_covariance

    @property
    def donor_covariance_(self) -> np.ndarray:
        """The covariance of u_j."""
        return self._estimates.level_covariance(DONOR)

    @property
    def sample_covariance_(self) -> np.ndarray:
        """The covariance of u_s."""
        return self._estimates.level_covariance(SAMPLE)

    @property
    def donors_(self) -> np.ndarray:
        """The donors' labels as text. It is empty if the model has no donor terms."""
        return self._result.donors

    @property
    def donor_effects_(self) -> np.ndarray:
        """b_j, the donor factors' share included, (donors, features)."""
        return self._over_inputs.effects(self._estimates.donor_effects).T

    @property
    def latent_coefficients_(self) -> pd.DataFrame:
        """B, factors × columns of `latent_covariates`, for a unit of each column."""
        return self._estimates.latent_coefficients

    @property
    def residual_links_(self) -> pd.DataFrame:
        """Each link's two features, and the covariance and correlation of their residuals."""
        return self._estimates.residual_links

    @property
    def missing_program_features_(self) -> pd.DataFrame:
        """The features that each program had to do without."""
        return pd.DataFrame(self._result.layout.missing_program_features, columns=["program", "feature"])

    @property
    def variance_explained_(self) -> pd.DataFrame:
        """Each used feature's shares of variance, which sum to one."""
        return self._result.schema.reported.table(self._estimates.variance_explained, self._result.features)

    @property
    def log_likelihood_(self) -> float:
        """Of all fitted cells. Where `objective_` says so, it is a variational bound."""
        return self._result.log_likelihood

    @property
    def objective_(self) -> str:
        """`"log_likelihood"` for complete Gaussian modalities, and `"variational_bound"` otherwise."""
        return self._result.objective_name

    @property
    def n_iter_(self) -> int:
        """Number of steps taken."""
        return self._result.n_steps

    @property
    def converged_(self) -> bool:
        """Whether `tol` was reached."""
        return self._result.converged

    @property
    def aic_(self) -> float:
        """Akaike's criterion. Only an exact fit with `moderate=False` has one, and others give NaN."""
        return self._result.aic

    @property
    def bic_(self) -> float:
        """The Bayesian criterion, with the number of cells as n. NaN where `aic_` is."""
        return self._result.bic

    @property
    def coefficients_(self) -> pd.DataFrame:
        """C, features × columns of `covariates`, for a unit of each column. It is zero where a column doesn't act."""
        features = self._result.features
        table = self._estimates.coefficients
        all_inputs = replace(features, fitted=np.arange(len(features.input_names)))
        return pd.DataFrame(self._over_inputs.effects(table.to_numpy(), fill=np.nan), all_inputs.index, table.columns)
