"""What the jackknife and the invariance test cost, in plain fits of the same data."""

from __future__ import annotations

import warnings
from functools import partial

from common import print_table, timed

import mufactor as mf

SETTINGS = [("gaussian", 20_000, {"rna": 1000, "adt": 50}), ("negative_binomial", 4000, {"rna": 400, "adt": 30})]


def main():
    warnings.simplefilter("ignore", FutureWarning)
    rows = []
    for likelihood, n_cells, n_features in SETTINGS:
        mdata = mf.datasets.simulate(n_cells, n_features, n_factors=10, n_donors=20, likelihood=likelihood)
        fit = timed(partial(mf.tl.factor, mdata, 10, donor_key="donor", progress=False), repeats=2)
        jackknife = timed(partial(mf.tl.uncertainty, mdata, progress=False))
        invariance = timed(partial(mf.tl.invariance, mdata, "condition"))
        size = f"{likelihood}, {n_cells:,} × {mdata.n_vars:,}"
        rows.append(
            {"Data": size, "Fit (s)": fit, "Jackknife (fits)": jackknife / fit, "Invariance (fits)": invariance / fit}
        )
    print_table("20 donors and 10 factors", rows)


if __name__ == "__main__":
    main()
