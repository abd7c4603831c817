"""Each feature's regression on the design and the scores, with its offsets integrated out."""

from __future__ import annotations

import numpy as np

from .._model.structure import Structure
from .._posterior.donors import DonorPosterior
from .._util import linalg, parallel
from .priors import COEFFICIENT_SD
from .similar_slopes import SimilarEquations, are_similar
from .step_length import safe_share
from .summaries import Summaries, WithinSums


def slope_change(structure: Structure, summaries: Summaries, ridge: np.ndarray) -> np.ndarray:
    """Take a Newton step for each feature's slopes, (p, c + L)."""
    donors = summaries.donors
    problem = donors.problem
    slopes = donors.parameters.slopes
    is_held = structure.held_slopes
    pieces = []
    for index, modality in enumerate(problem.modalities):
        within = summaries.within[index]
        channel = donors.evidence.channel_of_modality[index]
        precision = ridge * modality.family.shrinks_slopes
        mask = structure.slope_mask[modality.features]
        system: SimilarEquations | _NormalEquations
        if are_similar(donors, within, mask) and not precision.any() and not is_held.any():
            system = SimilarEquations(donors, within, channel, modality.features, is_free=mask[0])
        else:
            system = _NormalEquations(donors, within, channel, modality.features, precision, is_held)
        pieces += [(system, features) for features in system.pieces()]

    def solve(piece: tuple[SimilarEquations | _NormalEquations, slice]) -> list[np.ndarray]:
        system, features = piece
        return [system.solve(features, slopes[features], structure.slope_mask[features])]

    change = np.vstack(parallel.total(solve, pieces, worthwhile=slopes.size * slopes.shape[1] > 2**18)) - slopes
    if summaries.extremes is not None:
        largest_change = np.abs(summaries.extremes @ change.T).max(axis=0)
        change *= safe_share(largest_change * problem.has_curved_link)[:, None]
    return change


def loading_variances(structure: Structure, summaries: Summaries, axes: np.ndarray) -> np.ndarray:
    """Find the sampling variances of `loadings @ axes` as if the scores were known, (p, axes)."""
    donors = summaries.donors
    n_design = len(structure.latent_columns)
    directions = np.pad(axes, ((n_design, 0), (0, 0)))
    # Rounding can leave a rare count's equations indefinite.
    ridge = np.eye(len(directions)) / COEFFICIENT_SD**2
    variances = []
    for index, modality in enumerate(donors.problem.modalities):
        within = summaries.within[index]
        channel = donors.evidence.channel_of_modality[index]
        mask = structure.slope_mask[modality.features]
        if within.gram_scale is not None and (mask == mask[0]).all():
            similar = SimilarEquations(donors, within, channel, modality.features, is_free=mask[0])
            variances.append(similar.variances(directions))
            continue
        system = _NormalEquations(donors, within, channel, modality.features, ridge, structure.held_slopes)
        variances += [system.variances(piece, directions, structure.slope_mask[piece]) for piece in system.pieces()]
    return np.clip(np.vstack(variances), 1e-12, COEFFICIENT_SD**2)


class _NormalEquations:
    """One modality's regressions: the sums within samples, plus those of the samples' means."""

    def __init__(
        self,
        donors: DonorPosterior,
        within: WithinSums,
        channel: int,
        features: slice,
        ridge: np.ndarray,
        is_held: np.ndarray,
    ) -> None:
        self.is_held = is_held
        self.donors, self.within, self.features, self.ridge = donors, within, features, linalg.pack(ridge[None])
        self.has_offsets = bool(donors.problem.hierarchy.levels)
        self.means = np.hstack([donors.evidence.design[:, channel], donors.mean[:, channel]])
        moments = linalg.symmetric(self.means[donors.first, :, None] * self.means[donors.second, None, :])
        n_latent = donors.mean.shape[2]
        moments[:, -n_latent:, -n_latent:] += donors.pair_covariance[:, channel]
        self.pair_moments = linalg.pack(moments) * np.where(donors.first == donors.second, 1, 2)

    def pieces(self) -> list[slice]:
        size = max(2**17 // len(self.ridge), 64) * (1 if self.has_offsets or self.within.gram_scale is None else 64)
        start, stop = self.features.start, self.features.stop
        return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]

    def solve(self, features: slice, current: np.ndarray, mask: np.ndarray) -> np.ndarray:
        within, offsets = self.within, self.donors.offsets.of_features(features)
        columns = slice(features.start - self.features.start, features.stop - self.features.start)
        pair_precision, response = self.donors.pair_precision[:, features], self.donors.evidence.response[:, features]
        right, current = within.cross[:, columns], current * mask
        if within.tilt is not None:
            tilt = within.tilt[columns].T
            whitened = offsets.whiten(response + (tilt * current.T).sum(axis=0))
            right = right + tilt * whitened.sum(axis=0)
        else:
            whitened = offsets.whiten(response)
        right = right + self.means.T @ whitened

        is_plain = not self.has_offsets and not self.is_held.any()
        if within.gram_scale is not None and is_plain and (mask == mask[0]).all():
            # Every feature has the same equations, up to its ψ.
            scale = within.gram_scale[columns]
            gram = within.gram + self.pair_moments @ pair_precision[:, :1] / scale[0]
            damping = _restrict(gram, mask[:1])
            return (linalg.unpack(linalg.invert(gram)[0])[0] @ (right * mask.T / scale + damping * current.T)).T
        gram = self._gram(features)
        if self.is_held.any():
            right -= linalg.times_packed(gram, (current * self.is_held).T)
            mask = mask & ~self.is_held
        damping = _restrict(gram, mask)
        return np.where(self.is_held, current, linalg.solve_packed(gram, right * mask.T + damping * current.T).T)

    def variances(self, features: slice, directions: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Find the sampling variances of `slopes @ directions`, (features, directions)."""
        gram = self._gram(features)
        _restrict(gram, mask)
        forms = linalg.outer(directions.T) * linalg.multiplicity(len(directions))
        return linalg.invert(gram)[0].T @ forms

    def _gram(self, features: slice) -> np.ndarray:
        """Form each feature's packed equations."""
        within = self.within
        columns = slice(features.start - self.features.start, features.stop - self.features.start)
        gram = self.pair_moments @ self.donors.pair_precision[:, features] + self.ridge
        gram += within.gram[:, columns] if within.gram_scale is None else within.gram * within.gram_scale[columns]
        if within.tilt is not None:
            # The samples' regressors are `means + tilt`.
            tilt = within.tilt[columns].T
            ones = self.donors.offsets.of_features(features).whiten(np.ones((len(self.means), tilt.shape[1])))
            partner = self.means.T @ ones + tilt * ones.sum(axis=0) / 2
            rows, others = linalg.triangle(len(tilt))
            gram += tilt[rows] * partner[others] + partner[rows] * tilt[others]
        return gram


def _restrict(gram: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Pin the slopes that aren't free, in place. Add and return a damping that holds those the data don't determine."""
    diagonal = np.diag(linalg.positions(mask.shape[1]))
    for column in np.flatnonzero(~mask.all(axis=0)):
        gram[linalg.positions(mask.shape[1])[column]] *= mask[:, column]
    damping = 1e-8 * np.abs(gram[diagonal]) + 1e-8 + ~mask.T
    gram[diagonal] += damping
    return damping
