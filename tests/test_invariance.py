import anndata
import matplotlib.pyplot as plt
import mudata
import numpy as np
import pandas as pd
import pytest
from helpers import read_kang
from scipy import stats

import mufactor as mf
from mufactor._compare.deviations import Deviations
from mufactor._compare.group_differences import group_differences
from mufactor._compare.grouped_cells import GroupedCells
from mufactor._compare.moderation import moderate
from mufactor._compare.units import Units

FEATURES = {"rna": 45, "adt": 12}
SHIFTED = ["rna1", "rna4", "rna7"]


def simulate(**options):
    return mf.datasets.simulate(**{"n_cells": 2400, "n_features": FEATURES, "n_factors": 3, "n_donors": 12} | options)


def treated(mdata):
    return (mdata.obs["condition"] == "treated").to_numpy()


def flagged(table):
    return list(table.index[table["flagged"]])


def with_faults(**options):
    """Give treated cells other intercepts in `SHIFTED`, another loading in rna11, and thrice the noise in rna21."""
    mdata = simulate(effect=1.5, **options)
    rna = mdata["rna"]
    rows = treated(mdata)
    noise = np.random.default_rng(0).normal(0, np.sqrt(2 * rna.var.loc["rna21", "true_psi"]), mdata.n_obs)
    rna.X[rows, 0:9:3] += 1.2
    rna.X[rows, 10] += 0.6 * mdata.obsm["true_scores"][rows, 2]
    rna.X[rows, 20] += noise[rows]
    mf.tl.factor(mdata, 3, donor_key="donor")
    return mdata


@pytest.fixture(scope="module")
def faulty():
    return with_faults()


def compare(values, donors, groups, covariates=None, size=None):
    """Compare the units' values, (units, features). Return the differences, their errors and df, by compared group."""
    rows = np.arange(len(values))
    units = Units(of_cell=rows, first_cell=rows, donor=np.array(donors))
    grouped = GroupedCells(rows, units, np.array(groups), np.unique(groups))
    ones = np.ones(values.shape)
    deviations = Deviations(values[:, :, None], variance=ones, stretch=ones[:, :1], size=ones if size is None else size)
    found = group_differences(deviations, grouped, covariates)
    return np.squeeze(found.difference), np.sqrt(np.squeeze(found.variance)), np.squeeze(found.df)


@pytest.mark.parametrize(("donors", "test"), [(range(10), stats.ttest_ind), ([*range(5)] * 2, stats.ttest_rel)])
def test_balanced_comparisons_are_t_tests(donors, test):
    values = np.random.default_rng(0).normal(size=(10, 4))
    difference, se, df = compare(values, list(donors), [0] * 5 + [1] * 5)
    expected = test(values[5:], values[:5])
    np.testing.assert_allclose(difference / se, expected.statistic)
    np.testing.assert_allclose(df, expected.df)


def test_a_covariate_costs_its_degrees_of_freedom():
    values = np.random.default_rng(0).normal(size=(8, 4000))
    batch = np.array([0.0, 1] * 4)[:, None]
    difference, se, df = compare(values + 9 * batch, range(8), [0] * 4 + [1] * 4, batch)
    assert df[0] == pytest.approx(5)
    assert (2 * stats.t.sf(np.abs(difference) / se, df) < 0.05).mean() == pytest.approx(0.05, abs=0.012)


def test_each_of_three_groups_is_compared_with_the_average_of_the_others():
    values = np.random.default_rng(1).normal(size=(6, 3, 4))  # donors, groups, features
    difference, se, df = compare(values.reshape(18, 4), np.repeat(range(6), 3), [0, 1, 2] * 6)
    for group in range(3):
        others = np.delete(values, group, axis=1).mean(axis=1)
        expected = stats.ttest_rel(values[:, group], others)
        np.testing.assert_allclose(difference[group] / se[group], expected.statistic)
        np.testing.assert_allclose(df[group], expected.df)


def test_each_feature_is_compared_in_the_units_that_have_it():
    values = np.random.default_rng(2).normal(size=(10, 3))
    size = np.ones((10, 3))
    size[[0, 9], 1] = 0
    size[:4, 2] = 0
    difference, se, _ = compare(values, range(10), [0] * 5 + [1] * 5, size=size)
    with_all = stats.ttest_ind(values[5:, 0], values[:5, 0]).statistic
    with_eight = stats.ttest_ind(values[5:9, 1], values[1:5, 1]).statistic
    np.testing.assert_allclose(difference / se, [with_all, with_eight, np.nan])


def test_a_donor_that_the_estimate_rests_on_is_taken_to_vary_as_the_others_do():
    """The first donor has a batch to itself, which leaves one donor in its group."""
    values = np.random.default_rng(3).normal(size=(6, 4))
    difference, se, df = compare(values, range(6), [0, 0, 1, 1, 1, 1], covariates=np.eye(6, 1))
    expected = stats.ttest_ind(values[2:], values[1:2])
    np.testing.assert_allclose(difference / se, expected.statistic)
    np.testing.assert_allclose(df, expected.df)


def test_moderation_recovers_the_prior():
    rng = np.random.default_rng(0)
    truth = 3 * 6 / rng.chisquare(6, 20_000)
    observed = truth * rng.chisquare(4, len(truth)) / 4
    variance, df = moderate(observed, np.full(len(truth), 4.0), np.ones(len(truth)))
    assert df[0] == pytest.approx(10, abs=0.5)
    np.testing.assert_allclose(variance, (6 * 3 + 4 * observed) / 10, rtol=0.05)


@pytest.mark.parametrize("samples_per_donor", [1, 2])
def test_each_fault_is_named_and_measured(samples_per_donor):
    tables = mf.tl.invariance(with_faults(samples_per_donor=samples_per_donor), "condition")
    assert [flagged(table) for table in tables.values()] == [["rna11"], SHIFTED, ["rna21"]]
    assert tables.flagged == [*SHIFTED, "rna11"]
    assert tables.intercepts.loc[SHIFTED, "difference"].mean() == pytest.approx(1.2, abs=0.2)
    assert abs(tables.loadings.loc["rna11", "difference"]) == pytest.approx(0.6, abs=0.12)
    assert tables.residual_variances.loc["rna21", "difference"] == pytest.approx(np.log(3), abs=0.15)


@pytest.mark.parametrize("likelihood", ["gaussian", "student_t", "negative_binomial", "bernoulli"])
def test_a_true_shift_is_not_flagged(likelihood):
    mdata = simulate(effect=2, likelihood=likelihood, mean_count=1.0, missing=0.3, imbalance=10, n_cells=1500)
    mf.tl.factor(mdata, 3, donor_key="donor", likelihood=likelihood)
    tables = mf.tl.invariance(mdata, "condition")
    assert not any(table["flagged"].any() for table in tables.values())
    assert (pd.concat(tables.values())["pvalue"] < 0.05).mean() < 0.1
    assert tables.residual_variances["pvalue"].isna().all() == (likelihood == "bernoulli")


def test_a_factor_may_vary_more_in_one_group():
    mdata = simulate(n_features={"adt": 12}, n_cells=20_000)
    rows = treated(mdata)
    adt = mdata["adt"]
    adt.X[rows] += 1.5 * np.outer(mdata.obsm["true_scores"][rows, 0], adt.varm["true_loadings"][:, 0])
    mf.tl.factor(mdata, 3, donor_key="donor")
    assert not pd.concat(mf.tl.invariance(mdata, "condition").values())["flagged"].any()


def test_differences_between_donors_are_not_blamed_on_groups():
    mdata = simulate(offset_sd=1.0, n_cells=6000)
    mf.tl.factor(mdata, 3)
    with pytest.raises(ValueError, match="donor_key"):
        mf.tl.invariance(mdata, "condition")
    mf.tl.factor(mdata, 3, donor_key="donor")
    assert mf.tl.invariance(mdata, "condition").flagged == []


def test_bulk_data_and_three_groups():
    mdata = simulate(n_cells=300, n_donors=300)
    mdata.obs["type"] = pd.Categorical(np.tile(["a", "b", "c", None], 75))
    mdata["rna"].X[2::4, 4] += 2
    mf.tl.factor(mdata, 3)
    table = mf.tl.invariance(mdata, "type", independent=True).intercepts
    assert flagged(table) == ["rna5"]
    assert table.loc["rna5", "group"] == "c"
    assert table.loc["rna5", "difference"] == pytest.approx(2, abs=0.5)


def test_units_of_the_features_do_not_matter(faulty):
    scaled = faulty.copy()
    scaled["rna"].X = scaled["rna"].X.astype(float) * 1000 + 50
    mf.tl.factor(scaled, 3, donor_key="donor")
    first = mf.tl.invariance(faulty, "condition").intercepts
    second = mf.tl.invariance(scaled, "condition").intercepts
    np.testing.assert_allclose(first["size"], second["size"], atol=1e-3)
    np.testing.assert_allclose(1000 * first.loc[SHIFTED, "se"], second.loc[SHIFTED, "se"], rtol=1e-3)


def test_intercepts_that_the_fit_models_are_not_tested(faulty):
    mdata = faulty.copy()
    mf.tl.factor(mdata, 3, donor_key="donor", covariates="~ condition")
    tables = mf.tl.invariance(mdata, "condition")
    assert tables.intercepts["pvalue"].isna().all()
    assert tables.flagged == ["rna11"]


def test_excluding_the_flagged_features_removes_a_false_contrast():
    mdata = simulate(n_donors=24, samples_per_donor=2, sample_sd=0.1)
    rna = mdata["rna"]
    rna.X[treated(mdata), 0:12:3] += np.sign(rna.varm["true_loadings"][0:12:3, 0])
    mf.tl.factor(mdata, 3, donor_key="donor")
    excluded = mf.tl.invariance(mdata, "condition").flagged
    assert excluded == ["rna1", "rna4", "rna7", "rna10"]
    table = mf.tl.associate(mdata, "~ condition", exclude=excluded)
    their_factor = np.abs(mdata["rna"].varm["factor_loadings"][0:12:3]).sum(axis=0).argmax()
    assert np.flatnonzero(table["qvalue_all_features"] < 0.01).tolist() == [their_factor]
    assert (table["qvalue"] > 0.05).all()


def test_projected_cells_with_absent_features(faulty):
    query = faulty["rna"][:, :30].copy()
    query.obs[["donor", "condition"]] = faulty.obs[["donor", "condition"]]
    query = mudata.MuData({"rna": query})
    mf.tl.project(query, faulty)
    table = mf.tl.invariance(query, "condition").intercepts
    assert flagged(table) == SHIFTED
    assert list(table.index[table["pvalue"].notna()]) == list(query.var_names)


@pytest.mark.parametrize(
    ("groupby", "message"), [("donor", "two donors each"), ("sample", "there are 1"), ("depth", "few bins")]
)
def test_refusals(faulty, groupby, message):
    mdata = faulty.copy()
    mdata.obs["depth"] = np.arange(mdata.n_obs)
    before = set(mdata.uns["factor"])
    with pytest.raises(ValueError, match=message):
        mf.tl.invariance(mdata, groupby)
    assert set(mdata.uns["factor"]) == before


def test_plot_names_the_features_after_saving(faulty, tmp_path):
    adata = anndata.AnnData(faulty["rna"].X, faulty.obs[["donor", "condition"]], faulty["rna"].var[[]])
    adata.var["symbol"] = [f"${name}$" for name in adata.var_names]
    mf.tl.factor(adata, 3, donor_key="donor")
    with pytest.raises(KeyError, match=r"mf\.tl\.invariance"):
        mf.pl.invariance(adata)
    assert mf.tl.invariance(adata, "condition", gene_symbols="symbol").flagged == [
        f"${name}$" for name in [*SHIFTED, "rna11"]
    ]
    adata.write_h5ad(tmp_path / "fit.h5ad")
    axes = mf.pl.invariance(anndata.read_h5ad(tmp_path / "fit.h5ad"), gene_symbols="symbol", show=False)
    axes[0].figure.canvas.draw()
    assert sorted(text.get_text() for text in axes[1].texts) == [rf"\${name}\$" for name in SHIFTED]
    ax = plt.subplots()[1]
    assert mf.pl.invariance(adata, "loadings", ax=ax) is ax


def test_kang_differs_by_stimulation_and_not_by_chance(shared):
    adata = read_kang(shared)
    mf.tl.factor(adata, 5, donor_key="donor")
    found = mf.tl.invariance(adata, "condition").flagged
    # The flags should fall on genes that respond to stimulation, which the plain means show.
    means = adata.to_df().groupby(adata.obs["condition"], observed=True).mean()
    response = (means.loc["stim"] - means.loc["ctrl"]).abs()[adata.var["factor_used"]]
    assert 5 <= len(found) <= 30
    ranks = response.rank(pct=True)[found]
    assert ranks.min() > 0.75
    assert ranks.median() > 0.95
    adata.obs["coin"] = np.random.default_rng(0).integers(2, size=adata.n_obs)
    assert mf.tl.invariance(adata, "coin").flagged == []
