"""The main job, with defaults, on real data."""

import anndata
import helpers
import mudata
import numpy as np
import pytest
import scanpy as sc
from sklearn.neighbors import NearestNeighbors

import mufactor as mf

pytestmark = pytest.mark.filterwarnings("ignore:.*(not unique|intersecting|[Dd]uplicated):UserWarning")


def neighbour_agreement(data, labels):
    neighbours = NearestNeighbors(n_neighbors=15).fit(data.obsm["X_factor_scaled"]).kneighbors(return_distance=False)
    labels = np.asarray(labels)
    return (labels[neighbours] == labels[:, None]).mean()


def cells_carrying(scores):
    """How many cells hold half of each factor's sum of squares."""
    squares = np.sort(helpers.centred(scores) ** 2, axis=0)[::-1]
    return (squares.cumsum(axis=0) < squares.sum(axis=0) / 2).sum(axis=0) + 1


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::ImportWarning")
def test_kang_through_umap_and_back_from_disk(shared, tmp_path):
    adata = helpers.read_kang(shared)
    mf.tl.factor(adata, 15, donor_key="donor")
    loadings = mf.get.loadings(adata)
    assert {"ISG15", "IFIT3"} <= set(loadings.loc["Factor1"].nlargest(10).index)
    # A few droplets hold red cells. They get one factor, and stay out of the others.
    red_cell_factor = loadings["HBA1"].idxmax()
    assert set(loadings.loc[red_cell_factor].nlargest(3).index) == {"HBA1", "HBA2", "HBB"}
    assert loadings.drop(red_cell_factor)[["HBA1", "HBA2", "HBB"]].abs().max(axis=None) < 0.1
    assert cells_carrying(adata.obsm["X_factor"]).min() >= 5
    assert neighbour_agreement(adata, adata.obs["condition"]) > 0.97
    sc.pp.neighbors(adata, use_rep="X_factor_scaled")
    sc.tl.umap(adata, maxiter=20)
    adata.write_h5ad(tmp_path / "kang.h5ad")
    again = anndata.read_h5ad(tmp_path / "kang.h5ad")
    np.testing.assert_allclose(
        mf.get.model(again).transform(again.X, groups=again.obs["donor"]), adata.obsm["X_factor"], atol=1e-8
    )
    assert mf.get.scores(again, as_anndata=True).obsm["X_umap"].shape == (adata.n_obs, 2)


@pytest.mark.parametrize(
    ("read", "label", "least"), [(helpers.read_neurips, "cell_type", 0.45), (helpers.read_tcga, "condition", 0.7)]
)
def test_multimodal_data(shared, tmp_path, read, label, least):
    mdata = read(shared)
    mf.tl.factor(mdata, donor_key="donor")
    assert neighbour_agreement(mdata, mdata.obs[label]) > least
    mf.tl.factor(mdata, 10, donor_key="donor")
    mdata.write(tmp_path / "fit.h5mu")
    residuals = mf.get.residuals(mudata.read_h5mu(tmp_path / "fit.h5mu"))
    # Each feature's ten loadings were fitted to these same cells.
    assert np.nanstd(residuals) == pytest.approx(np.sqrt(1 - 10 / mdata.n_obs), abs=0.01)


@pytest.mark.parametrize("read", [helpers.read_kang, helpers.read_zhao, helpers.read_neurips])
def test_raw_counts_converge_and_no_leading_factor_is_depth(shared, read):
    data = read(shared)
    mf.tl.factor(data, donor_key="donor", layer="counts")
    assert data.uns["factor"]["converged"] and set(data.uns["factor"]["params"]["likelihood"].values()) == {
        "negative_binomial"
    }
    correlations = np.corrcoef(data.obsm["X_factor"][:, :5].T, np.log(data.obsm["factor_size_factors"]).T)[:5, 5:]
    assert np.abs(correlations).max() < 0.7


@pytest.mark.parametrize("size_factor_key", [None, "ADTseqDepth"])
def test_cd3_separates_t_from_nk_cells(shared, size_factor_key):
    adata = helpers.read_hao(shared)[::20].copy()
    mf.tl.factor(adata, donor_key="donor", size_factor_key=size_factor_key)
    fitted = mf.tl.impute(adata, features=["CD3"], keep_observed=False).X[:, 0]
    is_t, is_nk = adata.obs["cell_type"].isin(["CD4 T", "CD8 T"]), adata.obs["cell_type"] == "NK"
    assert np.median(fitted[is_t]) > 4 * np.median(fitted[is_nk])
    at_equal_depth = fitted / adata.obsm["factor_size_factors"][:, 0]
    assert np.median(at_equal_depth[is_t]) > 2.5 * np.median(at_equal_depth[is_nk])


@pytest.mark.parametrize("read", [helpers.read_kang, helpers.read_zhao])
def test_normalised_counts_without_a_log_are_ambiguous(shared, read):
    adata = read(shared)
    adata.X = adata.X.expm1()
    with pytest.raises(ValueError, match="too skewed"):
        mf.tl.factor(adata)
    with pytest.raises(ValueError, match="too skewed"):
        mf.tl.factor(adata, mask_var=None)
    with pytest.raises(ValueError, match="too skewed"):
        mf.FactorModel().fit(0.97 * adata.layers["counts"])


def test_imputed_counts_have_the_right_mean(shared):
    mdata = helpers.read_neurips(shared)
    truth = mdata["rna"][::3].to_df("counts")
    mdata.mod["rna"] = mdata["rna"][~mdata["rna"].obs_names.isin(truth.index)].copy()
    mf.tl.factor(mdata, donor_key="donor", layer="counts")
    imputed = mf.tl.impute(mdata, "rna")[truth.index].to_df()
    ratios = (imputed.sum() + 5) / (truth[imputed.columns].sum() + 5)
    assert ratios.between(1 / 2, 2).mean() > 0.95 and ratios.max() < 8


def test_held_out_protein_is_imputed_better_than_by_its_mean(shared):
    """Tumours have far more structure than ten factors, and the model's own extrapolation is worse than the mean."""
    mdata = helpers.read_tcga(shared)
    truth = mdata["protein"].to_df().iloc[::4]
    mdata.mod["protein"] = mdata["protein"][~mdata["protein"].obs_names.isin(truth.index)].copy()
    mf.tl.factor(mdata)
    imputed = mf.tl.impute(mdata, "protein")[truth.index]
    errors = truth.to_numpy() - imputed.X
    assert (errors**2).sum() < 0.9 * ((truth.to_numpy() - mdata["protein"].X.mean(axis=0)) ** 2).sum()
    assert np.mean(np.abs(errors) < 1.96 * np.sqrt(imputed.layers["variance"])) > 0.88


def test_a_query_normalised_in_another_way_is_refused(shared):
    reference = helpers.read_zhao(shared)[::5].copy()
    mf.tl.factor(reference, 5, donor_key="donor")
    query = anndata.AnnData(reference.layers["counts"].astype(np.float32), obs=reference.obs, var=reference.var[[]])
    sc.pp.normalize_total(query, target_sum=1e4)
    with pytest.raises(ValueError, match="far outside"):
        mf.tl.project(query, reference)
    sc.pp.log1p(query)
    with pytest.raises(ValueError, match=r"target_sum=\d+.*sum to 10000"):
        mf.tl.project(query, reference)


@pytest.mark.parametrize("rng", [0, 1])
def test_counts_that_span_many_orders_of_magnitude_converge(shared, rng):
    adata = anndata.read_h5ad(shared / "data" / "farmm.h5ad")
    mf.tl.factor(adata, 10, donor_key="donor", rng=rng)
    assert adata.uns["factor"]["converged"]
