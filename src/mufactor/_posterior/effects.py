"""The donors and samples that a fit has seen, kept so that more of their cells can be scored."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from .._model.levels import DONOR, SAMPLE, Nesting
from .._model.problem import KnownEffects, Problem
from .._util.grouping import mean_by, sum_by
from .cells import Posterior


@dataclass(frozen=True)
class Effects(Nesting):
    """Posterior means and uncertainties for J donors, S samples and G groups, on the standardised scale."""

    unit_locations: list[np.ndarray]
    """Each level's u, (units, L)."""
    unit_offsets: list[np.ndarray]
    """Each level's b, less the donor factors' share, (units, p)."""
    eta_variance: np.ndarray
    """What uncertainty about a sample's effects adds to the variance of η, (S, p)."""
    donor_scores: np.ndarray
    """The mean of each donor's scores, (J, L)."""
    donor_score_covariance: np.ndarray
    """(J, L, L)."""
    sample_of_group: np.ndarray
    modalities_of_group: np.ndarray
    """Which modalities any of a group's cells has, (G, modalities)."""
    group_covariance: np.ndarray
    """Of the error that a group's cells share, (G, L, L)."""

    @cached_property
    def location(self) -> np.ndarray:
        """The sum of each sample's u, (S, L)."""
        return self._summed(self.unit_locations, self._units_of_samples(), self.donor_scores.shape[1])

    @cached_property
    def offsets(self) -> np.ndarray:
        """The sum of each sample's b, (S, p)."""
        return self._summed(self.unit_offsets, self._units_of_samples(), self.eta_variance.shape[1])

    @property
    def donor_location(self) -> np.ndarray:
        """(J, L), and zero in a model without donors."""
        if not self.has_donors:
            return np.zeros_like(self.donor_scores)
        return self.unit_locations[self.level_names.index(DONOR)]

    @property
    def donor_offsets(self) -> np.ndarray:
        """(J, p), and zero in a model without donors."""
        if not self.has_donors:
            return np.zeros_like(self.eta_variance)
        return self.unit_offsets[self.level_names.index(DONOR)]

    @classmethod
    def of(cls, posterior: Posterior) -> Effects:
        hierarchy = posterior.problem.hierarchy
        donors = posterior.shared.donors
        donor_scores, donor_score_covariance = posterior.donor_means()

        def of_units(of_samples: np.ndarray) -> list[np.ndarray]:
            return [values[level.first_sample] for level, values in zip(hierarchy.levels, of_samples, strict=True)]

        return cls(
            levels=hierarchy.levels,
            sample_sizes=hierarchy.sample_sizes,
            unit_locations=of_units(donors.level_locations),
            unit_offsets=of_units(donors.offsets.of_levels(donors.residual)),
            eta_variance=posterior.eta_variance,
            donor_scores=donor_scores,
            donor_score_covariance=donor_score_covariance,
            sample_of_group=posterior.shared.coupling.sample,
            modalities_of_group=_modalities_of_groups(posterior),
            group_covariance=posterior.shared_covariances.of_groups,
        )

    def of_projection(self, posterior: Posterior) -> Effects:
        """Record the effects of other cells, inferred under this fit."""
        new = Effects.of(posterior)
        # Inference held the seen units' effects fixed, so its results lack them.
        for index, name in enumerate(self.level_names):
            fitted_unit = self._find_units(new, name)
            seen = fitted_unit >= 0
            new.unit_locations[index][seen] += self.unit_locations[index][fitted_unit[seen]]
            new.unit_offsets[index][seen] += self.unit_offsets[index][fitted_unit[seen]]

        fitted_donor, _ = self.match(new)
        seen = fitted_donor >= 0
        new.donor_score_covariance[seen] += self.donor_score_covariance[fitted_donor[seen]]
        new.donor_score_covariance[~seen] += self._error_of_axes(new.donor_scores[~seen])
        return new

    def _error_of_axes(self, scores: np.ndarray) -> np.ndarray:
        """Find the error that new donors inherit: the fit's origin rests on J donors, and its scale on N cells."""
        n_donors = self.n_donors
        n_cells = self.sample_sizes.sum()
        of_origin = self.donor_score_covariance.mean(axis=0) / n_donors
        products = scores[:, :, None] * scores[:, None, :]
        squared_lengths = np.trace(products, axis1=1, axis2=2)
        of_scale = (products + squared_lengths[:, None, None] * np.eye(scores.shape[1])) / (4 * n_cells)
        return of_origin + of_scale

    def known(self, problem: Problem) -> KnownEffects:
        """Look up a problem's donors and samples."""
        hierarchy = problem.hierarchy
        units = np.empty((len(self.levels), hierarchy.n_samples), dtype=np.intp)
        for index, level in enumerate(hierarchy.levels):
            units[index] = self._find_units(hierarchy, level.name)[level.unit_of_sample]

        # A new sample of a fitted donor is as uncertain as that donor's samples are on average.
        fitted_donor, sample = self.match(hierarchy)
        donor = fitted_donor[hierarchy.donor_of_sample]
        eta_variance = np.zeros((hierarchy.n_samples, problem.n_features))
        eta_variance[donor >= 0] = mean_by(self.donor_of_sample, self.eta_variance, self.n_donors)[donor[donor >= 0]]
        eta_variance[sample >= 0] = self.eta_variance[sample[sample >= 0]]
        return KnownEffects(
            is_known=units >= 0,
            location=self._summed(self.unit_locations, units, self.donor_scores.shape[1]),
            offsets=self._summed(self.unit_offsets, units, problem.n_features),
            eta_variance=eta_variance,
        )

    def known_covariance(self, posterior: Posterior) -> np.ndarray:
        """Find what the stored effects' uncertainty adds to each group of new cells, (groups, L, L).

        A group that the fit had gets its own. Any other gets the mean of its sample's groups, or else of its donor's.
        """
        hierarchy = posterior.problem.hierarchy
        sample_of_group = posterior.shared.coupling.sample
        fitted_donor, fitted_sample = self.match(hierarchy)
        donor = fitted_donor[hierarchy.donor_of_sample][sample_of_group]
        sample = fitted_sample[sample_of_group]
        fitted_groups = pd.MultiIndex.from_arrays([self.sample_of_group, *self.modalities_of_group.T])
        new_groups = pd.MultiIndex.from_arrays([sample, *_modalities_of_groups(posterior).T])
        group = fitted_groups.get_indexer(new_groups)

        donor_of_group = self.donor_of_sample[self.sample_of_group]
        of_donors = mean_by(donor_of_group, self.group_covariance, self.n_donors)
        of_samples = mean_by(self.sample_of_group, self.group_covariance, self.n_samples)
        covariance = np.zeros((len(group), *self.group_covariance.shape[1:]))
        covariance[donor >= 0] = of_donors[donor[donor >= 0]]
        covariance[sample >= 0] = of_samples[sample[sample >= 0]]
        covariance[group >= 0] = self.group_covariance[group[group >= 0]]
        return covariance

    def match(self, other: Nesting) -> tuple[np.ndarray, np.ndarray]:
        """Find each of some other donors and samples among the fitted ones, or -1."""
        sample = self._find_units(other, SAMPLE)
        if not self.has_donors:
            return sample, sample  # Each sample is its own donor.
        return self._find_units(other, DONOR), sample

    def _find_units(self, other: Nesting, name: str) -> np.ndarray:
        return self.unit_names(name).get_indexer(other.unit_names(name))

    def _units_of_samples(self) -> np.ndarray:
        units = [level.unit_of_sample for level in self.levels]
        return np.array(units, dtype=np.intp).reshape(len(units), self.n_samples)

    @staticmethod
    def _summed(effects: list[np.ndarray], units: np.ndarray, width: int) -> np.ndarray:
        """Add up the effects of each sample's `units`, (levels, samples). A unit of -1 adds nothing."""
        total = np.zeros((units.shape[1], width))
        for of_units, unit in zip(effects, units, strict=True):
            total[unit >= 0] += of_units[unit[unit >= 0]]
        return total


def _modalities_of_groups(posterior: Posterior) -> np.ndarray:
    """Say which of the fit's modalities any cell of each group has, (groups, modalities)."""
    coupling = posterior.shared.coupling
    return sum_by(coupling.group_of_cell, posterior.problem.observed, len(coupling.sample)) > 0
