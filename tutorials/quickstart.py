"""From raw counts to factors, figures and a saved file.

    python tutorials/quickstart.py                          # simulated CITE-seq
    python tutorials/quickstart.py cells.h5mu --donor-key patient

A file is an .h5mu or .h5ad. Raw counts need no normalising: they are fitted as counts. Of many genes, 2,000 are used.
"""

import argparse
import logging
import warnings
from pathlib import Path

import anndata
import matplotlib
import mudata
import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils.sparsefuncs import mean_variance_axis

import mufactor as mf

matplotlib.use("Agg")


def read(path):
    if path is None:
        return mf.datasets.simulate(3000, {"rna": 1000, "adt": 30}, n_factors=6, likelihood="negative_binomial")
    return mudata.read_h5mu(path) if path.suffix == ".h5mu" else mudata.MuData({"rna": anndata.read_h5ad(path)})


def choose_genes(adata):
    """Mark the genes whose log-normalised counts vary most, unless some are marked or the values aren't counts."""
    if adata.X is None or adata.n_vars <= 2000 or "highly_variable" in adata.var:
        return
    counts = sparse.csr_matrix(adata.X, dtype=np.float32)
    if counts.min() < 0 or counts.max() <= 1 or (counts.data % 1 != 0).any():
        return
    # With scanpy these steps are `normalize_total`, `log1p` and `highly_variable_genes`, on a copy.
    logs = (normalize(counts, norm="l1") * np.median(np.ravel(counts.sum(axis=1)))).log1p()
    _, variance = mean_variance_axis(logs, axis=0)
    adata.var["highly_variable"] = variance >= np.sort(variance)[-2000]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--donor-key", default="donor", help="the obs column of donors (default: donor)")
    parser.add_argument("--n-factors", type=int, help="default: as many as are above the noise")
    parser.add_argument("--output", type=Path, default=Path("quickstart_output"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mufactor").setLevel(logging.INFO)

    mdata = read(options.file)
    for modality in mdata.mod.values():
        choose_genes(modality)
    mf.tl.factor(mdata, options.n_factors, donor_key=options.donor_key)
    print(mf.get.variance_explained(mdata).T.round(3))

    options.output.mkdir(parents=True, exist_ok=True)
    mdata.write(options.output / "factors.h5mu")
    for plot in (mf.pl.variance_explained, mf.pl.loadings, mf.pl.qq, mf.pl.residuals_vs_fitted):
        plot(mdata, return_fig=True).savefig(options.output / f"{plot.__name__}.png", dpi=150)
    print(f"The figures and factors.h5mu are in {options.output}.")


if __name__ == "__main__":
    main()
