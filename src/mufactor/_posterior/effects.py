"""The donors and samples that a fit has seen, kept so that more of their cells can be scored."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from .._model.levels import Hierarchy
from .._model.problem import KnownEffects, Problem
from .._util.grouping import mean_by, sum_by
from .cells import Posterior


@dataclass(frozen=True)
class Effects:
    """Posterior means and uncertainties for J donors, S samples and G groups, on the standardised scale."""

    has_donors: bool
    has_samples: bool
    donor_labels: np.ndarray
    sample_labels: np.ndarray
    donor_of_sample: np.ndarray
    sample_sizes: np.ndarray
    donor_location: np.ndarray
    """u_j, (J, L)."""
    donor_offsets: np.ndarray
    """b_j, less the donor factors' share, (J, p)."""
    location: np.ndarray
    """`u_j + u_s`, (S, L)."""
    offsets: np.ndarray
    """`b_j + b_s`, less the donor factors' share, (S, p)."""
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

    @classmethod
    def of(cls, posterior: Posterior) -> Effects:
        hierarchy = posterior.problem.hierarchy
        donors = posterior.shared.donors
        donor_scores, donor_score_covariance = posterior.donor_means()
        return cls(
            has_donors=hierarchy.has_donors,
            has_samples=hierarchy.has_samples,
            donor_labels=hierarchy.donor_labels,
            sample_labels=hierarchy.sample_labels,
            donor_of_sample=hierarchy.donor_of_sample,
            sample_sizes=hierarchy.sample_sizes,
            donor_location=donors.donor_location,
            donor_offsets=donors.offsets.of_donors(donors.residual),
            location=donors.location,
            offsets=donors.sample_offsets,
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
        known = posterior.problem.known
        seen = np.zeros(len(new.donor_labels), dtype=bool) if known is None else known.donor_is_known
        # Inference held the seen donors' effects fixed, so its results lack them.
        fitted_donor, _ = self.match(posterior.problem.hierarchy)
        new.donor_location[seen] += self.donor_location[fitted_donor[seen]]
        new.donor_offsets[seen] += self.donor_offsets[fitted_donor[seen]]
        new.donor_score_covariance[seen] += self.donor_score_covariance[fitted_donor[seen]]
        new.donor_score_covariance[~seen] += self._error_of_axes(new.donor_scores[~seen])
        return new

    def _error_of_axes(self, scores: np.ndarray) -> np.ndarray:
        """Find the error that new donors inherit: the fit's origin rests on J donors, and its scale on N cells."""
        n_donors = len(self.donor_labels)
        n_cells = self.sample_sizes.sum()
        of_origin = self.donor_score_covariance.mean(axis=0) / n_donors
        products = scores[:, :, None] * scores[:, None, :]
        squared_lengths = np.trace(products, axis1=1, axis2=2)
        of_scale = (products + squared_lengths[:, None, None] * np.eye(scores.shape[1])) / (4 * n_cells)
        return of_origin + of_scale

    def known(self, problem: Problem) -> KnownEffects:
        """Look up a problem's donors and samples."""
        fitted_donor, fitted_sample = self.match(problem.hierarchy)
        donor_of_sample = fitted_donor[problem.hierarchy.donor_of_sample]

        def look_up(of_samples: np.ndarray, of_donors: np.ndarray) -> np.ndarray:
            """Give each sample its fitted row, or else its donor's, or else zeros."""
            from_donor = np.where(donor_of_sample[:, None] >= 0, of_donors[donor_of_sample], 0)
            return np.where(fitted_sample[:, None] >= 0, of_samples[fitted_sample], from_donor)

        donor_eta_variance = mean_by(self.donor_of_sample, self.eta_variance, len(self.donor_labels))
        return KnownEffects(
            donor_is_known=fitted_donor >= 0,
            sample_is_known=fitted_sample >= 0,
            location=look_up(self.location, self.donor_location),
            offsets=look_up(self.offsets, self.donor_offsets),
            eta_variance=look_up(self.eta_variance, donor_eta_variance),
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
        of_donors = mean_by(donor_of_group, self.group_covariance, len(self.donor_labels))
        of_samples = mean_by(self.sample_of_group, self.group_covariance, len(self.donor_of_sample))
        covariance = np.zeros((len(group), *self.group_covariance.shape[1:]))
        covariance[donor >= 0] = of_donors[donor[donor >= 0]]
        covariance[sample >= 0] = of_samples[sample[sample >= 0]]
        covariance[group >= 0] = self.group_covariance[group[group >= 0]]
        return covariance

    def match(self, hierarchy: Hierarchy) -> tuple[np.ndarray, np.ndarray]:
        """Find each of a hierarchy's donors and samples among the fitted ones, or -1."""
        sample = _nested_labels(self).get_indexer(_nested_labels(hierarchy))
        if not self.has_donors:
            return sample, sample  # Each sample is its own donor.
        donor = pd.Index(self.donor_labels).get_indexer(hierarchy.donor_labels)
        return donor, sample


def _nested_labels(levels: Effects | Hierarchy) -> pd.MultiIndex:
    """Name each sample by its donor's label and its own."""
    return pd.MultiIndex.from_arrays([levels.donor_labels[levels.donor_of_sample], levels.sample_labels])


def _modalities_of_groups(posterior: Posterior) -> np.ndarray:
    """Say which of the fit's modalities any cell of each group has, (groups, modalities)."""
    coupling = posterior.shared.coupling
    return sum_by(coupling.group_of_cell, posterior.problem.observed, len(coupling.sample)) > 0
