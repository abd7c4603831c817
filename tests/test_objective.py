"""The solver climbs one penalised objective, and stops near its top."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import record_instances
from sklearn.exceptions import ConvergenceWarning

import mufactor as mf
from mufactor._fit import solver, update


def simulated(likelihood="gaussian", **options):
    mdata = mf.datasets.simulate(600, {"a": 30, "b": 12}, n_factors=2, likelihood=likelihood, **options)
    labels = {"groups": mdata.obs["donor"], "samples": mdata.obs.get("sample")}
    return {name: modality.X for name, modality in mdata.mod.items()}, labels


@pytest.mark.parametrize("likelihood", ["gaussian", "negative_binomial", "student_t", "bernoulli"])
def test_the_trace_rises_to_the_objective_of_the_result(likelihood, monkeypatch):
    X, labels = simulated(likelihood, samples_per_donor=2)
    climbs = record_instances(monkeypatch, solver._Climb)
    model = mf.FactorModel(3, likelihood=likelihood).fit(X, **labels)
    assert model.converged_
    assert np.diff(model.fit_.objectives).min() > 0
    # The penalty is the same in any basis, so it can be taken at the rotated parameters.
    penalty = climbs[-1].prior.log_density(model.fit_.parameters)
    assert model.fit_.objectives[-1] == pytest.approx(model.log_likelihood_ + penalty, abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"n_donor_factors": 1}, {"noise": "modality"}])
def test_no_small_move_raises_the_objective(options, monkeypatch):
    X, labels = simulated(samples_per_donor=2)
    climbs = record_instances(monkeypatch, solver._Climb)
    mf.FactorModel(2, tol=1e-12, **options).fit(X, **labels)
    climb = climbs[-1]
    state = climb.point.state
    rng = np.random.default_rng(0)
    for name in ("loadings", "dispersion", "offset_variances", "level_covariances"):
        values = getattr(state.parameters, name)
        # Covariances must stay symmetric, and pooled dispersions equal, so those are only scaled.
        is_tied = name == "level_covariances" or (name == "dispersion" and "noise" in options)
        direction = 1e-3 * (1 if is_tied else rng.normal(size=values.shape))
        for sign in (-1, 1):
            moved = state.moved_to(replace(state.parameters, **{name: values * (1 + sign * direction)}), state.means())
            objective = climb.engine.objective(moved) + climb.prior.log_density(moved.parameters)
            assert objective < climb.objective, name


def test_steps_that_overshoot_are_shortened(monkeypatch):
    X, labels = simulated()
    expected = mf.FactorModel(2).fit(X, **labels)
    slope_change = update.slope_change
    monkeypatch.setattr(update, "slope_change", lambda *arguments: 7 * slope_change(*arguments))
    model = mf.FactorModel(2).fit(X, **labels)
    assert model.converged_
    np.testing.assert_allclose(model.components_, expected.components_, atol=0.005)


def test_a_fit_that_cannot_climb_says_so(monkeypatch):
    X, labels = simulated()
    monkeypatch.setattr(update, "slope_change", lambda structure, *_: np.full(structure.slope_mask.shape, 100.0))
    with pytest.warns(ConvergenceWarning, match="not converge"):
        assert not mf.FactorModel(2).fit(X, **labels).converged_


@pytest.mark.parametrize("likelihood", ["gaussian", "negative_binomial"])
def test_stopping_costs_a_small_share_of_the_uncertainty(likelihood):
    X, labels = simulated(likelihood)
    tight = mf.FactorModel(2, likelihood=likelihood, tol=1e-11)
    expected = tight.fit_transform(X, **labels)
    scores = mf.FactorModel(2, likelihood=likelihood).fit_transform(X, **labels)
    errors = (scores - expected) / np.sqrt(tight.score_variances(X, **labels))
    assert np.sqrt(np.mean(errors**2)) < 0.05
