"""The joint Gaussian posterior of each donor's effects and those of its samples.

Either engine reduces a sample to a weighted mean of each feature:

    response = ν + C x + Λ f + offset + noise of variance 1 / weight

Here f is the mean score of the cells in the feature's channel, with the prior `B x + u_j + u_s + cell mean`.
The offsets `b_j + b_s` are integrated out feature by feature, which leaves one small dense problem in the f of
each donor. No prior covariance is inverted, so any of them may be singular.
"""

from __future__ import annotations

import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._model.parameters import Parameters
from .._model.problem import Problem
from .._util import linalg, parallel
from .._util.grouping import sum_by


class SampleMeans(NamedTuple):
    """With S samples, M channels and L latent columns."""

    response: np.ndarray
    weight: np.ndarray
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
    pairs: np.ndarray


class Offsets:
    """Each feature's offsets, for given residuals of the samples' means."""

    def __init__(self, problem: Problem, parameters: Parameters, weight: np.ndarray) -> None:
        hierarchy, known = problem.hierarchy, problem.known
        self.donor, self.n_donors = hierarchy.donor_of_sample, hierarchy.n_donors
        self.free_donors = np.ones(self.n_donors) if known is None else 1.0 - known.donor_is_known
        self.free_samples = np.ones(len(self.donor)) if known is None else 1.0 - known.sample_is_known
        donor_variance = self.free_donors[:, None] * parameters.donor_variance
        self.sample_variance = self.free_samples[:, None] * parameters.sample_variance
        self.kept = 1 / (1 + self.sample_variance * weight)
        self.weight = weight * self.kept
        self.donor_weight = self.by_donor(self.weight)
        self.donor_kept = 1 / (1 + donor_variance * self.donor_weight)
        self.shrink = donor_variance * self.donor_kept

    def of_features(self, features: slice) -> Offsets:
        view = copy.copy(self)
        for name in ("sample_variance", "kept", "weight", "donor_weight", "donor_kept", "shrink"):
            setattr(view, name, getattr(self, name)[:, features])
        return view

    def by_donor(self, values: np.ndarray) -> np.ndarray:
        return values if self.n_donors == len(self.donor) else sum_by(self.donor, values, self.n_donors)

    def of_donors(self, residual: np.ndarray) -> np.ndarray:
        return self.shrink * self.by_donor(self.weight * residual)

    def whiten(self, residual: np.ndarray) -> np.ndarray:
        """Multiply by the precision of offsets and noise together."""
        return self.weight * (residual - self.of_donors(residual)[self.donor])

    def of_samples(self, residual: np.ndarray) -> np.ndarray:
        """Estimate `b_j + b_s`."""
        return self.of_donors(residual)[self.donor] + self.sample_variance * self.whiten(residual)


class DonorPosterior:
    """Solves on construction."""

    def __init__(self, problem: Problem, parameters: Parameters, evidence: SampleMeans) -> None:
        self.problem, self.parameters, self.evidence = problem, parameters, evidence
        self.offsets = offsets = Offsets(problem, parameters, evidence.weight)
        self.batches, self.first, self.second = _batches(offsets.donor, evidence.cell_covariance.shape[-1])
        self.on_diagonal = np.flatnonzero(self.first == self.second)
        self.pair_precision = offsets.weight[self.first] * offsets.weight[self.second]
        self.pair_precision *= -offsets.shrink[offsets.donor[self.first]]
        self.pair_precision[self.on_diagonal] += offsets.weight
        self.rows = [linalg.RowProducts(parameters.loadings[m.features], len(self.first)) for m in problem.modalities]

        known = problem.known
        self.known_location = np.zeros_like(evidence.cell_mean[:, 0]) if known is None else known.location
        prior_mean = evidence.design @ parameters.latent_coefficients.T + evidence.cell_mean
        prior_mean += self.known_location[:, None]
        prior_residual = evidence.response - self._predict(prior_mean) - (0 if known is None else known.offsets)
        whitened = offsets.whiten(prior_residual)
        gradient, precision = self._information(whitened)
        log_det = self._solve(gradient, precision)
        log_det -= np.log(offsets.kept).sum() + np.log(offsets.donor_kept).sum()
        self.mean = prior_mean + self.shift
        """Posterior mean of f, (S, M, L)."""
        self.residual = prior_residual - self._predict(self.shift, with_design=False)
        self.log_evidence = -0.5 * (np.vdot(whitened, prior_residual) - np.vdot(gradient, self.shift) + log_det)
        """The responses' log density, less the normalising constant of the noise."""
        sample_pull = self.pull.sum(axis=1)
        self.donor_location = offsets.free_donors[:, None] * offsets.by_donor(sample_pull) @ parameters.donor_covariance
        self.sample_location = offsets.free_samples[:, None] * sample_pull @ parameters.sample_covariance

    @property
    def location(self) -> np.ndarray:
        """`u_j + u_s` for each sample."""
        return self.known_location + self.donor_location[self.offsets.donor] + self.sample_location

    @property
    def sample_offsets(self) -> np.ndarray:
        """`b_j + b_s` for each sample, without the donor factors' share."""
        known = self.problem.known
        return self.offsets.of_samples(self.residual) + (0 if known is None else known.offsets)

    def _predict(self, latent: np.ndarray, with_design: bool = True) -> np.ndarray:
        out = np.empty(self.evidence.response.shape)
        for modality, channel in zip(self.problem.modalities, self.evidence.channel_of_modality, strict=True):
            features = modality.features
            out[:, features] = latent[:, channel] @ self.parameters.loadings[features].T
            if with_design:
                out[:, features] += self.evidence.design[:, channel] @ self.parameters.coefficients[features].T
        return out

    def _information(self, whitened: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, n_channels, n_latent = self.evidence.cell_mean.shape
        gradient = np.zeros(self.evidence.cell_mean.shape)
        precision = np.zeros((len(self.first), n_channels, n_latent, n_latent))
        channels = self.evidence.channel_of_modality
        for modality, channel, rows in zip(self.problem.modalities, channels, self.rows, strict=True):
            gradient[:, channel] += whitened[:, modality.features] @ rows.rows
            precision[:, channel] += rows.grams(self.pair_precision[:, modality.features])
        return gradient, precision

    def location_covariance(self, batch: Batch) -> np.ndarray:
        """Prior covariance of `u_j + u_s` between a donor's samples, (donors, S, S, L, L)."""
        of_donor = self.offsets.free_donors[batch.donors, None, None, None, None] * self.parameters.donor_covariance
        same_sample = self.offsets.free_samples[batch.samples][:, :, None] * np.eye(batch.samples.shape[1])
        return of_donor + same_sample[..., None, None] * self.parameters.sample_covariance

    def _solve(self, gradient: np.ndarray, precision: np.ndarray) -> float:
        """Find `pull` and `curvature`, the slope and minus the Hessian of the log evidence in f's prior mean.

        Anything with prior covariance Z with f then moves by `Z pull`, and loses covariance `Z curvature Z'`.
        """
        self.pull, self.shift = np.empty_like(gradient), np.empty_like(gradient)
        self.pair_covariance = np.empty_like(precision)
        self.sample_curvature = np.empty_like(self.evidence.cell_covariance)
        log_det, self.donor_curvature, self.curvatures = parallel.total(
            lambda batch: self._solve_batch(batch, gradient, precision), self.batches, worthwhile=precision.size > 2**15
        )
        return log_det

    def _solve_batch(
        self, batch: Batch, gradient: np.ndarray, precision: np.ndarray
    ) -> tuple[float, np.ndarray, list[np.ndarray]]:
        (n_donors, n_samples), (n_channels, n_latent) = batch.samples.shape, gradient.shape[1:]
        shape, size = (n_samples, n_channels, n_latent), n_samples * n_channels * n_latent
        prior: np.ndarray = np.empty((n_donors, *shape, *shape))
        data = np.zeros_like(prior)
        prior[...] = self.location_covariance(batch).transpose(0, 1, 3, 2, 4)[:, :, None, :, :, None, :]
        own = np.einsum("bsmksnl->bsmknl", prior)
        own += self.evidence.cell_covariance[batch.samples].reshape(own.shape)
        np.einsum("bsmktml->bstmkl", data)[...] = precision[batch.pairs[:, linalg.positions(n_samples)]]
        prior, data = prior.reshape(-1, size, size), data.reshape(-1, size, size)

        system = data @ prior + np.eye(size)
        gain = np.linalg.inv(system)
        pull = gain @ gradient[batch.samples].reshape(-1, size, 1)
        self.pull[batch.samples] = pull.reshape(-1, *shape)
        self.shift[batch.samples] = (prior @ pull).reshape(-1, *shape)
        covariance = np.einsum("bsmktml->bstmkl", (prior @ gain).reshape(-1, *shape, *shape))
        self.pair_covariance[batch.pairs] = linalg.symmetric(covariance[:, *linalg.triangle(n_samples)])
        curvature = linalg.symmetric(gain @ data)
        blocks = curvature.reshape(n_donors, n_samples, -1, n_samples, n_channels * n_latent)
        self.sample_curvature[batch.samples] = np.einsum("bsisj->bsij", blocks)
        return float(np.linalg.slogdet(system)[1].sum()), fold_blocks(curvature, n_latent), [curvature]

    @cached_property
    def squared_residuals(self) -> tuple[np.ndarray, np.ndarray]:
        """The expected squares of the samples' whitened residuals: given the data, and under the model, (S, p)."""
        whitened = self.offsets.whiten(self.residual)
        observed = whitened**2 + self.offsets.weight**2 * self.fitted_spread[0]
        return observed, self.pair_precision[self.on_diagonal]

    @cached_property
    def fitted_spread(self) -> tuple[np.ndarray, np.ndarray]:
        """Posterior variances of `λ'f`: of each sample's less its donor's offset, and of each donor's weighted sum."""
        offsets, forms = self.offsets, np.empty(self.pair_precision.shape)
        channels = self.evidence.channel_of_modality
        for modality, channel, rows in zip(self.problem.modalities, channels, self.rows, strict=True):
            forms[:, modality.features] = rows.forms(self.pair_covariance[:, channel])
        own = forms[self.on_diagonal]
        if len(own) == len(forms):
            return own * offsets.donor_kept**2, own * offsets.weight**2
        weighted = sum_by(self.first, forms * offsets.weight[self.second], len(own))
        weighted += sum_by(self.second, forms * offsets.weight[self.first], len(own)) - own * offsets.weight
        of_donor = offsets.by_donor(weighted * offsets.weight)
        shrink = offsets.shrink[offsets.donor]
        return np.maximum(own + shrink * (shrink * of_donor[offsets.donor] - 2 * weighted), 0), of_donor

    def eta_variance(self, cell_mean_covariance: np.ndarray) -> np.ndarray:
        """Find what uncertainty about a sample's effects adds to the variance of its cells' η, (S, p).

        `cell_mean_covariance` is that of the channel means of ζ with those effects known, (S, M L, M L).
        """
        offsets, (n_samples, n_channels, n_latent) = self.offsets, self.mean.shape
        variance = offsets.kept * (offsets.sample_variance + offsets.kept * offsets.shrink[offsets.donor])
        variance += offsets.kept**2 * self.fitted_spread[0]
        blocks = cell_mean_covariance.reshape(n_samples, n_channels, n_latent, n_channels, n_latent)
        channels = self.evidence.channel_of_modality
        for modality, channel, rows in zip(self.problem.modalities, channels, self.rows, strict=True):
            variance[:, modality.features] -= rows.forms(blocks[:, channel, :, channel])
        return np.maximum(variance, 0) + (0 if self.problem.known is None else self.problem.known.eta_variance)


def fold_blocks(matrices: np.ndarray, size: int) -> np.ndarray:
    """Add up all the square blocks of this size in a stack of matrices."""
    n_blocks = matrices.shape[-1] // size
    return matrices.sum(axis=0).reshape(n_blocks, size, n_blocks, size).sum(axis=(0, 2))


def _batches(donor_of_sample: np.ndarray, size: int) -> tuple[list[Batch], np.ndarray, np.ndarray]:
    """Batch the donors, and list each pair of samples that share one. Samples are in their donors' order."""
    counts = np.bincount(donor_of_sample)
    sample_starts = np.cumsum(counts) - counts
    pair_counts = counts * (counts + 1) // 2
    pair_starts = np.cumsum(pair_counts) - pair_counts
    first, second = np.empty((2, pair_counts.sum()), dtype=np.intp)
    batches = []
    for count in np.unique(counts).tolist():
        alike = np.flatnonzero(counts == count)
        for donors in np.array_split(alike, min(1 + len(alike) * (count * size) ** 2 // 2**16, len(alike))):
            samples = sample_starts[donors, None] + np.arange(count)
            pairs = pair_starts[donors, None] + np.arange(count * (count + 1) // 2)
            first[pairs], second[pairs] = (samples[:, index] for index in linalg.triangle(count))
            batches.append(Batch(donors, samples, pairs))
    return batches, first, second
