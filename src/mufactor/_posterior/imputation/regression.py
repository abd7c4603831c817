"""Ridge regression of some features on all others, in the form that suits few cells.

In a small cohort a factor model has to choose between missing weak structure and overfitting. This predictor doesn't.
Shapes are in n cells, S sources and T targets. Values are standardised, and NaN where not observed.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._util.subsample import pick

TUNED_TARGETS = 24
FIRST_WEIGHT = 0.4
WEIGHT_STEPS = 4.0, 4.0, 2.0
"""Each modality's weight is tried at these multiples and fractions, in turn."""


class Regression(NamedTuple):
    """A target's prediction is `(1 + sources @ weighted_sources.T) @ duals`, where its own source is unobserved."""

    weights: np.ndarray
    """Of each source."""
    weighted_sources: np.ndarray
    """(n, S)."""
    inverse: np.ndarray
    """Of the kernel plus the identity, (n, n)."""
    duals: np.ndarray
    """(n, T)."""
    left_out: np.ndarray
    """Each training value as the other cells predict it, (n, T)."""

    @classmethod
    def learn(
        cls, targets: np.ndarray, sources: np.ndarray, modality: np.ndarray, own_source: np.ndarray
    ) -> Regression:
        """Weigh each source's `modality` by how well cells that are left out are predicted.

        `own_source` is each target's column among the sources, or -1.
        """
        sources = np.nan_to_num(sources)
        _, modality, n_sources = np.unique(modality, return_inverse=True, return_counts=True)
        n_modalities = len(n_sources)
        kernels = np.stack([part @ part.T for part in np.hsplit(sources, np.cumsum(n_sources)[:-1])])

        def inverse_with(weights: np.ndarray) -> np.ndarray:
            return np.linalg.inv(1 + np.tensordot(weights, kernels, axes=1) + np.eye(len(sources)))

        def solve(weights: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            own_weights = np.where(own_source >= 0, weights[modality[own_source]], 0)
            return _solve(inverse_with(weights), own_weights[columns], targets[:, columns])

        def error_with(weights: np.ndarray) -> float:
            return np.nansum((solve(weights, tuned)[1] - targets[:, tuned]) ** 2)

        every_target = np.arange(targets.shape[1])
        tuned = pick(every_target, TUNED_TARGETS, rng=None)
        weights = FIRST_WEIGHT / n_sources
        least_error = error_with(weights)
        for step in WEIGHT_STEPS:
            for each in range(n_modalities):
                for factor in (step, 1 / step):
                    tried = weights * np.where(np.arange(n_modalities) == each, factor, 1)
                    error = error_with(tried)
                    if error < least_error:
                        weights = tried
                        least_error = error
                        break
        return cls(weights[modality], sources * weights[modality], inverse_with(weights), *solve(weights, every_target))

    def predict(self, sources: np.ndarray) -> np.ndarray:
        return (1 + np.nan_to_num(sources) @ self.weighted_sources.T) @ self.duals

    def relative_variance(self, sources: np.ndarray) -> np.ndarray:
        """Compare the variance of each cell's errors with that of a typical training cell's. Unlike cells have more."""
        sources = np.nan_to_num(sources)
        similarity = 1 + sources @ self.weighted_sources.T
        variance = 2 + sources**2 @ self.weights - (similarity @ self.inverse * similarity).sum(axis=1)
        return variance / np.mean(1 / np.diag(self.inverse))


def _solve(inverse: np.ndarray, own_weight: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each target's duals and left-out predictions, from one inverse. The kernel holds `own_weight × y y'`."""
    filled = np.nan_to_num(targets)
    duals = inverse @ filled
    diagonals = np.tile(np.diag(inverse)[:, None], targets.shape[1])
    for target in np.flatnonzero(np.isnan(targets).any(axis=0)):
        # Leave out the cells that lack it.
        gaps = np.isnan(targets[:, target])
        removed = np.linalg.solve(inverse[np.ix_(gaps, gaps)], inverse[gaps])
        duals[:, target] -= duals[gaps, target] @ removed
        diagonals[:, target] -= (inverse[gaps] * removed).sum(axis=0)

    # Take the target's own values out of the kernel, by Sherman and Morrison's formula.
    stretch = 1 / (1 - own_weight * (filled * duals).sum(axis=0))
    diagonals += own_weight * stretch * duals**2
    duals *= stretch
    return duals, targets - duals / np.maximum(diagonals, 1e-12)
