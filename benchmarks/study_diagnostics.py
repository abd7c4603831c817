"""False alarms of `tl.diagnose` on data from the model, and its power against planted faults.

Usage: python benchmarks/study_diagnostics.py [false_alarms] [large] [faults] [--share 0.1]
"""

from __future__ import annotations

import argparse
import warnings

import pandas as pd
from common import print_table

# isort: split
import faults

COUNTS = {"likelihood": "negative_binomial", "loading_sd": 0.6, "mean_count": {"rna": 1}}
DESIGNS = {
    "Gaussian": (200, {}, {}),
    "Gaussian, 330 features": (25, {"n_features": (300, 30)}, {}),
    "Negative binomial": (200, COUNTS, {}),
    "Gaussian, samples, 30% lack a modality": (
        25,
        {"samples_per_donor": 2, "missing": 0.3, "imbalance": 5},
        {"sample_key": "sample"},
    ),
    "Gaussian, 100 donors": (25, {"n_donors": 100}, {}),
    "Student's t": (25, {"likelihood": "student_t"}, {"likelihood": "student_t"}),
    "Poisson": (25, COUNTS | {"likelihood": "poisson"}, {"likelihood": "poisson"}),
    "Poisson, true size factors": (
        25,
        COUNTS | {"likelihood": "poisson"},
        {"likelihood": "poisson", "size_factor_key": "true_size_factor"},
    ),
    "Bernoulli": (
        25,
        {"likelihood": "bernoulli", "mean_count": 0.5, "n_features": (150, 30)},
        {"likelihood": "bernoulli", "size_factor_key": "true_size_factor"},
    ),
}
LARGE = {"Gaussian": (10, {}, {}), "Negative binomial": (10, COUNTS, {})}


def false_alarms(designs: dict, n_cells: int, share: float) -> list[dict]:
    """Count the runs in which each check is flagged."""
    rows = []
    for name, (n_runs, options, arguments) in designs.items():
        seeds = range(max(int(n_runs * share), 1))
        flags = [faults.diagnosed(faults.clean(seed, n_cells, **options), arguments)["flagged"] for seed in seeds]
        rows.append({"Data": name, "Runs": len(seeds), **pd.DataFrame(flags).sum().to_dict()})
    return rows


def power(n_runs: int) -> list[dict]:
    """Count the runs in which a fault trips its check, the advice names the remedy, and the remedy clears it."""
    rows = []
    for name in faults.FAULTS:
        outcomes = []
        for case in (faults.plant(name, seed) for seed in range(n_runs)):
            before = faults.diagnosed(case.data, case.arguments).loc[case.check]
            after = faults.diagnosed(case.data, case.arguments, case.remedy).loc[case.check]
            outcomes.append((before["flagged"], case.named in before["advice"], not after["flagged"]))
        counts = pd.DataFrame(outcomes, columns=["Flagged", "Remedy named", "Clear after it"]).sum()
        rows.append({"Fault": name.replace("_", " "), "Check": case.check, "Runs": n_runs, **counts.to_dict()})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["false_alarms", "large", "faults"])
    parser.add_argument("--share", type=float, default=1.0, help="run this share of the runs")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    if "false_alarms" in options.parts:
        print_table("Runs flagged, of data from the model: 500 cells", false_alarms(DESIGNS, 500, options.share))
    if "large" in options.parts:
        print_table("Runs flagged, of data from the model: 100,000 cells", false_alarms(LARGE, 100_000, options.share))
    if "faults" in options.parts:
        print_table("Planted faults: 500 cells", power(max(int(20 * options.share), 1)))


if __name__ == "__main__":
    main()
