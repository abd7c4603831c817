"""The posterior of the random effects, for any list of levels, against dense formulas."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import linalg, stats

from mufactor._model.levels import Level, Nesting
from mufactor._posterior.donors import DonorPosterior, SampleMeans

N_FEATURES = 4
N_LATENT = 2
DONORS = [0, 0, 0, 1, 1, 2, 3, 3]
SAMPLES = list(range(8))
LEVELS = {
    "none": [],
    "samples": [SAMPLES],
    "nested": [DONORS, SAMPLES],
    "three deep": [[0, 0, 0, 0, 0, 1, 1, 1], DONORS, SAMPLES],
    "crossed": [[0, 1, 1, 0, 2, 3, 2, 0], DONORS],
    "crossed and nested": [[0, 1, 1, 0, 2, 2, 2, 0], DONORS, SAMPLES],
}


def random_covariances(rng, n):
    roots = rng.normal(size=(n, N_LATENT, N_LATENT))
    return roots @ roots.mT / 2


@pytest.mark.parametrize("units", LEVELS.values(), ids=LEVELS)
def test_the_posterior_is_that_of_the_joint_normal(units):
    rng = np.random.default_rng(0)
    n_samples = len(SAMPLES)
    levels = tuple(Level(str(index), np.array(unit), np.unique(unit)) for index, unit in enumerate(units))
    problem = SimpleNamespace(
        hierarchy=Nesting(levels, np.ones(n_samples)),
        modalities=[SimpleNamespace(features=slice(N_FEATURES))],
        n_features=N_FEATURES,
        known=None,
    )
    parameters = SimpleNamespace(
        loadings=rng.normal(size=(N_FEATURES, N_LATENT)),
        coefficients=np.zeros((N_FEATURES, 1)),
        latent_coefficients=np.zeros((N_LATENT, 1)),
        level_covariances=random_covariances(rng, len(levels)),
        offset_variances=rng.uniform(0.1, 1, (len(levels), N_FEATURES)),
    )
    evidence = SampleMeans(
        response=rng.normal(size=(n_samples, N_FEATURES)),
        weight=rng.uniform(0.5, 20, (n_samples, N_FEATURES)),
        channel_of_modality=np.zeros(1, dtype=int),
        design=np.ones((n_samples, 1, 1)),
        cell_mean=np.zeros((n_samples, 1, N_LATENT)),
        cell_covariance=random_covariances(rng, n_samples) / 10,
    )
    posterior = DonorPosterior(problem, parameters, evidence)

    kernels = [np.equal.outer(unit, unit) * 1.0 for unit in units]
    loadings = np.kron(np.eye(n_samples), parameters.loadings)
    of_locations = [
        np.kron(kernel, covariance) for kernel, covariance in zip(kernels, parameters.level_covariances, strict=True)
    ]
    of_offsets = [
        np.kron(kernel, np.diag(tau2)) for kernel, tau2 in zip(kernels, parameters.offset_variances, strict=True)
    ]
    of_scores = linalg.block_diag(*evidence.cell_covariance) + sum(of_locations)
    of_signal = loadings @ of_scores @ loadings.T + sum(of_offsets)
    covariance = of_signal + np.diag(1 / evidence.weight.ravel())
    precision = np.linalg.inv(covariance)
    pull = precision @ evidence.response.ravel()

    log_density = stats.multivariate_normal(cov=covariance).logpdf(evidence.response.ravel())
    assert posterior.log_evidence + np.log(evidence.weight / (2 * np.pi)).sum() / 2 == pytest.approx(log_density)
    np.testing.assert_allclose(posterior.mean.ravel(), of_scores @ loadings.T @ pull)
    error_variance = np.diag(of_signal - of_signal @ precision @ of_signal)
    np.testing.assert_allclose(posterior.eta_variance(0 * evidence.cell_covariance).ravel(), error_variance)

    squares = posterior.offset_evidence.of_levels
    for index, kernel in enumerate(kernels):
        offsets = posterior.offsets.of_levels(posterior.residual)[index]
        np.testing.assert_allclose(offsets.ravel(), of_offsets[index] @ pull)
        np.testing.assert_allclose(posterior.level_locations[index].ravel(), of_locations[index] @ loadings.T @ pull)
        # Twice the slope of the log density in each τ².
        slopes = [
            np.vdot(np.outer(pull, pull) - precision, np.kron(kernel, np.diag(one))) for one in np.eye(N_FEATURES)
        ]
        np.testing.assert_allclose(squares.observed[index] - squares.expected[index], slopes)
        curvature = (loadings.T @ precision @ loadings).reshape(n_samples, N_LATENT, n_samples, N_LATENT)
        np.testing.assert_allclose(posterior.level_curvatures[index], np.einsum("st,sktl->kl", kernel, curvature))
