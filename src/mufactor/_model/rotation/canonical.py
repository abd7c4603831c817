"""The rule that picks a fit's axes."""

from __future__ import annotations

import numpy as np

from ..problem import Problem
from ..structure import Structure
from .geomin import geomin
from .varimax import promax, varimax

OBLIQUE_ROTATIONS = ("sparse", "promax")


def rotated_basis(
    standardised: np.ndarray, problem: Problem, structure: Structure, rotation: str | None, signal: np.ndarray | None
) -> np.ndarray:
    """Find the basis (L, L), for `Parameters.change_basis`, from all latent columns' standardised loadings (p, L).

    With `signal`, only those mixes of the free factors are rotated, and the rest follow as principal axes. Noise
    differs from start to start, and would otherwise be mixed into every factor.
    """
    free = structure.free
    donor_factors = structure.donor_factors
    basis = np.eye(standardised.shape[1])
    signal = basis[free, free] if signal is None else signal
    strong, weak = np.hsplit(np.linalg.qr(signal, mode="complete")[0], [signal.shape[1]])
    of_strong = strong @ _rotate(standardised[:, free] @ strong, rotation, problem)
    of_weak = weak @ _rotate(standardised[:, free] @ weak, None, problem)
    basis[free, free] = np.hstack([of_strong, of_weak])
    # Donor factors always stay uncorrelated.
    donor_rotation = None if rotation is None else "varimax"
    basis[donor_factors, donor_factors] = _rotate(standardised[:, donor_factors], donor_rotation, problem)

    return basis


def order_and_signs(standardised: np.ndarray, structure: Structure, n_strong: int) -> np.ndarray:
    """Find the signed permutation (L, L) that sorts by variance explained, and makes each sum of cubes positive.

    The first `n_strong` free factors stay ahead of the others. Programs have their places and signs already.
    """
    squares = standardised * standardised
    first_weak = structure.n_programs + n_strong
    order = np.arange(standardised.shape[1])
    for columns in (
        order[structure.n_programs : first_weak],
        order[first_weak : structure.n_factors],
        order[structure.donor_factors],
    ):
        columns[:] = columns[np.argsort(-squares[:, columns].sum(axis=0), kind="stable")]
    summed_cubes = np.einsum("pl,pl->l", squares, standardised)
    summed_cubes[: structure.n_programs] = 0
    return np.diag(np.where(summed_cubes < 0, -1.0, 1.0))[:, order]


def _rotate(loadings: np.ndarray, method: str | None, problem: Problem) -> np.ndarray:
    """Rotate the principal axes."""
    _, axes = np.linalg.eigh(loadings.T @ loadings)
    basis = axes[:, ::-1]
    if loadings.shape[1] > 1:
        if method == "sparse":
            basis = basis @ geomin(loadings @ basis, int(problem.is_measured.sum()), problem.modality_of_feature)
        elif method == "promax":
            basis = basis @ promax(loadings @ basis)
        elif method == "varimax":
            basis = basis @ varimax(loadings @ basis)
    return basis
