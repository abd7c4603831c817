"""Fixes what the likelihood leaves open: the rotation, order and signs of the factors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from .._util import linalg
from .._util.grouping import tiles
from .structure import Structure

WEAK_COMMUNALITY = 0.1
"""A feature with less of its variance explained is scaled as if it had this much."""
MOST_VARIMAX_STEPS = 1000
VARIMAX_TOLERANCE = 1e-7
PROMAX_POWER = 4


def canonical_basis(standardised: np.ndarray, structure: Structure, rotation: str | None) -> np.ndarray:
    """Find the basis (L, L), for `Parameters.change_basis`, from all latent columns' standardised loadings (p, L)."""
    free = structure.free
    donor_factors = structure.donor_factors
    basis = np.eye(standardised.shape[1])
    basis[free, free] = _rotate(standardised[:, free], rotation)
    # Donor factors stay uncorrelated, even under promax.
    donor_rotation = None if rotation is None else "varimax"
    basis[donor_factors, donor_factors] = _rotate(standardised[:, donor_factors], donor_rotation)

    summed_cubes = ((standardised @ basis) ** 3).sum(axis=0)
    return basis * np.where(summed_cubes < 0, -1, 1)


def _rotate(loadings: np.ndarray, method: str | None) -> np.ndarray:
    """Start from the principal axes, rotate them, and order them by the variance that they explain."""
    _, axes = np.linalg.eigh(loadings.T @ loadings)
    basis = axes[:, ::-1]
    if method is not None and loadings.shape[1] > 1:
        basis = basis @ varimax(loadings @ basis)
        if method == "promax":
            basis = basis @ _promax(loadings @ basis)
    explained = ((loadings @ basis) ** 2).sum(axis=0)
    return basis[:, np.argsort(-explained, kind="stable")]


def varimax(loadings: np.ndarray) -> np.ndarray:
    """Find the varimax rotation (K, K) of loadings (p, K), with Kaiser's normalisation.

    Features that the factors barely explain aren't scaled up in full: among thousands of genes their noise would
    decide the rotation.
    """
    communality = (loadings**2).sum(axis=1, keepdims=True)
    rows = loadings / np.sqrt(np.maximum(communality, WEAK_COMMUNALITY))
    gram = rows.T @ rows
    cubes = _cubes(rows)
    rotation = np.eye(rows.shape[1])
    for _ in range(MOST_VARIMAX_STEPS):
        linear = gram @ rotation
        summed_squares = (rotation * linear).sum(axis=0)
        gradient = cubes(rotation) - linear * summed_squares / len(rows)
        # The next rotation is the one nearest to the criterion's gradient.
        left, _, right = np.linalg.svd(gradient)
        previous = rotation
        rotation = left @ right
        if np.abs(rotation - previous).max() < VARIMAX_TOLERANCE:
            break
    return rotation


def _cubes(rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Make the function `R -> rows' (rows R)³`. For many rows it goes through their fourth moments."""
    n_rows, size = rows.shape
    if 8 * n_rows < size**3:
        return partial(_cubes_from_rows, rows)
    n_packed = size * (size + 1) // 2
    moments = np.zeros((n_packed, n_packed))
    for tile in tiles(n_rows, size**2):
        products = linalg.outer(rows[tile])
        moments += products @ products.T
    return partial(_cubes_from_moments, moments * linalg.multiplicity(size).T)


def _cubes_from_rows(rows: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    rotated = rows @ rotation
    return rows.T @ (rotated * rotated * rotated)


def _cubes_from_moments(moments: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    # For each axis r, this is `Σ (row'r)² row row'`.
    weighted_grams = linalg.unpack(moments @ linalg.outer(rotation.T))
    return np.einsum("kij,jk->ik", weighted_grams, rotation)


def _promax(loadings: np.ndarray) -> np.ndarray:
    """Find oblique axes (K, K) that bring varimax loadings nearest to their own power, in which small ones vanish."""
    target = loadings * np.abs(loadings) ** (PROMAX_POWER - 1)
    basis = np.linalg.lstsq(loadings, target)[0]
    basis /= np.linalg.norm(basis, axis=0)
    # Each factor keeps a variance of one.
    return basis * np.linalg.norm(np.linalg.inv(basis), axis=1)
