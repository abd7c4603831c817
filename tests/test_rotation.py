"""Correlated factors with the simplest loadings."""

import numpy as np
import pytest
from helpers import centred, read_kang
from scipy import optimize, stats

import mufactor as mf
from mufactor._model.rotation.geomin import geomin

CORRELATION = np.array([[1, 0.6, 0.2], [0.6, 1, -0.3], [0.2, -0.3, 1]])


def overlapping_loadings(rng, n_features=90):
    """Each feature has one loading, and a fifth have another."""
    loadings = np.zeros((n_features, 3))
    features = np.arange(n_features)
    loadings[features, features % 3] = rng.uniform(0.4, 0.7, n_features)
    loadings[features[::5], (features[::5] + 1) % 3] = 0.35
    return loadings


def criterion(loadings, weights):
    return weights @ stats.gmean(loadings**2 + 0.001, axis=1)


@pytest.mark.parametrize("seed", range(3))
def test_geomin_ends_at_a_minimum_from_any_axes(seed):
    rng = np.random.default_rng(seed)
    uncorrelated = (overlapping_loadings(rng) + rng.normal(0, 0.02, (90, 3))) @ np.linalg.cholesky(CORRELATION)
    loadings = uncorrelated @ stats.ortho_group.rvs(3, random_state=seed)
    modality = np.arange(90) // 70
    basis = geomin(loadings, 10_000, modality)
    sizes = np.linalg.norm(loadings, axis=1)
    weights = np.r_[sizes[:70] / (sizes[:70].sum() + 1) ** 0.75, sizes[70:] / (sizes[70:].sum() + 1) ** 0.75]
    np.testing.assert_allclose(np.linalg.norm(np.linalg.inv(basis), axis=1), 1)

    def of_inverse(flat):
        inverse = flat.reshape(3, 3)
        return criterion(loadings @ np.linalg.inv(inverse / np.linalg.norm(inverse, axis=1, keepdims=True)), weights)

    best = optimize.minimize(of_inverse, np.linalg.inv(basis).ravel() + rng.normal(0, 0.01, 9))
    assert criterion(loadings @ basis, weights) == pytest.approx(best.fun, rel=1e-7)
    from_other_axes = uncorrelated @ geomin(uncorrelated, 10_000, modality)
    assert criterion(from_other_axes, weights) == pytest.approx(best.fun, rel=1e-7)


def test_the_sparse_rotation_finds_correlated_processes_that_varimax_mixes():
    rng = np.random.default_rng(0)
    truth = rng.multivariate_normal(np.zeros(3), CORRELATION, 3000)
    values = truth @ overlapping_loadings(rng).T + rng.normal(0, 0.6, (3000, 90))

    def worst_leak(rotation):
        """How much a factor moves with the other processes, beside its own."""
        scores = mf.FactorModel(3, rotation=rotation).fit_transform(values)
        slopes = np.sort(np.abs(np.linalg.lstsq(centred(truth), centred(scores))[0]), axis=0)
        return (slopes[-2] / slopes[-1]).max()

    assert worst_leak("sparse") < 0.08
    assert worst_leak("varimax") > 0.25


def test_surplus_factors_leave_the_real_ones_alone():
    rng = np.random.default_rng(0)
    truth = rng.multivariate_normal(np.zeros(3), CORRELATION, 500)
    values = truth @ overlapping_loadings(rng, 300).T + rng.normal(0, 1, (500, 300))
    expected = mf.FactorModel(3).fit_transform(values)
    model = mf.FactorModel(12)
    scores = model.fit_transform(values)
    assert model.supported_.tolist() == [True] * 3 + [False] * 9
    assert np.diag(np.corrcoef(scores[:, :3].T, expected.T), k=3).min() > 0.999


def test_real_factors_depend_on_neither_the_seed_nor_the_order(shared):
    adata = read_kang(shared)
    expected = mf.tl.factor(adata, 25, donor_key="donor", copy=True)
    rng = np.random.default_rng(0)
    shuffled = adata[rng.permutation(adata.n_obs), rng.permutation(adata.n_vars)].copy()
    mf.tl.factor(shuffled, 25, donor_key="donor", rng=1)
    assert mf.get.scores(shuffled).corrwith(mf.get.scores(expected)).min() > 0.999
