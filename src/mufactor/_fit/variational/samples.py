"""The samples' share of the posterior: their mean scores and offsets, which stay jointly Gaussian within a donor.

A cell's ζ is `deviation + (error - the sample's mean error) + ξ`. The errors are independent, and their mean is
weighted by their precisions. ξ is common to the sample's cells, and has a joint posterior with the donor's effects.
For complete Gaussian data this family holds the exact posterior.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._model.parameters import Parameters
from ..._model.problem import Problem
from ..._posterior.donors import DonorPosterior, SampleMeans
from ..._util import linalg
from ..step_length import safe_share
from .state import VariationalState, measurement

SAFE_CHANGE = 0.5
"""A Newton step that moves η less than this gains as it is. Raising its weight would only spoil the variance."""


class Samples(NamedTuple):
    """What a state says of its samples."""

    donors: DonorPosterior
    eta: np.ndarray
    """Each sample's mean η, without size factors: (samples, p)."""
    eta_variance: np.ndarray
    """What its effects add to the variance of its cells' η, (samples, p)."""
    base: np.ndarray
    """The covariance of its mean error, (samples, V, V)."""
    objective: float
    """The terms of the bound that aren't sums over cells."""


def infer_donors(
    problem: Problem, parameters: Parameters, sample_design: np.ndarray, response: np.ndarray, weight: np.ndarray
) -> DonorPosterior:
    """Solve for the effects, as if each sample's mean η had been measured with this precision."""
    sizes = problem.hierarchy.sample_sizes
    evidence = SampleMeans(
        response=response,
        weight=weight,
        channel_of_modality=np.zeros(len(problem.modalities), dtype=np.intp),
        design=sample_design[:, None],
        cell_mean=np.zeros((len(sizes), 1, len(parameters.cell_covariance))),
        cell_covariance=parameters.cell_covariance / sizes[:, None, None],
    )
    return DonorPosterior(problem, parameters, evidence)


def common_zeta(donors: DonorPosterior) -> np.ndarray:
    """Find the posterior mean of each sample's ξ, (samples, L)."""
    return (donors.evidence.cell_covariance @ donors.pull[:, 0, :, None])[:, :, 0]


def describe_samples(problem: Problem, state: VariationalState, sample_design: np.ndarray) -> Samples:
    parameters = state.parameters
    sizes = problem.hierarchy.sample_sizes
    n_varying = state.deviations.shape[1]
    weight = state.weight
    donors = infer_donors(problem, parameters, sample_design, state.response, weight)
    variance_of_mean = donors.eta_variance()
    base = np.linalg.inv(state.precisions.sum_by(problem.hierarchy.sample_of_cell, len(sizes)))
    of_mean_error = linalg.RowProducts(parameters.loadings[:, :n_varying], n_uses=len(sizes)).forms(base)

    # Minus the divergence of ξ and the effects from their prior: the log evidence, less the expected log-likelihood.
    inferred_variance = variance_of_mean if problem.known is None else variance_of_mean - problem.known.eta_variance
    residual = donors.residual - donors.offsets.of_samples(donors.residual)
    objective = donors.log_evidence + np.vdot(weight, residual**2 + inferred_variance) / 2
    # Each cell's divergence has a constant. ξ stands in for the mean error, so that one's divergence is given back.
    prior = parameters.cell_covariance[:n_varying, :n_varying]
    objective += problem.n_cells * (n_varying - np.linalg.slogdet(prior)[1]) / 2
    relative = np.linalg.inv(prior) @ base * sizes[:, None, None]
    objective += (np.trace(relative, axis1=1, axis2=2) - np.linalg.slogdet(relative)[1] - n_varying).sum() / 2
    return Samples(donors, state.response - residual, variance_of_mean - of_mean_error, base, float(objective))


def measure_means(samples: Samples, gradient: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn the summed gradient and weight at the samples' mean η into a response and its weight, (samples, p).

    Only the gradient's excess over the prior's pull moves η. Where that would overshoot, the weight is raised, which
    shortens the step and leaves the solution where it is.
    """
    donors = samples.donors
    pull_of_prior = donors.evidence.weight * (donors.evidence.response - samples.eta)
    # A large variance of η raises the weights, which then lower it. Left alone, the two would oscillate.
    feedback = np.maximum(samples.eta_variance, 0) / 2 * donors.problem.has_curved_link
    weight = np.where(weight > 0, (weight + feedback * donors.evidence.weight) / (1 + feedback), 0)
    # Besides its offsets, a sample's η is moved by the intercept and by its mean scores.
    curvature = weight + 1 / (1 + donors.parameters.offset_variances.sum(axis=0))
    change = np.abs(gradient - pull_of_prior) / curvature * donors.problem.has_curved_link
    share = safe_share(np.maximum(change - SAFE_CHANGE, 0))
    weight = np.where(weight > 0, weight + curvature * np.maximum(1 / share - 1, 0), 0)
    return measurement(samples.eta, gradient, weight)
