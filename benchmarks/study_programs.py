"""Non-negative programs beside cNMF's: on simulated mixtures of programs, and on halves of Kang's donors."""

from __future__ import annotations

import contextlib
import io
import logging
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import harmonypy
import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from cnmf import Preprocess, cNMF
from cnmf.preprocess import moe_correct_ridge
from common import SHARED, print_table
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import average_precision_score

import mufactor as mf

N_CELLS = 2000
N_GENES = 1000
N_DONORS = 8
N_IDENTITIES = 5
N_ACTIVITIES = 3
DONOR_SDS = (0.0, 0.25, 0.5)
SEEDS = (101, 102)
KANG_PROGRAMS = 8
KANG_SPLITS = (101, 102, 103)
N_TOP_GENES = 50
RESTARTS = 10
DEFAULT_RESTARTS = 100


class Programs(NamedTuple):
    """What a method found, and its processor time."""

    usage: np.ndarray
    """(cells, programs)."""
    gene_scores: np.ndarray
    """(genes, programs)."""
    seconds: float


def simulate(donor_sd, seed):
    """Mix programs additively, as Kotliar et al. (2019) do, and let each donor multiply each gene's expression."""
    rng = np.random.default_rng(seed)
    n_programs = N_IDENTITIES + N_ACTIVITIES
    is_member = rng.random((N_GENES, n_programs)) < 0.08
    fold_changes = np.where(is_member, 1 + rng.lognormal(0.7, 0.7, is_member.shape), 1)
    profiles = rng.lognormal(0, 1.2, (N_GENES, 1)) * fold_changes
    profiles /= profiles.sum(axis=0)

    donors = rng.integers(N_DONORS, size=N_CELLS)
    proportions = rng.dirichlet(np.full(N_IDENTITIES, 5), N_DONORS)
    identity = rng.multinomial(1, proportions[donors])
    # Each activity is on in 30% of the cells of three types.
    is_able = rng.permuted(np.tile(np.arange(N_IDENTITIES) < 3, (N_ACTIVITIES, 1)), axis=1)
    is_on = rng.random((N_CELLS, N_ACTIVITIES)) < 0.3 * identity @ is_able.T
    activity = is_on * rng.uniform(0.1, 0.6, is_on.shape)
    activity /= np.maximum(activity.sum(axis=1, keepdims=True) / 0.8, 1)
    usage = np.hstack([identity * (1 - activity.sum(axis=1, keepdims=True)), activity])

    expression = usage @ profiles.T * rng.lognormal(0, donor_sd, (N_DONORS, N_GENES))[donors]
    means = expression / expression.sum(axis=1, keepdims=True) * rng.lognormal(7, 0.4, (N_CELLS, 1))
    counts = rng.poisson(rng.gamma(10, means / 10))
    adata = AnnData(sparse.csr_matrix(counts, dtype=np.float32))
    adata.obs["donor"] = pd.Categorical(donors.astype(str))
    adata.obsm["activity"] = activity
    adata.varm["is_member"] = is_member[:, N_IDENTITIES:]
    return adata[:, (counts > 0).sum(axis=0) >= 20].copy()


def kang_halves(seed):
    """Deal the eight donors into two sets of four, with the same 1,000 variable genes."""
    adata = sc.read_h5ad(SHARED / "data/kang2018_bcells.h5ad")
    adata = adata[adata.obs["multiplets"] == "singlet"].copy()
    donors = np.random.default_rng(seed).permutation(np.unique(adata.obs["donor"]))
    is_first = adata.obs["donor"].isin(donors[:4]).to_numpy()
    detections = [np.ravel((adata.X[half] > 0).sum(axis=0)) for half in (is_first, ~is_first)]
    adata = adata[:, np.minimum(*detections) >= 20].copy()
    is_variable = sc.pp.highly_variable_genes(logged(adata), n_top_genes=N_GENES, inplace=False)["highly_variable"]
    return [adata[half, is_variable.to_numpy()].copy() for half in (is_first, ~is_first)]


def logged(adata):
    return sc.pp.log1p(sc.pp.normalize_total(adata, copy=True), copy=True)


def fit_counts(adata, n_programs):
    adata = adata.copy()
    start = time.process_time()
    mf.tl.factor(adata, n_programs, donor_key="donor", nonnegative=True, progress=False)
    seconds = time.process_time() - start
    loadings = mf.get.loadings(adata).T.reindex(adata.var_names, fill_value=0)
    return Programs(mf.get.usages(adata).to_numpy(), loadings.to_numpy(), seconds)


def fit_logs(adata, n_programs):
    return fit_counts(logged(adata), n_programs)


class WithHarmony(Preprocess):
    """cNMF's correction for batches. It reads a design and a ridge that harmonypy 2 no longer keeps."""

    def harmony_correct_X(self, X, obs, pca, harmony_vars, theta, max_iter_harmony):
        found = harmonypy.run_harmony(
            pca, obs, harmony_vars, theta=theta, max_iter_harmony=max_iter_harmony, verbose=False
        )
        design = np.vstack([np.ones(len(obs)), pd.get_dummies(obs[harmony_vars]).T])
        ridge = np.diag(np.arange(len(design)) > 0)
        corrected = moe_correct_ridge(np.asarray(X.T), None, None, found.R.T, None, found.K, None, design, ridge)[1]
        return np.maximum(corrected.T, 0), found.Z_corr


def fit_cnmf(adata, n_programs, harmony=False):
    """Run `RESTARTS` restarts, and scale their time to cNMF's default number."""
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(name)
        start = time.process_time()
        counts = adata.copy()
        if harmony:
            counts.var["highly_variable"] = True
            counts, _ = WithHarmony().normalize_batchcorrect(counts, harmony_vars="donor", makeplots=False)
        counts.write(folder / "counts.h5ad")
        sc.pp.normalize_total(adata, target_sum=1e6, copy=True).write(folder / "tpm.h5ad")
        (folder / "genes.txt").write_text("\n".join(adata.var_names))
        model = cNMF(output_dir=name, name="study")
        files = {"counts_fn": "counts.h5ad", "tpm_fn": "tpm.h5ad", "genes_file": "genes.txt"}
        paths = {argument: str(folder / file) for argument, file in files.items()}
        model.prepare(components=[n_programs], n_iter=RESTARTS, seed=0, **paths)
        prepared = time.process_time()
        model.factorize()
        of_restarts = time.process_time() - prepared
        model.combine()
        model.consensus(n_programs, show_clustering=False)
        seconds = time.process_time() - start + of_restarts * (DEFAULT_RESTARTS / RESTARTS - 1)
        usage, gene_scores, *_ = model.load_results(n_programs, density_threshold=0.5)
    return Programs(usage.to_numpy(), gene_scores.loc[adata.var_names].to_numpy(), seconds)


METHODS = {
    "cNMF": fit_cnmf,
    "cNMF after Harmony": partial(fit_cnmf, harmony=True),
    "mufactor, counts": fit_counts,
    "mufactor, logs": fit_logs,
}


def pair(first, second):
    """Pair columns one to one by their correlation. Give those of `second`, and the correlations."""
    correlation = np.corrcoef(first.T, second.T)[: first.shape[1], first.shape[1] :]
    rows, columns = linear_sum_assignment(correlation, maximize=True)
    return columns, correlation[rows, columns]


def recovery(adata, found):
    columns, correlations = pair(adata.obsm["activity"], found.usage)
    precision = average_precision_score(adata.varm["is_member"], found.gene_scores[:, columns])
    return {"Usage: correlation": correlations.mean(), "Genes: average precision": precision, "Seconds": found.seconds}


def agreement(first, second):
    columns, correlations = pair(first.gene_scores, second.gene_scores)
    top_first = np.argsort(-first.gene_scores, axis=0)[:N_TOP_GENES]
    top_second = np.argsort(-second.gene_scores[:, columns], axis=0)[:N_TOP_GENES]
    in_both = [len(np.intersect1d(one, other)) for one, other in zip(top_first.T, top_second.T, strict=True)]
    return {
        "Gene scores: correlation": correlations.mean(),
        f"Top {N_TOP_GENES} genes in both": np.mean(in_both),
        "Seconds": (first.seconds + second.seconds) / 2,
    }


def simulated_rows():
    for donor_sd in DONOR_SDS:
        sets = [simulate(donor_sd, seed) for seed in SEEDS]
        for name, method in METHODS.items():
            runs = [recovery(adata, method(adata, N_IDENTITIES + N_ACTIVITIES)) for adata in sets]
            yield {"Donors' sd": donor_sd, "Method": name} | pd.DataFrame(runs).mean().to_dict()


def kang_rows():
    splits = [kang_halves(seed) for seed in KANG_SPLITS]
    for name, method in METHODS.items():
        runs = [agreement(*(method(half, KANG_PROGRAMS) for half in halves)) for halves in splits]
        yield {"Method": name} | pd.DataFrame(runs).mean().to_dict()


def main():
    warnings.simplefilter("ignore")
    logging.getLogger("mufactor").setLevel(logging.ERROR)
    fit_counts(simulate(0, seed=0), N_IDENTITIES + N_ACTIVITIES)  # compiles the kernels
    print_table("Recovery of the activity programs", simulated_rows())
    print_table("Agreement between halves of Kang's donors", kang_rows())


if __name__ == "__main__":
    main()
