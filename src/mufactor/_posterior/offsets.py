"""The offsets `b_j + b_s` of donors and samples, which are independent from feature to feature."""

from __future__ import annotations

import copy

import numpy as np

from .._model.parameters import Parameters
from .._model.problem import Problem
from .._util.grouping import sum_by


class Offsets:
    """Each feature's offsets, for given residuals of the samples' means. With J donors and S samples.

    A residual is `b_j + b_s + noise`, and `weight` is the precision of its noise. Both are (S, p).
    """

    def __init__(self, problem: Problem, parameters: Parameters, weight: np.ndarray) -> None:
        hierarchy = problem.hierarchy
        self.donor = hierarchy.donor_of_sample
        self.n_donors = hierarchy.n_donors

        # Effects that an earlier fit has seen are held fixed, by giving them no prior variance.
        self.free_donors = np.ones(hierarchy.n_donors)
        self.free_samples = np.ones(hierarchy.n_samples)
        if problem.known is not None:
            self.free_donors -= problem.known.donor_is_known
            self.free_samples -= problem.known.sample_is_known

        self.sample_variance = self.free_samples[:, None] * parameters.sample_variance
        """ω², (S, p)."""
        self.kept = 1 / (1 + self.sample_variance * weight)
        """The share of a residual that b_s doesn't take, (S, p)."""
        self.weight = weight * self.kept
        """The precision of b_s and the noise together, (S, p)."""

        donor_variance = self.free_donors[:, None] * parameters.donor_variance
        self.donor_weight = self.by_donor(self.weight)
        """The precision of a donor's mean residual, given b_j, (J, p)."""
        self.donor_kept = 1 / (1 + donor_variance * self.donor_weight)
        """The share of that mean that b_j doesn't take, (J, p)."""
        self.shrink = donor_variance * self.donor_kept
        """The variance of b_j, given the residuals, (J, p)."""

    def of_features(self, features: slice) -> Offsets:
        """View some of the features."""
        view = copy.copy(self)
        view.sample_variance = self.sample_variance[:, features]
        view.kept = self.kept[:, features]
        view.weight = self.weight[:, features]
        view.donor_weight = self.donor_weight[:, features]
        view.donor_kept = self.donor_kept[:, features]
        view.shrink = self.shrink[:, features]
        return view

    def by_donor(self, values: np.ndarray) -> np.ndarray:
        """Add up each donor's samples: (S, ...) to (J, ...)."""
        if self.n_donors == len(self.donor):
            return values
        return sum_by(self.donor, values, self.n_donors)

    def of_donors(self, residual: np.ndarray) -> np.ndarray:
        """Estimate b_j, (J, p)."""
        return self.shrink * self.by_donor(self.weight * residual)

    def whiten(self, residual: np.ndarray) -> np.ndarray:
        """Multiply by the precision of offsets and noise together, (S, p)."""
        return self.weight * (residual - self.of_donors(residual)[self.donor])

    def of_samples(self, residual: np.ndarray) -> np.ndarray:
        """Estimate `b_j + b_s`, (S, p)."""
        return self.of_donors(residual)[self.donor] + self.sample_variance * self.whiten(residual)
