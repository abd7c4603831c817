"""The plots that check a fit: what they draw when the model is right, and when a fault is planted."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

import mufactor as mf
from mufactor._checks import residual_profiles as profiles
from mufactor._util.subsample import pick, top_up

SIZES = {"rna": 40, "adt": 12}
RESIDUAL_PLOTS = ["qq", "residuals_vs_fitted", "scale_location", "residuals_by_donor"]


def simulate(n_cells=1200, **options):
    return mf.datasets.simulate(n_cells, SIZES, **{"n_factors": 2, "n_donors": 4, **options})


def fit(mdata, **options):
    mf.tl.factor(mdata, 2, **{"donor_key": "donor", **options})
    return mdata


def curve(ax, name):
    (line,) = (line for line in ax.lines if line.get_label() == name)
    return line.get_xydata()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def ranges_95(ax):
    """The thin lines of the first series, as rows of low and high."""
    return np.array(ax.collections[0].get_segments())[:, :, 1]


@pytest.fixture(scope="module")
def fitted():
    return fit(simulate(missing=0.25))


def test_qq_of_a_feature_draws_its_sorted_residuals_within_the_beta_envelope():
    mdata = fit(simulate(300))
    ax = mf.pl.qq(mdata, features="adt3", show=False)
    expected, observed = curve(ax, "adt3").T
    np.testing.assert_allclose(observed, np.sort(mf.get.residuals(mdata, "adt")["adt3"]), atol=1e-8)
    order = stats.beta(np.arange(1, 301), np.arange(300, 0, -1))
    np.testing.assert_allclose(expected, stats.norm.ppf(order.median()))
    outline = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(np.unique(outline), np.sort(stats.norm.ppf(order.interval(0.95)).ravel()))
    assert ax.get_title("right") == "all 300 cells"


def test_a_subset_of_cells_has_the_residuals_of_the_whole(fitted):
    ax = mf.pl.residuals_vs_fitted(fitted, features="rna1", max_cells=100, show=False)
    whole = np.column_stack([mf.get.residuals(fitted, "rna", kind=kind)["rna1"] for kind in ("fitted", "quantile")])
    drawn = np.asarray(ax.collections[0].get_offsets())
    assert len(drawn) == 100
    cells = np.abs(drawn[:, None] - whole).sum(axis=2).argmin(axis=1)
    assert len(set(cells)) == 100
    np.testing.assert_allclose(drawn, whole[cells], atol=1e-6)
    assert ax.get_title("right") == "100 of 1,200 cells, at random"


def test_the_subset_follows_the_seed(fitted):
    first, again, other = (curve(mf.pl.qq(fitted, max_cells=50, rng=rng, show=False), "rna") for rng in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    "likelihood", ["gaussian", "student_t", "poisson", "negative_binomial", "bernoulli", "censored"]
)
def test_curves_lie_on_the_expected_lines_when_the_model_is_right(likelihood):
    mdata = simulate(likelihood="gaussian" if likelihood == "censored" else likelihood, mean_count=1, missing=0.2)
    options = {"likelihood": likelihood, "tol": 1e-4}
    if likelihood == "censored":
        options["likelihood"] = mf.Censored(lower=-0.5)
        for modality in mdata.mod.values():
            modality.X = modality.X.clip(min=-0.5)
    elif "true_size_factor" in mdata["rna"].obs:
        options["size_factor_key"] = "true_size_factor"
    qq, trend, scale, donors, *_ = mf.pl.diagnostics(fit(mdata, **options), show=False)
    expected, observed = curve(qq, "rna").T
    assert np.abs(observed - expected)[np.abs(expected) < 2.5].max() < 0.12
    assert np.abs(curve(trend, "rna")[:, 1]).mean() < 0.06
    assert np.abs(curve(scale, "rna")[:, 1] - 0.822).mean() < 0.025
    np.testing.assert_allclose(ranges_95(donors), [[-1.96, 1.96]] * 4, atol=0.2)


def test_the_envelope_holds_the_residuals_of_a_right_model():
    inside = []
    for seed in range(10):
        table = profiles.normal_quantiles(mf.get.residuals(fit(simulate(300, rng=seed))).to_numpy())
        inside.append(table["observed"].between(table["low"], table["high"]).mean())
    assert np.mean(inside) > 0.93


def test_heavy_tails_leave_the_envelope():
    mdata = fit(simulate(likelihood="student_t"), likelihood="gaussian")
    ax = mf.pl.qq(mdata, "rna", show=False)
    assert curve(ax, "rna")[-20:, 1].min() > ax.collections[0].get_paths()[0].vertices[:, 1].max()


def test_scale_location_rises_for_counts_fitted_as_gaussian():
    mdata = fit(simulate(likelihood="poisson", mean_count=5), likelihood="gaussian")
    heights = curve(mf.pl.scale_location(mdata, show=False), "rna")[:, 1]
    assert heights[-1] > 1.5 * heights.min()


@pytest.mark.parametrize("n_donors", [4, 200])
def test_a_noisy_donor_stands_out(n_donors):
    mdata = simulate(n_donors=n_donors)
    noisy = (mdata.obs["donor"] == "donor3").to_numpy()
    mdata["rna"].X[noisy] += np.random.default_rng(0).normal(0, 2, (noisy.sum(), 40))
    ax = mf.pl.residuals_by_donor(fit(mdata), "rna", show=False)
    ends = ranges_95(ax) if n_donors == 4 else curve(ax, "rna")[:, 1].reshape(-1, 3)
    named = {tick.get_position()[0]: tick.get_text() for tick in ax.get_xticklabels()}
    assert len(ends) == n_donors
    assert named[np.ptp(ends, axis=1).argmax()] == "donor3"


@pytest.mark.parametrize("kind", ["groups", "numbers"])
def test_features_that_follow_a_column_are_named_and_no_others(kind):
    mdata = simulate()
    rng = np.random.default_rng(1)
    values = rng.choice([-1.0, 1.0], 1200) if kind == "groups" else rng.normal(size=1200)
    mdata["rna"].X[:, 4] += 0.5 * values
    mdata["rna"].X[:, 9] -= 0.5 * values
    dtype = "category" if kind == "groups" else float
    mdata.obs["batch"] = pd.Series(np.where(np.arange(1200) < 50, np.nan, values), mdata.obs_names, dtype=dtype)
    mdata.obs["noise"] = pd.Series(rng.permutation(values), mdata.obs_names, dtype=dtype)
    ax = mf.pl.residuals_vs_obs(fit(mdata), "batch", show=False)
    assert {name for name in legend(ax) if name.startswith("mean of")} == {"mean of rna5", "mean of rna10"}
    assert np.diff(curve(ax, "mean of rna5")[[0, -1], 1]) > 0.5
    assert np.diff(curve(ax, "mean of rna10")[[0, -1], 1]) < -0.5
    assert not any(name.startswith("mean of") for name in legend(mf.pl.residuals_vs_obs(mdata, "noise", show=False)))


def test_a_few_numbers_get_a_mean_each_on_a_numeric_axis(fitted):
    mdata = fitted.copy()
    mdata.obs["day"] = np.repeat([7, 3, 0], [590, 20, 590])
    ax = mf.pl.residuals_vs_obs(mdata, "day", features="rna1", show=False)
    means = mf.get.residuals(mdata, "rna")["rna1"].groupby(mdata.obs["day"]).mean()
    np.testing.assert_allclose(curve(ax, "rna1"), means.reset_index(), atol=1e-6)


def test_rare_large_residuals_name_no_feature():
    rng = np.random.default_rng(0)
    groups = rng.integers(40, size=500)
    sparse = 10.0 * (rng.random((500, 2000)) < 0.01)
    assert not len(profiles.dependent_features(groups, sparse - 0.1 + rng.normal(0, 0.01, (40, 2000))[groups], 3))


def test_small_groups_and_rare_modalities_are_not_lost_in_the_subset():
    groups = np.repeat([0, 1, 2, -1], [5000, 300, 4, 100])
    observed = np.column_stack([np.ones(len(groups), dtype=bool), np.arange(len(groups)) < 10])
    cells = pick(np.flatnonzero(groups >= 0), 204, np.random.default_rng(0), groups)
    assert np.bincount(groups[cells]).tolist() == [100, 100, 4]
    assert observed[cells, 1].sum() < 10
    assert observed[top_up(cells, observed, 25, np.random.default_rng(0)), 1].sum() == 10


def test_group_summaries_match_pandas():
    rng = np.random.default_rng(0)
    groups = rng.choice([-1, 0, 2, 300], 200)
    values = np.where(rng.random(200) < 0.1, np.nan, rng.normal(size=200))
    table = profiles.by_group(groups, values)
    expected = pd.Series(values).groupby(groups).agg(["mean", "median"])
    np.testing.assert_allclose(table[["mean", 0.5]], expected.loc[[0, 2, 300]])
    assert list(table.index) == [0, 2, 300]


def test_psi_ranks_the_features_and_names_the_lowest(fitted):
    shares = mf.get.variance_explained(fitted, by="feature")["residual"]
    ax = mf.pl.psi(fitted, n_labels=2, show=False)
    np.testing.assert_allclose(curve(ax, "adt")[:, 1], np.sort(shares["adt"]))
    assert [text.get_text() for text in ax.texts] == list(shares.nsmallest(2).index.get_level_values("feature"))
    raw = mf.pl.psi(fitted, "rna", standardized=False, show=False)
    np.testing.assert_allclose(curve(raw, "rna")[:, 1], np.sort(fitted["rna"].var["factor_psi"]))


def test_score_uncertainty_is_split_by_modalities(fitted):
    ax = mf.pl.score_uncertainty(fitted, show=False)
    has_adt = fitted.obs_names.isin(fitted["adt"].obs_names)
    for name, cells in {"all modalities": has_adt, "rna only": ~has_adt}.items():
        np.testing.assert_allclose(
            curve(ax, name)[:, 1], np.median(fitted.obsm["factor_variance"][cells] ** 0.5, axis=0)
        )


def test_the_commonest_combination_of_modalities_comes_first():
    mdata = fit(simulate(300, missing=0.8))
    assert legend(mf.pl.score_uncertainty(mdata, show=False)) == ["rna only", "all modalities"]


def test_convergence_draws_each_step_and_admits_failure(fitted):
    ax = mf.pl.convergence(fitted, show=False)
    model = mf.get.model(fitted)
    changes = pd.Series(model.fit_.objectives).diff()
    np.testing.assert_allclose(curve(ax, "rise"), changes[changes > 0].reset_index())
    np.testing.assert_allclose(curve(ax, "fall"), changes[changes < 0].abs().reset_index())
    assert ax.get_title("right") == f"converged after {model.n_iter_} steps"
    stopped = simulate(300)["rna"].copy()
    with pytest.warns(ConvergenceWarning):
        fit(stopped, donor_key=None, max_iter=2)
    assert mf.pl.convergence(stopped, show=False).get_title("right") == "not converged after 2 steps"
    assert "NOT converge" in mf.pl.diagnostics(stopped, return_fig=True).get_supxlabel()


def test_an_anndata_with_gaps_and_without_donors():
    adata = simulate(400)["rna"].copy()
    adata.X[np.random.default_rng(0).random(adata.shape) < 0.1] = np.nan
    axes = mf.pl.diagnostics(fit(adata, donor_key=None), show=False)
    assert axes[3].get_title("left") == "Convergence"
    residuals = mf.get.residuals(adata).to_numpy()
    expected, observed = curve(axes[0], "X").T
    assert (observed[0], observed[-1]) == pytest.approx((np.nanmin(residuals), np.nanmax(residuals)))
    assert np.abs(observed - expected)[np.abs(expected) < 2.5].max() < 0.12
    with pytest.raises(ValueError, match="donor_key"):
        mf.pl.residuals_by_donor(adata)


def test_a_projection_that_lacks_a_modality(fitted):
    query = fitted["rna"][:200].copy()
    query.obs["donor"] = fitted.obs["donor"][:200]
    query = type(fitted)({"rna": query})
    mf.tl.project(query, fitted)
    ax = mf.pl.diagnostics(query, show=False)[0]
    assert [line.get_label() for line in ax.lines if line.get_marker() == "o"] == ["rna"]
    with pytest.raises(ValueError, match="No cell has values"):
        mf.pl.qq(query, "adt")


@pytest.mark.parametrize("name", RESIDUAL_PLOTS)
def test_changed_data_are_refused_before_a_figure_is_made(fitted, name):
    changed = fitted.copy()
    changed["rna"].X = changed["rna"].X * 3
    with pytest.raises(ValueError, match="no longer matches"):
        getattr(mf.pl, name)(changed)
    assert not plt.get_fignums()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"modality": "rnaa"}, KeyError, "Nearest: 'rna'"),
        ({"features": ["adt99"]}, KeyError, "Unknown fitted feature 'adt99'"),
        ({"features": []}, ValueError, "empty"),
        ({"max_cells": 0}, ValueError, "max_cells"),
    ],
)
def test_bad_arguments(fitted, options, error, message):
    with pytest.raises(error, match=message):
        mf.pl.qq(fitted, **options)
