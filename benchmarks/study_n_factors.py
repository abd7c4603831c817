"""How often each criterion finds the true number of factors."""

from __future__ import annotations

import logging
import warnings

import numpy as np
from common import print_table

import mufactor as mf

CRITERIA = ("held_out", "eigenvalue", "bic", "residual_correlation")
SETTINGS = [
    ("Gaussian, 8 donors", 30, {"imbalance": 10, "missing": 0.3}),
    ("Negative binomial, 8 donors", 20, {"likelihood": "negative_binomial", "mean_count": 2.0}),
    ("Bulk, 150 donors", 15, {"n_cells": 150, "n_donors": 150}),
    ("Gaussian, weak factors (loadings of 0.2)", 15, {"loading_sd": 0.2}),
]


def run(seed, design):
    """Say, for each criterion, whether it chooses the truth: 2 to 5 factors, with one fewer and two more on offer."""
    truth = 2 + seed % 4
    design = {"n_cells": 800, "n_features": {"rna": 60, "adt": 20}} | design
    mdata = mf.datasets.simulate(n_factors=truth, rng=seed, **design)
    table = mf.tl.select_n_factors(mdata, range(truth - 1, truth + 3), donor_key="donor", progress=False)
    return [name in table.loc[truth, "chosen_by"] for name in CRITERIA]


def main():
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("mufactor").setLevel(logging.ERROR)
    rows, columns = [], ["Recommended (held-out)", "Eigenvalues", "BIC", "Residual correlation"]
    for name, n_runs, design in SETTINGS:
        right = np.sum([run(seed, design) for seed in range(n_runs)], axis=0)
        rows.append({"Setting": name, "Runs": n_runs} | dict(zip(columns, right, strict=True)))
    print_table("Runs in which the true number is chosen", rows)


if __name__ == "__main__":
    main()
