"""Speed and convergence on real spectra, which have no gap after the last factor as simulations do.

Each part prints Markdown tables. Without a part's name, all of them run.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import multiprocessing
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import anndata
import dask.array as da
import numpy as np
import psutil
import real_sets
import scanpy as sc
from anndata import AnnData
from common import measured, print_table, timed
from distributed import Client, LocalCluster, wait
from mudata import MuData
from real_sets import OTHERS, SINGLE_CELL, DataSet
from sklearn.exceptions import ConvergenceWarning

import mufactor as mf

KANG = ("kang2018_bcells",)
MOST_REPEATS = 3
ENOUGH_SECONDS = 4
"""A call isn't repeated once its runs have taken this long."""
FAMILY = {"logs": "Gaussian", "counts": "negative binomial"}
Row = dict[str, Any]


def best_time(work: Callable[[], Any]) -> float:
    times = [timed(work)]
    while len(times) < MOST_REPEATS and sum(times) < ENOUGH_SECONDS:
        times.append(timed(work))
    return min(times)


def fit(data: AnnData | MuData, n_factors: int, **options: Any) -> None:
    donor_key = "donor" if "donor" in data.obs else None
    mf.tl.factor(data, n_factors, donor_key=donor_key, progress=False, **options)


def outcome(data: AnnData | MuData) -> Row:
    result = data.uns["factor"]
    return {"steps": int(result["n_iter"]), "converged": "yes" if result["converged"] else "NO"}


def warm_up(data_set: DataSet, values: str) -> None:
    """Compile or load the kernels for these types of matrix."""
    fit(data_set.container(values), 2, max_iter=2)


def identifiable(data_set: DataSet, values: str, wanted: list[int]) -> list[int]:
    """Lower the numbers of factors to the most that the data identify."""
    return sorted({_at_most(data_set.container(values), n_factors) for n_factors in wanted})


def _at_most(data: AnnData | MuData, n_factors: int) -> int:
    if min(data.shape) > 4 * n_factors:
        return n_factors
    try:
        fit(data, n_factors, max_iter=1)
    except ValueError as refusal:
        most = re.search(r"at most (\d+) free", str(refusal))
        if most is None:
            raise
        # The number of factors decides which features are kept, so the limit can move.
        return _at_most(data, int(most[1]))
    return n_factors


def fastest_pca(data_set: DataSet, n_factors: int) -> tuple[str, float]:
    """Time each of scanpy's solvers on the logs, and give the fastest with its seconds."""
    logs = data_set.joined_logs()
    runs = {
        "arpack": partial(sc.pp.pca, AnnData(logs), n_factors, svd_solver="arpack"),
        "covariance_eigh": partial(sc.pp.pca, AnnData(logs), n_factors, svd_solver="covariance_eigh"),
        "covariance_eigh, dense": partial(sc.pp.pca, AnnData(logs.toarray()), n_factors, svd_solver="covariance_eigh"),
    }
    seconds = {name: best_time(run) for name, run in runs.items()}
    fastest = min(seconds, key=seconds.__getitem__)
    return fastest, seconds[fastest]


def beside_pca(data_set: DataSet, values: str, options: argparse.Namespace) -> Iterator[Row]:
    warm_up(data_set, values)
    for n_factors in identifiable(data_set, values, options.factors):
        data = data_set.container(values)
        seconds = best_time(partial(fit, data, n_factors))
        solver, pca_seconds = fastest_pca(data_set, n_factors)
        row = data_set.describe() | {"K": n_factors} | outcome(data)
        row |= {"tl.factor, s": seconds, "PCA, s": pca_seconds, "solver": solver, "ratio": seconds / pca_seconds}
        if options.estimator:
            matrices = {name: part.X for name, part in getattr(data_set, values).items()}
            model = mf.FactorModel(n_factors, progress=False)
            row["estimator's ratio"] = best_time(partial(model.fit, matrices, groups=data_set.donors)) / pca_seconds
        yield row


def published(values: str, options: argparse.Namespace) -> Iterator[DataSet]:
    """Read those of the chosen sets that have these values."""
    for name in options.sets:
        data_set = real_sets.read(name)
        if getattr(data_set, values):
            yield data_set


def enlarged(options: argparse.Namespace) -> Iterator[DataSet]:
    for name, n_cells, n_proteins in product(options.sets, options.cells, options.proteins):
        yield real_sets.resampled(name, n_cells, n_proteins, options.cache)


def real(options: argparse.Namespace) -> None:
    """Time the single-cell sets at their own size, beside PCA."""
    for values in options.values:
        rows = (row for data_set in published(values, options) for row in beside_pca(data_set, values, options))
        print_table(f"Real data, {FAMILY[values]}", rows)


def resampled(options: argparse.Namespace) -> None:
    """Time resampled sets, beside PCA."""
    for values in options.values:
        rows = (row for data_set in enlarged(options) for row in beside_pca(data_set, values, options))
        print_table(f"Resampled, {FAMILY[values]}", rows)


def convergence(options: argparse.Namespace) -> None:
    """Fit every set once at each number of factors, as logs or published values, and as counts."""

    def rows(values: str) -> Iterator[Row]:
        for data_set in published(values, options):
            warm_up(data_set, values)
            for n_factors in identifiable(data_set, values, options.factors):
                data = data_set.container(values)
                seconds = timed(partial(fit, data, n_factors))
                families = ", ".join(sorted(set(data.uns["factor"]["params"]["likelihood"].values())))
                yield data_set.describe() | {"families": families, "K": n_factors, **outcome(data), "seconds": seconds}

    for values in options.values:
        print_table(f"Convergence on {values}", rows(values))


def beside_peer(
    data_sets: Iterator[DataSet], values: str, factors: list[int], name: str, peer: Callable[[DataSet, int], None]
) -> Iterator[Row]:
    for data_set, n_factors in product(data_sets, factors):
        warm_up(data_set, values)
        ours = best_time(partial(fit, data_set.container(values), n_factors))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            theirs = timed(partial(peer, data_set, n_factors))
        _, pca_seconds = fastest_pca(data_set, n_factors)
        for method, seconds in (("tl.factor", ours), (name, theirs)):
            row = data_set.describe() | {"K": n_factors, "method": method, "seconds": seconds}
            yield row | {"times tl.factor": seconds / ours, "times PCA": seconds / pca_seconds}


def mofa(options: argparse.Namespace) -> None:
    """Time MOFA+ on the logs, with muon's defaults."""
    import muon

    def run(data_set: DataSet, n_factors: int) -> None:
        modalities = MuData({name: part.copy() for name, part in data_set.logs.items()})
        with tempfile.TemporaryDirectory() as folder:
            muon.tl.mofa(
                modalities, n_factors=n_factors, likelihoods="gaussian", use_var=None, outfile=f"{folder}/fit.hdf5"
            )

    print_table("Beside MOFA+", beside_peer(published("logs", options), "logs", options.factors, "MOFA+", run))


def glmpca(options: argparse.Namespace) -> None:
    """Time fastglmpca on resampled counts, with its defaults."""
    import fastglmpca

    def run(data_set: DataSet, n_factors: int) -> None:
        fastglmpca.poisson(data_set.counts["rna"].X, n_factors, device="cpu", progress_bar=False)

    print_table("Beside fastglmpca", beside_peer(enlarged(options), "counts", options.factors, "fastglmpca", run))


def fit_file(path: Path, n_factors: int) -> Row:
    """Run in a process of its own, so that the memory is that of this fit and its imports alone."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    adata = anndata.read_h5ad(path, backed="r")
    fit(adata[:: max(adata.n_obs // 2000, 1)].to_memory(), 2, max_iter=2)  # Loads the kernels.
    before = psutil.Process().memory_info().rss / 1e6
    seconds, memory = measured(partial(fit, adata, n_factors))
    return outcome(adata) | {"seconds": seconds, "peak MB, whole process": round(before + memory)}


def disk(options: argparse.Namespace) -> None:
    """Fit the genes of resampled sets from a backed file. Times are compared with that of the first size."""

    def rows(values: str) -> Iterator[Row]:
        for name, n_factors in product(options.sets, options.factors):
            times = []
            for n_cells in options.cells:
                path = real_sets.resampled_files(name, n_cells, 0, values, options.cache)["rna"]
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    row = process.submit(fit_file, path, n_factors).result()
                times.append(row["seconds"])
                described = {"data": name, "cells": f"{n_cells:,}", "K": n_factors}
                yield described | row | {"times the first": times[-1] / times[0]}

    for values in options.values:
        print_table(f"From a backed .h5ad, {FAMILY[values]}", rows(values))


def on_cluster(client: Client, adata: AnnData, n_chunks: int) -> AnnData:
    """Put the matrix in the workers' memory."""
    chunks = [adata.X[cells] for cells in np.array_split(np.arange(adata.n_obs), n_chunks)]
    placed = client.scatter(chunks)
    pieces = [
        da.from_delayed(future, chunk.shape, meta=chunk[:0]) for future, chunk in zip(placed, chunks, strict=True)
    ]
    matrix = da.concatenate(pieces).persist()
    wait(matrix)
    return AnnData(matrix, obs=adata.obs[["donor"]])


def cluster(options: argparse.Namespace) -> None:
    """Fit the genes of resampled sets in threads, and on a LocalCluster with a single-threaded worker for each core."""
    n_workers = psutil.cpu_count()
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}

    def rows(values: str) -> Iterator[Row]:
        for data_set, n_factors in product(enlarged(options), options.factors):
            genes = getattr(data_set, values)["rna"]
            local = AnnData(genes.X, obs=genes.obs[["donor"]])
            fit(local, 2, max_iter=2)
            threads = best_time(partial(fit, local, n_factors))
            with LocalCluster(n_workers=n_workers, **settings) as workers, Client(workers) as client:
                spread = on_cluster(client, local, n_chunks=2 * n_workers)
                fit(spread, 2, max_iter=2)  # Each worker loads the kernels.
                seconds = best_time(partial(fit, spread, n_factors))
            gaps = (spread.obsm["X_factor"] - local.obsm["X_factor"]) ** 2 / local.obsm["factor_variance"]
            row = data_set.describe() | {"K": n_factors, "threads, s": threads, "cluster, s": seconds}
            yield row | {"ratio": seconds / threads, "scores' gap, in SD": float(np.sqrt(gaps.mean()))}

    for values in options.values:
        print_table(f"Threads and {n_workers} workers, {FAMILY[values]}", rows(values))


BOTH = ("logs", "counts")
PARTS: dict[str, tuple[Callable[[argparse.Namespace], None], dict[str, Any]]] = {
    "real": (real, {"sets": SINGLE_CELL, "factors": [15, 50], "values": ["logs"]}),
    "real-counts": (real, {"sets": SINGLE_CELL, "factors": [30], "values": ["counts"]}),
    "gaussian": (
        resampled,
        {"sets": KANG, "factors": [20, 30, 50], "values": ["logs"], "cells": [100_000], "proteins": [0]},
    ),
    "counts": (
        resampled,
        {"sets": KANG, "factors": [30], "values": ["counts"], "cells": [20_000, 100_000], "proteins": [0, 100]},
    ),
    "mofa": (mofa, {"sets": KANG, "factors": [15]}),
    "glmpca": (glmpca, {"sets": KANG, "factors": [30], "cells": [20_000], "proteins": [0]}),
    "convergence": (convergence, {"sets": SINGLE_CELL + OTHERS, "factors": [10, 30, 50], "values": BOTH}),
    "disk": (disk, {"sets": KANG, "factors": [30], "values": BOTH, "cells": [100_000, 1_000_000]}),
    "cluster": (cluster, {"sets": KANG, "factors": [30], "values": ["counts"], "cells": [100_000], "proteins": [0]}),
}
"""Each part's function, and the options that it takes with their defaults."""
OPTIONS: dict[str, dict[str, Any]] = {
    "sets": {"choices": SINGLE_CELL + OTHERS, "metavar": "SET", "help": "data sets"},
    "factors": {"type": int, "help": "numbers of factors"},
    "values": {"choices": BOTH, "help": "what is fitted"},
    "cells": {"type": int, "help": "numbers of cells to resample"},
    "proteins": {"type": int, "help": "numbers of made-up proteins to add"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part")
    for name, (run, defaults) in PARTS.items():
        part = parts.add_parser(name, help=run.__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        for option, default in defaults.items():
            part.add_argument(f"--{option}", nargs="+", default=default, **OPTIONS[option])
        if "cells" in defaults:
            part.add_argument("--cache", type=Path, help="a folder that keeps the resampled data for later runs")
        if run in (real, resampled):
            part.add_argument("--estimator", action="store_true", help="also time FactorModel.fit")
    chosen = parser.parse_args()

    warnings.simplefilter("ignore", ConvergenceWarning)  # The tables say so.
    with tempfile.TemporaryDirectory() as folder:
        for options in [chosen] if chosen.part else [parser.parse_args([name]) for name in PARTS]:
            options.cache = getattr(options, "cache", None) or Path(folder)
            run, _ = PARTS[options.part]
            run(options)


if __name__ == "__main__":
    main()
