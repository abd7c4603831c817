"""The scikit-learn estimator."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.utils import Tags, check_array, check_scalar
from sklearn.utils.validation import validate_data

from . import fit, memory
from .attributes import FittedAttributes
from .fit import Fit
from .inputs import SINGLE, Aligned, align, is_lazy
from .labels import unknown
from .posterior import Posterior
from .rotation import ROTATIONS
from .sampling import draw_latent
from .schema import Metadata, by_modality
from .structure import NOISE_MODELS

_ROUTED = dict.fromkeys(Metadata._fields, True)


class FactorModel(FittedAttributes, TransformerMixin, BaseEstimator):
    """Factor analysis of several modalities, with random effects of donors and samples.

    `X` is a matrix of cells × features, or a mapping from modality to such a matrix. A matrix may be dense,
    sparse, a DataFrame, on disk or a Dask array. A row of NaN means that the cell lacks that modality.
    Methods that take `X` also take, for each cell:

    - `groups`: its donor;
    - `samples`: its sample within the donor;
    - `obs`: a DataFrame for the formulas. A modality's own formula prefers a column named `"modality:column"`;
    - `size_factors`: an array or a mapping by modality, or `False` for none. By default they come from the counts.

    With scikit-learn's metadata routing on, all four are requested by default.

    Parameters
    ----------
    n_components
        Number of free factors. By default 10, or the most that the data can identify.
    likelihood
        `"auto"`, `"gaussian"`, `"student_t"`, `"poisson"`, `"negative_binomial"`, `"bernoulli"` or a
        :class:`Censored`; or a mapping from modality to one of these.
    covariates
        A formula for effects on the features, or a mapping from modality to formula.
    latent_covariates
        A formula for effects on the factors.
    n_donor_factors
        Number of factors that vary between donors only.
    programs
        Factors that load only on given features: `{name: features}`, or a table with `source` and `target`.
    residual_links
        Pairs of Gaussian features whose residuals may correlate.
    noise
        Whether each `"feature"` or each `"modality"` has its own ψ, or one is `"shared"`.
    rotation
        `"varimax"`, `"promax"`, or `None` for principal axes.
    moderate
        Whether to shrink the variances that few donors determine poorly. `False` gives maximum likelihood,
        and a number multiplies the priors' weight.
    tol
        Stop when three steps together gain less than this for each entry of the data. By default 1e-10 for the
        exact solver, and 1e-6 for other families.
    max_iter
        The most steps to take.
    progress
        Whether to show a progress bar once a fit has taken three seconds.
    random_state
        Seed of the starting values.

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
        residual_links: Any = None,
        noise: str = "feature",
        rotation: str | None = "varimax",
        moderate: bool | float = True,
        tol: float | None = None,
        max_iter: int = 1000,
        progress: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.likelihood = likelihood
        self.covariates = covariates
        self.latent_covariates = latent_covariates
        self.n_donor_factors = n_donor_factors
        self.programs = programs
        self.residual_links = residual_links
        self.noise = noise
        self.rotation = rotation
        self.moderate = moderate
        self.tol = tol
        self.max_iter = max_iter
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
        self._fit(X, Metadata(groups, samples, obs, size_factors))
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
        return self._fit(X, Metadata(groups, samples, obs, size_factors)).scores[:, : self.n_components_]

    def transform(
        self, X: Any, *, groups: Any = None, samples: Any = None, obs: Any = None, size_factors: Any = None
    ) -> np.ndarray:
        """Find posterior mean scores, (cells, factors).

        Donors and samples that `fit` saw keep their fitted effects, and those of new ones are inferred.
        A modality may be left out, and a feature may be all NaN.
        """
        return self._infer(X, Metadata(groups, samples, obs, size_factors)).scores[:, : self.n_components_]

    def score_variances(
        self, X: Any, *, groups: Any = None, samples: Any = None, obs: Any = None, size_factors: Any = None
    ) -> np.ndarray:
        """Find the posterior variances of `transform`'s scores, given the fitted parameters."""
        return self._infer(X, Metadata(groups, samples, obs, size_factors)).variances(self.n_components_)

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
        fitted, inputs = self._fitted, self._align(X, reset=False)
        n_cells = len(next(iter(inputs.values())).rows)
        return float(fitted.log_likelihood(inputs, Metadata(groups, samples, obs, size_factors)) / n_cells)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Find the values expected at these scores, (cells, features of all modalities).

        They are for a typical donor, the covariates' means and size factor 1. Unused features get their mean.
        """
        scores, fitted = check_array(X), self._fitted
        if scores.shape[1] != self.n_components_:
            raise ValueError(f"Expected {self.n_components_} scores for each cell, not {scores.shape[1]}.")
        eta = fitted.parameters.coefficients[:, 0] + scores @ fitted.parameters.loadings[:, : self.n_components_].T
        return self._observe(eta, lambda family, mean, noise: family.moments(mean, 0 * mean, noise)[0])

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
        fitted, rng, schema = self._fitted, np.random.default_rng(random_state), self._fitted.layout.schema
        memory.require(32 * n_samples * len(self.mean_), "This sample", "Draw fewer cells at a time.")
        labels = np.arange(n_samples) if groups is None else groups
        hierarchy = fitted.hierarchy_of(n_samples, Metadata(labels, labels if samples is None else samples))
        design = schema.design.encode(obs, schema.names, np.ones((n_samples, len(schema.names)), dtype=bool))
        scores, offsets = draw_latent(fitted.parameters, hierarchy, design, rng)
        eta = np.hstack([design, scores]) @ fitted.parameters.slopes.T + offsets[hierarchy.sample_of_cell]
        sizes = by_modality(size_factors, schema.names, None).values()
        for modality, size, start, stop in zip(schema.modalities, sizes, schema.edges, schema.edges[1:], strict=False):
            if size is not None and modality.depth.method != "none":
                eta[:, start:stop] += np.log(np.asarray(size, dtype=float))[:, None]
        values = self._observe(eta, lambda family, mean, noise: family.sample(mean, noise, rng))
        return values if schema.names == [SINGLE] else {name: values[:, own] for name, own in self.modalities_.items()}

    def get_covariance(self) -> np.ndarray:
        """Find the covariance of the features among the cells of one donor or sample, `Λ Cov(ζ) Λ' + Ψ`.

        For other families than the Gaussian it is on the scale of η, with the noise as in `variance_explained_`.
        """
        fitted, links = self._fitted, self._fitted.layout.structure.links
        memory.require(16 * len(self.mean_) ** 2, "The covariance", "Use `components_` and `noise_variance_`.")
        loadings = self._widen(fitted.parameters.loadings, 0.0)
        covariance = loadings @ fitted.parameters.cell_covariance @ loadings.T
        noise = self._widen(fitted.variance_parts[:, -1], 0.0, power=2) - (loadings[:, links] ** 2).sum(axis=1)
        covariance[np.diag_indices_from(covariance)] += noise
        return covariance

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the factors: programs first, then `Factor1` and so on."""
        names = self._fitted.layout.factor_names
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
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def _fit(self, X: Any, metadata: Metadata) -> Posterior:
        self._check_parameters()
        fitted, posterior = fit.fit(self._align(X, reset=True), metadata, self.get_params(deep=False))
        self._adopt(fitted)
        return posterior

    def _adopt(self, fitted: Fit) -> Self:
        self.fit_, self.n_features_in_ = fitted, len(fitted.layout.schema.stacked("names"))
        return self

    def _refit(
        self, X: Any, metadata: Metadata, start: np.ndarray | None = None, *, warm: bool = True, **changes: Any
    ) -> tuple[Self, Posterior]:
        """Fit a copy with the same features and design to other cells. If `warm`, start from this fit and `start`."""
        model = clone(self).set_params(**changes)
        inputs = self._align(X, reset=False)
        fitted, posterior = fit.refit(self._fitted, inputs, metadata, model.get_params(), start, warm)
        return model._adopt(fitted), posterior

    def _infer(self, X: Any, metadata: Metadata, *, reuse: bool = True, start: np.ndarray | None = None) -> Posterior:
        return self._fitted.infer(self._align(X, reset=False), metadata, reuse=reuse, start=start)

    def _align(self, X: Any, reset: bool) -> dict[str, Aligned]:
        if isinstance(X, Mapping) and not hasattr(X, "tocsr"):
            return align(X)
        if (
            not reset
            and isinstance(X, pd.DataFrame)
            and not hasattr(self, "feature_names_in_")
            and len(self.modalities_) == 1
        ):
            return align(dict.fromkeys(self.modalities_, X))
        if not is_lazy(X):
            minimum = 2 if reset else 1
            checked = validate_data(
                self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False, ensure_min_samples=minimum
            )
            X = X if isinstance(X, pd.DataFrame) else checked
        if reset:
            return align({SINGLE: X})
        (whole,) = align({SINGLE: X}).values()
        if whole.matrix.shape[1] != self.n_features_in_:
            raise ValueError(f"X has {whole.matrix.shape[1]} features, but the model has {self.n_features_in_}.")
        if len(self.modalities_) > 1:
            raise ValueError(f"This model needs a mapping from modality to matrix, for {list(self.modalities_)}.")
        return {name: Aligned(whole.matrix, whole.rows) for name in self.modalities_}

    def _observe(self, eta: np.ndarray, observe: Any) -> np.ndarray:
        """Take η of the used features to values of all features."""
        schema, parameters = self._fitted.layout.schema, self._fitted.parameters
        for modality, start, stop in zip(schema.modalities, schema.edges, schema.edges[1:], strict=False):
            values = observe(modality.family(), eta[:, start:stop], parameters.noise(slice(start, stop)))
            eta[:, start:stop] = modality.center + modality.scale * values
        out = np.tile(schema.stacked("input_mean"), (len(eta), 1))
        out[:, schema.used] = eta
        return out

    def _check_parameters(self) -> None:
        check_scalar(self.n_donor_factors, "n_donor_factors", Integral, min_val=0)
        check_scalar(self.max_iter, "max_iter", Integral, min_val=1)
        check_scalar(self.moderate, "moderate", (Real, np.bool_), min_val=0)
        check_scalar(self.n_components or 0, "n_components", Integral, min_val=0)
        check_scalar(self.tol or 0, "tol", Real, min_val=0)
        for name, choices in (("noise", NOISE_MODELS), ("rotation", ROTATIONS)):
            if getattr(self, name) not in choices:
                raise ValueError(unknown(name, getattr(self, name), choices))
