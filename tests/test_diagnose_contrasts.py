"""`contrast_shift`: how far a fault that `tl.diagnose` finds moves the stored test."""

import faults
import numpy as np
import pytest

import mufactor as mf

PAIR = ["rna1", "adt2"]


@pytest.mark.parametrize("confounded", [False, True])
def test_a_fault_moves_a_contrast_only_if_it_goes_with_the_condition(confounded):
    mdata = faults.clean(0, 1200, n_donors=12, donor_sd=0.2)
    rng = np.random.default_rng(0)
    treated = (mdata.obs["condition"] == "treated").to_numpy()
    mdata.obs["batch"] = np.where(rng.random(1200) < 0.5 + 0.3 * confounded * (2 * treated - 1), "a", "b")
    for modality in mdata.mod.values():
        shift = modality.varm["true_loadings"][:, 0] + rng.normal(0, 0.4, modality.n_vars)
        modality.X += np.outer(mdata.obs["batch"] == "a", shift)
    mf.tl.factor(mdata, **faults.FIT)
    before = mf.tl.associate(mdata, "~ condition")
    row = mf.tl.diagnose(mdata, refit=False).loc["unit_dependence"]
    assert row["flagged"]
    assert (row["contrast_shift"] > 1) == confounded
    assert ("moves condition[T.treated]" in row["advice"]) == confounded
    mf.tl.factor(mdata, **faults.FIT, covariates="~ batch")
    after = mf.tl.associate(mdata, "~ condition")
    change = abs(before["estimate"].abs().max() - after["estimate"].abs().max()) / before["se"].max()
    assert (change > 1) == confounded


@pytest.fixture
def with_pair():
    """A fit in which the residuals of `PAIR` correlate."""
    return faults.fitted(faults.plant("correlated_pair", 0).data)


def shift_by_pair(mdata, formula="~ condition", exclude=(), **arguments):
    """Find how far leaving out `PAIR` moves a test, with `tl.associate` alone. The test itself is stored last."""
    after = mf.tl.associate(mdata, formula, exclude=[*exclude, *PAIR], **arguments)
    before = mf.tl.associate(mdata, formula, exclude=exclude or None, **arguments)
    return ((after["estimate"] - before["estimate"]).abs() / before["se"]).max()


def pair_row(mdata, **options):
    return mf.tl.diagnose(mdata, refit=False, **options).loc["local_dependence"]


def test_features_at_fault_are_left_out_of_the_test(with_pair):
    expected = shift_by_pair(with_pair)
    table = mf.tl.diagnose(with_pair, refit=False)
    assert table.loc["local_dependence", "contrast_shift"] == pytest.approx(expected, rel=1e-3)
    assert list(table.index[table["contrast_shift"].notna()]) == ["local_dependence"]


@pytest.mark.parametrize(
    ("formula", "arguments"),
    [
        ("~ plate", {"contrast": ("plate", "r", "q")}),
        ("~ plate", {"reference": {"plate": "s"}}),
        ("~ plate + batch", {"terms": "batch"}),
        ("~ condition", {"groupby": "batch"}),
        ("~ condition", {"exclude": [f"rna{number}" for number in range(2, 50)]}),
    ],
)
def test_the_retest_has_the_arguments_of_the_test(with_pair, formula, arguments):
    without_arguments = shift_by_pair(with_pair, formula)
    expected = shift_by_pair(with_pair, formula, **arguments)
    assert expected != pytest.approx(without_arguments, rel=0.01)
    assert pair_row(with_pair)["contrast_shift"] == pytest.approx(expected, rel=1e-3)


def test_the_retest_leaves_out_the_units_below_min_cells():
    mdata = faults.plant("correlated_pair", 0).data
    place_in_donor = mdata.obs.groupby("donor", observed=True).cumcount()
    is_small_donor = mdata.obs["donor"].cat.codes < 2
    mdata = faults.fitted(mdata[(~is_small_donor | (place_in_donor < 3)).to_numpy()].copy())
    with_all_donors = shift_by_pair(mdata)
    expected = shift_by_pair(mdata, min_cells=50)
    assert expected != pytest.approx(with_all_donors, rel=0.01)
    assert pair_row(mdata)["contrast_shift"] == pytest.approx(expected, rel=1e-3)

    # No donor has 50 of these checked cells, but the test counted all of them.
    of_subset = pair_row(mdata, max_cells=280)["contrast_shift"]
    mf.tl.associate(mdata, "~ condition", min_cells=4)
    assert of_subset == pytest.approx(pair_row(mdata, max_cells=280)["contrast_shift"])


def test_features_that_the_test_excluded_move_nothing(with_pair):
    for modality in with_pair.mod.values():
        modality.var["symbol"] = modality.var_names.str.upper()
    mf.tl.associate(with_pair, "~ condition", exclude=["RNA1", "ADT2"], gene_symbols="symbol")
    row = pair_row(with_pair)
    assert row["contrast_shift"] == 0
    assert row["advice"].endswith("The test already leaves out the features at fault.")

    mf.tl.associate(with_pair, "~ condition", exclude="rna1")
    assert "Leaving out the 1 worst features" in pair_row(with_pair)["advice"]


def test_a_batch_in_excluded_features_moves_no_contrast():
    mdata = faults.clean(0, 1200, n_donors=12, donor_sd=0.2)
    rng = np.random.default_rng(0)
    is_in_batch = rng.random(1200) < np.where(mdata.obs["condition"] == "treated", 0.8, 0.2)
    mdata.obs["batch"] = np.where(is_in_batch, "a", "b")
    rna = mdata["rna"]
    rna.X += np.outer(is_in_batch, 2 * rna.varm["true_loadings"][:, 0] + rng.normal(0, 0.4, rna.n_vars))
    faults.fitted(mdata)

    def shift(exclude):
        mf.tl.associate(mdata, "~ condition", exclude=exclude)
        return mf.tl.diagnose(mdata, refit=False).loc["unit_dependence", "contrast_shift"]

    assert shift(exclude=None) > 2
    assert shift(exclude=rna.var_names) < 1


def test_the_latest_test_of_these_cells_is_run_again(with_pair):
    of_condition = shift_by_pair(with_pair)
    of_plate = shift_by_pair(with_pair, "~ plate", key_added="plates")
    assert of_plate != pytest.approx(of_condition, rel=0.01)
    assert pair_row(with_pair)["contrast_shift"] == pytest.approx(of_plate, rel=1e-3)

    with_pair.obs["plate"] = np.roll(with_pair.obs["plate"], 1)
    assert pair_row(with_pair)["contrast_shift"] == pytest.approx(of_condition, rel=1e-3)

    row = pair_row(with_pair[::2].copy())
    assert row["flagged"]
    assert np.isnan(row["contrast_shift"])


def test_a_fit_without_its_donors_is_told_of_them():
    adata = faults.fitted(faults.single(), {"donor_key": None})
    mf.tl.associate(adata, "~ condition", donor_key="donor")
    row = mf.tl.diagnose(adata, refit=False).loc["unit_dependence"]
    assert "`donor_key='donor'`" in row["advice"]
    assert "The test already compares donors" in row["advice"]
    assert row["contrast_shift"] == 0
