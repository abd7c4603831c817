"""The features' covariance within samples, after their covariates, for the start of a fit."""

from __future__ import annotations

import numpy as np

from ..._model.structure import Structure
from ..._util.grouping import mean_by
from .scatter import Scatter


class WithinCovariance:
    """Multiplies by that covariance.

    A cell that lacks a modality counts as zero there, and each feature is scaled by its own number of cells. That
    understates the covariances between modalities that few cells share, but can't give a negative variance.
    """

    def __init__(self, scatter: Scatter, structure: Structure) -> None:
        groups = scatter.groups
        self.scatter = scatter
        self.coefficients = _within_coefficients(scatter, structure)
        """(p, c)."""
        self.n_free = np.maximum(np.maximum(groups.feature_size - 1, 0).sum(axis=0), 1)
        """Each feature's degrees of freedom."""
        squares = groups.squares - (self.coefficients * groups.design_cross).sum(axis=1)
        self.variance = np.maximum(squares / self.n_free, 1e-4)

        has_feature = groups.pattern_channels[:, groups.channel_of_feature]
        self._slopes_by_pattern = has_feature[:, :, None] * self.coefficients[:, groups.varying]

        # Groups of one sample differ in their means if they have different modalities.
        self._between_groups = np.zeros((0, len(squares)))
        if len(groups.size) > len(groups.channel_size):
            deviations = groups.deviations.copy()
            for channel, has_channel in enumerate(groups.pattern_channels[groups.pattern].T):
                features = groups.channel_of_feature == channel
                design = (groups.design - groups.channel_design[groups.sample, channel]) * has_channel[:, None]
                deviations[:, features] -= design @ self.coefficients[features].T
            self._between_groups = (deviations * np.sqrt(groups.size)[:, None]).astype(np.float32)

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply (p, b) vectors, in their own precision."""
        scale = (1 / np.sqrt(self.n_free)).astype(vectors.dtype)[:, None]
        weights = vectors * scale
        slopes = self._slopes_by_pattern
        n_varying = slopes.shape[2]
        product, grams = self.scatter.products(weights, -slopes.mT @ weights)
        if n_varying:
            product -= np.tensordot(slopes, grams[:, :n_varying, n_varying:], axes=([0, 2], [0, 1]))
        if len(self._between_groups):
            product += self._between_groups.T @ (self._between_groups @ weights)
        product *= scale
        return product.astype(vectors.dtype, copy=False)


def _within_coefficients(scatter: Scatter, structure: Structure) -> np.ndarray:
    """Regress each feature on its covariates, within samples."""
    problem, hierarchy = scatter.problem, scatter.problem.hierarchy
    coefficients = np.zeros(scatter.groups.design_cross.shape)
    for modality, observed in zip(problem.modalities, problem.observed.T, strict=True):
        columns = np.flatnonzero(structure.slope_mask[modality.features.start, : coefficients.shape[1]])[1:]
        design, samples = problem.design[:, columns][observed], hierarchy.sample_of_cell[observed]
        design = design - mean_by(samples, design, hierarchy.n_samples)[samples]
        gram = design.T @ design + 1e-6 * len(design) * np.eye(len(columns))
        cross = scatter.groups.design_cross[modality.features, columns]
        coefficients[modality.features, columns] = np.linalg.solve(gram, cross.T).T
    return coefficients
