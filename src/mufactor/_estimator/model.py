"""`FactorModel`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import validate_data

from .._data.inputs import SINGLE, Aligned, Observations, align, cell_labels, is_lazy, is_mapping
from .._fit.fitting import plan_fit, run_fit
from .._fit.generation import draw_cells, expected_values
from .._fit.inference import infer, log_likelihood
from .._fit.query import Reference
from .._model.identification import IdentificationWarning
from .._model.options import Options
from .._posterior.cells import Posterior
from .._prepare.features import with_settings_by_feature
from .._util.estimators import refitting
from .._util.labelled import by_cell
from .._util.memory import require_memory
from .._util.messages import warn
from .attributes import FittedAttributes

_ROUTED = dict.fromkeys(("groups", "samples", "obs", "size_factors"), True)


class FactorModel(FittedAttributes, TransformerMixin, BaseEstimator):
    """Factor analysis of several modalities, with random effects of donors and samples.

    `X` is a matrix of cells × features, or a mapping from modality to such a matrix. A matrix may be dense,
    sparse, a DataFrame, on disk or a Dask array. Masked entries count as NaN, and a row of NaN means that the
    cell lacks that modality.

    Methods that take `X` also take these for each cell, and match their labels with a DataFrame's:

    - `groups`: its donor;
    - `samples`: its sample within the donor;
    - `obs`: a DataFrame for the formulas. A modality's own formula prefers a column named `"modality:column"`;
    - `size_factors`: an array or a mapping by modality, or `False` for none. By default they come from the counts.

    With scikit-learn's metadata routing on, all four are requested by default.

    Parameters
    ----------
    n_components
        Number of free factors. By default as many as the data support, from 1 to 50.
    likelihood
        `"auto"`, `"gaussian"`, `"student_t"`, `"poisson"`, `"negative_binomial"`, `"bernoulli"`, `"cloglog"` or a
        :class:`Censored`; or a mapping from modality to one of these.
    covariates
        A formula for effects on the features, or a mapping from modality to formula.
    latent_covariates
        A formula for effects on the factors.
    n_donor_factors
        Number of factors that vary between donors only.
    programs
        Factors that load only on given features: `{name: features}`, or a table with `source` and `target`.
    soft_programs
        Whether a program may add and drop features. Its loadings are zero on those that it ends without.
    nonnegative
        Whether to keep all the factors' loadings at zero or above. `rotation` then has no effect on them.
    residual_links
        Pairs of Gaussian features whose residuals may correlate.
    noise
        Whether each `"feature"` or each `"modality"` has its own ψ, or one is `"shared"`.
    rotation
        `"sparse"` for correlated factors with the simplest loadings, `"varimax"` for uncorrelated ones, `"promax"`, or
        `None` for principal axes.
    moderate
        Whether to shrink the loadings and the variances that the data determine poorly, and to calibrate the scores.
        `False` gives maximum likelihood, and a number multiplies the priors' weight.
    tol
        Stop when three steps together gain less than this for each entry of the data. By default the fit stops when
        its estimates move by a small share of their standard errors.
    max_iter
        The most steps to take.
    check_values
        Whether `fit` refuses features that look padded with zeros in some cells, as `anndata.concat(join="outer")`
        leaves them, and whether the other methods refuse data that were evidently preprocessed differently.
        `set_params` changes the latter without a new fit.
    progress
        Whether to show a progress bar once a fit has taken three seconds.
    random_state
        Seed of the sample of cells that starts a large fit of counts. Other fits draw nothing.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> X = {name: adata.X for name, adata in mdata.mod.items()}
    >>> model = mf.FactorModel(3).fit(X, groups=mdata.obs["donor"])
    >>> model.transform(X, groups=mdata.obs["donor"]).shape
    (600, 3)
    """

    __metadata_request__fit: ClassVar = _ROUTED
    __metadata_request__transform: ClassVar = _ROUTED
    # `Pipeline.score` always routes `sample_weight`, even when it is None.
    __metadata_request__score: ClassVar = _ROUTED | {"sample_weight": None}

    def __init__(
        self,
        n_components: int | None = None,
        *,
        likelihood: Any = "auto",
        covariates: str | Mapping[str, str] | None = None,
        latent_covariates: str | None = None,
        n_donor_factors: int = 0,
        programs: Mapping[str, Any] | pd.DataFrame | None = None,
        soft_programs: bool = False,
        nonnegative: bool = False,
        residual_links: Any = None,
        noise: str = "feature",
        rotation: str | None = "sparse",
        moderate: bool | float = True,
        tol: float | None = None,
        max_iter: int = 1000,
        check_values: bool = True,
        progress: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.likelihood = likelihood
        self.covariates = covariates
        self.latent_covariates = latent_covariates
        self.n_donor_factors = n_donor_factors
        self.programs = programs
        self.soft_programs = soft_programs
        self.nonnegative = nonnegative
        self.residual_links = residual_links
        self.noise = noise
        self.rotation = rotation
        self.moderate = moderate
        self.tol = tol
        self.max_iter = max_iter
        self.check_values = check_values
        self.progress = progress
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        samples: Any = None,
        obs: Any = None,
        size_factors: Any = None,
    ) -> Self:
        """Fit the model. `y` is ignored."""
        self._fit(X, groups, samples, obs, size_factors)
        return self

    def fit_transform(
        self,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        samples: Any = None,
        obs: Any = None,
        size_factors: Any = None,
    ) -> np.ndarray:
        """Fit the model, and return the posterior mean scores, (cells, factors)."""
        posterior = self._fit(X, groups, samples, obs, size_factors)
        return self._result.scores(posterior)

    def transform(
        self, X: Any, *, groups: Any = None, samples: Any = None, obs: Any = None, size_factors: Any = None
    ) -> np.ndarray:
        """Find posterior mean scores, (cells, factors).

        Donors and samples that `fit` saw keep their fitted effects, and those of new ones are inferred.
        A modality may be left out, and a feature may be all NaN.
        """
        posterior = self._infer(_observations(X, self._match(X), groups, samples, obs, size_factors))
        return self._result.scores(posterior)

    def score_variances(
        self, X: Any, *, groups: Any = None, samples: Any = None, obs: Any = None, size_factors: Any = None
    ) -> np.ndarray:
        """Find the variances of `transform`'s scores."""
        posterior = self._infer(_observations(X, self._match(X), groups, samples, obs, size_factors))
        return self._result.variances(posterior)

    def score(
        self,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        samples: Any = None,
        obs: Any = None,
        size_factors: Any = None,
    ) -> float:
        """Find the log-likelihood per cell, or its bound, with all donor and sample effects integrated out."""
        fit = self._result
        observations = _observations(X, self._match(X), groups, samples, obs, size_factors)
        if self.check_values:
            self._infer(observations)
        return float(log_likelihood(fit, observations) / observations.n_cells)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Find the values expected at these scores, (cells, features of all modalities).

        They are for a typical donor, the covariates' means and size factor 1. Unused features get their mean.
        """
        scores = check_array(X)
        if scores.shape[1] != self.n_components_:
            raise ValueError(f"Expected {self.n_components_} scores for each cell, not {scores.shape[1]}.")
        return expected_values(self._result, scores)

    def sample(
        self,
        n_samples: int = 1,
        *,
        groups: Any = None,
        samples: Any = None,
        obs: Any = None,
        size_factors: Any = None,
        random_state: Any = None,
    ) -> np.ndarray | dict[str, np.ndarray]:
        """Draw cells from the model, as a matrix, or by modality if it was fitted to a mapping.

        Each label in `groups` is a new donor. Without labels, every cell comes from a donor of its own.
        `size_factors` are relative to a typical fitted cell.
        """
        fit = self._result
        require_memory(32 * n_samples * self.n_features_in_, "This sample", "Draw fewer cells at a time.")
        donors = np.arange(n_samples) if groups is None else groups
        hierarchy = fit.hierarchy_of(n_samples, donors, donors if samples is None else samples)
        values = draw_cells(fit, hierarchy, obs, size_factors, np.random.default_rng(random_state))
        if fit.modality_names == [SINGLE]:
            return values
        return {name: values[:, columns] for name, columns in self.modalities_.items()}

    def get_covariance(self) -> np.ndarray:
        """Find the covariance of the features among the cells of one donor or sample, `Λ Cov(ζ) Λ' + Ψ`.

        For other families than the Gaussian it is on the scale of η, with the noise as in `variance_explained_`.
        """
        require_memory(16 * len(self.used_features_) ** 2, "The covariance", "Use `components_` and `noise_variance_`.")
        return self._over_inputs.effects(self._over_inputs.effects(self._estimates.covariance()).T)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the factors: programs first, then `Factor1` and so on."""
        names = self._result.factor_names
        if input_features is not None:
            if len(input_features) != self.n_features_in_:
                raise ValueError(
                    f"input_features should have length equal to number of features ({self.n_features_in_})."
                )
            if not np.array_equal(input_features, getattr(self, "feature_names_in_", input_features)):
                raise ValueError("input_features is not equal to feature_names_in_.")
        return np.array(names, dtype=object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags

    def _fit(self, X: Any, groups: Any, samples: Any, obs: Any, size_factors: Any) -> Posterior:
        parameters = self.get_params(deep=False)
        options = Options(n_factors=parameters.pop("n_components"), rng=parameters.pop("random_state"), **parameters)
        with refitting(self) as model:
            modalities = align(X if is_mapping(X) else model._validated(X, reset=True))
            names = {name: aligned.names for name, aligned in modalities.items()}
            options = replace(options, likelihood=with_settings_by_feature(options.likelihood, names))
            plan = plan_fit(_observations(X, modalities, groups, samples, obs, size_factors), options)
            if plan.objection:
                warn(plan.objection, IdentificationWarning)
            model.fit_, posterior = run_fit(plan)
            model._reference = Reference.learn(model.fit_, modalities, posterior.problem)
            model.n_features_in_ = len(model.fit_.features.input_names)
        return posterior

    def _infer(self, observations: Observations) -> Posterior:
        posterior = infer(self._result, observations)
        if self.check_values and (objection := self._reference.objection(observations.modalities, posterior)):
            raise ValueError(objection)
        return posterior

    def _match(self, X: Any) -> dict[str, Aligned]:
        """Say which of the fitted modalities `X` holds."""
        if is_mapping(X):
            return align(X)
        name, *others = self._result.modality_names
        if isinstance(X, pd.DataFrame) and not hasattr(self, "feature_names_in_") and not others:
            return align({name: X})
        (aligned,) = align(self._validated(X, reset=False)).values()
        if aligned.matrix.shape[1] != self.n_features_in_:
            raise ValueError(f"X has {aligned.matrix.shape[1]} features, but the model has {self.n_features_in_}.")
        if others:
            raise ValueError(f"This model needs a mapping from modality to matrix, for {[name, *others]}.")
        return {name: Aligned(aligned.matrix, aligned.rows)}

    def _validated(self, X: Any, reset: bool) -> dict[str, Any]:
        """Check one matrix as scikit-learn does, and make it the only modality."""
        if is_lazy(X):
            return {SINGLE: X}
        checked = validate_data(
            self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False, ensure_min_samples=2 if reset else 1
        )
        return {SINGLE: X if isinstance(X, pd.DataFrame | np.ma.MaskedArray) else checked}


def estimator_of(reference: Reference) -> FactorModel:
    """Wrap a fit's result as the estimator that would have given it."""
    fit = reference.fit
    parameters = dict(vars(fit.options))
    model = FactorModel(parameters.pop("n_factors"), random_state=parameters.pop("rng"), **parameters)
    model.programs = model.programs or None
    model.residual_links = model.residual_links or None
    model.fit_ = fit
    model._reference = reference
    model.n_features_in_ = len(fit.features.input_names)
    return model


def _observations(
    X: Any, modalities: dict[str, Aligned], groups: Any, samples: Any, obs: Any, size_factors: Any
) -> Observations:
    """Join the matrices with what is given for each cell, in the order of `X`."""
    given = by_cell({"groups": groups, "samples": samples, "obs": obs, "size_factors": size_factors}, cell_labels(X))
    return Observations(modalities, given["groups"], given["samples"], given["obs"], given["size_factors"])
