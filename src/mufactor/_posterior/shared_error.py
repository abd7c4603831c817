"""The part of the scores' uncertainty that the cells of a donor share.

A cell's error is its own independent part, plus a linear function of `h = (u_j + u_s, ξ)`, where ξ carries
the uncertainty of its sample's offsets on each channel. It doesn't shrink as the donor gains cells.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._util import linalg
from .donors import DonorPosterior


class Coupling(NamedTuple):
    """How cells depend on their sample's channel means."""

    base: np.ndarray
    """Covariance of the channel means of ζ when the sample's effects are known, (S, M L, M L)."""
    removed: np.ndarray
    """The share of its inverse that comes from the sample's mean values."""
    widen: np.ndarray
    """`(I - base removed)⁻¹`."""
    group_of_cell: np.ndarray
    sample: np.ndarray
    reach: np.ndarray
    covariance: np.ndarray
    """Each group's cell covariance when the sample's effects are known, (G, L, L)."""

    @classmethod
    def of(cls, base: np.ndarray, removed: np.ndarray, *groups: np.ndarray) -> Coupling:
        return cls(base, removed, np.linalg.inv(np.eye(base.shape[-1]) - base @ removed), *groups)


class SharedError:
    """Covariances and joint draws of the shared errors."""

    def __init__(self, donors: DonorPosterior, coupling: Coupling) -> None:
        self.donors, self.coupling = donors, coupling
        self._first_group = np.searchsorted(coupling.sample, np.arange(len(coupling.base) + 1))

    def covariances(self) -> tuple[np.ndarray, np.ndarray]:
        """Find the covariance of each group's shared error, and of its mean over each donor's cells."""
        sizes, n_latent = np.bincount(self.coupling.group_of_cell), self.coupling.covariance.shape[-1]
        of_groups = np.empty((len(sizes), n_latent, n_latent))
        of_donors = np.empty((self.donors.offsets.n_donors, n_latent, n_latent))
        for donor, samples, joint in self._each_donor():
            totals = []
            for position, sample in enumerate(samples):
                groups, effect = self._effect(sample)
                of_groups[groups] = effect @ joint[position, :, position] @ effect.mT
                totals.append(np.tensordot(sizes[groups], effect, axes=1))
            mean = np.hstack(totals) / self.donors.problem.hierarchy.sample_sizes[samples].sum()
            of_donors[donor] = mean @ joint.reshape(mean.shape[1], -1) @ mean.T
        return of_groups, of_donors

    def draw(self, n_draws: int, rng: np.random.Generator) -> np.ndarray:
        """Draw every group's shared error, (draws, G, L)."""
        draws = np.empty((n_draws, *self.coupling.covariance.shape[:2]))
        for _, samples, joint in self._each_donor():
            size = joint.shape[0] * joint.shape[1]
            errors = linalg.root(joint.reshape(size, size)) @ rng.standard_normal((size, n_draws))
            for sample, error in zip(samples, np.split(errors, len(samples)), strict=True):
                groups, effect = self._effect(sample)
                draws[:, groups] = (effect @ error).transpose(2, 0, 1)
        return draws

    def _effect(self, sample: int) -> tuple[slice, np.ndarray]:
        """Find a sample's groups, and each one's error as a function of the sample's h."""
        groups = slice(*self._first_group[sample : sample + 2])
        covariance = self.coupling.covariance[groups]
        of_location = np.broadcast_to(np.eye(covariance.shape[-1]), covariance.shape)
        of_channels = [covariance * reach[:, None, None] for reach in self.coupling.reach[groups].T]
        return groups, np.concatenate([of_location, *of_channels], axis=2)

    def _each_donor(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each donor, its samples, and the joint covariance of their h."""
        n_channels, n_latent = self.donors.mean.shape[1:]
        size = (n_channels + 1) * n_latent
        for batch, curvature in zip(self.donors.batches, self.donors.curvatures, strict=True):
            n_donors, n_samples = batch.samples.shape
            location = self.donors.location_covariance(batch).transpose(0, 1, 3, 2, 4)
            widen = self.coupling.widen[batch.samples].mT
            prior = np.zeros((n_donors, n_samples, size, n_samples, size))
            prior[:, :, :n_latent, :, :n_latent] = location
            np.einsum("bsisj->bsij", prior)[..., n_latent:, n_latent:] = widen @ self.coupling.removed[batch.samples]
            with_means = np.zeros((n_donors, n_samples, size, n_samples, size - n_latent))
            with_means[:, :, :n_latent] = np.tile(location, n_channels)
            np.einsum("bsisj->bsij", with_means)[:, :, n_latent:] = widen
            with_means = with_means.reshape(n_donors, n_samples * size, -1)
            joint = prior - (with_means @ curvature @ with_means.mT).reshape(prior.shape)
            yield from zip(batch.donors.tolist(), batch.samples, joint, strict=True)
