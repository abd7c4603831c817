import anndata
import dask.array as da
import mudata
import numpy as np
import pytest
from scipy import sparse

import mufactor as mf
from mufactor._fit.number.edge import noise_limit, split_at_edge
from mufactor._fit.number.rare import outlying_cells


def factors(rng, n_cells, n_features, strengths):
    """Give values with unit noise, and scores whose squared loadings sum to these strengths."""
    scores = rng.normal(size=(n_cells, len(strengths)))
    loadings = rng.normal(size=(len(strengths), n_features)) * (rng.random((len(strengths), n_features)) < 0.4)
    loadings *= np.sqrt(strengths / (loadings**2).sum(axis=1))[:, None]
    return scores @ loadings + rng.normal(size=(n_cells, n_features)), scores


def explained(truth, scores):
    design = np.column_stack([np.ones(len(scores)), scores])
    return 1 - (truth - design @ np.linalg.lstsq(design, truth)[0]).var(axis=0) / truth.var(axis=0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_the_limit_lies_just_above_the_eigenvalues_of_noise(rng):
    largest = [np.linalg.eigvalsh(np.corrcoef(rng.normal(size=(60, 200))))[-1] for _ in range(100)]
    assert max(largest) < noise_limit(np.full(60, 199), 0) < 1.15 * np.median(largest)


def test_a_column_that_fits_one_feature_has_no_strength():
    loadings = np.zeros((50, 2))
    loadings[0, 0] = 10
    loadings[1:, 1] = 0.3
    strong = split_at_edge(loadings, np.ones(50), np.full(50, 500)).strong
    np.testing.assert_allclose(np.abs(strong), [[0], [1]], atol=1e-8)


@pytest.mark.parametrize(
    ("n_cells", "n_features", "strengths"),
    [
        (1000, 300, np.geomspace(1.5, 20, 25)),
        (1000, 15, [0.8, 3, 6]),
        (12, 1500, [300, 600]),
        (100, 1000, np.geomspace(15, 100, 8)),
    ],
)
def test_the_true_number_is_found_and_marked_whatever_the_units(rng, n_cells, n_features, strengths):
    values = factors(rng, n_cells, n_features, strengths)[0] * rng.lognormal(0, 2, n_features)
    found = mf.FactorModel().fit(values)
    assert found.supported_.tolist() == [True] * len(strengths) and not found.rare_.any()
    np.testing.assert_allclose(found.components_, mf.FactorModel(len(strengths)).fit(values).components_)
    assert mf.FactorModel(len(strengths) + 3).fit(values).supported_.sum() == len(strengths)


@pytest.mark.parametrize("rotation", ["varimax", "sparse", "promax", None])
def test_the_marked_factors_are_the_true_ones(rng, rotation):
    scores = rng.normal(size=(600, 3)) + 0.8 * rng.normal(size=(600, 1))
    values = 0.5 * np.repeat(scores, 30, axis=1) + rng.normal(size=(600, 90))
    model = mf.FactorModel(6, rotation=rotation)
    fitted = model.fit_transform(values)
    assert model.supported_.sum() == 3
    assert explained(scores, fitted[:, model.supported_]).min() > 0.8


@pytest.mark.parametrize("shape", [(12, 1000), (500, 100)])
@pytest.mark.parametrize("n_factors", [None, 1])
def test_pure_noise_gives_one_unsupported_factor(rng, shape, n_factors):
    assert mf.FactorModel(n_factors).fit(rng.normal(size=shape)).supported_.tolist() == [False]


def test_noisier_cells_are_no_factors(rng):
    values = factors(rng, 150, 600, [30, 60])[0] * rng.lognormal(0, 0.3, (150, 1))
    assert mf.FactorModel().fit(values).n_components_ == 2


@pytest.mark.parametrize(
    "design",
    [
        {"missing": 0.5, "imbalance": 10},
        {"samples_per_donor": 2, "effect": 3, "offset_sd": 0.0},
        {"likelihood": "negative_binomial", "mean_count": 2.0},
        {"likelihood": {"rna": "poisson"}, "mean_count": 5.0, "missing": 0.3},
    ],
)
def test_designs_and_counts(design):
    mdata = mf.datasets.simulate(600, {"rna": 100, "adt": 20}, n_factors=3, **design)
    likelihood = design.get("likelihood", "auto")
    mf.tl.factor(mdata, donor_key="donor", sample_key="sample", likelihood=likelihood)
    assert mdata.uns["factor"]["supported"].tolist() == [True] * 3
    assert mdata.uns["factor"]["params"]["n_factors"] == 3


def test_a_small_modality_keeps_a_factor_that_the_large_one_would_drown(rng):
    values, _ = factors(rng, 400, 1020, [20, 40])
    own = rng.normal(size=400)
    values[:, 1000:] += 0.25 * own[:, None]
    modalities = {"rna": values[:, :1000], "adt": values[:, 1000:]}
    model = mf.FactorModel()
    assert explained(own, model.fit_transform(modalities)) > 0.45
    assert model.supported_.tolist() == [True] * 3
    assert mf.FactorModel().fit(values).n_components_ == 2


def test_refits_keep_own_factors_and_those_of_donors(rng):
    donors = np.arange(400) % 20
    values, truth = factors(rng, 400, 820, [40, 80])
    values[:, 800:] += 0.27 * rng.normal(size=(400, 1))
    values[:, :200] += 0.7 * rng.normal(size=(20, 1))[donors]
    both = anndata.AnnData(values)
    mdata = mudata.MuData({"rna": both[:, :800].copy(), "adt": both[:, 800:].copy()})
    mdata.obs["donor"] = donors.astype(str)
    mf.tl.factor(mdata, donor_key="donor")
    assert np.abs(np.corrcoef(mdata.obsm["X_factor"].T, truth.T)[:4, 4:]).max(axis=0).min() > 0.95
    stability = mf.tl.uncertainty(mdata, n_resamples=4)["stability"]
    assert len(stability) == 4 and stability.min() > 0.7


def test_a_factor_of_donors_alone_is_counted(rng):
    donors = np.arange(800) % 20
    values = factors(rng, 800, 200, [10, 20])[0] + rng.normal(0, 0.2, (20, 200))[donors]
    assert mf.FactorModel().fit(values, groups=donors).n_components_ == 2
    of_donors = rng.normal(size=20)[donors]
    values[:, :60] += 0.5 * of_donors[:, None]
    scores = mf.FactorModel().fit_transform(values, groups=donors)
    assert scores.shape[1] == 3 and explained(of_donors, scores) > 0.9
    assert mf.FactorModel(n_donor_factors=1).fit(values, groups=donors).n_components_ == 2


def test_programs_and_covariates_are_not_counted_again(rng):
    values, _ = factors(rng, 500, 100, [10, 20])
    values[:, :15] += rng.normal(size=(500, 1))
    adata = anndata.AnnData(values, {"age": rng.normal(size=500)})
    adata.X += np.outer(adata.obs["age"], rng.normal(size=100))
    mf.tl.factor(adata, programs={"set": adata.var_names[:15]}, covariates="~ age")
    assert adata.uns["factor"]["factor_names"].tolist() == ["set", "Factor1", "Factor2"]
    assert adata.uns["factor"]["supported"].all()


def test_a_linked_pair_is_no_factor(rng):
    values, _ = factors(rng, 1000, 40, [4, 8])
    values[:, 1] = values[:, 0] + 0.3 * rng.normal(size=1000)
    assert mf.FactorModel().fit(values).n_components_ == 3
    assert mf.FactorModel(residual_links=[(0, 1)]).fit(values).n_components_ == 2


def test_no_more_are_taken_than_the_features_identify(rng):
    values = rng.normal(size=(5000, 6)) @ rng.normal(size=(6, 6))
    assert mf.FactorModel().fit(values).n_components_ <= 3


@pytest.mark.parametrize("n_factors", [None, 3])
@pytest.mark.parametrize("n_kinds", [1, 4])
def test_a_handful_of_outlying_cells_takes_no_factor(rng, n_factors, n_kinds, caplog):
    values, truth = factors(rng, 600, 150, [4, 8, 16])
    values[:4] += 15 * (rng.random((n_kinds, 150)) < 0.3)
    model = mf.FactorModel(n_factors)
    scores = model.fit_transform(values, groups=np.arange(600) % 4)
    assert scores.shape == (600, 3) and not model.rare_.any()
    assert explained(truth[4:], scores[4:]).min() > 0.7
    assert "4 outlying cells" in caplog.text and "[0, 1, 2, 3]" in caplog.text


def test_maximum_likelihood_keeps_outlying_cells_and_the_likelihood_covers_them(rng):
    values, _ = factors(rng, 400, 60, [8, 16])
    values[:3] += 15 * (rng.random(60) < 0.3)
    assert mf.FactorModel(2, moderate=False).fit(values).rare_.any()
    model = mf.FactorModel(2).fit(values)
    assert model.log_likelihood_ == pytest.approx(400 * model.score(values))


def test_the_diagnosis_asks_for_no_factor_for_outlying_cells(rng):
    values, _ = factors(rng, 400, 60, [8, 16])
    values[:4] += 10 * (rng.random(60) < 0.3)
    adata = anndata.AnnData(values)
    mf.tl.factor(adata)
    assert "outlying cells" in mf.tl.diagnose(adata).loc["dimension", "advice"]


def test_outlying_counts_take_no_factor(rng):
    scores = rng.normal(size=(500, 2))
    eta = scores @ rng.normal(0, 0.3, (2, 120))
    eta[:4] += 5 * (rng.random(120) < 0.2)
    model = mf.FactorModel(likelihood="poisson")
    fitted = model.fit_transform(sparse.csr_matrix(rng.poisson(2 * np.exp(eta))), size_factors=False)
    assert fitted.shape == (500, 2) and explained(scores[4:], fitted[4:]).min() > 0.85


def test_a_rare_state_is_kept_marked_and_stored(rng, tmp_path):
    values, _ = factors(rng, 1500, 100, [8, 16])
    values[:15, :20] += 5
    adata = anndata.AnnData(values)
    mf.tl.factor(adata)
    adata.write_h5ad(tmp_path / "fit.h5ad")
    read = anndata.read_h5ad(tmp_path / "fit.h5ad")
    rare = read.uns["factor"]["rare"]
    assert rare.sum() == 1 and len(rare) == 3
    assert set(np.argsort(-np.abs(read.obsm["X_factor"][:, rare].ravel()))[:15]) == set(range(15))
    np.testing.assert_array_equal(mf.get.model(read).rare_, rare)
    assert mf.get.model(read).supported_.all()


def test_ordinary_cells_are_not_outlying(rng):
    for n_cells, n_factors in [(50, 10), (200, 40), (3000, 50)]:
        assert not len(outlying_cells(rng.normal(size=(n_cells, n_factors))))


@pytest.mark.parametrize("form", [sparse.csr_matrix, lambda values: da.from_array(values, chunks=(100, -1))])
def test_the_form_of_the_matrix_does_not_matter(rng, form):
    values = np.maximum(factors(rng, 300, 400, [10, 20, 40])[0] * rng.lognormal(0, 0.2, (300, 1)) - 0.5, 0)
    donors = np.arange(300) % 5
    expected = mf.FactorModel(likelihood="gaussian").fit(values, groups=donors).components_
    found = mf.FactorModel(likelihood="gaussian").fit(form(values), groups=donors).components_
    np.testing.assert_allclose(found, expected, atol=5e-3)


def test_cells_of_unequal_noise_support_no_surplus_factor():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(800, 400)) * np.exp(rng.normal(0, 0.3, (800, 1)))
    model = mf.FactorModel(7).fit(rng.normal(size=(800, 4)) @ rng.normal(0, 0.2, (4, 400)) + noise)
    assert model.supported_.tolist() == [True] * 4 + [False] * 3
