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
    """u_j."""
    donor_offsets: np.ndarray
    """b_j, less the donor factors' share."""
    location: np.ndarray
    """`u_j + u_s`."""
    offsets: np.ndarray
    """`b_j + b_s`, less the donor factors' share."""
    eta_variance: np.ndarray
    donor_scores: np.ndarray
    """The mean of each donor's scores."""
    donor_score_covariance: np.ndarray
    sample_of_group: np.ndarray
    modalities_of_group: np.ndarray
    group_covariance: np.ndarray

    @classmethod
    def of(cls, posterior: Posterior) -> Effects:
        hierarchy, donors, coupling = posterior.problem.hierarchy, posterior.shared.donors, posterior.shared.coupling
        return cls(
            hierarchy.has_donors,
            hierarchy.has_samples,
            hierarchy.donor_labels,
            hierarchy.sample_labels,
            hierarchy.donor_of_sample,
            hierarchy.sample_sizes,
            donors.donor_location,
            donors.offsets.of_donors(donors.residual),
            donors.location,
            donors.sample_offsets,
            posterior.eta_variance,
            *posterior.donor_means(),
            coupling.sample,
            _modalities_of_groups(posterior),
            posterior.shared_covariances[0],
        )

    def of_projection(self, posterior: Posterior) -> Effects:
        """Record the effects of other cells, inferred under this fit."""
        new = Effects.of(posterior)
        known = posterior.problem.known
        seen = np.zeros(len(new.donor_labels), dtype=bool) if known is None else known.donor_is_known
        donor = self.match(posterior.problem.hierarchy)[0][seen]
        for name in ("donor_location", "donor_offsets", "donor_score_covariance"):
            getattr(new, name)[seen] += getattr(self, name)[donor]
        new.donor_score_covariance[~seen] += self._error_of_axes(new.donor_scores[~seen])
        return new

    def _error_of_axes(self, scores: np.ndarray) -> np.ndarray:
        """Find the error that new donors inherit: the fit's origin rests on J donors, and its scale on N cells."""
        products = scores[:, :, None] * scores[:, None, :]
        of_scale = products + np.trace(products, axis1=1, axis2=2)[:, None, None] * np.eye(scores.shape[1])
        return self.donor_score_covariance.mean(axis=0) / len(self.donor_labels) + of_scale / (
            4 * self.sample_sizes.sum()
        )

    def known(self, problem: Problem) -> KnownEffects:
        """Look up a problem's donors and samples."""
        donor, sample = self.match(problem.hierarchy)
        of_sample = donor[problem.hierarchy.donor_of_sample]

        def pick(of_samples: np.ndarray, of_donors: np.ndarray) -> np.ndarray:
            return np.where(sample[:, None] >= 0, of_samples[sample], (of_sample[:, None] >= 0) * of_donors[of_sample])

        donor_eta_variance = mean_by(self.donor_of_sample, self.eta_variance, len(self.donor_labels))
        offsets, eta_variance = pick(self.offsets, self.donor_offsets), pick(self.eta_variance, donor_eta_variance)
        location = pick(self.location, self.donor_location)
        return KnownEffects(donor >= 0, sample >= 0, location, offsets, eta_variance)

    def known_covariance(self, posterior: Posterior) -> np.ndarray:
        """Find what the stored effects' uncertainty adds to each group of new cells.

        A group that the fit had gets its own. Any other gets the mean of its sample's groups, or else of its donor's.
        """
        hierarchy, sample_of_group = posterior.problem.hierarchy, posterior.shared.coupling.sample
        donor, sample = self.match(hierarchy)
        donor, sample = donor[hierarchy.donor_of_sample][sample_of_group], sample[sample_of_group]
        stored = pd.MultiIndex.from_arrays([self.sample_of_group, *self.modalities_of_group.T])
        group = stored.get_indexer(pd.MultiIndex.from_arrays([sample, *_modalities_of_groups(posterior).T]))
        covariance = np.zeros((len(group), *self.group_covariance.shape[1:]))
        owners = self.donor_of_sample[self.sample_of_group], self.sample_of_group, np.arange(len(stored))
        for index, owner in zip((donor, sample, group), owners, strict=True):
            covariance[index >= 0] = mean_by(owner, self.group_covariance, owner.max() + 1)[index[index >= 0]]
        return covariance

    def match(self, hierarchy: Hierarchy) -> tuple[np.ndarray, np.ndarray]:
        """Find each of a hierarchy's donors and samples among the fitted ones, or -1."""

        def samples(of: Effects | Hierarchy) -> pd.MultiIndex:
            return pd.MultiIndex.from_arrays([of.donor_labels[of.donor_of_sample], of.sample_labels])

        sample = samples(self).get_indexer(samples(hierarchy))
        return pd.Index(self.donor_labels).get_indexer(hierarchy.donor_labels) if self.has_donors else sample, sample


def _modalities_of_groups(posterior: Posterior) -> np.ndarray:
    """Say which of the fit's modalities any cell of each group has."""
    problem, coupling = posterior.problem, posterior.shared.coupling
    return sum_by(coupling.group_of_cell, problem.observed, len(coupling.sample)) > 0
