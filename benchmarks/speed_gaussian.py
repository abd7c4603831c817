"""The Gaussian fit beside PCA and scikit-learn's factor analysis, and how its time grows with the cells."""

from __future__ import annotations

import sys
from functools import partial

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from common import measured, print_table, timed
from inputs import N_FACTORS, log_normalised
from mudata import MuData
from scipy import sparse
from sklearn.decomposition import FactorAnalysis

import mufactor as mf

fit = partial(mf.tl.factor, n_factors=N_FACTORS, donor_key="donor", progress=False)


def joined(mdata: MuData) -> AnnData:
    """Put all features in one sparse matrix, for the peers."""
    return AnnData(sparse.hstack([mdata["rna"].X, sparse.csr_matrix(mdata["adt"].X)], format="csr"))


def pca_times(adata: AnnData, repeats: int = 2) -> dict[str, float]:
    dense = AnnData(adata.X.toarray())
    cases = {"arpack, sparse": adata, "covariance_eigh, dense": dense}
    return {
        name: timed(partial(sc.pp.pca, data, N_FACTORS, svd_solver=name.split(",")[0]), repeats)
        for name, data in cases.items()
    }


def headline() -> None:
    mdata = log_normalised(100_000)
    memory, ours = measured(partial(fit, mdata))[1], timed(partial(fit, mdata), 3)
    matrices, adata = {name: own.X for name, own in mdata.mod.items()}, joined(mdata)
    times = {"tl.factor": ours}
    times["FactorModel.fit"] = timed(lambda: mf.FactorModel(N_FACTORS).fit(matrices, groups=mdata.obs["donor"]), 3)
    times |= {f"sc.pp.pca ({name})": time for name, time in pca_times(adata, 3).items()}
    times["sklearn FactorAnalysis"] = timed(partial(FactorAnalysis(N_FACTORS).fit, adata.X.toarray()))
    mdata["rna"].X = mdata["rna"].X.toarray()
    times["tl.factor, dense input"] = timed(partial(fit, mdata), 2)
    design = log_normalised(100_000, samples_per_donor=3, missing=0.3)
    names = [f"x{i}" for i in range(10)]
    design.obs[names] = np.random.default_rng(0).normal(size=(100_000, 10))
    full = partial(fit, design, sample_key="sample", covariates=" + ".join(names))
    times["tl.factor, 10 covariates, 3 samples, 30% lack protein"] = timed(full, 3)
    rows = [{"method": name, "seconds": time, "times tl.factor": time / ours} for name, time in times.items()]
    print_table(f"100,000 cells × 2,100 features; tl.factor takes {memory:.0f} MB above the input", rows)


def scaling() -> None:
    rows = []
    for n_cells in (3_000, 10_000, 30_000, 100_000, 300_000):
        mdata = log_normalised(n_cells)
        rows.append({"cells": n_cells, "tl.factor": timed(partial(fit, mdata), 2), **pca_times(joined(mdata), 1)})
    table = pd.DataFrame(rows)
    print_table("Seconds, by number of cells", table.astype({"cells": str}))


def main() -> None:
    fit(log_normalised(10_000))  # Compiles the kernels.
    for part in (headline, scaling):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()


if __name__ == "__main__":
    main()
