"""Fixes what the likelihood leaves open: the rotation, order and signs of the factors."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._util import linalg
from .._util.grouping import tiles
from .structure import Structure

WEAK_COMMUNALITY = 0.1


def canonical_basis(standardised: np.ndarray, structure: Structure, rotation: str | None) -> np.ndarray:
    """Find the basis, for `Parameters.change_basis`, from the standardised loadings of all latent columns."""
    basis = np.eye(standardised.shape[1])
    for columns, method in ((structure.free, rotation), (structure.donor_factors, rotation and "varimax")):
        basis[columns, columns] = _rotate(standardised[:, columns], method)
    return basis * np.where(((standardised @ basis) ** 3).sum(axis=0) < 0, -1, 1)


def _rotate(loadings: np.ndarray, method: str | None) -> np.ndarray:
    basis = np.linalg.eigh(loadings.T @ loadings)[1][:, ::-1]
    if method is not None and loadings.shape[1] > 1:
        basis = basis @ varimax(loadings @ basis)
        if method == "promax":
            basis = basis @ _promax(loadings @ basis)
    return basis[:, np.argsort(-((loadings @ basis) ** 2).sum(axis=0), kind="stable")]


def varimax(loadings: np.ndarray) -> np.ndarray:
    """Find the varimax rotation, with Kaiser's normalisation.

    Features that the factors barely explain aren't scaled up in full: among thousands of genes their noise would
    decide the rotation.
    """
    rows = loadings / np.sqrt(np.maximum((loadings**2).sum(axis=1, keepdims=True), WEAK_COMMUNALITY))
    rotation, gram, cubes = np.eye(rows.shape[1]), rows.T @ rows, _cubes(rows)
    for _ in range(1000):
        linear = gram @ rotation
        left, _, right = np.linalg.svd(cubes(rotation) - linear * (rotation * linear).sum(axis=0) / len(rows))
        rotation, previous = left @ right, rotation
        if np.abs(rotation - previous).max() < 1e-7:
            break
    return rotation


def _cubes(rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Make the function `R -> rows' (rows R)³`. For many rows it goes through their fourth moments."""
    size = rows.shape[1]
    if 8 * len(rows) < size**3:
        return lambda rotation: rows.T @ ((rotated := rows @ rotation) * rotated * rotated)
    pairs = (linalg.outer(rows[own]) for own in tiles(len(rows), size**2))
    moments = sum(outer @ outer.T for outer in pairs) * linalg.multiplicity(size).T
    return lambda rotation: np.einsum("kij,jk->ik", linalg.unpack(moments @ linalg.outer(rotation.T)), rotation)


def _promax(loadings: np.ndarray, power: int = 4) -> np.ndarray:
    basis = np.linalg.lstsq(loadings, loadings * np.abs(loadings) ** (power - 1))[0]
    basis /= np.linalg.norm(basis, axis=0)
    return basis * np.linalg.norm(np.linalg.inv(basis), axis=1)
