"""How honest the fit's intervals are."""

from __future__ import annotations

import common  # noqa: F401 (puts `helpers` on the path)
import helpers
import numpy as np
import pandas as pd
from anndata import AnnData
from common import print_table
from helpers import centred
from mudata import MuData

import mufactor as mf

FAMILIES = ("gaussian", "student_t", "censored", "poisson", "negative_binomial", "bernoulli", "cloglog")
CENSORED_SHARE = 0.3


def one_family(family: str, seed: int, n_cells: int, n_genes: int, n_factors: int) -> dict[str, float]:
    is_censored = family == "censored"
    mdata = mf.datasets.simulate(
        n_cells,
        {"rna": n_genes, "adt": 20},
        n_factors=n_factors,
        n_donors=16,
        likelihood="gaussian" if is_censored else family,
        missing=0.3,
        mean_count={"rna": 0.15, "adt": 2},
        rng=seed,
    )
    likelihood = {name: censor(part) for name, part in mdata.mod.items()} if is_censored else family
    mf.tl.factor(mdata, n_factors, donor_key="donor", likelihood=likelihood, progress=False, **sizes(mdata))

    scores = mdata.obsm["X_factor"]
    truth = mdata.obsm["true_scores"]
    rna = mdata["rna"][:, mdata["rna"].var["factor_used"]]
    axes = helpers.true_axes(scores, truth, mdata.uns["factor"]["factor_covariance"])
    errors = np.abs(centred(scores) - centred(truth) @ axes) / np.sqrt(mdata.obsm["factor_variance"])
    loadings = rna.varm["true_loadings"] @ np.linalg.inv(axes).T
    fitted = rna.varm["factor_loadings"]
    return {
        "coverage of scores": np.mean(errors < 1.96),
        "R² of scores": helpers.recovery(scores, truth),
        "slope of truth on loadings": np.vdot(fitted, loadings) / np.vdot(fitted, fitted),
        "median ψ / truth": np.median(rna.var["factor_psi"] / rna.var["true_psi"].replace(0, np.nan)),
    }


def censor(modality: AnnData) -> mf.Censored:
    """Raise the lowest values of each feature to a limit of detection."""
    limits = np.quantile(modality.X, CENSORED_SHARE, axis=0).astype(modality.X.dtype)
    modality.X = np.maximum(modality.X, limits)
    return mf.Censored(lower=limits)


def sizes(mdata: MuData) -> dict[str, str]:
    """Totals would absorb what all features have in common, so the scores would no longer be the simulated ones."""
    return {"size_factor_key": "true_size_factor"} if "true_size_factor" in mdata["rna"].obs else {}


def families(names: tuple[str, ...], n_seeds: int, n_cells: int, n_genes: int, n_factors: int) -> None:
    rows = []
    for name in names:
        results = [one_family(name, seed, n_cells, n_genes, n_factors) for seed in range(n_seeds)]
        rows.append({"likelihood": name, **pd.DataFrame(results).mean()})
    print_table(f"{n_cells:,} cells, {n_genes:,} genes, {n_factors} factors, {n_seeds} seeds", rows)


def coverage() -> None:
    families(FAMILIES, n_seeds=10, n_cells=2000, n_genes=400, n_factors=5)
    # Here cells share their precisions' bases within bins, and then a pilot takes the first steps too.
    families(FAMILIES, n_seeds=2, n_cells=10_000, n_genes=1000, n_factors=15)
    families(("negative_binomial",), n_seeds=1, n_cells=70_000, n_genes=2000, n_factors=30)
    new_donors = np.mean([helpers.new_donor_coverage(seed) for seed in range(10)])
    imputed = np.mean([helpers.imputed_coverage(seed) for seed in range(10)])
    print_table("Other 95% intervals, 10 seeds", [{"new donors' mean scores": new_donors, "imputed values": imputed}])


if __name__ == "__main__":
    coverage()
