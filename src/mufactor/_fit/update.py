"""One step of the parameters, from either engine's summaries."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._model.parameters import Parameters
from .._model.problem import Problem
from .._model.structure import Structure
from .._posterior.donors import DonorPosterior
from .._util import linalg, parallel
from .expansion import Expansion
from .priors import Prior
from .summaries import Summaries, WithinSums

DF_RANGE = 1.0, 200.0
LARGEST_ETA_STEP = 3.0


class Step(NamedTuple):
    """The new parameters, and what an engine needs to carry its columns state over to them."""

    parameters: Parameters
    slope_change: np.ndarray
    """Before the change of basis."""
    basis: np.ndarray
    cell_shift: np.ndarray
    """The regression of ζ on the design that has been taken out of it, (L, c)."""
    location: np.ndarray
    """What is left of `u_j + u_s`, before the change of basis."""


class Updater:
    """A Newton step for each feature, a fixed-point step for each variance, then the expansion step."""

    def __init__(self, problem: Problem, structure: Structure) -> None:
        self.problem, self.structure, self.expansion = problem, structure, Expansion(problem, structure)
        self.has_offsets = problem.hierarchy.has_donors or problem.hierarchy.has_samples

    def __call__(self, parameters: Parameters, summaries: Summaries, prior: Prior) -> Step:
        change = self._slope_change(parameters, summaries, prior)
        slopes, n_design = parameters.slopes + change, parameters.coefficients.shape[1]
        stepped = replace(
            parameters,
            coefficients=slopes[:, :n_design],
            loadings=slopes[:, n_design:],
            df=self._df(parameters, summaries),
            **self._variances(parameters, summaries, prior),
        )
        expanded, basis, cell_shift, location = self.expansion(stepped, summaries, prior)
        return Step(expanded, change, basis, cell_shift, location)

    def _slope_change(self, parameters: Parameters, summaries: Summaries, prior: Prior) -> np.ndarray:
        """Regress each feature on the design and the scores, with its offsets integrated out."""
        donors, slopes = summaries.donors, parameters.slopes
        equations = [
            _NormalEquations(
                donors, within, channel, modality.features, prior.ridge(parameters) * modality.family.shrinks_slopes
            )
            for modality, within, channel in zip(
                self.problem.modalities, summaries.within, donors.evidence.channel_of_modality, strict=True
            )
        ]

        def solve(piece: tuple[_NormalEquations, slice]) -> list[np.ndarray]:
            system, features = piece
            return [system.solve(features, slopes[features], self.structure.slope_mask[features], self.has_offsets)]

        pieces = [(system, features) for system in equations for features in system.pieces(self.has_offsets)]
        change = np.vstack(parallel.total(solve, pieces, worthwhile=slopes.size * slopes.shape[1] > 2**18)) - slopes
        if summaries.extent is not None:
            reach = np.linalg.norm(change * summaries.extent, axis=1) * self.problem.has_curved_link
            change /= np.maximum(reach / LARGEST_ETA_STEP, 1)[:, None]
        return change

    def _variances(self, parameters: Parameters, summaries: Summaries, prior: Prior) -> dict[str, np.ndarray]:
        """Compare the squared whitened residuals of the samples' means with what the variances lead one to expect."""
        donors, hierarchy, variances = summaries.donors, self.problem.hierarchy, {}
        offsets, whitened = donors.offsets, donors.offsets.whiten(donors.residual)
        if hierarchy.has_samples:
            observed, expected = donors.squared_residuals
            information = 2 * (donors.pair_precision**2).sum(axis=0) - (expected**2).sum(axis=0)
            sums = observed.sum(axis=0), expected.sum(axis=0), information
            variances["sample_variance"] = _offset_variance(parameters, "sample", prior, *sums)
        if hierarchy.has_donors:
            squares = offsets.by_donor(whitened) ** 2 + offsets.donor_kept**2 * donors.fitted_spread[1]
            precision = offsets.donor_weight * offsets.donor_kept
            sums = squares.sum(axis=0), precision.sum(axis=0), (precision**2).sum(axis=0)
            variances["donor_variance"] = _offset_variance(parameters, "donor", prior, *sums)

        gradient, information = prior.dispersion_slopes(parameters)
        of_data = summaries.slopes[0] + prior.dispersion_spent / 2
        centre_step = prior.centre_step(of_data, summaries.slopes[1], gradient, prior.alpha_precision)
        gradient = gradient + of_data + prior.alpha_precision * centre_step + summaries.slopes_of_means.dispersion
        information = information + summaries.slopes[1] + summaries.slopes_of_means.dispersion_information
        psi = parameters.dispersion * _pooled_factor(gradient, information, self.structure.noise_groups)
        psi = np.clip(psi, *self.problem.by_feature(lambda family: family.dispersion_range).T)
        return variances | {"dispersion": psi}

    def _df(self, parameters: Parameters, summaries: Summaries) -> np.ndarray:
        if not any(modality.family.has_df for modality in self.problem.modalities):
            return parameters.df
        slopes = summaries.slopes
        factor = _pooled_factor(slopes.df, slopes.df_information, self.problem.modality_of_feature)
        return np.clip(parameters.df * np.clip(factor, 0.6, 1.5), *DF_RANGE)


def _offset_variance(
    parameters: Parameters, name: str, prior: Prior, observed: np.ndarray, expected: np.ndarray, information: np.ndarray
) -> np.ndarray:
    """Multiply τ² or ω² by the ratio of the two sides of its stationarity condition."""
    old, level = getattr(parameters, f"{name}_variance"), getattr(prior, name)
    count = old * expected - level.spent
    unit = prior.unit(parameters)
    pull = level.offset_df * (level.ratio * unit / old - 1)
    centre = level.ratio * np.exp(
        prior.centre_step(old * observed - count, old**2 * information, pull, level.offset_df)
    )
    squares = old**2 * observed + level.offset_df * np.maximum(centre, level.least_ratio) * unit
    return np.maximum(squares / (count + level.offset_df), 1e-12)


def _pooled_factor(gradient: np.ndarray, information: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Take a scoring step for a scale that each group of features shares. It is exact for a Gaussian variance."""
    ratio = np.bincount(groups, gradient) / np.maximum(np.bincount(groups, information), 1e-300)
    return np.clip(1 + ratio, 0.2, 5)[groups]


class _NormalEquations:
    """One modality's regressions: the sums within samples, plus those of the samples' means."""

    def __init__(
        self, donors: DonorPosterior, within: WithinSums, channel: int, features: slice, ridge: np.ndarray
    ) -> None:
        self.donors, self.within, self.features, self.ridge = donors, within, features, linalg.pack(ridge[None])
        self.means = np.hstack([donors.evidence.design[:, channel], donors.mean[:, channel]])
        moments = linalg.symmetric(self.means[donors.first, :, None] * self.means[donors.second, None, :])
        n_latent = donors.mean.shape[2]
        moments[:, -n_latent:, -n_latent:] += donors.pair_covariance[:, channel]
        self.pair_moments = linalg.pack(moments) * np.where(donors.first == donors.second, 1, 2)

    def pieces(self, has_offsets: bool) -> list[slice]:
        size = max(2**17 // len(self.ridge), 64) * (1 if has_offsets or self.within.gram_scale is None else 64)
        start, stop = self.features.start, self.features.stop
        return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]

    def solve(self, features: slice, current: np.ndarray, mask: np.ndarray, has_offsets: bool) -> np.ndarray:
        within, offsets = self.within, self.donors.offsets.of_features(features)
        columns = slice(features.start - self.features.start, features.stop - self.features.start)
        pair_precision, response = self.donors.pair_precision[:, features], self.donors.evidence.response[:, features]
        right, current = within.cross[:, columns], current * mask
        if within.tilt is not None:
            tilt = within.tilt[:, columns]
            whitened = offsets.whiten(response + np.einsum("spd,pd->sp", tilt, current))
            right = right + np.einsum("spd,sp->dp", tilt, whitened)
        else:
            whitened = offsets.whiten(response)
        right = right + self.means.T @ whitened

        if within.gram_scale is not None and not has_offsets and (mask == mask[0]).all():
            # Every feature has the same equations, up to its ψ.
            scale = within.gram_scale[columns]
            gram = within.gram + self.pair_moments @ pair_precision[:, :1] / scale[0]
            damping = _restrict(gram, mask[:1])
            return (linalg.unpack(linalg.invert(gram)[0])[0] @ (right * mask.T / scale + damping * current.T)).T
        gram = self.pair_moments @ pair_precision + self.ridge
        gram += within.gram[:, columns] if within.gram_scale is None else within.gram * within.gram_scale[columns]
        if within.tilt is not None:
            left = (tilt + 2 * self.means[:, None]).transpose(1, 2, 0)
            pulled = np.stack([offsets.whiten(column) for column in np.moveaxis(tilt, 2, 0)], axis=2)
            gram += linalg.pack(linalg.symmetric(left @ pulled.transpose(1, 0, 2)))
        damping = _restrict(gram, mask)
        return linalg.solve_packed(gram, right * mask.T + damping * current.T).T


def _restrict(gram: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Pin the slopes that aren't free, in place. Add and return a damping that holds those the data don't determine."""
    diagonal = np.diag(linalg.positions(mask.shape[1]))
    for column in np.flatnonzero(~mask.all(axis=0)):
        gram[linalg.positions(mask.shape[1])[column]] *= mask[:, column]
    damping = 1e-8 * np.abs(gram[diagonal]) + 1e-8 + ~mask.T
    gram[diagonal] += damping
    return damping
