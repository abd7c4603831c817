"""The joint Gaussian posterior of each donor's effects and those of its samples.

Either engine reduces a sample to a weighted mean of each feature:

    response = ν + C x + Λ f + offset + noise of variance 1 / weight

Here f is the mean score of the cells in the feature's channel, with the prior `B x + u_j + u_s + cell mean`.
The offsets `b_j + b_s` are integrated out feature by feature, which leaves one small dense problem in the f of
each donor. No prior covariance is inverted, so any of them may be singular.

Shapes are in J donors, S samples, M channels, L latent columns and p features. A *pair* is two samples of one
donor, or a sample with itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from .._model.parameters import Parameters
from .._model.problem import Problem
from .._util import linalg, parallel
from .._util.grouping import sum_by
from .offsets import Offsets

BATCH_ENTRIES = 2**16
"""About how many entries the matrices of one batch of donors hold."""
THREADED_ENTRIES = 2**15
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


class Batch(NamedTuple):
    """Donors with equally many samples, solved together."""

    donors: np.ndarray
    samples: np.ndarray
    """(donors, samples of each)."""
    pairs: np.ndarray
    """(donors, pairs of each), in the order of a packed triangle."""


class FittedSpread(NamedTuple):
    """Posterior variances of `λ'f`."""

    of_samples: np.ndarray
    """Of each sample's, less its donor's offset, (S, p)."""
    of_donors: np.ndarray
    """Of each donor's weighted sum, (J, p)."""


class DonorPosterior:
    """Solves on construction."""

    def __init__(self, problem: Problem, parameters: Parameters, evidence: SampleMeans) -> None:
        self.problem = problem
        self.parameters = parameters
        self.evidence = evidence
        self.offsets = Offsets(problem, parameters, evidence.weight)
        self._pair_samples()
        self._infer_mean_scores()
        self._infer_locations()

    @property
    def location(self) -> np.ndarray:
        """`u_j + u_s` for each sample, (S, L)."""
        return self.known_location + self.donor_location[self.offsets.donor] + self.sample_location

    @property
    def sample_offsets(self) -> np.ndarray:
        """`b_j + b_s` for each sample, without the donor factors' share, (S, p)."""
        offsets = self.offsets.of_samples(self.residual)
        if self.problem.known is not None:
            offsets += self.problem.known.offsets
        return offsets

    def location_covariance(self, batch: Batch) -> np.ndarray:
        """Prior covariance of `u_j + u_s` between a donor's samples, (donors, samples, samples, L, L)."""
        free_donors = self.offsets.free_donors[batch.donors]
        free_samples = self.offsets.free_samples[batch.samples]
        on_diagonal = free_samples[:, :, None] * np.eye(batch.samples.shape[1])
        of_donor = free_donors[:, None, None, None, None] * self.parameters.donor_covariance
        of_sample = on_diagonal[..., None, None] * self.parameters.sample_covariance
        return of_donor + of_sample

    @cached_property
    def squared_residuals(self) -> tuple[np.ndarray, np.ndarray]:
        """The expected squares of the samples' whitened residuals: given the data, and under the model, (S, p)."""
        whitened = self.offsets.whiten(self.residual)
        observed = whitened**2 + self.offsets.weight**2 * self.fitted_spread.of_samples
        expected = self.pair_precision[self.on_diagonal]
        return observed, expected

    @cached_property
    def fitted_spread(self) -> FittedSpread:
        offsets = self.offsets
        n_samples = len(offsets.donor)
        of_pairs = np.empty(self.pair_precision.shape)
        for features, channel, loadings in self._each_modality():
            of_pairs[:, features] = loadings.forms(self.pair_covariance[:, channel])
        variance = of_pairs[self.on_diagonal]
        if len(of_pairs) == n_samples:  # Each donor has one sample.
            return FittedSpread(of_samples=variance * offsets.donor_kept**2, of_donors=variance * offsets.weight**2)

        # Each sample's covariance with its donor's weighted sum. Both sums count a sample's pair with itself.
        with_sum = sum_by(self.first, of_pairs * offsets.weight[self.second], n_samples)
        with_sum += sum_by(self.second, of_pairs * offsets.weight[self.first], n_samples) - variance * offsets.weight
        of_donors = offsets.by_donor(with_sum * offsets.weight)
        shrink = offsets.shrink[offsets.donor]
        of_samples = variance + shrink * (shrink * of_donors[offsets.donor] - 2 * with_sum)
        return FittedSpread(of_samples=np.maximum(of_samples, 0), of_donors=of_donors)

    def eta_variance(self, cell_mean_covariance: np.ndarray) -> np.ndarray:
        """Find what uncertainty about a sample's effects adds to the variance of its cells' η, (S, p).

        `cell_mean_covariance` is that of the channel means of ζ with those effects known, (S, M L, M L).
        """
        offsets = self.offsets
        n_samples, n_channels, n_latent = self.mean.shape
        # That of the offsets given f, then that of f, less the part of f that is the cells' own.
        variance = offsets.kept * (offsets.sample_variance + offsets.kept * offsets.shrink[offsets.donor])
        variance += offsets.kept**2 * self.fitted_spread.of_samples
        by_channel = cell_mean_covariance.reshape(n_samples, n_channels, n_latent, n_channels, n_latent)
        for features, channel, loadings in self._each_modality():
            variance[:, features] -= loadings.forms(by_channel[:, channel, :, channel])
        variance = np.maximum(variance, 0)
        if self.problem.known is not None:
            variance += self.problem.known.eta_variance
        return variance

    def _pair_samples(self) -> None:
        """List the pairs, and find the precision between their responses with the offsets integrated out."""
        offsets = self.offsets
        self.batches = _batches(offsets.donor, size_of_sample=self.evidence.cell_covariance.shape[-1])
        self.first, self.second = _samples_of_pairs(self.batches)
        self.on_diagonal = np.flatnonzero(self.first == self.second)

        self.pair_precision = offsets.weight[self.first] * offsets.weight[self.second]
        """(pairs, p)."""
        self.pair_precision *= -offsets.shrink[offsets.donor[self.first]]
        self.pair_precision[self.on_diagonal] += offsets.weight

        self._loadings = [
            linalg.RowProducts(self.parameters.loadings[modality.features], n_uses=len(self.first))
            for modality in self.problem.modalities
        ]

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
        log_det = self._solve(gradient, precision)
        log_det -= np.log(self.offsets.kept).sum() + np.log(self.offsets.donor_kept).sum()
        squares = np.vdot(whitened, prior_residual) - np.vdot(gradient, self.shift)

        self.mean = prior_mean + self.shift
        """Posterior mean of f, (S, M, L)."""
        self.residual = prior_residual - self._predict(self.shift, with_design=False)
        """What that leaves of the responses, (S, p)."""
        self.log_evidence = -0.5 * (squares + log_det)
        """The responses' log density, less the normalising constant of the noise."""

    def _infer_locations(self) -> None:
        offsets = self.offsets
        sample_pull = self.pull.sum(axis=1)
        donor_pull = offsets.by_donor(sample_pull)
        self.donor_location = offsets.free_donors[:, None] * donor_pull @ self.parameters.donor_covariance
        """u_j, (J, L)."""
        self.sample_location = offsets.free_samples[:, None] * sample_pull @ self.parameters.sample_covariance
        """u_s, (S, L)."""

    def _each_modality(self) -> Iterator[tuple[slice, int, linalg.RowProducts]]:
        """Yield each modality's features, its channel and its loadings."""
        for index, modality in enumerate(self.problem.modalities):
            yield modality.features, self.evidence.channel_of_modality[index], self._loadings[index]

    def _predict(self, latent: np.ndarray, *, with_design: bool) -> np.ndarray:
        """`Λ f`, or `ν + C x + Λ f`: (S, M, L) to (S, p)."""
        predicted = np.empty(self.evidence.response.shape)
        for features, channel, loadings in self._each_modality():
            predicted[:, features] = latent[:, channel] @ loadings.rows.T
            if with_design:
                predicted[:, features] += self.evidence.design[:, channel] @ self.parameters.coefficients[features].T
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
        Returns the log-determinant of all donors' systems.
        """
        self.pull = np.empty_like(gradient)
        """(S, M, L)."""
        self.shift = np.empty_like(gradient)
        """How far f moves from its prior mean, (S, M, L)."""
        self.pair_covariance = np.empty_like(precision)
        """The posterior covariance between a pair's f in each channel, (pairs, M, L, L)."""
        self.sample_curvature = np.empty_like(self.evidence.cell_covariance)
        """Each sample's block of the curvature, (S, M L, M L)."""
        log_det, self.donor_curvature, self.curvatures = parallel.total(
            partial(self._solve_batch, gradient, precision), self.batches, worthwhile=precision.size > THREADED_ENTRIES
        )
        return log_det

    def _solve_batch(
        self, gradient: np.ndarray, precision: np.ndarray, batch: Batch
    ) -> tuple[float, np.ndarray, list[np.ndarray]]:
        """Fill in these donors' rows. Return their log-determinant, and their curvature both folded and whole."""
        n_donors, n_samples = batch.samples.shape
        _, n_channels, n_latent = gradient.shape
        shape = (n_samples, n_channels, n_latent)
        size = n_samples * n_channels * n_latent
        prior_covariance = self._prior_covariance(batch).reshape(n_donors, size, size)
        data_precision = _between_samples(precision, batch).reshape(n_donors, size, size)

        system = data_precision @ prior_covariance + np.eye(size)
        gain = np.linalg.inv(system)
        pull = gain @ gradient[batch.samples].reshape(n_donors, size, 1)
        self.pull[batch.samples] = pull.reshape(n_donors, *shape)
        self.shift[batch.samples] = (prior_covariance @ pull).reshape(n_donors, *shape)

        covariance = _same_channel((prior_covariance @ gain).reshape(n_donors, *shape, *shape))
        first, second = linalg.triangle(n_samples)
        self.pair_covariance[batch.pairs] = linalg.symmetric(covariance[:, first, second])

        curvature = linalg.symmetric(gain @ data_precision)
        by_sample = curvature.reshape(n_donors, n_samples, -1, n_samples, n_channels * n_latent)
        self.sample_curvature[batch.samples] = same_sample(by_sample)

        _, log_dets = np.linalg.slogdet(system)
        return float(log_dets.sum()), fold_blocks(curvature, n_latent), [curvature]

    def _prior_covariance(self, batch: Batch) -> np.ndarray:
        """Find the prior covariance of each donor's f, (donors, samples, M, L, samples, M, L)."""
        n_donors, n_samples = batch.samples.shape
        shape = (n_samples, *self.evidence.cell_mean.shape[1:])
        covariance = np.empty((n_donors, *shape, *shape))
        # All channels of a sample share its location, and only its own cells add to that.
        location = self.location_covariance(batch).transpose(0, 1, 3, 2, 4)
        covariance[...] = location[:, :, None, :, :, None, :]
        within_sample = np.einsum("bsmksnl->bsmknl", covariance)
        within_sample += self.evidence.cell_covariance[batch.samples].reshape(within_sample.shape)
        return covariance


def fold_blocks(matrices: np.ndarray, size: int) -> np.ndarray:
    """Add up all the square blocks of this size in a stack of matrices."""
    n_blocks = matrices.shape[-1] // size
    return matrices.sum(axis=0).reshape(n_blocks, size, n_blocks, size).sum(axis=(0, 2))


def same_sample(matrices: np.ndarray) -> np.ndarray:
    """View the blocks of (donors, samples, a, samples, b) that lie within a sample, as (donors, samples, a, b)."""
    return np.einsum("bsisj->bsij", matrices)


def _same_channel(matrices: np.ndarray) -> np.ndarray:
    """View the blocks of a covariance of f that lie within a channel, as (donors, samples, samples, M, L, L)."""
    return np.einsum("bsmktml->bstmkl", matrices)


def _between_samples(of_pairs: np.ndarray, batch: Batch) -> np.ndarray:
    """Spread (pairs, M, L, L) over (donors, samples, M, L, samples, M, L). Different channels get zero."""
    n_donors, n_samples = batch.samples.shape
    shape = (n_samples, *of_pairs.shape[1:3])
    matrices = np.zeros((n_donors, *shape, *shape))
    _same_channel(matrices)[...] = of_pairs[batch.pairs[:, linalg.positions(n_samples)]]
    return matrices


def _batches(donor_of_sample: np.ndarray, size_of_sample: int) -> list[Batch]:
    """Batch the donors, and number their pairs. Samples are in their donors' order."""
    sample_counts = np.bincount(donor_of_sample)
    sample_starts = np.cumsum(sample_counts) - sample_counts
    pair_counts = sample_counts * (sample_counts + 1) // 2
    pair_starts = np.cumsum(pair_counts) - pair_counts
    batches = []
    for n_samples in np.unique(sample_counts).tolist():
        alike = np.flatnonzero(sample_counts == n_samples)
        n_pairs = n_samples * (n_samples + 1) // 2
        n_entries = len(alike) * (n_samples * size_of_sample) ** 2
        n_batches = min(1 + n_entries // BATCH_ENTRIES, len(alike))
        for donors in np.array_split(alike, n_batches):
            samples = sample_starts[donors, None] + np.arange(n_samples)
            pairs = pair_starts[donors, None] + np.arange(n_pairs)
            batches.append(Batch(donors, samples, pairs))
    return batches


def _samples_of_pairs(batches: list[Batch]) -> tuple[np.ndarray, np.ndarray]:
    """Find the first and the second sample of each pair."""
    n_pairs = sum(batch.pairs.size for batch in batches)
    first = np.empty(n_pairs, dtype=np.intp)
    second = np.empty(n_pairs, dtype=np.intp)
    for batch in batches:
        rows, columns = linalg.triangle(batch.samples.shape[1])
        first[batch.pairs] = batch.samples[:, rows]
        second[batch.pairs] = batch.samples[:, columns]
    return first, second
