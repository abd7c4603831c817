"""Comparisons with simulated truth, and the real data as the scanpy and muon tutorials prepare them."""

import warnings
from dataclasses import replace

import anndata
import mudata
import numpy as np
import pandas as pd
import scanpy as sc
from scipy.linalg import orthogonal_procrustes

import mufactor as mf


def centred(values):
    return values - values.mean(axis=0)


def rotated_truth(scores, truth):
    """The true scores, centred and turned onto the fitted axes."""
    return centred(truth) @ orthogonal_procrustes(centred(truth), centred(scores))[0]


def true_axes(scores, truth, covariance):
    """The matrix that takes uncorrelated true scores onto fitted ones with this covariance."""
    root = np.linalg.cholesky(covariance).T
    return orthogonal_procrustes(centred(truth), centred(scores) @ np.linalg.inv(root))[0] @ root


def recovery(scores, truth):
    """R² of the true scores on the fitted ones."""
    fitted = centred(scores) @ np.linalg.lstsq(centred(scores), centred(truth))[0]
    return (fitted**2).sum() / (centred(truth) ** 2).sum()


def record_instances(monkeypatch, kind):
    """A list that gets each new instance of a class, so that a test can check which path a fit took."""
    instances = []
    initialise = kind.__init__

    def recording(instance, *arguments, **options):
        initialise(instance, *arguments, **options)
        instances.append(instance)

    monkeypatch.setattr(kind, "__init__", recording)
    return instances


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


def new_donor_coverage(seed):
    """How often 95% intervals hold the mean scores of new donors, from a reference of 8 donors and 15 factors."""
    mdata = mf.datasets.simulate(4800, {"rna": 300}, n_factors=15, n_donors=24, rng=seed)
    is_reference = (mdata.obs["donor"].cat.codes < 8).to_numpy()
    reference, query = mdata[is_reference].copy(), mdata[~is_reference].copy()
    mf.tl.factor(reference, 15, donor_key="donor", progress=False)
    mf.tl.project(query, reference)
    scores, truth = reference.obsm["X_factor"], reference.obsm["true_scores"]
    rotation = true_axes(scores, truth, reference.uns["factor"]["factor_covariance"])
    mapped = (query.obsm["true_scores"] - truth.mean(axis=0)) @ rotation + scores.mean(axis=0)
    means = pd.DataFrame(mapped, columns=reference.uns["factor"]["factor_names"])
    errors = mf.get.donor_scores(query) - means.groupby(query.obs["donor"].astype(str).to_numpy()).mean()
    return np.mean(errors.abs() < 1.96 * np.sqrt(mf.get.donor_scores(query, variance=True)))


def imputed_coverage(seed):
    """How often 95% intervals hold proteins that 30% of cells, and 4 whole donors, lack."""
    mdata = mf.datasets.simulate(3000, {"rna": 80, "adt": 20}, n_factors=3, n_donors=20, rng=seed)
    truth = mdata["adt"].X.copy()
    hidden = (np.random.default_rng(seed).random(3000) < 0.3) | (mdata.obs["donor"].cat.codes < 4).to_numpy()
    mdata.mod["adt"] = mdata["adt"][~hidden].copy()
    mf.tl.factor(mdata, 3, donor_key="donor", progress=False)
    imputed = mf.tl.impute(mdata, "adt")
    return np.mean((np.abs(imputed.X - truth) < 1.96 * np.sqrt(imputed.layers["variance"]))[hidden])


def as_fitted(model):
    """Take the shrinkage and the calibration off an estimator, which leaves the parameters that it was fitted with."""
    model.fit_ = replace(model.fit_, shrunk_loadings=model.fit_.loadings, calibration=None)
    return model


def container(**matrices):
    """Make a MuData of some matrices with the same cells."""
    frames = {name: pd.DataFrame(values).add_prefix(name).rename(str) for name, values in matrices.items()}
    return mudata.MuData({name: anndata.AnnData(frame) for name, frame in frames.items()})
