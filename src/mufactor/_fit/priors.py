"""The penalty that moderates a fit: one function of the parameters.

A modality's common values of log α and τ²/ψ are profiled out. A few constants, such as how precisely the data
measure a donor, can only be known from a rough fit. They are estimated from one posterior, and then held fixed.
"""

from __future__ import annotations

import numpy as np

from .._model.families import Slopes
from .._model.parameters import Parameters
from .._model.problem import Problem
from .._model.structure import Structure
from .level_prior import LevelPrior, modality_mean
from .summaries import Summaries

PSI_DF = 1.0
PSI_SHARE = 0.25
"""The share of a feature's variance that ψ is drawn toward."""
LOADING_SD = 3.0
COEFFICIENT_SD = 10.0
UNIT_TOLERANCE = 0.1
"""In logs, of what a linked feature's τ² is compared with."""
LARGEST_CENTRE_STEP = 0.7
"""In logs. Where no feature's data are informative, the curvature that a Newton step divides by is near zero."""


class Prior:
    """`strength` multiplies every prior's weight: 0 is maximum likelihood, and 1 the default."""

    def __init__(self, structure: Structure, strength: float, summaries: Summaries) -> None:
        problem = summaries.donors.problem
        parameters = summaries.donors.parameters
        self.problem = problem
        self.structure = structure
        self.strength = strength
        self.has_ridge = problem.by_feature(lambda family: family.shrinks_slopes)
        self.alpha_precision = strength / problem.by_feature(lambda family: family.log_dispersion_sd) ** 2

        # A linked feature's residual variance is split arbitrarily between ψ and the link, so no prior rests on its ψ.
        self._has_psi = problem.has_variance & ~structure.loading_mask[:, structure.links].any(axis=1)
        of_links = (parameters.loadings[:, structure.links] ** 2).sum(axis=1)
        self._fixed_unit = np.where(problem.has_variance, parameters.dispersion + of_links, 1)
        self.psi_df = strength * PSI_DF * self._has_psi

        is_corrected = bool(strength) & (self._has_psi | ~problem.has_variance)
        self.dispersion_spent = is_corrected * _fitted_slopes(problem, structure, summaries.slopes)
        self.levels = [
            LevelPrior(index, structure, strength, summaries.donors, self.unit(parameters))
            for index in range(len(problem.hierarchy.levels))
        ]

    def drift(self, fresh: Prior, parameters: Parameters) -> float:
        """Measure how much newer constants would change the estimates. Under 1 is too little to matter."""
        if not self.strength or not self.levels:
            return 0.0
        of_units = np.abs(np.log(fresh.unit(parameters) / self.unit(parameters))).max() / UNIT_TOLERANCE
        of_levels = [old.drift(new, parameters) for old, new in zip(self.levels, fresh.levels, strict=True)]
        return float(max(of_units, *of_levels))

    def log_density(self, parameters: Parameters) -> float:
        """Up to a constant."""
        if not self.strength:
            return 0.0
        log_dispersion = np.log(parameters.dispersion)
        slopes = parameters.slopes[self.has_ridge]
        of_slopes = -np.vdot(slopes @ self.ridge(parameters), slopes)
        of_psi = -self.psi_df @ (log_dispersion + PSI_SHARE / parameters.dispersion)
        of_alpha = -self.alpha_precision @ self._centred(log_dispersion) ** 2
        correction = self.dispersion_spent @ log_dispersion
        of_levels = sum(level.log_density(parameters, self.unit(parameters)) for level in self.levels)
        return float(of_slopes + of_psi + of_alpha + correction) / 2 + of_levels

    def unit(self, parameters: Parameters) -> np.ndarray:
        """Find what each feature's offset variances are compared with: ψ, or 1 on a log or logit scale."""
        return np.where(self._has_psi, parameters.dispersion, self._fixed_unit)

    def ridge(self, parameters: Parameters) -> np.ndarray:
        """Precision of a discrete feature's slopes, which keeps them finite where its zeros can be separated."""
        n_design = parameters.coefficients.shape[1]
        n_factors = self.structure.n_factors
        precision = np.eye(n_design + parameters.loadings.shape[1]) / COEFFICIENT_SD**2
        precision[0, 0] = 0
        factors = slice(n_design, n_design + n_factors)
        precision[factors, factors] = parameters.cell_covariance[:n_factors, :n_factors] / LOADING_SD**2
        return self.strength * precision

    def dispersion_slopes(self, parameters: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """Gradient and curvature in log dispersion, without `dispersion_spent`."""
        psi = parameters.dispersion
        gradient = self.psi_df * (PSI_SHARE / psi - 1) / 2 - self.alpha_precision * self._centred(np.log(psi))
        information = self.psi_df / 2 + self.alpha_precision
        unit = self.unit(parameters)
        for level, variance in zip(self.levels, parameters.offset_variances, strict=True):
            weight = self._has_psi * level.offset_df / 2
            ratio = level.common_ratio(variance, unit) * unit / variance
            gradient += weight * (1 - ratio)
            information += weight * ratio
        return gradient, information

    def centre_step(
        self, gradient: np.ndarray, information: np.ndarray, pull: np.ndarray, precision: np.ndarray | float
    ) -> np.ndarray:
        """Take a Newton step for the log of a modality's centre, with its features' own values eliminated.

        The arguments are the gradient and curvature of each feature's data, then of its prior. The prior holds each
        value near the centre and the centre follows the values, so without this step they would crawl.
        """
        held = precision / np.maximum(precision + information, 1e-300)
        slope = modality_mean(self.problem, held * (gradient + pull) - pull)
        curvature = modality_mean(self.problem, held * information)
        largest_slope = LARGEST_CENTRE_STEP * curvature
        return np.clip(slope, -largest_slope, largest_slope) / np.maximum(curvature, 1e-300)

    def _centred(self, values: np.ndarray) -> np.ndarray:
        return values - modality_mean(self.problem, values)


def _fitted_slopes(problem: Problem, structure: Structure, slopes: Slopes) -> np.ndarray:
    """Count the degrees of freedom that a feature's slopes take from its dispersion. It matters with few cells."""
    n_values = problem.n_values
    is_factor = np.arange(structure.loading_mask.shape[1]) < structure.n_factors
    n_slopes = structure.slope_mask[:, np.r_[~problem.of_samples, is_factor]].sum(axis=1)
    n_within_samples = np.maximum(n_values - len(problem.measured_samples), 0)
    # Only part of a count's noise is due to α.
    share_of_alpha = np.sqrt(2 * slopes.dispersion_information / np.maximum(n_values, 1))
    return np.minimum(n_slopes, 0.9 * n_within_samples) * np.where(problem.has_variance, 1, share_of_alpha)
