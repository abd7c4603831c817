"""Simulated experiments with a known contrast, for the calibration of `tl.associate`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

import mufactor as mf
from mufactor._compare.design import UnitDesign
from mufactor._compare.hypothesis_tests import Method, compare

DONOR_SD = 0.5
SAMPLE_SD = 0.3
OFFSET_SD = 0.25
N_TYPES = 3
TYPE_SHARES = np.array([[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]])
"""Among control cells, and among treated ones. A test within cell types must not see the change."""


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

    @property
    def samples_per_donor(self):
        return 2 if self.design == "paired" else 1

    @property
    def n_samples(self):
        return self.n_donors * self.samples_per_donor

    @property
    def n_features(self):
        return self.n_factors * self.features_per_factor

    def assign(self, rng):
        """Randomise the condition of each sample."""
        if self.design == "paired":
            return rng.permuted(np.tile([0, 1], (self.n_donors, 1)), axis=1).ravel()
        if self.design == "batch":
            first = np.arange(self.n_donors // 2) < self.n_donors // 6
            return np.r_[rng.permutation(first), rng.permutation(~first)].astype(int)
        return rng.permutation(self.n_donors) % 2

    def simulate(self, shift, rng):
        """Draw cells, with `shift` added to the treated ones' scores."""
        obs = self._draw_cells(rng)
        scores = rng.normal(size=(len(obs), self.n_factors))
        scores += self._draw_effects(obs, self.n_factors, DONOR_SD, SAMPLE_SD, rng)
        mixing = np.linalg.cholesky(self.correlation + (1 - self.correlation) * np.eye(self.n_factors))
        scores = scores @ mixing.T + np.outer(obs["treated"], shift)
        if self.groupby:
            thresholds = TYPE_SHARES.cumsum(axis=1)[obs["treated"], :-1]
            obs["cell_type"] = (rng.random((len(obs), 1)) > thresholds).sum(axis=1)
            scores += 2 * np.eye(N_TYPES, self.n_factors)[obs["cell_type"]]
            scores += rng.normal(0, SAMPLE_SD, (self.n_donors, N_TYPES, self.n_factors))[obs["donor"], obs["cell_type"]]

        loadings = self._draw_loadings(rng)
        eta = scores @ loadings.T + self._draw_effects(obs, self.n_features, OFFSET_SD, OFFSET_SD / 2, rng)
        if self.design == "batch":
            along_factors = loadings @ rng.normal(size=self.n_factors)
            eta += np.outer(obs["batch"], along_factors + rng.normal(0, 0.5, self.n_features))
        log_depth = rng.normal(0, 0.3, len(obs)) + self._draw_effects(obs, 1, 0.3, 0.2, rng)[:, 0]
        obs["depth"] = np.exp(log_depth)
        if self.counts:
            mean = self.mean_count * np.exp(eta + rng.normal(0, 0.7, self.n_features)) * obs[["depth"]].to_numpy()
            values = rng.poisson(mean * rng.gamma(4, 1 / 4, eta.shape))
        else:
            values = eta + rng.normal(size=eta.shape) * rng.uniform(0.7, 1.2, self.n_features)
        obs.index = obs.index.astype(str)
        return AnnData(values.astype(np.float32), obs, obsm={"truth": scores}, varm={"truth": loadings})

    def _draw_cells(self, rng):
        """Label the cells. The samples' sizes vary 50-fold, and the smallest has at least 3 cells."""
        relative_sizes = np.geomspace(1, 50, self.n_samples)
        smallest = max(self.n_cells / relative_sizes.sum(), 3)
        sizes = np.round(relative_sizes * smallest).astype(int)
        sample = np.repeat(np.arange(self.n_samples), rng.permutation(sizes))
        donor = sample // self.samples_per_donor
        batch = donor >= self.n_donors // 2
        return pd.DataFrame({"donor": donor, "sample": sample, "batch": batch, "treated": self.assign(rng)[sample]})

    def _draw_effects(self, obs, width, donor_sd, sample_sd, rng):
        """Give each cell its donor's effects, and its sample's where donors have several, (cells, width)."""
        of_samples = rng.normal(0, sample_sd if self.samples_per_donor > 1 else 0, (self.n_samples, width))
        of_donors = rng.normal(0, donor_sd, (self.n_donors, width))
        return of_donors[obs["donor"]] + of_samples[obs["sample"]]

    def _draw_loadings(self, rng):
        """Give each feature one main factor, and small loadings on the others."""
        loadings = rng.normal(0, 0.08, (self.n_features, self.n_factors))
        features = np.arange(self.n_features)
        main = rng.uniform(0.4, 0.9, self.n_features) * rng.choice([1, 1, 1, -1], self.n_features)
        loadings[features, features % self.n_factors] = main
        return loadings

    def fit(self, shift, rng, **options):
        adata = self.simulate(shift, rng)
        if self.design == "batch":
            options["covariates"] = "~ batch"
        if self.counts:
            options["size_factor_key"] = "depth"
        mf.tl.factor(adata, self.n_factors, donor_key="donor", sample_key=self.sample_key, progress=False, **options)
        return adata

    def test(self, adata, **options):
        """Test the treatment. With few donors, a rare cell type can be missing from the table."""
        return mf.tl.associate(adata, "~ treated", groupby=self.groupby, **options)

    def test_true_scores(self, adata):
        """Run the same test on the true scores, turned onto the fitted factors."""
        scores = pd.DataFrame(adata.obsm["truth"] @ onto_fitted(adata).T, adata.obs_names)
        formula = "~ treated + batch" if self.design == "batch" else "~ treated"
        cell_types = adata.obs[self.groupby] if self.groupby else np.zeros(adata.n_obs)
        tables = []
        for _, cells in adata.obs.groupby(cell_types):
            means = scores.loc[cells.index].groupby([cells["donor"], cells["treated"], cells["batch"]]).mean()
            units = means.index.to_frame(index=False)
            design = UnitDesign.build(formula, units, units["donor"].to_numpy(), terms="treated")
            tables.append(compare(design, means, Method.of("t")))
        return pd.concat(tables).dropna(subset="pvalue")


def onto_fitted(adata):
    """The matrix that takes true scores to the fitted axes, from the regression of fitted on true loadings."""
    used = adata.var["factor_used"].to_numpy()
    return np.linalg.inv(np.linalg.lstsq(adata.varm["truth"][used], adata.varm["factor_loadings"][used])[0])


def covers(table, adata, shift):
    """Whether each row's interval holds the true contrast."""
    true_contrasts = pd.Series(onto_fitted(adata) @ shift, index=adata.uns["factor"]["factor_names"])
    truth = table["factor"].map(true_contrasts)
    return ((table["ci_low"] <= truth) & (truth <= table["ci_high"])).to_numpy()
