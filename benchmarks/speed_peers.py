"""Beside MOFA+, fastglmpca and MOFA-FLEX: time, and recovery of the true scores."""

from __future__ import annotations

import contextlib
import io
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scanpy as sc
from common import measured, print_table
from helpers import recovery
from inputs import N_FACTORS, counts, log_normalised
from mudata import MuData

import mufactor as mf


def ours(mdata: MuData, **options: Any) -> np.ndarray:
    mf.tl.factor(mdata, N_FACTORS, donor_key="donor", progress=False, **options)
    return mdata.obsm["X_factor"]


def compare(title: str, mdata: MuData, methods: dict[str, Callable[[], np.ndarray]]) -> None:
    rows, scores = [], []
    for name, method in methods.items():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            seconds, memory = measured(lambda method=method: scores.append(method()))
        r2 = recovery(np.asarray(scores[-1], dtype=float), mdata.obsm["true_scores"])
        rows.append({"method": name, "seconds": seconds, "MB above input": round(memory), "R² of true scores": r2})
    print_table(title, [row | {"times the first": row["seconds"] / rows[0]["seconds"]} for row in rows])


def mofa() -> None:
    import muon

    mdata = log_normalised(20_000)

    def theirs() -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            muon.tl.mofa(mdata, n_factors=N_FACTORS, likelihoods="gaussian", use_var=None, outfile=f"{folder}/fit.hdf5")
        return mdata.obsm["X_mofa"]

    compare("Log-normalised, 20,000 cells × 2,100", mdata, {"tl.factor": partial(ours, mdata), "muon.tl.mofa": theirs})


def glmpca() -> None:
    import fastglmpca

    mdata = counts(20_000, n_proteins=0)
    logged = mdata.copy()
    sc.pp.normalize_total(logged["rna"])
    sc.pp.log1p(logged["rna"])
    methods = {
        "tl.factor, Poisson": partial(ours, mdata, likelihood="poisson"),
        "tl.factor, negative binomial": partial(ours, mdata),
        "tl.factor, Gaussian on logs": partial(ours, logged),
        "fastglmpca": partial(fastglmpca.poisson, mdata["rna"].X, N_FACTORS, device="cpu", progress_bar=False),
    }
    compare("Counts, 20,000 cells × 2,000", mdata, methods)


def flex() -> None:
    import mofaflex

    mdata = counts(5_000, 1_000, n_proteins=0, mean_count=0.15)

    def theirs() -> np.ndarray:
        model = mofaflex.MOFAFLEX(
            MuData({"rna": mdata["rna"].copy()}),
            mofaflex.DataOptions(plot_data_overview=False, subset_var=None),
            mofaflex.ModelOptions(n_factors=N_FACTORS, likelihoods="NegativeBinomial", init_factors="pca"),
            mofaflex.TrainingOptions(device="cpu", lr=0.03, max_epochs=1000, seed=0, save_path=False),
        )
        return next(iter(model.get_factors().values())).loc[mdata.obs_names].to_numpy()

    compare("Counts, 5,000 cells × 1,000", mdata, {"tl.factor": partial(ours, mdata), "MOFA-FLEX": theirs})


def main() -> None:
    for warm_up in (log_normalised(10_000), counts(1000, n_proteins=0)):
        ours(warm_up)  # Compiles the kernels.
    for part in (mofa, glmpca, flex):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()


if __name__ == "__main__":
    main()
