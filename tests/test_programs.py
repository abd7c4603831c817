"""Programs from gene sets and non-negative programs, against simulated truth."""

import anndata
import numpy as np
import pandas as pd
import pytest
from helpers import as_fitted
from scipy import stats
from sklearn.base import clone

import mufactor as mf

N_CELLS = 900
N_GENES = 150
FAMILIES = ["gaussian", "poisson"]


def genes(*spans):
    return [f"g{index}" for index in np.r_[spans]]


def cells_from(scores, loadings, family, rng):
    """Draw cells of six donors, each with its own offsets."""
    donors = np.arange(len(scores)) % 6
    eta = scores @ loadings.T + rng.normal(0, 0.2, (6, len(loadings)))[donors]
    adata = anndata.AnnData(rng.normal(eta) if family == "gaussian" else rng.poisson(np.exp(eta + 0.5)))
    adata.var_names = genes(slice(len(loadings)))
    adata.obs["donor"] = pd.Categorical(donors.astype(str))
    adata.obsm["truth"] = scores
    return adata


def processes(family, seed=0):
    """Three processes on 40 genes each, of which the first two correlate, and a weak one on eight genes.

    The first lowers genes 10 to 19.
    """
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(N_CELLS, 4))
    scores[:, 1] = 0.4 * scores[:, 0] + np.sqrt(0.84) * scores[:, 1]
    loadings = np.zeros((N_GENES, 4))
    for process in range(3):
        loadings[40 * process : 40 * (process + 1), process] = rng.uniform(0.4, 0.8, 40)
    loadings[10:20] *= -1
    loadings[120:128, 3] = 0.5
    return cells_from(scores, loadings, family, rng)


def fit(adata, n_factors, **options):
    mf.tl.factor(adata, n_factors, donor_key="donor", size_factor_key=False, **options)
    return mf.get.scores(adata)


def agreement(adata, program, process):
    return np.corrcoef(mf.get.scores(adata)[program], adata.obsm["truth"][:, process])[0, 1]


class TestGeneSets:
    @pytest.mark.parametrize("family", FAMILIES)
    def test_each_program_measures_its_process_despite_overlap_and_wrong_genes(self, family):
        adata = processes(family)
        programs = {
            "first": genes(slice(8), slice(80, 84), slice(130, 140)),
            "second": genes(slice(40, 48), slice(2)),
            "weak": genes(slice(120, 128), slice(100, 103)),
        }
        fit(adata, 3, programs=programs)
        assert agreement(adata, "first", 0) > 0.93
        assert agreement(adata, "second", 1) > 0.93
        assert agreement(adata, "weak", 3) > 0.77
        assert abs(agreement(adata, "first", 2)) < 0.15
        for program, loadings in mf.get.loadings(adata).loc[list(programs)].iterrows():
            assert set(loadings.index[loadings != 0]) == set(programs[program])

    def test_silent_genes_do_not_outvote_those_that_respond(self):
        adata = processes("gaussian", seed=4)
        fit(adata, 3, programs={"first": genes(slice(6), slice(128, 150))})
        assert agreement(adata, "first", 0) > 0.93

    def test_loadings_and_variance_go_to_the_program(self):
        adata = processes("gaussian")
        fit(adata, 3, programs={"first": genes(slice(8))})
        slopes = np.linalg.lstsq(adata.obsm["truth"][:, :1], adata.X[:, :8])[0]
        loadings = mf.get.loadings(adata, standardized=False)[genes(slice(8))]
        np.testing.assert_allclose(loadings.loc["first"], slopes[0], atol=0.08)
        assert loadings.drop("first").abs().max(axis=None) < 0.12
        np.testing.assert_allclose(mf.get.model(adata).feature_variance_, adata.X.var(axis=0), rtol=0.1)

    def test_chance_loadings_on_free_factors_stay_out_of_a_weak_program(self):
        rng = np.random.default_rng(0)
        loadings = rng.normal(0, 0.5, (N_GENES, 7))
        loadings[:, 0] = 0.5 * (np.arange(N_GENES) < 15)
        adata = cells_from(rng.normal(size=(N_CELLS, 7)), loadings, "gaussian", rng)
        fit(adata, 6, programs={"weak": genes(slice(15))})
        assert agreement(adata, "weak", 0) > 0.83

    @pytest.mark.parametrize("options", [{}, {"moderate": False}, {"soft_programs": True}])
    def test_the_likelihood_is_that_of_the_reported_model(self, options):
        adata = processes("gaussian")
        adata.X[:, :8] += np.random.default_rng(1).normal(0, 0.25, (N_CELLS, 1))
        mf.tl.factor(adata, 4, programs={"first": genes(slice(8))}, **options)
        model = as_fitted(mf.get.model(adata))
        covariance = model.components_.T @ model.factor_covariance_ @ model.components_ + np.diag(model.noise_variance_)
        dense = stats.multivariate_normal(adata.X.mean(axis=0), covariance).logpdf(adata.X).sum()
        assert model.log_likelihood_ == pytest.approx(dense, abs=0.05)
        assert agreement(adata, "first", 0) > 0.8

    def test_maximum_likelihood_warns_where_it_leaves_a_program_without_its_process(self):
        with pytest.warns(UserWarning, match="free factors hold the process of 'first'"):
            mf.tl.factor(processes("gaussian"), 3, programs={"first": genes(slice(8))}, moderate=False)

    @pytest.mark.parametrize("sign", [1, -1])
    def test_weights_say_which_way_is_up(self, sign):
        adata = processes("gaussian")
        adata.var["symbol"] = adata.var_names.str.upper()
        table = pd.DataFrame({"source": "first", "target": adata.var["symbol"].iloc[7:18]})
        table["weight"] = sign * np.where(np.arange(7, 18) < 10, 2.0, -0.5)
        fit(adata, 3, programs=table, gene_symbols="symbol")
        assert sign * agreement(adata, "first", 0) > 0.93
        again = clone(mf.get.model(adata)).set_params(programs={"first": dict(enumerate(table["weight"], start=7))})
        assert sign * np.corrcoef(again.fit_transform(adata.X)[:, 0], adata.obsm["truth"][:, 0])[0, 1] > 0.93

    @pytest.mark.parametrize("family", FAMILIES)
    def test_soft_programs_add_and_drop_genes(self, family, tmp_path):
        adata = processes(family)
        programs = {"first": genes(slice(8), slice(80, 83), slice(130, 135)), "weak": genes(slice(120, 126))}
        fit(adata, 3, programs=programs, soft_programs=True)
        adata.write(tmp_path / "fit.h5ad")
        adata = anndata.read_h5ad(tmp_path / "fit.h5ad")

        found = mf.get.programs(adata).groupby(["program", "status"])["feature"].agg(set)
        assert len(found["first", "added"] ^ set(genes(slice(8, 40)))) <= 1
        assert len(found["first", "dropped"] ^ set(genes(slice(80, 83), slice(130, 135)))) <= 1
        assert found["weak", "added"] == set(genes(slice(126, 128)))
        assert agreement(adata, "first", 0) > 0.95
        assert agreement(adata, "weak", 3) > 0.77
        # The process no longer needs a free factor.
        assert max(abs(agreement(adata, f"Factor{k}", 0)) for k in (1, 2, 3)) < 0.6

    def test_a_soft_set_without_a_process_stays_as_given(self):
        adata = processes("gaussian")
        fit(adata, 4, programs={"noise": genes(slice(130, 150))}, soft_programs=True)
        assert "added" not in set(mf.get.programs(adata)["status"])


def cell_types_and_activity(family):
    """Three cell types with 30 markers each, and an activity whose genes overlap two of them."""
    rng = np.random.default_rng(0)
    activity = (rng.random(N_CELLS) < 0.3) * rng.uniform(0.5, 1.5, N_CELLS)
    scores = np.column_stack([np.eye(3)[rng.integers(3, size=N_CELLS)], activity])
    loadings = np.zeros((N_GENES, 4))
    for cell_type in range(3):
        loadings[30 * cell_type : 30 * (cell_type + 1), cell_type] = 1.5
    loadings[np.r_[20:40, 90:110], 3] = 1.0
    adata = cells_from(scores, loadings, family, rng)
    adata.varm["truth"] = loadings
    return adata


class TestNonnegative:
    @pytest.mark.parametrize("n_factors", [4, None])
    @pytest.mark.parametrize("family", FAMILIES)
    def test_each_cell_type_and_activity_gets_its_genes(self, family, n_factors):
        adata = cell_types_and_activity(family)
        scores = fit(adata, n_factors, nonnegative=True)
        assert scores.shape[1] == 4
        loadings = mf.get.loadings(adata)
        assert loadings.min(axis=None) == 0
        assert np.all(np.diff((loadings**2).sum(axis=1)) <= 0)
        for truth, of_genes in zip(adata.obsm["truth"].T, adata.varm["truth"].T, strict=True):
            correlations = scores.corrwith(pd.Series(truth, scores.index))
            assert correlations.max() > 0.92
            top = loadings.loc[correlations.idxmax()].nlargest(np.count_nonzero(of_genes)).index
            assert set(top) == set(adata.var_names[of_genes > 0])

    def test_usage_is_zero_where_a_program_is_off_even_in_few_cells(self):
        adata = cell_types_and_activity("gaussian")
        is_first = adata.obsm["truth"][:, 0] == 1
        adata = adata[is_first | (np.arange(N_CELLS) < 150)].copy()
        fit(adata, 4, nonnegative=True)
        usage = mf.get.usages(adata)[mf.get.loadings(adata)["g0"].idxmax()]
        off, on = usage.groupby(adata.obsm["truth"][:, 0]).mean()
        assert usage.min() == 0
        assert off < 0.1 * on
        with pytest.raises(ValueError, match="before you subset"):
            mf.get.usages(adata[:100].copy())

    def test_intervals_cover_the_truth(self):
        rng = np.random.default_rng(0)
        loadings = rng.uniform(0.3, 0.7, (N_GENES, 3)) * (rng.random((N_GENES, 3)) < 0.25)
        truth = rng.normal(size=(N_CELLS, 3))
        adata = anndata.AnnData(rng.normal(truth @ loadings.T))
        mf.tl.factor(adata, 3, nonnegative=True)
        order = np.corrcoef(adata.obsm["X_factor"].T, truth.T)[:3, 3:].argmax(axis=1)
        errors = (adata.obsm["X_factor"] - stats.zscore(truth[:, order])) / np.sqrt(adata.obsm["factor_variance"])
        assert np.mean(np.abs(errors) < 1.96) == pytest.approx(0.95, abs=0.025)

    def test_a_stored_fit_is_projected_tested_and_refitted(self, tmp_path):
        adata = cell_types_and_activity("gaussian")
        query = adata.copy()
        adata.obs["is_on"] = adata.obsm["truth"][:, 3] > 0
        fit(adata, 4, nonnegative=True)
        adata.write(tmp_path / "fit.h5ad")
        adata = anndata.read_h5ad(tmp_path / "fit.h5ad")

        mf.tl.project(query, adata)
        np.testing.assert_allclose(query.obsm["X_factor"], adata.obsm["X_factor"], atol=1e-6)
        tests = mf.tl.associate(adata, "~ is_on").set_index("factor")
        activity = mf.get.loadings(adata)["g100"].idxmax()
        assert tests.loc[activity, "qvalue"] < 0.001
        assert tests["estimate"].drop(activity).abs().max() < 0.15 * tests.loc[activity, "estimate"]
        mf.tl.uncertainty(adata, progress=False)
        errors = adata.varm["factor_loadings_se"][adata.varm["factor_loadings"] > 0.3]
        assert 0.02 < np.median(errors) < 0.06  # 1 / √900, as in a regression on the true scores

    def test_surplus_programs_keep_some_genes(self):
        adata = anndata.AnnData(np.random.default_rng(0).normal(size=(20_000, 200)))
        mf.tl.factor(adata, 4, nonnegative=True)
        assert np.linalg.matrix_rank(adata.obsm["X_factor"]) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nonnegative": True, "programs": {"first": range(5)}}, "can't be combined with `programs`"),
        ({"soft_programs": True}, "needs gene sets"),
    ],
)
def test_combinations_without_a_meaning_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        mf.FactorModel(2, **options).fit(np.random.default_rng(0).normal(size=(50, 20)))
