"""False positives, coverage and power of `tl.associate`. Name parts to run only those: `study_association.py spill`."""

from __future__ import annotations

import logging
import sys

import numpy as np
import pandas as pd
from common import SHARED, print_table
from donor_designs import DONOR_SD, SAMPLE_SD, Experiment, covers, onto_fitted
from helpers import read_hao, read_kang
from scipy import stats

import mufactor as mf
from mufactor._compare.design import UnitDesign
from mufactor._compare.hypothesis_tests import Method, compare

N_NULL_TESTS, N_ASSIGNMENTS, N_SHIFTED_TESTS = 2000, 4, 600
SETTINGS = [
    Experiment(design, n_donors, counts)
    for counts in (False, True)
    for design in ("between", "paired", "batch", "cell types")
    for n_donors in (6, 12, 40)
] + [Experiment("paired", n_donors, sample_key="sample") for n_donors in (6, 12, 40)]


def percent(values) -> str:
    return f"{100 * np.mean(values):.1f}"


def cell_level_pvalues(experiment: Experiment, adata) -> np.ndarray:
    cells = adata.obs[experiment.groupby] if experiment.groupby else np.zeros(adata.n_obs)
    scores, treated = adata.obsm["X_factor"], adata.obs["treated"] == 1
    groups = (cells == group for group in np.unique(cells))
    return np.concatenate([stats.ttest_ind(scores[own & treated], scores[own & ~treated]).pvalue for own in groups])


def without_effect(experiment: Experiment, rng: np.random.Generator) -> dict:
    """Test each fit under several random assignments, unless the treatment has shaped its cell types."""
    tables, overall, of_cells = [], [], []
    while sum(map(len, tables)) < N_NULL_TESTS:
        adata = experiment.fit(np.zeros(experiment.n_factors), rng)
        for _ in range(1 if experiment.groupby else N_ASSIGNMENTS):
            tables.append(experiment.test(adata, method="permutation", n_permutations=499, rng=rng))
            overall.append(adata.uns["factor"]["associations"]["overall"])
            of_cells.append(cell_level_pvalues(experiment, adata))
            adata.obs["treated"] = experiment.assign(rng)[adata.obs["sample"]]
    table, overall = pd.concat(tables), pd.concat(overall)
    # The statistics are the same for both methods.
    return {
        "t": percent(2 * stats.t.sf(table["statistic"].abs(), table["df"]) <= 0.05),
        "permutation": percent(table["pvalue"] <= 0.05),
        "all factors": percent(stats.f.sf(overall["statistic"], overall["df_num"], overall["df"]) <= 0.05),
        "cells as replicates": percent(np.concatenate(of_cells) <= 0.05),
    }


def with_effect(experiment: Experiment, rng: np.random.Generator) -> dict:
    """Shift every factor by enough that the test on the true scores finds about four in five."""
    n_donors, of_cells = experiment.n_donors, 0.06 + 0.2 * bool(experiment.groupby)
    variance = 2 * (SAMPLE_SD**2 + of_cells) if experiment.design == "paired" else 4 * (DONOR_SD**2 + of_cells)
    size = (stats.t.ppf(0.975, n_donors - 2) + 1) * np.sqrt(variance / n_donors)
    covered, found, found_in_truth = [], [], []
    while len(covered) < N_SHIFTED_TESTS:
        shift = size * rng.choice([-1, 1], experiment.n_factors)
        adata = experiment.fit(shift, rng)
        table = experiment.test(adata)
        covered.extend(covers(table, adata, shift))
        found.extend(table["pvalue"] <= 0.05)
        found_in_truth.extend(experiment.test_true_scores(adata)["pvalue"] <= 0.05)
    ratio = np.mean(found) / np.mean(found_in_truth)
    return {"coverage": percent(covered), "power": percent(found), "power ratio": f"{ratio:.2f}"}


def calibration() -> None:
    rows = []
    for seed, experiment in enumerate(SETTINGS):
        rng = np.random.default_rng(seed)
        design = experiment.design + ", `sample_key`" * bool(experiment.sample_key)
        row = {"data": "counts" if experiment.counts else "Gaussian", "design": design, "donors": experiment.n_donors}
        rows.append(row | without_effect(experiment, rng) | with_effect(experiment, rng))
    print_table("False positives at the 5% level, coverage of 95% intervals and power (%)", rows)


def spill() -> None:
    rows, rng = [], np.random.default_rng(0)
    for correlation in (0.0, 0.3):
        experiment, shift = Experiment("between", 24, n_factors=5, correlation=correlation), 1.5 * np.eye(5)[0]
        for rotation in ("varimax", "promax"):
            shifted, others, shares = [], [], []
            for _ in range(100):
                adata = experiment.fit(shift, rng, rotation=rotation)
                table, own = experiment.test(adata), np.abs(onto_fitted(adata) @ shift).argmax()
                shifted.append(table["pvalue"][own] <= 0.05)
                others.extend(table["pvalue"].drop(own) <= 0.05)
                shares.append(table["share"][own])
            row = {"shifted factor": percent(shifted), "other factors": percent(others), "its share": percent(shares)}
            rows.append({"correlation of true factors": correlation, "rotation": rotation} | row)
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
    rows, rng = [], np.random.default_rng(0)
    for name, (formula, columns, donor) in layouts.items():
        table, donor = pd.DataFrame(columns), np.asarray(donor)
        design = UnitDesign.build(formula, table, donor)
        design, dose = design.testing(design.hypotheses[-1:]), table.iloc[:, 0].map({"b": 1, 1: 1, 2: 2, 3: 3})
        means, slopes = rng.normal(0, DONOR_SD, (2, donor.max() + 1, N_NULL_TESTS))[:, donor]
        values = means + slopes * dose.fillna(0).to_numpy()[:, None] + rng.normal(0, SAMPLE_SD, means.shape)
        row = {"design": name, "term": f"`{design.hypotheses[0].name}`"}
        for method in ("t", "permutation"):
            row[method] = percent(compare(design, pd.DataFrame(values), Method.of(method, 499))["pvalue"] <= 0.05)
        rows.append(row)
    print_table("False positives in other designs (%)", rows)


def real() -> None:
    kang, rows = read_kang(SHARED), []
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
