"""Other shapes of data beside PCA, every method on one fit, and the cost of starting."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import numpy as np
import scanpy as sc
from anndata import AnnData
from common import measured, print_table, timed
from inputs import N_FACTORS, log_normalised
from mudata import MuData
from scipy import sparse

import mufactor as mf

FIRST_CALL = """
import time; start = time.perf_counter(); import mufactor as mf; imported = time.perf_counter()
mdata = mf.datasets.simulate(2000, likelihood={"rna": "poisson"}); mdata["rna"].X = mdata["rna"].X.log1p()
ready = time.perf_counter(); mf.tl.factor(mdata, 5, donor_key="donor")
print(imported - start, time.perf_counter() - ready)
"""


def shapes() -> Iterator[tuple[str, AnnData | MuData, int]]:
    simulate = mf.datasets.simulate
    yield "500 × 330, dense", simulate(500), 5
    yield "bulk, 200 × 20,000", simulate(200, {"rna": 20_000}, n_factors=10, n_donors=200), 10
    yield "1,000 donors, 50,000 × 2,100", log_normalised(50_000, n_donors=1000), 20
    yield "50 factors, 50,000 × 2,100", log_normalised(50_000, n_factors=50), 50
    sizes = {f"assay{i}": 200 for i in range(8)}
    yield (
        "8 modalities in 128 patterns, 20,000 × 1,600",
        simulate(20_000, sizes, n_factors=20, n_donors=24, missing=0.3),
        20,
    )


def beside_pca() -> None:
    rows = []
    for name, data, n_factors in shapes():
        ours = timed(partial(mf.tl.factor, data, n_factors, donor_key="donor", progress=False), 2)
        parts = list(data.mod.values()) if isinstance(data, MuData) else [data]
        adata = sc.concat(parts, axis=1, join="outer", fill_value=0)
        theirs = timed(partial(sc.pp.pca, adata, n_factors), 2)
        rows.append({"data": name, "tl.factor": ours, "sc.pp.pca": theirs, "ratio": ours / theirs})
    print_table("Seconds, on other shapes", rows)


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
    adata = AnnData(tf_idf.log1p().astype(np.float32).sorted_indices(), obs={"donor": np.arange(n_cells) % 12})
    del matrix, tf_idf
    seconds, memory = measured(partial(mf.tl.factor, adata, N_FACTORS, donor_key="donor", progress=False))
    row = {"non-zero": f"{adata.X.nnz / n_cells / n_peaks:.1%}", "seconds": seconds, "MB above input": round(memory)}
    print_table("20,000 cells × 100,000 TF-IDF peaks", [row])


def every_method() -> None:
    rows: dict[str, dict[str, object]] = {}
    for n_cells in (2_000, 100_000):
        mdata = log_normalised(n_cells, missing=0.3)
        mf.tl.factor(mdata, 20, donor_key="donor", progress=False)
        model, donors = mf.get.model(mdata), mdata.obs["donor"]
        matrices = {"rna": mdata["rna"].X, "adt": mdata["adt"].to_df().reindex(mdata.obs_names).to_numpy()}
        calls = {
            "tl.project": partial(mf.tl.project, mdata.copy(), mdata),
            "tl.impute, 100 proteins": partial(mf.tl.impute, mdata, "adt"),
            "get.residuals, 100 proteins": partial(mf.get.residuals, mdata, "adt"),
            "get.score_draws, 10": partial(mf.get.score_draws, mdata, 10),
            "FactorModel.sample, 2,000": partial(model.sample, 2000),
            "FactorModel.get_covariance": model.get_covariance,
            "FactorModel.inverse_transform, 2,000": partial(model.inverse_transform, mdata.obsm["X_factor"][:2000]),
        }
        for name in ("model", "loadings", "scores", "donor_scores", "variance_explained", "coefficients"):
            calls[f"get.{name}"] = partial(getattr(mf.get, name), mdata)
        for name in ("transform", "score_variances", "score"):
            calls[f"FactorModel.{name}"] = partial(getattr(model, name), matrices, groups=donors)
        for name, call in calls.items():
            rows.setdefault(name, {"call": name})[f"{n_cells:,} cells"] = timed(call, 2)
    print_table("Seconds for each call, 2,100 features", list(rows.values()))


def starting() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("first ever, compiling", "each later process"):
            environment = os.environ | {"NUMBA_CACHE_DIR": folder}
            output = subprocess.run(
                [sys.executable, "-c", FIRST_CALL], capture_output=True, check=True, env=environment
            )
            rows.append(
                {"run": name} | dict(zip(("import", "first fit"), map(float, output.stdout.split()), strict=True))
            )
    print_table("Seconds to start", rows)


def main() -> None:
    beside_pca()
    peaks()
    every_method()
    starting()


if __name__ == "__main__":
    main()
