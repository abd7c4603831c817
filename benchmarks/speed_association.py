"""The time of `tl.associate` for a million cells, 200 donors and 20 factors, beside a t-test on the cells."""

from __future__ import annotations

from functools import partial

import numpy as np
from common import print_table, timed
from scipy import stats

import mufactor as mf


def main() -> None:
    # Only stored scores are read, so the number of features doesn't matter.
    mdata = mf.datasets.simulate(1_000_000, {"rna": 60, "adt": 20}, n_factors=20, n_donors=200, samples_per_donor=2)
    mdata.obs["age"] = np.random.default_rng(0).uniform(20, 80, 200)[mdata.obs["donor"].cat.codes]
    mdata.obs["cell_type"] = np.random.default_rng(0).integers(10, size=mdata.n_obs)
    mf.tl.factor(mdata, 20, donor_key="donor", sample_key="sample", tol=1e-6, progress=False)
    scores, treated = mdata.obsm["X_factor"], (mdata.obs["condition"] == "treated").to_numpy()
    of_cells = timed(lambda: stats.ttest_ind(scores[treated], scores[~treated]), 2)
    calls = {
        "between donors": partial(mf.tl.associate, mdata, "~ age"),
        "paired, with age": partial(mf.tl.associate, mdata, "~ condition + age"),
        "paired, in 10 cell types": partial(mf.tl.associate, mdata, "~ condition", groupby="cell_type"),
        "paired, 9,999 permutations": partial(mf.tl.associate, mdata, "~ condition", method="permutation"),
    }
    times = {name: timed(call, 2) for name, call in calls.items()}
    rows = [{"test": name, "seconds": own, "× a t-test on cells": own / of_cells} for name, own in times.items()]
    print_table("tl.associate: 1,000,000 cells, 200 donors, 20 factors, 2 modalities", rows)


if __name__ == "__main__":
    main()
