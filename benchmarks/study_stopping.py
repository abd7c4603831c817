"""What a large count fit loses by stopping where it does, beside what other cells from the same donors would change."""

from __future__ import annotations

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import real_sets
from common import print_table
from sklearn.exceptions import ConvergenceWarning

import mufactor as mf

LONG = {"tol": 1e-9, "max_iter": 80}


def gap(scores: np.ndarray, reference: np.ndarray, variances: np.ndarray) -> float:
    """Measure the part of the reference's scores that no rotation of the others gives, in posterior SDs."""
    predictors = np.column_stack([np.ones(len(scores)), scores])
    left = reference - predictors @ np.linalg.lstsq(predictors, reference, rcond=None)[0]
    return float(np.sqrt((left**2 / variances).mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", default="kang2018_bcells", choices=real_sets.SINGLE_CELL)
    parser.add_argument("--cells", type=int, default=20_000)
    parser.add_argument("--factors", type=int, default=30)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)

    with tempfile.TemporaryDirectory() as folder:
        both = real_sets.resampled(options.set, 2 * options.cells, 0, Path(folder)).container("counts")
    cells = both[0::2].copy()
    others = both[1::2].copy()

    def fit(data, **settings):
        fitted = data.copy()
        mf.tl.factor(fitted, options.factors, donor_key="donor", progress=False, **settings)
        return fitted

    default = fit(cells)
    long = fit(cells, **LONG)
    of_others = fit(others, **LONG)
    projected = cells.copy()
    mf.tl.project(projected, of_others)

    rows = []
    for name, scored in (("default", default), ("long, on as many other cells", projected)):
        distance = gap(scored.obsm["X_factor"], long.obsm["X_factor"], long.obsm["factor_variance"])
        rows.append({"fit": name, "scores' gap from the long fit, in SD": distance})
    gain = (long.uns["factor"]["log_likelihood"] - default.uns["factor"]["log_likelihood"]) / options.cells
    rows[0] |= {"steps": int(default.uns["factor"]["n_iter"]), "nats below it, for each cell": gain}
    print_table(f"{options.cells:,} cells, {options.factors} factors", rows)


if __name__ == "__main__":
    main()
