"""A query that was prepared differently is refused, and one that merely holds other cells is not."""

import anndata
import helpers
import numpy as np
import pytest
import scanpy as sc
from scipy import sparse
from sklearn.model_selection import KFold, LeaveOneOut

import mufactor as mf
from mufactor._data.inputs import align
from mufactor._data.normalisation import Probe
from mufactor._prepare.size_factors import sums

N_KEPT = 60


@pytest.fixture(scope="module")
def counts():
    options = {"n_factors": 3, "n_donors": 6, "likelihood": "negative_binomial", "mean_count": 1.5, "effect": 2}
    mdata = mf.datasets.simulate(600, {"rna": 200}, **options)
    return anndata.AnnData(mdata["rna"].X.astype(np.float32), obs=mdata.obs[["donor", "condition"]].copy())


def prepared(counts, target_sum=1e4, base=None, cut_first=False):
    adata = (counts[:, :N_KEPT] if cut_first else counts).copy()
    if target_sum != "none":
        sc.pp.normalize_total(adata, target_sum=target_sum)
    if base != "none":
        sc.pp.log1p(adata, base=base)
    return adata[:, :N_KEPT].copy()


def scaled(adata, **options):
    adata = anndata.AnnData(adata.X.toarray(), obs=adata.obs.copy())
    sc.pp.scale(adata, **options)
    return adata


def treated(adata):
    return adata[adata.obs["condition"] == "treated"].copy()


def fitted(adata):
    mf.tl.factor(adata, 3, donor_key="donor")
    return adata


def renamed(adata):
    adata.obs_names = "query " + adata.obs_names
    return adata


@pytest.fixture(scope="module")
def reference(counts):
    return fitted(prepared(counts))


@pytest.mark.parametrize("target_sum", [1.0, 731.5, 1e4, 1e6])
@pytest.mark.parametrize("base", [None, 2, "none"])
def test_the_target_sum_is_found_after_genes_were_cut(counts, target_sum, base):
    rows = Probe.sample(align(prepared(counts, target_sum, base).X)["X"])
    assert rows.log_base == {None: np.e, 2: 2, "none": 1}[base]
    assert rows.target_sum == pytest.approx(target_sum, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "n_cells", "cause"),
    [
        ({"target_sum": 8000}, 300, "target_sum=10000.*sum to 8000"),
        ({"target_sum": None}, 2, "another `target_sum`"),
        ({"target_sum": 1000}, 8, "another `target_sum`"),
        ({"target_sum": "none"}, 5, "logged as they are"),
        ({"target_sum": "none", "base": "none"}, 1, "whole numbers"),
        ({"base": 2}, 1, "base 2"),
        ({"cut_first": True}, 300, "normalised over other genes"),
    ],
)
def test_another_normalisation_is_refused(counts, reference, options, n_cells, cause):
    query = prepared(treated(counts), **options)[:n_cells].copy()
    with pytest.raises(ValueError, match=cause):
        mf.tl.project(query, reference)
    assert "X_factor" not in query.obsm


def test_another_target_sum_is_refused_where_counts_are_fractional(counts):
    corrected = counts.copy()
    corrected.X.data *= np.random.default_rng(0).uniform(0.8, 1, corrected.X.nnz).astype(np.float32)
    reference = fitted(prepared(corrected))
    mf.tl.project(renamed(prepared(treated(corrected)))[:, 10:].copy(), reference)
    with pytest.raises(ValueError, match=r"has 0\.\d+ times the fitted values.*`target_sum`"):
        mf.tl.project(prepared(treated(corrected), target_sum=1000), reference)


def test_a_reference_that_was_cut_first_refuses_a_query_that_was_not(counts):
    with pytest.raises(ValueError, match="normalised over other genes"):
        mf.tl.project(prepared(treated(counts)), fitted(prepared(counts, cut_first=True)))


def test_a_query_scaled_on_its_own_is_refused(reference):
    jointly = fitted(scaled(reference, max_value=10))
    on_its_own = scaled(treated(reference), max_value=10)
    for query in (on_its_own, on_its_own[:10].copy(), treated(reference)):
        with pytest.raises(ValueError, match="scaled"):
            mf.tl.project(query, jointly, key_added="query")
    with pytest.raises(ValueError, match="scaled on its own"):
        mf.tl.project(on_its_own, reference)


def test_dense_values_centred_on_their_own_are_refused():
    adata = mf.datasets.simulate(400, {"rna": 30}, n_factors=3)["rna"].copy()
    adata.X = helpers.centred(adata.X)
    mf.tl.factor(adata, 3)
    query = adata[adata.obsm["X_factor"][:, 0] > 0].copy()
    mf.tl.project(query, adata)
    mf.tl.project(adata[:, :20].copy(), adata)
    query.X = helpers.centred(query.X)
    with pytest.raises(ValueError, match="centred or scaled on its own"):
        mf.tl.project(query, adata)


@pytest.mark.parametrize("scale", [False, True])
def test_extreme_cells_of_the_reference_project_with_any_genes(counts, scale):
    reference = fitted(scaled(prepared(counts)) if scale else prepared(counts))
    order = np.argsort(reference.obsm["X_factor"][:, 0])
    for cells in (order[:1], order[-3:], order[:20], order[-60:]):
        query = renamed(reference[cells].copy())
        mf.tl.project(query, reference, same_donors=True)
        np.testing.assert_allclose(query.obsm["X_factor"], reference.obsm["X_factor"][cells], atol=1e-3)
        mf.tl.project(query[:, 10:].copy(), reference)


def test_levels_below_the_reference_s_lowest_are_no_sign_of_scaling():
    values = mf.datasets.simulate(400, {"cnv": 30}, n_factors=3)["cnv"].X
    levels = np.rint(helpers.centred(values) / values.std(axis=0))
    reference = anndata.AnnData(np.clip(levels[:200], -1, 2))
    mf.tl.factor(reference, 3)
    query = renamed(anndata.AnnData(np.clip(levels[200:], -2, 2)))
    mf.tl.project(query, reference)
    assert query.obsm["X_factor"].std() == pytest.approx(reference.obsm["X_factor"].std(), rel=0.25)


def test_an_outlier_of_the_reference_projects():
    adata = mf.datasets.simulate(3000, {"rna": 30}, n_factors=3)["rna"].copy()
    adata.X[0] += np.random.default_rng(0).normal(0, 8, 30) * adata.X.std(axis=0)
    mf.tl.factor(adata, 3)
    query = renamed(adata[:1].copy())
    mf.tl.project(query, adata)
    np.testing.assert_allclose(query.obsm["X_factor"], adata.obsm["X_factor"][:1], atol=1e-3)
    query.X = query.X + 0.01
    with pytest.raises(ValueError, match="far outside"):
        mf.tl.project(query, adata)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda counts: prepared(counts, "none", "none").X, "whole numbers"),
        (lambda counts: prepared(counts, target_sum=8000).X, "sum to 8000"),
        (lambda counts: prepared(counts, base=2).X, "base 2"),
        (lambda counts: scaled(prepared(counts)).X, "scaled on its own"),
        (lambda counts: 100 * prepared(counts).X, "far outside"),
    ],
)
def test_the_estimator_refuses_the_same(counts, reference, make, cause):
    query = make(treated(counts))
    donors = treated(counts).obs["donor"].to_numpy()
    for model in (mf.FactorModel(3).fit(reference.X), mf.get.model(reference)):
        for method in (model.transform, model.score_variances, model.score):
            with pytest.raises(ValueError, match=f"{cause}.*check_values=False"):
                method(query, groups=donors)
        assert model.set_params(check_values=False).transform(query, groups=donors).shape == (len(donors), 3)


def test_the_estimator_takes_its_own_cells_and_held_out_ones(reference):
    values = mf.datasets.simulate(3000, {"rna": 30}, n_factors=3)["rna"].X
    values[0] += np.random.default_rng(0).normal(0, 8, 30) * values.std(axis=0)
    model = mf.FactorModel(3)
    scores = model.fit_transform(values)
    np.testing.assert_allclose(model.transform(values[:1]), scores[:1], atol=1e-3)
    with pytest.raises(ValueError, match="far outside"):
        model.transform(values[:1] + 0.01)

    for X, folds in ((reference.X, KFold(3)), (scaled(reference).X, KFold(3)), (values[1:9], LeaveOneOut())):
        checked, unchecked = (
            [mf.FactorModel(3, check_values=check).fit(X[fit]).transform(X[held]) for fit, held in folds.split(X)]
            for check in (True, False)
        )
        np.testing.assert_array_equal(np.vstack(checked), np.vstack(unchecked))


def test_dense_logs_to_another_base_are_refused():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(200, 2))
    loadings = np.vstack([np.ones(40), rng.normal(size=40)])
    values = np.linspace(4, 12, 40) + scores @ loadings + rng.normal(size=(200, 40))
    model = mf.FactorModel(2).fit(values[:100])
    with pytest.raises(ValueError, match=r"0\.(69|7|68|71) times the fitted means"):
        model.transform(values[100:] * np.log(2))
    shifts = model.transform(values[100:] - 3) - model.transform(values[100:])
    assert np.linalg.norm(shifts, axis=1) == pytest.approx(3, rel=0.2)


def test_a_binarised_query_is_refused(counts):
    model = mf.FactorModel(1).fit(counts.X[:200, :30])
    with pytest.raises(ValueError, match="only 0 and 1"):
        model.transform(counts.X[200:, :30] > 0)


def test_a_query_without_nan_is_not_summed_by_feature(monkeypatch, counts):
    reference = fitted(counts[::3, :40].copy())
    n_rows = []
    original = sums._sum_columns

    def counting(data, indices, indptr, n_columns):
        n_rows.append(len(indptr) - 1)
        return original(data, indices, indptr, n_columns)

    monkeypatch.setattr(sums, "_sum_columns", counting)
    mf.tl.project(counts[1::3, :40].copy(), reference)
    assert sum(n_rows) == 1
    logged = counts[1::3, :40].copy()
    logged.X = sparse.csr_matrix(logged.X.log1p())
    with pytest.raises(ValueError, match="fractional"):
        mf.tl.project(logged, reference)
