import shutil
import subprocess
import sys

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
    read = mudata.read_h5mu if prepared.endswith("h5mu") else anndata.read_h5ad
    expected = read(shared / "data" / prepared)
    assert_same_table(found.obs, expected.obs[[column for column in expected.obs if ":" not in column]])
    found_parts = getattr(found, "mod", {"X": found})
    expected_parts = getattr(expected, "mod", {"X": expected})
    assert list(found_parts) == list(expected_parts)
    for ours, theirs in zip(found_parts.values(), expected_parts.values(), strict=True):
        assert (type(ours.X), ours.X.dtype) == (type(theirs.X), theirs.X.dtype)
        # The prepared values keep 15 digits.
        np.testing.assert_allclose(sparse.csr_array(ours.X).toarray(), sparse.csr_array(theirs.X).toarray(), rtol=1e-13)
        assert_same_table(ours.obs, theirs.obs)
        assert_same_table(ours.var, theirs.var)
    found.write(cache / prepared)
    assert read(cache / prepared).shape == expected.shape


def test_importing_the_package_loads_nothing_that_only_the_loaders_or_the_tutorials_need():
    # anndata loads some of these itself if they are installed, so only what comes after it counts.
    script = """
import sys
import anndata, mudata
before = set(sys.modules)
import mufactor
print(*set(sys.modules) - before)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    packages = {module.partition(".")[0] for module in output.split()}
    assert packages & {"mufactor", "rdata", "pooch", "xarray", "scanpy"} == {"mufactor"}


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
