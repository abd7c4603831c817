"""Cohorts that were joined with `join="outer"` are refused, and donors with real zeros aren't."""

import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import recovery
from scipy import sparse

import mufactor as mf

DONORS = np.repeat(np.arange(6), 60)
IN_COHORT = DONORS < 3
SCORES = np.random.default_rng(0).normal(size=(360, 2))


def counts(n_features=100, ratio=1.0):
    rng = np.random.default_rng(1)
    return rng.poisson(3 * ratio * np.exp(0.4 * SCORES @ rng.normal(size=(2, n_features)))).astype(float)


def cells(values):
    names = np.arange(len(values)).astype(str)
    return AnnData(sparse.csr_matrix(values), obs=pd.DataFrame({"donor": DONORS.astype(str)}, index=names))


def outer_join(values, n_unmeasured):
    whole = cells(values)
    return anndata.concat([whole[IN_COHORT, n_unmeasured:], whole[~IN_COHORT]], join="outer")


def scaled(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


@pytest.mark.parametrize("prepare", [np.asarray, np.log1p, lambda values: scaled(np.log1p(values))])
@pytest.mark.parametrize(("n_features", "n_unmeasured"), [(20, 3), (100, 15), (100, 70), (1000, 20)])
def test_padding_is_refused(prepare, n_features, n_unmeasured):
    joined = outer_join(counts(n_features), n_unmeasured)
    joined.X = prepare(joined.X.toarray())
    with pytest.raises(ValueError, match=f"^{n_unmeasured} features.*join='inner'.*NaN.*check_values=False"):
        mf.tl.factor(joined, 2, donor_key="donor")
    assert "factor" not in joined.uns
    with pytest.raises(ValueError, match="check_values=False"):
        mf.FactorModel(2).fit(joined.X, groups=DONORS)


@pytest.mark.parametrize("prepare", [np.asarray, np.log1p, lambda values: scaled(np.log1p(values))])
@pytest.mark.parametrize("cohort", [np.s_[:100], np.s_[130:217], np.s_[-170:]])
@pytest.mark.parametrize("donors", [None, np.arange(360) % 6])
def test_a_cohort_of_consecutive_cells_needs_no_donors(prepare, cohort, donors):
    values = counts()
    values[cohort, :20] = 0
    with pytest.raises(ValueError, match=r"^20 features.*check_values=False"):
        mf.FactorModel(2).fit(prepare(values), groups=donors)


@pytest.mark.parametrize("donors", [None, DONORS])
@pytest.mark.parametrize("n_unmeasured", [1, 2])
def test_a_small_panel_may_be_padded_too(donors, n_unmeasured):
    values = counts(8, ratio=10)
    values[IN_COHORT, :n_unmeasured] = 0
    with pytest.raises(ValueError, match=f"^{n_unmeasured} features"):
        mf.FactorModel(2).fit(values, groups=donors)


def test_nan_in_place_of_padding_gives_the_true_scores():
    values = np.log1p(counts())
    values[IN_COHORT, :30] = np.nan
    assert recovery(mf.FactorModel(2).fit_transform(values, groups=DONORS), SCORES) > 0.9


def test_zeros_that_are_said_to_be_real_are_fitted_and_refitted():
    joined = outer_join(np.log1p(counts()), 30)
    mf.tl.factor(joined, 2, donor_key="donor", check_values=False)
    np.testing.assert_allclose(joined.var["factor_mean"], joined.X.toarray().mean(axis=0), atol=0.1)
    mf.tl.uncertainty(joined, n_resamples=3)
    again = mf.get.model(joined).fit_transform(joined.X, groups=DONORS)
    np.testing.assert_allclose(again, joined.obsm["X_factor"], atol=1e-3)


def sex_genes():
    values = counts()
    values[IN_COHORT, :8] = 0
    values[~IN_COHORT, 8:10] = 0
    return values


def a_type_that_donors_lack():
    values = counts()
    values[IN_COHORT | (SCORES[:, 0] < 0), :30] = 0
    return values


def lines_with_their_own_markers():
    values = counts(120)
    values[:, :90] *= DONORS[:, None] == np.repeat(np.arange(6), 15)
    return values


def two_tissues():
    ratio = np.ones((360, 300))
    ratio[IN_COHORT, :120] = np.logspace(-5, 0, 120)
    return counts(300, ratio)


def shallow_donors():
    return counts(200, ratio=np.where(DONORS < 2, 0.004, 1)[:, None])


def copy_numbers():
    values = np.clip(np.rint(2 + 0.3 * scaled(counts())), 0, 4)
    values[IN_COHORT, :30] = 0
    return values


@pytest.mark.parametrize(
    "make",
    [sex_genes, a_type_that_donors_lack, lines_with_their_own_markers, two_tissues, shallow_donors, copy_numbers],
)
@pytest.mark.parametrize("donors", [None, DONORS])
def test_real_zeros_are_fitted(make, donors):
    values = make()
    checked, unchecked = (
        mf.FactorModel(2, likelihood="gaussian", check_values=check).fit_transform(values, groups=donors)
        for check in (True, False)
    )
    np.testing.assert_array_equal(checked, unchecked)


def as_query(values):
    query = cells(values)
    query.obs_names = "query" + query.obs_names
    query.obs["donor"] = "new" + query.obs["donor"]
    return query


@pytest.mark.parametrize("prepare", [np.asarray, np.log1p])
def test_a_padded_query_is_refused(prepare):
    values = prepare(counts())
    reference = cells(values)
    mf.tl.factor(reference, 2, donor_key="donor")
    values[:, :30] = 0
    with pytest.raises(ValueError, match=r"30 common features.*NaN.*check_values=False"):
        mf.tl.project(as_query(values), reference)
    values[:, :30] = np.nan
    query = as_query(values)
    mf.tl.project(query, reference)
    assert recovery(query.obsm["X_factor"], SCORES) > 0.9


@pytest.mark.parametrize("prepare", [np.asarray, np.log1p])
def test_a_query_may_lack_a_type(prepare):
    has_markers = SCORES[:, 0] > 0
    values = counts()
    values[~has_markers, :30] = 0
    reference = cells(prepare(values))
    mf.tl.factor(reference, 3, donor_key="donor")
    query = as_query(prepare(np.random.default_rng(2).binomial(values.astype(int), 0.95)))[~has_markers].copy()
    mf.tl.project(query, reference)
    distance = np.abs(query.obsm["X_factor"] - reference.obsm["X_factor"][~has_markers])
    assert distance.mean() < 0.2


def test_a_query_may_be_shallow():
    reference = cells(counts(200))
    mf.tl.factor(reference, 2, donor_key="donor")
    checked, unchecked = (as_query(counts(200, ratio=0.001)) for _ in range(2))
    mf.tl.project(checked, reference)
    mf.tl.project(unchecked, reference, check_values=False)
    np.testing.assert_array_equal(checked.obsm["X_factor"], unchecked.obsm["X_factor"])


def test_rare_genes_that_a_cohort_filtered_out_are_not_refused():
    rng = np.random.default_rng(0)
    donors = np.repeat(np.arange(6), 600)
    rare = rng.poisson(0.03, (3600, 150)) * (donors >= 3)[:, None]
    values = np.hstack([np.tile(counts(), (10, 1)), rare])
    scores = mf.FactorModel(2).fit_transform(np.log1p(values), groups=donors)
    assert recovery(scores, np.tile(SCORES, (10, 1))) > 0.9
