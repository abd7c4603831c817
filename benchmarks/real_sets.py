"""The real data sets as counts and as logs, and more cells that are drawn around theirs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import anndata
import h5py
import mudata
import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from common import SHARED
from mudata import MuData
from scipy import sparse
from sklearn.decomposition import PCA

SINGLE_CELL = (
    "kang2018_bcells",
    "kang2018_pbmc",
    "zhao2021_glioblastoma",
    "neurips2021_bmmc_cite",
    "pbmc_chemistries",
    "hao2021_adt",
    "osmfish",
)
OTHERS = (
    "olfactory_bulb",
    "kuppe2022_heart",
    "farmm",
    "tcga_breast",
    "miniacc",
    "cll",
    "csf_proteomics",
    "ubiquitin_pulldown",
)
N_VARIABLE_GENES = 2000

# A new cell is Poisson around these multiples of two real cells from one donor.
FIRST_SHARE = 0.8
SECOND_SHARE = 0.4
DONORS_PER_DONOR = 6
CELLS_AT_A_TIME = 20_000

# Made-up proteins follow the genes' leading components.
PROTEIN_MEAN = 50
PROTEIN_OVERDISPERSION = 0.2
PROTEIN_COMPONENTS = 10
PROTEIN_LOADING_SD = 0.15


@dataclass
class DataSet:
    """The same cells twice, by modality. A set that was published normalised has no `counts`."""

    name: str
    logs: dict[str, AnnData]
    counts: dict[str, AnnData]
    donors: pd.Series | None

    def container(self, values: str) -> AnnData | MuData:
        """Put `"logs"` or `"counts"` in a new object for `tl.factor`, without copying the matrices."""
        modalities = {
            name: AnnData(part.X, obs=part.obs[[]], var=part.var[[]]) for name, part in getattr(self, values).items()
        }
        data = MuData(modalities) if len(modalities) > 1 else next(iter(modalities.values()))
        if self.donors is not None:
            data.obs["donor"] = self.donors
        return data

    def joined_logs(self) -> sparse.csr_matrix:
        """Put all features in one matrix, for PCA."""
        return sparse.hstack([sparse.csr_matrix(part.X) for part in self.logs.values()], format="csr")

    def describe(self) -> dict[str, str]:
        n_cells = max(part.n_obs for part in self.logs.values())
        n_features = " + ".join(f"{part.n_vars:,}" for part in self.logs.values())
        return {"data": self.name, "shape": f"{n_cells:,} × {n_features}"}


def read(name: str) -> DataSet:
    """Read a set, take the logs of its counts as the tutorials do, and keep its variable genes."""
    found = list((SHARED / "data").glob(f"{name}.h5*"))
    if not found:
        raise SystemExit(f"{name} isn't in {SHARED / 'data'}. Set MUFACTOR_TEST_DATA.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Some feature names occur in several modalities.
        data = mudata.read(found[0])
    if "multiplets" in data.obs:
        data = data[data.obs["multiplets"] == "singlet"].copy()
    modalities = dict(data.mod) if isinstance(data, MuData) else {"adt" if name.endswith("adt") else "rna": data}

    if name == "miniacc":
        del modalities["mutations"]  # No gene is mutated in more than one tumour.

    logs = {}
    counts = {}
    for modality, part in modalities.items():
        var = pd.DataFrame(index=f"{modality}_" + part.var_names)
        if part.X.dtype.kind == "f":
            logs[modality] = AnnData(part.X, obs=part.obs[[]], var=var)
            continue
        raw = AnnData(part.X.astype(np.float32), obs=part.obs[[]], var=var)
        logged = _take_logs(modality, raw)
        if logged.n_vars > N_VARIABLE_GENES:
            sc.pp.highly_variable_genes(logged, n_top_genes=N_VARIABLE_GENES, subset=True)
        logs[modality] = logged
        counts[modality] = raw[:, logged.var_names].copy()

    donors = next(iter(modalities.values())).obs.get("donor")
    has_repeats = donors is not None and donors.duplicated().any()
    return DataSet(name, logs, counts, donors if has_repeats else None)


def resampled(name: str, n_cells: int, n_proteins: int, cache: Path) -> DataSet:
    """Draw more cells around those of a real set, with made-up proteins if it has none."""
    files = resampled_files(name, n_cells, n_proteins, "counts", cache)
    counts = {modality: anndata.read_h5ad(path) for modality, path in files.items()}
    for part in counts.values():
        part.X = part.X.copy()  # The file's row pointers are wider than its indices, which SciPy can't convert.
    logs = {modality: _take_logs(modality, part) for modality, part in counts.items()}
    return DataSet(name, logs, counts, next(iter(counts.values())).obs["donor"])


def resampled_files(name: str, n_cells: int, n_proteins: int, values: str, cache: Path) -> dict[str, Path]:
    """Write each modality's `"counts"` or `"logs"` to a file, a few cells at a time, unless the cache has it."""
    real = read(name)
    if not real.counts:
        raise SystemExit(f"{name} has no counts to resample.")
    means = {modality: part.X for modality, part in real.counts.items()}
    overdispersion = dict.fromkeys(means, 0.0)
    if n_proteins and "adt" not in means:
        means["adt"] = _protein_means(real.joined_logs(), n_proteins)
        overdispersion["adt"] = PROTEIN_OVERDISPERSION
    n_real = next(iter(means.values())).shape[0]
    real_donors = np.zeros(n_real, dtype=int) if real.donors is None else pd.factorize(real.donors)[0]
    parents, donors = _choose_parents(real_donors, n_cells)

    cache.mkdir(parents=True, exist_ok=True)
    files = {}
    for seed, (modality, matrix) in enumerate(means.items()):
        files[modality] = cache / f"{name}_{n_cells}_{modality}{matrix.shape[1]}_{values}.h5ad"
        if not files[modality].exists():
            pieces = _draw_counts(matrix, parents, overdispersion[modality], np.random.default_rng(seed))
            if values == "logs":
                typical_total = np.median(np.ravel(matrix.sum(axis=1)))
                pieces = (sparse.csr_matrix(_take_logs(modality, AnnData(piece), typical_total).X) for piece in pieces)
            _write(files[modality], pieces, donors, [f"{modality}_{j}" for j in range(matrix.shape[1])])
    return files


def _take_logs(modality: str, counts: AnnData, target_sum: float | None = None) -> AnnData:
    logs = counts.copy()
    if modality == "adt":
        dense = logs.X.toarray()
        logs.X = np.log1p(dense / np.exp(np.log1p(dense).mean(axis=0)))  # muon's centred log ratio
        return logs
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some cells have zero counts")
        sc.pp.normalize_total(logs, target_sum=target_sum)
    sc.pp.log1p(logs)
    return logs


def _protein_means(logs: sparse.csr_matrix, n_proteins: int) -> sparse.csr_matrix:
    scores = PCA(PROTEIN_COMPONENTS, whiten=True, random_state=0).fit_transform(logs)
    loadings = np.random.default_rng(0).normal(0, PROTEIN_LOADING_SD, (PROTEIN_COMPONENTS, n_proteins))
    levels = np.exp(np.clip(scores, -4, 4) @ loadings)
    return sparse.csr_matrix(levels * PROTEIN_MEAN / (FIRST_SHARE + SECOND_SHARE) / levels.mean(axis=0))


def _choose_parents(real_donors: np.ndarray, n_cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Give each new cell two real ones from one donor, (cells, 2), and a new donor. Cells come sorted by that."""
    rng = np.random.default_rng(0)
    first = rng.integers(len(real_donors), size=n_cells)
    second = np.empty_like(first)
    for donor in np.unique(real_donors):
        is_of_donor = real_donors[first] == donor
        second[is_of_donor] = rng.choice(np.flatnonzero(real_donors == donor), is_of_donor.sum())
    donors = DONORS_PER_DONOR * real_donors[first] + rng.integers(DONORS_PER_DONOR, size=n_cells)
    order = np.argsort(donors, kind="stable")
    return np.column_stack([first, second])[order], donors[order]


def _draw_counts(
    means: sparse.csr_matrix, parents: np.ndarray, overdispersion: float, rng: np.random.Generator
) -> Iterator[sparse.csr_matrix]:
    for start in range(0, len(parents), CELLS_AT_A_TIME):
        first, second = parents[start : start + CELLS_AT_A_TIME].T
        counts = FIRST_SHARE * means[first] + SECOND_SHARE * means[second]
        if overdispersion:
            counts.data *= rng.gamma(1 / overdispersion, overdispersion, counts.nnz)
        counts.data = rng.poisson(counts.data).astype(np.float32)
        counts.eliminate_zeros()
        counts.sort_indices()
        yield counts


def _write(path: Path, pieces: Iterator[sparse.csr_matrix], donors: np.ndarray, features: list[str]) -> None:
    unfinished = path.with_suffix(".partial.h5ad")
    obs = pd.DataFrame({"donor": pd.Categorical(donors.astype(str))}).rename(index=str)
    AnnData(obs=obs, var=pd.DataFrame(index=features)).write_h5ad(unfinished)
    with h5py.File(unfinished, "a") as file:
        anndata.io.write_elem(file, "X", next(pieces), dataset_kwargs={"indptr_dtype": "int64"})
        for piece in pieces:
            anndata.io.sparse_dataset(file["X"]).append(piece)
    unfinished.replace(path)
