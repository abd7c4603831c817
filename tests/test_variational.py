"""The variational engine's short cuts, each against the long way."""

import warnings

import anndata
import numpy as np
import pandas as pd
import pytest
from helpers import recovery
from scipy import special

import mufactor as mf
from mufactor._fit.variational import engine, pilot, start
from mufactor._fit.variational.binned import BinnedPrecisions
from mufactor._model.families import quadrature
from mufactor._model.families.counts import count_terms
from mufactor._model.problem import Modality
from mufactor._util import scratch

KINDS = {"rna": "negative_binomial", "adt": "poisson"}
OPTIONS = {"donor_key": "donor", "size_factor_key": "true_size_factor", "likelihood": KINDS, "copy": True}


def use_bins(monkeypatch):
    monkeypatch.setattr(start, "FEW_FACTORS", 0)
    monkeypatch.setattr(start, "FULL_OPERATIONS", 0)


@pytest.fixture(scope="module")
def counts():
    """Sparse genes, and large counts of proteins that some cells lack."""
    options = {"n_factors": 6, "n_donors": 6, "missing": 0.3, "mean_count": {"rna": 0.3, "adt": 40}}
    mdata = mf.datasets.simulate(1500, {"rna": 120, "adt": 9}, likelihood=KINDS, **options)
    return mdata, mf.tl.factor(mdata, 6, **OPTIONS)


def difference_in_errors(fitted, expected):
    """The root mean square difference of the scores in units of their error, whatever the axes are."""
    design = np.column_stack([np.ones(fitted.n_obs), fitted.obsm["X_factor"]])
    residuals = expected.obsm["X_factor"] - design @ np.linalg.lstsq(design, expected.obsm["X_factor"])[0]
    return np.sqrt(np.mean(residuals**2 / expected.obsm["factor_variance"]))


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_compiled_quadrature_matches_the_formula(dtype, rtol):
    rng = np.random.default_rng(0)
    mean = rng.uniform(-35, 35, 5000).astype(dtype)
    variance = rng.uniform(0.1, 9, 5000).astype(dtype)
    step = np.sqrt(3 * variance.astype(float))
    nodes = mean + step * np.array([[-1], [0], [1]])
    softplus, share, curvature = quadrature.logistic_moments(mean, variance)
    np.testing.assert_allclose(softplus, quadrature.average(*np.logaddexp(0, nodes)), rtol=rtol)
    np.testing.assert_allclose(share, quadrature.average(*special.expit(nodes)), rtol=rtol)
    rise = special.expit(nodes[2]) * special.expit(-nodes[0]) * -np.expm1(-2 * step)
    np.testing.assert_allclose(curvature, rise / (2 * step), rtol=rtol)


def test_count_terms_match_scipy():
    y, alpha = (values.ravel() for values in np.meshgrid([0, 0.3, 1, 2, 7.5, 60, 1e5], [1e-4, 0.05, 1, 40, 1e3]))
    size = 1 / alpha
    value, slope, bend = count_terms(y[None], alpha)
    expected = special.gammaln(y + size) - special.gammaln(size) - y * np.log(size) - special.gammaln(y + 1)
    rise = size * (special.digamma(y + size) - special.digamma(size))
    np.testing.assert_allclose(value, expected, rtol=1e-10, atol=1e-8)
    np.testing.assert_allclose(slope, y - rise, rtol=1e-8, atol=1e-7)
    expected = rise + size**2 * (special.polygamma(1, y + size) - special.polygamma(1, size))
    np.testing.assert_allclose(bend, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("has_bins", [False, True])
def test_the_objective_is_a_bound_that_peaks_at_the_exact_posterior(monkeypatch, has_bins):
    mdata = mf.datasets.simulate(400, {"rna": 20}, n_factors=3, n_donors=5)
    exact = mf.FactorModel(3)
    problem = exact._fit(mdata["rna"].X.astype(float), mdata.obs["donor"], np.arange(400) % 2, None, None).problem
    monkeypatch.setattr(Modality, "is_exact", False)
    if has_bins:
        use_bins(monkeypatch)
    general = engine.VariationalEngine(problem, 3)
    state = general.resume(exact.fit_.parameters, None, None)
    for _ in range(10):
        state = general.settle(state)
    assert isinstance(state.precisions, BinnedPrecisions) == has_bins
    assert general.summarise(state)[1].objective == pytest.approx(exact.log_likelihood_, abs=1e-4)

    rng = np.random.default_rng(0)
    for index, array in enumerate(state.means()):
        noise = 0.02 * rng.normal(size=array.shape) * array.std()
        if index == 0:
            general.passes.centre(noise)
        for sign in (-1, 1):
            means = state.means()
            means[index] = array + sign * noise
            moved = state.moved_to(state.parameters, means)
            assert general.summarise(moved)[1].objective < exact.log_likelihood_


def test_bins_change_little(counts, monkeypatch):
    mdata, expected = counts
    use_bins(monkeypatch)
    fitted = mf.tl.factor(mdata, 6, **OPTIONS)
    assert difference_in_errors(fitted, expected) < 0.1
    ratio = fitted.obsm["factor_variance"].sum(axis=1) / expected.obsm["factor_variance"].sum(axis=1)
    np.testing.assert_allclose(np.quantile(ratio, [0.05, 0.95]), 1, atol=0.05)
    assert np.median(fitted["rna"].var["factor_psi"] / expected["rna"].var["factor_psi"]) == pytest.approx(1, abs=0.03)
    query = mdata.copy()
    mf.tl.project(query, fitted)
    assert np.quantile(np.abs(query.obsm["X_factor"] - fitted.obsm["X_factor"]), 0.999) < 0.02


@pytest.mark.parametrize("has_bins", [False, True])
def test_a_pilot_changes_little(counts, monkeypatch, has_bins):
    mdata, expected = counts
    if has_bins:
        use_bins(monkeypatch)
    monkeypatch.setattr(pilot, "FEWEST_CELLS", 200)
    monkeypatch.setattr(pilot, "FEWEST_FOR_EACH_FACTOR", 1)
    fitted = mf.tl.factor(mdata, 6, **OPTIONS)
    assert difference_in_errors(fitted, expected) < 0.1
    truth = mdata.obsm["true_scores"]
    assert recovery(fitted.obsm["X_factor"], truth) > recovery(expected.obsm["X_factor"], truth) - 0.005


def test_results_need_no_full_covariances(counts, monkeypatch):
    use_bins(monkeypatch)
    expected = mf.tl.factor(counts[0], 6, **OPTIONS)
    monkeypatch.setattr(engine, "KEPT_COVARIANCE_ENTRIES", 0)
    lean = mf.tl.factor(counts[0], 6, **OPTIONS)
    for slot in ("X_factor", "factor_variance", "factor_projections"):
        np.testing.assert_allclose(lean.obsm[slot], expected.obsm[slot])


def test_quadrature_holds_at_its_extremes():
    mean, variance = (values.ravel() for values in np.meshgrid([-39.0, -3, 0, 3, 39, 500], [0, 1e-9, 130]))
    step = np.sqrt(3 * variance)
    nodes = mean + step * np.array([[-1], [0], [1]])
    softplus, share, curvature = quadrature.logistic_moments(mean.astype(np.float32), variance.astype(np.float32))
    np.testing.assert_allclose(softplus, quadrature.average(*np.logaddexp(0, nodes)), rtol=1e-5)
    np.testing.assert_allclose(share, quadrature.average(*special.expit(nodes)), rtol=1e-5)
    at_the_mean = special.expit(mean) * special.expit(-mean)
    np.testing.assert_allclose(curvature[variance < 1], at_the_mean[variance < 1], rtol=1e-5, atol=1e-17)


def test_temporary_arrays_are_reused_only_after_a_release():
    with scratch.reusing():
        first = [scratch.empty((4, 5), np.float32), scratch.empty((9,), np.float64)]
        assert not np.shares_memory(*first)
        scratch.release()
        second = [scratch.empty((3, 5), np.float32), scratch.empty((10,), np.float64)]
    assert np.shares_memory(first[0], second[0])
    assert second[1].shape == (10,)
    scratch.release()
    assert not np.shares_memory(scratch.empty((3, 5), np.float32), second[0])


@pytest.mark.parametrize("lean", [False, True])
def test_empty_rows_change_nothing_and_get_the_exact_engine_s_results(monkeypatch, lean):
    rng = np.random.default_rng(0)
    donors = np.repeat(np.arange(12), 4)
    scores = rng.normal(size=(48, 2)) + rng.normal(size=(12, 2))[donors]
    counts = rng.poisson(20 * np.exp(scores @ rng.normal(0, 0.3, (2, 100)))).astype(float)
    is_kept = np.arange(48) % 3 > 0
    if lean:
        use_bins(monkeypatch)
        monkeypatch.setattr(start, "CELLS_IN_BIN", 8)
        monkeypatch.setattr(engine, "KEPT_COVARIANCE_ENTRIES", 0)

    def fit(values, labels, **options):
        adata = anndata.AnnData(values, obs={"donor": labels.astype(str)})
        mf.tl.factor(adata, 2, donor_key="donor", tol=1e-10, **options)
        return adata

    tidy = fit(counts[is_kept], donors[is_kept])
    padded = fit(counts * is_kept[:, None], donors)
    for slot in ("X_factor", "factor_variance"):
        np.testing.assert_allclose(padded.obsm[slot][is_kept], tidy.obsm[slot], atol=1e-4)

    logs = np.where(is_kept[:, None], np.log1p(counts), np.nan)
    exact = fit(logs, donors)
    monkeypatch.setattr("mufactor._model.problem.Problem.is_exact", property(lambda problem: False))
    variational = fit(logs, donors)
    for slot in ("X_factor", "factor_variance"):
        np.testing.assert_allclose(variational.obsm[slot], exact.obsm[slot], atol=5e-3)
    pd.testing.assert_frame_equal(mf.get.donor_scores(variational), mf.get.donor_scores(exact), atol=5e-3)


def test_a_pull_with_almost_no_weight_leaves_the_bound_exact():
    mdata = mf.datasets.simulate(200, {"rna": 20}, n_factors=2, n_donors=5, likelihood="poisson", mean_count=3)
    model = mf.FactorModel(2, likelihood="poisson")
    problem = model._fit(mdata["rna"].X, mdata.obs["donor"], None, None, None).problem
    general = engine.VariationalEngine(problem, 2)
    state = general.settle(general.resume(model.fit_.parameters, None, None))

    def bound(tiny_weight):
        weight = state.weight.copy()
        weight[0, 0] = tiny_weight
        start = state._replace(weight=weight)
        means = start.means()
        means[1][0, 0] += 1
        return general.summarise(start.moved_to(state.parameters, means))[1].objective

    assert bound(1e-20) == pytest.approx(bound(1e-3), abs=0.01)


def test_cells_with_only_a_few_binary_values_settle():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(300, 4))
    rna = scores @ rng.normal(size=(4, 40)) + rng.normal(size=(300, 40))
    mutations = (scores @ rng.normal(0, 8, (4, 6)) + rng.logistic(size=(300, 6)) > 8) * 1.0
    model = mf.FactorModel(4).fit({"rna": rna, "mutations": mutations}, size_factors=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        alone = model.transform({"mutations": mutations}, size_factors=False)
    assert recovery(alone, scores) > 0.3
