"""The cost of `tl.diagnose` and its plots at 100,000 cells × 2,100 features, in Gaussian fits.

Usage: python benchmarks/speed_diagnostics.py [cells]
"""

from __future__ import annotations

import sys
import warnings

import matplotlib
from common import print_table, timed

import mufactor as mf


def main(n_cells: int = 100_000) -> None:
    matplotlib.use("Agg")
    warnings.simplefilter("ignore", FutureWarning)
    sizes = {"rna": 2000, "adt": 100}
    mdata = mf.datasets.simulate(n_cells, sizes, n_factors=15, n_donors=20)
    fit = timed(lambda: mf.tl.factor(mdata, 15, donor_key="donor", progress=False), repeats=2)
    calls = {
        "`tl.diagnose`": lambda: mf.tl.diagnose(mdata),
        "`tl.diagnose(refit=False)`": lambda: mf.tl.diagnose(mdata, refit=False),
        "`tl.predictive_check`": lambda: mf.tl.predictive_check(mdata),
        "`pl.residual_correlation`": lambda: mf.pl.residual_correlation(mdata, return_fig=True).canvas.draw(),
        "`pl.predictive_check`": lambda: mf.pl.predictive_check(mdata, return_fig=True).canvas.draw(),
    }
    seconds = {"`tl.factor`, Gaussian": fit} | {name: timed(call) for name, call in calls.items()}
    # The checks use a fixed number of cells, so a smaller fit of counts costs as much to check as a large one.
    counts = mf.datasets.simulate(
        min(n_cells, 10_000), sizes, n_factors=15, n_donors=20, likelihood="negative_binomial"
    )
    mf.tl.factor(counts, 15, donor_key="donor", progress=False)
    seconds[f"`tl.diagnose`, negative binomial, {counts.n_obs:,} cells"] = timed(lambda: mf.tl.diagnose(counts))
    rows = [{"Call": name, "Seconds": own, "Gaussian fits": own / fit} for name, own in seconds.items()]
    print_table(f"Diagnostics at {n_cells:,} cells × 2,100 features, 15 factors", rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
