"""The model's predictions, with calibrated scores and shrunk loadings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._model.families import Link
from ..._util.grouping import each_pattern
from ..calibration import Anchors, Calibration
from ..cells import Posterior
from ..prediction import Prediction

PSEUDO_COUNT = 5
"""Keeps the level of a rarely seen gene near zero."""


class ShiftsOfFormat1(NamedTuple):
    """What a fit from format 1 has in place of a calibration, for the cells that lack each modality."""

    scores: np.ndarray
    """As a function of `(1, scores)`: (modalities, 1 + V, V)."""
    variance: np.ndarray
    """Of each feature's η, (p,)."""


@dataclass(frozen=True)
class Transfer:
    """What imputation adds to each feature's η and its variance, (p,)."""

    level: np.ndarray
    """In cells that lack a modality of counts, for the mean count to come out right."""
    fitting_variance: np.ndarray
    """For any unobserved value of a continuous feature, since its slopes were fitted to the others."""
    shifts: ShiftsOfFormat1 | None = None

    @classmethod
    def measure(cls, posterior: Posterior, calibration: Calibration | None) -> Transfer:
        """Impute the counts of cells that have them, and compare."""
        problem = posterior.problem
        nothing = np.zeros(problem.n_features)
        if calibration is None:
            return cls(nothing, nothing)
        transfer = cls(nothing, _fitting_variance(posterior))
        cells = Anchors.choose(problem.observed)
        if len(cells) == 0 or not any(modality.family.link is Link.LOG for modality in problem.modalities):
            return transfer
        loadings = posterior.parameters.loadings[:, : calibration.information.structure.n_factors]
        work = partial(_count_totals, Corrector(posterior, transfer, calibration, loadings))
        observed, imputed = posterior.total(work, cells)
        return replace(transfer, level=np.log(observed + PSEUDO_COUNT) - np.log(imputed + PSEUDO_COUNT))


class Tile(NamedTuple):
    """Some cells, as the model sees them."""

    predictions: list[Prediction]
    scores: np.ndarray
    """(cells, L)."""
    observed: np.ndarray
    """(cells, modalities)."""


class Corrector:
    """Corrects the predictions of one posterior's tiles. `loadings` are the factors', as they should predict."""

    def __init__(
        self, posterior: Posterior, transfer: Transfer, calibration: Calibration | None, loadings: np.ndarray
    ) -> None:
        self.transfer = transfer
        self.calibration = calibration
        self.loadings = loadings
        self.parameters = posterior.parameters
        self.design_variance = posterior.problem.design_variance
        self.observed = posterior.problem.observed
        self.scores = posterior.scores
        self.locations = posterior.shared.donors.location

    def tile(self, predictions: list[Prediction]) -> Tile:
        cells = predictions[0].cells
        return Tile(predictions, self.scores[cells], self.observed[cells])

    def hiding(self, tile: Tile, index: int) -> Tile:
        """Find how the model would see these cells without one modality. Its values stay in its prediction."""
        assert self.calibration is not None
        information = self.calibration.information
        loadings = self.parameters.loadings[:, : information.structure.n_varying]
        hidden = tile.predictions[index]
        hidden_loadings = loadings[hidden.modality.features]
        observed = tile.observed.copy()
        observed[:, index] = False

        gains = hidden.sites.gradient @ hidden_loadings
        variance = hidden.variance.copy()
        for modalities, cells in each_pattern(tile.observed):
            others = observed[cells][0]
            gains[cells] = gains[cells] @ information.covariance_without_echo(others)
            lost = information.model_covariance(others) - information.model_covariance(modalities)
            variance[cells] += (hidden_loadings @ lost * hidden_loadings).sum(axis=1)

        predictions = [
            replace(each, mean=each.mean - gains @ loadings[each.modality.features].T) for each in tile.predictions
        ]
        predictions[index] = replace(predictions[index], variance=variance)
        scores = tile.scores.copy()
        scores[:, : gains.shape[1]] -= gains
        return Tile(predictions, scores, observed)

    def expected(self, tile: Tile, index: int, *, left_out: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Find the mean and variance of one modality's values, in the data's units: (cells, features)."""
        prediction = tile.predictions[index]
        features = prediction.modality.features
        lacking = ~tile.observed[:, index, None]
        mean, variance = prediction.left_out if left_out else (prediction.mean, prediction.variance)
        mean = mean + lacking * self.transfer.level[features]
        variance = variance + self.transfer.fitting_variance[features]
        if self.design_variance is not None:
            variance += self.design_variance[prediction.cells] @ self.parameters.coefficients[features].T ** 2

        if self.calibration is not None:
            loadings = self.loadings[features]
            factors = slice(loadings.shape[1])
            scores = tile.scores[:, factors]
            # A sample's offsets were fitted beside the unshrunk loadings, so its mean stays as it is.
            centres = self.locations[prediction.samples, factors]
            mean += (self.calibration.scores(scores, tile.observed) - centres) @ loadings.T
            mean -= (scores - centres) @ self.parameters.loadings[features, factors].T
            for modalities, cells in each_pattern(tile.observed):
                variance[cells] += self.calibration.correction(modalities).added_variance_of(loadings)
        if self.transfer.shifts is not None:
            intercept, slopes = np.vsplit(self.transfer.shifts.scores[index], [1])
            varying = slice(len(slopes))
            shifts = intercept + tile.scores[:, varying] @ slopes
            mean += lacking * shifts @ self.parameters.loadings[features, varying].T
            variance += lacking * self.transfer.shifts.variance[features]
        return replace(prediction, mean=mean, variance=variance).expected()


def _fitting_variance(posterior: Posterior) -> np.ndarray:
    """Allow for d slopes from n values: their prediction errs by about `ψ d / (n - d)`."""
    problem = posterior.problem
    n_slopes = posterior.parameters.slopes.shape[1]
    psi = np.where(problem.has_variance, posterior.parameters.dispersion, 0)
    return psi * n_slopes / np.maximum(problem.n_values - n_slopes, 1)


def _count_totals(corrector: Corrector, predictions: list[Prediction]) -> tuple[np.ndarray, np.ndarray]:
    """Sum each feature's observed counts, and those imputed without its modality.

    The second overshoot where scores are skewed, since the mean of `exp(η)` rests on a Gaussian's upper tail.
    """
    observed_total = np.zeros(len(corrector.loadings))
    imputed_total = np.zeros_like(observed_total)
    tile = corrector.tile(predictions)
    for index, prediction in enumerate(predictions):
        if prediction.modality.family.link is Link.LOG:
            imputed, _ = corrector.expected(corrector.hiding(tile, index), index)
            seen = ~np.isnan(prediction.values)
            observed_total[prediction.modality.features] = prediction.values.sum(axis=0, where=seen)
            imputed_total[prediction.modality.features] = imputed.sum(axis=0, where=seen)
    return observed_total, imputed_total
