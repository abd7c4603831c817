"""The joint Gaussian posterior of the random effects, for each cluster of samples.

Either engine reduces a sample to a weighted mean of each feature:

    response = ν + C x + Λ f + offsets + noise of variance 1 / weight

Here f is the mean score of the cells in the feature's channel, with the prior `B x + Σ u + cell mean`.
The offsets are integrated out feature by feature, which leaves one small dense problem in the f of each cluster.
No prior covariance is inverted, so any of them may be singular.

Shapes are in S samples, M channels, L latent columns and p features, and in a batch's B clusters of n samples.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from .._model.parameters import Parameters
from .._model.problem import Problem
from .._util import linalg, parallel
from .clusters import Batch, Clusters
from .offsets import BatchOffsets, Offsets, diagonal, transposed

THREADED_ENTRIES = 2**15
THREADED_PAIR_ENTRIES = 2**18
"""Smaller problems are solved before threads would have started."""


class SampleMeans(NamedTuple):
    """What the cells say about their samples."""

    response: np.ndarray
    """(S, p)."""
    weight: np.ndarray
    """(S, p)."""
    channel_of_modality: np.ndarray
    design: np.ndarray
    """(S, M, c)."""
    cell_mean: np.ndarray
    """The mean of ζ in each channel, given the cells' deviations alone: (S, M, L)."""
    cell_covariance: np.ndarray
    """Its covariance, (S, M L, M L)."""


class ResidualSquares(NamedTuple):
    """Squares of the whitened residuals. A variance is at its best where the observed equal the expected."""

    observed: np.ndarray
    """Their expectation given the data."""
    expected: np.ndarray
    """Their expectation under the model."""


class OffsetEvidence(NamedTuple):
    """What the samples' means say about the variances of noise and offsets."""

    of_samples: ResidualSquares
    """(S, p)."""
    of_levels: ResidualSquares
    """Of the units' summed residuals, (levels, p)."""
    information: np.ndarray
    """Twice the Fisher information of each τ², (levels, p)."""
    unit_precision: np.ndarray
    """The precision of the mean residual of each sample's unit, (levels, S, p)."""


class DonorPosterior:
    """Solves on construction."""

    def __init__(self, problem: Problem, parameters: Parameters, evidence: SampleMeans) -> None:
        self.problem = problem
        self.parameters = parameters
        self.evidence = evidence
        clusters = Clusters(problem, pair_size=max(evidence.cell_covariance[0].size, problem.n_features))
        self.batches = clusters.batches
        self.first = clusters.first
        self.second = clusters.second
        self.offsets = Offsets(self.batches, parameters.offset_variances, evidence.weight)
        self.pair_precision = self._pair_precision()
        """Between a pair's responses, with the offsets integrated out, (pairs, p)."""
        self._loadings = [
            linalg.RowProducts(parameters.loadings[modality.features], n_uses=len(self.first))
            for modality in problem.modalities
        ]
        self._infer_mean_scores()
        self.level_locations = self._level_locations()
        """The u of each sample's unit, (levels, S, L)."""

    @property
    def location(self) -> np.ndarray:
        """The sum of each sample's u, (S, L)."""
        return self.known_location + self.level_locations.sum(axis=0)

    @property
    def sample_offsets(self) -> np.ndarray:
        """The sum of each sample's b, without the donor factors' share, (S, p)."""
        offsets = self.offsets.of_samples(self.residual)
        if self.problem.known is not None:
            offsets += self.problem.known.offsets
        return offsets

    @property
    def squared_residuals(self) -> ResidualSquares:
        return self.offset_evidence.of_samples

    @cached_property
    def offset_evidence(self) -> OffsetEvidence:
        variances = self.parameters.offset_variances
        of_samples = ResidualSquares(np.empty(self.residual.shape), np.empty(self.residual.shape))
        unit_precision = np.empty((len(variances), *self.residual.shape))

        def of_batch(part: BatchOffsets) -> np.ndarray:
            samples = part.batch.samples
            whitened = part.whiten(self.residual[samples])
            squares = part.whiten(transposed(part.whiten(self._fitted_uncertainty(part.batch))))
            squares += whitened * transposed(whitened[None])
            precision = part.precision()
            of_samples.observed[samples] = diagonal(squares)
            of_samples.expected[samples] = diagonal(precision)
            sums = np.empty((3, *variances.shape))
            for level, kernel in enumerate(part.batch.kernels):
                summed = kernel @ precision
                sums[0, level] = np.einsum("bst,tbsp->p", kernel, squares)
                sums[1, level] = np.einsum("sbsp->p", summed)
                sums[2, level] = np.einsum("tbsp,sbtp->p", summed, summed)
                unit_precision[level, samples] = np.einsum("bst,tbsp->bsp", kernel, summed)
            return sums

        observed, expected, information = parallel.total(of_batch, self.offsets.parts, worthwhile=self._is_large)
        return OffsetEvidence(of_samples, ResidualSquares(observed, expected), information, unit_precision)

    def location_covariance(self, batch: Batch) -> np.ndarray:
        """Find the prior covariance between the locations of a cluster's samples, (B, n, n, L, L)."""
        return np.tensordot(batch.kernels, self.parameters.level_covariances, axes=(0, 0))

    def eta_variance(self, cell_mean_covariance: np.ndarray | None = None) -> np.ndarray:
        """Find what uncertainty about a sample's effects adds to the variance of its cells' η, (S, p).

        `cell_mean_covariance` is that of the channel means of ζ with those effects known, (S, M L, M L). Without
        it, the result is the whole variance of the sample's mean η.
        """
        n_samples, n_channels, n_latent = self.mean.shape
        variance = np.empty(self.residual.shape)
        for part in self.offsets.parts:
            variance[part.batch.samples] = part.error_variance(self._fitted_uncertainty(part.batch))
        if cell_mean_covariance is not None:
            # Part of the uncertainty about f is the cells' own.
            by_channel = cell_mean_covariance.reshape(n_samples, n_channels, n_latent, n_channels, n_latent)
            for features, channel, loadings in self._each_modality():
                variance[:, features] -= loadings.forms(by_channel[:, channel, :, channel])
        variance = np.maximum(variance, 0)
        if self.problem.known is not None:
            variance += self.problem.known.eta_variance
        return variance

    def _fitted_uncertainty(self, batch: Batch) -> np.ndarray:
        """Find the posterior covariance of the samples' `λ'f`, (n, B, n, p)."""
        covariance = self.pair_covariance[batch.pairs.ravel()]
        of_pairs = np.empty((len(covariance), self.problem.n_features))
        for features, channel, loadings in self._each_modality():
            of_pairs[:, features] = loadings.forms(covariance[:, channel])
        by_cluster = of_pairs.reshape(*batch.pairs.shape, -1)
        return by_cluster[:, linalg.positions(batch.samples.shape[1])].transpose(1, 0, 2, 3)

    @property
    def _is_large(self) -> bool:
        return self.pair_precision.size > THREADED_PAIR_ENTRIES

    def _pair_precision(self) -> np.ndarray:
        precision = np.empty((len(self.first), self.problem.n_features))
        for part in self.offsets.parts:
            rows, columns = linalg.triangle(part.batch.samples.shape[1])
            precision[part.batch.pairs.T] = part.precision()[rows, :, columns]
        return precision

    def _infer_mean_scores(self) -> None:
        """Find the posterior of f."""
        evidence = self.evidence
        known = self.problem.known
        self.known_location = np.zeros_like(evidence.cell_mean[:, 0]) if known is None else known.location
        prior_mean = evidence.design @ self.parameters.latent_coefficients.T + evidence.cell_mean
        prior_mean += self.known_location[:, None]
        prior_residual = evidence.response - self._predict(prior_mean, with_design=True)
        if known is not None:
            prior_residual -= known.offsets

        whitened = self.offsets.whiten(prior_residual)
        gradient, precision = self._information(whitened)
        log_det = self._solve(gradient, precision) + self.offsets.log_det
        squares = np.vdot(whitened, prior_residual) - np.vdot(gradient, self.shift)

        self.mean = prior_mean + self.shift
        """Posterior mean of f, (S, M, L)."""
        self.residual = prior_residual - self._predict(self.shift, with_design=False)
        """What that leaves of the responses, (S, p)."""
        self.log_evidence = -0.5 * (squares + log_det)
        """The responses' log density, less the normalising constant of the noise."""

    def _level_locations(self) -> np.ndarray:
        pull = self.pull.sum(axis=1)
        covariances = self.parameters.level_covariances
        unit_pull = np.empty((len(covariances), *pull.shape))
        for batch in self.batches:
            unit_pull[:, batch.samples] = batch.kernels @ pull[batch.samples]
        return unit_pull @ covariances

    def _each_modality(self) -> Iterator[tuple[slice, int, linalg.RowProducts]]:
        """Yield each modality's features, its channel and its loadings."""
        for index, modality in enumerate(self.problem.modalities):
            yield modality.features, self.evidence.channel_of_modality[index], self._loadings[index]

    def _predict(self, latent: np.ndarray, *, with_design: bool) -> np.ndarray:
        """`Λ f`, or `ν + C x + Λ f`: (S, M, L) to (S, p)."""
        predicted = np.empty(self.evidence.response.shape)
        for features, channel, loadings in self._each_modality():
            regressors = latent[:, channel]
            slopes = loadings.rows
            if with_design:
                regressors = np.hstack([self.evidence.design[:, channel], regressors])
                slopes = np.hstack([self.parameters.coefficients[features], slopes])
            np.matmul(regressors, slopes.T, out=predicted[:, features])
        return predicted

    def _information(self, whitened: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find what the responses say about f: a gradient (S, M, L), and a precision (pairs, M, L, L)."""
        n_samples, n_channels, n_latent = self.evidence.cell_mean.shape
        gradient = np.zeros((n_samples, n_channels, n_latent))
        precision = np.zeros((len(self.first), n_channels, n_latent, n_latent))
        for features, channel, loadings in self._each_modality():
            gradient[:, channel] += whitened[:, features] @ loadings.rows
            precision[:, channel] += loadings.grams(self.pair_precision[:, features])
        return gradient, precision

    def _solve(self, gradient: np.ndarray, precision: np.ndarray) -> float:
        """Find `pull` and the curvature, the slope and minus the Hessian of the log evidence in f's prior mean.

        Anything with prior covariance Z with f then moves by `Z pull`, and loses covariance `Z curvature Z'`.
        Returns the log-determinant of all clusters' systems.
        """
        self.pull = np.empty_like(gradient)
        """(S, M, L)."""
        self.shift = np.empty_like(gradient)
        """How far f moves from its prior mean, (S, M, L)."""
        self.pair_covariance = np.empty_like(precision)
        """The posterior covariance between a pair's f in each channel, (pairs, M, L, L)."""
        self.sample_curvature = np.empty_like(self.evidence.cell_covariance)
        """Each sample's block of the curvature, (S, M L, M L)."""
        log_det, level_curvatures, self.curvatures = parallel.total(
            partial(self._solve_batch, gradient, precision), self.batches, worthwhile=precision.size > THREADED_ENTRIES
        )
        self.level_curvatures: np.ndarray = level_curvatures
        """The curvature in a unit's u, summed over each level's units, (levels, L, L)."""
        return log_det

    def _solve_batch(
        self, gradient: np.ndarray, precision: np.ndarray, batch: Batch
    ) -> tuple[float, np.ndarray, list[np.ndarray]]:
        """Fill in these clusters' rows. Return their log-determinant, and their curvature by level and whole."""
        n_clusters, n_samples = batch.samples.shape
        _, n_channels, n_latent = gradient.shape
        shape = (n_samples, n_channels, n_latent)
        size = n_samples * n_channels * n_latent
        prior_covariance = self._prior_covariance(batch).reshape(n_clusters, size, size)
        data_precision = _between_samples(precision, batch).reshape(n_clusters, size, size)

        system = data_precision @ prior_covariance + np.eye(size)
        gain = np.linalg.inv(system)
        pull = gain @ gradient[batch.samples].reshape(n_clusters, size, 1)
        self.pull[batch.samples] = pull.reshape(n_clusters, *shape)
        self.shift[batch.samples] = (prior_covariance @ pull).reshape(n_clusters, *shape)

        covariance = _same_channel((prior_covariance @ gain).reshape(n_clusters, *shape, *shape))
        first, second = linalg.triangle(n_samples)
        self.pair_covariance[batch.pairs] = linalg.symmetric(covariance[:, first, second])

        curvature = linalg.symmetric(gain @ data_precision)
        by_sample = curvature.reshape(n_clusters, n_samples, -1, n_samples, n_channels * n_latent)
        self.sample_curvature[batch.samples] = same_sample(by_sample)

        between_samples = curvature.reshape(n_clusters, *shape, *shape).sum(axis=(2, 5))
        of_levels = np.einsum("vbst,bsktl->vkl", batch.kernels, between_samples)
        _, log_dets = np.linalg.slogdet(system)
        return float(log_dets.sum()), of_levels, [curvature]

    def _prior_covariance(self, batch: Batch) -> np.ndarray:
        """Find the prior covariance of each cluster's f, (B, n, M, L, n, M, L)."""
        n_clusters, n_samples = batch.samples.shape
        shape = (n_samples, *self.evidence.cell_mean.shape[1:])
        covariance = np.empty((n_clusters, *shape, *shape))
        # All channels of a sample share its location, and only its own cells add to that.
        location = self.location_covariance(batch).transpose(0, 1, 3, 2, 4)
        covariance[...] = location[:, :, None, :, :, None, :]
        within_sample = np.einsum("bsmksnl->bsmknl", covariance)
        within_sample += self.evidence.cell_covariance[batch.samples].reshape(within_sample.shape)
        return covariance


def same_sample(matrices: np.ndarray) -> np.ndarray:
    """View the blocks of (B, n, a, n, b) that lie within a sample, as (B, n, a, b)."""
    return np.einsum("bsisj->bsij", matrices)


def _same_channel(matrices: np.ndarray) -> np.ndarray:
    """View the blocks of a covariance of f that lie within a channel, as (B, n, n, M, L, L)."""
    return np.einsum("bsmktml->bstmkl", matrices)


def _between_samples(of_pairs: np.ndarray, batch: Batch) -> np.ndarray:
    """Spread (pairs, M, L, L) over (B, n, M, L, n, M, L). Different channels get zero."""
    n_clusters, n_samples = batch.samples.shape
    shape = (n_samples, *of_pairs.shape[1:3])
    matrices = np.zeros((n_clusters, *shape, *shape))
    _same_channel(matrices)[...] = of_pairs[batch.pairs[:, linalg.positions(n_samples)]]
    return matrices
