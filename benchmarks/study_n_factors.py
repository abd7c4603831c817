"""How often a fit finds the true number of factors, what that costs, and what outlying and rare cells do to it.

`python benchmarks/study_n_factors.py [first seed] [runs] [words of the settings to run]`
"""

from __future__ import annotations

import logging
import sys
import time
from dataclasses import dataclass, replace

import numpy as np
import real_sets
from common import SHARED, print_table
from scipy import sparse

import mufactor as mf

FIRST_SEED = 3000
"""The margins were set on seeds below this."""
SURPLUS = 3
REAL = (
    ("kang2018_bcells", "logs"),
    ("kang2018_bcells", "counts"),
    ("kang2018_pbmc", "logs"),
    ("neurips2021_bmmc_cite", "logs"),
    ("zhao2021_glioblastoma", "logs"),
    ("zhao2021_glioblastoma", "counts"),
    ("tcga_breast", "logs"),
    ("kuppe2022_heart", "counts"),
)


@dataclass(frozen=True)
class Setting:
    """A simulation. A factor's strength is the sum of its squared loadings, in units of the noise."""

    name: str
    numbers: tuple[int, ...]
    """The true numbers of factors, which the runs take in turn."""
    n_cells: int = 1500
    n_features: tuple[int, ...] = (400,)
    n_donors: int = 8
    family: str = "gaussian"
    weakest: float = 4.0
    """The last factor's strength, as a multiple of the least that can be detected, √(features / cells)."""
    strongest: float = 30.0
    lacking: float = 0.0
    """The share of cells that lack each modality but the first."""
    gaps: float = 0.0
    cell_noise: float = 0.0
    """The standard deviation of the log of each cell's noise."""
    last: str = "plain"
    """Or the last factor is the last modality's `"own"`, one of `"donors"`, or a `"rare"` state of 1% of the cells."""
    n_outliers: int = 0
    runs: int = 10


COUNTS = Setting("Counts", (2, 5, 10), n_cells=1000, n_features=(300,), family="negative_binomial", runs=6)
BULK = Setting("Bulk", (), n_features=(2000,), n_donors=0, weakest=6, strongest=60)
SETTINGS = [
    Setting("Gaussian", (2, 5, 10, 20, 40)),
    Setting("Gaussian, weakest at twice the edge", (2, 5, 10, 20, 40), weakest=2),
    Setting("Gaussian, 20 features", (2, 3, 5), n_features=(20,), weakest=8),
    Setting("Gaussian, cells of unequal noise", (2, 5, 10, 20), n_cells=600, cell_noise=0.25),
    Setting("Gaussian, 20% NaN", (2, 5, 10), n_cells=600, n_features=(200,), gaps=0.2, runs=6),
    replace(BULK, name="Bulk, 12 rows", numbers=(2, 3), n_cells=12, weakest=15),
    replace(BULK, name="Bulk, 50 rows", numbers=(2, 5, 10), n_cells=50),
    replace(BULK, name="Bulk, 200 rows", numbers=(2, 10, 20, 40), n_cells=200),
    Setting("Three modalities, 40% lack each of two", (2, 5, 10, 20), n_features=(400, 100, 30), lacking=0.4),
    Setting("A small modality's own factor", (2, 5, 10), n_cells=800, n_features=(1000, 20), last="own"),
    Setting("A factor of donors alone", (2, 5, 10), n_donors=20, last="donors"),
    COUNTS,
    replace(COUNTS, name="Counts, many factors", numbers=(20, 40), n_features=(500,), strongest=12, runs=2),
    replace(COUNTS, name="Counts, weakest at twice the edge", weakest=2),
    replace(COUNTS, name="Counts, bulk of 60 rows", numbers=(2, 5), n_cells=60, n_features=(1000,), n_donors=0),
    replace(COUNTS, name="Binary", numbers=(2, 5), family="bernoulli", strongest=15, runs=4),
    replace(COUNTS, name="Student's t", numbers=(2, 5), n_cells=600, n_features=(200,), family="student_t", runs=4),
    Setting("Pure noise", (0,)),
    replace(BULK, name="Pure noise, 12 rows", numbers=(0,), n_cells=12),
    replace(COUNTS, name="Pure noise, counts", numbers=(0,)),
    Setting("Five outlying cells", (2, 5, 10), n_outliers=5),
    replace(COUNTS, name="Five outlying cells, counts", n_outliers=5),
    Setting("A rare state", (2, 5, 10), last="rare"),
    replace(COUNTS, name="A rare state, counts", n_cells=1500, last="rare"),
]
MEAN_COUNT = 1.0
OVERDISPERSION = 0.3
NOISE_OF_ETA = {"negative_binomial": 1 / MEAN_COUNT + OVERDISPERSION, "bernoulli": 5.0, "student_t": 1.4}
"""Roughly one over an entry's information."""


def draw_factors(setting, n_factors, donors, rng):
    """Draw scores and loadings. Each factor loads on a random fifth of the features, or on half of a few."""
    n_features = sum(setting.n_features)
    edge = np.sqrt(n_features / setting.n_cells)
    scores = rng.normal(size=(setting.n_cells, n_factors))
    if setting.n_donors:
        scores += rng.normal(0, 0.5, (setting.n_donors, n_factors))[donors]
    is_loaded = rng.random((n_features, n_factors)).argsort(axis=0) < n_features * (0.2 if n_features > 50 else 0.5)
    loadings = rng.normal(size=is_loaded.shape) * is_loaded
    strengths = edge * np.geomspace(setting.weakest, setting.strongest, n_factors)[::-1]
    if setting.last == "own":
        loadings[:, -1] = rng.choice([-1, 1], n_features) * (np.arange(n_features) >= setting.n_features[0])
        strengths[-1] = 0.8 * edge
    elif setting.last == "donors":
        scores[:, -1] = rng.normal(size=setting.n_donors)[donors]
        strengths[-1] = 0.04 * n_features
    elif setting.last == "rare":
        scores[:, -1] = 10 * (rng.permutation(setting.n_cells) < setting.n_cells / 100)
    return scores, loadings * np.sqrt(strengths / (loadings**2).sum(axis=0))


def simulate(setting, n_factors, seed):
    """Give the modalities, the donors or `None`, and the true scores. Any outlying cells come first."""
    rng = np.random.default_rng(seed)
    shape = (setting.n_cells, sum(setting.n_features))
    donors = rng.integers(max(setting.n_donors, 1), size=shape[0])
    scores, loadings = draw_factors(setting, n_factors, donors, rng)
    eta = scores @ loadings.T * np.sqrt(NOISE_OF_ETA.get(setting.family, 1))
    if setting.n_donors:
        eta += rng.normal(0, 0.2, (setting.n_donors, shape[1]))[donors]
    # Outlying cells are alike in one run, and each is odd in its own way in the next.
    oddities = rng.random((1 if seed % 2 else setting.n_outliers, shape[1])) < 0.2
    eta[: setting.n_outliers] += oddities * (12 if setting.family == "gaussian" else 5)

    if setting.family == "negative_binomial":
        mean = MEAN_COUNT * np.exp(eta + rng.normal(0, 0.8, shape[1]) + rng.normal(0, 0.3, (shape[0], 1)))
        values = rng.poisson(rng.gamma(1 / OVERDISPERSION, OVERDISPERSION * mean))
    elif setting.family == "bernoulli":
        values = eta + rng.normal(-0.5, 0.5, shape[1]) + rng.logistic(size=shape) > 0
    else:
        noise = rng.standard_t(4, shape) if setting.family == "student_t" else rng.normal(size=shape)
        values = (eta + noise * rng.lognormal(0, setting.cell_noise, (shape[0], 1))) * rng.lognormal(0, 1, shape[1])
    values = np.where(rng.random(shape) < setting.gaps, np.nan, values).astype(np.float32)

    modalities = {}
    for index, part in enumerate(np.split(values, np.cumsum(setting.n_features)[:-1], axis=1)):
        part[rng.random(shape[0]) < (setting.lacking if index else 0)] = np.nan
        modalities[f"assay{index}"] = sparse.csr_matrix(part) if setting.family == "negative_binomial" else part
    return modalities, donors if setting.n_donors else None, scores


def fit(setting, n_factors, modalities, donors):
    """Give the model, its scores and the processor time."""
    model = mf.FactorModel(n_factors, likelihood=setting.family, progress=False)
    start = time.process_time()
    scores = model.fit_transform(modalities, groups=donors)
    return model, scores, time.process_time() - start


def explained(truth, scores):
    """Find the share of a true factor's variance that the scores explain."""
    design = np.column_stack([np.ones(len(scores)), scores])
    return 1 - np.var(truth - design @ np.linalg.lstsq(design, truth)[0]) / np.var(truth)


def run(setting, seed):
    truth = setting.numbers[seed % len(setting.numbers)]
    modalities, donors, true_scores = simulate(setting, truth, seed)
    found, scores, time_to_find = fit(setting, None, modalities, donors)
    _, scores_if_given, time_if_given = fit(setting, max(truth, 1), modalities, donors)
    surplus = fit(setting, truth + SURPLUS, modalities, donors)[0]
    ordinary = slice(setting.n_outliers, None)
    return {
        "error": found.n_components_ - max(truth, 1),
        "found": found.n_components_ == max(truth, 1) and found.supported_.sum() == truth,
        "marked": surplus.supported_.sum() == truth,
        "rare": found.rare_.sum() == (setting.last == "rare"),
        "last": explained(true_scores[ordinary, -1], scores[ordinary]) if truth else np.nan,
        "given": explained(true_scores[ordinary, -1], scores_if_given[ordinary]) if truth else np.nan,
        "cost": time_to_find / time_if_given,
    }


def summarise(setting, first_seed, n_runs):
    runs = [run(setting, seed) for seed in range(first_seed, first_seed + (n_runs or setting.runs))]
    column = {name: np.array([each[name] for each in runs]) for name in runs[0]}
    return {
        "Setting": setting.name,
        "True K": ", ".join(map(str, setting.numbers)),
        "Runs": len(runs),
        "K found": column["found"].sum(),
        "Errors": ", ".join(f"{error:+d}" for error in column["error"] if error),
        f"K marked of K + {SURPLUS}": column["marked"].sum(),
        "Rare marked right": column["rare"].sum(),
        "R² of the last factor": round(np.median(column["last"]), 2),
        "The same, K given": round(np.median(column["given"]), 2),
        "Cost": round(np.median(column["cost"]), 1),
    }


def on_real_data(name, values):
    data_set = real_sets.read(name)
    data = data_set.container(values)

    def seconds(n_factors):
        start = time.process_time()
        mf.tl.factor(data, n_factors, donor_key="donor" if "donor" in data.obs else None, progress=False)
        return time.process_time() - start

    counting = min(seconds(None) for _ in range(2))
    n_found = data.obsm["X_factor"].shape[1]
    cost = counting / min(seconds(n_found) for _ in range(2))
    return data_set.describe() | {"values": values, "factors": n_found, "cost": round(cost, 1)}


def main(first_seed=FIRST_SEED, n_runs=0, *words):
    logging.getLogger("mufactor").setLevel(logging.ERROR)
    settings = [setting for setting in SETTINGS if not words or any(word in setting.name for word in words)]
    print_table("The number of factors", (summarise(setting, int(first_seed), int(n_runs)) for setting in settings))
    if SHARED.is_dir() and (not words or "real" in words):
        print_table("Real data", (on_real_data(*each) for each in REAL))


if __name__ == "__main__":
    main(*sys.argv[1:])
