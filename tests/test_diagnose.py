"""`tl.diagnose`: planted faults and their remedies, the maths against dense formulas, and awkward fits."""

import logging
import tracemalloc

import anndata
import faults
import helpers
import mudata
import numpy as np
import pandas as pd
import pytest
from faults import single
from scipy import sparse, stats

import mufactor as mf
from mufactor._checks import residuals as residual_sample
from mufactor._checks.residual_structure import ResidualStructure
from mufactor._checks.residuals import ResidualSample
from mufactor._scverse.fitted_data import FittedData
from mufactor._scverse.stored import Stored
from mufactor._util.subsample import pick


def part(data, name):
    return mf.get.diagnostics(data, by="part").set_index("part").loc[name]


@pytest.fixture(scope="module")
def clean():
    mdata = faults.clean(0)
    faults.diagnosed(mdata)
    return mdata


def test_data_from_the_model_pass_every_check(clean):
    table = mf.get.diagnostics(clean)
    assert len(table) == 9
    assert table["value"].notna().all()
    assert not table["flagged"].any()
    assert table["advice"].str.startswith("No fault found.").all()
    pd.testing.assert_frame_equal(mf.tl.diagnose(clean), table)


@pytest.mark.parametrize("name", faults.FAULTS)
def test_a_fault_trips_its_check_and_the_advice_clears_it(name):
    case = faults.plant(name, 0)
    row = faults.diagnosed(case.data, case.arguments, refit=False).loc[case.check]
    assert row["flagged"]
    assert case.named in row["advice"]
    mended = faults.diagnosed(case.data, case.arguments, case.remedy, refit=False).loc[case.check]
    # A check that didn't run isn't flagged either.
    assert mended["advice"].startswith("No fault found.")


def test_a_small_discrepancy_is_not_flagged_however_significant():
    adata = single(n_cells=5000)
    adata.X[:, :2] += 0.35 * np.random.default_rng(0).standard_normal((5000, 1))
    table = faults.diagnosed(adata)
    pair = adata.uns["factor"]["residual_correlation"]["pairs"].iloc[0]
    assert (pair["first"], pair["second"]) == ("rna1", "rna2")
    assert pair["correlation"] > pair["noise_limit"]
    assert not table.loc["local_dependence", ["flagged", "low_power"]].any()


def test_few_cells_give_little_power():
    row = faults.diagnosed(single(n_cells=60, n_donors=2)).loc["local_dependence"]
    assert row["low_power"]
    assert "Little power" in row["advice"]


def test_correlations_are_observed_less_implied():
    adata = single(n_cells=4000, n_features=8, n_factors=2, loading_sd=1.5)
    adata.X[:, [0, 3]] += 0.5 * np.random.default_rng(0).standard_normal((4000, 1))
    mf.tl.factor(adata, 2)
    stored = Stored(adata, "factor")
    sample = ResidualSample.of(FittedData(stored).posterior(), stored.fit.structure, np.random.default_rng(0))
    model = mf.get.model(adata)
    precision = np.linalg.inv(model.get_covariance())
    psi = model.noise_variance_
    implied = precision * np.sqrt(np.outer(psi, psi))
    observed = precision @ np.cov(adata.X.T) @ precision * np.sqrt(np.outer(psi, psi))
    off_diagonal = ~np.eye(8, dtype=bool)
    assert implied[off_diagonal].min() < -0.2
    found = ResidualStructure(sample).correlation
    np.testing.assert_allclose(found[off_diagonal], (observed - implied)[off_diagonal], atol=0.02)


def test_details_match_the_residuals(clean):
    residuals = mf.get.residuals(clean)
    features = mf.get.diagnostics(clean, by="feature")
    donors = mf.get.diagnostics(clean, by="donor")
    assert list(features["feature"]) == list(residuals)
    np.testing.assert_allclose(features["skewness"], stats.skew(residuals), atol=1e-4)
    np.testing.assert_allclose(features["kurtosis"], stats.kurtosis(residuals), atol=1e-4)
    np.testing.assert_allclose(features["outliers"], (residuals.abs() > 3).mean())
    squares = (residuals**2).mean(axis=1).groupby(clean.obs["donor"], observed=True).mean()
    np.testing.assert_allclose(donors["sd"] ** 2 + donors["mean"] ** 2, squares[donors.index], atol=1e-4)
    assert donors["offset_size"].between(0.5, 1.3).all()


def test_excess_zeros_and_overdispersion_are_found():
    adata = single(likelihood="poisson", mean_count=10, loading_sd=0.4)
    counts = adata.X.toarray()
    counts[::4, :3] = 0
    adata.X = sparse.csr_matrix(counts)
    table = faults.diagnosed(adata, {"likelihood": "poisson", "size_factor_key": "true_size_factor"})
    excess = adata.uns["factor"]["feature_diagnostics"]["excess_zeros"]
    assert excess[:3].min() > 0.1 > 0.03 > excess[3:].abs().max()
    assert part(adata, "excess_zeros")["flagged"]
    assert "`likelihood='negative_binomial'`" in table.loc["distribution", "advice"]


@pytest.mark.parametrize("n_factors", [3, 4])
def test_counts_without_size_factors_show_depth(n_factors):
    adata = single(n_features=90, likelihood="negative_binomial", mean_count=5, loading_sd=0.6)
    arguments = {"n_factors": n_factors, "size_factor_key": False}
    adata.obs = adata.obs.drop(columns="true_size_factor")
    row = faults.diagnosed(adata, arguments).loc["depth"]
    assert row["flagged"]
    assert "size_factor_key" in row["advice"]


def test_psi_near_zero():
    adata = single()
    rng = np.random.default_rng(0)
    adata.X[:, :2] = rng.standard_normal((500, 1)) + [0.02, 0.3] * rng.standard_normal((500, 2))
    adata.X[:, 2:6] += 0.5 * adata.X[:, :1]
    faults.diagnosed(adata, {"n_factors": 4})
    assert part(adata, "psi")["flagged"]
    assert "'rna1'" in part(adata, "psi")["advice"]


def test_collinear_programs():
    adata = single(n_factors=1)
    programs = {"first": list(adata.var_names[:15]), "second": list(adata.var_names[15:])}
    faults.diagnosed(adata, {"n_factors": 0, "programs": programs})
    assert part(adata, "collinearity")["flagged"]


def test_factors_of_noise_are_flat_and_unreliable():
    adata = single(n_cells=200, n_features=400)
    table = faults.diagnosed(adata, {"n_factors": 5})
    assert part(adata, "flat_likelihood")["flagged"]
    assert adata.obsm["factor_variance"][:, 3:].min() > 0.5
    assert table.loc["score_certainty", "value"] > 0.5


def equally_strong_blocks(n_blocks):
    """Blocks of four features, each with its own factor. Every cell comes with each shift of the blocks."""
    rng = np.random.default_rng(0)
    values = 1.5 * np.repeat(rng.standard_normal((50, n_blocks)), 4, axis=1) + rng.standard_normal((50, 4 * n_blocks))
    return anndata.AnnData(np.vstack([np.roll(values, 4 * shift, axis=1) for shift in range(n_blocks)]))


def changes_by_start(adata, n_factors):
    mf.tl.factor(adata, n_factors)
    changes = []
    for seed in range(6):
        mf.tl.diagnose(adata, rng=seed)
        changes.append(part(adata, "starts")["value"])
    return np.array(changes)


def test_another_start_finds_an_equally_good_factor():
    adata = equally_strong_blocks(8)
    # One factor fits any of the blocks equally well, so a random start ends in another one 7 times in 8.
    assert (changes_by_start(adata, n_factors=1) > 0.9).sum() >= 5
    assert "Another start fits as well or better without 'Factor1'" in part(adata, "starts")["advice"]
    assert changes_by_start(adata, n_factors=8).max() < 0.01


# Without priors, a fit to so few cells may never settle.
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_priors_decide_the_scores_of_few_cells_only():
    def n_flagged(**options):
        count = 0
        for seed in range(6):
            adata = single(seed, n_donors=4, **options)
            faults.diagnosed(adata, {"moderate": False})
            count += part(adata, "priors")["flagged"]
        return count

    assert n_flagged(n_cells=24, n_features=10, loading_sd=0.5) >= 4
    assert n_flagged(n_cells=500, n_features=30) == 0


def test_checks_are_kept_by_name_and_refused_for_other_cells():
    adata = faults.fitted(single())
    whole = mf.tl.diagnose(adata, refit=False)
    quick = mf.tl.diagnose(adata, refit=False, max_cells=200, key_added="quick")
    pd.testing.assert_frame_equal(mf.get.diagnostics(adata), whole)
    pd.testing.assert_frame_equal(mf.get.diagnostics(adata, "quick"), quick)
    assert mf.get.diagnostics(adata, by="donor")["n_cells"].sum() == 500
    assert mf.get.diagnostics(adata, "quick", by="donor")["n_cells"].sum() == 200
    with pytest.raises(ValueError, match="other cells"):
        mf.get.diagnostics(adata[::2].copy())


@pytest.mark.parametrize(
    ("values", "term"),
    [([1, 2, 3], "C(lane)"), ([1.0, 2.0, np.nan, 3.0], "C(lane)"), ([0.5, 1.5, 2.5], "lane"), (range(51), "lane")],
)
def test_only_a_few_whole_numbers_are_screened_as_codes(values, term):
    adata = single()
    rng = np.random.default_rng(0)
    adata.obs["lane"] = np.resize(values, 500)
    standardised = (adata.obs["lane"] - adata.obs["lane"].mean()) / adata.obs["lane"].std()
    adata.X += np.outer(standardised.fillna(0), rng.normal(0, 0.3, 30))
    advice = faults.diagnosed(adata, refit=False).loc["unit_dependence", "advice"]
    assert f'`covariates="~ {term}"`' in advice


def with_gaps():
    adata = single(1)
    adata.X[np.random.default_rng(0).random(adata.shape) < 0.1] = np.nan
    return adata


def censored():
    adata = single()
    adata.X = np.maximum(adata.X, -1)
    return adata


KINDS = {
    "no donors": (lambda: single(n_donors=1), {"donor_key": None}),
    "samples alone": (single, {"donor_key": None, "sample_key": "donor"}),
    "bulk": (lambda: single(n_cells=100, n_donors=100, offset_sd=0), {}),
    "one factor": (lambda: single(n_factors=1), {"n_factors": 1}),
    "samples, missing": (lambda: faults.clean(0, samples_per_donor=2, missing=0.3), {"sample_key": "sample"}),
    "covariates": (single, {"covariates": "~ batch", "latent_covariates": "~ condition", "n_donor_factors": 1}),
    "gaps": (with_gaps, {}),
    "censored": (censored, {"likelihood": mf.Censored(lower=-1)}),
    "bernoulli": (lambda: single(n_features=120, likelihood="bernoulli", mean_count=1), {"likelihood": "bernoulli"}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_fit_is_checked(kind):
    make, arguments = KINDS[kind]
    data = make()
    table = faults.diagnosed(data, arguments)
    assert not table["flagged"].any()
    # A `single` modality has no column of depth, and with covariates no other column is left either.
    unchecked = {"samples, missing": [], "bernoulli": [], "covariates": ["depth", "unit_dependence"]}.get(
        kind, ["depth"]
    )
    assert list(table.index[table["value"].isna()]) == unchecked
    assert list(table.index[table["advice"].str.startswith("Not checked")]) == unchecked
    assert mf.tl.predictive_check(data, max_features=20)["outside"].mean() < 0.15


def test_a_projection_with_absent_features_is_checked(clean):
    query = mudata.MuData({"rna": clean["rna"][:, 10:].copy()})
    query.obs["donor"] = clean.obs["donor"]
    mf.tl.project(query, clean)
    table = mf.tl.diagnose(query)
    assert not table["flagged"].any()
    assert "fitted to other cells" in table.loc["identification", "advice"]
    features = query.uns["factor"]["feature_diagnostics"].set_index("feature")
    assert (features.loc[["rna1", "adt1"], "n_cells"] == 0).all()
    assert features.loc["rna11", "n_cells"] == 500
    assert set(mf.tl.predictive_check(query)["modality"]) == {"rna"}


def test_results_survive_a_file(tmp_path):
    adata = single()
    adata.obs["mixed"] = pd.array([1, None] * 125 + [2] * 250, dtype="Int64")
    table = faults.diagnosed(adata, {"n_factors": 2})
    summary = mf.tl.predictive_check(adata, max_features=10)
    with anndata.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(tmp_path / "fit.h5ad")
    again = anndata.read_h5ad(tmp_path / "fit.h5ad")
    assert mf.get.diagnostics(again)["advice"].tolist() == table["advice"].tolist()
    np.testing.assert_array_equal(again.uns["factor"]["predictive_check"]["summary"]["error"], summary["error"])
    assert len(mf.pl.residual_correlation(again, show=False)) == 2
    assert len(mf.pl.predictive_check(again, show=False)) == 5
    np.testing.assert_allclose(mf.tl.diagnose(again)["value"], table["value"], atol=1e-6)


def test_a_subset_of_cells_is_stated_and_covers_every_donor(caplog):
    adata = single(n_cells=3000, imbalance=50)
    mf.tl.factor(adata, 2, donor_key="donor")
    with caplog.at_level(logging.INFO, "mufactor"):
        table = mf.tl.diagnose(adata, max_cells=400)
    assert "400 of 3000 cells" in caplog.text
    assert adata.uns["factor"]["diagnostics_params"]["n_cells"] == 400
    assert adata.uns["factor"]["donor_diagnostics"]["n_cells"].min() == adata.obs["donor"].value_counts().min()
    assert table.loc["dimension", "flagged"]


def test_a_subset_does_not_overweight_cells_that_lack_a_modality():
    mdata = faults.fitted(faults.clean(0, 2000, (6, 40), missing=0.1))
    whole = mf.tl.diagnose(mdata, refit=False, max_cells=2000).loc["score_certainty"]
    subset = mf.tl.diagnose(mdata, refit=False, max_cells=300).loc["score_certainty"]
    assert subset["value"] == pytest.approx(whole["value"], rel=1e-6)


def test_strata_share_the_places_equally():
    strata = np.repeat([0, 1, 2], [5, 100, 1000])
    chosen = pick(np.arange(len(strata)), 65, np.random.default_rng(0), strata)
    assert np.bincount(strata[chosen]).tolist() == [5, 30, 30]
    assert (np.diff(chosen) > 0).all()


def test_wide_data_hold_no_matrix_of_all_pairs(monkeypatch):
    monkeypatch.setattr(residual_sample, "MOST_FEATURES", 300)
    adata = single(n_cells=60, n_features=10_000, n_donors=1)
    mf.tl.factor(adata, 3)
    tracemalloc.start()
    mf.tl.diagnose(adata, refit=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000**2
    assert adata.uns["factor"]["diagnostics_params"]["n_compared_features"] == 300
    assert adata.uns["factor"]["feature_diagnostics"]["kurtosis"].notna().sum() == 10_000


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"groupby": "conditon"}, KeyError, "'condition'"),
        ({"obs_keys": "sample"}, ValueError, "constant"),
        ({"depth_key": "batch"}, ValueError, "numbers"),
        ({"max_cells": 3}, ValueError, "max_cells"),
        ({"gene_symbols": "symbol"}, KeyError, "var column"),
    ],
)
def test_bad_arguments_write_nothing(arguments, error, message):
    adata = single(n_cells=100)
    mf.tl.factor(adata, 3, donor_key="donor")
    with pytest.raises(error, match=message):
        mf.tl.diagnose(adata, **arguments)
    assert "diagnostics" not in adata.uns["factor"]


def test_log_normalised_genes_are_sent_to_their_counts(shared):
    adata = helpers.read_zhao(shared)[::4].copy()
    mf.tl.factor(adata, 5, donor_key="donor")
    table = mf.tl.diagnose(adata, refit=False, gene_symbols="symbol")
    assert table.loc[["dimension", "distribution", "mean_variance"], "flagged"].all()
    assert "raw counts" in table.loc["distribution", "advice"]
