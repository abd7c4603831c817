"""How well the other modalities really predict each one, measured in cells that have it.

If the model is right, the scores inferred without a modality predict the full scores with slope one. With more
structure in the data than factors in the model they don't: a factor that one modality defines picks up small
loadings in the others, and is then extrapolated with false confidence. Imputation corrects for what is seen here.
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
PSEUDO_COUNT = 5


@dataclass(frozen=True)
class Transfer:
    """Corrections for imputation. Most are for cells that lack a modality, and vanish if the model holds."""

    shift: np.ndarray
    """For each modality, what to add to the scores as a function of `(1, scores)`: (modalities, 1 + L, L)."""
    extra_variance: np.ndarray
    """What to add to the variance of each feature's η."""
    level: np.ndarray
    """What to add to the η of each count feature, for its mean count to come out right."""
    fitting_variance: np.ndarray
    """What to add for any unobserved value of a continuous feature, since its slopes were fitted to the others."""

    @classmethod
    def measure(cls, posterior: Posterior, n_varying: int, weight: np.ndarray) -> Transfer:
        """Compare scores with and without each modality. `weight` is each feature's mean weight."""
        problem, parameters = posterior.problem, posterior.parameters
        shift, extra = np.zeros((len(problem.modalities), 1 + n_varying, n_varying)), np.zeros(problem.n_features)
        fitting = _fitting_variance(posterior)
        has_several = problem.observed.sum(axis=1, keepdims=True) > 1
        cells = top_up(np.arange(0), problem.observed & has_several, N_CELLS, rng=None)
        if len(cells) == 0:
            return cls(shift, extra, np.zeros_like(extra), fitting)
        loadings = parameters.loadings[:, :n_varying]
        rows = [linalg.RowProducts(loadings[m.features], 1 if m.is_exact else len(cells)) for m in problem.modalities]
        prior = np.linalg.inv(parameters.cell_covariance[:n_varying, :n_varying])
        gains, expected = posterior.total(partial(_gains, rows, prior), cells)
        gains, observed = np.concatenate(gains), problem.observed[cells]
        moves, widths = np.zeros_like(gains), np.zeros_like(extra)
        for index, modality in enumerate(problem.modalities):
            own, features = observed[:, index], modality.features
            if (n_cells := int(own.sum())) > 2 * (n_varying + 1):
                without = posterior.scores[cells[own], :n_varying] - gains[own, index]
                metric = (loadings[features].T * weight[features]) @ loadings[features]
                shift[index], covariance = _regress(without, gains[own, index], metric)
                found, implied = rows[index].forms(np.stack([covariance, expected[index] / n_cells]))
                extra[features] = np.maximum(found * (1 - np.sqrt(2 / n_cells)) - implied, 0)
                moves[own, index] = shift[index, 0] + without @ shift[index, 1:] - gains[own, index]
                widths[features] = implied + extra[features]
        level = np.zeros_like(extra)
        if any(modality.family.link is Link.LOG for modality in problem.modalities):
            totals = posterior.total(partial(_count_totals, cells, moves, loadings, widths), cells)
            level = np.subtract(*np.log(totals + PSEUDO_COUNT))
        return cls(shift, extra, level, fitting)


class Corrected:
    """Turns a prediction for one modality into corrected means, their predictive variances, and the observed values."""

    def __init__(self, transfer: Transfer, index: int, posterior: Posterior) -> None:
        lacking = ~posterior.problem.observed[:, index]
        shift, self.lacking, self.parameters = transfer.shift[index], lacking, posterior.parameters
        self.shifts = (shift[0] + posterior.scores[:, : len(shift[0])] @ shift[1:]) * lacking[:, None]
        self.extra, self.fitting = transfer.extra_variance, transfer.fitting_variance
        self.level = transfer.level
        self.design_variance = posterior.problem.design_variance

    def __call__(self, prediction: Prediction) -> tuple[np.ndarray, ...]:
        cells, features = prediction.cells, prediction.modality.features
        mean = prediction.mean + self.shifts[cells] @ self.parameters.loadings[features, : self.shifts.shape[1]].T
        variance = prediction.variance + self.lacking[cells, None] * self.extra[features] + self.fitting[features]
        mean += self.lacking[cells, None] * self.level[features]
        if self.design_variance is not None:
            variance += self.design_variance[cells] @ self.parameters.coefficients[features].T ** 2
        return *replace(prediction, mean=mean, variance=variance).expected(), prediction.raw_values


def _fitting_variance(posterior: Posterior) -> np.ndarray:
    """Allow for d slopes from n values: their prediction errs by about `ψ d / (n - d)`."""
    problem, n_slopes = posterior.problem, posterior.parameters.slopes.shape[1]
    counts = np.concatenate([modality.ranges.count for modality in problem.modalities if modality.ranges is not None])
    return problem.has_variance * posterior.parameters.dispersion * n_slopes / np.maximum(counts - n_slopes, 1)


def _gains(
    rows: list[linalg.RowProducts], prior: np.ndarray, predictions: list[Prediction]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Find how far each modality moves each cell's scores, and the summed covariance that the model gives that."""
    gradients, precisions = [], []
    for own, prediction in zip(rows, predictions, strict=True):
        gradient, weight = prediction.sites.gradient, prediction.sites.weight
        gradients.append(gradient @ own.rows)
        if prediction.modality.is_exact:
            precisions.append((weight[:, :1, None] > 0) * own.grams(1 / prediction.noise.dispersion[None]))
        else:
            precisions.append(own.grams(weight))
    total = prior + sum(precisions)
    without = np.linalg.inv(total - np.stack(precisions))
    gains = np.einsum("mnkl,mnl->nmk", without, np.stack(gradients))
    return [gains], (without - np.linalg.inv(total)).sum(axis=1)


def _count_totals(
    cells: np.ndarray, moves: np.ndarray, loadings: np.ndarray, widths: np.ndarray, predictions: list[Prediction]
) -> np.ndarray:
    """Sum the observed counts, and those imputed without their modality.

    The second overshoot where scores are skewed, since the mean of `exp(η)` rests on a Gaussian's upper tail.
    """
    totals, rows = np.zeros((2, len(loadings))), np.searchsorted(cells, predictions[0].cells)
    for index, own in enumerate(predictions):
        if own.modality.family.link is Link.LOG:
            features = own.modality.features
            mean, variance = own.mean + moves[rows, index] @ loadings[features].T, own.variance + widths[features]
            imputed = replace(own, mean=mean, variance=variance).expected()[0]
            totals[:, features] = np.sum([own.values, imputed], axis=1, where=~np.isnan(own.values))
    return totals


def _regress(scores: np.ndarray, gains: np.ndarray, metric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Predict the gains, with slopes that vanish unless they beat chance. Also return the errors' covariance."""
    design = np.column_stack([np.ones(len(scores)), scores])
    slopes, (n_cells, n_slopes) = (
        np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T @ gains),
        design.shape,
    )
    fitted = design @ slopes
    explained, left = np.vdot(fitted @ metric, fitted), np.vdot((gains - fitted) @ metric, gains - fitted)
    share = np.clip(explained / n_slopes / max(left / (n_cells - n_slopes), 1e-300) - 1, 0, 1)
    errors = gains - share * fitted
    return share * slopes, errors.T @ errors / (n_cells - 2 * share * n_slopes)
