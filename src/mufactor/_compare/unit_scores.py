"""One unshrunk score for each unit and factor, from the stored projections.

The D scores are the factors', then the donor factors'.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._fit.result import FitResult
from .._posterior.unshrunk import Projections, weight_of_mean
from .._util.grouping import cross, mean_by, sum_by, tiles
from .units import Units

ALWAYS_ENOUGH = 0.5
"""The share of all features' information with which some modalities determine a factor."""
NEVER_ENOUGH = 0.05
"""The share below which they don't."""
TIMES_SPURIOUS = 10
"""Between those two, they need this many times what the errors of their loadings would give."""
TILE_ENTRIES = 2**19


class Evidence(NamedTuple):
    """What each of the model's modalities says about a typical sample's scores."""

    full: np.ndarray
    """The information from all features, (D, D)."""
    information: np.ndarray
    """That from each modality's included features, (modalities, D, D)."""
    spurious: np.ndarray
    """What the errors of a modality's loadings would seem to give about a factor that it lacks, (modalities,)."""

    @classmethod
    def of(cls, fit: FitResult, included: np.ndarray | None = None) -> Evidence:
        """`included` says which of the fitted features are used. By default all are."""
        loadings = fit.score_loadings
        weight = weight_of_mean(fit.mean_weight * fit.effects.sample_sizes.mean(), fit.parameters)
        included_weight = weight if included is None else np.where(included, weight, 0)
        information = []
        spurious = []
        for features in fit.schema.spans:
            information.append((loadings[features].T * included_weight[features]) @ loadings[features])
            spurious.append((included_weight[features] / fit.mean_weight[features]).sum() / fit.n_cells)
        full = (loadings.T * weight) @ loadings
        return cls(full, np.array(information), np.array(spurious))

    def determines(self, modalities: np.ndarray) -> np.ndarray:
        """Say which scores these modalities determine, (D,). Any other would be noise around zero."""
        ridge = 1e-12 * np.trace(self.full)
        from_all = _marginal_information(self.full, ridge)
        from_these = _marginal_information(self.information[modalities].sum(axis=0), ridge)
        above_noise = TIMES_SPURIOUS * self.spurious[modalities].sum()
        enough = np.clip(above_noise, NEVER_ENOUGH * from_all, ALWAYS_ENOUGH * from_all)
        # The ridge alone must not pass for information.
        return from_these > np.maximum(enough, 1e3 * ridge)


def _marginal_information(information: np.ndarray, ridge: float) -> np.ndarray:
    """Find the information about each score while the others are unknown too, (D,)."""
    return 1 / np.diag(np.linalg.inv(information + ridge * np.eye(len(information))))


class _ModalitySet(NamedTuple):
    """Some modalities, and the units whose scores come from just those."""

    modalities: np.ndarray
    """A mask."""
    members: np.ndarray
    """A mask of the units."""
    to_scores: np.ndarray
    """What turns summed projections into scores, (D, D). The column of an undetermined score is NaN."""


class UnitScores:
    """The units' scores. `observed` is (cells, modalities). Units with the same `peers` code use the same ones."""

    def __init__(
        self, projections: Projections, observed: np.ndarray, units: Units, peers: np.ndarray, evidence: Evidence
    ) -> None:
        self.projections = projections
        self.observed = observed
        self.units = units
        self.evidence = evidence
        self.counts = sum_by(units.of_cell, observed, len(units))
        """How many of each unit's cells have each modality, (units, modalities)."""
        totals = sum_by(units.of_cell, projections.values, len(units))
        self.means = totals / np.maximum(self.counts, 1)[:, :, None]
        """The mean projections, (units, modalities, D)."""

        # Another set of modalities brings other offsets, which wouldn't cancel between a donor's units.
        has_modality = self.counts > 0
        lacks_modality = ~has_modality & has_modality.any(axis=1, keepdims=True)
        n_peers_lacking = sum_by(peers, lacks_modality, peers.max() + 1)[peers]
        self.used = has_modality & (n_peers_lacking == 0)
        """Which modalities each unit's scores come from, (units, modalities)."""

    def values(self) -> np.ndarray:
        """Find the scores, (units, D). They are NaN where a unit's modalities don't determine a factor."""
        values = self._unknown()
        for modalities, members, to_scores in self._modality_sets():
            values[members] = self.means[members][:, modalities].sum(axis=1) @ to_scores
        return values

    def standard_errors(self) -> np.ndarray:
        """Find the scores' errors from the sampling of cells, or from measurement where every unit is one row."""
        errors = self._unknown()
        for modality_set in self._modality_sets():
            n_cells = self.units.sizes[modality_set.members, None]
            is_single = n_cells[:, 0] == 1
            if is_single.all():
                variances = np.diag(modality_set.to_scores)
            else:
                variances = self._squared_influence(modality_set) * n_cells / np.maximum(n_cells - 1, 1)
                # One cell shows no spread, so it is given that of a cell in the other units.
                variances[is_single] = (variances * n_cells)[~is_single].mean(axis=0)
            errors[modality_set.members] = np.sqrt(variances)
        return errors

    def _unknown(self) -> np.ndarray:
        return np.full((len(self.units), self.means.shape[-1]), np.nan)

    def _squared_influence(self, modality_set: _ModalitySet) -> np.ndarray:
        """Sum the squares of how far each cell moves its unit's scores, (members, D)."""
        n_units, n_modalities, n_scores = self.means.shape
        all_cells = np.flatnonzero(modality_set.members[self.units.of_cell])
        squares = np.zeros((n_units, n_scores))
        for tile in tiles(len(all_cells), n_modalities * n_scores):
            cells = all_cells[tile]
            unit = self.units.of_cell[cells]
            share = (self.observed[cells] & modality_set.modalities) / np.maximum(self.counts[unit], 1)
            deviations = self.projections.values[cells] - self.means[unit]
            influence = np.einsum("im,imd->id", share, deviations) @ modality_set.to_scores
            squares += sum_by(unit, influence**2, n_units)
        return squares[modality_set.members]

    def _modality_sets(self) -> Iterator[_ModalitySet]:
        patterns = cross(*self.used.T)
        for code, modalities in enumerate(self.used[patterns.first_row]):
            if not modalities.any():
                continue
            information = self.projections.information[modalities].sum(axis=0)
            inverse = np.linalg.pinv(information, rtol=1e-12, hermitian=True)
            to_scores = np.where(self.evidence.determines(modalities), inverse, np.nan)
            yield _ModalitySet(modalities, patterns.of_row == code, to_scores)


def spread_within(scores: np.ndarray, own_variance: np.ndarray, units: Units, groups: np.ndarray) -> np.ndarray:
    """Estimate the true scores' standard deviation within the units of each group, (groups, factors).

    `scores` is (cells, factors), and `groups` has a code for each unit. `own_variance` is each unit's mean posterior
    variance, less the part that its cells share, (units, factors).
    """
    n_cells, n_factors = scores.shape
    means = mean_by(units.of_cell, scores, len(units))
    squares = np.zeros(means.shape)
    # Each tile adds an array for all units, so it shouldn't be smaller than that.
    for tile in tiles(n_cells, n_factors, entries=max(TILE_ENTRIES, squares.size)):
        unit = units.of_cell[tile]
        squares += sum_by(unit, (scores[tile] - means[unit]) ** 2, len(units))

    n_groups = groups.max() + 1
    unit_df = units.sizes[:, None] - 1.0
    group_df = sum_by(groups, unit_df, n_groups)
    group_df[group_df == 0] = np.nan
    observed = sum_by(groups, squares, n_groups) / group_df
    uncertainty = sum_by(groups, unit_df * own_variance, n_groups) / group_df
    reliability = np.clip(1 - uncertainty, 1e-6, 1)
    # A posterior mean is the true score times its reliability r, plus noise of variance r (1 - r).
    variance = (observed - reliability * (1 - reliability)) / reliability**2
    return np.sqrt(np.where(variance > 0, variance, np.nan))
