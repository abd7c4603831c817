"""How honest the fit's intervals are, and how well it imputes a real assay."""

from __future__ import annotations

import contextlib
import io
import tempfile

import common  # noqa: F401 (puts `helpers` on the path)
import helpers
import muon
import numpy as np
import pandas as pd
from anndata import AnnData
from common import SHARED, print_table
from helpers import centred, rotated_truth
from mudata import MuData
from scipy.linalg import orthogonal_procrustes
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mufactor as mf

FAMILIES = ("gaussian", "student_t", "censored", "poisson", "negative_binomial", "bernoulli", "cloglog")
CENSORED_SHARE = 0.3


def one_family(family: str, seed: int, n_cells: int, n_genes: int, n_factors: int) -> dict[str, float]:
    is_censored = family == "censored"
    mdata = mf.datasets.simulate(
        n_cells,
        {"rna": n_genes, "adt": 20},
        n_factors=n_factors,
        n_donors=16,
        likelihood="gaussian" if is_censored else family,
        missing=0.3,
        mean_count={"rna": 0.15, "adt": 2},
        rng=seed,
    )
    likelihood = {name: censor(part) for name, part in mdata.mod.items()} if is_censored else family
    mf.tl.factor(mdata, n_factors, donor_key="donor", likelihood=likelihood, progress=False, **sizes(mdata))

    scores = mdata.obsm["X_factor"]
    truth = mdata.obsm["true_scores"]
    rna = mdata["rna"][:, mdata["rna"].var["factor_used"]]
    errors = np.abs(centred(scores) - rotated_truth(scores, truth)) / np.sqrt(mdata.obsm["factor_variance"])
    loadings = rna.varm["true_loadings"] @ orthogonal_procrustes(centred(truth), centred(scores))[0]
    return {
        "coverage of scores": np.mean(errors < 1.96),
        "R² of scores": helpers.recovery(scores, truth),
        "slope of loadings on truth": np.vdot(rna.varm["factor_loadings"], loadings) / np.vdot(loadings, loadings),
        "median ψ / truth": np.median(rna.var["factor_psi"] / rna.var["true_psi"].replace(0, np.nan)),
    }


def censor(modality: AnnData) -> mf.Censored:
    """Raise the lowest values of each feature to a limit of detection."""
    limits = np.quantile(modality.X, CENSORED_SHARE, axis=0).astype(modality.X.dtype)
    modality.X = np.maximum(modality.X, limits)
    return mf.Censored(lower=limits)


def sizes(mdata: MuData) -> dict[str, str]:
    """Totals would absorb what all features have in common, so the scores would no longer be the simulated ones."""
    return {"size_factor_key": "true_size_factor"} if "true_size_factor" in mdata["rna"].obs else {}


def families(names: tuple[str, ...], n_seeds: int, n_cells: int, n_genes: int, n_factors: int) -> None:
    rows = []
    for name in names:
        results = [one_family(name, seed, n_cells, n_genes, n_factors) for seed in range(n_seeds)]
        rows.append({"likelihood": name, **pd.DataFrame(results).mean()})
    print_table(f"{n_cells:,} cells, {n_genes:,} genes, {n_factors} factors, {n_seeds} seeds", rows)


def coverage() -> None:
    families(FAMILIES, n_seeds=10, n_cells=2000, n_genes=400, n_factors=5)
    # Here cells share their precisions' bases within bins, and then a pilot takes the first steps too.
    families(FAMILIES, n_seeds=2, n_cells=10_000, n_genes=1000, n_factors=15)
    families(("negative_binomial",), n_seeds=1, n_cells=70_000, n_genes=2000, n_factors=30)
    new_donors = np.mean([helpers.new_donor_coverage(seed) for seed in range(10)])
    imputed = np.mean([helpers.imputed_coverage(seed) for seed in range(10)])
    print_table("Other 95% intervals, 10 seeds", [{"new donors' mean scores": new_donors, "imputed values": imputed}])


def imputations(mdata: MuData, hidden: pd.Index) -> dict[str, np.ndarray]:
    known = mdata["protein"][~mdata["protein"].obs_names.isin(hidden)].copy()
    data = MuData({"mirna": mdata["mirna"].copy(), "mrna": mdata["mrna"].copy(), "protein": known})
    others = pd.concat([mdata[name].to_df() for name in ("mirna", "mrna")], axis=1)
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.geomspace(1, 1e5, 30), alpha_per_target=True))
    results = {"ridge regression": ridge.fit(others.loc[known.obs_names], known.X).predict(others.loc[hidden])}
    for n_factors in (10, 20):
        mf.tl.factor(data, n_factors, progress=False)
        results[f"tl.impute, {n_factors} factors"] = np.asarray(mf.tl.impute(data, "protein")[hidden].X)
        aligned = MuData({name: AnnData(part.to_df().reindex(others.index)) for name, part in data.mod.items()})
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            muon.tl.mofa(
                aligned, n_factors=n_factors, likelihoods="gaussian", use_var=None, outfile=f"{folder}/fit.hdf5"
            )
        loadings = aligned.varm["LFs"][-known.n_vars :]
        results[f"MOFA+, {n_factors} factors"] = aligned[hidden].obsm["X_mofa"] @ loadings.T + known.X.mean(axis=0)
    return results | {"mean": np.tile(known.X.mean(axis=0), (len(hidden), 1))}


def protein() -> None:
    mdata = helpers.read_tcga(SHARED)
    truth, errors = mdata["protein"].to_df(), {}
    for _, test in KFold(5, shuffle=True, random_state=0).split(truth):
        for name, values in imputations(mdata, truth.index[test]).items():
            errors[name] = errors.get(name, 0) + ((values - truth.iloc[test].to_numpy()) ** 2).sum(axis=0)
    baseline = errors.pop("mean")
    rows = [
        {
            "method": name,
            "R², pooled": 1 - squares.sum() / baseline.sum(),
            "R², mean of proteins": np.mean(1 - squares / baseline),
        }
        for name, squares in errors.items()
    ]
    print_table("Held-out protein in the TCGA breast tumours, 5 folds", rows)


def main() -> None:
    coverage()
    if SHARED.is_dir():
        protein()


if __name__ == "__main__":
    main()
