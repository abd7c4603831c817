"""How well the other modalities really predict each one, measured in cells that have it.

If the model is right, the scores inferred without a modality predict the full scores with slope one. With more
structure in the data than factors in the model they don't: a factor that one modality defines picks up small
loadings in the others, and is then extrapolated with false confidence. Imputation corrects for what is seen here.

A modality's *gain* is how far it moves a cell's scores. L counts the latent columns that vary from cell to cell.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from .._model.families import Link
from .._util import linalg
from .._util.subsample import top_up
from .cells import Posterior
from .prediction import Prediction

N_CELLS = 1000
"""How many cells of each modality are compared."""
PSEUDO_COUNT = 5
"""Keeps the level of a rarely seen gene near zero."""


@dataclass(frozen=True)
class Transfer:
    """Corrections for imputation. Most are for cells that lack a modality, and vanish if the model holds."""

    shift: np.ndarray
    """For each modality, what to add to the scores as a function of `(1, scores)`: (modalities, 1 + L, L)."""
    extra_variance: np.ndarray
    """What to add to the variance of each feature's η, (p,)."""
    level: np.ndarray
    """What to add to the η of each count feature, for its mean count to come out right, (p,)."""
    fitting_variance: np.ndarray
    """What to add for any unobserved value of a continuous feature, since its slopes were fitted to the others."""

    @classmethod
    def measure(cls, posterior: Posterior, n_varying: int, weight: np.ndarray) -> Transfer:
        """Compare scores with and without each modality. `weight` is each feature's mean weight."""
        problem = posterior.problem
        shift = np.zeros((len(problem.modalities), 1 + n_varying, n_varying))
        extra_variance = np.zeros(problem.n_features)
        level = np.zeros(problem.n_features)
        fitting_variance = _fitting_variance(posterior)
        has_several = problem.observed.sum(axis=1, keepdims=True) > 1
        cells = top_up(np.arange(0), problem.observed & has_several, N_CELLS, rng=None)
        if len(cells) == 0:
            return cls(shift, extra_variance, level, fitting_variance)

        loadings = posterior.parameters.loadings[:, :n_varying]
        products = [
            linalg.RowProducts(loadings[modality.features], n_uses=1 if modality.is_exact else len(cells))
            for modality in problem.modalities
        ]
        prior_precision = np.linalg.inv(posterior.parameters.cell_covariance[:n_varying, :n_varying])
        gains_of_tiles, implied_covariance = posterior.total(partial(_gains, products, prior_precision), cells)
        gains = np.concatenate(gains_of_tiles)

        # How imputing a modality would change these cells' scores, and the variance of their η.
        score_changes = np.zeros_like(gains)
        variance_changes = np.zeros(problem.n_features)
        for index, modality in enumerate(problem.modalities):
            has_modality = problem.observed[cells, index]
            n_cells = int(has_modality.sum())
            if n_cells <= 2 * (n_varying + 1):
                continue
            features = modality.features
            gain = gains[has_modality, index]
            scores_without = posterior.scores[cells[has_modality], :n_varying] - gain
            metric = (loadings[features].T * weight[features]) @ loadings[features]
            shift[index], error_covariance = _regress(scores_without, gain, metric)

            found, implied = products[index].forms(np.stack([error_covariance, implied_covariance[index] / n_cells]))
            # Only an excess of more than one standard error counts.
            extra_variance[features] = np.maximum(found * (1 - np.sqrt(2 / n_cells)) - implied, 0)
            score_changes[has_modality, index] = _shifts(shift[index], scores_without) - gain
            variance_changes[features] = implied + extra_variance[features]

        if any(modality.family.link is Link.LOG for modality in problem.modalities):
            work = partial(_count_totals, cells, score_changes, loadings, variance_changes)
            observed, imputed = posterior.total(work, cells)
            level = np.log(observed + PSEUDO_COUNT) - np.log(imputed + PSEUDO_COUNT)
        return cls(shift, extra_variance, level, fitting_variance)


class Corrected:
    """Turns a prediction for one modality into corrected means, their predictive variances, and the observed values."""

    def __init__(self, transfer: Transfer, posterior: Posterior) -> None:
        n_varying = transfer.shift.shape[2]
        self.transfer = transfer
        self.loadings = posterior.parameters.loadings[:, :n_varying]
        self.coefficients = posterior.parameters.coefficients
        self.design_variance = posterior.problem.design_variance
        self.observed = posterior.problem.observed
        self.modality_of_feature = posterior.problem.modality_of_feature
        self.scores = posterior.scores[:, :n_varying]

    def __call__(self, prediction: Prediction) -> tuple[np.ndarray, ...]:
        cells = prediction.cells
        features = prediction.modality.features
        index = self.modality_of_feature[features.start]
        lacking = ~self.observed[cells, index, None]
        shifts = lacking * _shifts(self.transfer.shift[index], self.scores[cells])

        eta_mean = prediction.mean + shifts @ self.loadings[features].T
        eta_mean += lacking * self.transfer.level[features]
        eta_variance = prediction.variance + lacking * self.transfer.extra_variance[features]
        eta_variance += self.transfer.fitting_variance[features]
        if self.design_variance is not None:
            eta_variance += self.design_variance[cells] @ self.coefficients[features].T ** 2

        mean, variance = replace(prediction, mean=eta_mean, variance=eta_variance).expected()
        return mean, variance, prediction.raw_values


def _shifts(shift: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Apply one modality's intercept and slopes (1 + L, L) to scores (cells, L)."""
    return shift[0] + scores @ shift[1:]


def _fitting_variance(posterior: Posterior) -> np.ndarray:
    """Allow for d slopes from n values: their prediction errs by about `ψ d / (n - d)`."""
    problem = posterior.problem
    n_slopes = posterior.parameters.slopes.shape[1]
    n_values = np.concatenate([modality.ranges.count for modality in problem.modalities if modality.ranges is not None])
    psi = np.where(problem.has_variance, posterior.parameters.dispersion, 0)
    return psi * n_slopes / np.maximum(n_values - n_slopes, 1)


def _gains(
    products: list[linalg.RowProducts], prior_precision: np.ndarray, predictions: list[Prediction]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Find the gains (cells, modalities, L), and the summed covariance that the model gives them (modalities, L, L)."""
    gradients = []
    precisions = []
    for loadings, prediction in zip(products, predictions, strict=True):
        sites = prediction.sites
        gradients.append(sites.gradient @ loadings.rows)
        if prediction.modality.is_exact:
            # All cells that have such a modality have the same weights.
            has_modality = sites.weight[:, 0] > 0
            precisions.append(has_modality[:, None, None] * loadings.grams(1 / prediction.noise.dispersion[None]))
        else:
            precisions.append(loadings.grams(sites.weight))
    precision = prior_precision + sum(precisions)
    covariance_without = np.linalg.inv(precision - np.stack(precisions))
    gains = np.einsum("mnkl,mnl->nmk", covariance_without, np.stack(gradients))
    return [gains], (covariance_without - np.linalg.inv(precision)).sum(axis=1)


def _count_totals(
    cells: np.ndarray,
    score_changes: np.ndarray,
    loadings: np.ndarray,
    variance_changes: np.ndarray,
    predictions: list[Prediction],
) -> tuple[np.ndarray, np.ndarray]:
    """Sum each feature's observed counts, and those imputed without its modality.

    The second overshoot where scores are skewed, since the mean of `exp(η)` rests on a Gaussian's upper tail.
    """
    observed_total = np.zeros(len(loadings))
    imputed_total = np.zeros(len(loadings))
    rows = np.searchsorted(cells, predictions[0].cells)
    for index, prediction in enumerate(predictions):
        if prediction.modality.family.link is not Link.LOG:
            continue
        features = prediction.modality.features
        mean = prediction.mean + score_changes[rows, index] @ loadings[features].T
        variance = prediction.variance + variance_changes[features]
        imputed, _ = replace(prediction, mean=mean, variance=variance).expected()
        seen = ~np.isnan(prediction.values)
        observed_total[features] = prediction.values.sum(axis=0, where=seen)
        imputed_total[features] = imputed.sum(axis=0, where=seen)
    return observed_total, imputed_total


def _regress(scores: np.ndarray, gains: np.ndarray, metric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Predict the gains, with slopes (1 + L, L) that vanish unless they beat chance. Also give the errors' covariance.

    `metric` (L, L) says how much an error in the scores matters to the modality.
    """
    design = np.column_stack([np.ones(len(scores)), scores])
    n_cells, n_slopes = design.shape
    slopes = np.linalg.solve(design.T @ design + np.eye(n_slopes), design.T @ gains)
    fitted = design @ slopes
    residuals = gains - fitted

    explained = np.vdot(fitted @ metric, fitted) / n_slopes
    unexplained = np.vdot(residuals @ metric, residuals) / (n_cells - n_slopes)
    f_ratio = explained / max(unexplained, 1e-300)
    share = np.clip(f_ratio - 1, 0, 1)

    errors = gains - share * fitted
    return share * slopes, errors.T @ errors / (n_cells - 2 * share * n_slopes)
