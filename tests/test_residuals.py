"""Leave-one-out residuals of counts, where a count says much more about η than the other features do."""

import faults
import numpy as np
from scipy import stats

import mufactor as mf
from mufactor._model.families import Noise
from mufactor._model.families.counts import Poisson
from mufactor._model.problem import Modality
from mufactor._posterior.prediction import Prediction


def test_the_cdf_matches_dense_integration():
    rng, shape = np.random.default_rng(0), (200, 2)
    mean = rng.uniform(-1, 8, shape)
    values = rng.poisson(np.exp(mean)).astype(float)
    modality = Modality("X", slice(0, 2), Poisson(), np.zeros(2), np.ones(2), np.ones(2), np.ones(2, dtype=bool))
    # At a posterior's mean the gradient is no larger than the prior's pull.
    mean = np.where(values > 5, np.log(np.maximum(values, 1)) + 3 * rng.standard_normal(shape) / (values + 10), mean)
    variance = 1 / (np.exp(mean) * 1.02 + 10)
    cells, noise = np.arange(200), Noise(np.ones(2), np.ones(2))
    prediction = Prediction(modality, cells, 0 * cells, np.zeros(200), values, mean, variance, noise)
    (centre, spread), grid = prediction.left_out, np.linspace(-7, 7, 1501)[:, None, None]
    weights = stats.norm.pdf(grid) / stats.norm.pdf(grid).sum()
    expected = (weights * stats.poisson.cdf(values, np.exp(centre + np.sqrt(spread) * grid))).sum(axis=0)
    assert (prediction.leverage > 0.95).sum() > 50
    np.testing.assert_allclose(prediction.cdf(values)[1], expected, atol=0.005)


def test_residuals_of_large_counts_are_standard_normal():
    mdata = faults.clean(0, n_features=(12,), likelihood="poisson", mean_count=200, loading_sd=0.8)
    faults.fitted(mdata, {"likelihood": "poisson", "size_factor_key": "true_size_factor"})
    residuals = mf.get.residuals(mdata).to_numpy().ravel()
    assert np.abs(residuals).max() < 4.5
    assert stats.kstest(residuals, "norm").statistic < 0.02
