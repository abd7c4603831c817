"""Latent classes on simulated mixtures, and their embedding beside Harmony's on real data.

Name parts to run only those: `python benchmarks/study_latent_classes.py calibration real`.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator

import anndata
import harmonypy
import numpy as np
import pandas as pd
import scanpy as sc
from common import SHARED, print_table
from helpers import read_hao, read_kang, read_neurips, read_zhao
from mixtures import matched, measure, neighbour_shares, simulate_mixture, simulate_scores
from scipy.special import softmax

import mufactor as mf


def classified(data, n_classes=None, n_factors=6):
    """Fit the factors and then the classes."""
    mf.tl.factor(data, n_factors, donor_key="donor")
    mf.tl.latent_classes(data, n_classes)
    return data


def harmony(embedding, obs, seed=0):
    """Run harmonypy with its defaults."""
    return harmonypy.run_harmony(embedding, obs, "donor", verbose=False, random_state=seed).Z_corr


def calibration() -> None:
    """Compare stated probabilities with how often they come true, over 20 data sets of each kind."""
    kinds = {
        "6 SD apart": {},
        "4 SD apart": {"distance": 4},
        "3 SD apart": {"distance": 3},
        "4 SD, 40% lack a modality": {"distance": 4, "missing": 0.4},
        "4 SD, counts, 40% lack a modality": {"distance": 4, "missing": 0.4, "counts": True},
    }
    rows = []
    for kind, options in kinds.items():
        fits = [classified(simulate_mixture(seed, n_cells=4000, **options)) for seed in range(20)]
        pairs = [matched(own.obsm["factor_class_probs"], own.obs["class"]) for own in fits]
        stated, truth = (np.vstack(own) for own in zip(*pairs, strict=True))
        bins = pd.DataFrame({"stated": stated.ravel(), "true": truth.ravel()}).groupby(stated.ravel() // 0.1001)
        rows.append(
            {
                "classes": kind,
                "chose 4": np.mean([own.obsm["factor_class_probs"].shape[1] == 4 for own in fits]),
                "stated accuracy": stated.max(axis=1).mean(),
                "true accuracy": truth[np.arange(len(truth)), stated.argmax(axis=1)].mean(),
                "largest gap in a tenth": bins.mean().eval("abs(stated - true)").max(),
            }
        )
    print_table("Calibration", rows)


def private_class() -> None:
    """Give the last class to two of eight donors only."""
    rows = []
    for distance, share in ((6, 0.05), (6, 0.3), (6, 0.7), (6, 0.95), (4, 0.3), (4, 0.7)):
        shares = np.array([[*[(1 - own) / 3] * 3, own] for own in [share] * 2 + [0] * 6])
        results = []
        for seed in range(10):
            mdata = classified(simulate_mixture(seed, n_cells=4000, shares=shares, distance=distance))
            stated, truth = matched(mdata.obsm["factor_class_probs"], mdata.obs["class"])
            has, called = truth[:, 3] == 1, stated.argmax(axis=1) == 3
            embeddings = mdata.obsm["X_factor_adjusted"], harmony(mdata.obsm["X_factor_scaled"], mdata.obs)
            purity = [neighbour_shares(own, mdata.obs[["class"]], has)["class"] for own in embeddings]
            results.append(
                [called[has].mean() > 0.5, called[has].mean(), has[called].sum() / max(called.sum(), 1), *purity]
            )
        names = ["found", "recall", "precision", "neighbour purity", "Harmony's"]
        rows.append({"SD apart": distance, "share": share} | dict(zip(names, np.mean(results, axis=0), strict=True)))
    print_table("A class that two of eight donors have", rows)


def missing_modality() -> None:
    """Measure how far the cells that lack a modality keep to themselves."""
    rows = []
    for missing in (0.1, 0.4):
        for seed in range(10):
            mdata = classified(simulate_mixture(seed, missing=missing))
            lacks, probabilities = mdata.obs["lacks"].to_numpy(), mdata.obsm["factor_class_probs"]
            names = ("X_factor_scaled", "X_factor_adjusted")
            row = {name: neighbour_shares(mdata.obsm[name], {"": lacks}, lacks)[""] for name in names}
            largest = (lacks @ probabilities / probabilities.sum(axis=0)).max()
            rows.append({"lack it": missing, **row, "largest share of a class": largest})
    print_table("Neighbours that lack a modality too", pd.DataFrame(rows).groupby("lack it").mean().reset_index())


def _null_fits(n_donors: int, kind: str) -> Iterator:
    """Yield data in which the condition changes no proportion. Labels that nothing depends on are drawn five times."""
    for seed in range(100):
        rng = np.random.default_rng(seed)
        typical = np.log([1, 1, 1, 0.1])
        shares = softmax(typical + rng.normal(0, 0.5, (n_donors, 4)), axis=1)
        scores, obs = simulate_scores(rng, 300 * n_donors, n_donors=n_donors, shares=shares, distance=5)
        treated = (obs["condition"] == "treated").to_numpy()
        if kind == "treatment shifts all cells by 1 SD":
            scores[treated, 0] += 1
        kept = ~treated | (rng.random(len(obs)) < (0.2 if kind == "a fifth of the cells if treated" else 1))
        mdata = classified(measure(rng, scores[kept], obs[kept]))
        for _ in range(5 if kind in ("between donors", "paired") else 1):
            if kind == "between donors":
                mdata.obs["condition"] = rng.permutation(n_donors)[mdata.obs["donor"].cat.codes] % 2 == 0
            elif kind == "paired":
                mdata.obs["condition"] = rng.random(mdata.n_obs) < 0.5
            yield mdata


def _rejections(fits: Iterator) -> dict[str, float]:
    rates: dict[str, list[bool]] = {"proportion": [], "logit": [], "over all classes": []}
    for mdata in (mdata for mdata in fits if mdata.obsm["factor_class_probs"].shape[1] > 1):
        for scale in ("logit", "proportion"):
            rates[scale] += list(mf.tl.associate_composition(mdata, "~ condition", scale=scale)["pvalue"] < 0.05)
        rates["over all classes"] += list(
            mdata.uns["factor"]["latent_classes"]["composition"]["overall"]["pvalue"] < 0.05
        )
    return {name: np.mean(own) for name, own in rates.items()} | {"tests": len(rates["logit"])}


def composition() -> None:
    """Count false positives at 5%, with one class in thirty cells and three common ones."""
    designs = [(6, "between donors"), (16, "between donors"), (6, "paired")]
    designs += [(12, "a fifth of the cells if treated"), (12, "treatment shifts all cells by 1 SD")]
    rows = [{"donors": n, "design": kind} | _rejections(_null_fits(n, kind)) for n, kind in designs]
    print_table("False positives for composition", rows)


def power() -> None:
    """Triple the odds of one class in the treated half of 16 donors."""
    rows = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        shares = softmax(rng.normal(0, 0.5, (16, 4)) + np.log(3) * np.outer(np.arange(16) % 2, [0, 0, 0, 1]), axis=1)
        mdata = classified(simulate_mixture(seed, n_cells=4800, n_donors=16, shares=shares, distance=5))
        own = mdata.obs.loc[mdata.obs["class"] == "3", "factor_class"].mode()[0]
        tables = {
            scale: mf.tl.associate_composition(mdata, "~ condition", scale=scale) for scale in ("proportion", "logit")
        }
        rows.append({scale: table.set_index("class").loc[own, "pvalue"] < 0.05 for scale, table in tables.items()})
    print_table("Power for composition", [pd.DataFrame(rows).mean()])


def _real_data() -> Iterator[tuple[str, str, object, np.ndarray]]:
    for name, adata in (("kang2018", read_kang(SHARED)), ("zhao2021", read_zhao(SHARED))):
        sc.pp.pca(adata, 15)
        yield name, "condition", adata, adata.obsm["X_pca"]
    hao = read_hao(SHARED)
    hao.X = np.log1p(hao.X.toarray().astype(float))
    yield "hao2021", "cell_type", hao, sc.pp.pca(hao.X, 5)
    cite = read_neurips(SHARED)
    joined = anndata.AnnData(np.hstack([cite["rna"].X.toarray(), cite["adt"].X]))
    yield "neurips2021", "cell_type", cite, sc.pp.pca(joined.X, 15)


def real() -> None:
    """Compare neighbours with those of PCA and harmonypy, over five seeds of each."""
    rows = []
    for name, label, data, pca in _real_data():
        mf.tl.factor(data, pca.shape[1], donor_key="donor")
        cells, scaled = np.random.default_rng(0).permutation(data.n_obs)[:10_000], data.obsm["X_factor_scaled"]
        embeddings = [("PCA", pca), ("X_factor_scaled", scaled)]
        for seed in range(5):
            mf.tl.latent_classes(data, rng=seed)
            embeddings += [
                ("PCA + Harmony", harmony(pca, data.obs, seed)),
                ("X_factor_adjusted", data.obsm["X_factor_adjusted"]),
            ]
        shares = pd.DataFrame([neighbour_shares(own, data.obs[["donor", label]], cells) for _, own in embeddings])
        for method, own in shares.groupby(np.array([method for method, _ in embeddings]), sort=False):
            spans = [f"{v.mean():.3f}" + f" ({v.min():.3f} to {v.max():.3f})" * (len(v) > 1) for _, v in own.items()]
            rows.append(
                {"data": name, "embedding": method, "same donor": spans[0], "label": label, "same label": spans[1]}
            )
    print_table("Shares of the 30 nearest neighbours", rows)


def projection() -> None:
    """Leave out each donor of the real data, and project it."""
    rows = []
    for name, adata in (("kang2018", read_kang(SHARED)), ("zhao2021", read_zhao(SHARED))):
        for donor in adata.obs["donor"].cat.categories:
            is_new = (adata.obs["donor"] == donor).to_numpy()
            reference, query = classified(adata[~is_new].copy(), n_factors=15), adata[is_new].copy()
            mf.tl.project(query, reference)
            obs = pd.concat([query.obs, reference.obs])[["donor", "condition"]]
            for slot in ("X_factor_scaled", "X_factor_adjusted"):
                shares = neighbour_shares(np.vstack([query.obsm[slot], reference.obsm[slot]]), obs, slice(len(query)))
                rows.append({"data": name, "embedding": slot, "if fully mixed": is_new.mean(), **shares})
    means = pd.DataFrame(rows).groupby(["data", "embedding"], sort=False).mean().reset_index()
    print_table("Shares of a projected donor's neighbours that are like it", means)


def main() -> None:
    """Print the tables."""
    logging.getLogger("mufactor").setLevel(logging.ERROR)
    for part in (calibration, private_class, missing_modality, composition, power, real, projection):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()


if __name__ == "__main__":
    main()
