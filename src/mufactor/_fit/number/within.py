"""The factors that the cells' covariance within samples shows, found by its products alone.

Each channel is searched apart: in one matrix, a factor would show twice if some cells lack one of its modalities.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.linalg

from ..exact.covariance import WithinCovariance
from ..exact.within import LEAST_PSI, LEAST_SIGNAL, Covariance, Eigenvectors, PsiSearch
from .cells import Screened, screen
from .edge import is_new, noise_limit, split_at_edge, split_by_modality

FIRST_WIDTH = 16
SPARE_VECTORS = 6
MOST_STEPS = 40
RISES_TO_COME = 4
"""The search ends when the next eigenvalue would stay below the limit after this many more rises like its last."""
ALLOWED_ERROR = 0.025
"""Of an eigenvalue, as a share of its excess over the limit."""
FINEST_ERROR = 0.0025
COARSEST_ERROR = 0.25
"""Both are shares of the limit's excess over one."""
SETTLED_PSI = 0.1
"""In nats for each feature."""
FEW_FEATURES = 200
"""The covariance of so few is formed whole, by one product."""
JOINING_STEPS = 25


class Found(NamedTuple):
    """Loadings on the standardised features, and the variance that they leave."""

    shared: np.ndarray
    """(p, any)."""
    own: np.ndarray
    """Of factors that are above the noise only if one modality is looked at alone. They are zero in the others."""
    noise: np.ndarray

    @property
    def loadings(self) -> np.ndarray:
        return np.hstack([self.shared, self.own])


def search_channels(covariance: WithinCovariance, most: int, robust: bool) -> list[Screened]:
    """Find up to `most` factors that are above the noise of each channel. If `robust`, outlying cells don't count."""
    groups = covariance.scatter.groups
    of_channels = []
    for channel in range(groups.channel_size.shape[1]):
        candidates = _Part(covariance, np.flatnonzero(groups.channel_of_feature == channel)).search(most)
        of_channels.append(screen(covariance, channel, candidates, _left(covariance, candidates), robust))
    return of_channels


def gather(covariance: WithinCovariance, of_channels: list[np.ndarray], most: int) -> Found:
    """Merge the channels' loadings, and add those of small modalities' own factors."""
    problem = covariance.scatter.problem
    groups = covariance.scatter.groups
    own = [np.zeros((problem.n_features, 0))]
    for channel, shared in enumerate(of_channels):
        features = np.flatnonzero(groups.channel_of_feature == channel)
        modalities = np.flatnonzero(groups.channel_of_modality == channel)
        for index in modalities if shared.shape[1] < most else []:
            span = problem.modalities[index].features
            # A larger modality's edge is nearly that of its channel.
            if span.stop - span.start <= len(features) / 2:
                candidates = _Part(covariance, np.r_[span], shared).search(most - shared.shape[1])
                own.append(candidates[:, is_new(candidates[span], shared, _left(covariance, shared), span)])

    noise = _left(covariance, np.hstack([*of_channels, *own]))
    shared = of_channels[0] if len(of_channels) == 1 else _joined(covariance, of_channels, noise)
    return Found(shared, np.hstack(own), noise)


def _left(covariance: Covariance, loadings: np.ndarray) -> np.ndarray:
    return np.maximum(covariance.variance - (loadings**2).sum(axis=1), LEAST_PSI * covariance.variance)


class _Part:
    """The covariance of some features, less what factors with the loadings `taken` explain."""

    def __init__(self, whole: WithinCovariance, features: np.ndarray, taken: np.ndarray | None = None) -> None:
        self.whole = whole
        self.features = features
        taken = np.zeros((len(whole.variance), 0)) if taken is None else taken
        self.taken = taken[features]
        self.variance = _left(whole, taken)[features]
        self.n_free = np.maximum(whole.n_free[features] - taken.shape[1], 1)
        self.matrix = self._product(np.eye(len(features))) if len(features) <= FEW_FEATURES else None

    def times(self, vectors: np.ndarray) -> np.ndarray:
        product = self._product(vectors) if self.matrix is None else self.matrix @ vectors
        return product.astype(vectors.dtype, copy=False)

    def search(self, most: int) -> np.ndarray:
        """Find the loadings of the factors above the noise, with zeros for the other features."""
        loadings = _search(self, most)
        strong = split_at_edge(loadings, _left(self, loadings), self.n_free).strong
        return self._padded(loadings @ strong[:, :most])

    def _product(self, vectors: np.ndarray) -> np.ndarray:
        return self.whole.times(self._padded(vectors))[self.features] - self.taken @ (self.taken.T @ vectors)

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(self.whole.variance), rows.shape[1]), rows.dtype)
        padded[self.features] = rows
        return padded


def _search(covariance: Covariance, most: int) -> np.ndarray:
    """Alternate steps for the eigenvectors and for ψ, with as many factors as are above the edge so far."""
    n_features = len(covariance.variance)
    n_rows = covariance.n_free.mean()
    most = min(most, n_features - 1, int(n_rows) - 1)
    if most < 1:
        return np.zeros((n_features, 0))
    noise = PsiSearch(covariance, 0, np.arange(n_features))
    # Near their end, the searches of a few features would run out of new directions.
    width = FIRST_WIDTH if n_features > 3 * (most + SPARE_VECTORS) else n_features
    search = Eigenvectors(covariance, width, noise.psi)
    n_factors = 0
    psi_gain = 0.0
    limit = noise_limit(covariance.n_free, 0)
    for _ in range(MOST_STEPS):
        before = search.values
        # Only the eigenvalues near the limit must be precise.
        allowed = np.clip(ALLOWED_ERROR * (before - limit), (limit - 1) * FINEST_ERROR, (limit - 1) * COARSEST_ERROR)
        # What an eigenvalue still lacks, from the likelihood that this costs.
        errors = 2 * search.remaining_gains(noise.psi) * np.maximum(before, 1) / np.maximum(before - 1, LEAST_SIGNAL)
        search.step(noise.psi, improvable=errors > allowed)
        # The mean of the other eigenvalues, which is one only once ψ has settled.
        level = ((covariance.variance / noise.psi).sum() - search.values[:n_factors].sum()) / (n_features - n_factors)
        limit = level * noise_limit(covariance.n_free, n_factors)
        n_above = min(int(np.count_nonzero(search.values > limit)), most)
        if n_above <= n_factors and psi_gain < SETTLED_PSI * n_features:
            rise = search.values[n_factors] - before[n_factors]
            if n_factors == most or search.values[n_factors] + RISES_TO_COME * rise < limit:
                break
        n_factors = max(n_factors, n_above)
        if search.width < min(n_factors + SPARE_VECTORS, n_features):
            search.widen(min(n_factors + 2 * SPARE_VECTORS, most + SPARE_VECTORS), noise.psi)
        if n_factors:
            noise.allow_for(n_factors)
            psi_gain = noise.step(search.loadings()[:, :n_factors])
    return search.loadings()[:, :n_factors].astype(float)


def _joined(covariance: WithinCovariance, of_channels: list[np.ndarray], noise: np.ndarray) -> np.ndarray:
    """Merge the factors that channels share, by the covariance of the cells' projections on all of them."""
    groups = covariance.scatter.groups
    sd = np.sqrt(noise)[:, None]
    axes = np.hstack([np.linalg.qr(loadings / sd)[0] for loadings in of_channels])
    if not axes.size:
        return axes
    channel_of_axis = np.repeat(np.arange(len(of_channels)), [loadings.shape[1] for loadings in of_channels])
    n_rows = np.bincount(groups.pattern, groups.size - 1)
    estimate = _complete(covariance.by_pattern(axes / sd), n_rows, groups.pattern_channels[:, channel_of_axis])
    values, mixes = np.linalg.eigh(estimate)
    loadings = sd * axes @ (mixes * np.sqrt(np.maximum(values - 1, 0)))
    spans = [modality.features for modality in covariance.scatter.problem.modalities]
    return loadings @ split_by_modality(loadings, noise, covariance.n_free, spans).strong


def _complete(squares: np.ndarray, n_rows: np.ndarray, is_seen: np.ndarray) -> np.ndarray:
    """Estimate a covariance by EM, from the sums of products (patterns, d, d) of rows that lack some columns."""
    # One row's worth of independent columns keeps the estimate invertible.
    independent = np.diag((np.einsum("gdd->d", squares) + 1) / (n_rows @ is_seen + 1))
    estimate = independent
    for _ in range(JOINING_STEPS):
        total = independent.copy()
        for of_pattern, count, seen in zip(squares, n_rows, is_seen, strict=True):
            if count and seen.any():
                slopes = scipy.linalg.solve(estimate[np.ix_(seen, seen)], estimate[seen], assume_a="pos")
                total += slopes.T @ of_pattern[np.ix_(seen, seen)] @ slopes + count * (
                    estimate - estimate[:, seen] @ slopes
                )
        estimate = total / (n_rows @ is_seen.any(axis=1) + 1)
    return estimate
