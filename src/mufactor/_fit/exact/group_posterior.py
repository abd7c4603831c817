"""The exact posterior of each group's mean score, which needs no more of the data than the groups' means.

Shapes are in G groups, P patterns, S samples, M channels, L latent columns, c design columns and p features.
"""

from __future__ import annotations

import numpy as np

from ..._model.parameters import Parameters
from ..._model.problem import Problem
from ..._posterior.donors import DonorPosterior, SampleMeans
from ..._posterior.shared_error import Coupling
from ..._util import linalg
from ..._util.grouping import each_group
from .groups import Groups


class GroupPosterior:
    """Solves on construction."""

    def __init__(self, problem: Problem, groups: Groups, parameters: Parameters) -> None:
        self.problem = problem
        self.groups = groups
        self.parameters = parameters
        self.weights = parameters.loadings * (problem.present / parameters.dispersion)[:, None]
        """Ψ⁻¹Λ, (p, L)."""
        information, channel_design_weights = self._channel_sums()
        self.design_weights = np.tensordot(groups.pattern_channels, channel_design_weights, axes=1)
        """What the design takes from `y' weights` in each pattern, (P, c, L)."""

        phi = parameters.cell_covariance
        system = np.eye(len(phi)) + phi @ np.tensordot(groups.pattern_channels, information, axes=1)
        self.covariance = linalg.symmetric(np.linalg.solve(system, phi[None]))
        """V: one cell's covariance in each pattern, given its sample's effects, (P, L, L)."""
        self.coupling = self._couple(information)

        gradient = self._gradient(channel_design_weights)
        mean_given_sample = times_each(self.coupling.covariance, gradient)
        base_mean = groups.channel_means(mean_given_sample).reshape(len(groups.channel_size), -1)
        cell_mean = times_each(self.coupling.widen, base_mean)
        self.donors = DonorPosterior(problem, parameters, self._evidence(cell_mean))

        restored = times_each(self.coupling.removed, cell_mean)
        self.mean = mean_given_sample + self._shift(restored)
        """Each group's mean ζ, (G, L)."""

        explained = np.vdot(groups.size[:, None] * gradient, mean_given_sample) + np.vdot(base_mean, restored)
        log_det = groups.size @ np.linalg.slogdet(system)[1][groups.pattern]
        log_det -= np.linalg.slogdet(self.coupling.widen)[1].sum()
        log_det += groups.n_values @ np.log(2 * np.pi * parameters.dispersion * problem.scale**2)
        self.log_density = self.donors.log_evidence + (explained - log_det) / 2
        """All of the log-likelihood but the terms in the scatter."""

    def pattern_moments(self, grams: np.ndarray) -> np.ndarray:
        """Find `E Σ (x, ζ)(x, ζ)'` over each pattern's cells, from the scatter's `grams`, (P, c + L, c + L)."""
        groups = self.groups
        n_patterns, n_design, n_latent = self.design_weights.shape
        n_varying = len(groups.varying)
        embed = np.zeros((n_patterns, n_design + n_latent, n_varying + n_latent))
        embed[:, groups.varying, np.arange(n_varying)] = 1
        embed[:, n_design:, n_varying:] = self.covariance
        moments = embed @ grams @ embed.mT

        means = np.hstack([groups.design, self.mean])
        for pattern, members in each_group(groups.pattern):
            moments[pattern] += (means[members].T * groups.size[members]) @ means[members]
            moments[pattern, n_design:, n_design:] += groups.size[members].sum() * self.covariance[pattern]
        moments[:, n_design:, n_design:] += self._shared_moments()
        return linalg.symmetric(moments)

    def channel_moments(self, pattern_moments: np.ndarray) -> np.ndarray:
        """Find the same over each channel's cells, around their samples' means, (M, c + L, c + L)."""
        groups = self.groups
        n_samples, n_channels, n_latent = self.donors.mean.shape
        means = groups.channel_means(np.hstack([groups.design, self.mean])).transpose(1, 0, 2)
        moments = np.tensordot(groups.pattern_channels.T, pattern_moments, axes=1)
        moments -= (means.mT * groups.channel_size.T[:, None, :]) @ means

        prior = self.donors.evidence.cell_covariance
        covariance = prior - prior @ self.donors.sample_curvature @ prior
        by_channel = covariance.reshape(n_samples, n_channels, n_latent, n_channels, n_latent)
        moments[:, -n_latent:, -n_latent:] -= np.einsum("sm,smkml->mkl", groups.channel_size, by_channel)
        return linalg.symmetric(moments)

    def _channel_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Sum `Λ'Ψ⁻¹Λ` (M, L, L) and `-(C + ΛB)'Ψ⁻¹Λ` (M, c, L) over each channel's features."""
        n_design = self.parameters.coefficients.shape[1]
        slopes = self.parameters.slopes
        sums = np.zeros((self.groups.channel_size.shape[1], slopes.shape[1], self.weights.shape[1]))
        for modality, channel in zip(self.problem.modalities, self.groups.channel_of_modality, strict=True):
            sums[channel] += slopes[modality.features].T @ self.weights[modality.features]
        information = sums[:, n_design:]
        return information, -(sums[:, :n_design] + self.parameters.latent_coefficients.T @ information)

    def _couple(self, information: np.ndarray) -> Coupling:
        """Take the samples' means back out of the cells' own posteriors, which treat them as known.

        That leaves what the cells' deviations alone say about the channel means.
        """
        groups = self.groups
        n_samples, n_channels = groups.channel_size.shape
        n_latent = information.shape[-1]
        blocks = groups.overlap @ self.covariance.reshape(-1, n_latent**2)
        blocks = blocks.reshape(n_samples, n_channels, n_channels, n_latent, n_latent)
        base = blocks.transpose(0, 1, 3, 2, 4).reshape(n_samples, n_channels * n_latent, -1)
        removed = np.zeros((n_samples, n_channels, n_latent, n_channels, n_latent))
        np.einsum("smkml->smkl", removed)[...] = groups.channel_size[:, :, None, None] * information
        of_groups = self.covariance[groups.pattern]
        return Coupling.of(base, removed.reshape(base.shape), groups.of_cell, groups.sample, groups.reach, of_groups)

    def _gradient(self, channel_design_weights: np.ndarray) -> np.ndarray:
        """Project each group's deviation from its sample's mean, less the design's share, (G, L)."""
        gradient = np.tensordot(self.groups.design_of_channels, channel_design_weights, axes=2)
        gradient[self.groups.partial] += self.groups.deviations @ self.weights
        return gradient

    def _evidence(self, cell_mean: np.ndarray) -> SampleMeans:
        groups = self.groups
        return SampleMeans(
            response=groups.sample_means,
            weight=groups.feature_size / self.parameters.dispersion,
            channel_of_modality=groups.channel_of_modality,
            design=groups.channel_design,
            cell_mean=cell_mean.reshape(*groups.channel_size.shape, -1),
            cell_covariance=linalg.symmetric(self.coupling.widen @ self.coupling.base),
        )

    def _shift(self, restored: np.ndarray) -> np.ndarray:
        """Find how far its sample's means move each group's ζ, (G, L)."""
        pull = restored + times_each(self.coupling.widen.mT, self.donors.pull.reshape(restored.shape))
        by_channel = pull.reshape(self.donors.pull.shape)[self.groups.sample]
        return times_each(self.coupling.covariance, np.einsum("gm,gmk->gk", self.groups.reach, by_channel))

    def _shared_moments(self) -> np.ndarray:
        """Sum the covariance that the samples' uncertain effects give to ζ over each pattern's cells, (P, L, L)."""
        _, n_channels, n_latent = self.donors.mean.shape
        widen = self.coupling.widen
        of_samples = widen.mT @ (self.coupling.removed - self.donors.sample_curvature @ widen)
        blocks = of_samples.reshape(-1, n_channels, n_latent, n_channels, n_latent).transpose(0, 1, 3, 2, 4)
        of_patterns = self.groups.overlap.T @ blocks.reshape(-1, n_latent**2)
        return self.covariance @ of_patterns.reshape(self.covariance.shape) @ self.covariance


def times_each(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """(n, a, b) and (n, b) to (n, a)."""
    return (matrices @ vectors[:, :, None])[:, :, 0]
