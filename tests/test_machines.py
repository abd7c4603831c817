"""The package keeps to a machine's limits, and gives the same results on any."""

import json
import os
import subprocess
import sys
from pathlib import Path

import anndata as ad
import joblib
import numpy as np
import psutil
import pytest
from threadpoolctl import ThreadpoolController

import mufactor as mf
from mufactor._util import compiled, memory, parallel

GB = 10**9
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has cgroups and enforces rlimits.")


def run_python(code, folder, **variables):
    """Run a script beside copies of the package's modules, which spares importing all of it."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "SLURM_"))}
    for module in (compiled, memory):
        source = Path(module.__file__)
        (folder / source.name).write_text(source.read_text())
    (folder / "script.py").write_text(code)
    ran = subprocess.run([sys.executable, "script.py"], cwd=folder, env=inherited | variables, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    return json.loads(ran.stdout)


@pytest.mark.parametrize("is_writable", [True, False])
def test_kernels_run_with_or_without_a_cache(tmp_path, is_writable):
    home = tmp_path / "home"
    if not is_writable:
        # Not even root can make a folder where a file stands.
        home.touch()
        (tmp_path / "__pycache__").touch()
    code = "from compiled import kernel\n@kernel\ndef twice(x):\n    return 2 * x\nprint(twice(21))"
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(home))
    assert run_python(code, tmp_path, **folders) == 42
    assert any(tmp_path.rglob("*.nbi")) == is_writable


class TestMemory:
    @pytest.fixture(autouse=True)
    def write_kernel_files(self, tmp_path, monkeypatch):
        """Start with a machine that has much memory and no limits."""
        monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
        machine = psutil.virtual_memory()._replace(available=1000 * GB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            monkeypatch.delenv(name)

        def write(files):
            for name, text in files.items():
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(f"{text}\n")

        return write

    def assert_room(self, n_bytes, where):
        memory.require_memory(n_bytes - 0.1 * GB, "This", "")
        with pytest.raises(MemoryError, match=where):
            memory.require_memory(n_bytes + 0.1 * GB, "This", "")

    @on_linux
    @pytest.mark.parametrize(
        "files",
        [
            {"own": "0::/", "memory.max": 4 * GB, "memory.stat": f"anon {GB}\nfile {3 * GB}"},
            {"own": "0::/job/step", "job/step/memory.max": "max", "job/memory.max": 3 * GB, "memory.max": 9 * GB},
            {
                "own": "5:cpu:/other\n4:memory:/slurm/job\n0::/",
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/other/memory.limit_in_bytes": GB,
                "memory/slurm/job/memory.limit_in_bytes": 5 * GB,
                "memory/slurm/job/memory.stat": f"total_cache {3 * GB}\ntotal_rss {GB}\ntotal_shmem {GB}",
            },
            {"own": "4:memory:/docker/hidden", "memory/memory.limit_in_bytes": 3 * GB},
        ],
        ids=["container", "job", "job under version 1", "container under version 1"],
    )
    def test_cgroups(self, write_kernel_files, files):
        write_kernel_files(files)
        self.assert_room(3 * GB, "cgroup")

    @pytest.mark.parametrize("variables", [{"MEM_PER_NODE": "32768"}, {"MEM_PER_CPU": "8192", "CPUS_ON_NODE": "4"}])
    def test_slurm(self, monkeypatch, variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", value)
        self.assert_room(32 * 2**30 - psutil.Process().memory_info().rss, "Slurm")

    def test_a_slurm_job_with_all_memory(self, monkeypatch):
        monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
        self.assert_room(1000 * GB, "this machine")

    def test_a_fit_is_refused_in_a_job_that_is_full(self, monkeypatch):
        mdata = mf.datasets.simulate(200, {"rna": 20}, n_factors=2)
        monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
        with pytest.raises(MemoryError, match="Slurm"):
            mf.tl.factor(mdata, 2)

    @on_linux
    @pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
    def test_what_an_rlimit_is_said_to_leave_can_be_allocated(self, tmp_path, limit):
        code = f"""
import json, resource, memory
resource.setrlimit(resource.{limit}, (300_000_000, resource.getrlimit(resource.{limit})[1]))
def outcome(action, *arguments):
    try:
        action(*arguments)
    except MemoryError as error:
        return str(error)
sizes = (200_000_000, 299_000_000)
print(json.dumps([[outcome(memory.require_memory, size, "This", ""), outcome(bytes, size)] for size in sizes]))
"""
        small, (refusal, failure) = run_python(code, tmp_path)
        assert small == [None, None]
        assert "ulimit" in refusal and failure is not None


@pytest.mark.parametrize(("asked", "expected"), [("", 6), ("1", 1), ("3,2", 3)])
def test_threads_are_used_where_no_blas_is_seen(monkeypatch, asked, expected):
    no_libraries = ThreadpoolController().select(internal_api="none")
    monkeypatch.setattr(parallel, "_libraries", lambda: no_libraries)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 6)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    with parallel.instead_of_blas():
        assert len(parallel.shares(600)) == expected


@pytest.fixture(scope="module")
def counts():
    """Enough for several tiles, with the donors' cells mixed."""
    whole = mf.datasets.simulate(1500, {"rna": 200}, n_factors=2, likelihood="negative_binomial", mean_count=1)
    order = np.random.default_rng(0).permutation(1500)
    adata = ad.AnnData(whole["rna"].X[order], obs=whole.obs.iloc[order].copy())
    mf.tl.factor(adata, 2, donor_key="donor", progress=False)
    return adata


def test_residuals_are_the_same_in_any_number_of_threads(counts, monkeypatch):
    monkeypatch.setattr(parallel, "n_threads", lambda: 1)
    alone = mf.get.residuals(counts)
    monkeypatch.setattr(parallel, "n_threads", lambda: 5)
    np.testing.assert_allclose(mf.get.residuals(counts), alone, atol=1e-4)
