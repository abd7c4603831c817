"""False positives, coverage and power of `tl.associate`. Name parts to run only those: `study_association.py spill`."""

from __future__ import annotations

import logging
import sys
from itertools import product

import numpy as np
import pandas as pd
from common import SHARED, print_table
from donor_designs import DONOR_SD, SAMPLE_SD, Experiment, covers, onto_fitted
from helpers import read_hao, read_kang
from scipy import stats

import mufactor as mf
from mufactor._compare.design import UnitDesign
from mufactor._compare.hypothesis_tests import Method, compare

N_NULL_TESTS = 2000
N_ASSIGNMENTS = 4
N_SHIFTED_TESTS = 600
N_SPILL_FITS = 500
N_PERMUTATIONS = 499
LEVEL = 0.05
DONOR_COUNTS = (6, 12, 40)


def experiments() -> list[Experiment]:
    found = []
    for counts, design, n_donors in product((False, True), ("between", "paired", "batch", "cell types"), DONOR_COUNTS):
        found.append(Experiment(design, n_donors, counts))
    for n_donors in DONOR_COUNTS:
        found.append(Experiment("paired", n_donors, sample_key="sample"))
    return found


def percent(values) -> str:
    return f"{100 * np.mean(values):.1f}"


def cell_level_pvalues(experiment: Experiment, adata) -> np.ndarray:
    """Test each factor in each cell type, with cells as the replicates."""
    cell_types = adata.obs[experiment.groupby] if experiment.groupby else np.zeros(adata.n_obs)
    scores = adata.obsm["X_factor"]
    is_treated = adata.obs["treated"] == 1
    pvalues = []
    for cell_type in np.unique(cell_types):
        members = cell_types == cell_type
        pvalues.append(stats.ttest_ind(scores[members & is_treated], scores[members & ~is_treated]).pvalue)
    return np.concatenate(pvalues)


def without_effect(experiment: Experiment, rng: np.random.Generator) -> dict:
    """Test each fit under several random assignments, unless the treatment has shaped its cell types."""
    tables = []
    overall_tables = []
    of_cells = []
    while sum(len(table) for table in tables) < N_NULL_TESTS:
        adata = experiment.fit(np.zeros(experiment.n_factors), rng)
        for _ in range(1 if experiment.groupby else N_ASSIGNMENTS):
            tables.append(experiment.test(adata, method="permutation", n_permutations=N_PERMUTATIONS, rng=rng))
            overall_tables.append(adata.uns["factor"]["associations"]["overall"])
            of_cells.append(cell_level_pvalues(experiment, adata))
            adata.obs["treated"] = experiment.assign(rng)[adata.obs["sample"]]
    table = pd.concat(tables)
    overall = pd.concat(overall_tables)
    # The statistics are the same for both methods.
    return {
        "t": percent(2 * stats.t.sf(table["statistic"].abs(), table["df"]) <= LEVEL),
        "permutation": percent(table["pvalue"] <= LEVEL),
        "all factors": percent(stats.f.sf(overall["statistic"], overall["df_num"], overall["df"]) <= LEVEL),
        "cells as replicates": percent(np.concatenate(of_cells) <= LEVEL),
    }


def with_effect(experiment: Experiment, rng: np.random.Generator) -> dict:
    """Shift every factor by enough that the test on the true scores finds about four in five."""
    # Roughly what sampling cells adds to the variance of a unit's mean score.
    from_cells = 0.26 if experiment.groupby else 0.06
    if experiment.design == "paired":
        variance = 2 * (SAMPLE_SD**2 + from_cells) / experiment.n_donors
    else:
        variance = 4 * (DONOR_SD**2 + from_cells) / experiment.n_donors
    size = (stats.t.ppf(0.975, experiment.n_donors - 2) + 1) * np.sqrt(variance)
    covered = []
    found = []
    found_in_truth = []
    while len(covered) < N_SHIFTED_TESTS:
        shift = size * rng.choice([-1, 1], experiment.n_factors)
        adata = experiment.fit(shift, rng)
        table = experiment.test(adata)
        covered.extend(covers(table, adata, shift))
        found.extend(table["pvalue"] <= LEVEL)
        found_in_truth.extend(experiment.test_true_scores(adata)["pvalue"] <= LEVEL)
    ratio = np.mean(found) / np.mean(found_in_truth)
    return {"coverage": percent(covered), "power": percent(found), "power ratio": f"{ratio:.2f}"}


def calibration() -> None:
    rows = []
    for seed, experiment in enumerate(experiments()):
        rng = np.random.default_rng(seed)
        design = f"{experiment.design}, `sample_key`" if experiment.sample_key else experiment.design
        row = {"data": "counts" if experiment.counts else "Gaussian", "design": design, "donors": experiment.n_donors}
        rows.append(row | without_effect(experiment, rng) | with_effect(experiment, rng))
    print_table("False positives at the 5% level, coverage of 95% intervals and power (%)", rows)


def spill_row(experiment: Experiment, rotation: str, rng: np.random.Generator) -> dict:
    """Shift the first true factor, and see which fitted factors are rejected."""
    shift = 1.5 * np.eye(experiment.n_factors)[0]
    shifted = []
    others = []
    shares = []
    for _ in range(N_SPILL_FITS):
        adata = experiment.fit(shift, rng, rotation=rotation)
        table = experiment.test(adata)
        factor = np.abs(onto_fitted(adata) @ shift).argmax()
        shifted.append(table["pvalue"][factor] <= LEVEL)
        others.extend(table["pvalue"].drop(factor) <= LEVEL)
        shares.append(table["share"][factor])
    return {"shifted factor": percent(shifted), "other factors": percent(others), "its share": percent(shares)}


def spill() -> None:
    rng = np.random.default_rng(0)
    rows = []
    for correlation, rotation in product((0.0, 0.3), ("sparse", "varimax")):
        experiment = Experiment("between", 24, n_factors=5, correlation=correlation)
        setting = {"correlation of true factors": correlation, "rotation": rotation}
        rows.append(setting | spill_row(experiment, rotation, rng))
    print_table("Rejections when one of five factors is shifted by 1.5, with 24 donors (%)", rows)


def designs() -> None:
    """Test units' scores directly, where donors also differ in their response to the second level."""
    repeat = np.repeat
    layouts = {
        "3 pairs, 4 unpaired": ("~ c", {"c": list("ab" * 5)}, [0, 0, 1, 1, 2, 2, 3, 4, 5, 6]),
        "2 pairs, 12 unpaired": ("~ c", {"c": list("ab" * 8)}, [0, 0, 1, 1, *range(2, 14)]),
        "8 donors, 3 days": ("~ c", {"c": list("abc" * 8)}, repeat(range(8), 3)),
        "8 donors, 4 times": ("~ time", {"time": [0.0, 1, 2, 3] * 8}, repeat(range(8), 4)),
        "2 groups of 4 pairs": ("~ g * c", {"c": list("ab" * 8), "g": repeat(["x", "y"], 8)}, repeat(range(8), 2)),
    }
    rng = np.random.default_rng(0)
    rows = []
    for name, (formula, columns, donor) in layouts.items():
        table = pd.DataFrame(columns)
        donor = np.asarray(donor)
        design = UnitDesign.build(formula, table, donor)
        design = design.testing(design.hypotheses[-1:])
        dose = table["time"] if "time" in table else table["c"] == "b"
        means, slopes = rng.normal(0, DONOR_SD, (2, donor.max() + 1, N_NULL_TESTS))[:, donor]
        values = means + slopes * dose.to_numpy(dtype=float)[:, None] + rng.normal(0, SAMPLE_SD, means.shape)
        row = {"design": name, "term": f"`{design.hypotheses[0].name}`"}
        for method in ("t", "permutation"):
            tests = compare(design, pd.DataFrame(values), Method.of(method, N_PERMUTATIONS))
            row[method] = percent(tests["pvalue"] <= LEVEL)
        rows.append(row)
    print_table("False positives in other designs (%)", rows)


def real() -> None:
    kang = read_kang(SHARED)
    rows = []
    for sample_key in (None, "condition"):
        mf.tl.factor(kang, 15, donor_key="donor", sample_key=sample_key, progress=False)
        table = mf.tl.associate(kang, "~ condition")
        columns = ["factor", "top_features", "estimate", "estimate_within", "df", "qvalue", "share"]
        top = table.loc[table["share"].idxmax(), columns].to_dict()
        overall = kang.uns["factor"]["associations"]["overall"].iloc[0]
        others = {"factors with q < 0.05": (table["qvalue"] < 0.05).sum(), "offset_share": overall["offset_share"]}
        rows.append({"sample_key": sample_key} | top | others)
    print_table("kang2018: interferon-β against control", rows)
    hao = read_hao(SHARED)
    mf.tl.factor(hao, 4, donor_key="donor", sample_key="condition", progress=False)
    table = mf.tl.associate(hao, "~ condition", groupby="cell_type", min_cells=10)
    columns = ["group", "factor", "term", "estimate", "df", "pvalue", "qvalue", "design", "top_features"]
    print_table(f"hao2021: the smallest p-values of {len(table)}", table.nsmallest(5, "pvalue")[columns])


def main() -> None:
    logging.getLogger("mufactor").setLevel(logging.ERROR)
    for part in (calibration, designs, spill, real):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()


if __name__ == "__main__":
    main()
