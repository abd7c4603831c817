import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from helpers import as_fitted, read_kang, read_zhao
from mixtures import measure, neighbour_shares, simulate_mixture, simulate_scores
from scipy import stats
from sklearn.metrics import adjusted_rand_score

import mufactor as mf
from mufactor._scverse.classes import ScoredCells, read_measurements
from mufactor._scverse.stored import Stored

SLOTS = ("X_factor_adjusted", "factor_class_probs")


def classified(data, n_factors=6, batch_key=None, **options):
    mf.tl.factor(data, n_factors, **{"donor_key": "donor"} | options)
    mf.tl.latent_classes(data, batch_key=batch_key)
    return data


def agreement(data):
    return adjusted_rand_score(data.obs["class"], data.obs["factor_class"])


def excess_alike(data, column, slot="X_factor_adjusted"):
    """How much more often a neighbour shares a cell's label than another cell of its true class does."""
    table = pd.crosstab(data.obs["class"], data.obs[column]).to_numpy()
    by_chance = (table**2 / table.sum(axis=1, keepdims=True)).sum() / table.sum()
    return neighbour_shares(data.obsm[slot], data.obs[[column]])[column] - by_chance


@pytest.fixture(scope="module")
def fitted():
    mdata = simulate_mixture(n_cells=2400, missing=0.3, distance=7)
    mdata.obs["lane"] = np.random.default_rng(0).choice(["a/1", "b"], mdata.n_obs)
    return classified(mdata, batch_key="lane")


def test_classes_and_embedding(fitted):
    probabilities = fitted.obsm["factor_class_probs"]
    assert list(fitted.obs["factor_class"].cat.categories) == ["Class1", "Class2", "Class3", "Class4"]
    true_shares_falling = fitted.obs["class"].value_counts(normalize=True)
    np.testing.assert_allclose(probabilities.mean(axis=0), true_shares_falling, atol=0.005)
    np.testing.assert_allclose(fitted.obs["factor_class_entropy"], stats.entropy(probabilities, axis=1), atol=1e-9)
    assert agreement(fitted) > 0.93
    assert excess_alike(fitted, "donor") < 0.01 < 0.1 < excess_alike(fitted, "donor", "X_factor_scaled")
    assert excess_alike(fitted, "lacks") < 0.01 < excess_alike(fitted, "lacks", "X_factor_scaled")


def test_with_nothing_to_mix_the_embedding_is_the_scaled_scores():
    mdata = classified(simulate_mixture(n_cells=500, n_donors=1), donor_key=None)
    np.testing.assert_allclose(mdata.obsm["X_factor_adjusted"], mdata.obsm["X_factor_scaled"], atol=0.2)


def test_measurements_are_the_least_squares_scores():
    mdata = simulate_mixture(n_cells=600, missing=0.3)
    mdata.obs["age"] = np.random.default_rng(0).normal(size=600) + 3 * mdata["rna"].X[:, 0]
    mf.tl.factor(mdata, 6, donor_key="donor", latent_covariates="~ age")
    found, model = (
        read_measurements(ScoredCells.of(Stored(mdata, "factor")), pd.DataFrame(), None)[0],
        as_fitted(mf.get.model(mdata)),
    )
    complete = ~mdata.obs["lacks"].to_numpy()
    values = np.hstack([mdata[name][mdata.obs_names[complete]].X for name in model.modalities_])
    values = values - model.mean_ - model.donor_effects_[mdata.obs["donor"].cat.codes[complete]]
    weighted = model.components_ / model.noise_variance_
    error = np.linalg.inv(weighted @ model.components_.T)
    np.testing.assert_allclose(found.values[complete], values @ weighted.T @ error, atol=0.01)
    np.testing.assert_allclose(found.errors[found.error_index[complete][0]], error, atol=0.005)


@pytest.mark.parametrize("donor_key", ["donor", None])
def test_batches_mix_with_or_without_donors(donor_key):
    rng = np.random.default_rng(0)
    scores, obs = simulate_scores(rng, 2400, distance=8)
    batch = rng.integers(3, size=len(obs))
    scores += rng.normal(0, 0.7, (3, 4, 6))[batch, obs["class"].cat.codes]
    mdata = measure(rng, scores, obs.assign(batch=batch))
    classified(mdata, batch_key=["donor", "batch"], donor_key=donor_key)
    assert agreement(mdata) > 0.95
    assert max(excess_alike(mdata, "batch"), excess_alike(mdata, "donor")) < 0.02
    assert excess_alike(mdata, "batch", "X_factor_scaled") > 0.15


@pytest.mark.parametrize(
    "options",
    [
        {"sample_key": "visit", "batch_key": "visit"},
        {"sample_key": "donor", "donor_key": None},
        {"covariates": {"adt": "~ visit"}, "latent_covariates": "~ condition", "n_donor_factors": 1},
        {"programs": {"own": [f"rna{i}" for i in range(20)]}, "residual_links": [("rna30", "adt0")]},
        {"rotation": "promax", "counts": True, "likelihood": {"rna": "poisson"}, "tol": 1e-4},
    ],
    ids=lambda options: next(iter(options)),
)
def test_every_kind_of_fit_and_its_projection(options):
    options = dict(options)
    mdata = simulate_mixture(n_cells=800, n_classes=3, missing=0.2, distance=9, counts=options.pop("counts", False))
    mdata.obs["visit"] = np.random.default_rng(0).choice(["early", "late"], mdata.n_obs)
    query = mdata.copy()
    assert agreement(classified(mdata, **options)) > 0.95
    mf.tl.project(query, mdata)
    assert (query.obs["factor_class"] == mdata.obs["factor_class"]).mean() > 0.98


def test_samples_stay_apart_unless_they_are_named():
    mdata = mf.datasets.simulate(1600, {"rna": 12}, n_factors=2, n_donors=4, samples_per_donor=2, effect=2)
    classified(mdata, 2, sample_key="sample")
    treated = (mdata.obs["condition"] == "treated").to_numpy()

    def gap(slot):
        return np.linalg.norm(mdata.obsm[slot][treated].mean(axis=0) - mdata.obsm[slot][~treated].mean(axis=0))

    assert gap("X_factor_adjusted") == pytest.approx(gap("X_factor_scaled"), rel=0.1)
    mf.tl.latent_classes(mdata, batch_key="sample")
    assert gap("X_factor_adjusted") < 0.1 * gap("X_factor_scaled")


def test_bulk_data_and_one_factor(tmp_path):
    adata = simulate_mixture(n_cells=200, n_classes=2, n_donors=1, distance=9)["rna"].copy()
    adata.obs["donor"], adata.obs["group"] = adata.obs_names, np.tile(["a", "b"], 100)
    classified(adata, 1).write_h5ad(tmp_path / "bulk.h5ad")
    query = adata[:3].copy()
    mf.tl.project(query, anndata.read_h5ad(tmp_path / "bulk.h5ad"))
    for slot in SLOTS:
        np.testing.assert_allclose(query.obsm[slot], adata.obsm[slot][:3], atol=1e-3)
    probabilities = adata.obsm["factor_class_probs"]
    in_a, in_b = probabilities[::2], probabilities[1::2]
    table = mf.tl.associate_composition(adata, "~ group")
    np.testing.assert_allclose(table["estimate"], in_b.mean(axis=0) - in_a.mean(axis=0), atol=1e-8)
    np.testing.assert_allclose(table["pvalue"], stats.ttest_ind(in_b, in_a).pvalue, rtol=1e-3)
    heights = [bar.get_height() for bar in mf.pl.composition(adata, "group", show=False).patches]
    np.testing.assert_allclose(heights, np.column_stack([in_a.mean(axis=0), in_b.mean(axis=0)]).ravel())


@pytest.mark.filterwarnings("ignore:.*zarr", "ignore:Consolidated metadata")
@pytest.mark.parametrize("suffix", ["h5mu", "zarr"])
def test_a_saved_reference_gives_its_own_cells_their_own_results(fitted, tmp_path, suffix):
    mdata, path = fitted.copy(), tmp_path / f"fit.{suffix}"
    table = mf.tl.associate_composition(mdata, "~ condition")
    getattr(mdata, f"write_{suffix}")(path)
    reference = getattr(mudata, f"read_{suffix}")(path)
    pd.testing.assert_frame_equal(mf.tl.associate_composition(reference, "~ condition"), table)
    chosen = (~fitted.obs["lacks"] & fitted.obs["donor"].isin(["2", "5"])).to_numpy()
    query = fitted[chosen].copy()
    mf.tl.project(query, reference, same_donors=True)
    for slot in SLOTS:
        np.testing.assert_allclose(query.obsm[slot], fitted.obsm[slot][chosen], atol=0.01)


def test_new_donors_join_the_references_embedding():
    mdata = simulate_mixture(n_cells=2400, distance=7, effect_sd=0.5)
    mdata.obs["lane"] = np.random.default_rng(0).choice(["a", "b"], mdata.n_obs)
    is_new = (mdata.obs["donor"] == "0").to_numpy()
    reference, query = classified(mdata[~is_new].copy(), batch_key="lane"), mdata[is_new].copy()
    del query.obs["lane"]
    mf.tl.project(query, reference)
    obs = pd.concat([query.obs, reference.obs])
    true_class_of = pd.crosstab(reference.obs["factor_class"], reference.obs["class"]).idxmax(axis=1).to_dict()
    assert (query.obs["factor_class"].astype(str).map(true_class_of) == query.obs["class"].astype(str)).mean() > 0.97
    scaled, adjusted = (
        neighbour_shares(np.vstack([query.obsm[slot], reference.obsm[slot]]), obs[["donor"]], slice(300))["donor"]
        for slot in ("X_factor_scaled", "X_factor_adjusted")
    )
    assert adjusted < 0.17 < 0.25 < scaled
    rna = mdata["rna"][is_new].copy()
    rna.obs = query.obs[["donor", "class"]]
    mf.tl.project(rna, reference)
    assert agreement(rna) > 0.8


def test_a_rerun_leaves_nothing_stale_and_scores_stay(fitted):
    mdata = fitted.copy()
    mf.tl.associate_composition(mdata, "~ condition")
    mdata.uns["factor_class_colors"] = ["red"] * 4
    mf.tl.latent_classes(mdata, 2)
    assert "composition" not in mdata.uns["factor"]["latent_classes"]
    assert "factor_class_colors" not in mdata.uns
    np.testing.assert_array_equal(mdata.obsm["X_factor"], fitted.obsm["X_factor"])
    mf.tl.factor(mdata, 2, donor_key="donor")
    with pytest.raises(KeyError, match=r"mf\.tl\.latent_classes"):
        mf.pl.composition(mdata)


def test_a_view_of_some_cells_leaves_its_parent_alone(fitted):
    view = fitted[fitted.obs["class"].isin(["0", "1"]).to_numpy()]
    mf.tl.latent_classes(view)
    assert (view.obsm["factor_class_probs"].shape[1], fitted.obsm["factor_class_probs"].shape[1]) == (2, 4)
    assert agreement(view) > 0.95


def test_refusals_change_nothing(fitted):
    mdata = fitted.copy()
    mdata.obs["depth"], mdata.obs["gaps"] = np.arange(mdata.n_obs) / 7, mdata.obs["lane"].where(mdata.obs["lacks"])
    for name, message in (("lan", "Nearest: 'lane'"), ("depth", "doesn't name batches"), ("gaps", "have no 'gaps'")):
        with pytest.raises((KeyError, ValueError), match=message):
            mf.tl.latent_classes(mdata, 2, batch_key=name)
    mdata.obs["donor"] = mdata.obs["donor"].cat.rename_categories({"0": "other"})
    with pytest.raises(ValueError, match="the donor in 'donor' has changed"):
        mf.tl.latent_classes(mdata, 2)
    np.testing.assert_array_equal(mdata.obsm["factor_class_probs"], fitted.obsm["factor_class_probs"])


def test_paired_composition_is_the_paired_t_test_on_proportions(fitted):
    mdata = fitted.copy()
    table = mf.tl.associate_composition(mdata, "~ lane")
    shares = (
        pd.DataFrame(mdata.obsm["factor_class_probs"], mdata.obs_names)
        .groupby([mdata.obs.lane, mdata.obs.donor], observed=True)
        .mean()
    )
    np.testing.assert_allclose(table["pvalue"], stats.ttest_rel(shares.loc["b"], shares.loc["a/1"]).pvalue, rtol=1e-4)
    np.testing.assert_allclose(table["estimate"], (shares.loc["b"] - shares.loc["a/1"]).mean(), atol=1e-8)
    assert set(table["design"]) == {"paired"}


def test_a_change_in_composition_is_found():
    shares = [[0.5, 0.3, 0.2], [0.3, 0.3, 0.4]] * 4
    mdata = classified(simulate_mixture(n_cells=2400, n_classes=3, shares=shares, distance=8))
    order = mdata.obs.groupby("class", observed=True)["factor_class"].agg(lambda found: found.mode()[0]).astype(str)
    plain, logit = (
        mf.tl.associate_composition(mdata, "~ condition", scale=scale).set_index("class").loc[order]
        for scale in ("proportion", "logit")
    )
    np.testing.assert_allclose(plain["estimate"], [-0.2, 0, 0.2], atol=0.06)
    np.testing.assert_allclose(logit["estimate"], [np.log(3 / 7), 0, np.log(8 / 3)], atol=0.3)
    assert list(plain["qvalue"] < 0.01) == [True, False, True]
    assert mdata.uns["factor"]["latent_classes"]["composition"]["overall"]["pvalue"].item() < 0.01


@pytest.mark.parametrize("scale", ["proportion", "logit"])
def test_a_class_with_no_cells_left_is_not_tested(fitted, scale):
    subset = fitted[fitted.obsm["factor_class_probs"][:, 3] < 1e-4].copy()
    table = mf.tl.associate_composition(subset, "~ condition", scale=scale)
    assert list(table["pvalue"].isna()) == [False, False, False, True]


def test_composition_refuses_what_it_cannot_test(fitted):
    mdata = fitted.copy()
    with pytest.raises(ValueError, match="Unknown scale"):
        mf.tl.associate_composition(mdata, "~ condition", scale="log")
    with pytest.raises(ValueError, match="too few donors"):
        mf.tl.associate_composition(mdata[mdata.obs["donor"].isin(["0", "1"]).to_numpy()], "~ condition")
    with pytest.raises(ValueError, match="donor_key"):
        mf.tl.associate_composition(classified(mdata, donor_key=None), "~ condition")
    with pytest.raises(ValueError, match="among the fit's `covariates`"):
        mf.tl.associate_composition(classified(mdata, covariates="~ condition"), "~ condition")
    mf.tl.latent_classes(mdata, 1)
    with pytest.raises(ValueError, match="one class"):
        mf.tl.associate_composition(mdata, "~ lane")


def test_plots_draw_the_stored_values(fitted):
    ax = mf.pl.composition(fitted, "condition", show=False)
    donors = [tick.get_text() for tick in ax.get_xticklabels()]
    shares = pd.DataFrame(fitted.obsm["factor_class_probs"]).groupby(fitted.obs["donor"].to_numpy()).mean()
    assert donors == list("02461357")
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], shares.loc[donors].T.to_numpy().ravel())
    image = mf.pl.class_profiles(fitted, [2, 1], show=False).images[0].get_array()
    in_classes = pd.DataFrame(fitted.obsm["X_factor"]).groupby(fitted.obs["factor_class"].cat.codes.to_numpy()).mean()
    np.testing.assert_allclose(image, in_classes[[1, 0]], atol=0.3)


@pytest.mark.parametrize(("read", "harmony"), [(read_kang, (0.177, 0.985)), (read_zhao, (0.403, 0.794))])
def test_real_donors_mix_as_well_as_with_harmony(shared, read, harmony):
    """Harmony's figures come from benchmarks/study_latent_classes.py."""
    adata = classified(read(shared), 15)
    shares = neighbour_shares(adata.obsm["X_factor_adjusted"], adata.obs[["donor", "condition"]])
    assert shares["donor"] < harmony[0] + 0.02
    assert shares["condition"] > harmony[1] - 0.02
