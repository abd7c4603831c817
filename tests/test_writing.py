"""Writing changes only mufactor's own slots, and changes all of them or none."""

import copy
import itertools

import anndata
import numpy as np
import pandas as pd
import pytest

import mufactor as mf
from mufactor._scverse import transaction


@pytest.fixture
def mdata():
    mdata = mf.datasets.simulate(240, {"rna": 20, "adt": 6}, n_factors=2, missing=0.2, loading_sd=1)
    mdata.var["note"] = np.arange(26)
    mdata.varm["mine"] = np.ones((26, 2))
    return mdata


@pytest.fixture
def adata(mdata):
    return anndata.AnnData(mdata["rna"].to_df(), obs=mdata.obs[["donor", "condition"]])


def fitted(data, n_factors=2, **options):
    mf.tl.factor(data, n_factors, donor_key="donor", **options)
    return data


def snapshot(data):
    parts = {None: data, **getattr(data, "mod", {})}
    entries = {}
    for (modality, part), attribute in itertools.product(parts.items(), ("obs", "var", "obsm", "varm", "uns")):
        holder = getattr(part, attribute)
        for name in holder:
            entries[modality, attribute, name] = copy.deepcopy(holder[name])
        if attribute in ("obs", "var"):
            entries[modality, attribute] = list(holder.index), list(holder.columns)
    return entries


def assert_equal(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            assert_equal(found[name], value)
    elif isinstance(expected, pd.DataFrame | pd.Series):
        assert found.equals(expected)
    else:
        np.testing.assert_equal(found, expected)


def assert_keeps(data, before):
    after = snapshot(data)
    for place, value in before.items():
        assert_equal(*((after[place], value) if len(place) == 3 else (after[place][0], value[0])))


class TestAnOutdatedMuData:
    def test_renamed_cells_and_features_keep_their_annotations(self, mdata, caplog):
        expected = fitted(mdata.copy())
        for modality in mdata.mod.values():
            modality.obs_names = "lane1_" + modality.obs_names
        mdata["rna"].var_names = [*(f"SYMBOL{i}" for i in range(15)), *mdata["rna"].var_names[15:]]
        before = snapshot(mdata)
        fitted(mdata)
        mf.tl.latent_classes(mdata, 2, n_init=1)
        mf.tl.uncertainty(mdata, n_resamples=3)
        assert_keeps(mdata, before)
        np.testing.assert_allclose(mdata.obsm["X_factor"], expected.obsm["X_factor"], atol=1e-6)
        np.testing.assert_allclose(mdata.varm["factor_loadings"], expected.varm["factor_loadings"], atol=1e-6)
        assert "mdata.obs_names" in caplog.text
        with pytest.raises(ValueError, match="can't be copied"):
            mf.tl.factor(mdata, 2, copy=True)

    def test_cells_that_were_filtered_out_get_nan(self, mdata):
        kept = mdata.obs_names[10:]
        for name, modality in list(mdata.mod.items()):
            mdata.mod[name] = modality[modality.obs_names.isin(kept)].copy()
        before = snapshot(mdata)
        scores = mf.get.scores(fitted(mdata))
        assert_keeps(mdata, before)
        assert np.isnan(mdata.obsm["X_factor"][:10]).all()
        mdata.update()
        pd.testing.assert_frame_equal(mf.get.scores(mdata), scores)

    @pytest.mark.filterwarnings("ignore:.*not unique")
    def test_cells_without_a_row_are_refused(self, mdata):
        mdata.mod["rna"] = anndata.concat([mdata["rna"], mdata["rna"][:5]], index_unique=None)
        mdata["rna"].obs_names = [*mdata.obs_names, *"abcde"]
        with pytest.raises(ValueError, match=r"5 of the modalities' cells.*update"):
            mf.tl.factor(mdata, 2)


class TestCollisions:
    @pytest.mark.parametrize(
        ("attribute", "name"),
        [
            ("uns", "cell"),
            ("uns", "cell_id"),
            ("obsm", "X_cell"),
            ("var", "cell_mean"),
            ("var", "cell_index"),
            ("varm", "cell_loadings"),
        ],
    )
    def test_a_slot_of_the_user_is_never_replaced(self, adata, attribute, name):
        values = {"uns": 5, "obsm": np.ones((240, 2)), "var": np.arange(20), "varm": np.ones((20, 2))}
        getattr(adata, attribute)[name] = values[attribute]
        before = snapshot(adata)
        with pytest.raises(ValueError, match=rf"{attribute}\['{name}'\] is already in use.*key_added"):
            fitted(adata, key_added="cell")
        assert_equal(snapshot(adata), before)

    def test_nor_removed_by_a_second_fit(self, adata):
        adata.obs["cell_class"] = "T"
        adata.var["cell_sample_var"] = 1.0
        adata.obsm["cell_size_factors"] = np.ones((240, 1))
        before = snapshot(adata)
        fitted(adata, key_added="cell").uns["cell"]["note"] = "mine"
        fitted(adata, 1, key_added="cell")
        assert_keeps(adata, before)
        assert adata.uns["cell"]["note"] == "mine"
        with pytest.raises(ValueError, match=r"obs\['cell_class'\] is already in use"):
            mf.tl.latent_classes(adata, 2, key="cell")

    @pytest.mark.parametrize("keys", [("factor", "factor_scaled"), ("factor_scaled", "factor")])
    def test_one_key_cannot_take_a_slot_of_another(self, adata, keys):
        before = snapshot(fitted(adata, key_added=keys[0]))
        with pytest.raises(ValueError, match="X_factor_scaled"):
            fitted(adata, 1, key_added=keys[1])
        assert_equal(snapshot(adata), before)

    @pytest.mark.parametrize("name", ["model", "params", "results", "invariance", "feature_diagnostics", "note", "id"])
    def test_a_result_cannot_take_the_name_of_anything_else(self, adata, name):
        fitted(adata).uns["factor"]["note"] = "mine"
        with pytest.raises(ValueError, match="key_added"):
            mf.tl.associate(adata, "~ condition", key_added=name)

    def test_a_comparison_of_numbers_of_factors_replaces_only_another(self, adata):
        adata.uns["mine"] = pd.DataFrame({"a": [1]})
        with pytest.raises(ValueError, match="key_added"):
            mf.tl.select_n_factors(adata, [1, 2], key_added="mine")
        for candidates in ([1, 2], [2, 3]):
            mf.tl.select_n_factors(adata, candidates, n_folds=2, key_added="numbers")
        assert list(adata.uns["numbers"].index) == [2, 3]

    def test_a_fit_whose_record_is_lost_is_still_replaced_whole(self, adata):
        mf.tl.latent_classes(fitted(adata), 2, n_init=1)
        del adata.uns["factor"]
        fitted(adata, 1)
        assert adata.obsm["X_factor"].shape == (240, 1) and "factor_class" not in adata.obs


@pytest.mark.parametrize("tool", ["factor", "project", "latent_classes", "uncertainty"])
def test_an_interrupt_at_any_write_leaves_the_object_as_it_was(mdata, monkeypatch, tool):
    mf.tl.latent_classes(fitted(mdata), 2, n_init=1)
    mf.tl.uncertainty(mdata, n_resamples=3)
    mdata.obs["later"] = 1
    reference, before = mdata.copy(), snapshot(mdata)
    commit, assign = transaction.Transaction.commit, transaction._assign
    n_interrupts = itertools.count()

    def commit_after_interrupts(self):
        """Interrupt the first write, then the second, and so on, until there is none left to interrupt."""
        for fatal in n_interrupts:
            writes = itertools.count()

            def interrupted(*arguments, fatal=fatal, writes=writes):
                assign(*arguments)
                if next(writes) == fatal:
                    raise KeyboardInterrupt

            monkeypatch.setattr(transaction, "_assign", interrupted)
            try:
                return commit(self)
            except KeyboardInterrupt:
                assert_equal(snapshot(mdata), before)

    monkeypatch.setattr(transaction.Transaction, "commit", commit_after_interrupts)
    calls = {
        "factor": lambda: fitted(mdata, 1),
        "project": lambda: mf.tl.project(mdata, reference),
        "latent_classes": lambda: mf.tl.latent_classes(mdata, 3, n_init=1),
        "uncertainty": lambda: mf.tl.uncertainty(mdata, n_resamples=4),
    }
    calls[tool]()
    assert next(n_interrupts) > 5


def test_a_projection_whose_classes_fail_writes_nothing(mdata):
    mdata.obs["lane"] = np.resize(["a", "b"], 240)
    query = mdata.copy()
    mf.tl.latent_classes(fitted(mdata), 2, batch_key="lane", n_init=1)
    query.obs["lane"] = query.obs["lane"].where(np.arange(240) > 0)
    before = snapshot(query)
    with pytest.raises(ValueError, match="1 cells have no 'lane'"):
        mf.tl.project(query, mdata)
    assert_equal(snapshot(query), before)


def test_a_result_on_a_view_leaves_the_parent_alone(adata):
    mf.tl.latent_classes(fitted(adata), 2, n_init=1)
    before, view = snapshot(adata), adata[::2]
    mf.tl.associate_composition(view, "~ condition")
    assert_equal(snapshot(adata), before)
    assert "composition" in view.uns["factor"]["latent_classes"]
