"""The same values give the same fit, whatever holds them."""

import tracemalloc

import anndata
import dask.array as da
import h5py
import mudata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import mufactor as mf
from mufactor._data import blocks, strips

pytestmark = pytest.mark.filterwarnings(
    "ignore:Variable names are not unique",
    "ignore:var_names are not unique",
    "ignore:Cannot join columns",
    "ignore:Duplicated var_names",
)
GENES = "Gene Expression"
ANTIBODIES = "Antibody Capture"


def simulated(n_features=20, **options):
    mdata = mf.datasets.simulate(200, {"rna": n_features}, n_factors=2, n_donors=4, **options)
    return anndata.AnnData(mdata["rna"].X, obs=mdata.obs[["donor"]].copy(), var=mdata["rna"].var[[]])


def fitted(data, **options):
    mf.tl.factor(data, 2, donor_key="donor", **options)
    return data


def assert_same_scores(first, second, atol=1e-4):
    np.testing.assert_allclose(first.obsm["X_factor"], second.obsm["X_factor"], atol=atol)


@pytest.fixture(scope="module")
def apart():
    """Counts of genes and logged antibodies, two of which have the names of genes."""
    likelihood = {"rna": "poisson", "adt": "gaussian"}
    mdata = mf.datasets.simulate(200, {"rna": 30, "adt": 8}, n_factors=2, n_donors=4, likelihood=likelihood)
    names = {"rna": mdata["rna"].var_names, "adt": [*mdata["rna"].var_names[:2], *mdata["adt"].var_names[2:]]}
    parts = {}
    for name, feature_type in (("rna", GENES), ("adt", ANTIBODIES)):
        var = pd.DataFrame({"feature_types": feature_type}, index=names[name])
        values = sparse.csr_matrix(mdata[name].X, dtype=float)
        parts[name] = anndata.AnnData(values, obs=mdata.obs[["donor"]].copy(), var=var)
    return fitted(mudata.MuData(parts))


def joined(apart):
    """One matrix, with the antibodies among the genes."""
    parts = [apart["rna"][:, :10], apart["adt"], apart["rna"][:, 10:]]
    var = pd.concat([part.var[["feature_types"]] for part in parts])
    return anndata.AnnData(sparse.hstack([part.X for part in parts], format="csr"), apart["rna"].obs[["donor"]], var)


def test_assays_in_one_matrix_are_modalities(apart, tmp_path):
    fitted(joined(apart)).write_h5ad(tmp_path / "fit.h5ad")
    adata = anndata.read_h5ad(tmp_path / "fit.h5ad")
    assert_same_scores(adata, apart)
    assert adata.uns["factor"]["params"]["likelihood"][ANTIBODIES] == "gaussian"
    np.testing.assert_allclose(adata.varm["factor_loadings"][10:18], apart["adt"].varm["factor_loadings"], atol=1e-4)
    of_each = [mf.tl.impute(apart, name, keep_observed=False).X for name in ("adt", "rna")]
    np.testing.assert_allclose(mf.tl.impute(adata, keep_observed=False).X, np.hstack(of_each), atol=1e-3)
    reordered = adata[:, ::-1].copy()
    for assay, name in ((GENES, "rna"), (ANTIBODIES, "adt")):
        expected = mf.get.residuals(apart, name, kind="fitted")
        pd.testing.assert_frame_equal(mf.get.residuals(reordered, assay, kind="fitted"), expected, atol=1e-3)


def test_queries_find_their_assays_in_either_container(apart):
    reference = fitted(joined(apart))
    for query, onto in ((joined(apart), apart), (joined(apart), reference), (apart.copy(), reference)):
        mf.tl.project(query, onto, same_donors=True, key_added="again")
        np.testing.assert_allclose(query.obsm["X_again"], apart.obsm["X_factor"], atol=0.02)
    genes = anndata.AnnData(apart["rna"].X, apart["rna"].obs[["donor"]], apart["rna"].var[[]])
    mf.tl.project(genes, reference)
    assert genes.obsm["factor_observed"].any(axis=0).tolist() == [False, True]
    untyped = joined(apart)
    del untyped.var["feature_types"]
    with pytest.raises(ValueError, match="more than one modality"):
        mf.tl.project(untyped, reference)


def test_assays_can_be_chosen_masked_or_kept_together(apart):
    alone = fitted(anndata.AnnData(apart["adt"].X, apart["adt"].obs[["donor"]]))
    is_antibody = (joined(apart).var["feature_types"] == ANTIBODIES).to_numpy()
    for options in ({"modalities": ANTIBODIES}, {"mask_var": is_antibody}):
        adata = fitted(joined(apart), **options)
        assert_same_scores(adata, alone)
        assert adata.var["factor_used"].tolist() == is_antibody.tolist()
    together = fitted(joined(apart), assay_key=None, likelihood="gaussian")
    assert together.uns["factor"]["params"]["modalities"].tolist() == ["X"]
    gappy = joined(apart)
    gappy.var["feature_types"] = [None, *gappy.var["feature_types"].iloc[1:]]
    with pytest.raises(ValueError, match="assay_key=None"):
        fitted(gappy)


def test_positions_count_the_rows_of_var():
    adata = simulated()
    adata.var["feature_types"] = [GENES] * 14 + [ANTIBODIES] * 6
    adata.raw = adata[:, ::-1].copy()
    for use_raw in (False, True):
        mf.tl.factor(adata, 1, programs={"first": range(5)}, use_raw=use_raw)
        assert np.flatnonzero(adata.varm["factor_loadings"][:, 0]).tolist() == list(range(5))


def test_a_modality_of_a_mudata_may_hold_several_assays(apart):
    mdata = fitted(mudata.MuData({"cite": joined(apart)}), likelihood={f"cite ({GENES})": "negative_binomial"})
    assert_same_scores(mdata, apart)
    query = mudata.MuData({"cite": joined(apart)[:, 18:].copy()})
    mf.tl.project(query, mdata)
    assert query.obsm["factor_observed"].any(axis=0).tolist() == [False, True]


def test_raw_is_matched_by_name_and_read_again():
    counts = simulated(40, likelihood="poisson", mean_count=3)
    kept = counts.var_names[::-2]
    tidy = fitted(counts.copy(), mask_var=counts.var_names.isin(kept))
    counts.raw = counts.copy()
    adata = counts[:, kept].copy()
    adata.X = np.log1p(adata.X.toarray())
    query = adata.copy()
    assert_same_scores(fitted(adata, use_raw=True), tidy)
    np.testing.assert_allclose(adata.varm["factor_loadings"], tidy[:, kept].varm["factor_loadings"], atol=1e-4)

    mf.tl.project(query, adata, same_donors=True)
    assert_same_scores(query, tidy, atol=0.02)
    np.testing.assert_array_equal(mf.tl.impute(query).X, mf.tl.impute(tidy).X)
    adata.var_names = "new " + adata.var_names
    np.testing.assert_allclose(mf.get.residuals(adata), mf.get.residuals(tidy), atol=1e-3)
    with pytest.raises(ValueError, match=r"`use_raw` matches features by name.*'new rna40'"):
        fitted(adata, use_raw=True)
    adata.raw = None
    with pytest.raises(ValueError, match=r"`\.raw`, which is gone"):
        mf.get.residuals(adata)
    with pytest.raises(ValueError, match=r"no `\.raw`"):
        fitted(adata, use_raw=True)


def test_a_query_s_raw_is_found_by_its_symbols():
    reference = fitted(simulated())
    query = simulated()[:, ::-1].copy()
    query.var = pd.DataFrame({"symbol": query.var_names.to_numpy()}, index=[f"id{i}" for i in range(20)])
    query.raw = query.copy()
    query.X = np.zeros(query.shape)
    mf.tl.project(query, reference, use_raw=True, gene_symbols="symbol", same_donors=True)
    np.testing.assert_allclose(mf.get.residuals(query), mf.get.residuals(reference), atol=1e-4)


def test_a_lazily_read_object_is_fitted_and_its_fit_is_read(tmp_path):
    tidy = fitted(simulated())
    tidy.obs["age"] = tidy.obs["donor"].cat.codes * 10.5
    mf.tl.associate(tidy, "~ age")
    tidy.write_h5ad(tmp_path / "fit.h5ad")
    lazy = anndata.experimental.read_lazy(tmp_path / "fit.h5ad")
    pd.testing.assert_frame_equal(mf.get.residuals(lazy), mf.get.residuals(tidy), atol=1e-4, check_index_type=False)
    np.testing.assert_allclose(mf.get.associations(lazy)["estimate"], mf.get.associations(tidy)["estimate"])
    with pytest.raises(KeyError, match="donors"):
        mf.tl.factor(lazy, 2, donor_key="donors")
    assert not isinstance(lazy.var, pd.DataFrame)
    mf.tl.factor(lazy, 1, key_added="other")
    pd.testing.assert_frame_equal(mf.get.scores(lazy), mf.get.scores(tidy), check_index_type=False)
    assert_same_scores(fitted(lazy), tidy)
    assert isinstance(lazy.X, da.Array) and "associations" not in lazy.uns["factor"]


@pytest.mark.parametrize("in_dask", [False, True])
def test_a_layer_stored_by_columns_is_never_whole_in_memory(monkeypatch, tmp_path, in_dask):
    monkeypatch.setattr(strips, "STRIP_ENTRIES", 40_000)
    monkeypatch.setattr(blocks, "MOST_BLOCK_CELLS", 300)
    monkeypatch.setattr(blocks, "CACHED_ENTRIES", 0)
    rng = np.random.default_rng(0)
    values = sparse.csc_matrix(np.maximum(rng.normal(size=(3000, 1)) + rng.normal(1, 1, size=(3000, 200)), 0))
    mask = np.arange(200) % 20 == 0
    tidy = mf.tl.factor(anndata.AnnData(values), 1, mask_var=mask, copy=True)
    with h5py.File(tmp_path / "layer.h5", "w") as file:
        anndata.io.write_elem(file, "layer", values)
    with h5py.File(tmp_path / "layer.h5") as file:
        lazily = anndata.experimental.read_elem_lazy(file["layer"], chunks=(3000, 20))
        adata = anndata.AnnData(obs=tidy.obs, var=tidy.var[[]])
        adata.layers["logs"] = lazily if in_dask else anndata.io.sparse_dataset(file["layer"])
        mf.tl.factor(adata, 1, layer="logs", mask_var=mask)  # Imports and compiling aren't to be counted.
        tracemalloc.start()
        mf.tl.factor(adata, 1, layer="logs", mask_var=mask)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert_same_scores(adata, tidy)
    assert peak < 0.8 * (values.data.nbytes + values.indices.nbytes)


def test_masked_entries_are_missing():
    tidy = simulated()
    is_gap = np.random.default_rng(0).random(tidy.shape) < 0.1
    masked = np.ma.masked_array(np.where(is_gap, np.inf, tidy.X), is_gap)
    tidy.X = np.where(is_gap, np.nan, tidy.X)
    expected = fitted(tidy).obsm["X_factor"]
    for X in (masked, {"rna": masked}, da.from_array(masked, chunks=(100, 10), asarray=False)):
        np.testing.assert_allclose(mf.FactorModel(2).fit_transform(X, groups=tidy.obs["donor"]), expected, atol=1e-3)
    adata = anndata.AnnData(masked, obs=tidy.obs)
    with pytest.raises(ValueError, match="filled"):
        fitted(adata[:100])
    np.testing.assert_array_equal(mf.tl.impute(fitted(adata)).layers["imputed"], is_gap)


def test_series_of_features_go_by_name():
    adata = simulated()
    limits = pd.Series(np.quantile(adata.X, 0.1, axis=0), adata.var_names)
    mask = pd.Series(np.arange(20) < 15, adata.var_names)
    tidy = fitted(adata.copy(), mask_var=mask.to_numpy(), likelihood=mf.Censored(limits.to_numpy()))
    assert_same_scores(fitted(adata, mask_var=mask[::-1], likelihood=mf.Censored(limits.sort_values())), tidy)
    model = mf.FactorModel(2, likelihood=mf.Censored(limits.sort_values()))
    scores = model.fit_transform(adata.to_df().loc[:, mask], groups=adata.obs["donor"])
    np.testing.assert_allclose(scores, tidy.obsm["X_factor"], atol=1e-4)
    assert fitted(adata, mask_var=mask[mask]).var["factor_used"].tolist() == mask.tolist()
    with pytest.raises(ValueError, match="`mask_var` of 'X' is labelled 'other"):
        fitted(adata, mask_var=mask.add_prefix("other"))
    with pytest.raises(ValueError, match="numbered out of order"):
        fitted(adata, mask_var=mask.reset_index(drop=True).sort_values())
    assert mf.get.residuals(adata, features=mask[::-1]).columns.tolist() == adata.var_names[14::-1].tolist()
    mf.tl.factor(adata, 1, programs={"flagged": ~mask[::-1]})
    assert (adata.varm["factor_loadings"][:, 0] != 0).tolist() == (~mask).tolist()


def test_series_of_cells_go_by_name():
    adata = simulated()
    table = adata.to_df()
    obs = adata.obs.assign(age=np.linspace(0, 1, 200))
    shuffled = obs.sample(frac=1, random_state=0)
    parts = {"a": table.iloc[:, :10], "b": table.iloc[:, 10:]}
    model = mf.FactorModel(2, covariates="~ age")
    expected = model.fit_transform(parts, groups=obs["donor"].to_numpy(), obs=obs)
    parts["b"] = parts["b"][::-1]
    np.testing.assert_allclose(model.fit_transform(parts, groups=shuffled["donor"], obs=shuffled), expected, atol=1e-5)
    np.testing.assert_allclose(model.transform(parts, groups=shuffled["donor"], obs=shuffled), expected, atol=1e-4)
    with pytest.raises(ValueError, match="`groups` is labelled differently"):
        model.fit(table, groups=obs["donor"].add_prefix("other"), obs=obs)
    with pytest.raises(ValueError, match="different orders"):
        model.fit(table.to_numpy(), groups=obs["donor"], obs=shuffled)


def test_embeddings_are_carried_whatever_their_names():
    adata = fitted(simulated())
    points = np.arange(400.0).reshape(200, 2)
    adata.obsm["umap"] = points
    adata.obsm["spatial"] = pd.DataFrame(points, index=adata.obs_names)
    carried = mf.get.scores(adata, as_anndata=True).obsm
    assert set(carried) == {"X_factor", "X_factor_scaled", "umap", "spatial"}
    np.testing.assert_array_equal(carried["spatial"], points)


def test_units_and_origins_do_not_matter():
    adata = simulated()
    values = adata.X.astype(float)
    tidy = fitted(adata.copy())
    for changed in (values * 1e40, values * 1e-40, sparse.csr_matrix(values + 1e8 * (np.arange(20) % 2))):
        assert_same_scores(fitted(anndata.AnnData(changed, obs=adata.obs), likelihood="gaussian"), tidy)
    values[0, 0] = np.nan
    with_gap = [fitted(anndata.AnnData(values * factor, obs=adata.obs), likelihood="gaussian") for factor in (1, 1e40)]
    assert_same_scores(*with_gap)
    for factor in (1e200, 1e-200):
        with pytest.raises(ValueError, match="too large or too small"):
            fitted(anndata.AnnData(values * factor, obs=adata.obs))
