"""Bell and McCaffrey's bias-reduced sandwich (CR2) over donors, with Satterthwaite's degrees of freedom.

Shapes: n whitened units of J donors with at most m each, a design of rank r, q directions in it, and K responses.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse

FULL_LEVERAGE = 1 - 1e-8


class Sandwich:
    """`basis` has orthonormal columns that span the design, (n, r), and `donor` has codes from 0 to J - 1, (n,).

    In its methods `directions` has orthonormal columns within the design's span, (n, q).
    """

    def __init__(self, basis: np.ndarray, donor: np.ndarray) -> None:
        n_units = np.bincount(donor)
        first_place = np.cumsum(n_units) - n_units
        place_when_sorted = np.argsort(np.argsort(donor, kind="stable"))
        self._donor = donor
        self._place_in_donor = place_when_sorted - first_place[donor]
        self._n_donors = len(n_units)
        self._most_units = n_units.max()
        self._basis = self._by_donor(basis)

        # Each donor's block of the hat matrix says how far that donor pulls the fit toward itself, along each axis.
        leverage, self._axes = np.linalg.eigh(self._basis @ self._basis.mT)
        self._is_fitted_exactly = leverage > FULL_LEVERAGE
        left_in_residuals = np.where(self._is_fitted_exactly, np.inf, 1 - leverage)
        self._inflation = 1 / np.sqrt(left_in_residuals)

    def unreplicated(self, directions: np.ndarray) -> np.ndarray:
        """Find the directions' parts that rest on a single donor, and so leave no residual, (parts, q)."""
        return self._along_axes(directions)[self._is_fitted_exactly]

    def replicated_share(self, directions: np.ndarray) -> float:
        """Find the share of the directions' variance that residuals can show. It is 1 if no donor is indispensable."""
        return float(1 - (self.unreplicated(directions) ** 2).sum() / directions.shape[1])

    def errors(self, directions: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, float]:
        """Find each donor's contribution to the error along the directions, (J, q × K), and the degrees of freedom.

        The contributions' cross-product estimates the covariance. `residuals` is (n, K).
        """
        # Residuals are too small where a donor pulls the fit toward itself.
        adjusted = self._axes @ (self._inflation[:, :, None] * self._along_axes(directions))
        # A part that leaves no residual is taken to vary as the rest does.
        adjusted /= np.sqrt(self.replicated_share(directions))

        n_units = len(self._donor)
        contributions = []
        for of_units in adjusted[self._donor, self._place_in_donor].T:
            # A sparse product adds up each donor's weighted residuals without a copy of them.
            weighted_sum = sparse.csc_array((of_units, self._donor, np.arange(n_units + 1)), (self._n_donors, n_units))
            contributions.append(weighted_sum @ residuals)
        return np.hstack(contributions), self._degrees_of_freedom(adjusted)

    def _degrees_of_freedom(self, adjusted: np.ndarray) -> float:
        """Match the variance of the estimated covariance to a Wishart matrix's. `adjusted` is (J, m, q)."""
        n_directions = adjusted.shape[-1]
        fitted = self._basis.mT @ adjusted
        # The contributions of donors i and j have the covariance -fitted[i].T @ fitted[j], and that of one donor also
        # has adjusted[j].T @ adjusted[j]. Sum over all pairs at once, and then put the terms of one donor right.
        products = np.tensordot(fitted, fitted, axes=(0, 0))
        of_all_pairs = (products * (products + products.transpose(0, 3, 2, 1))).sum()
        through_fit = fitted.mT @ fitted
        covariance = adjusted.mT @ adjusted - through_fit
        variance = of_all_pairs - _wishart_variance(through_fit) + _wishart_variance(covariance)
        return float(n_directions * (n_directions + 1) / variance)

    def _along_axes(self, directions: np.ndarray) -> np.ndarray:
        """Express each donor's part of the directions in the eigenvectors of its leverage, (J, m, q)."""
        return self._axes.mT @ self._by_donor(directions)

    def _by_donor(self, values: np.ndarray) -> np.ndarray:
        """Arrange rows as (J, m, columns), padded with zeros."""
        blocks = np.zeros((self._n_donors, self._most_units, values.shape[1]))
        blocks[self._donor, self._place_in_donor] = values
        return blocks


def _wishart_variance(covariances: np.ndarray) -> float:
    """Add up the variances of all entries of `x @ x.T`, over normal vectors with these covariances, (J, q, q)."""
    traces = np.einsum("jss->j", covariances)
    return float((covariances**2).sum() + (traces**2).sum())
