"""Files and Dask give what memory gives."""

import os
import signal
import tracemalloc

import anndata
import dask
import dask.array as da
import mudata
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from scipy import sparse

import mufactor as mf
from mufactor._data import blocks
from mufactor._data import dask as cluster

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr")
OPTIONS = {"n_factors": 3, "donor_key": "donor", "covariates": "~ depth"}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ENTRIES", 20_000)
    monkeypatch.setattr(blocks, "CACHED_ENTRIES", 0)


def make(kind):
    """Sparse RNA, and dense proteins that some cells lack and that come in another order."""
    mdata = mf.datasets.simulate(
        900, {"rna": 80, "adt": 10}, n_factors=3, missing=0.2, likelihood={"rna": "negative_binomial"}, mean_count=0.25
    )
    rng = np.random.default_rng(0)
    if kind == "gaussian":
        mdata["rna"].X = mdata["rna"].X.log1p()
    shuffled = mudata.MuData({name: adata[rng.permutation(adata.n_obs)].copy() for name, adata in mdata.mod.items()})
    shuffled.obs["donor"], shuffled.obs["depth"] = mdata.obs["donor"], rng.normal(size=900)
    return shuffled


@pytest.fixture(scope="module", params=["gaussian", "counts"])
def case(request):
    return make(request.param), mf.tl.factor(make(request.param), **OPTIONS, copy=True)


def assert_same_slots(data, expected):
    for slot in ("X_factor", "factor_variance"):
        np.testing.assert_allclose(data.obsm[slot], expected.obsm[slot], atol=1e-4)
    np.testing.assert_allclose(data.varm["factor_loadings"], expected.varm["factor_loadings"], atol=1e-4)


def assert_same(data, expected):
    assert_same_slots(data, expected)
    np.testing.assert_allclose(mf.get.residuals(data, "adt"), mf.get.residuals(expected, "adt"), atol=1e-3)


def in_dask(mdata):
    mdata = mdata.copy()
    mdata["rna"].X = da.from_array(mdata["rna"].X, chunks=(250, -1), asarray=False)
    mdata["adt"].X = da.from_array(mdata["adt"].X, chunks=(170, 6))
    return mdata


def test_backed_h5mu(case, tmp_path):
    mdata, expected = case
    mdata.write(tmp_path / "data.h5mu")
    backed = mudata.read_h5mu(tmp_path / "data.h5mu", backed=True)
    mf.tl.factor(backed, **OPTIONS)
    assert_same(backed, expected)
    backed.file.close()


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix, lambda matrix: matrix.toarray()])
def test_backed_h5ad_and_zarr(case, tmp_path, form):
    adata = anndata.AnnData(form(case[0]["rna"].X), obs=case[0].obs.loc[case[0]["rna"].obs_names, ["donor", "depth"]])
    adata.var["highly_variable"] = np.arange(80) % 4 > 0
    adata.write_h5ad(tmp_path / "data.h5ad")
    adata.write_zarr(tmp_path / "data.zarr")
    backed, stored = (
        anndata.read_h5ad(tmp_path / "data.h5ad", backed="r"),
        zarr.open(tmp_path / "data.zarr", mode="r")["X"],
    )
    streamed = anndata.AnnData(
        stored if isinstance(stored, zarr.Array) else anndata.io.sparse_dataset(stored), obs=adata.obs, var=adata.var
    )
    expected = mf.tl.factor(adata, **OPTIONS, copy=True)
    for data in (backed, streamed):
        mf.tl.factor(data, **OPTIONS)
        assert_same_slots(data, expected)
    assert backed.isbacked and not isinstance(streamed.X, np.ndarray) and not sparse.issparse(streamed.X)
    with pytest.raises(ValueError, match="to_memory"):
        mf.tl.factor(backed[:500], **OPTIONS)
    backed.file.close()


def test_dask_on_the_active_scheduler(case):
    mdata, calls = in_dask(case[0]), []

    def scheduler(graph, keys, **options):
        calls.append(keys)
        return dask.get(graph, keys, **options)

    with dask.config.set(scheduler=scheduler):
        mf.tl.factor(mdata, **OPTIONS)
    assert calls and isinstance(mdata["rna"].X, da.Array)
    assert_same(mdata, case[1])


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_cluster_survives_the_loss_of_a_worker(monkeypatch):
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**settings) as workers, Client(workers) as client:
        victim, total, passes = next(iter(client.run(os.getpid).values())), cluster.total, []

        def kill_midway(*arguments):
            passes.append(None)
            if len(passes) == 4:
                os.kill(victim, signal.SIGKILL)
            return total(*arguments)

        monkeypatch.setattr(cluster, "total", kill_midway)
        for kind in ("gaussian", "counts"):
            mdata = in_dask(make(kind))
            mf.tl.factor(mdata, **OPTIONS)
            assert_same(mdata, mf.tl.factor(make(kind), **OPTIONS, copy=True))
        assert victim not in client.run(os.getpid).values()


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
def test_sparse_input_is_never_dense(monkeypatch, likelihood):
    monkeypatch.undo()
    X = sparse.random_array((4000, 10_000), density=0.01, format="csr", dtype=np.float32, rng=0).ceil()
    tracemalloc.start()
    mf.FactorModel(2, likelihood=likelihood, tol=1).fit(X, groups=np.arange(4000) % 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 10_000 * 4 / 2
