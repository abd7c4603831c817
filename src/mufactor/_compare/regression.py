"""The linear model on units, which tests the factors, the classes and the features' invariance.

With one unit for each donor this is least squares. With several, REML can give the correlation of a donor's units,
which sets their weights. The standard errors then come from how the donors' contrasts vary, so they hold whatever the
donor × term variation is. In a balanced design that is the paired or the two-sample t-test.

Shapes: n units of J donors, p coefficients of which r are independent, q combinations of them, and K responses.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from .._util.grouping import mean_by
from .sandwich import Sandwich

TOLERANCE = 1e-8
NEGLIGIBLE = 1e-6
"""The part of a combination that may be undetermined, or rest on one donor, and still count as rounding."""
HIGHEST_CORRELATION = 0.999


class ContrastEstimates(NamedTuple):
    """Each combination of the coefficients, in each response."""

    estimate: np.ndarray
    """(q, K)."""
    se: np.ndarray
    """(q, K)."""
    df: np.ndarray
    """(q,)."""


class FTest(NamedTuple):
    """A statistic with its degrees of freedom."""

    statistic: float
    df_num: float
    df: float

    @property
    def pvalue(self) -> float:
        return float(stats.f.sf(self.statistic, self.df_num, self.df))


class UnitModel:
    """A design on units. In its methods `combinations` is (q, p), and `responses` is (n, K).

    Parameters
    ----------
    matrix
        (n, p). It may be rank deficient.
    donor
        Each unit's donor, (n,).
    correlation
        Between two units of a donor.
    unit_weights
        Positive prior weights, inversely proportional to the units' variances, (n,).
    always_sandwich
        Whether to use the sandwich with one unit for each donor too, so that their variances needn't be equal.
    """

    def __init__(
        self,
        matrix: np.ndarray,
        donor: np.ndarray,
        correlation: float = 0.0,
        *,
        unit_weights: np.ndarray | None = None,
        always_sandwich: bool = False,
    ) -> None:
        _, self.donor, self.units_per_donor = np.unique(donor, return_inverse=True, return_counts=True)
        self.n_donors = len(self.units_per_donor)
        self.is_repeated = self.n_donors < len(donor)
        self.uses_sandwich = self.is_repeated or always_sandwich
        self.correlation = correlation
        self._root_weights = None if unit_weights is None else np.sqrt(unit_weights)[:, None]

        # With columns of length one, the rank doesn't depend on the covariates' units.
        norms = np.linalg.norm(matrix, axis=0)
        self._norms = np.where(norms > 0, norms, 1)
        left, singular_values, right = np.linalg.svd(matrix / self._norms, full_matrices=False)
        self.rank = int((singular_values > TOLERANCE * singular_values[0]).sum())
        self._singular_values = singular_values[: self.rank]
        self._row_space = right[: self.rank]
        self.basis, self._triangle = np.linalg.qr(self.whiten(left[:, : self.rank]))
        """`basis` has orthonormal columns that span the whitened design, (n, r)."""

    @classmethod
    def fit(cls, matrix: np.ndarray, donor: np.ndarray, responses: np.ndarray) -> UnitModel:
        """Estimate one correlation for these responses by REML."""
        uncorrelated = cls(matrix, donor)
        if not uncorrelated.is_repeated:
            return uncorrelated
        return cls(matrix, donor, _best_correlation(uncorrelated, responses))

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """Make the units, which are the rows, independent and equally variable."""
        return self._decorrelate(self._weigh(values))

    def residuals(self, whitened: np.ndarray) -> np.ndarray:
        return whitened - self.basis @ (self.basis.T @ whitened)

    def directions(self, combinations: np.ndarray) -> np.ndarray:
        """Find orthonormal columns, (n, q), along which the whitened responses depart from the hypothesis."""
        orthonormal, _ = np.linalg.qr(self._coordinates(combinations))
        return self.basis @ orthonormal

    def estimator(self, combinations: np.ndarray) -> np.ndarray:
        """Find the matrix, (q, n), whose product with the responses estimates the combinations."""
        of_whitened = self.basis @ self._coordinates(combinations)
        return self._weigh(self._decorrelate(of_whitened)).T

    def undetermined(self, combinations: np.ndarray) -> np.ndarray:
        """Find the part of each combination that the design says nothing about, relative to its size, (q, p)."""
        scaled = combinations / self._norms
        determined = scaled @ self._row_space.T @ self._row_space
        return (scaled - determined) / np.linalg.norm(scaled, axis=1, keepdims=True)

    def is_estimable(self, combinations: np.ndarray) -> bool:
        return bool(np.abs(self.undetermined(combinations)).max() < NEGLIGIBLE)

    def is_testable(self, combinations: np.ndarray) -> bool:
        """Say whether the combinations are estimable, and stay so without any one donor."""
        if not self.is_estimable(combinations):
            return False
        unreplicated = self._sandwich.unreplicated(self.directions(combinations))
        return bool(np.abs(unreplicated).max(initial=0) < NEGLIGIBLE)

    def has_standard_error(self, combinations: np.ndarray) -> bool:
        """Ask less than `is_testable`: that they are estimable, and that some part of them is replicated."""
        if not self.is_estimable(combinations):
            return False
        return self._sandwich.replicated_share(self.directions(combinations)) > NEGLIGIBLE

    def contrasts(self, combinations: np.ndarray, responses: np.ndarray) -> ContrastEstimates:
        """Estimate each combination in each response, with standard errors and their degrees of freedom."""
        coordinates = self._coordinates(combinations)
        whitened = self.whiten(responses)
        estimate = coordinates.T @ (self.basis.T @ whitened)
        residuals = self.residuals(whitened)
        se = np.empty(estimate.shape)
        df = np.empty(len(combinations))
        for index, length in enumerate(np.linalg.norm(coordinates, axis=0)):
            direction = self.basis @ coordinates[:, [index]] / length
            errors, df[index] = self._errors(direction, residuals)
            se[index] = length * np.linalg.norm(errors, axis=0)
        return ContrastEstimates(estimate, se, df)

    def joint(self, combinations: np.ndarray, responses: np.ndarray) -> FTest:
        """Test all combinations in all responses by one sum of squares, which needs no more donors than one test.

        Huynh and Feldt's correction allows for their unequal variances and correlations.
        """
        directions = self.directions(combinations)
        whitened = self.whiten(responses)
        errors, df = self._errors(directions, self.residuals(whitened))
        # Least squares has one set of errors, which stands for every combination.
        n_copies = 1 if self.uses_sandwich else len(combinations)
        variances = np.linalg.svd(errors, compute_uv=False) ** 2
        statistic = ((directions.T @ whitened) ** 2).sum() / (n_copies * variances.sum())

        n_dimensions = variances.sum() ** 2 / (variances**2).sum()
        if df > n_dimensions + TOLERANCE:
            n_dimensions = ((df + 1) * n_dimensions - 2) / (df - n_dimensions)
        n_dimensions = float(np.clip(n_dimensions, 1, errors.shape[1]))
        return FTest(float(statistic), df_num=n_copies * n_dimensions, df=df * n_dimensions)

    def _weigh(self, values: np.ndarray) -> np.ndarray:
        return values if self._root_weights is None else values * self._root_weights

    def _decorrelate(self, values: np.ndarray) -> np.ndarray:
        """Take out as much of each donor's mean as leaves its units independent."""
        if not self.correlation:
            return values
        kept = np.sqrt((1 - self.correlation) / (1 + (self.units_per_donor - 1) * self.correlation))
        removed = (1 - kept)[:, None] * mean_by(self.donor, values, self.n_donors)
        return values - removed[self.donor]

    def _coordinates(self, combinations: np.ndarray) -> np.ndarray:
        """Express the combinations in `basis`, (r, q)."""
        in_row_space = self._row_space @ (combinations / self._norms).T
        return np.linalg.solve(self._triangle.T, in_row_space / self._singular_values[:, None])

    def _errors(self, directions: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, float]:
        """Find a row for each donor, whose cross-product estimates the covariance along the directions, and its df."""
        if self.uses_sandwich:
            return self._sandwich.errors(directions, residuals)
        df = len(residuals) - self.rank
        return residuals / np.sqrt(df), float(df)

    @cached_property
    def _sandwich(self) -> Sandwich:
        return Sandwich(self.basis, self.donor)


def _best_correlation(uncorrelated: UnitModel, responses: np.ndarray) -> float:
    """Maximise the restricted likelihood, which needs only cross-products within and between donors."""
    donor = uncorrelated.donor
    n_units = uncorrelated.units_per_donor
    residuals = uncorrelated.residuals(responses)
    residual_df = len(donor) - uncorrelated.rank

    design_means = mean_by(donor, uncorrelated.basis, uncorrelated.n_donors)
    residual_means = mean_by(donor, residuals, uncorrelated.n_donors)
    centred_design = uncorrelated.basis - design_means[donor]
    centred_residuals = residuals - residual_means[donor]
    gram_within = centred_design.T @ centred_design
    cross_within = centred_design.T @ centred_residuals
    squares_within = (centred_residuals**2).sum()
    squares_of_means = (residual_means**2).sum(axis=1)

    def deviance(correlation: float) -> float:
        # The correlation makes each donor's mean this many times as variable.
        growth = 1 + n_units * correlation / (1 - correlation)
        precision = n_units / growth
        weighted_means = design_means.T * precision
        gram = gram_within + weighted_means @ design_means
        cross = cross_within + weighted_means @ residual_means
        explained = (cross * np.linalg.solve(gram, cross)).sum()
        unexplained = squares_within + precision @ squares_of_means - explained
        log_determinants = np.log(growth).sum() + np.linalg.slogdet(gram).logabsdet
        # Without this, one or two pairs among unpaired donors can take all the weight by chance.
        penalty = -2 * np.log1p(-correlation)
        return log_determinants + residual_df * np.log(max(unexplained, 1e-300)) + penalty

    return float(optimize.minimize_scalar(deviance, bounds=(0, HIGHEST_CORRELATION), method="bounded").x)
