"""The prior on one level's variances: τ² for each feature, and the covariance Σ of the effects on the factors.

Each τ²/ψ is drawn toward its modality's common value, and Σ toward a multiple of Cov ζ.
"""

from __future__ import annotations

import numpy as np

from .._model.parameters import Parameters
from .._model.problem import Problem
from .._model.structure import Structure
from .._posterior.donors import DonorPosterior
from .._util.grouping import mean_by

OFFSET_DF = 4.0
NEGLIGIBLE = 0.1
"""A centre isn't taken below this share of the sampling variance of a unit's mean. It would only crawl to zero."""
SPREAD_TOLERANCE = 0.1
"""In standard errors of the level's variance."""
SPENT_TOLERANCE = 0.05
"""In degrees of freedom."""


class LevelPrior:
    """Its constants are estimated from one posterior. With a `strength` of zero it does nothing."""

    def __init__(
        self, index: int, structure: Structure, strength: float, donors: DonorPosterior, unit: np.ndarray
    ) -> None:
        problem = donors.problem
        levels = problem.hierarchy.levels
        level = levels[index]
        self.index = index
        self.problem = problem
        self.n_factors = structure.n_factors
        self.offset_df = strength * OFFSET_DF
        self.location_df = strength * structure.n_factors

        mean_weight = donors.evidence.weight.sum(axis=0) / level.n_units
        self.least_ratio = NEGLIGIBLE / np.maximum(modality_mean(problem, mean_weight * unit), 1)
        self.least_spread = NEGLIGIBLE * level.n_units / problem.n_cells
        self.spread, self._spread_tolerance = self._estimate_spread(donors, level.n_units)
        """The multiple of Cov ζ that Σ is drawn toward."""

        n_contrasts = problem.n_measured(level) - (problem.n_measured(levels[index - 1]) if index else 0)
        self._n_free = np.maximum(n_contrasts - structure.fixed_effects(problem)[index], 0.5)
        self._kept = self._n_free / max(n_contrasts, 1)
        precision = donors.offset_evidence.unit_precision[index, level.first_sample] * bool(strength)
        variance = donors.parameters.offset_variances[index]
        self._data_precision = precision / np.maximum(1 - variance * precision, 1e-12)
        """Of each unit's mean residual, given its offset, (units, p)."""

    def drift(self, fresh: LevelPrior, parameters: Parameters) -> float:
        """Measure how far newer constants are from these, in tolerances."""
        variance = parameters.offset_variances[self.index]
        change_of_spent = np.sqrt(np.mean((fresh.spent(variance) - self.spent(variance)) ** 2))
        change_of_spread = abs(np.log(fresh.spread / self.spread))
        return float(max(change_of_spent / SPENT_TOLERANCE, change_of_spread / fresh._spread_tolerance))

    def common_ratio(self, variance: np.ndarray, unit: np.ndarray) -> np.ndarray:
        """Find the value of τ²/ψ for each modality under which its features' values are likeliest, (p,)."""
        return np.maximum(1 / modality_mean(self.problem, unit / variance), self.least_ratio)

    def log_density(self, parameters: Parameters, unit: np.ndarray) -> float:
        variance = parameters.offset_variances[self.index]
        ratio = self.common_ratio(variance, unit) * unit / variance
        of_offsets = self.offset_df * (np.log(ratio) - ratio).sum() + self._correction(variance).sum()
        ratios = self.spread / np.linalg.eigvals(self._relative_covariance(parameters)).real
        of_locations = self.location_df * (np.log(ratios) - ratios).sum()
        return float(of_offsets + of_locations) / 2

    def spent(self, variance: np.ndarray) -> np.ndarray:
        """Count the degrees of freedom to take from each τ², so that it isn't too small where units are few.

        The fixed effects use some up, as in REML. Intervals need the posterior's mean, which lies above its mode.
        And where the data are weak, fitting each τ² to its own noise would inflate their common value.
        """
        informed = self._informed(variance)
        information = np.einsum("up,up->p", informed, informed)
        cubes = np.einsum("up,up,up->p", informed, informed, informed)
        by_fixed_effects = (1 - self._kept) * informed.sum(axis=0)
        to_mean = 2 * self._kept * information / (self._n_free + OFFSET_DF)
        overfit = 2 * (information - cubes) / (information + OFFSET_DF)
        return by_fixed_effects + to_mean - overfit

    def _correction(self, variance: np.ndarray) -> np.ndarray:
        """Integrate `spent` over log τ², term by term."""
        informed = self._informed(variance)
        log_widening = np.log1p(variance * self._data_precision).sum(axis=0)
        by_fixed_effects = (1 - self._kept) * log_widening
        to_mean = 2 * self._kept * (log_widening - informed.sum(axis=0)) / (self._n_free + OFFSET_DF)
        overfit = np.log1p(np.einsum("up,up->p", informed, informed) / OFFSET_DF)
        return by_fixed_effects + to_mean - overfit

    def _informed(self, variance: np.ndarray) -> np.ndarray:
        """Find the share of each unit's offset that its data determine, (units, p)."""
        odds = variance * self._data_precision
        return np.divide(odds, 1 + odds, out=odds)

    def _relative_covariance(self, parameters: Parameters) -> np.ndarray:
        """`Φ⁻¹ Σ`."""
        factors = np.s_[: self.n_factors, : self.n_factors]
        return np.linalg.solve(parameters.cell_covariance[factors], parameters.level_covariances[self.index][factors])

    def _estimate_spread(self, donors: DonorPosterior, n_units: int) -> tuple[float, float]:
        """Take a scoring step toward the mean eigenvalue of `Φ⁻¹ Σ`. Also say how far off, in logs, it may be.

        This is a moment estimate. The likeliest value would be near zero wherever units are fewer than factors.
        """
        if not self.location_df:
            return self.least_spread, np.inf
        parameters = donors.parameters
        factors = np.s_[: self.n_factors, : self.n_factors]
        covariance = parameters.level_covariances[self.index][factors]
        first_sample = self.problem.hierarchy.levels[self.index].first_sample
        locations = donors.level_locations[self.index, first_sample, : self.n_factors]
        locations = locations - locations.mean(axis=0)

        informed = covariance @ donors.level_curvatures[self.index][factors]
        n_informed = max(np.trace(informed), 1e-9)
        excess = np.linalg.solve(parameters.cell_covariance[factors], locations.T @ locations - informed @ covariance)
        information = max(np.vdot(informed, informed.T) / n_units, n_informed / 2)
        current = np.trace(self._relative_covariance(parameters)) / self.n_factors
        spread = max(current + np.trace(excess) / information, current / 10, self.least_spread)

        standard_error = np.sqrt(2 / information)
        influence = self.location_df / (self.location_df + n_informed / self.n_factors)
        return spread, SPREAD_TOLERANCE * standard_error / influence


def modality_mean(problem: Problem, values: np.ndarray) -> np.ndarray:
    """Give each feature the mean of its modality."""
    return mean_by(problem.modality_of_feature, values, len(problem.modalities))[problem.modality_of_feature]
