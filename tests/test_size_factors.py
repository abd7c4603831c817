"""Depth: what can't bias it, for fitted cells and for queries, from counts and from binary values."""

import anndata
import dask.array as da
import numpy as np
import pytest
from helpers import centred, recovery
from scipy import integrate, sparse, stats

import mufactor as mf
from mufactor._data.inputs import align
from mufactor._model.families import FAMILIES, Noise
from mufactor._prepare.size_factors import Depth

N_CELLS = 400


def draw(n_genes=300, mean_count=0.5, n_markers=0, seed=0):
    """Poisson counts with two factors that leave the totals alone. A fifth of the cells have 8 times their markers."""
    rng = np.random.default_rng(seed)
    depth = rng.lognormal(0, 0.4, N_CELLS)
    scores = rng.normal(size=(N_CELLS, 2))
    is_marked = np.arange(N_CELLS) % 5 == 0
    rates = mean_count * rng.lognormal(0, 0.7, n_genes) * np.exp(scores @ rng.normal(0, 0.3, (2, n_genes)))
    rates[is_marked, :n_markers] *= 8
    adata = anndata.AnnData(rng.poisson(depth[:, None] * rates).astype(np.float32))
    adata.obs["depth"] = depth
    adata.obs["is_marked"] = is_marked
    adata.obsm["true_scores"] = scores
    return adata


def log_sizes(matrix, query=None, family="poisson"):
    """Apply the rule that `matrix` gives, without fitting any factors."""
    depth = Depth.learn(align(matrix)["X"], None, FAMILIES[family])
    cells = align(matrix if query is None else query)["X"]
    return np.log(depth.size_factors("X", cells, None, None))


def stored_log_sizes(adata):
    return np.log(adata.obsm["factor_size_factors"][:, 0])


def projected(query, reference):
    query = anndata.AnnData(query.X.copy(), var=query.var[[]])
    mf.tl.project(query, reference)
    return query


def test_size_factors_follow_the_true_depth_and_average_one():
    adata = draw()
    found = log_sizes(adata.X)
    truth = np.log(adata.obs["depth"])
    assert np.std(found - truth) < 1.05 * np.std(np.log(adata.X.sum(axis=1)) - truth)
    assert np.exp(found).mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("n_dominant", [1, 6])
@pytest.mark.parametrize("share_of_cells", [0.01, 0.3, 0.9])
@pytest.mark.parametrize("only_in_query", [False, True])
def test_dominant_genes_leave_depth_alone(n_dominant, share_of_cells, only_in_query):
    counts = draw().X
    has_them = np.arange(N_CELLS) < share_of_cells * N_CELLS
    dominated = counts.copy()
    dominated[has_them, :n_dominant] = np.random.default_rng(1).negative_binomial(
        2, 0.001, (has_them.sum(), n_dominant)
    )
    change = log_sizes(counts if only_in_query else dominated, dominated) - log_sizes(counts)
    # Each gene multiplies the plain total by 10.
    assert abs(change[has_them].mean() - change[~has_them].mean()) < 0.015 * n_dominant


@pytest.mark.parametrize("times", [3, 1000])
def test_deeper_cells_are_not_taken_for_outliers(times):
    counts = draw().X
    np.testing.assert_allclose(log_sizes(counts, times * counts), log_sizes(counts) + np.log(times), atol=0.05)


def test_storage_and_the_order_of_cells_change_nothing():
    counts = draw().X
    counts[::7, 3] = np.nan
    expected = log_sizes(counts)
    np.testing.assert_allclose(log_sizes(sparse.csr_array(counts)), expected, atol=1e-10)
    np.testing.assert_allclose(log_sizes(da.from_array(counts, chunks=(90, 200))), expected, atol=1e-10)
    np.testing.assert_allclose(log_sizes(counts[::-1])[::-1], expected, atol=1e-10)


def test_gaps_are_not_zeros():
    counts = draw(mean_count=2).X
    with_gaps = counts.copy()
    with_gaps[:100, :150] = np.nan
    assert abs(np.mean((log_sizes(with_gaps) - log_sizes(counts))[:100])) < 0.03


def test_a_small_dense_panel_gets_a_geometric_mean():
    counts = np.random.default_rng(0).poisson(np.r_[900, np.full(8, 30)], (200, 9))
    expected = np.expm1(np.log1p(counts).mean(axis=1)) / np.expm1(np.log1p(counts).mean())
    np.testing.assert_allclose(log_sizes(counts), np.log(expected), atol=1e-10)


def test_neither_the_mask_nor_recorded_totals_matter():
    adata = draw(n_genes=80)
    adata.var["highly_variable"] = np.arange(80) < 40
    adata.obs["total_counts"] = adata.X.sum(axis=1) + np.random.default_rng(1).integers(0, 1000, N_CELLS)
    mf.tl.factor(adata, 2)
    np.testing.assert_allclose(stored_log_sizes(adata), log_sizes(adata.X), atol=1e-6)

    query = adata[:, :60].copy()
    mf.tl.project(query, adata)
    np.testing.assert_allclose(stored_log_sizes(query), stored_log_sizes(projected(query, adata)))


def test_logged_size_factors_are_refused():
    adata = draw(n_genes=60)
    adata.obs["log_depth"] = np.log(adata.obs["depth"])
    with pytest.raises(ValueError, match="not positive"):
        mf.tl.factor(adata, 2, size_factor_key="log_depth")


@pytest.mark.parametrize("kind", ["genes", "panel", "peaks"])
def test_a_query_without_most_markers_keeps_its_depth_and_scores(kind, tmp_path):
    n_genes, mean_count = {"genes": (300, 0.5), "panel": (40, 30), "peaks": (400, 0.15)}[kind]
    reference = draw(n_genes, mean_count, n_markers=n_genes // 5)
    if kind == "peaks":
        reference.X = np.minimum(reference.X, 1)
    mf.tl.factor(reference, 3, likelihood="cloglog" if kind == "peaks" else "auto")
    reference.write_h5ad(tmp_path / "reference.h5ad")
    reference = anndata.read_h5ad(tmp_path / "reference.h5ad")
    np.testing.assert_allclose(
        stored_log_sizes(projected(reference, reference)), stored_log_sizes(reference), atol=1e-6
    )

    query = projected(reference[:, 3 * n_genes // 20 :], reference)
    is_marked = reference.obs["is_marked"].to_numpy()
    change = stored_log_sizes(query) - stored_log_sizes(reference)
    assert abs(change[is_marked].mean()) < 0.1
    assert abs(change[~is_marked].mean()) < 0.03
    shift = (query.obsm["X_factor"] - reference.obsm["X_factor"])[is_marked].mean(axis=0)
    # Fewer markers are less evidence, so scores that lie 2 from the mean shrink a little.
    assert np.abs(shift).max() < 0.5

    alone = projected(query[is_marked][:3], reference)
    np.testing.assert_allclose(stored_log_sizes(alone), stored_log_sizes(query)[is_marked][:3], atol=1e-6)


class TestBinaryValues:
    def peaks(self, seed=0, n_peaks=300):
        """Counts cut to 0 and 1. Half of the cells are three times as deep, and otherwise alike."""
        rng = np.random.default_rng(seed)
        scores = rng.normal(size=(1000, 2))
        is_deep = np.arange(1000) % 2 == 1
        depth = rng.lognormal(0, 0.3, 1000) * np.where(is_deep, 3, 1)
        rates = np.exp(rng.normal(-2, 1, n_peaks) + scores @ rng.normal(0.2, 0.35, (2, n_peaks)))
        is_open = rng.poisson(depth[:, None] * rates) > 0
        adata = anndata.AnnData(sparse.csr_matrix(is_open, dtype=np.float32), obs={"depth": depth, "is_deep": is_deep})
        adata.obsm["true_scores"] = scores
        return adata

    @pytest.mark.parametrize("options", [{"likelihood": "cloglog"}, {"size_factor_key": "depth"}])
    def test_depth_is_no_effect(self, options):
        adata = self.peaks()
        mf.tl.factor(adata, 2, **options)
        assert set(adata.uns["factor"]["params"]["likelihood"].values()) == {"cloglog"}
        scores = adata.obsm["X_factor"]
        truth = centred(adata.obsm["true_scores"])
        errors = centred(scores) - truth @ np.linalg.lstsq(truth, centred(scores))[0]
        is_deep = adata.obs["is_deep"].to_numpy()
        assert np.abs(errors[is_deep].mean(axis=0) - errors[~is_deep].mean(axis=0)).max() < 0.1
        assert recovery(scores, truth) > 0.75

    def test_depth_is_found_though_detections_saturate(self):
        adata = self.peaks()
        is_deep = adata.obs["is_deep"].to_numpy()

        def error_in_log_ratio(family):
            errors = log_sizes(adata.X, family=family) - np.log(adata.obs["depth"].to_numpy())
            return errors[is_deep].mean() - errors[~is_deep].mean()

        assert abs(error_in_log_ratio("cloglog")) < 0.08
        assert error_in_log_ratio("bernoulli") < -0.2

    def test_items_keep_the_logit_and_their_general_factor(self):
        rng = np.random.default_rng(0)
        ability = rng.normal(size=(500, 1))
        adata = anndata.AnnData((rng.logistic(size=(500, 40)) < ability + rng.normal(size=40)).astype(np.float32))
        mf.tl.factor(adata, 1)
        assert set(adata.uns["factor"]["params"]["likelihood"].values()) == {"bernoulli"}
        assert recovery(adata.obsm["X_factor"], ability) > 0.8

    def test_many_features_without_depth_get_the_logit(self):
        adata = self.peaks()[:200].copy()
        mf.tl.factor(adata, 1, size_factor_key=False)
        assert set(adata.uns["factor"]["params"]["likelihood"].values()) == {"bernoulli"}

    @pytest.mark.parametrize("mean", [-8.0, -2.0, 0.0, 1.5])
    @pytest.mark.parametrize("variance", [0.02, 0.3, 2.0])
    def test_expectations_agree_with_quadrature(self, mean, variance):
        def expectation(function):
            sd = np.sqrt(variance)
            return integrate.quad(lambda x: function(mean + sd * x) * stats.norm.pdf(x), -10, 10)[0]

        family = FAMILIES["cloglog"]()
        noise = Noise(np.ones(2), np.ones(2))
        means = np.full((1, 2), mean)
        variances = np.full((1, 2), variance)
        chance = expectation(lambda eta: -np.expm1(-np.exp(eta)))
        found_mean, found_variance = family.moments(means, variances, noise)
        np.testing.assert_allclose(found_mean, chance, rtol=0.005)
        np.testing.assert_allclose(found_variance, chance * (1 - chance), rtol=0.02)

        of_zero, of_one = family.sites(np.array([[0.0, 1.0]]), means, variances, noise).objective
        assert of_zero == pytest.approx(expectation(lambda eta: -np.exp(eta)))
        exact = expectation(lambda eta: np.log(-np.expm1(-np.exp(eta))))
        assert of_one == pytest.approx(exact, abs=0.01 * variance**2)
