"""The moderating priors. Their centres are re-estimated from the current parameters at every step."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .._model.families import Slopes
from .._model.parameters import Parameters
from .._model.problem import Problem
from .._model.structure import Structure
from .._util.grouping import mean_by
from .summaries import Summaries

OFFSET_DF = 4.0
PSI_DF, PSI_SHARE = 1.0, 0.25
LOADING_SD, COEFFICIENT_SD = 3.0, 10.0
NEGLIGIBLE = 0.1
"""A centre isn't taken below this share of the sampling variance of a unit's mean. It would only crawl to zero."""


@dataclass(frozen=True)
class LevelPrior:
    """Shrinks the variances of donors, or of samples. With zero degrees of freedom it does nothing."""

    offset_df: float
    ratio: np.ndarray
    """The modality's common value of τ²/ψ, by feature."""
    location_df: float
    spread: float
    """The multiple of Cov ζ that the covariance of u is drawn toward."""
    spent: np.ndarray
    """Degrees of freedom to take from each τ², so that it isn't too small where donors are few."""
    least_ratio: np.ndarray
    least_spread: float


class Prior:
    """`strength` multiplies every prior's weight: 0 is maximum likelihood, and 1 the default."""

    def __init__(self, structure: Structure, strength: float, summaries: Summaries) -> None:
        problem, parameters = summaries.donors.problem, summaries.donors.parameters
        self.structure, self.strength = structure, strength
        self._modality = problem.modality_of_feature
        self.has_ridge = problem.by_feature(lambda family: family.shrinks_slopes)
        self.alpha_precision = strength / problem.by_feature(lambda family: family.log_dispersion_sd) ** 2
        # A linked feature's residual variance is split arbitrarily between ψ and the link, so no prior rests on its ψ.
        self._has_psi = problem.has_variance & ~structure.loading_mask[:, structure.links].any(axis=1)
        linked = (parameters.loadings[:, structure.links] ** 2).sum(axis=1)
        self._fixed_unit = np.where(problem.has_variance, parameters.dispersion + linked, 1)
        self.psi_df = strength * PSI_DF * self._has_psi
        self.dispersion_spent = (
            bool(strength)
            * (self._has_psi | ~problem.has_variance)
            * _fitted_slopes(problem, structure, summaries.slopes)
        )
        self.log_alpha = self.modality_mean(np.log(parameters.dispersion))
        hierarchy = problem.hierarchy
        donors, offsets = summaries.donors, summaries.donors.offsets
        fixed, weight = structure.fixed_effects(problem), donors.evidence.weight.sum(axis=0)
        informed = offsets.donor_weight * offsets.shrink
        spent = _spent(informed, fixed[0], hierarchy.n_donors)
        self.donor = self._level(
            parameters,
            "donor",
            strength * hierarchy.has_donors,
            spent,
            weight / hierarchy.n_donors,
            problem.n_cells / hierarchy.n_donors,
        )
        informed = parameters.sample_variance * donors.pair_precision[donors.on_diagonal]
        spent = _spent(informed, fixed[1], hierarchy.n_samples - hierarchy.n_donors * hierarchy.has_donors)
        self.sample = self._level(
            parameters,
            "sample",
            strength * hierarchy.has_samples,
            spent,
            weight / hierarchy.n_samples,
            problem.n_cells / hierarchy.n_samples,
        )

    def modality_mean(self, values: np.ndarray) -> np.ndarray:
        """Give each feature the mean of its modality."""
        return mean_by(self._modality, values, self._modality[-1] + 1)[self._modality]

    def centre_step(
        self, gradient: np.ndarray, information: np.ndarray, pull: np.ndarray, precision: np.ndarray | float
    ) -> np.ndarray:
        """Take a Newton step for the log of a modality's centre, with its features' own values eliminated.

        The arguments are the gradient and curvature of each feature's data, then of its prior. The prior holds each
        value near the centre and the centre follows the values, so without this step they would crawl.
        """
        held = precision / np.maximum(precision + information, 1e-300)
        slope, curvature = held * (gradient + pull) - pull, held * information
        curvature = self.modality_mean(curvature)
        return np.clip(self.modality_mean(slope), -0.7 * curvature, 0.7 * curvature) / np.maximum(curvature, 1e-300)

    def unit(self, parameters: Parameters) -> np.ndarray:
        """Find what each feature's offset variances are compared with: ψ, or 1 on a log or logit scale."""
        return np.where(self._has_psi, parameters.dispersion, self._fixed_unit)

    def ridge(self, parameters: Parameters) -> np.ndarray:
        """Precision of a discrete feature's slopes, which keeps them finite where its zeros can be separated."""
        n_design, n_factors = parameters.coefficients.shape[1], self.structure.n_factors
        precision = np.eye(n_design + parameters.loadings.shape[1]) / COEFFICIENT_SD**2
        precision[0, 0] = 0
        factors = slice(n_design, n_design + n_factors)
        precision[factors, factors] = parameters.cell_covariance[:n_factors, :n_factors] / LOADING_SD**2
        return self.strength * precision

    def dispersion_slopes(self, parameters: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """Gradient and curvature in log dispersion."""
        psi = parameters.dispersion
        gradient = self.psi_df * (PSI_SHARE / psi - 1) / 2 - self.alpha_precision * (np.log(psi) - self.log_alpha)
        information = self.psi_df / 2 + self.alpha_precision
        for level, variance in ((self.donor, parameters.donor_variance), (self.sample, parameters.sample_variance)):
            if level.offset_df:
                excess = self._has_psi * level.offset_df / 2 * level.ratio * psi / variance
                gradient, information = gradient + self._has_psi * level.offset_df / 2 - excess, information + excess
        return gradient, information

    def log_density(self, parameters: Parameters) -> float:
        """Up to a constant."""
        if not self.strength:
            return 0.0
        psi, slopes = parameters.dispersion, parameters.slopes[self.has_ridge]
        total = -self.psi_df @ (np.log(psi) + PSI_SHARE / psi) - np.vdot(slopes @ self.ridge(parameters), slopes)
        total += self.dispersion_spent @ np.log(psi)
        total -= self.alpha_precision @ (np.log(psi) - self.log_alpha) ** 2
        for level, name in ((self.donor, "donor"), (self.sample, "sample")):
            if level.offset_df:
                variance = getattr(parameters, f"{name}_variance")
                ratio = level.ratio * self.unit(parameters) / variance
                total += level.offset_df * (np.log(ratio) - ratio).sum() + level.spent @ np.log(variance)
                relative = level.spread * np.linalg.inv(self._relative_covariance(parameters, name))
                total += level.location_df * (np.linalg.slogdet(relative)[1] - np.trace(relative))
        return float(total) / 2

    def _level(
        self, parameters: Parameters, name: str, strength: float, spent: np.ndarray, weight: np.ndarray, size: float
    ) -> LevelPrior:
        """Find a level's prior, from the mean `weight` and `size` of its units."""
        if not strength:
            return LevelPrior(0, 0 * spent, 0, 0, 0 * spent, 0 * spent, 0)
        unit, n_factors = self.unit(parameters), self.structure.n_factors
        least_ratio, least_spread = NEGLIGIBLE / np.maximum(self.modality_mean(weight * unit), 1), NEGLIGIBLE / size
        ratio = np.maximum(1 / self.modality_mean(unit / getattr(parameters, f"{name}_variance")), least_ratio)
        spread = max(np.trace(self._relative_covariance(parameters, name)) / n_factors, least_spread)
        return LevelPrior(strength * OFFSET_DF, ratio, strength * n_factors, spread, spent, least_ratio, least_spread)

    def _relative_covariance(self, parameters: Parameters, name: str) -> np.ndarray:
        factors = np.s_[: self.structure.n_factors, : self.structure.n_factors]
        return np.linalg.solve(parameters.cell_covariance[factors], getattr(parameters, f"{name}_covariance")[factors])


def _fitted_slopes(problem: Problem, structure: Structure, slopes: Slopes) -> np.ndarray:
    """Count the degrees of freedom that a feature's slopes take from its dispersion. It matters with few cells."""
    n_values = np.concatenate([modality.ranges.count for modality in problem.modalities if modality.ranges is not None])
    varying = np.r_[~problem.of_samples, np.arange(structure.loading_mask.shape[1]) < structure.n_factors]
    n_slopes = np.minimum(
        structure.slope_mask[:, varying].sum(axis=1), 0.9 * np.maximum(n_values - problem.hierarchy.n_samples, 0)
    )
    # Only part of a count's noise is due to α.
    return n_slopes * np.where(
        ~problem.has_variance, np.sqrt(2 * slopes.dispersion_information / np.maximum(n_values, 1)), 1
    )


def _spent(informed: np.ndarray, n_fixed: np.ndarray, n_units: int) -> np.ndarray:
    """Correct the degrees of freedom of each τ². `informed` is the share of each unit's offset that its data determine.

    The fixed effects use some up, as in REML. Intervals need the posterior's mean, which lies above its mode. And
    where the data are weak, fitting each τ² to its own noise would inflate their common value.
    """
    n_free, information = np.maximum(n_units - n_fixed, 0.5), (informed**2).sum(axis=0)
    kept = n_free / max(n_units, 1)
    to_mean = 2 * kept * information / (n_free + OFFSET_DF)
    overfit = 2 * (informed**2 * (1 - informed)).sum(axis=0) / (information + OFFSET_DF)
    return (1 - kept) * informed.sum(axis=0) + to_mean - overfit
