"""The plots for reading factors, and the conventions that all plots share."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import read_kang
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.text import Text
from scipy import stats

import mufactor as mf

HOSTILE = r"_a<b> $\nosuch{$"
SINGLE_PANELS = {
    **{name: {} for name in ("variance_explained", "loadings", "loadings_heatmap", "overview", "factor_correlation")},
    **{name: {} for name in ("covariate_association", "psi", "score_uncertainty", "convergence", "qq")},
    **{name: {} for name in ("residuals_vs_fitted", "scale_location", "residuals_by_donor", "embedding")},
    "scores": {"groupby": HOSTILE},
    "score_pairs": {"color": HOSTILE},
    "residuals_vs_obs": {"column": HOSTILE},
}


def ticks(ax, axis="y"):
    return [tick.get_text() for tick in getattr(ax, f"get_{axis}ticklabels")()]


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


@pytest.mark.parametrize("name", SINGLE_PANELS)
def test_a_plot_draws_on_given_axes_and_keeps_names_as_text(oddly_named, name, monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: pytest.fail("The caller's axes were shown."))
    figure, ax = plt.subplots()
    assert getattr(mf.pl, name)(oddly_named, **SINGLE_PANELS[name], ax=ax) is ax
    assert ax.has_data()
    assert plt.get_fignums() == [figure.number]
    figure.canvas.draw()
    texts = [text.get_text() for text in figure.findobj(Text)]
    assert max(map(len, texts)) < 60
    assert name == "convergence" or any("a<b>" in text for text in texts)


def test_show_and_return_fig_follow_scanpy(fitted, monkeypatch):
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(True))
    assert isinstance(mf.pl.loadings(fitted, 1, show=False), Axes)
    assert len(mf.pl.loadings(fitted, show=False)) == len(mf.pl.loadings(fitted, return_fig=True).axes) == 3
    assert not shown
    assert mf.pl.loadings(fitted) is None
    assert shown == [True]


def test_variance_explained_has_proportional_bars_and_all_the_numbers(fitted):
    ax, table = mf.pl.variance_explained(fitted, show=False), 100 * mf.get.variance_explained(fitted)
    lengths = np.array([[bar.get_width() for bar in bars] for bars in ax.containers])
    np.testing.assert_allclose(lengths / lengths.max(), table.iloc[:, :3] / table.iloc[:, :3].max(axis=None))
    table.insert(3, "all factors", table.iloc[:, :3].sum(axis=1))
    assert (ticks(ax, "x"), ticks(ax)) == (list(table.index), list(table))
    np.testing.assert_allclose([float(text.get_text()) for text in ax.texts], table.to_numpy().ravel(), atol=0.051)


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
    varm, standardised = mdata["adt"][:, ticks(ax)].varm, mf.get.loadings(mdata).loc["Factor1", ticks(ax)]
    relative = stats.t.ppf(0.975, mdata.uns["factor"]["uncertainty"]["df"]) * varm["factor_loadings_se"][:, 0]
    margins = np.abs(relative * standardised / varm["factor_loadings"][:, 0])
    ends = np.array(ax.collections[0].get_segments())[:, :, 0]
    np.testing.assert_allclose(ends, np.column_stack([standardised - margins, standardised + margins]))


def test_the_heatmap_holds_each_factors_top_features(fitted):
    ax, table = mf.pl.loadings_heatmap(fitted, [3, 1], n_top=4, show=False), mf.get.loadings(fitted).T
    assert ticks(ax, "x") == ["Factor3", "Factor1"]
    assert set(ticks(ax)[:4]) == set(table["Factor3"].abs().nlargest(4).index)
    np.testing.assert_allclose(ax.images[0].get_array(), table.loc[ticks(ax), ticks(ax, "x")])
    assert sum(ax.images[0].get_clim()) == 0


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
    ax, values = mf.pl.scores(mdata, "arm", factors=1, show=False), mf.get.scores(mdata)["Factor1"]
    assert ticks(ax, "x") == ["treated", "control"]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), values.groupby(mdata.obs["arm"], observed=True).median())
    means = values.groupby([mdata.obs["arm"], mdata.obs["donor"]], observed=True).mean()
    np.testing.assert_allclose(ax.collections[-1].get_offsets()[:, 1], means)


def test_score_pairs_put_each_cell_in_its_groups_colour(fitted):
    axes, values = mf.pl.score_pairs(fitted, color="condition", show=False), mf.get.scores(fitted)
    assert [(ax.get_xlabel(), ax.get_ylabel()) for ax in axes] == [
        ("", "Factor2"),
        ("Factor1", "Factor3"),
        ("Factor2", ""),
    ]
    dots, legend = axes[1].collections[0], axes[0].figure.legends[0]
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


@pytest.mark.parametrize("level", ["cells", "donors", "model"])
def test_factor_correlation(fitted, level):
    tables = {"cells": mf.get.scores(fitted).corr(), "donors": mf.get.donor_scores(fitted).corr(), "model": np.eye(3)}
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
    sign = "+" if fits[0][expected[0].argmax()].params["depth"] > 0 else "−"
    assert f"{sign}{expected[0].max():.0f}" in [text.get_text() for text in ax.texts]


def test_covariate_association_picks_the_columns_that_can_say_something(fitted):
    mdata = fitted.copy()
    mdata.obs["barcode"], mdata.obs["empty"] = mdata.obs_names, np.nan
    for modality in mdata.mod.values():
        modality.obs["total"] = modality.X.sum(axis=1)
    rows = ticks(mf.pl.covariate_association(mdata, show=False))
    assert set(rows) == {"donor", "condition", "depth", "rna:total", "adt:total"}


def test_the_embedding_pairs_points_with_scores_wherever_it_is_kept(fitted):
    mdata = fitted.copy()
    own = mf.get.scores(mdata).loc[mdata["adt"].obs_names]
    mdata["adt"].obsm["X_tsne"] = own[["Factor2", "Factor1"]].to_numpy()
    for basis in ("tsne", "adt:X_tsne"):
        ax = mf.pl.embedding(mdata, 2, basis=basis, show=False)
        assert (len(ax.collections[0].get_array()), ax.get_xlabel()) == (len(own), "TSNE 1")
        np.testing.assert_allclose(ax.collections[0].get_offsets()[:, 0], ax.collections[0].get_array())


def test_a_large_embedding_is_a_grid_of_means():
    mdata = mf.datasets.simulate(12_000, {"rna": 8}, n_factors=1)
    mf.tl.factor(mdata, 1)
    scores, x = mdata.obsm["X_factor"][:, 0], np.random.default_rng(0).random(12_000)
    mdata.obsm["X_umap"] = np.column_stack([x, scores])
    image = mf.pl.embedding(mdata, show=False).images[0]
    expected = stats.binned_statistic_2d(x, scores, scores, bins=len(image.get_array())).statistic.T
    np.testing.assert_allclose(image.get_array().filled(np.nan), expected)
    assert image.origin == "lower"


def test_plots_of_factors_need_only_what_is_stored(fitted):
    part = fitted[::2].copy()
    part["rna"].X = part["rna"].X * 3
    for name in ("variance_explained", "loadings_heatmap", "psi", "score_uncertainty", "covariate_association"):
        assert getattr(mf.pl, name)(part, show=False).has_data()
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
    assert shares.max() > 80
    assert {"ISG15", "IFIT3"} <= set(ticks(mf.pl.loadings(adata, int(shares.argmax()) + 1, show=False)))
