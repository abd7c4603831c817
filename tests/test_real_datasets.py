import shutil

import anndata
import mudata
import numpy as np
import pandas as pd
import pooch
import pytest
import requests
from scipy import sparse

import mufactor as mf

LOADERS = {
    "glioblastoma": "zhao2021_glioblastoma.h5ad",
    "bmmc_cite": "neurips2021_bmmc_cite.h5mu",
    "tcga_breast": "tcga_breast.h5mu",
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache on a machine that is offline."""

    def offline(*_, **__):
        raise requests.ConnectionError("offline")

    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", offline)
    monkeypatch.setenv("MUFACTOR_DATA_DIR", str(tmp_path))
    return tmp_path


def assert_same_table(found, expected):
    assert list(found.dtypes.astype(str)) == list(expected.dtypes.astype(str))
    pd.testing.assert_frame_equal(
        found.astype(object), expected.astype(object), check_index_type=False, check_column_type=False
    )


@pytest.mark.filterwarnings("ignore:.*var_names:UserWarning")
@pytest.mark.parametrize(("name", "prepared"), LOADERS.items())
def test_loaders_give_the_prepared_data(shared, cache, name, prepared):
    for file in (shared / "data/original").iterdir():
        shutil.copy(file, cache)
    found = getattr(mf.datasets, name)()
    expected = (mudata.read_h5mu if prepared.endswith("h5mu") else anndata.read_h5ad)(shared / "data" / prepared)
    assert_same_table(found.obs, expected.obs[[column for column in expected.obs if ":" not in column]])
    found_parts, expected_parts = (getattr(data, "mod", {"X": data}) for data in (found, expected))
    assert list(found_parts) == list(expected_parts)
    for ours, theirs in zip(found_parts.values(), expected_parts.values(), strict=True):
        assert (type(ours.X), ours.X.dtype) == (type(theirs.X), theirs.X.dtype)
        # The prepared values keep 15 digits.
        np.testing.assert_allclose(sparse.csr_array(ours.X).toarray(), sparse.csr_array(theirs.X).toarray(), rtol=1e-13)
        assert_same_table(ours.obs, theirs.obs)
        assert_same_table(ours.var, theirs.var)
    found.write(cache / prepared)


@pytest.mark.parametrize("name", LOADERS)
def test_offline_error_says_what_to_fetch_and_where_to_put_it(cache, name):
    with pytest.raises(ConnectionError, match=r"https://raw\.githubusercontent\.com/.*MUFACTOR_DATA_DIR") as error:
        getattr(mf.datasets, name)()
    assert str(cache) in str(error.value)


def test_a_damaged_file_is_never_read(cache, monkeypatch):
    (cache / "breast.TCGA.rda").write_bytes(b"cut short")
    with pytest.raises(ConnectionError, match="no intact copy"):
        mf.datasets.tcga_breast()
    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", lambda *_: None)  # It "downloads" an empty file.
    with pytest.raises(ValueError, match="SHA256"):
        mf.datasets.tcga_breast()
