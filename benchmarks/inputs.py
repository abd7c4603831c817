"""The simulated CITE-seq data that the speed benchmarks share."""

from __future__ import annotations

import numpy as np
import scanpy as sc
from anndata import AnnData
from mudata import MuData

import mufactor as mf

N_FACTORS = 20


def counts(n_cells: int, n_genes: int = 2000, n_proteins: int = 100, **options: object) -> MuData:
    """Negative binomial counts from 48 donors, with 12% of the genes' entries non-zero."""
    defaults = {"n_factors": N_FACTORS, "n_donors": 48, "loading_sd": 0.5, "mean_count": {"rna": 0.074}}
    sizes = {"rna": n_genes} | ({"adt": n_proteins} if n_proteins else {})
    return mf.datasets.simulate(n_cells, sizes, likelihood="negative_binomial", **(defaults | options))


def log_normalised(n_cells: int, **options: object) -> MuData:
    """Normalise the counts as the scanpy and muon tutorials do, with the modalities in alphabetical order."""
    raw = counts(n_cells, **options)
    rna, logs = AnnData(raw["rna"].X, obs=raw["rna"].obs[[]], var=raw["rna"].var[[]]), np.log1p(raw["adt"].X.toarray())
    sc.pp.normalize_total(rna)
    sc.pp.log1p(rna)
    adt = AnnData(logs - logs.mean(axis=1, keepdims=True), obs=raw["adt"].obs[[]], var=raw["adt"].var[[]])
    mdata = MuData({"adt": adt, "rna": rna})[raw.obs_names].copy()
    mdata.obs[["donor", "sample"]], mdata.obsm["true_scores"] = raw.obs[["donor", "sample"]], raw.obsm["true_scores"]
    return mdata
