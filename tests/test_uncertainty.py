import mudata
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.linalg import orthogonal_procrustes

import mufactor as mf
from mufactor._checks.resampling import Scheme, matched_congruence, turn_onto
from mufactor._util.grouping import deal


def fitted(n_factors=2, design=None, **options):
    design = {"n_cells": 1000, "n_features": {"rna": 40, "adt": 10}, "n_factors": 2, "n_donors": 20} | (design or {})
    mdata = mf.datasets.simulate(**design)
    mf.tl.factor(mdata, n_factors, **{"donor_key": "donor"} | options)
    return mdata


def stacked(mdata, name):
    return np.vstack([adata.varm[name] for adata in mdata.mod.values()])


def coverage(mdata):
    loadings = stacked(mdata, "factor_loadings")
    se = stacked(mdata, "factor_loadings_se")
    truth = stacked(mdata, "true_loadings")
    errors = loadings - truth @ orthogonal_procrustes(truth, loadings)[0]
    return (np.abs(errors) < stats.t.ppf(0.975, mdata.uns["factor"]["uncertainty"]["df"]) * se).mean()


@given(st.lists(st.integers(0, 30), min_size=1, max_size=200), st.integers(2, 12))
def test_folds_keep_donors_whole_and_none_is_empty(donors, n_folds):
    folds = deal(np.array(donors), n_folds, np.random.default_rng(0))
    assert len(set(zip(donors, folds, strict=True))) == len(set(donors))
    assert set(folds) == set(range(min(n_folds, len(set(donors)))))


@pytest.mark.parametrize(("method", "n_resamples", "rtol"), [("jackknife", 15, 1e-9), ("bootstrap", 3000, 0.05)])
def test_schemes_give_the_standard_error_of_a_mean(method, n_resamples, rtol):
    rng = np.random.default_rng(0)
    values, donors = rng.normal(size=40), np.repeat(np.arange(8), 5)
    scheme = Scheme.of(method, donors, n_resamples, rng)
    means = [values[resample.cells].mean() for resample in scheme.resamples(rng)]
    se = np.sqrt(scheme.inflation * np.var(means, ddof=1))
    assert se == pytest.approx(stats.sem(values.reshape(8, 5).mean(axis=1)), rel=rtol)
    assert scheme.df == 7


@given(st.integers(0, 1000))
def test_alignment_undoes_any_change_of_basis(seed):
    rng = np.random.default_rng(seed)
    target, covariance = rng.normal(size=(12, 4)), np.eye(4)
    covariance[1:, 1:] = np.corrcoef(rng.normal(size=(3, 10)))
    basis = np.diag([-1.0, 0, 0, 0])
    basis[1:, 1:] = stats.ortho_group.rvs(3, random_state=rng) * rng.uniform(0.5, 2, 3)
    inverse = np.linalg.inv(basis)
    np.testing.assert_allclose(
        turn_onto(target @ basis, inverse @ covariance @ inverse.T, target, covariance, 1), target, atol=1e-8
    )
    np.testing.assert_allclose(matched_congruence(target, -target[:, [0, 3, 1, 2]], 1), 1)


def test_free_factors_are_matched_one_to_one_and_programs_with_themselves():
    reference = np.eye(4)[:, :3]
    program = [0.6, 0.8, 0, 0]
    like_the_third = [0, 0, -12, 5]
    like_the_program = [24, 7, 0, 0]
    loadings = np.column_stack([program, like_the_third, like_the_program])
    np.testing.assert_allclose(matched_congruence(reference, loadings, 1), [0.6, 7 / 25, 12 / 13])


def test_intervals_cover_with_twenty_donors():
    covered, ratios = [], []
    for seed in range(4):
        mdata = fitted(design={"rng": seed, "imbalance": 5})
        assert mf.tl.uncertainty(mdata)["stable"].all()
        covered.append(coverage(mdata))
        var = mdata["rna"].var
        ratios.append((var["factor_psi_se"] / var["factor_psi"]).mean())
    assert 0.9 <= np.mean(covered) <= 0.98
    assert np.mean(ratios) == pytest.approx(np.sqrt(2 / 1000), rel=0.15)


@pytest.mark.parametrize(
    ("design", "options", "resampling"),
    [
        ({"samples_per_donor": 2}, {"sample_key": "sample"}, {"method": "bootstrap", "n_resamples": 12}),
        ({"likelihood": "poisson", "mean_count": 2.0}, {"size_factor_key": "true_size_factor"}, {"n_resamples": 6}),
        ({"missing": 0.4, "donor_sd": 0}, {"donor_key": None}, {"donor_key": "donor", "n_resamples": 8}),
        (
            {"n_cells": 200, "n_donors": 200, "donor_sd": 0},
            {"donor_key": None},
            {"independent": True, "n_resamples": 8},
        ),
    ],
)
def test_other_fits_and_schemes(design, options, resampling):
    mdata = fitted(design=design, **options)
    mf.tl.uncertainty(mdata, **resampling)
    assert coverage(mdata) > 0.88
    assert np.median(mdata.varm["factor_loadings_se"]) < 0.12


def test_a_factor_of_one_donor_is_unstable_and_the_donor_is_named():
    mdata, rng = mf.datasets.simulate(1200, {"rna": 40}, n_factors=2, n_donors=6), np.random.default_rng(0)
    cells = (mdata.obs["donor"] == "donor4").to_numpy()
    mdata["rna"].X[cells] += np.outer(rng.normal(size=cells.sum()), rng.normal(0, 0.5, 40))
    mf.tl.factor(mdata, 3, donor_key="donor")
    table = mf.tl.uncertainty(mdata)
    assert (table["aligned_stability"] > 0.9).tolist() == [True, True, False]
    assert table.loc[["Factor1", "Factor3"], "stable"].tolist() == [True, False]
    assert table.loc["Factor3", "most_influential"] == "donor4"


def test_fixed_zeros_and_unused_features_have_no_error(tmp_path):
    program = [f"rna{i}" for i in range(1, 20, 2)]
    mdata = fitted(1, programs={"P": program}, mask_var={"rna": np.arange(40) < 35})
    table = mf.tl.uncertainty(mdata, n_resamples=4)
    mdata.write(tmp_path / "fit.h5mu")
    read = mudata.read_h5mu(tmp_path / "fit.h5mu")
    rna = read["rna"]
    np.testing.assert_array_equal(rna.varm["factor_loadings_se"] > 0, rna.varm["factor_loadings"] != 0)
    np.testing.assert_array_equal(rna.var["factor_psi_se"].notna(), rna.var["factor_used"])
    ax = mf.pl.stability(read, show=False)
    assert [text.get_text() for text in ax.get_yticklabels()] == ["P", "Factor1"]
    np.testing.assert_allclose(ax.lines[1].get_xdata(), table["stability"])
    mf.tl.factor(read, 2, donor_key="donor")
    assert "factor_loadings_se" not in read["rna"].varm
    with pytest.raises(KeyError, match=r"mf\.tl\.uncertainty"):
        mf.pl.stability(read)


def test_refusals_leave_the_object_unchanged():
    mdata, projected = fitted(design={"n_cells": 300, "n_donors": 2}), fitted(design={"n_cells": 300})
    mf.tl.project(projected, mdata)
    lonely = mf.datasets.simulate(400, {"rna": 20, "adt": 8}, n_factors=2, n_donors=4)
    lonely.mod["adt"] = lonely["adt"][:100].copy()
    mf.tl.factor(lonely, 2, donor_key="donor")
    for data, options, message in [
        (mdata, {}, "at least 3 donors"),
        (mdata, {"method": "jacknife"}, "jackknife"),
        (mdata, {"n_resamples": 1}, "n_resamples"),
        (mdata[:200].copy(), {"independent": True}, "before subsetting"),
        (projected, {}, "on the reference"),
        (lonely, {}, "without 'donor1'"),
    ]:
        with pytest.raises(ValueError, match=message):
            mf.tl.uncertainty(data, **options)
        assert "uncertainty" not in data.uns["factor"]
        assert "factor_loadings_se" not in data.varm
