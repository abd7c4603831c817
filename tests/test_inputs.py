"""Untidy input gives the tidy input's result, and bad input a clear error that changes nothing."""

import logging
import warnings

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData
from helpers import recovery
from mudata import MuData
from scipy import sparse

import mufactor as mf

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(not unique|intersecting|[Dd]uplicated|densifies|prepended):UserWarning"
)


def tidy():
    """Log counts, which are sparse, and proteins that some cells lack."""
    mdata = mf.datasets.simulate(
        400,
        {"rna": 60, "adt": 12},
        n_factors=3,
        n_donors=5,
        missing=0.2,
        likelihood={"rna": "poisson"},
        mean_count=0.25,
    )
    rna = AnnData(np.log1p(mdata["rna"].to_df())).copy()
    return {"rna": rna, "adt": AnnData(mdata["adt"].to_df()).copy()}, mdata.obs["donor"].astype(str)


def build(modalities, donors, **options):
    mdata = MuData(modalities, **options)
    mdata.obs["donor"] = donors
    return mdata


def fitted(data, **options):
    mf.tl.factor(data, **{"n_factors": 3, "donor_key": "donor", **options})
    return data


@pytest.fixture(scope="module")
def expected():
    return fitted(build(*tidy()))


@pytest.fixture
def mdata():
    return build(*tidy())


def assert_same(data, expected, atol=1e-4):
    order = data.obs_names.get_indexer(expected.obs_names)
    for slot in ("X_factor", "X_factor_scaled", "factor_variance"):
        np.testing.assert_allclose(
            data.obsm[slot][order], expected.obsm[slot], atol=atol * (1 + 3 * ("scaled" in slot))
        )


def untidy_csr(values):
    """Each entry split in two, in reverse order, beside an explicit zero."""
    n_cells, width = values.shape
    halves = np.hstack([values[:, ::-1] / 2, values / 2, np.zeros((n_cells, 1), values.dtype)])
    columns = np.tile(np.r_[np.arange(width)[::-1], np.arange(width), 0], n_cells)
    return sparse.csr_matrix((halves.ravel(), columns, np.arange(n_cells + 1) * halves.shape[1]), values.shape)


def read_only(values):
    values.setflags(write=False)
    return values


class TestSameResult:
    def test_cells_and_modalities_in_any_order(self, expected):
        modalities, donors = tidy()
        rng = np.random.default_rng(0)
        shuffled = {name: modalities[name][rng.permutation(modalities[name].n_obs)].copy() for name in ("adt", "rna")}
        data = fitted(build(shuffled, donors))
        assert_same(data, expected)
        np.testing.assert_allclose(
            data[:, expected.var_names].var["factor_psi"].sort_index(),
            expected.var["factor_psi"].sort_index(),
            rtol=1e-4,
        )

    @pytest.mark.parametrize(
        "convert",
        [
            sparse.csr_matrix,
            sparse.csc_matrix,
            sparse.csr_array,
            sparse.csc_array,
            untidy_csr,
            np.asfortranarray,
            read_only,
            np.float64,
        ],
    )
    def test_matrix_types(self, expected, mdata, convert):
        for modality in mdata.mod.values():
            modality.layers["other"] = convert(modality.X.copy())
        before = mdata["rna"].layers["other"].copy()
        assert_same(fitted(mdata, layer="other"), expected)
        after = mdata["rna"].layers["other"]
        np.testing.assert_array_equal(*((m.data if sparse.issparse(m) else m) for m in (before, after)))

    @pytest.mark.parametrize("dtype", [np.uint8, np.int64, bool])
    def test_whole_numbers(self, dtype):
        values = np.rint(np.expm1(tidy()[0]["rna"].X)).astype(dtype)
        scores = [mf.FactorModel(2).fit_transform(X) for X in (values, sparse.csr_array(values), values.astype(float))]
        np.testing.assert_allclose(scores[:2], [scores[2]] * 2, atol=1e-4)

    @pytest.mark.parametrize(
        "convert",
        [
            lambda codes: codes,
            lambda codes: codes.astype(float),
            lambda codes: pd.Categorical(codes, categories=range(9)),
            lambda codes: pd.array([f"é/患者{code}" for code in codes], dtype="string"),
        ],
    )
    def test_donor_labels(self, expected, mdata, convert, tmp_path):
        mdata.obs["donor"] = convert(10 - 2 * pd.factorize(mdata.obs["donor"])[0] - 2)
        assert_same(fitted(mdata), expected)
        with anndata.settings.override(allow_write_nullable_strings=True):
            mdata.write(tmp_path / "fit.h5mu")
        assert mf.get.residuals(mudata.read_h5mu(tmp_path / "fit.h5mu")).shape == (400, mdata.var["factor_used"].sum())

    @pytest.mark.parametrize(
        ("owners", "key"),
        [(["rna"], "donor"), (["rna", "adt"], "donor"), (["rna"], "rna:donor"), (["adt", "rna"], "adt:donor")],
    )
    def test_donors_kept_in_modalities(self, expected, owners, key):
        modalities, donors = tidy()
        for name in owners:
            modalities[name].obs["donor"] = donors
        assert_same(fitted(MuData(modalities), donor_key=key), expected)

    def test_a_pulled_donor_column(self, expected, mdata):
        mdata.obs["rna:donor"] = mdata.obs.pop("donor")
        assert_same(fitted(mdata), expected)

    def test_changes_without_update(self, expected):
        modalities, donors = tidy()
        extra = AnnData(np.ones((3, 13), np.float32))
        extra.obs_names, extra.var_names = ["new1", "new2", "new3"], [*modalities["adt"].var_names, "isotype"]
        padded = anndata.concat([modalities["adt"], extra], join="outer")
        data = build({"rna": modalities["rna"], "adt": padded}, donors)
        data.mod["adt"] = modalities["adt"]
        assert_same(fitted(data), expected)
        order = data.var_names.get_indexer(expected.var_names)
        np.testing.assert_allclose(data.varm["factor_loadings"][order], expected.varm["factor_loadings"], atol=1e-4)

    def test_cells_renamed_without_update(self, expected, mdata):
        for modality in mdata.mod.values():
            modality.obs_names = "lane1_" + modality.obs_names
        fitted(mdata)
        np.testing.assert_allclose(
            mf.get.scores(mdata).loc["lane1_" + expected.obs_names], expected.obsm["X_factor"], atol=1e-4
        )

    @pytest.mark.parametrize("axis", [0, -1])
    def test_repeated_and_long_feature_names(self, expected, axis):
        modalities, donors = tidy()
        modalities["adt"].var_names = ["rna1", "rna2", "x" * 500, *modalities["adt"].var_names[3:]]
        if axis == 0:
            modalities["rna"].var_names = [*modalities["rna"].var_names[:-1], "rna5"]
        data = fitted(build(modalities, donors, axis=axis))
        assert_same(data, expected)
        for name in ("rna", "adt"):
            np.testing.assert_allclose(
                data[name].varm["factor_loadings"], expected[name].varm["factor_loadings"], atol=1e-4
            )
        assert {"rna:rna1", "adt:rna1"} <= set(mf.get.loadings(data))
        if axis == 0:
            np.testing.assert_allclose(data.varm["factor_loadings"], expected.varm["factor_loadings"], atol=1e-4)
        mf.tl.project(data, data.copy())
        assert_same(data, expected)

    @pytest.mark.parametrize("change", ["rescale", "shift", "scale"])
    def test_units_do_not_matter(self, expected, mdata, change):
        for modality in mdata.mod.values():
            if change == "scale":
                sc.pp.scale(modality)
            else:
                modality.X = (
                    modality.X * np.resize(np.float32([1e6, 1]), modality.n_vars)
                    if change == "rescale"
                    else modality.X + np.float32(1e4)
                )
        assert_same(fitted(mdata), expected, atol=5e-3 if change == "shift" else 1e-4)
        assert mf.get.loadings(mdata).idxmax(axis=1).equals(mf.get.loadings(expected).idxmax(axis=1))

    def test_another_start(self, expected, mdata):
        assert_same(fitted(mdata, rng=np.random.default_rng(5)), expected, atol=1e-3)

    @pytest.mark.parametrize("kind", ["mudata", "anndata"])
    def test_a_view_leaves_its_parent_alone(self, expected, kind):
        parent = (
            expected.copy()
            if kind == "mudata"
            else fitted(AnnData(expected["rna"].X.copy(), obs=expected.obs[["donor"]]))
        )
        before, view = mf.get.loadings(parent), parent[:300]
        reference = fitted(view.copy(), n_factors=2)
        assert_same(fitted(view, n_factors=2), reference)
        assert parent.obsm["X_factor"].shape[1] == parent.varm["factor_loadings"].shape[1] == 3
        pd.testing.assert_frame_equal(mf.get.loadings(parent), before)

    def test_masks(self, mdata):
        keep = np.arange(60) % 3 > 0
        modalities, donors = tidy()
        subset = fitted(build({**modalities, "rna": modalities["rna"][:, keep].copy()}, donors), size_factor_key=False)
        mdata["rna"].var["highly_variable"] = mdata["rna"].var["chosen"] = keep
        for options in ({}, {"mask_var": "chosen"}, {"mask_var": {"rna": keep}}):
            assert_same(fitted(mdata, **options), subset)
        assert (mdata["rna"].varm["factor_loadings"][~keep] == 0).all() and mdata["rna"].var["factor_psi"][
            ~keep
        ].isna().all()
        assert fitted(mdata, mask_var=None)["rna"].var["factor_used"][~keep].any()


class TestAfterTheFit:
    def test_subset_cells_dropped_features_and_unique_names(self):
        modalities, donors = tidy()
        modalities["adt"].var_names = ["rna1", *modalities["adt"].var_names[1:]]
        modalities["rna"].var["highly_variable"] = np.arange(60) < 50
        data = fitted(build(modalities, donors))
        before = mf.get.residuals(data, "rna")
        data = data[::-3].copy()
        data.mod["rna"] = data["rna"][:, data["rna"].var["factor_used"]][:, ::-1].copy()
        data.update()
        data.var_names_make_unique()
        after = mf.get.residuals(data, "rna")
        assert after.columns[0] == "rna:rna1"
        np.testing.assert_allclose(after, before.loc[after.index], atol=1e-8)

    def test_scaling_later_keeps_stored_results_and_stops_the_rest(self, expected):
        data = expected.copy()
        sc.pp.scale(data["rna"])
        pd.testing.assert_frame_equal(mf.get.variance_explained(data), mf.get.variance_explained(expected))
        assert mf.get.scores(data, as_anndata=True).obs["donor"].nunique() == 5
        with pytest.raises(ValueError, match=r"no longer matches.*scaling"):
            mf.get.residuals(data)

    def test_fitted_features_gone(self, expected):
        data = expected.copy()
        data.mod["adt"] = data["adt"][:, 1:].copy()
        with pytest.raises(ValueError, match="fitted features are gone, such as 'adt1'"):
            mf.tl.impute(data, "rna")

    def test_concatenated_fits_point_to_project(self, expected):
        part = fitted(AnnData(expected["rna"].X.copy(), obs=expected.obs[["donor"]]))
        joined = anndata.concat([part, part], index_unique="-")
        with pytest.raises(ValueError, match=r"tl\.project"):
            mf.get.scores(joined)
        for merge in ("same", "first"):
            with pytest.raises(ValueError, match=r"tl\.project"):
                mf.get.scores(anndata.concat([part, fitted(part[:300].copy())], index_unique="-", uns_merge=merge))
        mf.tl.project(joined, part, same_donors=True)
        np.testing.assert_allclose(mf.get.scores(joined)[:400], part.obsm["X_factor"], atol=1e-8)

    def test_a_second_run_leaves_nothing_stale(self, mdata):
        fitted(mdata, n_donor_factors=1)
        mf.tl.uncertainty(mdata)
        mdata.update()
        fitted(mdata, n_factors=2, modalities=["rna"])
        fresh = fitted(build(*tidy()), n_factors=2, modalities=["rna"])
        for ours, theirs in ((mdata, fresh), (mdata["rna"], fresh["rna"]), (mdata["adt"], fresh["adt"])):
            for slot in ("obsm", "varm", "var"):
                assert set(getattr(ours, slot)) == set(getattr(theirs, slot))
        assert set(mdata.uns["factor"]) == set(fresh.uns["factor"])

    def test_a_modality_fitted_on_its_own_does_not_mislabel_the_joint_fit(self, expected):
        data = expected.copy()
        mf.tl.factor(data["rna"], 2)
        pd.testing.assert_frame_equal(mf.get.loadings(data), mf.get.loadings(expected))
        with pytest.raises(ValueError, match="fitted on its own"):
            mf.get.residuals(data)
        own = mf.get.loadings(data["rna"])
        fitted(data, modalities="adt")
        assert mf.get.residuals(data["rna"]).shape == (400, own.shape[1])
        with pytest.raises(ValueError, match=r"fit of its own.*key_added"):
            fitted(data)
        fitted(data, key_added="joint")
        pd.testing.assert_frame_equal(mf.get.loadings(data["rna"]), own)

    def test_copy_and_key_added(self, expected, mdata):
        result = mf.tl.factor(mdata, 3, donor_key="donor", key_added="other", copy=True)
        assert "other" not in mdata.uns and "other_loadings" not in mdata["rna"].varm
        np.testing.assert_allclose(mf.get.scores(result, key="other"), expected.obsm["X_factor"])


class TestHandled:
    def test_useless_features_are_left_out(self, expected, caplog):
        modalities, donors = tidy()
        rna = modalities["rna"].to_df()
        rare = np.r_[np.full(3, 5.0), np.zeros(397)]
        extra = {
            "constant": 2.5,
            "zero": 0.0,
            "nan": np.nan,
            "rare": rare,
            "rare2": rare + np.roll(rare, 1),
            "copy": (3 - 2 * rna["rna1"]).round(2),
        }
        rna = rna.assign(**extra, of_donor=pd.factorize(donors)[0] + 0.5)
        with caplog.at_level(logging.INFO, "mufactor"):
            data = fitted(build({**modalities, "rna": AnnData(rna.astype(np.float32))}, donors))
        assert_same(data, expected)
        assert data["rna"].var[60:].query("factor_used").index.tolist() == ["copy"]
        for reason in (
            "3 features that are constant or",
            "detected in fewer than 20",
            "within each donor",
            "duplicate",
            "as gaussian",
        ):
            assert reason in caplog.text

    @pytest.mark.parametrize("form", ["zero", "nan", "scaled"])
    def test_empty_cells_lack_the_modality(self, form):
        modalities, donors = tidy()
        subset = fitted(build({"adt": modalities["adt"].copy(), "rna": modalities["rna"][10:].copy()}, donors))
        modalities["rna"].X[:10] = np.nan if form == "nan" else 0
        if form == "scaled":
            sc.pp.scale(modalities["rna"])
        data = fitted(build(modalities, donors))
        assert_same(data, subset)
        mf.tl.project(data, data.copy())
        assert_same(data, subset)

    def test_zeros_in_a_few_masked_features_are_data(self, mdata):
        fitted(mdata, mask_var={"rna": np.arange(60) < 4})
        assert (mdata["rna"].X[:, :4] == 0).all(axis=1).any() and mdata.obsm["factor_observed"][:, 1].all()

    @pytest.mark.parametrize("n_features", [3, 10])
    def test_zeros_in_a_small_binary_panel_are_data(self, n_features):
        mdata = mf.datasets.simulate(1500, {"rna": 40}, n_factors=1, n_donors=1)
        chance = 1 / (1 + np.exp(2.5 - 1.2 * mdata.obsm["true_scores"] + 1.2 * mdata.obsm["true_scores"].mean()))
        mutated = np.random.default_rng(0).random((1500, n_features)) < chance
        model = mf.FactorModel(1).fit({"mutations": mutated, "rna": mdata["rna"].X})
        assert model.components_[0, :n_features].mean() == pytest.approx(1.2, abs=0.15)

    def test_a_cell_without_data_gets_its_donors_prior(self, mdata):
        cell = mdata.obs_names.difference(mdata["adt"].obs_names)[0]
        mdata["rna"].X[mdata["rna"].obs_names == cell] = 0
        model = mf.get.model(fitted(mdata))
        donor = list(model.donors_).index(mdata.obs.loc[cell, "donor"])
        np.testing.assert_allclose(mf.get.scores(mdata).loc[cell], model.fit_.effects.donor_location[donor], atol=1e-9)
        assert (mdata.obsm["factor_variance"][mdata.obs_names == cell] > 1).all()

    @pytest.mark.parametrize("labels", [np.zeros(400), np.arange(400)], ids=["one donor", "bulk"])
    def test_unidentified_donor_terms_are_dropped(self, mdata, labels):
        mdata.obs["donor"], mdata.obs["sample"] = labels, "day0"
        assert_same(fitted(mdata, sample_key="sample"), fitted(build(*tidy()), donor_key=None), atol=1e-9)
        assert len(mf.get.donor_scores(mdata)) == len(set(labels))

    @pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
    def test_small_and_lopsided_designs(self, likelihood):
        mdata = mf.datasets.simulate(
            300, {"rna": 40, "adt": 10}, n_factors=1, n_donors=2, likelihood=likelihood, mean_count=2
        )
        mdata.mod["adt"] = mdata["adt"][:150].copy()
        for donors in (mdata.obs["donor"], ["alone", *mdata.obs["donor"][1:]]):
            mdata.obs["donor"] = donors
            fitted(mdata, n_factors=1)
            assert mdata.obsm["X_factor"].shape == (300, 1) and mdata.varm["factor_loadings"].shape == (50, 1)
            assert recovery(mdata.obsm["X_factor"], mdata.obsm["true_scores"]) > 0.85

    def test_bulk_data_with_a_few_repeated_donors(self, mdata):
        mdata.obs["donor"] = np.r_[0, 0, 1, 1, 2, 2, 3:397]
        with pytest.raises(ValueError, match="only 3 of 400 rows repeat one"):
            fitted(mdata, n_factors=None)

    def test_far_more_features_than_cells(self):
        mdata = mf.datasets.simulate(30, {"rna": 5000}, n_factors=2, n_donors=1)
        assert mf.get.scores(fitted(mdata, n_factors=None)).shape == (30, 2)
        correlations = np.corrcoef(fitted(mdata, n_factors=2).obsm["X_factor"].T, mdata.obsm["true_scores"].T)[:2, 2:]
        assert np.abs(correlations).max(axis=0).min() > 0.95

    def test_fractional_counts(self):
        counts = mf.datasets.simulate(
            600, {"rna": 200}, n_factors=2, likelihood="negative_binomial", mean_count=0.3, loading_sd=0.9
        )["rna"]
        corrected = AnnData(counts.X * 0.97)
        with pytest.raises(ValueError, match=r"log1p.*negative_binomial"):
            mf.tl.factor(corrected, 2)
        mf.tl.factor(corrected, 2, likelihood="negative_binomial")
        mf.tl.factor(counts, 2)
        np.testing.assert_allclose(corrected.obsm["X_factor"], counts.obsm["X_factor"], atol=0.1)

    def test_an_outer_join_is_refused(self, mdata):
        common = np.argsort((mdata["rna"].X > 0).mean(axis=0))[-12:]
        mdata["rna"].X[np.ix_(mdata.obs["donor"].isin(["donor1", "donor2"]), common)] = 0
        with pytest.raises(ValueError, match="join='outer'"):
            fitted(mdata)

    def test_a_modality_without_a_matrix(self, expected):
        modalities, donors = tidy()
        data = build({**modalities, "airr": AnnData(obs=modalities["adt"].obs)}, donors)
        assert_same(fitted(data), expected)
        with pytest.raises(ValueError, match="'airr' has no matrix"):
            fitted(data, modalities=["rna", "airr"])


def set_entry(value):
    def change(mdata):
        mdata["rna"].X[5, 7] = value

    return change


def unlabel(mdata):
    mdata.obs["donor"] = mdata.obs["donor"].where(np.arange(400) > 1)


def disagree(mdata):
    donors = mdata.obs.pop("donor")
    mdata["rna"].obs["donor"], mdata["adt"].obs["donor"] = donors, donors.replace("donor1", "donor2")


def repeat_names(mdata):
    mdata["adt"].obs_names = ["cell1", "cell1", *mdata["adt"].obs_names[2:]]


def separate(mdata):
    mdata.mod["rna"] = mdata["rna"][~mdata["rna"].obs_names.isin(mdata["adt"].obs_names)].copy()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"donor_key": "doner"}, "Nearest: 'donor'"),
        (None, {"layer": "counts"}, "Unknown layer 'counts'"),
        (None, {"modalities": ["RNA"]}, "Nearest: .*'rna'"),
        (None, {"mask_var": "hvg"}, "Unknown var column 'hvg'"),
        (None, {"likelihood": {"rna": "gausian"}}, "Nearest: 'gaussian'"),
        (None, {"likelihood": {"atac": "gaussian"}}, "Unknown modality 'atac'"),
        (None, {"likelihood": "poisson"}, "Negative values in modality 'adt'"),
        (None, {"likelihood": {"rna": "bernoulli"}}, "other than 0 and 1"),
        (None, {"likelihood": "student_t"}, "tied at their minimum"),
        (None, {"n_factors": 65}, r"at most \d+ free factors"),
        (None, {"key_added": "a/b"}, "without '/'"),
        (set_entry(np.inf), {}, "infinite values, in 'rna8'"),
        (set_entry(-np.inf), {}, "infinite values"),
        (unlabel, {}, "2 cells have no donor label"),
        (disagree, {}, "disagree on 'donor'"),
        (repeat_names, {}, "repeats cell names"),
        (separate, {}, "share no cell"),
    ],
)
def test_refusals_change_nothing(mdata, change, options, message):
    if change:
        change(mdata)
    before = repr(mdata), repr(mdata["rna"])
    with pytest.raises((ValueError, KeyError), match=message):
        fitted(mdata, **options)
    assert (repr(mdata), repr(mdata["rna"])) == before


def test_other_layouts_are_refused(mdata):
    rna = mdata["rna"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        by_cells, nested = MuData({"a": rna[:200].copy(), "b": rna[200:].copy()}, axis=1), MuData({"inner": mdata})
    for data, message in ((by_cells, "axis=1"), (nested, "itself a MuData")):
        with pytest.raises(ValueError, match=message):
            mf.tl.factor(data)


def test_a_request_too_large_for_memory_gives_its_size():
    X = np.random.default_rng(0).normal(size=(40_000, 30))
    with pytest.raises(MemoryError, match=r"samples of each donor.*[\d,]+\.\d GB"):
        mf.FactorModel(10).fit(X, groups=np.arange(40_000) % 2, samples=np.arange(40_000) // 4)


def test_an_interrupt_writes_nothing(expected, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    data = expected.copy()
    monkeypatch.setattr("mufactor._scverse.writing.unshrunk_projections", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fitted(data, n_factors=2)
    assert_same(data, expected, atol=0)
