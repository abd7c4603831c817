"""Files of every released format open whole, and a damaged record is an error that names the field."""

import copy
import shutil
from pathlib import Path

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from stored_tables import leaves, rich_fit, tables_of

import mufactor as mf
from mufactor._scverse.classes import load_classes
from mufactor._scverse.stored import Stored

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr")
FOLDER = Path(__file__).parent / "data/format_1"
FILES = ["gaussian.h5ad", "no_donors.h5ad", "projection.h5ad", "counts.zarr.zip", "every_tool.h5mu"]


@pytest.fixture
def read(tmp_path):
    def read(name):
        if name.endswith(".zip"):
            shutil.unpack_archive(FOLDER / name, tmp_path / "store.zarr")
            return anndata.read_zarr(tmp_path / "store.zarr")
        return mudata.read_h5mu(FOLDER / name) if name.endswith(".h5mu") else anndata.read_h5ad(FOLDER / name)

    return read


def assert_expected_tables(data):
    found = tables_of(data)
    assert found.keys() == data.uns["expected"].keys()
    for name, expected in data.uns["expected"].items():
        # For counts these come from an iteration, which stopped at changes of 1e-4 when they were stored.
        is_iterated = name.startswith(("imputed", "residuals")) and mf.get.model(data).objective_ == "variational_bound"
        np.testing.assert_allclose(found[name], expected, rtol=1e-3 if is_iterated else 1e-5, atol=1e-6, err_msg=name)


class TestFormat1:
    @pytest.mark.parametrize("name", FILES)
    def test_it_gives_the_tables_that_it_gave(self, read, name):
        data = read(name)
        assert_expected_tables(data)
        assert data.uns["factor"]["format_version"] == 1

    @pytest.mark.parametrize("name", FILES)
    def test_it_can_be_projected_onto_and_reported(self, read, name, tmp_path):
        data = read(name)
        query = data.copy()
        mf.tl.project(query, data, same_donors=True)
        np.testing.assert_allclose(query.obsm["X_factor"], data.obsm["X_factor"], atol=0.02)
        assert query.uns["factor"]["format_version"] == 2
        mf.report(data, tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text(encoding="utf-8")
        assert "is left out" not in page and "be run" not in page and "of this object" not in page

    def test_a_new_result_upgrades_it_and_keeps_the_others(self, read, tmp_path):
        data = read("every_tool.h5mu")
        data.uns["factor"]["note"] = "mine"
        before = dict(data.uns["factor"])
        mf.tl.associate(data, "~ lane", key_added="lanes")
        data.write(tmp_path / "again.h5mu")
        again = mudata.read_h5mu(tmp_path / "again.h5mu")
        assert again.uns["factor"]["format_version"] == 2 and again.uns["factor"]["note"] == "mine"
        assert_expected_tables(again)
        np.testing.assert_array_equal(mf.get.associations(again)["pvalue"], before["associations"]["table"]["pvalue"])
        composition = before["latent_classes"]["composition"]["table"]
        np.testing.assert_array_equal(mf.get.associations(again, "latent_classes/composition")["se"], composition["se"])
        np.testing.assert_allclose(mf.tl.associate_composition(again, "~ condition")["se"], composition["se"])
        pd.testing.assert_frame_equal(mf.get.diagnostics(again), before["diagnostics"], check_index_type=False)
        for plot in ("invariance", "stability", "residual_correlation", "predictive_check", "composition", "n_factors"):
            assert getattr(mf.pl, plot)(again, return_fig=True).axes

    def test_every_family_and_term(self, read):
        mdata = read("every_family.h5mu")
        model = mf.get.model(mdata)
        loadings = model.components_[:, model.modalities_["rna"]].T
        np.testing.assert_allclose(loadings, mdata["rna"].varm["factor_loadings"])
        assert model.likelihood["plasma"].lower == -1
        again = mdata.copy()
        mf.tl.project(again, mdata, same_donors=True)
        np.testing.assert_allclose(again.obsm["X_factor"], mdata.obsm["X_factor"], atol=0.02)
        assert np.nanstd(mf.get.residuals(mdata)) == pytest.approx(1, abs=0.1)
        np.testing.assert_allclose(again.obsm["factor_class_probs"], mdata.obsm["factor_class_probs"], atol=0.05)
        stored = mf.get.associations(mdata)
        np.testing.assert_allclose(mf.tl.associate(mdata.copy(), "~ group")["estimate"], stored["estimate"], rtol=1e-5)

    def test_a_refit_clears_all_that_it_wrote(self, read):
        data = read("every_tool.h5mu")
        mf.tl.factor(data, 1, donor_key="donor")
        assert not {"factor_class_probs", "X_factor_adjusted"} & set(data.obsm) and "factor_class" not in data.obs
        assert "factor_loadings_se" not in data["rna"].varm and "associations" not in data.uns["factor"]

    def test_it_keeps_the_checks_that_it_can_support(self, read):
        def swap_donors(data):
            data.obs["donor"] = data.obs["donor"].cat.rename_categories({"donor1": "donor2", "donor2": "donor1"})

        def flip(slot, name):
            return lambda data: np.negative(getattr(data, slot)[name][:, 0], out=getattr(data, slot)[name][:, 0])

        def change_a_cell(data):
            data.X[1] *= 3

        for change, message in (
            (swap_donors, "donor or sample of some cells has changed"),
            (flip("obsm", "X_factor"), "has been edited"),
            (flip("varm", "factor_loadings"), r"varm\['factor_loadings'\] has been edited"),
            (change_a_cell, "no longer give the stored scores"),
        ):
            data = read("gaussian.h5ad")
            change(data)
            with pytest.raises(ValueError, match=message):
                mf.tl.uncertainty(data)

    def test_its_test_is_not_shown_for_cells_that_could_not_have_given_it(self, read):
        data = read("every_tool.h5mu")
        for cells in (data.obs["condition"] == "control", data.obs["donor"] != "donor1"):
            with pytest.raises(ValueError, match="isn't one of this object"):
                mf.get.associations(data[cells.to_numpy()].copy())


def damages(value, exact):
    """Yield what may become of a field. Only with checksums can `exact` changes, to another fair value, be seen."""
    yield {"unexpected": 1}
    if isinstance(value, pd.DataFrame):
        yield "text"
    elif isinstance(value, str):
        yield 7
        if exact:
            yield value + "x"
    else:
        values = np.asarray(value)
        if values.size:
            yield values.astype(str) if values.dtype.kind in "biuf" else np.zeros(values.shape)
        yield np.stack([values, values])
        if values.ndim and len(values) > 1 and exact:
            yield values[1:]
        if values.dtype.kind in "fi" and np.isfinite(values).any() and exact:
            yield values + 1


def damaged_records(record, exact):
    """Yield a path, and a copy of the record with that field deleted or damaged."""
    for path, value in leaves(record):
        for replacement in (None, *damages(value, exact)):
            copied = dict(record)
            group = copied
            for name in path[:-1]:
                group[name] = dict(group[name])
                group = group[name]
            if replacement is None:
                del group[path[-1]]
            else:
                group[path[-1]] = replacement
            yield path, replacement, copied


def read_everything(data):
    load_classes(Stored(data, "factor"), "latent_classes")


def assert_names_each_field(data, exact, is_checked):
    whole, n_checked = copy.deepcopy(data.uns["factor"]), 0
    for path, replacement, record in damaged_records(whole, exact):
        if not is_checked(path, replacement):
            continue
        data.uns["factor"] = record
        with pytest.raises(ValueError, match="stored fit can't be read") as refusal:
            read_everything(data)
        # An item of a list is named by its list.
        assert repr([name for name in path if not name.isdigit()][-1]) in str(refusal.value), (path, replacement)
        n_checked += 1
    assert n_checked > 600


def test_any_damage_to_format_2_is_named(tmp_path):
    mdata = rich_fit()
    mf.tl.latent_classes(mdata, 2, n_init=1)
    mdata.write(tmp_path / "fit.h5mu")
    saved = mudata.read_h5mu(tmp_path / "fit.h5mu")

    def is_checked(path, replacement):
        # Version 3 is a later format, and a NaN that is missing says the same as one that is there.
        is_later = path == ("format_version",) and np.array_equal(replacement, 3)
        return not is_later and not (path[0] in ("aic", "bic") and replacement is None)

    assert_names_each_field(saved, exact=True, is_checked=is_checked)


def test_a_missing_or_malformed_field_of_format_1_is_named(read):
    summaries = {"n_supported", "n_empty", "n_coincident", "converged", "composition"}
    tables = {
        "associations",
        "invariance",
        "uncertainty",
        "predictive_check",
        "residual_correlation",
        "params",
        "aic",
        "bic",
    }

    def is_checked(path, replacement):
        is_table = (
            path[0] in tables or "diagnostic" in path[0] or (path[0] == "latent_classes" and path[1] in summaries)
        )
        # These were written only where they had a value, so their absence can't be told from that.
        is_optional = replacement is None and path[-1] in ("sample_key", "empty_row")
        return not is_table and not is_optional

    assert_names_each_field(read("every_family.h5mu"), exact=False, is_checked=is_checked)


@pytest.mark.parametrize(
    ("path", "damage"),
    [
        (("parameters", "loadings"), lambda values: values[1:]),
        (("parameters", "dispersion"), lambda values: -values),
        (("effects", "offsets"), lambda values: values * np.nan),
        (("effects", "donor_of_sample"), lambda values: values + 1),
        (("effects", "has_donors"), lambda _: False),
    ],
)
def test_an_impossible_value_in_format_1_is_named(read, path, damage):
    data = read("gaussian.h5ad")
    group = data.uns["factor"]["model"]["fit"][path[0]]
    group[path[1]] = damage(group[path[1]])
    with pytest.raises(ValueError, match=path[1]):
        mf.get.scores(data)


def test_a_damaged_fit_can_be_replaced():
    mdata = mf.datasets.simulate(200, {"rna": 20}, n_factors=2)
    mf.tl.factor(mdata, 2, donor_key="donor")
    mf.tl.latent_classes(mdata, 2, n_init=1)
    del mdata.uns["factor"]["model"]["psi"]
    mf.tl.factor(mdata, 1, donor_key="donor")
    assert mf.get.scores(mdata).shape == (200, 1) and "factor_class" not in mdata.obs
