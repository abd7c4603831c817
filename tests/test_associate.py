import anndata
import matplotlib.pyplot as plt
import mudata
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from donor_designs import Experiment, covers
from helpers import as_fitted, read_hao, read_kang, read_tcga
from scipy import stats

import mufactor as mf
from mufactor._scverse.stored import Stored

SIZES = {"rna": 45, "adt": 12}
NUMBERS = ["estimate", "se", "df", "pvalue"]


def simulate(n_cells=960, **options):
    mdata = mf.datasets.simulate(n_cells, SIZES, **{"n_factors": 3, "n_donors": 12, "effect": 1.5} | options)
    mdata.obs["age"] = np.random.default_rng(0).uniform(20, 80, 100)[mdata.obs["donor"].cat.codes]
    mdata.obs["batch"] = np.where(mdata.obs["donor"].cat.codes % 3 == 0, "x", "y")
    mdata.obs["type"] = np.random.default_rng(1).choice(["B", "T"], n_cells)
    return mdata


def fitted(mdata, n_factors=3, **options):
    mf.tl.factor(mdata, n_factors, **{"donor_key": "donor"} | options)
    return mdata


@pytest.fixture(scope="module")
def fits():
    return {"between": fitted(simulate(imbalance=20)), "paired": fitted(simulate(samples_per_donor=2))}


@pytest.fixture
def between(fits):
    return fits["between"].copy()


@pytest.fixture
def paired(fits):
    return fits["paired"].copy()


def overall(data):
    return data.uns["factor"]["associations"]["overall"]


def dense_scores(mdata, keys, without=()):
    """Weighted least squares of the units' mean features on the loadings."""
    var = mdata.var
    model = as_fitted(mf.get.model(mdata))
    loadings = np.hstack([model.components_[:, model.modalities_[name]] for name in mdata.mod]).T
    values = np.hstack([modality.X for modality in mdata.mod.values()]).astype(float)
    cells_per_donor = mdata.n_obs / mdata.obs["donor"].nunique()
    weight = 1 / (var["factor_psi"] / cells_per_donor + var["factor_donor_var"])
    weighted = loadings.T * np.where(var.index.isin(without), 0, weight)
    scores = np.linalg.solve(weighted @ loadings, weighted @ values.T).T
    return pd.DataFrame(scores, mdata.obs_names).groupby([mdata.obs[key] for key in keys], observed=True).mean()


def true_contrast(mdata):
    """The treated cells' mean true scores, less the controls'."""
    is_treated = (mdata.obs["condition"] == "treated").to_numpy()
    scores = mdata.obsm["true_scores"]
    return scores[is_treated].mean(axis=0) - scores[~is_treated].mean(axis=0)


def assert_agrees(table, test):
    np.testing.assert_allclose(table[["statistic", "df", "pvalue"]].T, [test.statistic, test.df, test.pvalue], 1e-3)


def test_agrees_with_t_tests_on_donor_means(between, paired):
    means = dense_scores(between, ["condition", "donor"])
    table = mf.tl.associate(between, "~ condition")
    assert_agrees(table, stats.ttest_ind(means.loc["treated"], means.loc["control"]))
    assert set(table["design"]) == {"between donors"}
    assert table["includes_composition"].all()
    means = dense_scores(paired, ["condition", "donor"])
    table = mf.tl.associate(paired, "~ condition")
    assert_agrees(table, stats.ttest_rel(means.loc["treated"], means.loc["control"]))
    assert set(table["design"]) == {"paired"}
    reversed_table = mf.tl.associate(paired, "~ condition", reference={"condition": "treated"})
    np.testing.assert_allclose(reversed_table["estimate"], -table["estimate"])


def test_groups_are_tested_as_subsets_would_be(paired, caplog):
    paired.obs["type"] = paired.obs["type"].astype(object)
    paired.obs.loc[paired.obs_names[:20], "type"] = "rare"
    paired.obs.loc[paired.obs_names[500], "type"] = None
    table = mf.tl.associate(paired, "~ condition", groupby="type")
    alone = mf.tl.associate(paired[paired.obs["type"] == "T"].copy(), "~ condition")
    np.testing.assert_allclose(table.query("group == 'T'")[NUMBERS], alone[NUMBERS])
    np.testing.assert_allclose(table["qvalue"], stats.false_discovery_control(table["pvalue"]))
    assert set(table["group"]) == {"B", "T"}
    assert not table["includes_composition"].any()
    assert paired.uns["factor"]["associations"]["skipped"]["group"].tolist() == ["rare"]
    assert "'rare'" in caplog.text


def test_min_cells(between):
    expected = (between.obs["donor"].value_counts() >= 30).sum()
    assert set(mf.tl.associate(between, "~ condition", min_cells=30)["n_donors"]) == {expected} != {12}
    with pytest.raises(ValueError, match="No cells are left"):
        mf.tl.associate(between, "~ condition", min_cells=1000)


def test_a_batch_of_the_fit_enters_the_design():
    mdata = simulate()
    mdata["rna"].X[mdata.obs["batch"] == "x"] += 2
    mdata.obs["condition"] = np.where(mdata.obs["donor"].cat.codes.isin([0, 1, 3, 5, 6]), "treated", "control")
    table = mf.tl.associate(fitted(mdata, covariates="~ batch"), "~ condition")
    means = dense_scores(mdata, ["donor", "condition", "batch"])[0].rename("y").reset_index()
    peer = smf.ols("y ~ condition + batch", means).fit()
    expected = [column["condition[T.treated]"] for column in (peer.params, peer.bse, peer.pvalues)]
    np.testing.assert_allclose(table.loc[0, ["estimate", "se", "pvalue"]].astype(float), expected, rtol=1e-3)
    np.testing.assert_allclose(mf.tl.associate(mdata, "~ condition + batch")[NUMBERS], table[NUMBERS])


def test_a_batch_of_one_modality_stays_in_the_scores_although_cells_lack_it():
    mdata = simulate(missing=0.3, donor_sd=0.1, effect=0, offset_sd=0.1)
    in_batch = (mdata.obs["batch"][mdata["adt"].obs_names] == "x").to_numpy()
    mdata["adt"].X[in_batch] += 3 * mdata["adt"].varm["true_loadings"][:, 0]
    stored = Stored(fitted(mdata, covariates={"adt": "~ batch"}), "factor")
    values, information = stored.projections
    adt = stored.fit.modality_names.index("adt")
    scores = np.linalg.solve(information[adt], values[stored.cells.get_indexer(mdata["adt"].obs_names), adt].T).T
    assert np.linalg.norm(scores[in_batch].mean(axis=0) - scores[~in_batch].mean(axis=0)) == pytest.approx(3, abs=0.5)
    assert set(mf.tl.associate(mdata, "~ condition")["df"]) == {9}


def test_covariates_of_samples_split_the_units_and_those_of_cells_cost_nothing():
    mdata = simulate(samples_per_donor=2)
    mdata.obs["depth"] = np.random.default_rng(0).normal(size=960)
    table = mf.tl.associate(fitted(mdata, sample_key="sample", covariates="~ sample + depth"), "~ batch")
    means = dense_scores(mdata, ["batch", "donor"])
    assert np.corrcoef(table["statistic"], stats.ttest_ind(means.loc["y"], means.loc["x"]).statistic)[0, 1] > 0.98
    assert set(mf.tl.associate(fitted(mdata, covariates="~ depth"), "~ batch")["df"]) == {10}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": "~ condition"}, "among the fit's `covariates`"),
        ({"latent_covariates": "~ condition"}, "among the fit's `latent_covariates`"),
        ({"covariates": "~ sample"}, "confounded with '~ sample in the fit'"),
        ({"covariates": "~ lane"}, "confounded with '~ lane in the fit'"),
    ],
)
def test_a_term_that_the_fit_saw_is_refused(options, message):
    mdata = simulate(samples_per_donor=2)
    mdata.obs["lane"] = mdata.obs["condition"].astype(str) + mdata.obs["type"]
    with pytest.raises(ValueError, match=message):
        mf.tl.associate(fitted(mdata, **options), "~ condition")
    assert "associations" not in mdata.uns["factor"]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("~ condition + donor", {}, "Leave 'donor' out"),
        ("~ conditon", {}, "Nearest: 'condition'"),
        ("~ type", {"groupby": "type"}, "constant within each level"),
        ("~ condition", {"groupby": "donor"}, "No group can be tested"),
        ("~ condition", {"independent": True}, "aren't independent"),
        ("~ condition", {"method": "wald"}, "Unknown method"),
        ("~ condition", {"exclude": ["rna0"]}, "Unknown feature"),
        ("~ I(open('x'))", {}, "isn't allowed"),
    ],
)
def test_refusals(between, formula, options, message):
    with pytest.raises((ValueError, KeyError), match=message):
        mf.tl.associate(between, formula, **options)


def test_a_fit_without_donors_must_be_told_the_replicates():
    mdata = fitted(simulate(), donor_key=None)
    with pytest.raises(ValueError, match=r"`donor_key=`.*`independent=True`"):
        mf.tl.associate(mdata, "~ condition")
    assert set(mf.tl.associate(mdata, "~ condition", donor_key="donor")["df"]) == {10}
    assert set(mf.tl.associate(mdata, "~ condition", independent=True)["df"]) == {958}


def test_exclude_recomputes_beside_the_original(between):
    original = mf.tl.associate(between, "~ condition")
    left_out = ["rna1", "rna4", "adt2"]
    table = mf.tl.associate(between, "~ condition", exclude=["rna1", "rna:rna4", "adt2"])
    means = dense_scores(between, ["condition", "donor"], left_out)
    assert_agrees(table, stats.ttest_ind(means.loc["treated"], means.loc["control"]))
    np.testing.assert_allclose(table["estimate_all_features"], original["estimate"])
    assert not set(left_out) & set(", ".join(table["top_features"]).replace(" (-)", "").split(", "))


def test_donors_whose_modalities_lack_a_factor_do_not_bias_it():
    mdata = simulate(2400, effect=0, n_donors=16)
    only_in_adt = np.random.default_rng(0).normal(size=2400) + 3 * (mdata.obs["condition"] == "treated").to_numpy()
    mdata["adt"].X += only_in_adt[:, None].astype(np.float32)
    lacks = mdata.obs["donor"].isin(["donor2", "donor4", "donor6", "donor8"]).to_numpy()
    partial = mudata.MuData({"rna": mdata["rna"], "adt": mdata["adt"][~lacks].copy()})
    partial.obs[["donor", "condition"]] = mdata.obs[["donor", "condition"]]
    table = mf.tl.associate(fitted(partial, 4), "~ condition")
    of_adt = np.abs(partial["adt"].varm["factor_loadings"].sum(axis=0)).argmax()
    assert table["n_donors"].tolist() == [12 if factor == of_adt else 16 for factor in range(4)]
    assert abs(table["estimate"][of_adt]) == pytest.approx(3, abs=0.3)


def test_a_pair_uses_only_the_modalities_that_both_samples_have(paired):
    keep = (paired.obs["condition"] == "control").to_numpy()
    partial = mudata.MuData({"rna": paired["rna"], "adt": paired["adt"][keep].copy()})
    partial.obs[["donor", "condition"]] = paired.obs[["donor", "condition"]]
    table = mf.tl.associate(fitted(partial), "~ condition")
    without = mf.tl.associate(partial, "~ condition", exclude=partial["adt"].var_names)
    np.testing.assert_allclose(without[NUMBERS], table[NUMBERS], rtol=1e-3)


@pytest.mark.parametrize("sample_key", [None, "sample"])
def test_estimate_within_does_not_depend_on_the_fit(sample_key):
    mdata = fitted(simulate(3000, samples_per_donor=2, effect=3, sample_sd=0.05), sample_key=sample_key)
    top = mf.tl.associate(mdata, "~ condition").nlargest(1, "share").iloc[0]
    assert abs(top["estimate"]) == pytest.approx(3 if sample_key else 3 / np.sqrt(1 + 9 / 4), rel=0.08)
    assert abs(top["estimate_within"]) == pytest.approx(3, rel=0.1)
    assert top["share"] > 0.95


def test_shares_divide_the_true_change_among_the_factors():
    mdata = simulate(4800, n_donors=48, effect=0, donor_sd=0.1, offset_sd=0.05)
    is_treated = (mdata.obs["condition"] == "treated").to_numpy()
    shift = np.array([1.5, -1, 0])
    for modality in mdata.mod.values():
        modality.X[is_treated] += modality.varm["true_loadings"] @ shift
    loadings = np.vstack([modality.varm["true_loadings"] for modality in mdata.mod.values()])
    sd = np.hstack([modality.X.std(axis=0) for modality in mdata.mod.values()])
    change = (true_contrast(mdata) + shift) * loadings / sd[:, None]
    expected = (change**2).sum(axis=0) / (change**2).sum()

    table = mf.tl.associate(fitted(mdata), "~ condition")
    fitted_as = np.abs(loadings.T @ mdata.varm["factor_loadings"]).argmax(axis=1)
    np.testing.assert_allclose(table["share"][fitted_as], expected, atol=0.05)


def test_the_share_left_in_offsets():
    mdata = simulate(2400, n_donors=24, effect=2, donor_sd=0.1)
    loadings = np.vstack([modality.varm["true_loadings"] for modality in mdata.mod.values()])
    outside = np.random.default_rng(0).normal(size=45)
    outside -= loadings[:45] @ np.linalg.lstsq(loadings[:45], outside)[0]
    shares = []
    for size in (0, 2 * np.linalg.norm(loadings[:, 0]) / np.linalg.norm(outside)):
        mdata["rna"].X[mdata.obs["condition"] == "treated"] += size * outside
        mf.tl.associate(fitted(mdata), "~ condition")
        shares.append(overall(mdata)["offset_share"][0])
    assert shares == pytest.approx([0, 0.5], abs=0.1)


@pytest.mark.parametrize("method", ["t", "permutation"])
def test_no_rotation_changes_the_test_over_all_factors(paired, method):
    results = []
    for rotation in ("varimax", "promax", None):
        mf.tl.associate(fitted(paired, rotation=rotation), "~ condition + age", method=method, n_permutations=499)
        results.append(overall(paired)[["statistic", "df", "pvalue"]].to_numpy())
    np.testing.assert_allclose(results[1:], [results[0]] * 2, rtol=1e-3)
    assert results[0][0, 2] <= 0.004
    assert results[0][1, 2] > 0.05


def test_donor_factors_are_tested():
    mdata = simulate(effect=0)
    mdata["rna"].X[mdata.obs["condition"] == "treated"] += np.random.default_rng(0).normal(size=45)
    table = mf.tl.associate(fitted(mdata, n_donor_factors=1), "~ condition").set_index("factor")
    assert table["share"].idxmax() == table["pvalue"].idxmin() == "DonorFactor1"
    assert table.loc["DonorFactor1", "unit"] == "SD among donors"
    assert len(mf.pl.donor_scores(mdata, "condition", show=False)) == 4
    assert "donor factors" in mf.pl.associations(mdata, show=False).get_xlabel()


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ({"likelihood": "negative_binomial", "mean_count": 3}, {"size_factor_key": "true_size_factor"}),
        ({"likelihood": "bernoulli", "mean_count": 1}, {"size_factor_key": "true_size_factor"}),
        ({"likelihood": "student_t"}, {"likelihood": "student_t"}),
        ({"missing": 0.4}, {"residual_links": [("rna1", "adt2")], "latent_covariates": "~ age"}),
        ({}, {"n_factors": 2, "programs": {"known": [f"rna{i}" for i in range(1, 45, 3)]}}),
    ],
)
def test_every_kind_of_fit_recovers_the_contrast(data, options):
    mdata = fitted(simulate(donor_sd=0.2, offset_sd=0.1, **data), **options)
    table = mf.tl.associate(mdata, "~ condition", exclude=[])
    assert np.linalg.norm(table["estimate"]) == pytest.approx(np.linalg.norm(true_contrast(mdata)), rel=0.15)
    np.testing.assert_allclose(table["estimate"], table["estimate_all_features"], atol=0.02)
    assert mf.get.score_draws(mdata, 2).shape == (2, 960, 3)


def test_a_projection_is_tested_on_its_own_donors(between):
    query = simulate(imbalance=20)["rna"].copy()
    query.obs = between.obs[["donor", "condition"]].copy()
    mf.tl.project(query, between)
    expected = mf.tl.associate(between, "~ condition", exclude=between["adt"].var_names)
    np.testing.assert_allclose(mf.tl.associate(query, "~ condition")[NUMBERS], expected[NUMBERS], rtol=1e-3)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.filterwarnings("ignore:.*(zarr|Consolidated)")
def test_results_survive_files_and_need_no_matrix(between, tmp_path, suffix):
    adata = anndata.AnnData(between["rna"].X, between.obs[["donor", "condition", "type"]].copy())
    options = {"groupby": "type", "method": "permutation"}
    table = mf.tl.associate(fitted(adata, 1), "~ condition", **options)
    adata.X *= 0
    getattr(adata, f"write_{suffix}")(tmp_path / f"fit.{suffix}")
    read = getattr(anndata, f"read_{suffix}")(tmp_path / f"fit.{suffix}")
    assert len(mf.pl.associations(read, show=False)) == 2
    pd.testing.assert_frame_equal(mf.tl.associate(read, "~ condition", **options), table)


@pytest.mark.parametrize("design", ["between", "paired", "batch", "cell types"])
def test_calibration(design):
    """A small version of benchmarks/study_association.py."""
    experiment = Experiment(design, 12, n_cells=600)
    rng = np.random.default_rng(0)
    shift = np.full(10, 0.7)
    null = pd.concat([experiment.test(experiment.fit(0 * shift, rng)) for _ in range(8)])
    shifted = [experiment.fit(shift, rng) for _ in range(5)]
    covered = np.concatenate([covers(experiment.test(adata), adata, shift) for adata in shifted])
    assert stats.kstest(null["pvalue"], "uniform").pvalue > 0.01
    assert stats.binomtest((null["pvalue"] < 0.05).sum(), len(null), 0.05).pvalue > 0.01
    assert stats.binomtest(covered.sum(), len(covered), 0.95).pvalue > 0.01


def test_score_draws_keep_the_error_that_a_donor_shares(between):
    draws = mf.get.score_draws(between, 400)
    standardised = (draws - between.obsm["X_factor"]) / np.sqrt(between.obsm["factor_variance"])
    assert abs(standardised.mean()) < 0.02
    assert standardised.std() == pytest.approx(1, abs=0.02)
    variances = mf.get.donor_scores(between, variance=True)
    of_means = [draws[:, between.obs["donor"] == donor].mean(axis=1).var(axis=0) for donor in variances.index]
    np.testing.assert_allclose(of_means, variances, rtol=0.25)
    np.testing.assert_array_equal(mf.get.score_draws(between, 2, rng=1), mf.get.score_draws(between, 2, rng=1))


def test_forest_plot_draws_the_table(paired):
    with pytest.raises(KeyError, match=r"Run `mf\.tl\.associate`"):
        mf.pl.associations(paired)
    table = mf.tl.associate(paired, "~ condition + age", groupby="type")
    assert len(mf.pl.associations(paired, show=False)) == 4
    ax = mf.pl.associations(paired, "condition", groups="T", ax=plt.subplots()[1])
    rows = table.query("group == 'T' and term != 'age'")
    np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 0], rows[["ci_low", "ci_high"]])
    np.testing.assert_allclose(ax.collections[1].get_offsets()[:, 0], rows["estimate"])


def test_donor_plot_joins_the_scores_that_are_tested(paired):
    table = mf.tl.associate(paired, "~ condition")
    lines, intervals, _ = mf.pl.donor_scores(paired, "condition", factors=2, show=False).collections
    assert np.diff(np.array(lines.get_segments())[:, :, 1]).mean() == pytest.approx(table["estimate"][1])
    paired.obs["cell"] = np.arange(960)
    errors = dense_scores(paired, ["cell"])[1].groupby(np.arange(960) // 40).sem()
    widths = np.diff(np.array(intervals.get_segments())[:, :, 1]).ravel()
    np.testing.assert_allclose(np.sort(widths), np.sort(2 * 1.96 * errors), rtol=1e-3)
    assert len(mf.pl.donor_scores(paired, show=False)[0].collections[2].get_offsets()) == 12


def test_interferon_in_kang(shared):
    adata = fitted(read_kang(shared), 15)
    top = mf.tl.associate(adata, "~ condition").nsmallest(1, "qvalue").iloc[0]
    assert top["qvalue"] < 0.001
    assert top["df"] == pytest.approx(7)
    assert top["share"] > 0.9
    means = adata.to_df().groupby(adata.obs["condition"], observed=True).mean()
    most_induced = (means.loc["stim"] - means.loc["ctrl"]).nlargest(10).index
    assert set(top["top_features"].split(", ")) <= set(most_induced)


def test_three_days_within_cell_types_in_hao(shared):
    adata = fitted(read_hao(shared)[::10].copy(), 3, sample_key="condition", tol=1e-4)
    table = mf.tl.associate(adata, "~ condition", groupby="cell_type").query("group == 'monocytes'")
    assert set(table["design"]) == {"repeated"}
    assert table["pvalue"].notna().all()
    assert set(table["term"]) == {"condition[T.day3]", "condition[T.day7]", "condition"}
    np.testing.assert_allclose(table.dropna(subset="estimate")["df"], 7)


def test_bulk_tumours_some_without_protein(shared):
    mdata = fitted(read_tcga(shared), 5, donor_key=None, moderate=False, rotation="varimax")
    table = mf.tl.associate(mdata, "~ condition", independent=True).query("term == 'condition'")
    by_subtype = pd.DataFrame(mdata.obsm["X_factor"]).groupby(mdata.obs["condition"].to_numpy())
    anova = stats.f_oneway(*[scores for _, scores in by_subtype])
    # The tested scores are unshrunk, and so differ a little from the stored ones.
    np.testing.assert_allclose(table["statistic"], anova.statistic, rtol=0.1)
    assert set(table["n_donors"]) == {220}
    assert not table["includes_composition"].any()
    assert len(mf.pl.donor_scores(mdata, "condition", independent=True, show=False)) == 5
