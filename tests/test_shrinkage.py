"""Loadings that are shrunk by what the data say of them, and the chance that their signs are right."""

from copy import copy

import anndata
import numpy as np
import pytest
from helpers import as_fitted
from scipy import stats

import mufactor as mf
from mufactor._model.shrinkage import shrink


def sparse_factors(n_cells, kind="gaussian", n_features=400, seed=0):
    """Two factors with 40 features each, of either sign."""
    rng = np.random.default_rng(seed)
    loadings = np.zeros((n_features, 2))
    loadings[:40, 0] = rng.normal(0, 0.9, 40)
    loadings[40:80, 1] = rng.normal(0, 0.6, 40)
    eta = rng.normal(size=(n_cells, 2)) @ loadings.T
    values = eta + rng.normal(size=eta.shape) if kind == "gaussian" else rng.poisson(np.exp(eta / 2))
    return values, loadings if kind == "gaussian" else loadings / 2


def matched(model, truth):
    """Give the true loadings the order and signs of the fitted ones."""
    agreement = model.components_ @ truth
    order = np.abs(agreement).argmax(axis=1)
    return (truth[:, order] * np.sign(agreement[[0, 1], order])).T


def test_the_posterior_is_near_that_under_the_true_prior():
    rng = np.random.default_rng(0)
    truth = rng.normal(0, 2, (4000, 1)) * (rng.random((4000, 1)) < 0.2)
    noise = rng.uniform(0.3, 1.5, truth.shape) ** 2
    estimates = rng.normal(truth, np.sqrt(noise))
    shrunk = shrink(estimates, noise, np.ones(truth.shape, dtype=bool))

    of_slab = 0.2 * stats.norm.pdf(estimates, scale=np.sqrt(4 + noise))
    is_real = of_slab / (of_slab + 0.8 * stats.norm.pdf(estimates, scale=np.sqrt(noise)))
    best = is_real * estimates * 4 / (4 + noise)
    assert np.mean((shrunk.mean - truth) ** 2) < 1.05 * np.mean((best - truth) ** 2)
    is_listed = shrunk.sign_probability > 0.8
    is_right = np.sign(shrunk.mean) == np.sign(truth)
    assert is_right[is_listed].mean() == pytest.approx(shrunk.sign_probability[is_listed].mean(), abs=0.02)


@pytest.mark.parametrize("kind", ["gaussian", "poisson"])
def test_shrunk_loadings_are_nearer_the_truth_and_lists_end_where_it_does(kind):
    values, truth = sparse_factors(150, kind)
    model = mf.FactorModel(2, likelihood=kind).fit(values, size_factors=False)
    plain = mf.FactorModel(2, likelihood=kind, moderate=False).fit(values, size_factors=False)
    truth, of_plain = matched(model, truth), matched(plain, truth)
    assert np.sum((model.components_ - truth) ** 2) < 0.6 * np.sum((plain.components_ - of_plain) ** 2)
    is_listed = model.sign_probabilities_ > 0.95
    assert is_listed.sum() > 35
    assert np.mean(np.sign(model.components_[is_listed]) != np.sign(truth[is_listed])) < 0.05


def test_a_modality_that_lacks_a_factor_gets_none_of_it():
    values, _ = sparse_factors(60)
    model = mf.FactorModel(2).fit({"signal": values[:, :80], "noise": values[:, 80:]})
    assert np.abs(model.components_[:, 80:]).mean() < 0.25 * np.abs(as_fitted(copy(model)).components_[:, 80:]).mean()
    assert model.sign_probabilities_[:, 80:].max() < 0.95


@pytest.mark.parametrize("shape", [(12, 1600), (300, 300)])
def test_noise_has_nothing_explained_and_no_features_listed(shape):
    adata = anndata.AnnData(np.random.default_rng(0).normal(size=shape))
    mf.tl.factor(adata, 4)
    assert mf.get.variance_explained(adata)["residual"].iloc[0] > 0.95
    assert np.count_nonzero(mf.get.loadings(adata, min_probability=0.95)) <= 0.002 * 4 * shape[1]
    assert np.linalg.matrix_rank(adata.varm["factor_loadings"]) == 4


def test_units_change_nothing_but_the_units():
    values, _ = sparse_factors(80)
    units = np.exp(np.random.default_rng(1).normal(0, 3, values.shape[1]))
    model, rescaled = (mf.FactorModel(2, likelihood="gaussian").fit(X) for X in (values, values * units))
    np.testing.assert_allclose(rescaled.components_ / units, model.components_, atol=1e-4)
    np.testing.assert_allclose(rescaled.sign_probabilities_, model.sign_probabilities_, atol=1e-3)


def test_the_slot_and_the_getter_agree_with_the_estimator():
    adata = anndata.AnnData(sparse_factors(100)[0])
    mf.tl.factor(adata, 2)
    probabilities = mf.get.model(adata).sign_probabilities_
    np.testing.assert_array_equal(adata.varm["factor_sign_probability"].T, probabilities)
    np.testing.assert_array_equal(mf.get.loadings(adata, min_probability=0.9) != 0, probabilities >= 0.9)
    with pytest.raises(ValueError, match="min_probability"):
        mf.get.loadings(adata, min_probability=95)


def test_what_shrinkage_takes_stays_in_each_features_variance():
    values, _ = sparse_factors(30)
    model = mf.FactorModel(8).fit(values)
    assert np.median(np.diag(model.get_covariance()) / values.var(axis=0, ddof=1)) > 0.97
    assert np.all(np.diff(model.variance_explained_.iloc[:, :2].sum()) <= 0)
