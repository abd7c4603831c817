import copy
import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.decomposition import PCA, FactorAnalysis
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import mufactor as mf


@pytest.fixture(scope="module")
def cells():
    mdata = mf.datasets.simulate(600, {"rna": 30}, n_factors=3, n_donors=6, loading_sd=1)
    return mdata["rna"].X.astype(float), mdata.obs["donor"].to_numpy()


# The checks use a few random features, which identify no factor.
@pytest.mark.filterwarnings("ignore::mufactor.IdentificationWarning", "ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([mf.FactorModel()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_matches_scikit_learn_without_donors(cells):
    X, _ = cells
    ours, theirs = mf.FactorModel(3, moderate=False).fit(X), FactorAnalysis(3, tol=1e-9, svd_method="lapack").fit(X)
    np.testing.assert_allclose(ours.get_covariance(), theirs.get_covariance(), atol=1e-3)
    assert ours.score(X) == pytest.approx(theirs.score(X), abs=1e-6)


def test_shared_noise_is_probabilistic_pca(cells):
    X, _ = cells
    ours = mf.FactorModel(3, noise="shared", moderate=False).fit(X)
    np.testing.assert_allclose(ours.get_covariance(), PCA(3).fit(X).get_covariance() * 599 / 600, atol=1e-4)


def test_noise_by_modality_and_criteria(cells):
    X = {"a": cells[0][:, :20], "b": 5 * cells[0][:, 20:]}
    models = {
        noise: mf.FactorModel(3, noise=noise, moderate=False).fit(X) for noise in ("feature", "modality", "shared")
    }
    psi = models["modality"].noise_variance_
    assert np.ptp(psi[:20]) < 1e-9 and np.ptp(psi[20:]) < 1e-9 and 15 < psi[-1] / psi[0] < 40
    assert models["feature"].bic_ < models["modality"].bic_ < models["shared"].bic_
    assert np.isnan(mf.FactorModel(3).fit(X).bic_)


def test_grid_search_hands_donors_to_fit_and_score(cells):
    X, donors = cells
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), mf.FactorModel())
        search = GridSearchCV(pipeline, {"factormodel__n_components": [1, 3, 8]}, cv=GroupKFold(3), error_score="raise")
        search.fit(X, groups=donors)
    assert search.best_params_ == {"factormodel__n_components": 3}
    assert len(search.best_estimator_[-1].donors_) == 6
    train, test = next(GroupKFold(3).split(X, groups=donors))
    scaler = StandardScaler().fit(X[train])
    by_hand = mf.FactorModel(3).fit(scaler.transform(X[train]), groups=donors[train])
    assert search.cv_results_["split0_test_score"][1] == pytest.approx(
        by_hand.score(scaler.transform(X[test]), groups=donors[test])
    )


def test_pickle_clone_and_pandas_output(cells):
    X, donors = cells
    model = mf.FactorModel(3).set_output(transform="pandas")
    table = pd.DataFrame(X).add_prefix("gene")
    scores = model.fit_transform(table, groups=donors)
    assert list(scores) == ["Factor1", "Factor2", "Factor3"]
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).transform(table, groups=donors), scores, atol=1e-9)
    np.testing.assert_allclose(clone(model).fit_transform(table, groups=donors), scores)


@pytest.mark.parametrize("prefix", ["gene", "x"])
def test_tables_in_a_mapping_are_matched_by_name(cells, prefix):
    table, model = pd.DataFrame(cells[0]).add_prefix(prefix), mf.FactorModel(3)
    scores = model.fit_transform({"rna": table})
    np.testing.assert_allclose(model.transform({"rna": table.iloc[:, ::-1]}), scores, atol=1e-9)


def test_known_donors_keep_their_effects_and_new_ones_are_inferred(cells):
    X, donors = cells
    model = mf.FactorModel(3)
    scores = model.fit_transform(X, groups=donors)
    np.testing.assert_allclose(model.transform(X[:3], groups=donors[:3]), scores[:3], atol=1e-9)
    assert np.abs(model.transform(X[:3], groups=["new"] * 3) - scores[:3]).max() > 0.01
    np.testing.assert_allclose(model.transform(X[:100], groups=["new"] * 100), scores[:100], atol=1e-9)
    for method in (model.transform, model.score):
        with pytest.raises(ValueError, match="needs `groups`"):
            method(X)


def test_samples_have_the_model_covariance(cells):
    X, donors = cells
    model = mf.FactorModel(3).fit(X, groups=donors)
    within = model.sample(40_000, groups=np.zeros(40_000), random_state=0)
    np.testing.assert_allclose(np.cov(within.T), model.get_covariance(), atol=0.1)
    overall = model.sample(40_000, random_state=0)
    np.testing.assert_allclose(overall.var(axis=0), model.feature_variance_, rtol=0.04)
    np.testing.assert_allclose(overall.mean(axis=0), model.inverse_transform(np.zeros((1, 3)))[0], atol=0.05)


def test_warnings_and_bad_parameters(cells):
    X, _ = cells
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert not mf.FactorModel(3, max_iter=1).fit(X).converged_
    with pytest.warns(mf.IdentificationWarning, match="at most 1 free factors"):
        mf.FactorModel(2).fit(X[:, :4])
    with pytest.raises(ValueError, match="Nearest: 'varimax'"):
        mf.FactorModel(rotation="varimx").fit(X)
    with pytest.raises(ValueError, match="row counts"):
        mf.FactorModel().fit({"a": X, "b": X[1:]})


def fitted_attributes(model):
    """A copy of every public attribute that a fit gives."""
    names = [name for name in dir(model) if name.endswith("_") and not name.startswith("_") and name != "fit_"]
    attributes = {}
    for name in names:
        value = getattr(model, name)
        attributes[name] = value.to_dict("split") if isinstance(value, pd.DataFrame) else copy.deepcopy(value)
    assert {"aic_", "components_", "likelihoods_", "n_features_in_"} <= set(attributes)
    return attributes


class TestNothingIsStale:
    @pytest.fixture
    def table(self, cells):
        return pd.DataFrame(cells[0]).add_prefix("gene")

    @pytest.mark.parametrize("moderate", [False, True])
    def test_new_parameters_wait_for_the_next_fit(self, cells, moderate):
        X, donors = cells
        model = mf.FactorModel(3, moderate=moderate)
        scores = model.fit_transform(X, groups=donors)
        before = fitted_attributes(model)
        assert np.isnan(model.aic_) == moderate

        model.set_params(moderate=not moderate, noise="shared", rotation="promax")
        np.testing.assert_equal(fitted_attributes(model), before)
        np.testing.assert_allclose(model.transform(X, groups=donors), scores, atol=1e-9)

        model.set_params(n_components=2)
        assert model.n_components_ == 3
        model.fit(X)
        assert np.isnan(model.aic_) != moderate
        np.testing.assert_equal(fitted_attributes(model), fitted_attributes(clone(model).fit(X)))

    def test_a_fit_keeps_its_own_copy_of_mutable_parameters(self, cells):
        X = {"rna": cells[0]}
        obs = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 2)), columns=["depth", "age"])
        likelihood = {"rna": "gaussian"}
        covariates = {"rna": "~ depth"}
        programs = {"first": list(range(0, 30, 3))}
        model = mf.FactorModel(2, likelihood=likelihood, covariates=covariates, programs=programs, moderate=False)
        scores = model.fit_transform(X, obs=obs)
        before = fitted_attributes(model)

        likelihood["rna"] = "student_t"
        covariates["rna"] = "~ age"
        programs["second"] = programs.pop("first")
        np.testing.assert_equal(fitted_attributes(model), before)
        np.testing.assert_allclose(model.transform(X, obs=obs), scores, atol=1e-9)
        assert model.get_feature_names_out()[0] == "first"
        assert model.fit(X, obs=obs).likelihoods_ == {"rna": "student_t"}

    @pytest.mark.parametrize("as_mapping", [False, True])
    def test_a_refit_leaves_nothing_of_the_first_fit(self, cells, table, as_mapping):
        X, donors = cells
        model = mf.FactorModel(3).fit(table, groups=donors)
        assert list(model.feature_names_in_) == list(table)

        fewer = {"a": X[:, :12], "b": X[:, 12:20]} if as_mapping else X[:, :20]
        scores = model.fit_transform(fewer)
        assert not hasattr(model, "feature_names_in_")
        np.testing.assert_equal(fitted_attributes(model), fitted_attributes(clone(model).fit(fewer)))
        np.testing.assert_allclose(model.transform(fewer), scores, atol=1e-9)

    # These fail before the data are read, once they have been read, and after the last step.
    @pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
    @pytest.mark.parametrize(
        ("parameters", "error", "message"),
        [
            ({"rotation": "varimx"}, ValueError, "Nearest"),
            ({"likelihood": "poisson"}, ValueError, "Negative values"),
            ({"max_iter": 1}, ConvergenceWarning, "max_iter"),
        ],
    )
    def test_a_refit_that_fails_keeps_the_earlier_fit(self, cells, table, parameters, error, message):
        _, donors = cells
        model = mf.FactorModel(3)
        scores = model.fit_transform(table, groups=donors)
        before = fitted_attributes(model)

        other = table.iloc[:, :20].add_prefix("other_")
        with pytest.raises(error, match=message):
            model.set_params(**parameters).fit(other)
        np.testing.assert_equal(fitted_attributes(model), before)
        np.testing.assert_allclose(model.transform(table, groups=donors), scores, atol=1e-9)

        unfitted = clone(model)
        with pytest.raises(error, match=message):
            unfitted.fit(other)
        with pytest.raises(NotFittedError):
            unfitted.transform(other)


def by_fit(X, donors, options):
    mf.FactorModel(2, **options).fit(X, groups=donors)


def by_fit_transform(X, donors, options):
    mf.FactorModel(2, **options).fit_transform(X, groups=donors)


def by_last_step(X, donors, options):
    make_pipeline("passthrough", mf.FactorModel(2, **options)).fit(X, factormodel__groups=donors)


def by_first_step(X, donors, options):
    make_pipeline(mf.FactorModel(2, **options), StandardScaler()).fit(X, factormodel__groups=donors)


def by_tool(X, donors, options):
    mf.tl.factor(anndata.AnnData(X, obs={"donor": donors}), 2, donor_key="donor", **options)


@pytest.mark.parametrize("call", [by_fit, by_fit_transform, by_last_step, by_first_step, by_tool])
class TestWarningsPointAtTheCaller:
    def assert_points_at(self, call, caught):
        (warning,) = caught
        assert warning.filename == __file__
        assert warning.lineno == call.__code__.co_firstlineno + 1

    def test_too_many_factors(self, cells, call):
        X, donors = cells
        if call is by_tool:
            with pytest.raises(ValueError, match="at most 1 free factors"):
                call(X[:, :4], donors, {})
            return
        with pytest.warns(mf.IdentificationWarning) as caught:
            call(X[:, :4], donors, {"tol": 1e-4})
        self.assert_points_at(call, caught)

    def test_no_convergence(self, cells, call):
        with pytest.warns(ConvergenceWarning) as caught:
            call(*cells, {"max_iter": 1})
        self.assert_points_at(call, caught)

    def test_missing_program_features(self, cells, call):
        with pytest.warns(UserWarning, match="first: 'absent'") as caught:
            call(*cells, {"programs": {"first": [*range(0, 30, 3), "absent"]}})
        self.assert_points_at(call, caught)


def test_progress_bar_appears_on_long_fits(cells, capsys, monkeypatch):
    monkeypatch.setattr("mufactor._fit.solver.PROGRESS_DELAY", 0)
    mf.FactorModel(3, progress=False).fit(cells[0])
    assert capsys.readouterr().err == ""
    mf.FactorModel(3).fit(cells[0])
    assert "Fitting" in capsys.readouterr().err
