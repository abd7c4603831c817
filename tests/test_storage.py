from pathlib import Path

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest

import mufactor as mf

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr")


def test_slots():
    mdata = mf.datasets.simulate(300, {"rna": 40, "adt": 8}, n_factors=2, n_donors=4, missing=0.2)
    mf.tl.factor(mdata, 2, donor_key="donor")
    for slot in ("X_factor", "factor_variance", "X_factor_scaled"):
        assert type(mdata.obsm[slot]) is np.ndarray and mdata.obsm[slot].shape == (300, 2)
    for slot, width in (("factor_loadings", 2), ("factor_donor_effects", 4)):
        np.testing.assert_array_equal(mdata.varm[slot], np.vstack([mdata["rna"].varm[slot], mdata["adt"].varm[slot]]))
        assert mdata.varm[slot].shape == (48, width)
    for column in ("factor_psi", "factor_donor_var", "factor_mean", "factor_used"):
        np.testing.assert_array_equal(mdata.var[column], np.r_[mdata["rna"].var[column], mdata["adt"].var[column]])
    record = mdata.uns["factor"]
    assert list(record["donors"]) == ["donor1", "donor2", "donor3", "donor4"] and record["converged"]
    assert record["params"]["donor_key"] == "donor" and record["params"]["n_factors"] == 2
    np.testing.assert_allclose(record["factor_covariance"], np.eye(2), atol=1e-3)

    standardised, scores = mf.get.loadings(mdata).to_numpy(), mdata.obsm["X_factor"]
    np.testing.assert_allclose(
        mdata.obsm["X_factor_scaled"] @ mdata.obsm["X_factor_scaled"].T,
        scores @ standardised @ standardised.T @ scores.T,
        atol=1e-8,
    )
    shares = mf.get.variance_explained(mdata, by="feature")
    np.testing.assert_allclose(shares.iloc[:, :2], standardised.T**2)
    assert shares["Factor1"].sum() > shares["Factor2"].sum() and ((standardised**3).sum(axis=1) > 0).all()
    rebuilt = mdata["rna"].var["factor_mean"].to_numpy() + scores @ mdata["rna"].varm["factor_loadings"].T
    rebuilt += mdata["rna"].varm["factor_donor_effects"].T[mdata.obs["donor"].cat.codes]
    np.testing.assert_allclose((mdata["rna"].X - rebuilt).var(axis=0), mdata["rna"].var["factor_psi"], rtol=0.2)


def test_promax_describes_the_same_model():
    mdata = mf.datasets.simulate(500, {"rna": 40}, n_factors=3)
    models = [
        mf.get.model(mf.tl.factor(mdata, 3, donor_key="donor", rotation=r, copy=True))
        for r in ("promax", "varimax", None)
    ]
    for model in models:
        np.testing.assert_allclose(model.get_covariance(), models[0].get_covariance(), atol=1e-9)
        np.testing.assert_allclose(np.diag(model.factor_covariance_), 1, atol=1e-12)
    assert np.abs(models[0].factor_covariance_ - np.eye(3)).max() > 0.01 and "shared" in models[0].variance_explained_


def rich_fit():
    """A small fit that uses every part of the format."""
    families = {"rna": "negative_binomial", "peaks": "bernoulli", "protein": "student_t"}
    sizes = {"rna": 12, "peaks": 8, "protein": 5, "plasma": 4, "adt": 4}
    mdata = mf.datasets.simulate(
        240,
        sizes,
        n_factors=2,
        n_donors=6,
        samples_per_donor=2,
        likelihood=families,
        mean_count=1,
        missing=0.1,
        loading_sd=1,
    )
    mdata["plasma"].X = np.maximum(mdata["plasma"].X, -1)
    mdata.obs["age"] = np.repeat([30.0, 41, 52, 35, 66, 58], 40)
    mf.tl.factor(
        mdata,
        1,
        donor_key="donor",
        sample_key="sample",
        likelihood={"protein": "student_t", "plasma": mf.Censored(lower=-1)},
        covariates={"rna": "~ scale(age)"},
        latent_covariates="~ condition",
        n_donor_factors=1,
        programs={"a/b": ["rna1", "rna3", "rna5", "adt1", "adt3"]},
        residual_links=[("adt2", "adt4")],
    )
    return mdata


def assert_same_fit(data, expected):
    pd.testing.assert_frame_equal(mf.get.variance_explained(data), mf.get.variance_explained(expected))
    pd.testing.assert_frame_equal(mf.get.donor_scores(data), mf.get.donor_scores(expected))
    np.testing.assert_array_equal(mf.get.residuals(data), mf.get.residuals(expected))


@pytest.mark.parametrize("suffix", ["h5mu", "zarr"])
def test_mudata_round_trip(tmp_path, suffix):
    mdata, path = rich_fit(), tmp_path / f"fit.{suffix}"
    mdata.write(path) if suffix == "h5mu" else mdata.write_zarr(path)
    assert_same_fit(mudata.read_h5mu(path) if suffix == "h5mu" else mudata.read_zarr(path), mdata)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_anndata_round_trip(tmp_path, suffix):
    adata = mf.datasets.simulate(100, {"rna": 20}, n_factors=1)["rna"].copy()
    adata.obs["donor"] = np.arange(100)
    mf.tl.factor(adata, 1, donor_key="donor")
    getattr(adata, f"write_{suffix}")(tmp_path / f"fit.{suffix}")
    assert_same_fit(getattr(anndata, f"read_{suffix}")(tmp_path / f"fit.{suffix}"), adata)


def test_a_file_of_format_1_opens_whole():
    """The file is `rich_fit()` with derived results. It must never be rewritten."""
    mdata = mudata.read_h5mu(Path(__file__).parent / "data/format_1/every_family.h5mu")
    assert mdata.uns["factor"]["format_version"] == 1
    model = mf.get.model(mdata)
    np.testing.assert_allclose(model.components_[:, model.modalities_["rna"]].T, mdata["rna"].varm["factor_loadings"])
    again = mdata.copy()
    mf.tl.project(again, mdata, same_donors=True)
    np.testing.assert_allclose(again.obsm["X_factor"], mdata.obsm["X_factor"], atol=0.02)
    assert np.nanstd(mf.get.residuals(mdata)) == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(again.obsm["factor_class_probs"], mdata.obsm["factor_class_probs"], atol=0.05)
    stored = mdata.uns["factor"]["associations"]["table"]
    np.testing.assert_allclose(mf.tl.associate(mdata.copy(), "~ group")["estimate"], stored["estimate"], rtol=1e-5)
    for name in ("associations", "invariance", "stability", "residual_correlation", "predictive_check", "composition"):
        assert getattr(mf.pl, name)(mdata, return_fig=True).axes


def test_a_later_format_and_a_missing_fit_are_refused():
    mdata = mf.datasets.simulate(100, {"rna": 20}, n_factors=1)
    with pytest.raises(KeyError, match=r"Run `mf\.tl\.factor`"):
        mf.get.scores(mdata)
    mf.tl.factor(mdata, 1)
    mdata.uns["factor"]["format_version"] += 1
    with pytest.raises(ValueError, match="Upgrade mufactor"):
        mf.get.model(mdata)
