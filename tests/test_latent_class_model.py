import warnings

import numpy as np
import pandas as pd
import pytest
from mixtures import matched, simulate_scores
from scipy import stats
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score, completeness_score, homogeneity_score
from sklearn.mixture import GaussianMixture
from sklearn.utils.estimator_checks import check_estimator

from mufactor._classes.cells import Cells
from mufactor._classes.densities import Densities
from mufactor._classes.estimator import LatentClassModel
from mufactor._classes.search import prune


def simulate(seed=0, **options):
    return simulate_scores(np.random.default_rng(seed), **options)


def test_scikit_learn_conventions():
    check_estimator(LatentClassModel(max_classes=3, n_init=1), on_skip=None)


def test_the_pass_over_cells_matches_dense_formulas():
    rng = np.random.default_rng(0)
    n_cells, n_units, n_classes, size = 60, 3, 2, 4
    covariances, excess = (stats.wishart.rvs(6, np.eye(size) / 6, 2, rng) for _ in range(2))
    excess[0] = 0
    values, unit, kind = rng.normal(size=(n_cells, size)), rng.integers(3, size=60), rng.integers(2, size=60)
    centres, priors = rng.normal(size=(n_units, n_classes, size)), rng.dirichlet([2, 2], n_units)
    cells = Cells(values, unit, np.arange(n_units)[:, None], kind, excess)
    densities = Densities(cells, centres, covariances, np.log(priors), np.zeros(n_classes, dtype=int))
    summary, probabilities = densities.summarise(), densities.probabilities()

    sums, scatter, total = np.zeros(centres.shape), np.zeros(covariances.shape), 0
    for value, cell_unit, error, found in zip(values, unit, excess[kind], probabilities, strict=True):
        pairs = zip(centres[cell_unit], covariances, strict=True)
        likelihoods = [stats.multivariate_normal(mean, spread + error).pdf(value) for mean, spread in pairs]
        joint = priors[cell_unit] * likelihoods
        np.testing.assert_allclose(found, joint / joint.sum(), atol=1e-10)
        total += np.log(joint.sum()) + size / 2 * np.log(2 * np.pi)
        for c, spread in enumerate(covariances):
            gain = spread @ np.linalg.inv(spread + error)
            residual = gain @ (value - centres[cell_unit, c])
            sums[cell_unit, c] += found[c] * residual
            scatter[c] += found[c] * (np.outer(residual, residual) + spread - gain @ spread)
    np.testing.assert_allclose(summary.residuals, sums, atol=1e-8)
    np.testing.assert_allclose(summary.scatter, scatter, atol=1e-8)
    assert summary.log_likelihood.sum() == pytest.approx(total)


def test_without_donors_it_is_scikit_learns_mixture():
    X, _ = simulate(n_cells=6000, n_donors=1, distance=5, n_classes=3, n_factors=3)
    ours, theirs = LatentClassModel(tol=1e-6).fit(X), GaussianMixture(3, tol=1e-6, random_state=0).fit(X)
    order = np.argsort(-theirs.weights_)
    np.testing.assert_allclose(ours.means_, theirs.means_[order], atol=0.01)
    np.testing.assert_allclose(ours.covariances_, theirs.covariances_[order], atol=0.02)
    assert ours.score(X) == pytest.approx(theirs.score(X), abs=1e-4)


def test_measurement_error_is_taken_out_of_the_covariances():
    rng = np.random.default_rng(0)
    errors, index = np.array([np.diag([0.5, 0.5]), np.diag([0.5, 400])]), rng.integers(2, size=6000)
    X = rng.choice([-4, 4], (6000, 1)) + rng.normal(size=(6000, 2)) * np.sqrt(1 + errors.diagonal(0, 1, 2)[index])
    model = LatentClassModel().fit(X, errors=errors, error_index=index)
    np.testing.assert_allclose(model.covariances_, [np.eye(2)] * 2, atol=0.15)
    assert LatentClassModel().fit(X).n_classes_ > 2


def test_one_gaussian_in_shifted_donors_is_one_class():
    for seed in range(3):
        X, obs = simulate(seed, n_classes=1, shift_sd=3)
        assert LatentClassModel().fit(X, groups=obs["donor"]).n_classes_ == 1


def test_probabilities_are_calibrated():
    stated, right = [], []
    for seed in range(3):
        X, obs = simulate(seed, distance=4)
        model = LatentClassModel().fit(X, groups=obs["donor"])
        probabilities, truth = matched(model.predict_proba(X, groups=obs["donor"]), obs["class"])
        stated += list(probabilities.max(axis=1))
        right += list(truth[np.arange(len(X)), probabilities.argmax(axis=1)])
    bins = pd.DataFrame({"stated": stated, "right": right}).groupby(np.digitize(stated, [0.7, 0.9])).mean()
    np.testing.assert_allclose(bins["stated"], bins["right"], atol=0.05)


@pytest.mark.parametrize("share", [0.06, 0.7, 0.95])
def test_a_class_of_two_donors_stays_its_own(share):
    with_it = [(1 - share) / 3] * 3 + [share]
    without_it = [1 / 3] * 3 + [0]
    X, obs = simulate(shares=[with_it] * 2 + [without_it] * 6)
    model = LatentClassModel().fit(X, groups=obs["donor"])
    found, has = model.predict(X, groups=obs["donor"]), (obs["class"] == "3").to_numpy()
    assert model.n_classes_ == 4
    assert adjusted_rand_score(has, found == stats.mode(found[has]).mode) > 0.9


def test_crossed_effects_and_proportions_are_recovered():
    rng = np.random.default_rng(0)
    shares = softmax(rng.normal(size=(8, 3)), axis=1)
    clean, obs = simulate(n_cells=6000, n_classes=3, distance=12, effect_sd=0, shift_sd=0, shares=shares)
    donor = obs["donor"].cat.codes
    classes = obs["class"].cat.codes
    batch = rng.integers(3, size=6000)
    donor_effects = rng.normal(0, 0.7, (8, 3, 6))
    batch_effects = rng.normal(0, 0.7, (3, 3, 6))
    X = clean + donor_effects[donor, classes] + batch_effects[batch, classes]
    labels = {"groups": obs["donor"], "batches": pd.DataFrame({"lane": batch})}
    model = LatentClassModel()
    left = pd.DataFrame(model.fit_transform(X, **labels) - clean)
    assert (left - left.groupby(classes.to_numpy()).transform("mean")).std().max() < 0.12
    largest_first = classes.value_counts().index
    true_shares = pd.crosstab([donor, batch], classes.to_numpy(), normalize="index")[largest_first]
    np.testing.assert_allclose(model.proportions_, true_shares, atol=0.02)
    for column, effects in (("groups", donor_effects), ("batches['lane']", batch_effects)):
        found = np.array([model.effects_.loc[column].loc[str(label)] for label in range(len(effects))])
        # What all levels add to a class can't be told from its mean.
        errors = found - effects[:, largest_first]
        assert np.sqrt(errors.var(axis=0).mean()) < 0.12


def test_a_new_donor_is_inferred_and_a_fitted_one_is_reused():
    X, obs = simulate(shift_sd=1.2)
    donors, is_new = obs["donor"].to_numpy(), (obs["donor"] == "0").to_numpy()
    model = LatentClassModel().fit(X[~is_new], groups=donors[~is_new])
    found = model.predict(X, groups=donors)
    true_class_of = pd.crosstab(found[~is_new], obs["class"][~is_new].to_numpy()).idxmax(axis=1)
    is_right = true_class_of[found].to_numpy() == obs["class"].to_numpy()
    assert is_right[~is_new].mean() > 0.98
    assert is_right[is_new].mean() > 0.98
    together = model.transform(X, groups=donors)
    np.testing.assert_allclose(model.transform(X[1:3], groups=donors[1:3]), together[1:3])
    with pytest.raises(ValueError, match="needs `groups`"):
        model.predict(X)


def test_labels_depend_on_neither_the_seed_nor_the_order_of_cells():
    X, obs = simulate(shares=[[0.4, 0.3, 0.2, 0.1]] * 8, distance=8)
    first = LatentClassModel().fit_predict(X, groups=obs["donor"])
    again = LatentClassModel(random_state=1, search_cells=1000).fit_predict(X[::-1], groups=obs["donor"][::-1])
    assert (first == again[::-1]).mean() > 0.998
    assert (first == obs["class"].cat.codes).mean() > 0.99


@pytest.mark.parametrize("asked", [1, 2, 6])
def test_the_number_of_classes_can_be_set(asked):
    X, obs = simulate(n_cells=1000)
    model = LatentClassModel(asked).fit(X, groups=obs["donor"])
    found = model.predict(X, groups=obs["donor"])
    assert min(asked, 4) <= len(set(found)) <= asked
    assert model.n_classes_ + sum(model.n_merged_.values()) == asked
    # Too few classes keep each of the four true ones whole, and too many keep them apart.
    score = completeness_score if asked < 4 else homogeneity_score
    assert score(obs["class"], found) > 0.9


def test_empty_and_coincident_classes_are_merged():
    X, _ = simulate(n_cells=600, n_classes=2, n_donors=1)
    mixture = LatentClassModel().fit(X).fit_.mixture.take(np.array([0, 1, 1, 0]))
    mixture.counts[:, 3] = 0
    pruned, n_empty, n_coincident = prune(mixture)
    assert (n_empty, n_coincident) == (1, 1)
    np.testing.assert_array_equal(pruned.means, mixture.means[:2])
    np.testing.assert_allclose(pruned.counts, mixture.counts[:, :2] * [1, 2])
    repeated = LatentClassModel(4).fit(np.repeat([[0.0, 0], [5, 5]], 50, axis=0))
    assert sum(repeated.n_merged_.values()) == 2
    np.testing.assert_allclose(sorted(repeated.means_.tolist()), [[0, 0], [5, 5]], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "annotations", "message"),
    [
        ({"n_classes": 0}, {}, "n_classes"),
        ({"n_classes": 41}, {}, "can't form 41 classes"),
        ({}, {"groups": [1, 2]}, "each of 40 cells"),
        ({}, {"groups": [None, "a"] * 20}, "20 cells have no label"),
        ({}, {"errors": -np.eye(6)}, "positive-definite"),
        ({}, {"errors": [np.eye(6)] * 2}, "error_index"),
    ],
)
def test_refusals(options, annotations, message):
    with pytest.raises(ValueError, match=message):
        LatentClassModel(**options).fit(simulate(n_cells=40)[0], **annotations)


def test_a_refit_keeps_nothing_of_the_earlier_fit():
    X, obs = simulate(n_cells=400, n_classes=3)
    model = LatentClassModel().fit(pd.DataFrame(X, columns=list("abcdef")), groups=obs["donor"])
    assert list(model.feature_names_in_) == list("abcdef")

    other, _ = simulate(1, n_cells=300, n_classes=2, n_factors=3, n_donors=1)
    model.fit(other)
    fresh = LatentClassModel().fit(other)
    assert not hasattr(model, "feature_names_in_")
    assert model.n_features_in_ == 3
    assert vars(model).keys() == vars(fresh).keys()
    np.testing.assert_array_equal(model.predict_proba(other), fresh.predict_proba(other))


@pytest.mark.parametrize(
    ("options", "annotations", "error"),
    [
        pytest.param({}, {"groups": [1, 2]}, ValueError, id="after X was read"),
        pytest.param({"max_iter": 1}, {}, ConvergenceWarning, id="at the last step"),
    ],
)
def test_a_refit_that_fails_leaves_the_earlier_fit_whole(options, annotations, error):
    X, obs = simulate(n_cells=400, n_classes=3)
    named = pd.DataFrame(X, columns=list("abcdef"))
    model = LatentClassModel().fit(named, groups=obs["donor"])
    probabilities = model.predict_proba(named, groups=obs["donor"])
    effects = model.effects_

    other = pd.DataFrame(X[:200, :3], columns=list("xyz"))
    with warnings.catch_warnings(action="error", category=ConvergenceWarning), pytest.raises(error):
        model.set_params(**options).fit(other, **annotations)
    assert list(model.feature_names_in_) == list("abcdef")
    assert model.n_features_in_ == 6
    assert model.converged_
    pd.testing.assert_frame_equal(model.effects_, effects)
    np.testing.assert_array_equal(model.predict_proba(named, groups=obs["donor"]), probabilities)


def test_stopping_early_warns():
    with pytest.warns(ConvergenceWarning):
        LatentClassModel(max_iter=1).fit(simulate(n_cells=200)[0])
