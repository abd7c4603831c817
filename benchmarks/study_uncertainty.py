"""Coverage of the intervals for loadings, and false and true flags of the invariance test.

Name a part to run only that one: `study_uncertainty.py invariance`.
"""

from __future__ import annotations

import logging
import sys
import warnings
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from common import print_table
from scipy import stats
from scipy.linalg import orthogonal_procrustes

import mufactor as mf

FEATURES = {"rna": 60, "adt": 15}
N_FACTORS = 3

# The columns of "rna" in which faults are planted.
SHIFTED = [0, 3, 6]
RELOADED = 10
NOISIER = 20
N_PLANTED_RUNS = 25


@dataclass(frozen=True)
class Setting:
    """How data are drawn and resampled."""

    name: str
    n_runs: int
    simulation: dict = field(default_factory=dict)
    resampling: dict = field(default_factory=dict)
    donor_loading_sd: float = 0.0


SETTINGS = [
    Setting("Gaussian", 20),
    Setting("Gaussian, cell counts varying 50-fold, 30% lack a modality", 20, {"imbalance": 50, "missing": 0.3}),
    Setting("Gaussian, 6 donors", 20, {"n_donors": 6}),
    Setting("Gaussian, bootstrap", 6, resampling={"method": "bootstrap"}),
    Setting("Negative binomial", 12, {"likelihood": "negative_binomial", "mean_count": 2.0}),
    Setting("Each donor has its own loadings (SD 0.15)", 10, donor_loading_sd=0.15),
    Setting("The same, resampling cells", 10, resampling={"independent": True}, donor_loading_sd=0.15),
]
COUNTS = {"likelihood": "negative_binomial", "mean_count": 10.0}
DESIGNS = {
    "6 donors, between": {"n_donors": 6},
    "12 donors, between": {"n_donors": 12},
    "6 donors, paired": {"n_donors": 6, "samples_per_donor": 2},
    "12 donors, between, counts": {"n_donors": 12, **COUNTS},
    "6 donors, paired, counts": {"n_donors": 6, "samples_per_donor": 2, **COUNTS},
}


def stacked(mdata, slot, name):
    return np.concatenate([getattr(modality, slot)[name] for modality in mdata.mod.values()])


def vary_loadings(mdata, sd, rng):
    """Give each donor loadings of its own."""
    donor = mdata.obs["donor"].cat.codes.to_numpy()
    for modality in mdata.mod.values():
        change = rng.normal(0, sd, (donor.max() + 1, modality.n_vars, N_FACTORS))
        modality.X += np.einsum("npk,nk->np", change[donor], mdata.obsm["true_scores"])


def coverage_run(seed, setting):
    """Find the shares of the intervals for loadings, and for ψ, that hold the truth."""
    simulation = {"n_donors": 20} | setting.simulation
    mdata = mf.datasets.simulate(2000, FEATURES, n_factors=N_FACTORS, rng=seed, **simulation)
    if setting.donor_loading_sd:
        vary_loadings(mdata, setting.donor_loading_sd, np.random.default_rng([seed, 1]))
    size_factor_key = "true_size_factor" if "likelihood" in simulation else None
    mf.tl.factor(mdata, N_FACTORS, donor_key="donor", size_factor_key=size_factor_key, progress=False)
    mf.tl.uncertainty(mdata, progress=False, **setting.resampling)
    t = stats.t.ppf(0.975, mdata.uns["factor"]["uncertainty"]["df"])

    loadings = stacked(mdata, "varm", "factor_loadings")
    true_loadings = stacked(mdata, "varm", "true_loadings")
    rotation, _ = orthogonal_procrustes(true_loadings, loadings)
    holds_loading = np.abs(loadings - true_loadings @ rotation) < t * stacked(mdata, "varm", "factor_loadings_se")

    # To a model with one set of loadings, the donors' departures from it are noise.
    true_psi = stacked(mdata, "var", "true_psi") + N_FACTORS * setting.donor_loading_sd**2
    holds_psi = np.abs(stacked(mdata, "var", "factor_psi") - true_psi) < t * stacked(mdata, "var", "factor_psi_se")
    return holds_loading.mean(), holds_psi.mean()


def coverage():
    rows = []
    for setting in SETTINGS:
        loadings, psi = np.mean([coverage_run(seed, setting) for seed in range(setting.n_runs)], axis=0)
        row = {"Setting": setting.name, "Data sets": setting.n_runs, "Loadings": f"{loadings:.1%}", "ψ": f"{psi:.1%}"}
        rows.append(row)
    print_table("Coverage of 95% intervals", rows)


def plant(mdata, rng):
    """Give treated cells another intercept in three features, another loading in one, and more noise in one."""
    rna = mdata["rna"]
    is_treated = (mdata.obs["condition"] == "treated").to_numpy()
    change = np.zeros(rna.shape)
    change[:, SHIFTED] = 1.0
    change[:, RELOADED] = 0.5 * mdata.obsm["true_scores"][:, 0]
    change[:, NOISIER] = rng.normal(0, 1.2, rna.n_obs)
    change[~is_treated] = 0
    if "true_size_factor" not in rna.obs:
        rna.X += change
        return
    # Thinning a count lowers its log mean exactly. The noisier feature is thinned by another share in each cell.
    change[:, RELOADED] -= change[:, RELOADED].max()
    change[:, NOISIER] = np.where(is_treated, rng.choice([0, -3], rna.n_obs), 0)
    change[:, SHIFTED] *= -1
    rna.X = rng.binomial(rna.X.toarray().astype(int), np.exp(change)).astype(np.float32)


def invariance_tables(seed, design, *, with_faults):
    mdata = mf.datasets.simulate(2400, FEATURES, n_factors=N_FACTORS, effect=1.5, imbalance=10, rng=seed, **design)
    if with_faults:
        plant(mdata, np.random.default_rng([seed, 1]))
    mf.tl.factor(mdata, N_FACTORS, donor_key="donor", progress=False)
    return mf.tl.invariance(mdata, "condition")


def null_run(seed, design):
    tables = invariance_tables(seed, design, with_faults=False)
    rejected = np.mean([(table["pvalue"] < 0.05).mean() for table in tables.values()])
    return {"rejected": rejected, "has_flag": bool(tables.flagged)}


def rna_names(columns):
    return [f"rna{column + 1}" for column in columns]


def planted_run(seed, design):
    """Find the share of each kind of fault that is flagged, and count the other flags."""
    tables = invariance_tables(seed, design, with_faults=True)
    planted = rna_names([*SHIFTED, RELOADED, NOISIER])
    return {
        "intercepts": tables.intercepts.loc[rna_names(SHIFTED), "flagged"].mean(),
        "loading": tables.loadings.loc[rna_names([RELOADED]), "flagged"].mean(),
        "variance": tables.residual_variances.loc[rna_names([NOISIER]), "flagged"].mean(),
        "others": len(set(tables.flagged) - set(planted)),
    }


def invariance():
    rows = []
    for name, design in DESIGNS.items():
        n_null_runs = 40 if "likelihood" in design else 100
        null = pd.DataFrame([null_run(seed, design) for seed in range(n_null_runs)])
        found = pd.DataFrame([planted_run(seed, design) for seed in range(N_PLANTED_RUNS)]).mean()
        rows.append(
            {
                "Design": name,
                "Null: p < 0.05": f"{null['rejected'].mean():.1%}",
                "Null: runs with a flag": f"{null['has_flag'].sum()} of {n_null_runs}",
                "Intercepts found": f"{found['intercepts']:.0%}",
                "Loading found": f"{found['loading']:.0%}",
                "Variance found": f"{found['variance']:.0%}",
                "Other features flagged": f"{found['others']:.2f}",
            }
        )
    print_table("Invariance, with the first factor shifted by 1.5", rows)


def main():
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("mufactor").setLevel(logging.ERROR)
    for part in (coverage, invariance):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()


if __name__ == "__main__":
    main()
