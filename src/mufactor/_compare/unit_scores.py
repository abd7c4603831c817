"""One unshrunk score for each unit and factor, from the stored projections."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._fit.result import FitResult
from .._posterior.unshrunk import Projections, weight_of_mean
from .._util.grouping import mean_by, sum_by, tiles
from .units import Units


class Evidence(NamedTuple):
    """What each of the model's modalities says about a typical sample's D scores."""

    full: np.ndarray
    """The information from all features, (D, D)."""
    information: np.ndarray
    """That from each modality's included features, (modalities, D, D)."""
    spurious: np.ndarray
    """What the errors of a modality's loadings would seem to give about a factor that it doesn't have."""

    @classmethod
    def of(cls, fit: FitResult, included: np.ndarray | None = None) -> Evidence:
        sizes = fit.effects.sample_sizes
        loadings = fit.score_loadings
        weight = weight_of_mean(fit.mean_weight * sizes.mean(), fit.parameters)
        kept = weight if included is None else weight * included
        owns = fit.schema.spans
        information = np.array([(loadings[own].T * kept[own]) @ loadings[own] for own in owns])
        spurious = np.array([(kept[own] / fit.mean_weight[own]).sum() / sizes.sum() for own in owns])
        return cls((loadings.T * weight) @ loadings, information, spurious)

    def determines(self, modalities: np.ndarray) -> np.ndarray:
        """Say which factors these modalities determine. Any other's score would be noise around zero."""
        ridge = 1e-12 * np.trace(self.full) * np.eye(len(self.full))
        matrices = self.full, self.information[modalities].sum(axis=0)
        best, own = (1 / np.diag(np.linalg.inv(matrix + ridge)) for matrix in matrices)
        enough = np.minimum(best / 2, np.maximum(10 * self.spurious[modalities].sum(), best / 20))
        return own > np.maximum(enough, 1e3 * ridge[0, 0])


class UnitScores:
    """Scores of the factors and donor factors. Units with the same `peers` code use the same modalities."""

    def __init__(
        self, projections: Projections, observed: np.ndarray, units: Units, peers: np.ndarray, evidence: Evidence
    ) -> None:
        self.projections, self.units, self.evidence, self.observed = projections, units, evidence, observed
        self.counts = sum_by(units.of_cell, observed, len(units))
        # Another set of modalities brings other offsets, which wouldn't cancel between a donor's units.
        lacking = (self.counts == 0) & self.counts.any(axis=1, keepdims=True)
        self.used = (self.counts > 0) & (sum_by(peers, lacking, peers.max() + 1) == 0)[peers]
        self.means = sum_by(units.of_cell, projections.values, len(units)) / np.maximum(self.counts, 1)[..., None]

    def values(self) -> np.ndarray:
        """Find the scores, (units, D). They are NaN where a unit's modalities don't determine a factor."""
        values = np.full((len(self.units), self.means.shape[-1]), np.nan)
        for rows, modalities, inverse in self._patterns():
            values[rows] = self.means[rows][:, modalities].sum(axis=1) @ inverse
        return values

    def standard_errors(self) -> np.ndarray:
        """Find the scores' errors from the sampling of cells, or from measurement where every unit is one row."""
        errors, sizes = np.full((len(self.units), self.means.shape[-1]), np.nan), self.units.sizes
        for rows, modalities, inverse in self._patterns():
            cells, squares = np.flatnonzero(rows[self.units.of_cell]), np.zeros_like(errors)
            for tile in tiles(len(cells), self.means[0].size):
                own, unit = cells[tile], self.units.of_cell[cells[tile]]
                share = self.observed[own] * modalities / np.maximum(self.counts[unit], 1)
                parts = np.einsum("im,imd->id", share, self.projections.values[own] - self.means[unit]) @ inverse
                squares += sum_by(unit, parts**2, len(sizes))
            variances = squares[rows] * (sizes / np.maximum(sizes - 1, 1))[rows, None]
            if (single := sizes[rows] == 1).all():
                variances[:] = np.diag(inverse)
            else:
                variances[single] = (variances * sizes[rows, None])[~single].mean(axis=0)
            errors[rows] = np.sqrt(variances)
        return errors

    def _patterns(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the units that use a set of modalities, the set, and what turns their projections into scores."""
        codes = self.used @ 2 ** np.arange(self.used.shape[1])
        for code, first in zip(*np.unique(codes, return_index=True), strict=True):
            if (modalities := self.used[first]).any():
                inverse = np.linalg.pinv(self.projections.information[modalities].sum(axis=0), 1e-12, hermitian=True)
                yield codes == code, modalities, np.where(self.evidence.determines(modalities), inverse, np.nan)


def spread_within(scores: np.ndarray, own_variance: np.ndarray, units: Units, groups: np.ndarray) -> np.ndarray:
    """Estimate the true scores' standard deviation within the units of each group, (groups, factors).

    `own_variance` is each unit's mean posterior variance, less the part that its cells share.
    """
    squares = np.zeros(own_variance.shape)
    means = mean_by(units.of_cell, scores, len(units))
    for tile in tiles(len(scores), scores.shape[1], entries=max(2**19, squares.size)):
        squares += sum_by(units.of_cell[tile], (scores[tile] - means[units.of_cell[tile]]) ** 2, len(units))
    df, n_groups = units.sizes[:, None] - 1.0, groups.max() + 1
    total = sum_by(groups, df, n_groups)
    total[total == 0] = np.nan
    observed = sum_by(groups, squares, n_groups) / total
    reliability = np.clip(1 - sum_by(groups, df * own_variance, n_groups) / total, 1e-6, 1)
    # A posterior mean is the true score times its reliability r, plus noise of variance r (1 - r).
    variance = (observed - reliability * (1 - reliability)) / reliability**2
    return np.sqrt(np.where(variance > 0, variance, np.nan))
