"""A million cells from disk, 100,000 sparse peaks, and Dask with one worker and two."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import anndata
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import psutil
from common import measured, print_table, timed
from distributed import Client, LocalCluster, wait
from inputs import N_FACTORS, counts, log_normalised
from scipy import sparse
from speed_gaussian import joined

import mufactor as mf

fit = partial(mf.tl.factor, n_factors=N_FACTORS, donor_key="donor", progress=False)


def write_copies(path: Path, matrix: sparse.csr_matrix, donors: np.ndarray, n_copies: int) -> None:
    """Write the same cells several times over, each time as new donors."""
    obs = pd.DataFrame({"donor": np.concatenate([donors + 100 * copy for copy in range(n_copies)])}).rename(index=str)
    anndata.AnnData(obs=obs, var=pd.DataFrame(index=map(str, range(matrix.shape[1])))).write_h5ad(path)
    with h5py.File(path, "a") as file:
        anndata.io.write_elem(file, "X", matrix, dataset_kwargs={"indptr_dtype": "int64"})
        for _ in range(n_copies - 1):
            anndata.io.sparse_dataset(file["X"]).append(matrix)


def fit_file(path: str) -> None:
    """Run in a process of its own, so that the memory is the whole process's."""
    adata = anndata.read_h5ad(path, backed="r")
    before = psutil.Process().memory_info().rss / 1e6
    seconds, memory = measured(partial(fit, adata))
    print(seconds, before + memory)


def disk() -> None:
    mdata, rows = log_normalised(100_000), []
    matrix, donors = joined(mdata).X, mdata.obs["donor"].cat.codes.to_numpy(dtype=int)
    with tempfile.TemporaryDirectory() as folder:
        for n_copies in (1, 1, 10):
            write_copies(path := Path(folder) / "cells.h5ad", matrix, donors, n_copies)
            output = subprocess.run([sys.executable, __file__, "--file", path], capture_output=True, check=True).stdout
            seconds, memory = map(float, output.split())
            rows.append({"cells": f"{n_copies * 100_000:,}", "seconds": seconds, "MB, whole process": round(memory)})
    print_table("From a backed .h5ad, 2,100 features", rows[1:])  # The first run compiles the kernels.


def peaks() -> None:
    rng, n_cells, n_peaks = np.random.default_rng(0), 20_000, 100_000
    loadings = np.zeros((N_FACTORS, n_peaks), np.float32)
    loadings[np.arange(n_peaks) % N_FACTORS, np.arange(n_peaks)] = rng.uniform(0.2, 0.9, n_peaks)
    level = rng.normal(-4, 0.7, n_peaks).astype(np.float32)
    rates = (
        np.exp(rng.standard_normal((200, N_FACTORS), np.float32) @ loadings + level) for _ in range(n_cells // 200)
    )
    matrix = sparse.vstack([sparse.csr_array(rng.random(rate.shape, np.float32) < rate) for rate in rates]).astype("f4")
    tf_idf = (
        sparse.diags_array(1e4 / matrix.sum(axis=1)) @ matrix @ sparse.diags_array(n_cells / (matrix.sum(axis=0) + 1))
    )
    adata = anndata.AnnData(tf_idf.log1p().astype(np.float32).sorted_indices(), obs={"donor": np.arange(n_cells) % 12})
    del matrix, tf_idf
    seconds, memory = measured(partial(fit, adata))
    row = {"non-zero": f"{adata.X.nnz / n_cells / n_peaks:.1%}", "seconds": seconds, "MB above input": round(memory)}
    print_table("20,000 cells × 100,000 TF-IDF peaks", [row])


def cluster() -> None:
    rows = []
    for name, mdata in (
        ("Gaussian, 400,000", log_normalised(400_000)),
        ("counts, 30,000", counts(30_000, n_proteins=0)),
    ):
        row, matrix = {"data": name}, mdata["rna"].X
        for n_workers in (1, 2):
            settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
            with LocalCluster(n_workers=n_workers, **settings) as workers, Client(workers) as client:
                chunks = np.array_split(np.arange(mdata.n_obs), 24 if "Gaussian" in name else 4)
                placed = client.scatter([matrix[cells] for cells in chunks])
                shapes = [(len(cells), matrix.shape[1]) for cells in chunks]
                pieces = [da.from_delayed(*pair, meta=matrix[:0]) for pair in zip(placed, shapes, strict=True)]
                adata = anndata.AnnData(da.concatenate(pieces).persist(), obs=mdata.obs[["donor"]])
                wait(adata.X)
                fit(adata, tol=1, max_iter=3)  # Each worker loads the kernels.
                row[f"{n_workers} workers, seconds"] = timed(partial(fit, adata))
        rows.append(row | {"speed-up": row["1 workers, seconds"] / row["2 workers, seconds"]})
    print_table("A LocalCluster of single-threaded workers, 2,000 genes", rows)


def main() -> None:
    for part in (disk, peaks, cluster):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()


if __name__ == "__main__":
    fit_file(sys.argv[2]) if "--file" in sys.argv else main()
