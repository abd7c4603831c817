"""Time each plot, drawn to a PNG, at 100,000 cells × 2,100 features. The target is 2 s.

python benchmarks/speed_plots.py [--likelihood negative_binomial] [--cells 100000]
"""

from __future__ import annotations

import argparse
import io
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc
from common import print_table, timed
from mudata import MuData

import mufactor as mf

PLOTS: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("overview", "variance_explained", "loadings", "loadings_heatmap", "factor_correlation")},
    **{name: {} for name in ("covariate_association", "embedding", "psi", "score_uncertainty", "convergence")},
    "scores": {"groupby": "condition"},
    "score_pairs": {"color": "donor"},
    "residuals_vs_obs": {"column": "depth"},
    **{name: {} for name in ("qq", "residuals_vs_fitted", "scale_location", "residuals_by_donor", "diagnostics")},
}


def prepare(n_cells: int, likelihood: str) -> MuData:
    """Simulate CITE-seq and fit 20 factors."""
    sizes = {"rna": 2000, "adt": 100}
    mdata = mf.datasets.simulate(n_cells, sizes, n_factors=20, n_donors=20, likelihood="negative_binomial")
    mdata.obs["depth"] = np.ravel(mdata["rna"].X.sum(axis=1))
    mdata.obsm["X_umap"] = mdata.obsm["true_scores"][:, :2]
    for modality in mdata.mod.values() if likelihood == "gaussian" else ():
        sc.pp.normalize_total(modality)
        sc.pp.log1p(modality)
    mf.tl.factor(mdata, 20, donor_key="donor", likelihood=likelihood)
    return mdata


def render(name: str, mdata: MuData) -> None:
    figure = getattr(mf.pl, name)(mdata, **PLOTS[name], return_fig=True)
    figure.savefig(io.BytesIO(), format="png", dpi=100)
    plt.close(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--likelihood", default="gaussian", choices=["gaussian", "negative_binomial"])
    parser.add_argument("--cells", type=int, default=100_000)
    options = parser.parse_args()
    plt.switch_backend("Agg")
    mdata = prepare(options.cells, options.likelihood)
    rows = [{"plot": f"`pl.{name}`", "seconds": timed(partial(render, name, mdata))} for name in PLOTS]
    print_table(f"Plots of a {options.likelihood} fit, {options.cells:,} cells × 2,100 features", rows)


if __name__ == "__main__":
    main()
