"""The features' regressions where they share their sums within samples, as Gaussian features do.

Their equations then differ only in how they weigh the samples' means. A few conjugate-gradient steps from the typical
feature's equations cost far less than solving each. The gradient is exact, so the optimum is the same.

Shapes are in S samples, n features, L latent columns and d free slopes.
"""

from __future__ import annotations

import numpy as np
import scipy.linalg

from .._posterior.donors import DonorPosterior
from .._util import linalg
from .summaries import WithinSums

FEWEST_SLOPES = 12
MOST_PAIRS_PER_SLOPE = 2
"""With fewer slopes, or more pairs of samples, solving each feature's equations is as quick."""
MOST_STEPS = 20
TOLERANCE = 0.003
"""The share of the gradient that may be left."""
PIECE_ENTRIES = 2**15


def are_similar(donors: DonorPosterior, within: WithinSums, mask: np.ndarray) -> bool:
    """Say whether `SimilarEquations` suits a modality with this `mask` of free slopes."""
    n_slopes = mask[0].sum()
    is_shared = within.gram_scale is not None and within.tilt is None and (mask == mask[0]).all()
    return bool(is_shared and n_slopes >= FEWEST_SLOPES and len(donors.first) <= MOST_PAIRS_PER_SLOPE * n_slopes)


class SimilarEquations:
    """One modality's regressions. Each feature's equations are `scale × gram`, plus those of the samples' means."""

    def __init__(
        self, donors: DonorPosterior, within: WithinSums, channel: int, features: slice, is_free: np.ndarray
    ) -> None:
        assert within.gram_scale is not None
        self.donors = donors
        self.features = features
        self.is_free = is_free
        self.scale = within.gram_scale
        self.cross = within.cross[is_free]
        self.gram = linalg.unpack(within.gram)[0][np.ix_(is_free, is_free)]
        self.means = np.hstack([donors.evidence.design[:, channel], donors.mean[:, channel]])[:, is_free]

        is_one_sample = donors.first == donors.second
        multiplicity = np.where(is_one_sample, 1, 2)
        n_design = donors.evidence.design.shape[2]
        padding = ((0, 0), (n_design, 0), (n_design, 0))
        covariance = np.pad(donors.pair_covariance[:, channel], padding)[:, is_free][:, :, is_free]
        self.pair_covariance = np.ascontiguousarray(covariance * multiplicity[:, None, None])

        # Each feature's precision of the pairs is nearly a multiple of the typical one.
        pair_precision = donors.pair_precision[:, features]
        typical = (pair_precision / self.scale).mean(axis=1)
        self.weight = pair_precision[is_one_sample].sum(axis=0) / typical[is_one_sample].sum()
        self.typical_covariance = np.tensordot(typical, self.pair_covariance, axes=1)
        products = (self.means[donors.first].T * typical * multiplicity) @ self.means[donors.second]
        total = self.gram + linalg.symmetric(products) + self.typical_covariance
        self.damping = 1e-8 * (np.abs(np.diag(total)) + 1)
        """Holds the slopes that the data don't determine."""
        # Along these axes the typical equations are diagonal, whatever a feature's `scale` and `weight`.
        shares, self.axes = scipy.linalg.eigh(self.gram + np.diag(self.damping), total + np.diag(self.damping))
        self.within_shares = np.clip(shares, 0, 1)[:, None]

    def pieces(self) -> list[slice]:
        size = max(PIECE_ENTRIES // len(self.gram), 64)
        stop = self.features.stop
        return [slice(first, min(first + size, stop)) for first in range(self.features.start, stop, size)]

    def variances(self, directions: np.ndarray) -> np.ndarray:
        """Find the sampling variances of `slopes @ directions` from the typical equations, (n, directions)."""
        return (1 / self._typical_curvature(np.s_[:])).T @ (self.axes.T @ directions[self.is_free]) ** 2

    def _typical_curvature(self, columns: slice) -> np.ndarray:
        """Along each of the `axes`, (d, n)."""
        return self.within_shares * self.scale[columns] + (1 - self.within_shares) * self.weight[columns]

    def solve(self, features: slice, current: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Give some features' new slopes, (n, c + L)."""
        columns = slice(features.start - self.features.start, features.stop - self.features.start)
        scale = self.scale[columns]
        weight = self.weight[columns]
        offsets = self.donors.offsets.of_features(features)
        slopes = np.ascontiguousarray(current[:, self.is_free].T)

        gradient = self.cross[:, columns] - self.gram @ slopes * scale
        gradient += self.means.T @ offsets.whiten(self.donors.evidence.response[:, features] - self.means @ slopes)
        for covariance, precision in zip(self.pair_covariance, self.donors.pair_precision[:, features], strict=True):
            gradient -= covariance @ slopes * precision

        damped_gram = self.gram + np.diag(self.damping)
        typical_curvature = self._typical_curvature(columns)
        direction = np.zeros_like(slopes)
        last_size = np.full(len(scale), np.inf)
        enough = 0.0
        for _ in range(MOST_STEPS):
            typical_step = self.axes @ (self.axes.T @ gradient / typical_curvature)
            size = np.einsum("dn,dn->n", gradient, typical_step) + 1e-300
            enough = enough or TOLERANCE**2 * size.sum()
            if size.sum() < enough:
                break
            direction = typical_step + size / last_size * direction
            bend = damped_gram @ direction * scale + self.typical_covariance @ direction * weight
            bend += self.means.T @ offsets.whiten(self.means @ direction)
            length = size / (np.einsum("dn,dn->n", direction, bend) + 1e-300)
            slopes += length * direction
            gradient -= length * bend
            last_size = size

        solution = np.zeros(mask.shape)
        solution[:, self.is_free] = slopes.T
        return solution
