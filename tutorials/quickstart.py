"""From raw counts to factors, figures and a saved file.

    python tutorials/quickstart.py                          # simulated CITE-seq
    python tutorials/quickstart.py cells.h5mu --donor-key patient

A file is an .h5mu or .h5ad. Modalities that hold raw counts are normalised, and others are fitted as they are.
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


def preprocess(adata):
    """Log-normalise genes, and take centred log ratios of a small dense panel such as antibodies."""
    if adata.X is None:
        return
    values = adata.X.data if sparse.issparse(adata.X) else np.asarray(adata.X)
    if values.min() < 0 or values.max() <= 1 or (values % 1 != 0).any():
        return
    adata.layers["counts"] = adata.X.copy()
    adata.X = adata.X.astype(np.float32)
    if adata.n_vars <= 250 and np.count_nonzero(values) > 0.5 * adata.n_obs * adata.n_vars:
        counts = adata.to_df().to_numpy()
        adata.X = np.log1p(counts / np.exp(np.log1p(counts).mean(axis=1, keepdims=True)))
        return
    # With scanpy these steps are `normalize_total`, `log1p` and `highly_variable_genes`.
    counts = sparse.csr_matrix(adata.X)
    adata.X = (normalize(counts, norm="l1") * np.median(np.ravel(counts.sum(axis=1)))).log1p()
    if adata.n_vars > 2000:
        _, variance = mean_variance_axis(adata.X, axis=0)
        adata.var["highly_variable"] = variance >= np.sort(variance)[-2000]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--donor-key", default="donor", help="the obs column of donors (default: donor)")
    parser.add_argument("--n-factors", type=int, help="default: 10, or 6 for the simulated data")
    parser.add_argument("--output", type=Path, default=Path("quickstart_output"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mufactor").setLevel(logging.INFO)

    mdata = read(options.file)
    for modality in mdata.mod.values():
        preprocess(modality)
    mf.tl.factor(mdata, options.n_factors or (None if options.file else 6), donor_key=options.donor_key)
    print(mf.get.variance_explained(mdata).T.round(3))

    options.output.mkdir(parents=True, exist_ok=True)
    mdata.write(options.output / "factors.h5mu")
    for plot in (mf.pl.variance_explained, mf.pl.loadings, mf.pl.qq, mf.pl.residuals_vs_fitted):
        plot(mdata, return_fig=True).savefig(options.output / f"{plot.__name__}.png", dpi=150)
    print(f"The figures and factors.h5mu are in {options.output}.")


if __name__ == "__main__":
    main()
