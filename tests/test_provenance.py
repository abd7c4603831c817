"""A stored result is never passed off as one of other cells, labels or values."""

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import mufactor as mf


def simulated(n_cells=480, likelihood="gaussian", **options):
    mdata = mf.datasets.simulate(
        n_cells, {"rna": 20}, n_factors=2, loading_sd=1, likelihood=likelihood, mean_count=3, effect=1, **options
    )
    adata = anndata.AnnData(mdata["rna"].to_df(), obs=mdata.obs[["donor", "sample", "condition"]]).copy()
    adata.obs["depth"] = np.random.default_rng(0).normal(size=n_cells)
    return adata


def fitted(data, **options):
    mf.tl.factor(data, 2, **{"donor_key": "donor", **options})
    return data


@pytest.fixture(scope="module")
def original():
    adata = fitted(simulated(samples_per_donor=2), sample_key="sample", covariates="~ depth", n_donor_factors=1)
    mf.tl.associate(adata, "~ condition")
    mf.tl.latent_classes(adata, 2, n_init=1)
    return adata


@pytest.fixture
def adata(original):
    return original.copy()


class TestEditedSlots:
    @pytest.mark.parametrize(
        ("attribute", "name"),
        [
            *(("obsm", name) for name in ("X_factor", "X_factor_scaled", "factor_variance", "factor_projections")),
            *(("varm", f"factor_{name}") for name in ("loadings", "donor_effects", "donor_loadings")),
            *(("var", f"factor_{name}") for name in ("psi", "donor_var", "sample_var", "mean")),
        ],
    )
    def test_a_flipped_sign_is_refused_by_name(self, adata, attribute, name):
        holder = getattr(adata, attribute)
        values = np.array(holder[name])
        values[3] *= -1
        holder[name] = values
        for call in (mf.get.loadings, mf.get.scores, mf.get.model, lambda data: mf.tl.project(simulated(), data)):
            with pytest.raises(ValueError, match=rf"{attribute}\['{name}'\] has been edited"):
                call(adata)

    @pytest.mark.parametrize("modality", [None, "adt"])
    def test_in_a_mudata_and_in_its_modalities(self, modality):
        mdata = fitted(mf.datasets.simulate(200, {"rna": 20, "adt": 6}, n_factors=2))
        (mdata if modality is None else mdata[modality]).varm["factor_loadings"][:, 0] *= -1
        with pytest.raises(ValueError, match="has been edited"):
            mf.get.loadings(mdata)

    def test_renamed_factors_are_refused(self, adata):
        adata.uns["factor"]["factor_names"][0] = "interferon"
        with pytest.raises(ValueError, match="factor_names"):
            mf.get.scores(adata)

    def test_the_slots_are_copies(self, adata):
        expected = mf.get.loadings(adata, standardized=False)
        adata.varm["factor_loadings"][:] = 0
        del adata.varm["factor_loadings"]
        mf.get.model(adata).fit_.parameters.loadings[:] = 0
        pd.testing.assert_frame_equal(mf.get.loadings(adata, standardized=False), expected)

    def test_single_precision_is_no_edit(self, adata, original):
        for holder in (adata.obsm, adata.varm):
            for name in holder:
                if holder[name].dtype == np.float64:
                    holder[name] = holder[name].astype(np.float32)
        np.testing.assert_allclose(
            mf.get.associations(adata)["estimate"], mf.tl.associate(adata, "~ condition")["estimate"]
        )
        np.testing.assert_allclose(mf.get.scores(adata), mf.get.scores(original), rtol=1e-6)

    def test_renamed_classes_are_followed_and_moved_cells_refused(self, adata):
        adata.obs["factor_class"] = adata.obs["factor_class"].cat.rename_categories(["T", "B"])
        assert list(mf.tl.associate_composition(adata, "~ condition")["class"]) == ["T", "B"]
        query = simulated(samples_per_donor=2)
        mf.tl.project(query, adata, same_donors=True)
        assert (query.obs["factor_class"] == adata.obs["factor_class"]).mean() > 0.95
        adata.obs.loc[adata.obs_names[:50], "factor_class"] = "B"
        with pytest.raises(ValueError, match="beyond renaming"):
            mf.tl.associate_composition(adata, "~ condition")


class TestCells:
    @pytest.mark.parametrize("uns_merge", ["first", "same"])
    def test_subsets_in_any_order_under_any_names_are_still_the_fit(self, adata, tmp_path, uns_merge):
        expected = mf.get.residuals(adata)
        cells = np.random.default_rng(0).permutation(480)[:300]
        parts = [adata[cells[:100]].copy(), adata[cells[100:]].copy()]
        joined = anndata.concat(parts, merge="same", uns_merge=uns_merge, index_unique="-")[:, ::-1].copy()
        joined.X = sparse.csr_matrix(joined.X.astype(np.float64))
        joined.write_h5ad(tmp_path / "joined.h5ad")
        found = mf.get.residuals(anndata.read_h5ad(tmp_path / "joined.h5ad"))
        np.testing.assert_allclose(found, expected.iloc[cells], atol=1e-8)

    def test_cells_of_two_fits_are_not_one_fit(self):
        whole = simulated()
        parts = [fitted(whole[cells].copy()) for cells in (np.s_[:240], np.s_[240:])]
        joined = anndata.concat(parts, merge="first", uns_merge="first")[::4].copy()
        with pytest.raises(ValueError, match=r"tl\.project"):
            mf.tl.associate(joined, "~ condition")
        mf.tl.project(joined, joined)
        assert mf.tl.associate(joined, "~ condition")["df"].tolist() == [6, 6]

    def test_repeated_cells_are_refused(self, adata):
        doubled = anndata.concat([adata[:100], adata[:100]], merge="first", uns_merge="first", index_unique="-")
        with pytest.raises(ValueError, match="more than once"):
            mf.get.scores(doubled)

    @pytest.mark.parametrize("column", ["donor", "sample"])
    def test_one_changed_label_is_noticed(self, adata, column):
        adata.obs.loc[adata.obs_names[0], column] = adata.obs[column].iloc[-1]
        for call in (mf.get.donor_scores, mf.get.scores, lambda data: mf.tl.associate(data, "~ condition")):
            with pytest.raises(ValueError, match=f"'{column}' has changed for 1 cells"):
                call(adata)
        query = simulated(samples_per_donor=2)
        with pytest.raises(ValueError, match="has changed"):
            mf.tl.project(query, adata, same_donors=True)
        mf.tl.project(query, adata)

    def test_a_changed_covariate_is_noticed(self, adata):
        adata.obs["depth"] *= 2
        for call in (mf.get.residuals, lambda data: mf.tl.associate(data, "~ condition")):
            with pytest.raises(ValueError, match="covariate 'depth' has changed"):
                call(adata)


@pytest.mark.parametrize("family", ["gaussian", "student_t", "poisson", "negative_binomial", "bernoulli", "censored"])
def test_one_changed_value_is_noticed_in_every_family(family):
    adata = simulated(likelihood="gaussian" if family == "censored" else family)
    fitted(adata, likelihood=mf.Censored(lower=-1) if family == "censored" else family, tol=1e-4)
    table = mf.tl.associate(adata, "~ condition")
    adata.X[101, np.flatnonzero(adata.var["factor_used"])[5]] += 1
    for call in (mf.get.residuals, mf.get.score_draws, mf.tl.impute, mf.tl.uncertainty, mf.tl.diagnose, mf.pl.qq):
        with pytest.raises(ValueError, match="1 cells have other values"):
            call(adata)
    pd.testing.assert_frame_equal(mf.tl.associate(adata, "~ condition"), table)


def test_cells_that_gain_or_lose_a_modality_are_noticed():
    whole = mf.datasets.simulate(200, {"rna": 20, "adt": 6}, n_factors=2)
    mdata = mudata.MuData({"rna": whole["rna"].copy(), "adt": whole["adt"][1:].copy()})
    mf.tl.factor(mdata, 2)
    fitted_adt = mdata["adt"]
    gained = anndata.AnnData(whole["adt"].to_df(), var=fitted_adt.var, uns=fitted_adt.uns)
    for adt, message in ((fitted_adt[1:].copy(), "1 cells were removed"), (gained, "1 cells have other values")):
        mdata.mod["adt"] = adt
        with pytest.raises(ValueError, match=message):
            mf.tl.impute(mdata, "adt")


@pytest.mark.parametrize("renamed", [True, False], ids=["new names", "old names"])
def test_a_query_may_have_either_names_of_a_renamed_reference(adata, renamed):
    query = simulated(samples_per_donor=2)
    adata.var_names = [*(f"SYMBOL{i}" for i in range(17)), *adata.var_names[17:]]
    query.var_names = adata.var_names if renamed else query.var_names
    mf.tl.project(query, adata, same_donors=True)
    np.testing.assert_allclose(query.obsm["X_factor"], adata.obsm["X_factor"], atol=1e-6)


class TestResults:
    def test_a_table_goes_with_its_cells_in_any_order(self, adata):
        table = mf.get.associations(adata)
        pd.testing.assert_frame_equal(mf.get.associations(adata[::-1].copy()), table)
        for read in (mf.get.associations, mf.pl.associations):
            with pytest.raises(ValueError, match="other cells"):
                read(adata[1:].copy())
        adata.obs["condition"] = adata.obs["condition"].to_numpy()[::-1]
        with pytest.raises(ValueError, match="'condition' has changed"):
            mf.get.associations(adata)

    def test_all_of_a_tests_arguments_are_kept(self, adata, tmp_path):
        arguments = {
            "contrast": ["condition", "control", "treated"],
            "reference": {"condition": "treated"},
            "exclude": ["rna1", "rna2"],
            "method": "permutation",
            "n_permutations": 99,
            "min_cells": 3,
            "rng": 4,
        }
        table = mf.tl.associate(adata, "~ condition", **arguments, key_added="strict")
        adata.write_h5ad(tmp_path / "tested.h5ad")
        saved = anndata.read_h5ad(tmp_path / "tested.h5ad")
        stored = mf.get.associations(saved, "strict")
        assert {name: stored.attrs[name] for name in arguments} == arguments
        pd.testing.assert_frame_equal(mf.tl.associate(saved, **stored.attrs), table)
        assert saved.uns["factor"]["strict"]["min_cells"] == 3

    def test_a_second_result_under_another_name_keeps_the_first(self, adata):
        calls = {
            "invariance": lambda **name: mf.tl.invariance(adata, "condition", **name),
            "uncertainty": lambda **name: mf.tl.uncertainty(adata, n_resamples=3, **name),
            "diagnostics": lambda **name: mf.tl.diagnose(adata, refit=False, **name),
            "predictive_check": lambda **name: mf.tl.predictive_check(adata, **name),
            "latent_classes": lambda **name: mf.tl.latent_classes(adata, 3, n_init=1, **name),
            "associations": lambda **name: mf.tl.associate(adata, "~ condition", **name),
        }
        for default, call in calls.items():
            call()
            first = adata.uns["factor"][default]
            call(key_added=f"other_{default}")
            assert adata.uns["factor"][default] is first and f"other_{default}" in adata.uns["factor"]
        assert adata.obsm["other_latent_classes_probs"].shape == (480, 3) and "other_uncertainty_psi_se" in adata.var
        assert len(mf.get.diagnostics(adata, "other_diagnostics", by="feature")) == 20
        query = simulated(samples_per_donor=2)
        mf.tl.project(query, adata)
        assert {"factor_class", "other_latent_classes"} <= set(query.obs)

        fresh = fitted(simulated(samples_per_donor=2))
        fitted(adata)
        for attribute in ("obs", "var", "obsm", "varm"):
            assert set(getattr(adata, attribute)) == set(getattr(fresh, attribute))
        assert set(adata.uns["factor"]) == set(fresh.uns["factor"])

    def test_a_test_of_composition_goes_with_its_classes(self, adata):
        table = mf.tl.associate_composition(adata, "~ condition", key_added="shares")
        pd.testing.assert_frame_equal(mf.get.associations(adata, "shares"), table)
        mf.tl.latent_classes(adata, 3, n_init=1)
        with pytest.raises(KeyError, match="no shares"):
            mf.get.associations(adata, "shares")


def test_independent_means_the_same_to_every_tool():
    adata = simulated(samples_per_donor=2)
    adata.obs["library"] = adata.obs["donor"].astype(str) + adata.obs["sample"].astype(str)
    fitted(adata, donor_key=None, sample_key="library")
    for tool in (
        lambda **replicates: mf.tl.associate(adata, "~ condition", **replicates),
        lambda **replicates: mf.tl.invariance(adata, "condition", **replicates).intercepts,
        lambda **replicates: mf.tl.uncertainty(adata, n_resamples=4, **replicates),
    ):
        pd.testing.assert_frame_equal(tool(independent=True), tool(donor_key="library"))


class TestClasses:
    def test_curated_labels_outlive_a_refit(self, adata):
        mf.tl.latent_classes(adata, 2, n_init=1, key_added="cell_type")
        adata.obs["cell_type"] = curated = pd.Categorical(np.resize(["T", "B", "NK"], adata.n_obs))
        with pytest.raises(ValueError, match="already in use"):
            mf.tl.latent_classes(adata, 2, n_init=1, key_added="cell_type")
        fitted(adata)
        assert adata.obs["cell_type"].array.equals(curated)
        assert not {"factor_class", "factor_class_entropy", "cell_type_entropy"} & set(adata.obs)

    def test_labels_in_place_of_deleted_classes_outlive_a_refit(self, adata):
        del adata.obsm["factor_class_probs"]
        adata.obs["factor_class"] = "mine"
        assert (fitted(adata).obs["factor_class"] == "mine").all()

    def test_cells_that_were_classed_separately_are_refused(self, adata):
        parts = [adata[adata.obs["condition"] == level].copy() for level in adata.obs["condition"].unique()]
        for part in parts:
            mf.tl.latent_classes(part, 2, n_init=1)
        joined = anndata.concat(parts, merge="first", uns_merge="first")
        with pytest.raises(ValueError, match="classed separately"):
            mf.tl.associate_composition(joined, "~ condition")

    def test_a_stored_test_follows_their_names(self, adata):
        mf.tl.associate_composition(adata, "~ condition")
        adata.obs["factor_class"] = adata.obs["factor_class"].cat.rename_categories(["Class2", "Class1"])
        stored = mf.get.associations(adata, "latent_classes/composition")
        again = mf.tl.associate_composition(adata, "~ condition")
        assert stored["class"].tolist() == again["class"].tolist() == ["Class2", "Class1"]
        np.testing.assert_array_equal(stored["estimate"], again["estimate"])

    def test_named_classes_are_projected_under_the_new_key(self, adata):
        mf.tl.latent_classes(adata, 2, n_init=1, key_added="coarse")
        mf.tl.project(adata, adata.copy(), key_added="atlas", same_donors=True)
        assert (adata.obs["atlas_coarse"] == adata.obs["coarse"]).mean() > 0.95
        assert len(mf.tl.associate_composition(adata, "~ condition", key="atlas", classes="atlas_coarse")) == 2

    def test_a_refit_clears_the_named_results_of_a_damaged_record(self, adata):
        mf.tl.latent_classes(adata, 2, n_init=1, key_added="coarse")
        adata.uns["factor"]["factor_names"] = np.array(["a", "b"], dtype=object)
        fitted(adata)
        assert "coarse" not in adata.obs
        assert "coarse" not in adata.uns["factor"]


def test_checks_go_stale_with_the_test_that_they_judged(adata):
    mf.tl.diagnose(adata, refit=False)
    adata.obs["condition"] = adata.obs["condition"].to_numpy()[::-1]
    with pytest.raises(ValueError, match="'condition' has changed"):
        mf.get.diagnostics(adata)


def test_a_deleted_table_is_named(adata):
    del adata.uns["factor"]["associations"]["table"]
    with pytest.raises(ValueError, match=r"\['associations'\]\['table'\]"):
        mf.pl.associations(adata, show=False)


def test_a_fit_survives_columns_pulled_from_another_modalitys_fit(tmp_path):
    mdata = mf.datasets.simulate(300, {"rna": 20, "adt": 10}, n_factors=2)
    fitted(mdata["rna"], donor_key=None)
    expected = mf.get.loadings(fitted(mdata, modalities=["adt"]))
    mdata.write(tmp_path / "mixed.h5mu")
    for again in (mdata.copy(), mudata.read_h5mu(tmp_path / "mixed.h5mu")):
        np.testing.assert_array_equal(mf.get.loadings(again), expected)
