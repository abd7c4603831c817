"""Simulated experiments with a known contrast, for the calibration of `tl.associate`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

import mufactor as mf
from mufactor._compare.design import UnitDesign
from mufactor._compare.hypothesis_tests import Method, compare

DONOR_SD, SAMPLE_SD, OFFSET_SD, N_TYPES = 0.5, 0.3, 0.25, 3


@dataclass(frozen=True)
class Experiment:
    """The designs are "between", "batch" (between donors, 2:1 in two batches), "paired" and "cell types"."""

    design: str
    n_donors: int
    counts: bool = False
    n_factors: int = 10
    features_per_factor: int = 10
    n_cells: int = 1200
    correlation: float = 0.0
    mean_count: float = 2.0
    sample_key: str | None = None

    @property
    def groupby(self):
        return "cell_type" if self.design == "cell types" else None

    def assign(self, rng):
        """Randomise the condition of each sample."""
        if self.design == "paired":
            return rng.permuted(np.tile([0, 1], (self.n_donors, 1)), axis=1).ravel()
        if self.design == "batch":
            first = np.arange(self.n_donors // 2) < self.n_donors // 6
            return np.r_[rng.permutation(first), rng.permutation(~first)].astype(int)
        return rng.permutation(self.n_donors) % 2

    def simulate(self, shift, rng):
        """Draw cells, with `shift` added to the treated ones' scores. The samples' sizes vary 50-fold."""
        per_donor, n_factors = 1 + (self.design == "paired"), self.n_factors
        n_samples, n_features = self.n_donors * per_donor, n_factors * self.features_per_factor
        sizes = np.geomspace(1, 50, n_samples)
        sizes = np.round(sizes * max(self.n_cells / sizes.sum(), 3)).astype(int)
        sample = np.repeat(np.arange(n_samples), rng.permutation(sizes))
        donor, treated = sample // per_donor, self.assign(rng)[sample]
        batch = donor >= self.n_donors // 2

        def nested(width, of_donors, of_samples):
            own = rng.normal(0, of_samples * (per_donor > 1), (n_samples, width))
            return rng.normal(0, of_donors, (self.n_donors, width))[donor] + own[sample]

        mixing = np.linalg.cholesky(self.correlation + (1 - self.correlation) * np.eye(n_factors))
        scores = rng.normal(size=(len(sample), n_factors)) + nested(n_factors, DONOR_SD, SAMPLE_SD)
        scores = scores @ mixing.T + np.outer(treated, shift)
        obs = pd.DataFrame({"donor": donor, "sample": sample, "batch": batch, "treated": treated})
        if self.groupby:
            # Treatment changes the proportions, which a test within cell types must not see.
            shares = np.array([[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]]).cumsum(axis=1)[treated]
            obs["cell_type"] = (rng.random((len(sample), 1)) > shares[:, :-1]).sum(axis=1)
            scores += 2 * np.eye(N_TYPES, n_factors)[obs["cell_type"]]
            scores += rng.normal(0, SAMPLE_SD, (self.n_donors, N_TYPES, n_factors))[donor, obs["cell_type"]]
        loadings = rng.normal(0, 0.08, (n_features, n_factors))
        main = rng.uniform(0.4, 0.9, n_features) * rng.choice([1, 1, 1, -1], n_features)
        loadings[np.arange(n_features), np.arange(n_features) % n_factors] = main
        eta = scores @ loadings.T + nested(n_features, OFFSET_SD, OFFSET_SD / 2)
        if self.design == "batch":
            eta += np.outer(batch, loadings @ rng.normal(size=n_factors) + rng.normal(0, 0.5, n_features))
        obs["depth"] = np.exp(rng.normal(0, 0.3, len(sample)) + nested(1, 0.3, 0.2)[:, 0])
        if self.counts:
            mean = self.mean_count * np.exp(eta + rng.normal(0, 0.7, n_features)) * obs[["depth"]].to_numpy()
            values = rng.poisson(mean * rng.gamma(4, 1 / 4, eta.shape))
        else:
            values = eta + rng.normal(size=eta.shape) * rng.uniform(0.7, 1.2, n_features)
        obs.index = obs.index.astype(str)
        return AnnData(values.astype(np.float32), obs, obsm={"truth": scores}, varm={"truth": loadings})

    def fit(self, shift, rng, **options):
        adata = self.simulate(shift, rng)
        options |= {"covariates": "~ batch"} if self.design == "batch" else {}
        options |= {"size_factor_key": "depth"} if self.counts else {}
        mf.tl.factor(adata, self.n_factors, donor_key="donor", sample_key=self.sample_key, progress=False, **options)
        return adata

    def test(self, adata, **options):
        """Test the treatment. With few donors, a rare cell type can be missing from the table."""
        return mf.tl.associate(adata, "~ treated", groupby=self.groupby, **options)

    def test_true_scores(self, adata):
        """Run the same test on the true scores, turned onto the fitted factors."""
        scores = pd.DataFrame(adata.obsm["truth"] @ onto_fitted(adata).T, adata.obs_names)
        formula = "~ treated + batch" if self.design == "batch" else "~ treated"
        keys = [adata.obs[name] for name in ("donor", "treated", "batch", *filter(None, [self.groupby]))]
        means = scores.groupby(keys).mean()
        tables = []
        for _, own in means.groupby(self.groupby) if self.groupby else [(None, means)]:
            units = own.index.to_frame(index=False)
            design = UnitDesign.build(formula, units, units["donor"].to_numpy(), terms="treated")
            tables.append(compare(design, own, Method.of("t")))
        return pd.concat(tables).dropna(subset="pvalue")


def onto_fitted(adata):
    """The matrix that takes true scores to the fitted axes, from the regression of fitted on true loadings."""
    used = adata.var["factor_used"].to_numpy()
    return np.linalg.inv(np.linalg.lstsq(adata.varm["truth"][used], adata.varm["factor_loadings"][used])[0])


def covers(table, adata, shift):
    """Whether each row's interval holds the true contrast."""
    truth = table["factor"].map(dict(zip(adata.uns["factor"]["factor_names"], onto_fitted(adata) @ shift, strict=True)))
    return ((table["ci_low"] <= truth) & (truth <= table["ci_high"])).to_numpy()
