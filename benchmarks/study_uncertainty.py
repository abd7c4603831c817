"""Coverage of the intervals for loadings, and false and true flags of the invariance test."""

from __future__ import annotations

import logging
import warnings

import numpy as np
from common import print_table
from scipy import stats
from scipy.linalg import orthogonal_procrustes

import mufactor as mf

FEATURES, N_FACTORS = {"rna": 60, "adt": 15}, 3
COUNTS = {"likelihood": "negative_binomial", "mean_count": 2.0}
SHIFTED, RELOADED, NOISIER = [0, 3, 6], 10, 20


def stacked(mdata, slot, name):
    return np.concatenate([getattr(modality, slot)[name] for modality in mdata.mod.values()])


def coverage(seed, design, resampling, own_loadings):
    mdata = mf.datasets.simulate(
        **{"n_cells": 2000, "n_donors": 20} | design, n_features=FEATURES, n_factors=3, rng=seed
    )
    rng, donor = np.random.default_rng([seed, 1]), mdata.obs["donor"].cat.codes.to_numpy()
    for modality in mdata.mod.values() if own_loadings else ():
        change = rng.normal(0, own_loadings, (donor.max() + 1, modality.n_vars, N_FACTORS))
        modality.X += np.einsum("npk,nk->np", change[donor], mdata.obsm["true_scores"])
    sizes = "true_size_factor" if "likelihood" in design else None
    mf.tl.factor(mdata, N_FACTORS, donor_key="donor", size_factor_key=sizes, progress=False)
    mf.tl.uncertainty(mdata, progress=False, **resampling)
    t = stats.t.ppf(0.975, mdata.uns["factor"]["uncertainty"]["df"])
    loadings, se, truth = (
        stacked(mdata, "varm", name) for name in ("factor_loadings", "factor_loadings_se", "true_loadings")
    )
    psi, psi_se, true_psi = (stacked(mdata, "var", name) for name in ("factor_psi", "factor_psi_se", "true_psi"))
    truth = truth @ orthogonal_procrustes(truth, loadings)[0]
    true_psi = true_psi + N_FACTORS * own_loadings**2
    return (np.abs(loadings - truth) < t * se).mean(), (np.abs(psi - true_psi) < t * psi_se).mean()


def coverage_rows():
    settings = [
        ("Gaussian", 20, {}, {}, 0),
        ("Gaussian, cell counts varying 50-fold, 30% lack a modality", 20, {"imbalance": 50, "missing": 0.3}, {}, 0),
        ("Gaussian, 6 donors", 20, {"n_donors": 6}, {}, 0),
        ("Gaussian, bootstrap", 6, {}, {"method": "bootstrap"}, 0),
        ("Negative binomial", 12, COUNTS, {}, 0),
        ("Each donor has its own loadings (SD 0.15)", 10, {}, {}, 0.15),
        ("The same, resampling cells", 10, {}, {"independent": True}, 0.15),
    ]
    for name, n_runs, *setting in settings:
        loadings, psi = np.mean([coverage(seed, *setting) for seed in range(n_runs)], axis=0)
        yield {"Setting": name, "Data sets": n_runs, "Loadings": f"{loadings:.1%}", "ψ": f"{psi:.1%}"}


def plant(mdata, rng):
    """Give treated cells another intercept in three features, another loading in one, and more noise in one."""
    rna, treated = mdata["rna"], (mdata.obs["condition"] == "treated").to_numpy()
    change = np.zeros(rna.shape)
    change[:, SHIFTED], change[:, RELOADED] = 1.0, 0.5 * mdata.obsm["true_scores"][:, 0]
    change[:, NOISIER] = rng.normal(0, 1.2, rna.n_obs)
    change[~treated] = 0
    if "true_size_factor" not in rna.obs:
        rna.X += change
        return
    # Thinning a count lowers its log mean exactly. The noisier feature is thinned by another share in each cell.
    change[:, RELOADED] -= change[:, RELOADED].max()
    change[:, NOISIER] = treated * rng.choice([0, -3], rna.n_obs)
    change[:, SHIFTED] *= -1
    rna.X = rng.binomial(rna.X.toarray().astype(int), np.exp(change)).astype(np.float32)


def invariance_run(seed, design, planted):
    mdata = mf.datasets.simulate(2400, FEATURES, n_factors=N_FACTORS, effect=1.5, imbalance=10, rng=seed, **design)
    if planted:
        plant(mdata, np.random.default_rng([seed, 1]))
    mf.tl.factor(mdata, N_FACTORS, donor_key="donor", progress=False)
    tables = mf.tl.invariance(mdata, "condition")
    if not planted:
        return np.mean([(table["pvalue"] < 0.05).mean() for table in tables.values()]), bool(tables.flagged)
    targets = [f"rna{RELOADED + 1}"], [f"rna{i + 1}" for i in SHIFTED], [f"rna{NOISIER + 1}"]
    found = [table.loc[names, "flagged"].mean() for table, names in zip(tables.values(), targets, strict=True)]
    return *found, len(set(tables.flagged).difference(*targets))


def invariance_rows(n_runs=25):
    designs = {
        "6 donors, between": {"n_donors": 6},
        "12 donors, between": {"n_donors": 12},
        "6 donors, paired": {"n_donors": 6, "samples_per_donor": 2},
        "12 donors, between, counts": {"n_donors": 12} | COUNTS | {"mean_count": 10.0},
        "6 donors, paired, counts": {"n_donors": 6, "samples_per_donor": 2} | COUNTS | {"mean_count": 10.0},
    }
    for name, design in designs.items():
        null = np.array([invariance_run(seed, design, False) for seed in range(40 if "likelihood" in design else 100)])
        planted = np.array([invariance_run(seed, design, True) for seed in range(n_runs)])
        loadings, intercepts, variances, others = planted.mean(axis=0)
        yield {
            "Design": name,
            "Null: p < 0.05": f"{null[:, 0].mean():.1%}",
            "Null: runs with a flag": f"{null[:, 1].sum():.0f} of {len(null)}",
            "Intercepts found": f"{intercepts:.0%}",
            "Loading found": f"{loadings:.0%}",
            "Variance found": f"{variances:.0%}",
            "Other features flagged": f"{others:.2f}",
        }


def main():
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("mufactor").setLevel(logging.ERROR)
    print_table("Coverage of 95% intervals", list(coverage_rows()))
    print_table("Invariance, with the first factor shifted by 1.5", list(invariance_rows()))


if __name__ == "__main__":
    main()
