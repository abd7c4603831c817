"""The tests on units, against scipy, statsmodels and dense formulas."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, optimize, stats

from mufactor._compare.design import UnitDesign
from mufactor._compare.hypothesis_tests import Method, compare, compare_all, with_qvalues
from mufactor._compare.regression import UnitModel
from mufactor._compare.units import Units

T = Method.of("t")
PERMUTATION = Method.of("permutation")
UNBALANCED = [1, 1, 2, 2, 2, 3, 3, 4, 4]
"""Units in each donor."""


def run(formula, columns, donor, values, method=T, **options):
    design = UnitDesign.build(formula, pd.DataFrame(columns), np.asarray(donor), **options)
    design.require_testable()
    return compare(design, pd.DataFrame({"y": np.ravel(values)}), method).set_index("term")


def assert_agrees(row, test):
    found = row[["statistic", "df", "pvalue", "ci_low", "ci_high"]].to_numpy(dtype=float)
    np.testing.assert_allclose(found, [test.statistic, test.df, test.pvalue, *test.confidence_interval()], rtol=1e-7)


@given(st.integers(2, 12), st.sampled_from([0, 1, 100]), st.integers(0, 1000))
def test_pairs_give_the_paired_t_test(n, donor_sd, seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=(n, 2)) + rng.normal(0, donor_sd, (n, 1))
    table = run("~ c", {"c": list("ab" * n)}, np.repeat(range(n), 2), y)
    assert_agrees(table.iloc[0], stats.ttest_rel(y[:, 1], y[:, 0]))


def test_between_donors_is_least_squares():
    rng = np.random.default_rng(0)
    units = pd.DataFrame({"g": rng.permutation(list("aaaabbbbbbcccccccc")), "age": rng.uniform(20, 80, 18)})
    y = rng.normal(size=18)
    table = run("~ g * age", units, range(18), y)
    peer = smf.ols("y ~ g * age", units.assign(y=y)).fit()
    single = table.loc[peer.params.index[1:]]
    np.testing.assert_allclose(single[["estimate", "se", "pvalue"]], np.c_[peer.params, peer.bse, peer.pvalues][1:])
    joint = peer.wald_test_terms(scalar=True).table.loc[["g", "g:age"]]
    np.testing.assert_allclose(table.loc[["g", "g:age"], ["statistic", "pvalue"]], joint.iloc[:, :2].astype(float))


def test_each_term_of_a_repeated_design_meets_its_own_variation():
    rng = np.random.default_rng(1)
    y = rng.normal(size=(8, 3)) * [1, 4, 1] + rng.normal(0, 2, (8, 1))
    donor = np.repeat(range(8), 3)
    days = {"day": list("abc" * 8), "t": [0.0, 3, 7] * 8, "g": np.repeat([0, 1], 12)}
    table = run("~ day", days, donor, y)
    assert_agrees(table.loc["day[T.b]"], stats.ttest_rel(y[:, 1], y[:, 0]))
    assert_agrees(run("~ day", days, donor, y, contrast=("day", "c", "b")).iloc[0], stats.ttest_rel(y[:, 2], y[:, 1]))
    weights = {"day[T.c]": 1, "day[T.b]": -1}
    assert_agrees(run("~ day", days, donor, y, contrast=weights).iloc[0], stats.ttest_rel(y[:, 2], y[:, 1]))
    slopes = np.polyfit([0, 3, 7], y.T, 1)[0]
    assert_agrees(run("~ t", days, donor, y).iloc[0], stats.ttest_1samp(slopes, 0))
    assert_agrees(run("~ g * t", days, donor, y).loc["g:t"], stats.ttest_ind(slopes[4:], slopes[:4]))
    averaged = run("~ g * t", days, donor, y, contrast=("g", 1, 0)).iloc[0]
    assert_agrees(averaged, stats.ttest_ind(y[4:].mean(axis=1), y[:4].mean(axis=1)))

    contrasts = y @ linalg.helmert(3).T
    covariance = np.cov(contrasts.T)
    epsilon = np.trace(covariance) ** 2 / (2 * (covariance**2).sum())
    epsilon = min((8 * 2 * epsilon - 2) / (2 * (7 - 2 * epsilon)), 1)
    anova = 8 * (contrasts.mean(axis=0) ** 2).sum() / np.trace(covariance)
    found = table.loc["day", ["statistic", "df_num", "df"]].to_numpy(dtype=float)
    np.testing.assert_allclose(found, [anova, 2 * epsilon, 14 * epsilon])


def dense_cr2(X, y, donor, covariance, combination):
    """Generalised least squares with the CR2 variance and Bell and McCaffrey's df, from full matrices.

    Each donor's residuals are scaled by the matrix that gives them the working `covariance`, if that is right.
    """
    white = np.linalg.inv(np.linalg.cholesky(covariance))
    estimator = combination @ np.linalg.pinv(white @ X)
    residual_maker = np.eye(len(X)) - white @ X @ np.linalg.pinv(white @ X)
    contributions = []
    for code in np.unique(donor):
        rows = np.flatnonzero(donor == code)
        adjustment = np.linalg.inv(linalg.sqrtm(residual_maker[np.ix_(rows, rows)]))
        contributions.append(estimator[rows] @ adjustment @ residual_maker[rows])
    contributions = np.array(contributions)
    eigenvalues = np.linalg.eigvalsh(contributions @ contributions.T)
    se = np.linalg.norm(contributions @ white @ y, axis=0)
    return estimator @ white @ y, se, eigenvalues.sum() ** 2 / (eigenvalues**2).sum()


def test_unbalanced_design_matches_dense_formulas():
    rng = np.random.default_rng(2)
    donor = rng.permutation(np.repeat(range(9), UNBALANCED))
    X = np.c_[np.ones(22), rng.normal(size=(22, 2))]
    y = rng.normal(size=22) + rng.normal(0, 2, 9)[donor]

    def covariance(rho):
        return (1 - rho) * np.eye(22) + rho * (donor[:, None] == donor)

    def deviance(rho):
        inverse = np.linalg.inv(covariance(rho))
        left = y @ (inverse - inverse @ X @ np.linalg.solve(X.T @ inverse @ X, X.T @ inverse)) @ y
        logs = np.linalg.slogdet(X.T @ inverse @ X)[1] - np.linalg.slogdet(inverse)[1]
        return logs + 19 * np.log(left) - 2 * np.log(1 - rho)

    model = UnitModel.fit(X, donor, y[:, None])
    assert model.correlation == pytest.approx(optimize.minimize_scalar(deviance, bounds=(0, 0.99)).x, abs=1e-4)
    found = model.contrasts(np.eye(3)[[1]], y[:, None])
    expected = dense_cr2(X, y, donor, covariance(model.correlation), np.eye(3)[1])
    np.testing.assert_allclose([found.estimate.item(), found.se.item(), found.df.item()], expected)


@pytest.mark.parametrize("units_per_donor", [UNBALANCED, [1] * 22], ids=["repeated", "one each"])
@pytest.mark.parametrize("correlation", [0, 0.4])
def test_weighted_sandwich_matches_dense_formulas(units_per_donor, correlation):
    rng = np.random.default_rng(8)
    donor = rng.permutation(np.repeat(range(len(units_per_donor)), units_per_donor))
    groups = np.eye(3)[np.arange(22) % 3]
    X = np.c_[np.ones(22), groups, 100 * rng.normal(size=22)]  # rank deficient
    responses = rng.normal(size=(22, 50))
    weights = rng.uniform(0.05, 1, 22)
    combinations = np.array([[0, 1, -0.5, -0.5, 0], [0, 0, 1, -1, 0], [0, 0, 0, 0, 1]])
    correlations = (1 - correlation) * np.eye(22) + correlation * (donor[:, None] == donor)
    covariance = correlations / np.sqrt(np.outer(weights, weights))

    model = UnitModel(X, donor, correlation, unit_weights=weights, always_sandwich=True)
    found = model.contrasts(combinations, responses)
    for index, combination in enumerate(combinations):
        estimate, se, df = dense_cr2(X, responses, donor, covariance, combination)
        np.testing.assert_allclose(found.estimate[index], estimate)
        np.testing.assert_allclose(model.estimator(combinations)[index] @ responses, estimate)
        np.testing.assert_allclose(found.se[index], se)
        assert found.df[index] == pytest.approx(df)


def test_weighted_sandwich_of_single_units_is_hc2():
    rng = np.random.default_rng(9)
    X = np.c_[np.ones(15), rng.normal(size=(15, 2))]
    y = rng.normal(size=15)
    weights = rng.uniform(0.05, 1, 15)
    model = UnitModel(X, np.arange(15), unit_weights=weights, always_sandwich=True)
    found = model.contrasts(np.eye(3), y[:, None])
    peer = sm.WLS(y, X, weights).fit(cov_type="HC2")
    np.testing.assert_allclose(np.c_[found.estimate, found.se], np.c_[peer.params, peer.bse])


@pytest.mark.parametrize(("sizes", "smallest"), [((3, 3), 0.1), ((3, 5), 1 / 56)])
def test_exchanging_donors_is_the_exact_test(sizes, smallest):
    y = np.random.default_rng(3).normal(size=sum(sizes))
    row = run("~ c", {"c": np.repeat(["a", "b"], sizes)}, range(len(y)), y, PERMUTATION).iloc[0]
    gaps = np.abs([y[list(first)].mean() - y.mean() for first in combinations(range(len(y)), sizes[0])])
    assert (row["pvalue"], row["min_pvalue"]) == pytest.approx(((gaps >= gaps[0] - 1e-12).mean(), smallest))


@pytest.mark.parametrize("n", [8, 20])
def test_permutation_keeps_pairs(n):
    rng = np.random.default_rng(4)
    y = rng.normal(size=(n, 2)) + np.array([0, 0.6]) + rng.normal(0, 10, (n, 1))
    row = run("~ c", {"c": list("ab" * n)}, np.repeat(range(n), 2), y, PERMUTATION).iloc[0]
    peer = stats.permutation_test([y[:, 1] - y[:, 0]], np.mean, permutation_type="samples", rng=0)
    assert row["pvalue"] == pytest.approx(peer.pvalue, abs=1e-12 if n == 8 else 0.02)
    assert row["min_pvalue"] == pytest.approx(2 / 256 if n == 8 else 1e-4)


def test_one_pair_among_unpaired_donors_does_not_take_over():
    rng = np.random.default_rng(5)
    donor = np.array([0, 0, 1, 2, 3, 4, 5, 6])
    design = UnitDesign.build("~ c", pd.DataFrame({"c": list("ab" * 4)}), donor)
    y = rng.normal(0, 1.5, (7, 400))[donor] + rng.normal(size=(8, 400))
    assert design.kind(design.hypotheses[0]) == "partly paired"
    assert 0.01 < (compare(design, pd.DataFrame(y), T)["pvalue"] < 0.05).mean() < 0.08


def test_all_responses_together_hold_their_level_with_fewer_donors_than_responses():
    rng = np.random.default_rng(6)
    design = UnitDesign.build("~ c", pd.DataFrame({"c": list("ab" * 4)}), np.arange(8))
    draws = rng.normal(size=(600, 8, 12)) * np.geomspace(1, 3, 12)
    assert 0.025 < np.mean([compare_all(design, y, T)["pvalue"][0] < 0.05 for y in draws]) < 0.08


def test_missing_responses_drop_their_units_and_qvalues_go_by_term():
    y = np.random.default_rng(7).normal(size=(8, 3))
    y[0, 1] = y[[0, 2, 4], 2] = np.nan
    design = UnitDesign.build("~ c + x", pd.DataFrame({"c": list("ab" * 4), "x": np.arange(8) ** 2}), np.arange(8))
    table = with_qvalues(compare(design, pd.DataFrame(y), T)).query("term == 'c[T.b]'")
    assert table["n_donors"].tolist() == [8, 7, 5]
    np.testing.assert_allclose(table["qvalue"], [*stats.false_discovery_control(table["pvalue"][:2]), np.nan])


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("~ c + twin", {}, "confounded with 'twin'"),
        ("~ rare", {}, "too few donors. rare='y' has 1"),
        ("~ c + rare", {}, "name the others in `terms=`"),
        ("~ c * other", {"terms": "c:other"}, "too few donors"),
        ("~ c + poly(x, 4)", {"terms": "c"}, "too few donors|confounded"),
        ("~ constant", {}, "nothing to compare"),
        ("~ 1", {}, "no term to test"),
        ("~ c", {"reference": {"c": "z"}}, "Unknown level"),
        ("~ x", {"reference": {"x": 1}}, "holds numbers"),
        ("~ c", {"contrast": ("c", "a", "a")}, "with itself"),
        ("~ c", {"contrast": "c"}, "A contrast is"),
        ("~ c", {"contrast": {"c[T.a]": 1}}, "Unknown coefficient"),
        ("~ c", {"terms": "d"}, "Unknown term"),
    ],
)
def test_refusals(formula, options, message):
    columns = {"c": "aaabbb", "twin": "pppqqq", "rare": "xxxxxy", "other": "uuvuvv", "constant": "kkkkkk"}
    columns = {name: list(text) for name, text in columns.items()} | {"x": [1, 5, 2, 8, 3, 4]}
    with pytest.raises((ValueError, KeyError), match=message):
        run(formula, columns, range(6), np.arange(6.0), **options)


def test_units_split_donors_only_where_a_column_varies():
    donors = np.array([2, 0, 2, 0, 1, 2])
    units = Units.of(donors, pd.DataFrame({"age": donors * 10.0, "c": pd.Categorical(list("aabaab"))}))
    assert units.donor.tolist() == [0, 1, 2, 2]
    assert units.of_cell.tolist() == [2, 0, 3, 0, 1, 3]
    assert units.first_cell.tolist() == [1, 4, 0, 2]
    with pytest.raises(ValueError, match="varies from cell to cell"):
        Units.of(np.zeros(100, int), pd.DataFrame({"depth": np.arange(100.0)}))
