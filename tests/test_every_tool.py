"""Every tool, after every kind of fit, gives the same result before and after saving."""

import mudata
import numpy as np
import pandas as pd
import pytest

import mufactor as mf

KINDS = {
    "plain": ({}, {}),
    "no donors": ({}, {"donor_key": None}),
    "bulk": ({"n_donors": 240}, {}),
    "one factor": ({"n_factors": 1}, {"n_factors": 1, "noise": "modality"}),
    "samples": ({"samples_per_donor": 2, "missing": 0.3}, {"sample_key": "sample", "rotation": "promax"}),
    "covariates": ({"missing": 0.3}, {"covariates": {"adt": "~ depth"}, "latent_covariates": "~ age"}),
    "programs": ({}, {"n_factors": 1, "programs": {"a/$b": range(0, 32, 2)}, "residual_links": [(1, 9)]}),
    "soft programs": ({}, {"n_factors": 1, "programs": {"first": range(0, 12, 2)}, "soft_programs": True}),
    "non-negative": ({"missing": 0.3}, {"n_factors": 4, "nonnegative": True, "n_donor_factors": 1}),
    "donor factors": ({}, {"n_donor_factors": 1}),
    "counts": ({"likelihood": {"rna": "negative_binomial", "adt": "bernoulli"}, "mean_count": 1, "missing": 0.2}, {}),
    "robust": ({}, {"likelihood": {"rna": "student_t", "adt": mf.Censored(lower=-1.5)}}),
    "projected": ({}, {}),
}


def run_tools(mdata, donor_key):
    donors = {"donor_key": donor_key}
    tables = [
        mf.tl.associate(mdata, "~ condition", **donors),
        mf.tl.invariance(mdata, "condition", **donors).intercepts,
    ]
    tables += [mf.tl.diagnose(mdata, refit=False), mf.tl.predictive_check(mdata)]
    if not mdata.uns["factor"]["projected"]:
        tables.append(mf.tl.uncertainty(mdata, n_resamples=4, **donors))
    mf.tl.latent_classes(mdata, 2, n_init=1)
    tables += [mf.tl.associate_composition(mdata, "~ condition", **donors), mf.tl.impute(mdata, "adt").to_df()]
    tables += [
        getter(mdata) for getter in (mf.get.scores, mf.get.loadings, mf.get.variance_explained, mf.get.residuals)
    ]
    return [*tables, pd.DataFrame(mf.get.score_draws(mdata, 2)[0]), pd.DataFrame(mdata.obsm["X_factor_adjusted"])]


@pytest.mark.parametrize("kind", KINDS)
def test_before_and_after_saving(kind, tmp_path):
    simulation, options = KINDS[kind]
    mdata = mf.datasets.simulate(240, {"rna": 24, "adt": 8}, **{"n_factors": 2, "loading_sd": 1, **simulation})
    rng = np.random.default_rng(0)
    mdata.obs["depth"], mdata.obs["age"] = rng.normal(size=240), rng.normal(size=240)[mdata.obs["donor"].cat.codes]
    for column in ("donor", "condition"):
        mdata.obs[column] = mdata.obs[column].cat.rename_categories("{}/é".format)
    options = {"n_factors": 2, "donor_key": "donor", **options}
    if kind == "projected":
        mf.tl.project(mdata, mf.tl.factor(mdata, copy=True, **options))
    else:
        mf.tl.factor(mdata, **options)
    mdata.write(tmp_path / "fit.h5mu")
    saved, donor_key = mudata.read_h5mu(tmp_path / "fit.h5mu"), None if options["donor_key"] else "donor"
    for before, after in zip(run_tools(mdata, donor_key), run_tools(saved, donor_key), strict=True):
        numbers = before.select_dtypes("number")
        assert np.isfinite(numbers.to_numpy(dtype=float)).mean() > 0.5
        np.testing.assert_allclose(after[numbers.columns], numbers, atol=1e-8)
    saved.write(tmp_path / "results.h5mu")
    assert set(mudata.read_h5mu(tmp_path / "results.h5mu").uns["factor"]) == set(mdata.uns["factor"])
