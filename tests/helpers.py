"""Comparisons with simulated truth, and the real data as the scanpy and muon tutorials prepare them."""

import warnings

import anndata
import mudata
import numpy as np
import scanpy as sc
from scipy.linalg import orthogonal_procrustes


def centred(values):
    return values - values.mean(axis=0)


def rotated_truth(scores, truth):
    """The true scores, centred and turned onto the fitted axes."""
    return centred(truth) @ orthogonal_procrustes(centred(truth), centred(scores))[0]


def recovery(scores, truth):
    """R² of the true scores on the fitted ones."""
    fitted = centred(scores) @ np.linalg.lstsq(centred(scores), centred(truth))[0]
    return (fitted**2).sum() / (centred(truth) ** 2).sum()


def log_normalise(adata):
    adata.layers["counts"] = adata.X.copy()
    adata.X = adata.X.astype(np.float32)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    return adata


def read_kang(shared):
    adata = anndata.read_h5ad(shared / "data/kang2018_bcells.h5ad")
    adata = log_normalise(adata[adata.obs["multiplets"] == "singlet"].copy())
    sc.pp.highly_variable_genes(adata, n_top_genes=2000)
    return adata


def read_zhao(shared):
    return log_normalise(anndata.read_h5ad(shared / "data/zhao2021_glioblastoma.h5ad"))


def read_hao(shared):
    return anndata.read_h5ad(shared / "data/hao2021_adt.h5ad")


def read_neurips(shared):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Three feature names occur in both modalities.
        mdata = mudata.read_h5mu(shared / "data/neurips2021_bmmc_cite.h5mu")
    log_normalise(mdata["rna"])
    mdata["adt"].layers["counts"] = mdata["adt"].X.copy()
    counts = mdata["adt"].X.toarray()
    mdata["adt"].X = np.log1p(counts / np.exp(np.log1p(counts).mean(axis=0)))  # muon's centred log ratio
    return mdata


def read_tcga(shared):
    return mudata.read_h5mu(shared / "data/tcga_breast.h5mu")
