"""What imputation adds to the model: links between single features, and a regression in small cohorts."""

import numpy as np
import pytest
from helpers import container
from sklearn.kernel_ridge import KernelRidge

import mufactor as mf
from mufactor._posterior.imputation.regression import Regression


def impute(mdata, modality, n_factors=2, **options):
    mf.tl.factor(mdata, n_factors, **options)
    return mf.tl.impute(mdata, modality)


def hide(values, kind, rng):
    is_hidden = rng.random(values.shape if kind == "gaps" else (len(values), 1)) < 0.3
    return np.where(is_hidden, np.nan, values), np.broadcast_to(is_hidden, values.shape)


@pytest.mark.parametrize("kind", ["gaps", "cells"])
@pytest.mark.parametrize("likelihood", ["gaussian", "negative_binomial"])
def test_a_protein_follows_its_own_gene(kind, likelihood):
    rng = np.random.default_rng(0)
    eta = rng.normal(size=(1500, 2)) @ rng.normal(0, 0.5, (2, 80))
    own = rng.normal(0, 0.5, (1500, 80))
    own[:, 60] = own[:, 0]
    values = rng.normal(eta + own, 0.2) if likelihood == "gaussian" else rng.poisson(20 * np.exp(eta + own))
    known, is_hidden = hide(values[:, 60:], kind, rng)
    mdata = container(rna=values[:, :60], adt=known)
    options = {"likelihood": likelihood, "size_factor_key": False}
    linked = impute(mdata, "adt", **options)
    plain = impute(mdata, "adt", moderate=False, **options)

    unit = 1 if likelihood == "gaussian" else plain.X + 1
    squares = [np.mean(((each.X - values[:, 60:]) / unit) ** 2, axis=0, where=is_hidden) for each in (linked, plain)]
    ratios = squares[0] / squares[1]
    assert ratios[0] < 0.45
    np.testing.assert_allclose(ratios[1:], 1, atol=0.06)
    is_covered = np.abs(linked.X - values[:, 60:]) < 1.96 * np.sqrt(linked.layers["variance"])
    assert 0.92 < is_covered[is_hidden[:, 0], 0].mean() < 0.985


def test_the_scores_that_residuals_share_are_no_link():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4000, 2)) @ rng.normal(size=(2, 8)) + rng.normal(0, 0.5, (4000, 8))
    known, _ = hide(values, "gaps", rng)
    refined, plain = (impute(container(a=known), "a", moderate=moderate).X for moderate in (True, False))
    assert np.sum((refined - values) ** 2) < 1.01 * np.sum((plain - values) ** 2)


@pytest.mark.parametrize("kind", ["gaps", "cells"])
@pytest.mark.parametrize("n_factors", [2, 20])
def test_a_small_cohort_needs_neither_few_factors_nor_many(kind, n_factors):
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(30, 240)) / np.arange(2, 32)[:, None] ** 0.7
    values = rng.normal(size=(90, 30)) @ loadings + rng.normal(size=(90, 240))
    known, is_hidden = hide(values[:, 200:], kind, rng)
    imputed = impute(container(rna=values[:, :200], adt=known), "adt", n_factors)
    errors = (imputed.X - values[:, 200:])[is_hidden]
    assert np.mean(errors**2) < 0.75 * np.mean((values[:, 200:] - np.nanmean(known, axis=0))[is_hidden] ** 2)
    assert 0.92 < np.mean(np.abs(errors) < 1.96 * np.sqrt(imputed.layers["variance"][is_hidden])) < 0.98


def test_an_assay_that_nothing_predicts_gets_its_mean():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 60, 3)) @ rng.normal(size=(2, 3, 200)) + rng.normal(size=(2, 60, 200))
    known, is_hidden = hide(second, "cells", rng)
    imputed = impute(container(rna=first, adt=known), "adt", 12)
    of_mean = np.mean((second - np.nanmean(known, axis=0))[is_hidden] ** 2)
    assert np.mean((imputed.X - second)[is_hidden] ** 2) < 1.02 * of_mean


def test_the_regression_is_kernel_ridge_without_the_target_and_its_gaps():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(25, 2)) @ rng.normal(size=(2, 7)) + rng.normal(size=(25, 7))
    values[rng.random(values.shape) < 0.2] = np.nan
    regression = Regression.learn(values[:, :4], values, np.array([0, 0, 0, 0, 1, 1, 1]), own_source=np.arange(4))
    for target in range(4):
        others = np.nan_to_num(values) * (np.arange(7) != target)
        kernel = 1 + others @ regression.weighted_sources.T
        seen = np.flatnonzero(~np.isnan(values[:, target]))
        for cell in range(25):
            rest = seen[seen != cell]
            ridge = KernelRidge(kernel="precomputed").fit(kernel[np.ix_(rest, rest)], values[rest, target])
            found = regression.left_out if cell in seen else regression.predict(values)
            assert found[cell, target] == pytest.approx(ridge.predict(kernel[None, cell, rest])[0], abs=1e-8)


def test_a_query_learns_the_links_from_its_reference():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(1500, 2)) @ rng.normal(size=(2, 50)) + rng.normal(size=(1500, 50))
    values[:, 40] += 2 * values[:, 0]
    reference = container(rna=values[:1200, :40], adt=values[:1200, 40:])
    mf.tl.factor(reference, 2)
    query = container(rna=values[1200:, :40])
    mf.tl.project(query, reference)
    alone, taught = (mf.tl.impute(query, "adt", reference=given).X[:, 0] for given in (None, reference))
    assert np.mean((taught - values[1200:, 40]) ** 2) < 0.4 * np.mean((alone - values[1200:, 40]) ** 2)
    mf.tl.factor(reference, 3)
    with pytest.raises(ValueError, match="another fit"):
        mf.tl.impute(query, "adt", reference=reference)


def test_imputed_outcomes_are_chances_with_their_own_variance():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(120, 3))
    outcomes = (scores @ rng.normal(0, 3, (3, 20)) + rng.logistic(size=(120, 20)) > 0) * 1.0
    known, is_hidden = hide(outcomes, "gaps", rng)
    mdata = container(rna=scores @ rng.normal(size=(3, 100)) + rng.normal(size=(120, 100)), mutations=known)
    imputed = impute(mdata, "mutations", 12, size_factor_key=False)
    chance = imputed.X[is_hidden]
    assert 0.01 < chance.min() < chance.max() < 0.99
    np.testing.assert_allclose(imputed.layers["variance"][is_hidden], chance * (1 - chance))
    assert np.mean((chance - outcomes[is_hidden]) ** 2) < 0.13


def test_a_censored_assay_is_imputed_as_if_it_had_no_limit():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(400, 2)) @ rng.normal(size=(2, 60)) + rng.normal(size=(400, 60))
    known, is_hidden = hide(np.maximum(values[:, 40:], 0), "cells", rng)
    mdata = container(rna=values[:, :40], adt=known)
    imputed = impute(mdata, "adt", likelihood={"adt": mf.Censored(lower=0, nan_is_unmeasured=True)})
    assert abs((imputed.X - values[:, 40:])[is_hidden].mean()) < 0.1


def test_gaps_in_few_counts_keep_their_mean():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(rng.normal(size=(60, 5)) @ rng.normal(0, 0.35, (5, 300))))
    known = np.where(rng.random(counts.shape) < 0.1, np.nan, counts)
    imputed = impute(container(rna=known), "rna", 5, likelihood="poisson", size_factor_key=False)
    assert imputed.X[np.isnan(known)].mean() == pytest.approx(counts[np.isnan(known)].mean(), rel=0.1)


def test_a_few_projected_cells_keep_the_model_of_many():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(830, 8)) @ rng.normal(size=(8, 60)) + rng.normal(size=(830, 60))
    reference = container(rna=values[:800])
    mf.tl.factor(reference, 8)
    known, is_hidden = hide(values[800:], "gaps", rng)
    query = container(rna=known)
    mf.tl.project(query, reference)
    assert np.mean((mf.tl.impute(query, "rna").X - values[800:])[is_hidden] ** 2) < 1.4
