"""Scores and variances that stay honest in small cohorts, in noisy cells, and where a modality is missing."""

import anndata
import mudata
import numpy as np
import pytest
from helpers import container

import mufactor as mf


def errors_beside(scores, truth):
    """What a linear function of the true scores leaves of the fitted ones."""
    design = np.column_stack([np.ones(len(truth)), truth])
    return (scores - design @ np.linalg.lstsq(design, scores)[0]) * np.sqrt(len(truth) / (len(truth) - design.shape[1]))


def coverage(errors, variances):
    return np.mean(np.abs(errors) < 1.96 * np.sqrt(variances))


@pytest.mark.parametrize("n_samples", [12, 20, 60])
def test_intervals_cover_in_small_cohorts(n_samples):
    covered = []
    for seed in range(10):
        rng = np.random.default_rng(100 + seed)
        truth = rng.normal(size=(n_samples, 2))
        values = truth @ rng.normal(0, 0.4, (2, 1000)) + rng.normal(size=(n_samples, 1000)) * rng.uniform(0.5, 2, 1000)
        model = mf.FactorModel(2).fit(values)
        covered.append(coverage(errors_beside(model.transform(values), truth), model.score_variances(values)))
    assert 0.9 < np.mean(covered) < 0.99


@pytest.mark.parametrize("gaps", [0, 0.05])
def test_noisy_cells_get_wider_intervals(gaps):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(1500, 3))
    is_noisy = np.arange(1500) % 3 == 0
    values = truth @ rng.normal(0, 0.5, (3, 150)) + rng.normal(size=(1500, 150)) * np.where(is_noisy, 2, 0.7)[:, None]
    adata = anndata.AnnData(np.where(rng.random(values.shape) < gaps, np.nan, values))
    mf.tl.factor(adata, 3)
    errors = errors_beside(adata.obsm["X_factor"], truth)
    variances = adata.obsm["factor_variance"]
    for cells in (is_noisy, ~is_noisy):
        assert 0.93 < coverage(errors[cells], variances[cells]) < 0.98
    np.testing.assert_allclose(mf.get.score_draws(adata, 2000).var(axis=0), variances, rtol=0.2)


def with_a_leak(n_cells=600, seed=0):
    """A process of the genes, and a stronger one of the proteins that is correlated with it."""
    rng = np.random.default_rng(seed)
    of_genes, own = rng.normal(size=(2, n_cells, 1))
    of_proteins = 0.4 * of_genes + np.sqrt(1 - 0.4**2) * own
    genes = of_genes * rng.normal(0, 0.6, 60) + rng.normal(size=(n_cells, 60))
    proteins = of_proteins * rng.normal(0, 2, 60) + rng.normal(size=(n_cells, 60))
    return {"rna": genes, "adt": proteins}


def test_a_missing_modality_is_not_extrapolated_from_a_leak():
    complete = with_a_leak()
    lacking = {"rna": complete["rna"][400:]}
    model = mf.FactorModel(1).fit({name: values[:400] for name, values in complete.items()})
    plain = mf.FactorModel(1, moderate=False).fit({name: values[:400] for name, values in complete.items()})
    errors, of_plain = (each.transform(lacking) - each.transform(complete)[400:] for each in (model, plain))
    assert coverage(of_plain, plain.score_variances(lacking)) < 0.8
    assert 0.92 < coverage(errors, model.score_variances(lacking)) < 0.985
    assert np.mean(errors**2) < 0.9 < np.mean(of_plain**2)


@pytest.mark.parametrize("likelihood", ["gaussian", "negative_binomial"])
def test_where_the_model_holds_the_scores_are_its_own(likelihood):
    mdata = mf.datasets.simulate(1500, {"rna": 100, "adt": 20}, n_factors=3, likelihood=likelihood, missing=0.3)
    X = {name: adata.to_df().reindex(mdata.obs_names) for name, adata in mdata.mod.items()}
    model = mf.FactorModel(3)
    posterior = model._fit(X, mdata.obs["donor"], None, None, None)
    changes = (model.fit_.scores(posterior) - posterior.scores) / np.sqrt(posterior.variances(3))
    assert np.sqrt(np.mean(changes**2)) < 0.05
    assert np.mean(model.fit_.variances(posterior) / posterior.variances(3)) == pytest.approx(1, abs=0.06)


def test_a_wide_assay_in_few_patients_keeps_its_scale(shared):
    mdata = mudata.read(shared / "data" / "cll.h5mu")
    mf.tl.factor(mdata, 10)
    proteins = mdata["protein"]
    used = proteins.var["factor_used"].to_numpy()
    implied = np.diag(mf.get.model(mdata).get_covariance())[-proteins.n_vars :][used]
    assert np.median(implied / np.nanvar(proteins.X[:, used], axis=0)) < 1.5


def test_a_small_modality_keeps_its_say_in_the_embedding():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(800, 2))
    mdata = container(rna=truth[:, :1] + rng.normal(size=(800, 600)), adt=truth[:, 1:] + rng.normal(size=(800, 20)))
    mf.tl.factor(mdata, 2)
    spread = mdata.obsm["X_factor_scaled"].var(axis=0)
    assert spread.min() / spread.max() > 0.8


def test_a_query_with_few_features_is_not_taken_for_a_quiet_one():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(1200, 5))
    noise = rng.normal(size=(1200, 200)) * np.exp(rng.normal(0, 0.3, (1200, 1)))
    values = truth @ rng.normal(0, 0.5, (5, 200)) + noise
    model = mf.FactorModel(5).fit(values)
    few = np.where(np.arange(200) < 6, values, np.nan)
    errors = model.transform(few) - model.transform(values)
    assert coverage(errors, model.score_variances(few)) > 0.93
