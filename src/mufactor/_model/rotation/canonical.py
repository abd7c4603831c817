"""The rule that picks a fit's axes."""

from __future__ import annotations

import numpy as np

from ..._util import linalg
from ..parameters import Parameters
from ..problem import Problem
from ..structure import Structure
from .geomin import geomin
from .varimax import promax, varimax

OBLIQUE_ROTATIONS = ("sparse", "promax")


def rotated_basis(
    parameters: Parameters,
    feature_sd: np.ndarray,
    problem: Problem,
    structure: Structure,
    rotation: str | None,
    signal: np.ndarray | None,
) -> np.ndarray:
    """Find the basis (L, L), for `Parameters.change_basis`, from loadings that are divided by `feature_sd` (p, 1).

    With `signal`, only those mixes of the free factors are rotated, and the rest follow as principal axes. Their noise
    would otherwise be mixed into every factor.
    """
    free = structure.free
    donor_factors = structure.donor_factors
    standardised = parameters.loadings / feature_sd
    basis = np.eye(standardised.shape[1])
    signal = basis[free, free] if signal is None else signal
    strong, weak = np.hsplit(np.linalg.qr(signal, mode="complete")[0], [signal.shape[1]])
    if rotation == "sparse":
        spread = strong.T @ parameters.total_covariance[free, free] @ strong
        of_strong = strong @ _sparse(standardised[:, free] @ strong, spread, problem)
    else:
        of_strong = strong @ _rotate(standardised[:, free] @ strong, rotation)
    basis[free, free] = np.hstack([of_strong, weak @ _rotate(standardised[:, free] @ weak, None)])
    # Donor factors always stay uncorrelated.
    donor_rotation = None if rotation is None else "varimax"
    basis[donor_factors, donor_factors] = _rotate(standardised[:, donor_factors], donor_rotation)
    return basis


def order_and_signs(standardised: np.ndarray, structure: Structure, n_strong: int) -> np.ndarray:
    """Find the signed permutation (L, L) that sorts by variance explained, and makes each sum of cubes positive.

    The first `n_strong` free factors stay ahead of the others. Programs have their places and signs already.
    """
    squares = standardised * standardised
    order = np.arange(standardised.shape[1])
    strong, weak = np.split(order[structure.free], [n_strong])
    for columns in (strong, weak, order[structure.donor_factors]):
        columns[:] = columns[np.argsort(-squares[:, columns].sum(axis=0), kind="stable")]
    summed_cubes = np.einsum("pl,pl->l", squares, standardised)
    summed_cubes[: structure.n_programs] = 0
    return np.diag(np.where(summed_cubes < 0, -1.0, 1.0))[:, order]


def _sparse(loadings: np.ndarray, spread: np.ndarray, problem: Problem) -> np.ndarray:
    """Find correlated axes for factors that have this covariance over all cells, and the identity within samples.

    Judged within samples, a factor of donors has tiny loadings, and could be mixed into any other at no cost.
    """
    if loadings.shape[1] < 2:
        return np.eye(loadings.shape[1])
    basis = linalg.root(spread)
    basis = basis @ _rotate(loadings @ basis, None)
    basis = basis @ geomin(loadings @ basis, int(problem.is_measured.sum()), problem.modality_of_feature)
    return basis * np.linalg.norm(np.linalg.inv(basis), axis=1)


def _rotate(loadings: np.ndarray, method: str | None) -> np.ndarray:
    """Rotate the principal axes."""
    _, axes = np.linalg.eigh(loadings.T @ loadings)
    basis = axes[:, ::-1]
    if loadings.shape[1] < 2 or method is None:
        return basis
    return basis @ (promax if method == "promax" else varimax)(loadings @ basis)
