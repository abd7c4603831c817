"""The offsets b of every level, which are independent from feature to feature.

A sample's residual is the sum of its offsets, plus noise whose precision is the sample's weight. Within a cluster the
offsets have the covariance `V = Σ τ² K`, with each level's variance τ² and kernel K. The residuals have the precision
`P = (V + weight⁻¹)⁻¹`.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator

import numpy as np

from .clusters import Batch


class Offsets:
    """For all S samples. Residuals and weights are (S, p), and variances (levels, p)."""

    def __init__(self, batches: list[Batch], variances: np.ndarray, weight: np.ndarray) -> None:
        self.variances = variances
        self.parts = [BatchOffsets(batch, variances, weight[batch.samples]) for batch in batches]

    @property
    def log_det(self) -> float:
        """Of `I + V weight`, summed over clusters and features."""
        return sum(part.log_det for part in self.parts)

    def of_features(self, features: slice) -> Offsets:
        """View some of the features."""
        view = copy.copy(self)
        view.variances = self.variances[:, features]
        view.parts = [part.of_features(features) for part in self.parts]
        return view

    def whiten(self, residual: np.ndarray) -> np.ndarray:
        """Multiply by P."""
        whitened = np.empty(residual.shape)
        for part in self.parts:
            whitened[part.batch.samples] = part.whiten(residual[part.batch.samples])
        return whitened

    def of_levels(self, residual: np.ndarray) -> np.ndarray:
        """Estimate each sample's offset at each level, (levels, S, p)."""
        offsets = np.empty((len(self.variances), *residual.shape))
        for part in self.parts:
            samples = part.batch.samples
            offsets[:, samples] = part.batch.kernels @ part.whiten(residual[samples])
        offsets *= self.variances[:, None]
        return offsets

    def of_samples(self, residual: np.ndarray) -> np.ndarray:
        """Estimate the sum of each sample's offsets."""
        return self.of_levels(residual).sum(axis=0)


class BatchOffsets:
    """For B clusters of n samples. A vector is (B, n, p), and a matrix is a stack of its columns, (n, B, n, p).

    P is held as a diagonal less a few outer products, one for each effect that samples share.
    """

    def __init__(self, batch: Batch, variances: np.ndarray, weight: np.ndarray) -> None:
        self.batch = batch
        self.variances = variances
        self.identity = np.eye(batch.samples.shape[1])[:, None, :, None]

        is_shared = np.triu(batch.kernels, k=1).any(axis=(1, 2, 3))
        unshared = np.einsum("lbss->bsl", batch.kernels[~is_shared]) @ variances[~is_shared]
        widening = 1 + unshared * weight
        self._diagonal = weight / widening
        self.log_det = float(np.log(widening).sum())

        self._downdates: list[np.ndarray] = []
        for kernel, variance in zip(batch.kernels[is_shared], variances[is_shared], strict=True):
            for effect in _independent_effects(kernel):
                whitened = self.whiten(effect[:, :, None])
                widening = 1 + variance * np.einsum("bs,bsp->bp", effect, whitened)
                self._downdates.append(whitened * np.sqrt(variance / widening)[:, None])
                self.log_det += float(np.log(widening).sum())

    def of_features(self, features: slice) -> BatchOffsets:
        view = copy.copy(self)
        view.variances = self.variances[:, features]
        view._diagonal = self._diagonal[..., features]
        view._downdates = [downdate[..., features] for downdate in self._downdates]
        return view

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """Multiply a vector or a matrix by P."""
        whitened = self._diagonal * values
        for downdate in self._downdates:
            whitened -= downdate * (downdate * values).sum(axis=-2, keepdims=True)
        return whitened

    def precision(self) -> np.ndarray:
        return self.whiten(self.identity)

    def error_variance(self, uncertainty: np.ndarray) -> np.ndarray:
        """Find the posterior variance of a fitted value and the offsets together, (B, n, p).

        `uncertainty` is the fitted values' posterior covariance. The offsets make up for part of their error.
        """
        covariance = self._times_covariance(self.identity)
        return diagonal(self._left_by_offsets(covariance + transposed(self._left_by_offsets(uncertainty))))

    def _left_by_offsets(self, values: np.ndarray) -> np.ndarray:
        """Multiply by `I - V P`."""
        return values - self._times_covariance(self.whiten(values))

    def _times_covariance(self, values: np.ndarray) -> np.ndarray:
        product = np.zeros(np.broadcast_shapes(values.shape, self._diagonal.shape))
        for kernel, variance in zip(self.batch.kernels, self.variances, strict=True):
            product += kernel @ values * variance
        return product


def transposed(matrix: np.ndarray) -> np.ndarray:
    return matrix.swapaxes(0, 2)


def diagonal(matrix: np.ndarray) -> np.ndarray:
    return np.einsum("sbsp->bsp", matrix)


def _independent_effects(kernel: np.ndarray) -> Iterator[np.ndarray]:
    """Yield vectors (B, n) whose outer products add up to the kernel."""
    values, vectors = np.linalg.eigh(kernel)
    values[values < 1e-9] = 0
    for index in np.flatnonzero(values.any(axis=0)):
        yield vectors[:, :, index] * np.sqrt(values[:, index, None])
