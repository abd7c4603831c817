from pathlib import Path

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from stored_tables import leaves, rich_fit

import mufactor as mf
from mufactor._data.hashes import hash_source
from mufactor._data.source import Source
from mufactor._store.fingerprint import hash_numbers

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr")


def test_slots():
    mdata = mf.datasets.simulate(300, {"rna": 40, "adt": 8}, n_factors=2, n_donors=4, missing=0.2)
    mf.tl.factor(mdata, 2, donor_key="donor")
    for slot in ("X_factor", "factor_variance", "X_factor_scaled"):
        assert type(mdata.obsm[slot]) is np.ndarray and mdata.obsm[slot].shape == (300, 2)
    for slot, width in (("factor_loadings", 2), ("factor_donor_effects", 4)):
        np.testing.assert_array_equal(mdata.varm[slot], np.vstack([mdata["rna"].varm[slot], mdata["adt"].varm[slot]]))
        assert mdata.varm[slot].shape == (48, width)
    for column in ("factor_psi", "factor_donor_var", "factor_mean", "factor_used"):
        np.testing.assert_array_equal(mdata.var[column], np.r_[mdata["rna"].var[column], mdata["adt"].var[column]])
    record = mdata.uns["factor"]
    assert list(record["donors"]) == ["donor1", "donor2", "donor3", "donor4"] and record["converged"]
    assert record["params"]["donor_key"] == "donor" and record["params"]["n_factors"] == 2
    np.testing.assert_allclose(np.diag(record["factor_covariance"]), 1)

    standardised, scores = mf.get.loadings(mdata).to_numpy(), mdata.obsm["X_factor"]
    by_modality = np.split(standardised, [8], axis=1)
    explained = np.array([np.sum(record["factor_covariance"] @ part * part) for part in by_modality]) + 1
    weights = np.repeat(explained.mean() / explained, [8, 40])
    np.testing.assert_allclose(
        mdata.obsm["X_factor_scaled"] @ mdata.obsm["X_factor_scaled"].T,
        scores @ (standardised * weights) @ standardised.T @ scores.T,
        atol=1e-8,
    )
    shares = mf.get.variance_explained(mdata, by="feature")
    np.testing.assert_allclose(shares.iloc[:, :2], standardised.T**2)
    assert shares["Factor1"].sum() > shares["Factor2"].sum() and ((standardised**3).sum(axis=1) > 0).all()
    rebuilt = mdata["rna"].var["factor_mean"].to_numpy() + scores @ mdata["rna"].varm["factor_loadings"].T
    rebuilt += mdata["rna"].varm["factor_donor_effects"].T[mdata.obs["donor"].cat.codes]
    np.testing.assert_allclose((mdata["rna"].X - rebuilt).var(axis=0), mdata["rna"].var["factor_psi"], rtol=0.2)


@pytest.mark.parametrize("oblique", ["sparse", "promax"])
def test_an_oblique_rotation_describes_the_same_model(oblique):
    mdata = mf.datasets.simulate(500, {"rna": 40}, n_factors=3)
    models = [
        mf.get.model(mf.tl.factor(mdata, 3, donor_key="donor", rotation=r, moderate=False, copy=True))
        for r in (oblique, "varimax", None)
    ]
    for model in models:
        np.testing.assert_allclose(model.get_covariance(), models[0].get_covariance(), atol=1e-9)
        np.testing.assert_allclose(np.diag(model.factor_covariance_), 1, atol=1e-12)
    assert np.abs(models[0].factor_covariance_ - np.eye(3)).max() > 0.01 and "shared" in models[0].variance_explained_


def assert_same_fit(data, expected):
    pd.testing.assert_frame_equal(mf.get.variance_explained(data), mf.get.variance_explained(expected))
    pd.testing.assert_frame_equal(mf.get.donor_scores(data), mf.get.donor_scores(expected))
    np.testing.assert_array_equal(mf.get.residuals(data), mf.get.residuals(expected))


@pytest.mark.parametrize("suffix", ["h5mu", "zarr"])
def test_mudata_round_trip(tmp_path, suffix):
    mdata, path = rich_fit(), tmp_path / f"fit.{suffix}"
    mdata.write(path) if suffix == "h5mu" else mdata.write_zarr(path)
    assert_same_fit(mudata.read_h5mu(path) if suffix == "h5mu" else mudata.read_zarr(path), mdata)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_anndata_round_trip(tmp_path, suffix):
    adata = mf.datasets.simulate(100, {"rna": 20}, n_factors=1)["rna"].copy()
    adata.obs["donor"] = np.arange(100)
    mf.tl.factor(adata, 1, donor_key="donor")
    getattr(adata, f"write_{suffix}")(tmp_path / f"fit.{suffix}")
    assert_same_fit(getattr(anndata, f"read_{suffix}")(tmp_path / f"fit.{suffix}"), adata)


def test_a_later_format_and_a_missing_fit_are_refused():
    mdata = mf.datasets.simulate(100, {"rna": 20}, n_factors=1)
    with pytest.raises(KeyError, match=r"Run `mf\.tl\.factor`"):
        mf.get.scores(mdata)
    mf.tl.factor(mdata, 1)
    mdata.uns["factor"]["format_version"] += 1
    with pytest.raises(ValueError, match="Upgrade mufactor"):
        mf.get.model(mdata)


def test_each_array_is_stored_once():
    mdata = mf.datasets.simulate(400, {"rna": 37}, n_factors=2, n_donors=11)
    mf.tl.factor(mdata, 2, donor_key="donor")
    arrays = {path: value for path, value in leaves(mdata.uns["factor"]) if np.size(value) >= 37}
    # The donors' offsets, and the variance that their uncertainty adds.
    assert sorted(path[-1] for path, value in arrays.items() if value.shape == (11, 37)) == ["eta_variance", "offsets"]
    floats = [value for value in arrays.values() if value.dtype.kind == "f" and value.std() > 0]
    assert len({value.tobytes() for value in floats}) == len(floats)


def test_the_manual_lists_every_field():
    mdata = rich_fit()
    manual = (Path(__file__).parents[1] / "docs/storage.md").read_text(encoding="utf-8")
    record = mdata.uns["factor"]
    names = {name for path, _ in leaves({"model": record["model"], "source": record["source"]}) for name in path}
    assert not {name for name in {*names, *record} if not name.isdigit() and f"`{name}`" not in manual}


@given(st.integers(0, 2**32 - 1))
def test_a_fingerprint_depends_on_the_values_alone(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(20, 7)) * 10.0 ** rng.integers(-20, 20) * (rng.random((20, 7)) < 0.6)
    values[0, 0] = np.nan
    hashes = hash_numbers(values)
    for same in (values.astype(np.float32), sparse.csr_array(values), np.where(values == 0, -0.0, values)):
        np.testing.assert_array_equal(hash_source(Source(same, np.arange(20))), hashes)
    row, column = rng.integers(1, 20), rng.integers(7)
    for change in (lambda value: value * 1.000001 or 1.0, lambda value: -value or 1.0, lambda _: np.nan):
        changed = values.copy()
        changed[row, column] = change(values[row, column])
        assert np.flatnonzero(hash_numbers(changed) != hashes).tolist() == [row]


def test_the_hashes_are_those_of_the_format():
    """The same sum in Python's integers, from the bits of single precision. Stored files depend on it."""

    def scrambled(number):
        number = (number + 1) * 0x9E3779B97F4A7C15 % 2**64
        number = (number ^ number >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        number = (number ^ number >> 27) * 0x94D049BB133111EB % 2**64
        return number ^ number >> 31

    row = [0.1, 0.0, -3.0, 12345.678]
    bits = [int(np.float64(np.float32(value)).view(np.uint64)) >> 29 for value in row]
    total = sum((scrambled(column) | 1) * value for column, value in enumerate(bits)) % 2**64
    assert hash_numbers(np.array([row])).item() == total >> 32
