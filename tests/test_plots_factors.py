"""The plots for reading factors, and the conventions that all plots share."""

import typing

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from anndata import AnnData
from helpers import read_kang
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.text import Text
from scipy import stats

import mufactor as mf

HOSTILE = r"_a<b> $\nosuch{$"
# Each plot that fits one panel, and the places in which it shows a name of the user's.
NAMED_PLACES = {
    "convergence": set(),
    "covariate_association": {"x ticks", "y ticks"},
    "embedding": {"title"},
    "factor_correlation": {"x ticks", "y ticks"},
    "loadings": {"title", "y ticks"},
    "loadings_heatmap": {"x ticks", "y ticks", "legend"},
    "overview": {"x ticks", "y ticks", "x label"},
    "psi": {"annotations", "legend"},
    "qq": {"legend"},
    "residuals_by_donor": {"x ticks", "x label", "legend"},
    "residuals_vs_fitted": {"legend"},
    "residuals_vs_obs": {"x ticks", "x label", "legend"},
    "scale_location": {"legend"},
    "score_pairs": {"x label", "legend"},
    "score_uncertainty": {"x ticks"},
    "scores": {"x ticks", "x label", "y label"},
    "variance_explained": {"x ticks", "y ticks"},
}
COLUMN_ARGUMENTS = {"scores": "groupby", "score_pairs": "color", "residuals_vs_obs": "column"}
WITH_SEVERAL_PANELS = {
    "associations",
    "diagnostics",
    "donor_scores",
    "embedding",
    "invariance",
    "loadings",
    "n_factors",
    "predictive_check",
    "residual_correlation",
    "score_pairs",
    "scores",
}


def ticks(ax, axis="y"):
    return [tick.get_text() for tick in getattr(ax, f"get_{axis}ticklabels")()]


def printed_numbers(ax):
    return [float(text.get_text().replace("−", "-")) for text in ax.texts]


def pixels(figure):
    figure.canvas.draw()
    return np.asarray(figure.canvas.buffer_rgba())


def texts_by_place(ax):
    legends = ax.figure.findobj(Legend)
    return {
        "title": [ax.get_title()],
        "x label": [ax.get_xlabel()],
        "y label": [ax.get_ylabel()],
        "x ticks": ticks(ax, "x"),
        "y ticks": ticks(ax, "y"),
        "annotations": [text.get_text() for text in ax.texts],
        "legend": [text.get_text() for legend in legends for text in legend.get_texts()],
    }


@pytest.fixture(scope="module")
def fitted():
    mdata = mf.datasets.simulate(600, {"rna": 40, "adt": 12}, n_factors=3, n_donors=6, missing=0.3, effect=2)
    mdata["rna"].var["symbol"] = mdata["rna"].var_names.str.upper()
    mdata.obs["depth"] = np.random.default_rng(0).normal(size=600) - mdata.obsm["true_scores"][:, 1]
    mdata.obsm["X_umap"] = mdata.obsm["true_scores"][:, :2]
    mf.tl.factor(mdata, 3, donor_key="donor")
    return mdata


@pytest.fixture(scope="module")
def oddly_named():
    """Every name that a plot can show is long, and would fail if it were read as mathematics."""
    mdata = mf.datasets.simulate(200, {"rna": 12, HOSTILE: 8}, n_factors=2, n_donors=2, missing=0.2)
    for name, modality in mdata.mod.items():
        modality.var_names = [f"{HOSTILE}{'x' * 100}{name[0]}{i}" for i in range(modality.n_vars)]
    mdata.update()
    mdata.obs[HOSTILE] = np.repeat([f"{HOSTILE}1", f"{HOSTILE}2"], 100)
    mdata.obsm["X_umap"] = mdata.obsm["true_scores"]
    mf.tl.factor(mdata, 1, donor_key=HOSTILE, programs={HOSTILE: list(mdata["rna"].var_names[::2])})
    return mdata


@pytest.mark.parametrize("name", NAMED_PLACES)
def test_a_plot_draws_on_given_axes_and_keeps_names_as_text(oddly_named, name, monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: pytest.fail("The caller's axes were shown."))
    figure, ax = plt.subplots()
    options = {COLUMN_ARGUMENTS[name]: HOSTILE} if name in COLUMN_ARGUMENTS else {}
    assert getattr(mf.pl, name)(oddly_named, **options, ax=ax) is ax
    assert ax.has_data()
    assert plt.get_fignums() == [figure.number]
    figure.canvas.draw()
    assert max(len(text.get_text()) for text in figure.findobj(Text)) < 60
    named = {place for place, texts in texts_by_place(ax).items() if "_a<b> \\$" in "".join(texts)}
    assert named == NAMED_PLACES[name]


@pytest.mark.parametrize("name", mf.pl.__all__)
def test_a_plot_declares_what_it_returns(name):
    expected = {Axes, Figure, type(None)}
    if name in WITH_SEVERAL_PANELS:
        expected.add(list[Axes])
    returned = typing.get_type_hints(getattr(mf.pl, name))["return"]
    assert set(typing.get_args(returned)) == expected


def test_show_and_return_fig_follow_scanpy(fitted, monkeypatch):
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(True))
    assert isinstance(mf.pl.loadings(fitted, 1, show=False), Axes)
    assert len(mf.pl.loadings(fitted, show=False)) == len(mf.pl.loadings(fitted, return_fig=True).axes) == 3
    assert not shown
    assert mf.pl.loadings(fitted) is None
    assert shown == [True]


def test_variance_explained_has_proportional_bars_and_all_the_numbers(fitted):
    ax = mf.pl.variance_explained(fitted, show=False)
    table = 100 * mf.get.variance_explained(fitted)
    lengths = np.array([[bar.get_width() for bar in bars] for bars in ax.containers])
    np.testing.assert_allclose(lengths / lengths.max(), table.iloc[:, :3] / table.iloc[:, :3].max(axis=None))
    table.insert(4, "all factors", table[["Factor1", "Factor2", "Factor3", "shared"]].sum(axis=1))
    assert ticks(ax, "x") == list(table.index)
    assert ticks(ax) == list(table)
    np.testing.assert_allclose(printed_numbers(ax), table.to_numpy().ravel(), atol=0.051)


def printed_shares(ax):
    return dict(zip(ticks(ax), printed_numbers(ax), strict=True))


def test_factors_that_cancel_have_a_negative_share_inside_their_total():
    rng = np.random.default_rng(0)
    scores = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 1000)
    loadings = np.repeat([[1, 0], [0, 1], [1, -1]], [12, 12, 6], axis=0)
    adata = AnnData(scores @ loadings.T + rng.normal(0, 0.5, (1000, 30)))
    mf.tl.factor(adata, 2)
    shares = printed_shares(mf.pl.variance_explained(adata, show=False))
    assert shares["shared"] < -5
    assert shares["all factors"] + shares["residual"] == pytest.approx(100, abs=0.11)


def test_what_two_kinds_of_covariate_share_is_not_added_to_the_factors():
    adata = mf.datasets.simulate(400, {"rna": 30}, n_factors=2)["rna"]
    adata.obs[["a", "b"]] = np.random.default_rng(0).normal(size=(400, 2))
    mf.tl.factor(adata, 2, covariates="~ a", latent_covariates="~ b")
    shares = printed_shares(mf.pl.variance_explained(adata, show=False))
    assert list(shares)[2:4] == ["sum of factors", "shared"]
    assert shares["sum of factors"] == pytest.approx(shares["Factor1"] + shares["Factor2"], abs=0.16)


def test_surplus_factors_and_unsure_loadings_are_marked():
    mdata = mf.datasets.simulate(400, {"rna": 60}, n_factors=2)
    mf.tl.factor(mdata, 3, donor_key="donor")
    bars = mf.pl.variance_explained(mdata, show=False).patches
    assert [bar.get_facecolor()[3] < 1 for bar in bars] == [False, False, True]

    axes = mf.pl.loadings(mdata, n_top=40, show=False)
    assert [ax.get_title() for ax in axes] == ["Factor1", "Factor2", "Factor3\n(below the noise)"]
    is_sure = mf.get.loadings(mdata, min_probability=0.95).loc["Factor1", ticks(axes[0])] != 0
    assert 0 < is_sure.sum() < 40
    assert [bar.get_facecolor()[3] == 1 for bar in axes[0].patches] == list(is_sure)


def test_loadings_are_the_largest_of_either_sign(fitted):
    ax = mf.pl.loadings(fitted, "Factor2", n_top=15, gene_symbols="symbol", show=False)
    values = mf.get.loadings(fitted, gene_symbols="symbol").loc["Factor2"]
    top = values[values.abs().nlargest(15).index].sort_values(ascending=False)
    assert ticks(ax) == list(top.index)
    assert top.min() < 0
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], top)
    legend = ax.figure.legends[0]
    key = {text.get_text(): to_rgb(h.get_color()) for text, h in zip(legend.texts, legend.legend_handles, strict=True)}
    assert [to_rgb(bar.get_facecolor()) for bar in ax.patches] == [key[name[:3].lower()] for name in top.index]


def test_a_programs_fixed_zeros_are_not_drawn(oddly_named):
    assert len(mf.pl.loadings(oddly_named, HOSTILE, show=False).patches) == 6


def test_loadings_get_t_intervals_after_uncertainty(fitted):
    assert not mf.pl.loadings(fitted, 1, show=False).collections
    mdata = fitted.copy()
    mf.tl.uncertainty(mdata)
    ax = mf.pl.loadings(mdata, 1, modality="adt", show=False)
    varm = mdata["adt"][:, ticks(ax)].varm
    standardised = mf.get.loadings(mdata).loc["Factor1", ticks(ax)]
    relative = stats.t.ppf(0.975, mdata.uns["factor"]["uncertainty"]["df"]) * varm["factor_loadings_se"][:, 0]
    margins = np.abs(relative * standardised / varm["factor_loadings"][:, 0])
    ends = np.array(ax.collections[0].get_segments())[:, :, 0]
    np.testing.assert_allclose(ends, np.column_stack([standardised - margins, standardised + margins]))


def test_the_heatmap_holds_each_factors_top_features(fitted):
    ax = mf.pl.loadings_heatmap(fitted, [3, 1], n_top=4, show=False)
    table = mf.get.loadings(fitted).T
    assert ticks(ax, "x") == ["Factor3", "Factor1"]
    assert set(ticks(ax)[:4]) == set(table["Factor3"].abs().nlargest(4).index)
    assert set(ticks(ax)[4:]) == set(table["Factor1"].abs().nlargest(4).index)
    shown = table.loc[ticks(ax), ticks(ax, "x")]
    np.testing.assert_allclose(ax.images[0].get_array(), shown)
    largest = shown.abs().max(axis=None)
    assert ax.images[0].get_clim() == pytest.approx((-largest, largest))


def test_the_overview_shows_each_groups_share_of_a_modality(fitted):
    ax = mf.pl.overview(fitted, "condition", show=False)
    (bars,) = (collection for collection in ax.collections if collection.get_label() == "adt")
    counts = fitted.obs.loc[fitted["adt"].obs_names, "condition"].value_counts()
    spans = [tuple(path.get_extents().intervalx) for path in bars.get_paths()]
    assert spans == [(0, counts["control"]), (300, 300 + counts["treated"])]
    assert ticks(ax, "x") == ["control", "treated"]
    assert ax.texts[0].get_text() == f"{counts.sum()} cells\n12 features"


def test_scores_show_medians_and_donor_means_in_the_columns_own_order(fitted):
    mdata = fitted.copy()
    mdata.obs["arm"] = mdata.obs["condition"].cat.set_categories(["treated", "unused", "control"])
    mdata.obs.loc[mdata.obs_names[:20], "arm"] = np.nan
    ax = mf.pl.scores(mdata, "arm", factors=1, show=False)
    values = mf.get.scores(mdata)["Factor1"]
    assert ticks(ax, "x") == ["treated", "control"]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), values.groupby(mdata.obs["arm"], observed=True).median())
    means = values.groupby([mdata.obs["arm"], mdata.obs["donor"]], observed=True).mean()
    np.testing.assert_allclose(ax.collections[-1].get_offsets()[:, 1], means)


def test_score_pairs_put_each_cell_in_its_groups_colour(fitted):
    axes = mf.pl.score_pairs(fitted, color="condition", show=False)
    values = mf.get.scores(fitted)
    assert [(ax.get_xlabel(), ax.get_ylabel()) for ax in axes] == [
        ("", "Factor2"),
        ("Factor1", "Factor3"),
        ("Factor2", ""),
    ]
    dots = axes[1].collections[0]
    legend = axes[0].figure.legends[0]
    for text, handle in zip(legend.texts, legend.legend_handles, strict=True):
        drawn = dots.get_offsets()[(dots.get_facecolors()[:, :3] == to_rgb(handle.get_color())).all(axis=1)]
        expected = values.loc[fitted.obs["condition"] == text.get_text(), ["Factor1", "Factor3"]]
        np.testing.assert_allclose(np.sort(drawn, axis=0), np.sort(expected, axis=0))


def test_score_pairs_state_their_subset_and_keep_many_groups_apart(fitted):
    mdata = fitted.copy()
    mdata.obs["plate"] = (np.arange(600) % 40).astype(str)
    ax = mf.pl.score_pairs(mdata, [1, 2], color="plate", max_cells=250, show=False)
    assert ax.get_title("right") == "250 of 600 cells"
    assert sum(len(dots.get_offsets()) for dots in ax.collections) == 250
    assert len({(handle.get_color(), handle.get_marker()) for handle in ax.get_legend().legend_handles}) == 33


def test_score_pairs_draw_different_cells_in_random_order(fitted):
    scores = mf.get.scores(fitted)["Factor1"].to_numpy()
    for max_cells in (200, 600):
        ax = mf.pl.score_pairs(fitted, [1, 2], max_cells=max_cells, show=False)
        cells = pd.Index(scores).get_indexer(np.asarray(ax.collections[0].get_offsets())[:, 0])
        assert len(set(cells[cells >= 0])) == max_cells
        assert abs(stats.spearmanr(cells, np.arange(max_cells)).statistic) < 0.5


@pytest.mark.parametrize("level", ["cells", "donors", "model"])
def test_factor_correlation(fitted, level):
    tables = {"cells": mf.get.scores(fitted).corr(), "donors": mf.get.donor_scores(fitted).corr()}
    tables["model"] = fitted.uns["factor"]["factor_covariance"]
    drawn = mf.pl.factor_correlation(fitted, level, show=False).images[0].get_array()
    np.testing.assert_allclose(drawn, tables[level], atol=1e-9)


def test_covariate_association_is_adjusted_r_squared(fitted):
    mdata = fitted.copy()
    mdata.obs.loc[mdata.obs_names[::7], "depth"] = np.nan
    ax = mf.pl.covariate_association(mdata, ["depth", "donor"], show=False)
    table = pd.concat([mf.get.scores(mdata), mdata.obs], axis=1)
    fits = [[smf.ols(f"{factor} ~ {column}", table).fit() for factor in ticks(ax, "x")] for column in ticks(ax)]
    expected = np.array([[100 * max(fit.rsquared_adj, 0) for fit in row] for row in fits])
    np.testing.assert_allclose(ax.images[0].get_array(), expected)
    printed = {}
    for row, column in np.argwhere(expected >= 5):
        slope = fits[row][column].params.get("depth", 0)
        sign = {-1: "−", 0: "", 1: "+"}[np.sign(slope)]
        printed[column, row] = f"{sign}{expected[row, column]:.0f}"
    assert {text.get_position(): text.get_text() for text in ax.texts} == printed


@pytest.mark.parametrize("dtype", ["int64", "Int64", "float64", "category"])
def test_the_type_of_a_column_says_whether_it_is_a_number(fitted, dtype):
    mdata = fitted.copy()
    ages = np.array([30, 41, 30, 58, 41, 66])
    mdata.obs["age"] = pd.Series(ages[mdata.obs["donor"].cat.codes], mdata.obs_names, dtype=dtype)
    table = mf.get.scores(mdata).assign(age=mdata.obs["age"].astype(float))
    formula = "C(age)" if dtype == "category" else "age"
    expected = [smf.ols(f"Factor{number} ~ {formula}", table).fit().rsquared_adj for number in (1, 2, 3)]
    drawn = mf.pl.covariate_association(mdata, "age", show=False).images[0].get_array()[0]
    np.testing.assert_allclose(drawn, 100 * np.maximum(expected, 0))

    ax = mf.pl.score_pairs(mdata, [1, 2], color="age", show=False)
    if dtype == "category":
        assert texts_by_place(ax)["legend"] == ["30", "41", "58", "66"]
    else:
        assert ax.collections[0].get_clim() == (30, 66)


def test_a_rare_number_keeps_its_own_colour(fitted):
    mdata = fitted.copy()
    mdata.obs["doublet"] = (np.arange(600) < 3).astype(int)
    assert mf.pl.score_pairs(mdata, [1, 2], color="doublet", show=False).collections[0].get_clim() == (0, 1)


def test_numbered_donors_and_samples_are_labels():
    mdata = mf.datasets.simulate(600, {"rna": 12}, n_factors=2, n_donors=60, samples_per_donor=2)
    mdata.obs["donor"] = 100 + mdata.obs["donor"].cat.codes.astype(int)
    mdata.obs["sample"] = 10 * mdata.obs["sample"].cat.codes.astype(int)
    mf.tl.factor(mdata, 2, donor_key="donor", sample_key="sample")
    medians = mf.get.scores(mdata)["Factor1"].groupby(mdata.obs["donor"]).median()
    np.testing.assert_allclose(mf.pl.scores(mdata, "donor", factors=1, show=False).lines[0].get_ydata(), medians)
    assert texts_by_place(mf.pl.score_pairs(mdata, color="sample", show=False))["legend"] == ["0", "10"]


def test_a_few_numbers_are_groups_where_groups_are_asked_for(fitted):
    mdata = fitted.copy()
    mdata.obs["dose"] = np.repeat([10, 0, 2.5], 200)
    mf.tl.latent_classes(mdata, 2, n_init=1)
    names = ["0", "2.5", "10"]
    ax = mf.pl.scores(mdata, "dose", factors=1, show=False)
    assert ticks(ax, "x") == names
    medians = mf.get.scores(mdata)["Factor1"].groupby(mdata.obs["dose"]).median()
    np.testing.assert_allclose(ax.lines[0].get_ydata(), medians)
    assert ticks(mf.pl.overview(mdata, "dose", show=False), "x") == names
    assert ticks(mf.pl.composition(mdata, "dose", show=False).child_axes[0], "x") == names
    for plot in (mf.pl.scores, mf.pl.overview, mf.pl.composition):
        with pytest.raises(ValueError, match="600 different numbers"):
            plot(mdata, "depth")


def test_donor_scores_put_days_on_a_numeric_axis():
    mdata = mf.datasets.simulate(600, {"rna": 12}, n_factors=2, n_donors=4, samples_per_donor=3)
    mdata.obs["day"] = np.array([7, 0, 3])[mdata.obs["sample"].cat.codes]
    mf.tl.factor(mdata, 2, donor_key="donor")
    ax = mf.pl.donor_scores(mdata, "day", factors=1, show=False)
    paths = np.array(ax.collections[0].get_segments())
    assert list(ax.get_xticks()) == [0, 3, 7]
    shifts = paths[:, :, 0] - [0, 3, 7]
    np.testing.assert_allclose(shifts.T, [[-0.3375, -0.1125, 0.1125, 0.3375]] * 3)

    mdata.obs["day"] = mdata.obs["day"].astype("category")
    as_groups = mf.pl.donor_scores(mdata, "day", factors=1, show=False).collections[0].get_segments()
    np.testing.assert_allclose(paths[:, :, 1], np.array(as_groups)[:, :, 1])


def test_plots_of_classes_follow_new_names(fitted):
    mdata = fitted.copy()
    mf.tl.latent_classes(mdata, 3, n_init=1)
    means = mf.pl.class_profiles(mdata, show=False).images[0].get_array()
    mdata.obs["factor_class"] = mdata.obs["factor_class"].map({"Class1": "T", "Class2": HOSTILE, "Class3": "B"})
    mdata.obs["factor_class"] = mdata.obs["factor_class"].astype(str)
    names = ["T", "\u200b" + HOSTILE.replace("$", r"\$"), "B"]

    ax = mf.pl.class_profiles(mdata, show=False)
    assert [tick.rpartition(" (")[0] for tick in ticks(ax)] == names
    np.testing.assert_array_equal(ax.images[0].get_array(), means)
    ax = mf.pl.composition(mdata, show=False)
    ax.figure.canvas.draw()
    assert texts_by_place(ax)["legend"] == names[::-1]


def test_covariate_association_picks_the_columns_that_can_say_something(fitted):
    mdata = fitted.copy()
    mdata.obs["barcode"] = mdata.obs_names
    mdata.obs["empty"] = np.nan
    mdata.obs["constant"] = 3
    mdata.obs["of two cells"] = np.r_[1, 2, np.full(598, np.nan)]
    for modality in mdata.mod.values():
        modality.obs["total"] = modality.X.sum(axis=1)
    rows = ticks(mf.pl.covariate_association(mdata, show=False))
    assert set(rows) == {"donor", "condition", "depth", "rna:total", "adt:total"}


def test_the_embedding_pairs_points_with_scores_wherever_it_is_kept(fitted):
    mdata = fitted.copy()
    scores = mf.get.scores(mdata).loc[mdata["adt"].obs_names]
    mdata["adt"].obsm["X_tsne"] = scores[["Factor2", "Factor1"]].to_numpy()
    for basis in ("tsne", "adt:X_tsne"):
        ax = mf.pl.embedding(mdata, 2, basis=basis, show=False)
        assert len(ax.collections[0].get_array()) == len(scores)
        assert ax.get_xlabel() == "TSNE 1"
        np.testing.assert_allclose(ax.collections[0].get_offsets()[:, 0], ax.collections[0].get_array())


def test_a_large_embedding_is_a_grid_of_means():
    mdata = mf.datasets.simulate(12_000, {"rna": 8}, n_factors=1)
    mf.tl.factor(mdata, 1)
    scores = mdata.obsm["X_factor"][:, 0]
    x = np.random.default_rng(0).random(12_000)
    mdata.obsm["X_umap"] = np.column_stack([x, scores])
    image = mf.pl.embedding(mdata, show=False).images[0]
    expected = stats.binned_statistic_2d(x, scores, scores, bins=len(image.get_array())).statistic.T
    np.testing.assert_allclose(image.get_array().filled(np.nan), expected)
    assert image.origin == "lower"


def test_plots_of_factors_need_only_what_is_stored(fitted):
    part = fitted[::2].copy()
    part["rna"].X = part["rna"].X * 3
    for plot in (mf.pl.variance_explained, mf.pl.loadings_heatmap, mf.pl.psi):
        np.testing.assert_array_equal(pixels(plot(part, return_fig=True)), pixels(plot(fitted, return_fig=True)))
    unscaled = fitted[::2].copy()
    for plot in (mf.pl.score_uncertainty, mf.pl.covariate_association):
        np.testing.assert_array_equal(pixels(plot(part, return_fig=True)), pixels(plot(unscaled, return_fig=True)))
    assert mf.pl.factor_correlation(part, show=False).get_title("right") == "over 300 cells"


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("loadings", {"factors": 0}, KeyError, "Unknown factor 'Factor0'"),
        ("loadings", {"n_top": 0}, ValueError, "n_top"),
        ("loadings", {"key": "other"}, KeyError, "mf.tl.factor"),
        ("scores", {"groupby": "depth"}, ValueError, "pandas.cut"),
        ("scores", {"groupby": "conditon"}, KeyError, "Nearest: 'condition'"),
        ("score_pairs", {"factors": [1]}, ValueError, "mf.pl.scores"),
        ("embedding", {"basis": "tsne"}, KeyError, "sc.tl.umap"),
        ("factor_correlation", {"level": "donor"}, ValueError, "Nearest: 'donors'"),
        ("covariate_association", {"columns": "sample"}, ValueError, "constant"),
    ],
)
def test_bad_arguments_leave_no_figure(fitted, name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(mf.pl, name)(fitted, **options)
    assert not plt.get_fignums()


def test_several_panels_are_refused_on_one_axes(fitted):
    with pytest.raises(ValueError, match="one panel"):
        mf.pl.loadings(fitted, [1, 2], ax=plt.gca())


def test_the_interferon_factor_can_be_read_off_the_plots(shared):
    adata = read_kang(shared)
    mf.tl.factor(adata, 5, donor_key="donor")
    shares = mf.pl.covariate_association(adata, "condition", show=False).images[0].get_array()[0]
    strongest, second, *_ = sorted(shares, reverse=True)
    assert strongest > 80
    assert second < 20
    assert {"ISG15", "IFIT3"} <= set(ticks(mf.pl.loadings(adata, int(shares.argmax()) + 1, show=False)))
