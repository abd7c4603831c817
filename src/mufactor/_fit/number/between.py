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
    if len(samples) <= FEWEST_CONTRASTS or len(features) <= within.loadings.shape[1] + FEWEST_CONTRASTS:
        return found

    sd = np.sqrt(within.noise[features])
    means = regress_means(covariance, structure)[1][np.ix_(samples, features)] / sd
    sizes = problem.hierarchy.sample_sizes[samples].astype(float)
    units = [np.unique(level.unit_of_sample[samples], return_inverse=True)[1] for level in problem.hierarchy.levels]
    for parent in parents_of(units):
        parent_means = mean_by(parent, means, parent.max() + 1)
        rows = np.argsort(-sizes[: len(parent)], kind="stable")[:MOST_UNITS]
        known = np.hstack([within.loadings, found])[features] / sd[:, None]
        deviations = (means - parent_means[parent])[rows]
        of_level = _of_level(deviations, known, covariance.n_free.mean(), most)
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
    along = deviations @ axes
    residuals = deviations - along @ axes.T
    variance = np.maximum((residuals**2).mean(axis=0), 1e-12)
    residuals /= np.sqrt(variance)

    # An error of the known loadings shows in each unit in proportion to its scores.
    scores = deviations @ np.linalg.pinv(known).T
    leak = scores @ scores.T / (n_cells * np.median(variance))
    row_variance = np.maximum(np.median(residuals**2, axis=1), 1e-12)
    row_covariance = np.diag(row_variance / row_variance.mean()) + leak
    row_covariance += 1e-3 * np.eye(len(leak))
    whitened = np.linalg.solve(linalg.root(row_covariance), residuals)

    squares, mixes = np.linalg.eigh(whitened @ whitened.T)
    n_contrasts = int(np.count_nonzero(squares > 1e-4 * squares.mean()))
    if n_contrasts < FEWEST_CONTRASTS:
        return np.zeros((len(known), 0))
    leading = mixes[:, ::-1][:, : min(most, n_contrasts // 2, len(known) // 3)]
    loadings = whitened.T @ leading / np.sqrt(n_contrasts)
    total = (whitened**2).sum(axis=0) / n_contrasts
    unique = np.maximum(total - (loadings**2).sum(axis=1), 1e-4 * total + 1e-12)
    strong = split_between(loadings, unique, n_contrasts).strong
    return loadings @ strong * np.sqrt(variance / np.maximum(total, 1e-12))[:, None]
