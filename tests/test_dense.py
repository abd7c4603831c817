"""The structured algebra against one multivariate normal over every entry of the data."""

import numpy as np
import pandas as pd
import pytest
from helpers import as_fitted, record_instances
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import mufactor as mf
from mufactor._fit.exact import scatter
from mufactor._model.problem import Modality

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def random_design(seed, n_modalities=2, missing=0.3, n_cells=36):
    rng = np.random.default_rng(seed)
    obs = pd.DataFrame({"donor": rng.integers(5, size=n_cells), "sample": rng.integers(2, size=n_cells)})
    obs = obs.assign(
        depth=rng.normal(size=n_cells), age=rng.normal(size=5)[obs["donor"]], dose=rng.normal(size=n_cells)
    )
    scores = rng.normal(size=(n_cells, 2)) + rng.normal(size=(5, 2))[obs["donor"]]
    X = {}
    for index in range(n_modalities):
        width = 6 - index
        values = scores @ rng.normal(size=(2, width)) + rng.normal(size=(5, width))[obs["donor"]] / 2
        values = (values + rng.normal(size=values.shape)) * rng.uniform(0.5, 3, width) + 2
        values[rng.random(n_cells) < missing] = np.nan
        X[f"m{index}"] = values
    return X, obs


class Dense:
    """The joint normal of scores and data, from the estimator's public attributes."""

    def __init__(self, model, X, obs, samples):
        values, loadings = np.hstack(list(X.values())), model.components_.T
        self.values, self.seen = values, ~np.isnan(values).ravel()
        eye = np.eye(len(obs))
        donor = (obs["donor"].to_numpy() == obs["donor"].to_numpy()[:, None]) * 1.0
        sample = donor * (obs["sample"].to_numpy() == obs["sample"].to_numpy()[:, None]) * samples
        self.score_covariance = (
            np.kron(eye, model.factor_covariance_)
            + np.kron(donor, model.donor_covariance_)
            + np.kron(sample, model.sample_covariance_)
        )
        noise = model.get_covariance() - loadings @ model.factor_covariance_ @ loadings.T
        np.fill_diagonal(noise, model.noise_variance_)
        offsets = np.diag(model.donor_variance_) + model.donor_components_.T @ model.donor_components_
        self.cross = self.score_covariance @ np.kron(eye, loadings).T
        self.covariance = np.kron(eye, loadings) @ self.cross + np.kron(eye, noise) + np.kron(donor, offsets)
        self.covariance += np.kron(sample, np.diag(model.sample_variance_))

        def effect(table):
            return (obs[list(table)] - obs[list(table)].mean()).to_numpy(dtype=float) @ table.to_numpy().T

        self.score_mean = effect(model.latent_coefficients_)
        self.mean = (model.mean_ + effect(model.coefficients_) + self.score_mean @ loadings.T).ravel()
        self.precision = np.linalg.inv(self.covariance[np.ix_(self.seen, self.seen)])
        self.pull = self.precision @ (values.ravel() - self.mean)[self.seen]

    def log_likelihood(self):
        normal = stats.multivariate_normal(self.mean[self.seen], self.covariance[np.ix_(self.seen, self.seen)])
        return normal.logpdf(self.values.ravel()[self.seen])

    def scores(self):
        cross = self.cross[:, self.seen]
        mean = self.score_mean + (cross @ self.pull).reshape(self.score_mean.shape)
        return mean, self.score_covariance - cross @ self.precision @ cross.T


@given(
    seed=st.integers(0, 10_000),
    n_modalities=st.integers(1, 3),
    missing=st.sampled_from([0, 0.3]),
    samples=st.booleans(),
    options=st.fixed_dictionaries(
        {},
        optional={
            "covariates": st.just("~ depth + age"),
            "latent_covariates": st.just("~ dose"),
            "n_donor_factors": st.just(1),
            "rotation": st.just("promax"),
            "moderate": st.just(False),
            "residual_links": st.just([(0, 1)]),
        },
    ),
)
def test_likelihood_scores_and_variances(seed, n_modalities, missing, samples, options):
    X, obs = random_design(seed, n_modalities, missing)
    labels = {"groups": obs["donor"], "samples": obs["sample"] if samples else None, "obs": obs}
    model = mf.FactorModel(2, max_iter=6, **options)
    scores = model._fit(X, obs["donor"], labels["samples"], obs, None).scores[:, :2]
    dense = Dense(as_fitted(model), X, obs, samples)
    mean, covariance = dense.scores()
    assert model.log_likelihood_ == pytest.approx(dense.log_likelihood(), abs=1e-6)
    assert model.score(X, **labels) * len(obs) == pytest.approx(dense.log_likelihood(), abs=1e-6)
    np.testing.assert_allclose(scores, mean, atol=1e-7)
    np.testing.assert_allclose(model.transform(X, **labels), mean, atol=1e-7)
    np.testing.assert_allclose(model.score_variances(X, **labels).ravel(), np.diag(covariance), atol=1e-7)

    average = np.kron(pd.get_dummies(obs["donor"]).pipe(lambda table: table / table.sum()).T, np.eye(2))
    effects = model.fit_.effects
    np.testing.assert_allclose(effects.donor_scores[:, :2].ravel(), average @ mean.ravel(), atol=1e-7)
    variances = np.einsum("jkk->jk", effects.donor_score_covariance)[:, :2]
    np.testing.assert_allclose(variances.ravel(), np.diag(average @ covariance @ average.T), atol=1e-7)


@pytest.mark.parametrize("options", [{}, {"covariates": "~ depth", "latent_covariates": "~ dose + age"}])
def test_the_fit_is_a_maximum_of_the_dense_likelihood(options):
    X, obs = random_design(3, n_modalities=3, n_cells=90)
    labels = {"groups": obs["donor"], "samples": obs["sample"], "obs": obs}
    model = mf.FactorModel(1, moderate=False, tol=1e-12, **options).fit(X, **labels)
    best, rng = Dense(as_fitted(model), X, obs, True).log_likelihood(), np.random.default_rng(0)
    for name in ("loadings", "coefficients", "latent_coefficients", "dispersion", "offset_variances"):
        values = getattr(model.fit_.parameters, name)
        original, direction = values.copy(), 1e-3 * rng.normal(size=values.shape)
        for sign in (-1, 1):
            values[...] = original * (1 + sign * direction)
            moved = Dense(model, X, obs, True).log_likelihood()
            assert moved < best + 1e-6, name
            assert moved != best or not original.any(), f"The change of {name} didn't reach the likelihood."
        values[...] = original


def test_residuals_leave_one_entry_out():
    X, obs = random_design(1, missing=0)
    model = mf.FactorModel(2, residual_links=[(0, 7)])
    posterior = model._fit(X, obs["donor"], obs["sample"], None, None)
    dense = Dense(as_fitted(model), X, obs, True)
    residuals = np.vstack(posterior.total(lambda tile: [np.hstack([part.residuals() for part in tile])]))
    np.testing.assert_allclose(residuals.ravel(), dense.pull / np.sqrt(np.diag(dense.precision)), atol=1e-7)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("is_exact", [True, False])
def test_misfit_is_what_least_squares_leaves(monkeypatch, form, is_exact):
    X, obs = random_design(6, missing=0, n_cells=200)
    monkeypatch.setattr(Modality, "is_exact", is_exact)
    model = mf.FactorModel(2, tol=1e-11)
    misfit = model._fit({name: form(values) for name, values in X.items()}, obs["donor"], None, None, None).misfit
    as_fitted(model)
    sd = np.sqrt(model.noise_variance_)
    whitened = (np.hstack(list(X.values())) - model.mean_ - model.donor_effects_[obs["donor"]]) / sd
    loadings = (model.components_ / sd).T
    for index, columns in enumerate(model.modalities_.values()):
        squares = np.linalg.lstsq(loadings[columns], whitened[:, columns].T)[1]
        np.testing.assert_allclose(misfit[:, index], (squares + 10) / (len(loadings[columns]) - 2 + 10), atol=1e-3)


def test_joint_draws_keep_the_shared_error():
    X, obs = random_design(2, n_modalities=3)
    model = mf.FactorModel(2)
    errors = model._fit(X, obs["donor"], obs["sample"], None, None).draw_errors(40_000, 2, np.random.default_rng(0))
    covariance = Dense(as_fitted(model), X, obs, True).scores()[1]
    scale = np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
    np.testing.assert_allclose(np.cov(errors.reshape(40_000, -1).T) / scale, covariance / scale, atol=0.025)


def test_tall_and_wide_agree(monkeypatch):
    X, obs = random_design(4, n_modalities=3, n_cells=300)
    labels = {"groups": obs["donor"], "obs": obs}
    scatters = record_instances(monkeypatch, scatter.Scatter)
    tall = mf.FactorModel(2, covariates="~ depth").fit_transform(X, **labels)
    monkeypatch.setattr(scatter, "SCATTER_ENTRIES", 0)
    np.testing.assert_allclose(mf.FactorModel(2, covariates="~ depth").fit_transform(X, **labels), tall, atol=1e-6)
    assert scatters[0].tall and not scatters[-1].tall


@pytest.mark.parametrize(
    "options", [{}, {"covariates": "~ depth", "latent_covariates": "~ dose", "n_donor_factors": 1}]
)
def test_the_general_engine_agrees_with_the_exact_one(monkeypatch, options):
    X, obs = random_design(5, missing=0, n_cells=300)
    labels = {"groups": obs["donor"], "samples": obs["sample"], "obs": obs}
    exact = mf.FactorModel(2, tol=1e-11, **options).fit(X, **labels)
    scores, variances = exact.transform(X, **labels), exact.score_variances(X, **labels)
    monkeypatch.setattr(Modality, "is_exact", False)
    general = mf.FactorModel(2, tol=1e-11, **options)
    posterior = general._fit(X, labels.get("groups"), labels.get("samples"), labels.get("obs"), None)
    assert general.objective_ == "variational_bound"
    assert general.log_likelihood_ == pytest.approx(exact.log_likelihood_, abs=1e-3)
    np.testing.assert_allclose(posterior.scores[:, :2], scores, atol=1e-3)
    np.testing.assert_allclose(general.fit_.variances(posterior), variances, rtol=1e-3)
    np.testing.assert_allclose(general.components_, exact.components_, atol=0.01)
    np.testing.assert_allclose(general.noise_variance_, exact.noise_variance_, rtol=1e-3)
