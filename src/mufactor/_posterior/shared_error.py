"""The part of the scores' uncertainty that the cells of a donor share.

A cell's error is its own independent part, plus a linear function of `h = (Σ u, ξ)`, where ξ carries
the uncertainty of its sample's offsets on each channel. It doesn't shrink as the donor gains cells.

Shapes are in J donors, S samples, G groups of cells, M channels and L latent columns. h has H = (1 + M) L entries.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._util import linalg
from .clusters import Batch
from .donors import DonorPosterior, same_sample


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
    """Each group's sample, in increasing order."""
    reach: np.ndarray
    """The weight of each of a group's cells in each channel's mean, (G, M)."""
    covariance: np.ndarray
    """Each group's cell covariance when the sample's effects are known, (G, L, L)."""

    @classmethod
    def of(
        cls,
        base: np.ndarray,
        removed: np.ndarray,
        group_of_cell: np.ndarray,
        sample: np.ndarray,
        reach: np.ndarray,
        covariance: np.ndarray,
    ) -> Coupling:
        """Work out `widen` from the other fields."""
        widen = np.linalg.inv(np.eye(base.shape[-1]) - base @ removed)
        return cls(base, removed, widen, group_of_cell, sample, reach, covariance)


class SharedCovariances(NamedTuple):
    """Covariances of the shared error."""

    of_groups: np.ndarray
    """(G, L, L)."""
    of_donors: np.ndarray
    """Of its mean over each donor's cells, (J, L, L)."""


class SharedError:
    """Covariances and joint draws of the shared errors."""

    def __init__(self, donors: DonorPosterior, coupling: Coupling) -> None:
        self.donors = donors
        self.coupling = coupling
        n_samples = len(coupling.base)
        self._first_group = np.searchsorted(coupling.sample, np.arange(n_samples + 1))

    def covariances(self) -> SharedCovariances:
        hierarchy = self.donors.problem.hierarchy
        donor_of_sample = hierarchy.donor_of_sample
        group_sizes = np.bincount(self.coupling.group_of_cell)
        sample_sizes = np.bincount(self.coupling.sample, group_sizes)
        n_latent = self.coupling.covariance.shape[-1]
        of_groups = np.empty((len(group_sizes), n_latent, n_latent))
        of_donors = np.empty((hierarchy.n_donors, n_latent, n_latent))
        for samples, joint in self._each_cluster():
            summed_effects = []
            for position, sample in enumerate(samples):
                groups, effect = self._effect(sample)
                of_groups[groups] = self._of_groups(groups, joint[position, :, position])
                summed_effects.append(np.tensordot(group_sizes[groups], effect, axes=1))
            size = joint.shape[0] * joint.shape[1]
            for donor in np.unique(donor_of_sample[samples]):
                is_member = donor_of_sample[samples] == donor
                shares = is_member / sample_sizes[samples[is_member]].sum()
                mean_effect = np.hstack(list(shares[:, None, None] * summed_effects))
                of_donors[donor] = mean_effect @ joint.reshape(size, size) @ mean_effect.T
        return SharedCovariances(of_groups, of_donors)

    def draw(self, n_draws: int, rng: np.random.Generator) -> np.ndarray:
        """Draw every group's shared error, (draws, G, L)."""
        n_groups, n_latent, _ = self.coupling.covariance.shape
        draws = np.empty((n_draws, n_groups, n_latent))
        for samples, joint in self._each_cluster():
            size = joint.shape[0] * joint.shape[1]
            errors = linalg.root(joint.reshape(size, size)) @ rng.standard_normal((size, n_draws))
            for sample, error in zip(samples, np.split(errors, len(samples)), strict=True):
                groups, effect = self._effect(sample)
                draws[:, groups] = (effect @ error).transpose(2, 0, 1)
        return draws

    def _effect(self, sample: int) -> tuple[slice, np.ndarray]:
        """Find a sample's groups, and each one's error as a function of the sample's h, (groups, L, H)."""
        groups = slice(self._first_group[sample], self._first_group[sample + 1])
        covariance = self.coupling.covariance[groups]
        of_location = np.broadcast_to(np.eye(covariance.shape[-1]), covariance.shape)
        of_channels = [covariance * reach[:, None, None] for reach in self.coupling.reach[groups].T]
        return groups, np.concatenate([of_location, *of_channels], axis=2)

    def _of_groups(self, groups: slice, joint: np.ndarray) -> np.ndarray:
        """`effect @ joint @ effect'`. Summing over the channels first is far quicker where there are many."""
        covariance = self.coupling.covariance[groups]
        reach = self.coupling.reach[groups]
        n_latent = covariance.shape[-1]
        blocks = joint.reshape(-1, n_latent, len(joint) // n_latent, n_latent).swapaxes(1, 2)
        mixed = covariance @ np.tensordot(reach, blocks[1:, 0], axes=1)
        of_channels = np.tensordot(reach[:, :, None] * reach[:, None, :], blocks[1:, 1:], axes=2)
        return blocks[0, 0] + mixed + mixed.mT + covariance @ of_channels @ covariance

    def _each_cluster(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each cluster's samples, and the joint covariance of their h, (samples, H, samples, H)."""
        for batch, curvature in zip(self.donors.batches, self.donors.curvatures, strict=True):
            joint = self._joint_covariance(batch, curvature)
            yield from zip(batch.samples, joint, strict=True)

    def _joint_covariance(self, batch: Batch, curvature: np.ndarray) -> np.ndarray:
        """Find the posterior covariance of h, (clusters, samples, H, samples, H)."""
        n_clusters, n_samples = batch.samples.shape
        _, n_channels, n_latent = self.donors.mean.shape
        size = (1 + n_channels) * n_latent
        location = self.donors.location_covariance(batch).transpose(0, 1, 3, 2, 4)
        widen = self.coupling.widen[batch.samples].mT

        prior = np.zeros((n_clusters, n_samples, size, n_samples, size))
        prior[:, :, :n_latent, :, :n_latent] = location
        same_sample(prior)[..., n_latent:, n_latent:] = widen @ self.coupling.removed[batch.samples]

        # The data reach h only through its prior covariance with the channels' mean scores.
        with_means = np.zeros((n_clusters, n_samples, size, n_samples, n_channels * n_latent))
        with_means[:, :, :n_latent] = np.tile(location, n_channels)
        same_sample(with_means)[:, :, n_latent:] = widen
        with_means = with_means.reshape(n_clusters, n_samples * size, -1)
        return prior - (with_means @ curvature @ with_means.mT).reshape(prior.shape)
