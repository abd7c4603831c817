"""The features' covariance within samples, after their covariates, for the start of a fit."""

from __future__ import annotations

import numpy as np

from ..._model.problem import Problem
from ..._model.structure import Structure
from ..._util.grouping import constant_within, mean_by
from .scatter import Scatter


class WithinCovariance:
    """Multiplies by that covariance.

    A cell that lacks a modality counts as zero there, and each feature is scaled by its own number of cells. That
    understates the covariances between modalities that few cells share, but can't give a negative variance.
    """

    def __init__(self, scatter: Scatter, structure: Structure) -> None:
        groups = scatter.groups
        self.scatter = scatter
        self.varies = _varying_columns(scatter.problem, structure)
        """Which design columns vary within samples, among the cells of each modality that they act on."""
        self.coefficients = _within_coefficients(scatter, self.varies)
        """Of those columns, and zero for the others, (p, c)."""
        self.n_free = np.maximum(groups.n_free, 1)
        """Each feature's degrees of freedom."""
        squares = groups.squares - (self.coefficients * groups.design_cross).sum(axis=1)
        self.variance = np.maximum(squares / self.n_free, 1e-4)

        has_feature = groups.pattern_channels[:, groups.channel_of_feature]
        self._slopes_by_pattern = has_feature[:, :, None] * self.coefficients[:, groups.varying]

        # Groups of one sample differ in their means if they have different modalities.
        self._between_groups = groups.deviations.astype(np.float32)
        for channel in range(groups.channel_size.shape[1] if self.coefficients.any() else 0):
            features = groups.channel_of_feature == channel
            design = groups.design_of_channels[groups.partial, channel]
            self._between_groups[:, features] -= design @ self.coefficients[features].T
        self._between_groups *= np.sqrt(groups.size[groups.partial], dtype=np.float32)[:, None]

    def by_pattern(self, weights: np.ndarray) -> np.ndarray:
        """Sum the products of the cells' projections on `weights` (p, b), for each pattern: (patterns, b, b)."""
        slopes = self._slopes_by_pattern
        n_varying = slopes.shape[2]
        return self.scatter.products(weights, -slopes.mT @ weights).grams[:, n_varying:, n_varying:]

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


def _varying_columns(problem: Problem, structure: Structure) -> np.ndarray:
    hierarchy = problem.hierarchy
    varies = np.zeros((len(problem.modalities), problem.design.shape[1]), dtype=bool)
    for index, modality in enumerate(problem.modalities):
        cells = problem.observed[:, index]
        is_constant = constant_within(hierarchy.sample_of_cell[cells], problem.design[cells], hierarchy.n_samples)
        varies[index] = structure.slope_mask[modality.features.start, : len(is_constant)] & ~is_constant
    return varies


def _within_coefficients(scatter: Scatter, varies: np.ndarray) -> np.ndarray:
    """Regress each feature on its covariates, within samples."""
    problem = scatter.problem
    hierarchy = problem.hierarchy
    coefficients = np.zeros(scatter.groups.design_cross.shape)
    for index in np.flatnonzero(varies.any(axis=1)):
        features = problem.modalities[index].features
        cells = problem.observed[:, index]
        columns = np.flatnonzero(varies[index])
        samples = hierarchy.sample_of_cell[cells]
        design = problem.design[np.ix_(cells, columns)]
        design -= mean_by(samples, design, hierarchy.n_samples)[samples]
        gram = design.T @ design + 1e-6 * len(design) * np.eye(len(columns))
        cross = scatter.groups.design_cross[features, columns]
        coefficients[features, columns] = np.linalg.solve(gram, cross.T).T
    return coefficients
