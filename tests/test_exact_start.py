"""The parts that make the exact engine quick, each against a plain computation."""

import numpy as np
import pytest
from scipy import sparse

import mufactor as mf
from mufactor._data.gram import Columns, gram_of
from mufactor._fit import similar_slopes
from mufactor._model.rotation.varimax import varimax


def gapless_data(n_cells=3000, n_features=400):
    """Forty factors whose strengths differ by a few percent."""
    rng = np.random.default_rng(0)
    loadings = np.linalg.qr(rng.normal(size=(n_features, 40)))[0] * np.linspace(2.5, 1.5, 40)
    return rng.normal(size=(n_cells, 40)) @ loadings.T + rng.normal(size=(n_cells, n_features))


def test_a_spectrum_without_gaps_needs_few_steps_to_reach_the_maximum():
    X = gapless_data()
    model = mf.FactorModel(20, moderate=False).fit(X)
    assert model.converged_
    assert model.n_iter_ <= 8
    # Given ψ, the maximum is known in closed form.
    psi = model.noise_variance_
    values = np.linalg.eigvalsh(np.cov((X / np.sqrt(psi)).T, bias=True))
    terms = np.log(2 * np.pi * psi).sum() + (np.log(values[-20:]) + 1).sum() + values[:-20].sum()
    assert model.log_likelihood_ == pytest.approx(-len(X) * terms / 2, abs=1)
    np.testing.assert_allclose(np.diag(model.get_covariance()), X.var(axis=0), rtol=1e-3)


@pytest.mark.parametrize("has_samples", [False, True])
def test_similar_equations_reach_the_optimum_of_separate_ones(monkeypatch, has_samples):
    mdata = mf.datasets.simulate(600, {"rna": 80, "adt": 40}, n_factors=12, n_donors=6, missing=0.3)
    mdata.obs["visit"] = (np.arange(600) % 2).astype(str)
    options = {"covariates": {"rna": "~ visit"}, "sample_key": "visit" if has_samples else None, "rotation": None}
    loadings = []
    for fewest_slopes in (1, 1000):
        monkeypatch.setattr(similar_slopes, "FEWEST_SLOPES", fewest_slopes)
        mf.tl.factor(mdata, 12, donor_key="donor", tol=1e-11, **options)
        loadings.append(mf.get.loadings(mdata).to_numpy())
    np.testing.assert_allclose(loadings[0] @ loadings[0].T, loadings[1] @ loadings[1].T, atol=2e-3)


@pytest.mark.parametrize("as_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("floor", [0.0, -0.5])
def test_the_gram_matrix_is_that_of_blas(as_matrix, floor):
    rng = np.random.default_rng(0)
    values = rng.poisson(rng.uniform(0, 0.5, 30), (2500, 30)) * 0.5 + floor
    design = rng.normal(size=(2500, 2))
    is_sparse = rng.random(30) < 0.6
    order = np.argsort(~is_sparse, kind="stable")
    columns = Columns(np.argsort(order), np.where(is_sparse, floor, 0.3), rng.uniform(1, 2, 30))
    halves = [np.s_[:20], np.s_[20:]]
    parts = [as_matrix(values[:, half].copy()) for half in halves]
    of_parts = [Columns(*(field[half] for field in columns)) for half in halves]
    found = np.zeros((32, 32))
    gram_of(parts, of_parts, int(is_sparse.sum()), design).add_to(found)
    both = np.hstack([((values - columns.origin) * columns.factor)[:, order], design])
    np.testing.assert_allclose(found, both.T @ both, atol=1e-8)


def test_varimax_ends_where_the_classical_iteration_stays():
    rng = np.random.default_rng(0)
    loadings = rng.laplace(size=(300, 12)) @ np.linalg.qr(rng.normal(size=(12, 12)))[0]
    rotation = varimax(loadings)
    rotated = loadings @ rotation / np.linalg.norm(loadings, axis=1, keepdims=True)
    left, _, right = np.linalg.svd(rotated.T @ (rotated**3 - rotated * (rotated**2).mean(axis=0)))
    np.testing.assert_allclose(rotation.T @ rotation, np.eye(12), atol=1e-10)
    np.testing.assert_allclose(left @ right, np.eye(12), atol=1e-5)


def test_a_factor_of_three_features_does_not_displace_a_broad_one_that_fits_better():
    rng = np.random.default_rng(0)
    broad, narrow = rng.normal(size=(2, 5000))
    values = rng.normal(size=(5000, 200))
    values[:, :3] += 1.8 * narrow[:, None]
    values[:, 3:] += 0.14 * broad[:, None]
    # For each cell the broad factor gains 1.1 nats and the narrow one 1.0, though its eigenvalue is twice as large.
    scores = mf.FactorModel(1).fit_transform(values)[:, 0]
    assert abs(np.corrcoef(scores, broad)[0, 1]) > 0.85
