"""Factors that vary between donors or samples, and too little within them to show there."""

from __future__ import annotations

import numpy as np

from ..._model.structure import Structure
from ..._util import linalg
from ..._util.grouping import mean_by
from ..exact.between import parents_of, regress_means
from ..exact.covariance import WithinCovariance
from .edge import Split, split_at_edge
from .within import Found

FEWEST_CONTRASTS = 4
CAUTION = 1.2
"""Real units differ in how large their offsets are, which widens the spectrum of the noise."""
LEAST_ROW_VARIANCE = 0.05
"""As a share of the units' mean."""
MOST_UNITS = 500
"""Of more, only the largest are looked at."""


def find_between(covariance: WithinCovariance, structure: Structure, within: Found, most: int) -> np.ndarray:
    """Find their loadings in what the factors `within` leave of the samples' means, for scores of variance one."""
    problem = covariance.scatter.problem
    groups = covariance.scatter.groups
    found = np.zeros((problem.n_features, 0))
    # A unit that lacks a modality would stand out for that alone.
    samples = problem.measured_samples
    features = np.flatnonzero((groups.feature_size[samples] > 0).all(axis=0))
    n_spare_features = len(features) - within.loadings.shape[1]
    if not most or min(len(samples), n_spare_features) <= FEWEST_CONTRASTS:
        return found

    sd = np.sqrt(within.noise[features])
    means = regress_means(covariance, structure)[1][np.ix_(samples, features)] / sd
    sizes = problem.hierarchy.sample_sizes[samples].astype(float)
    units = [np.unique(level.unit_of_sample[samples], return_inverse=True)[1] for level in problem.hierarchy.levels]
    for level, parent in zip(problem.hierarchy.levels[::-1], parents_of(units), strict=True):
        parent_means = mean_by(parent, means, parent.max() + 1)
        rows = np.argsort(-sizes[: len(parent)], kind="stable")[:MOST_UNITS]
        known = np.hstack([within.loadings, found])[features] / sd[:, None]
        deviations = (means - parent_means[parent])[rows]
        # The donor factors that were asked for take the strongest.
        asked = structure.factors_of_level(level)
        n_asked = asked.stop - asked.start
        of_level = _of_level(deviations, known, covariance.n_free.mean(), most + n_asked)[:, n_asked:]
        padded = np.zeros((problem.n_features, of_level.shape[1]))
        padded[features] = sd[:, None] * of_level
        found = np.hstack([found, padded])
        means = parent_means
        sizes = np.bincount(parent, sizes)
    return found


def split_between(loadings: np.ndarray, unique: np.ndarray, n_contrasts: int) -> Split:
    """Split loadings for scores of variance one between units, whose means have the noise `unique`."""
    if n_contrasts < FEWEST_CONTRASTS:
        return Split(np.zeros((loadings.shape[1], 0)), np.eye(loadings.shape[1]))
    return split_at_edge(loadings, unique, np.full(len(unique), n_contrasts), CAUTION)


def _of_level(deviations: np.ndarray, known: np.ndarray, n_cells: float, most: int) -> np.ndarray:
    """Take the units' deviations (units, p) and the `known` loadings, both in units of the cells' noise."""
    axes = np.linalg.qr(known)[0]
    residuals = deviations - deviations @ axes @ axes.T
    # An error of the known loadings shows in each unit in proportion to its scores.
    scores = deviations @ np.linalg.pinv(known).T
    leak = scores @ scores.T / n_cells

    # Each unit is scaled by its own noise, which is what the factors that are taken so far leave.
    left = residuals
    leverage = np.zeros(len(residuals))
    n_taken = 0
    while True:
        variance = np.maximum((left**2).mean(axis=0), 1e-12)
        row_variance = np.median(left**2 / variance, axis=1) / np.maximum(1 - leverage, LEAST_ROW_VARIANCE)
        row_variance = np.maximum(row_variance / max(row_variance.mean(), 1e-12), LEAST_ROW_VARIANCE)
        root = linalg.root(np.diag(row_variance) + leak / np.median(variance))
        whitened = np.linalg.solve(root, residuals)
        strong_scores = _strong_scores(whitened, variance, most)
        if strong_scores.shape[1] <= n_taken:
            break
        n_taken = min(strong_scores.shape[1], 2 * n_taken + 1)
        taken = strong_scores[:, :n_taken]
        left = root @ (whitened - taken @ (taken.T @ whitened))
        leverage = (taken**2).sum(axis=1)
    return residuals.T @ np.linalg.qr(root @ strong_scores)[0] / np.sqrt(len(residuals))


def _strong_scores(values: np.ndarray, noise: np.ndarray, most: int) -> np.ndarray:
    """Find the factors of `values` (units, p), as orthonormal scores. `noise` roughly weights the features."""
    scaled = values / np.sqrt(noise)
    squares, scores = np.linalg.eigh(scaled @ scaled.T)
    n_contrasts = max(int(np.count_nonzero(squares > 1e-4 * np.median(squares) + 1e-10 * squares.max())), 1)
    leading = scores[:, ::-1][:, : min(most, n_contrasts // 2, len(noise) // 3)]
    loadings = scaled.T @ leading / np.sqrt(n_contrasts)
    total = (scaled**2).sum(axis=0) / n_contrasts
    unique = np.maximum(total - (loadings**2).sum(axis=1), 1e-6 * total + 1e-12)
    return leading @ split_between(loadings, unique, n_contrasts).strong
