"""A linear model on units, with a random intercept for each donor where donors have several.

With one unit for each donor this is least squares. With several, REML gives the correlation of a donor's units, which
sets their weights. The standard errors then come from how the donors' own contrasts vary, so they hold whatever the
donor × term variation is. They are the bias-reduced sandwich of Bell and McCaffrey, with Satterthwaite's degrees of
freedom. In a balanced design that is the paired or the two-sample t-test.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from .._util.grouping import mean_by

TOLERANCE = 1e-8


class FTest(NamedTuple):
    """A statistic with its degrees of freedom."""

    statistic: float
    df_num: float
    df: float

    @property
    def pvalue(self) -> float:
        return float(stats.f.sf(*self))


class UnitModel:
    """For n units of J donors, p coefficients of which r are independent, q combinations of them, and K responses."""

    def __init__(self, matrix: np.ndarray, donor: np.ndarray, correlation: float = 0.0) -> None:
        _, self.donor, self.sizes = np.unique(donor, return_inverse=True, return_counts=True)
        self.correlation, self.is_repeated = correlation, len(self.sizes) < len(donor)
        norms = np.linalg.norm(matrix, axis=0)
        self._norms = np.where(norms > 0, norms, 1)
        left, values, right = np.linalg.svd(matrix / self._norms, full_matrices=False)
        self.rank = int((values > TOLERANCE * values[0]).sum())
        self._values, self._right = values[: self.rank], right[: self.rank]
        self.basis, self._triangle = np.linalg.qr(self.whiten(left[:, : self.rank]))

    @classmethod
    def fit(cls, matrix: np.ndarray, donor: np.ndarray, responses: np.ndarray) -> UnitModel:
        """Estimate one correlation for these responses, (n, K), by REML."""
        plain = cls(matrix, donor)
        return cls(matrix, donor, plain._best_correlation(responses)) if plain.is_repeated else plain

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """Make a donor's units independent."""
        if not self.correlation:
            return values
        kept = np.sqrt((1 - self.correlation) / (1 + (self.sizes - 1) * self.correlation))
        return values - ((1 - kept)[:, None] * mean_by(self.donor, values, len(self.sizes)))[self.donor]

    def undetermined(self, weights: np.ndarray) -> np.ndarray:
        """Find the part of each combination that the design says nothing about, relative to its size."""
        scaled = weights / self._norms
        return (scaled - scaled @ self._right.T @ self._right) / np.linalg.norm(scaled, axis=1, keepdims=True)

    def is_estimable(self, weights: np.ndarray) -> bool:
        return bool(np.abs(self.undetermined(weights)).max() < 1e-6)

    def is_replicated(self, weights: np.ndarray) -> bool:
        """Say whether the combinations stay estimable without any one donor."""
        leverage, vectors = self._leverage
        along = vectors.mT @ self._by_donor(self.directions(weights))
        return bool(np.abs(along[leverage > 1 - TOLERANCE]).max(initial=0) < 1e-6)

    def directions(self, weights: np.ndarray) -> np.ndarray:
        """Find orthonormal columns, (n, q), along which the whitened responses depart from the hypothesis."""
        return self.basis @ np.linalg.qr(self._coordinates(weights))[0]

    def contrast(self, weights: np.ndarray, responses: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Estimate one combination for each response, with standard errors and their degrees of freedom."""
        coordinates, whitened = self._coordinates(weights)[:, 0], self.whiten(responses)
        errors, df = self._errors(self.directions(weights), whitened)
        se = np.linalg.norm(coordinates) * np.linalg.norm(errors, axis=0)
        return coordinates @ (self.basis.T @ whitened), se, df

    def joint(self, weights: np.ndarray, responses: np.ndarray) -> FTest:
        """Test all combinations in all responses by one sum of squares, which needs no more donors than one test.

        Huynh and Feldt's correction allows for their unequal variances and correlations.
        """
        directions, whitened = self.directions(weights), self.whiten(responses)
        errors, df = self._errors(directions, whitened)
        copies = 1 if self.is_repeated else len(weights)
        spread = np.linalg.svd(errors, compute_uv=False) ** 2
        plain = spread.sum() ** 2 / (spread**2).sum()
        corrected = ((df + 1) * plain - 2) / (df - plain) if df > plain + TOLERANCE else plain
        dimensions = float(np.clip(corrected, 1, errors.shape[1]))
        statistic = ((directions.T @ whitened) ** 2).sum() / (copies * spread.sum())
        return FTest(float(statistic), copies * dimensions, df * dimensions)

    def residuals(self, whitened: np.ndarray) -> np.ndarray:
        return whitened - self.basis @ (self.basis.T @ whitened)

    def _coordinates(self, weights: np.ndarray) -> np.ndarray:
        """Express the combinations in `basis`, (r, q)."""
        return np.linalg.solve(self._triangle.T, self._right @ (weights / self._norms).T / self._values[:, None])

    def _errors(self, directions: np.ndarray, whitened: np.ndarray) -> tuple[np.ndarray, float]:
        """Find a row for each donor, whose cross-product estimates the covariance along the directions."""
        residuals = self.residuals(whitened)
        if not self.is_repeated:
            df = len(residuals) - self.rank
            return residuals / np.sqrt(df), float(df)
        leverage, vectors = self._leverage
        # Residuals are too small where a donor pulls the fit toward itself.
        inflation = np.where(leverage > 1 - TOLERANCE, 0, 1 / np.sqrt(np.maximum(1 - leverage, TOLERANCE)))
        adjusted = vectors @ (inflation[..., None] * (vectors.mT @ self._by_donor(directions)))
        errors = adjusted.mT @ self._by_donor(residuals)
        return errors.reshape(len(errors), -1), self._satterthwaite(adjusted)

    def _satterthwaite(self, adjusted: np.ndarray) -> float:
        """Match the variance of the estimated covariance to a Wishart matrix's."""

        def variance(blocks: np.ndarray) -> float:
            return float((blocks**2).sum() + (np.einsum("jss->j", blocks) ** 2).sum())

        fitted = self._by_donor(self.basis).mT @ adjusted
        own, size = fitted.mT @ fitted, adjusted.shape[-1]
        pairs = np.tensordot(fitted, fitted, axes=(0, 0))
        total = (pairs * (pairs + pairs.transpose(0, 3, 2, 1))).sum()
        return float(size * (size + 1) / (total - variance(own) + variance(adjusted.mT @ adjusted - own)))

    @cached_property
    def _leverage(self) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvalues and eigenvectors of each donor's block of the hat matrix."""
        blocks = self._by_donor(self.basis)
        return np.linalg.eigh(blocks @ blocks.mT)

    @cached_property
    def _place(self) -> np.ndarray:
        order = np.argsort(self.donor, kind="stable")
        return np.argsort(order) - (np.cumsum(self.sizes) - self.sizes)[self.donor]

    def _by_donor(self, values: np.ndarray) -> np.ndarray:
        """Arrange rows as (J, most units, columns), padded with zeros."""
        blocks = np.zeros((len(self.sizes), self.sizes.max(), values.shape[1]))
        blocks[self.donor, self._place] = values
        return blocks

    def _best_correlation(self, responses: np.ndarray) -> float:
        columns = np.hstack([self.basis, self.residuals(responses)])
        means, rank = mean_by(self.donor, columns, len(self.sizes)), self.rank
        deviations = columns - means[self.donor]
        within, between = deviations[:, :rank].T @ deviations, (means[:, rank:] ** 2).sum(axis=1)
        within_squares = (deviations[:, rank:] ** 2).sum()

        def deviance(correlation: float) -> float:
            growth = 1 + self.sizes * correlation / (1 - correlation)
            weight = self.sizes / growth
            design, cross = np.hsplit(within + (means[:, :rank].T * weight) @ means, [rank])
            left = within_squares + weight @ between - (cross * np.linalg.solve(design, cross)).sum()
            scale = (len(columns) - rank) * np.log(max(left, 1e-300))
            # Without the last term, one or two pairs among unpaired donors can take all the weight by chance.
            return np.log(growth).sum() + np.linalg.slogdet(design)[1] + scale - 2 * np.log1p(-correlation)

        return float(optimize.minimize_scalar(deviance, bounds=(0, 0.999), method="bounded").x)
