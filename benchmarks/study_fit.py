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


def one_family(likelihood: str, seed: int) -> dict[str, float]:
    options = {"n_factors": 5, "n_donors": 16, "missing": 0.3, "mean_count": {"rna": 0.15, "adt": 2}, "rng": seed}
    mdata = mf.datasets.simulate(2000, {"rna": 400, "adt": 20}, likelihood=likelihood, **options)
    mf.tl.factor(mdata, 5, donor_key="donor", likelihood=likelihood, progress=False, **sizes(mdata))
    scores, truth, rna = (
        mdata.obsm["X_factor"],
        mdata.obsm["true_scores"],
        mdata["rna"][:, mdata["rna"].var["factor_used"]],
    )
    errors = np.abs(centred(scores) - rotated_truth(scores, truth)) / np.sqrt(mdata.obsm["factor_variance"])
    loadings = rna.varm["true_loadings"] @ orthogonal_procrustes(centred(truth), centred(scores))[0]
    return {
        "coverage of scores": np.mean(errors < 1.96),
        "slope of loadings on truth": np.vdot(rna.varm["factor_loadings"], loadings) / np.vdot(loadings, loadings),
        "median ψ / truth": np.median(rna.var["factor_psi"] / rna.var["true_psi"].replace(0, np.nan)),
    }


def sizes(mdata: MuData) -> dict[str, str]:
    """Totals would absorb what all features have in common, so the scores would no longer be the simulated ones."""
    return {"size_factor_key": "true_size_factor"} if "true_size_factor" in mdata["rna"].obs else {}


def coverage() -> None:
    rows = [
        {"likelihood": name, **pd.DataFrame(one_family(name, seed) for seed in range(10)).mean()}
        for name in ("gaussian", "student_t", "poisson", "negative_binomial", "bernoulli", "cloglog")
    ]
    print_table("95% score intervals and bias, 10 seeds", rows)
    new_donors, imputed = (
        np.mean([check(seed) for seed in range(10)]) for check in (helpers.new_donor_coverage, helpers.imputed_coverage)
    )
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
        aligned = MuData({name: AnnData(own.to_df().reindex(others.index)) for name, own in data.mod.items()})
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
            "R², pooled": 1 - own.sum() / baseline.sum(),
            "R², mean of proteins": np.mean(1 - own / baseline),
        }
        for name, own in errors.items()
    ]
    print_table("Held-out protein in the TCGA breast tumours, 5 folds", rows)


def main() -> None:
    coverage()
    if SHARED.is_dir():
        protein()


if __name__ == "__main__":
    main()
