"""Cells as a mixture sees them, and the one pass over them that gives class probabilities and summed moments.

A unit is a set of cells with the same donor, sample and batches. There are N cells, K factors, U units and C classes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._util import linalg, parallel
from .._util.grouping import tiles

MOST_KEPT = 2**24
"""The cells' outer products are kept between passes if they have fewer entries than this."""


@dataclass(frozen=True)
class Cells:
    """Noisy measurements of the scores."""

    values: np.ndarray
    """(N, K)."""
    unit: np.ndarray
    levels: np.ndarray
    """Each unit's row of the mixture's effects, for the donor and each batch column, (U, F)."""
    error_index: np.ndarray
    excess_errors: np.ndarray
    """What each kind of cell's error covariance adds to the floor that all cells have, (G, K, K)."""
    family: np.ndarray | None = None
    """If given, a cell can only belong to the classes of its family."""

    def take(self, rows: np.ndarray) -> Cells:
        return replace(self, values=self.values[rows], unit=self.unit[rows], error_index=self.error_index[rows])

    def within(self, family: np.ndarray) -> Cells:
        """Restrict each cell to a family of classes, and leave out those with a negative one."""
        return replace(self, family=family)

    @cached_property
    def tiles(self) -> list[Tile]:
        family = np.zeros(len(self.unit), np.intp) if self.family is None else self.family
        kind = family * len(self.excess_errors) + self.error_index
        order = np.argsort(kind * len(self.levels) + self.unit, kind="stable")[(family < 0).sum() :]
        runs = np.split(order, np.flatnonzero(np.diff(kind[order])) + 1)
        width = self.values.shape[1] ** 2
        return [Tile.of(self, run[rows], family) for run in runs for rows in tiles(len(run), width, 2**20)]


class Tile(NamedTuple):
    """A few cells with the same family and error covariance."""

    rows: np.ndarray
    family: int
    error_index: int
    values: np.ndarray
    units: np.ndarray
    design: sparse.csr_array
    """Each cell's values and a one, in its unit's columns."""
    transposed: sparse.csc_array
    kept_outer: np.ndarray | None

    @classmethod
    def of(cls, cells: Cells, rows: np.ndarray, family: np.ndarray) -> Tile:
        units, unit = np.unique(cells.unit[rows], return_inverse=True)
        values = np.column_stack([cells.values[rows], np.ones(len(rows))])
        width = values.shape[1]
        columns = (unit[:, None] * width + np.arange(width)).astype(np.int32)
        starts = np.arange(0, values.size + 1, width, dtype=np.int32)
        design = sparse.csr_array((values.ravel(), columns.ravel(), starts), shape=(len(rows), len(units) * width))
        outer = linalg.outer(values[:, :-1]) if cells.values.size * width < MOST_KEPT else None
        return cls(rows, family[rows[0]], cells.error_index[rows[0]], values[:, :-1], units, design, design.T, outer)

    def outer(self) -> np.ndarray:
        return linalg.outer(self.values) if self.kept_outer is None else self.kept_outer


class Summary(NamedTuple):
    """Expected sums over each class's cells. Residuals are from `Densities.centres`, and free of excess error."""

    counts: np.ndarray
    """(U, C)."""
    residuals: np.ndarray
    """(U, C, K)."""
    scatter: np.ndarray
    """(C, K, K)."""
    log_likelihood: np.ndarray
    """Each class's share, (C,)."""


def recentred(scatter: np.ndarray, sums: np.ndarray, counts: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Find each class's scatter once the centre of each of its units has moved."""
    cross = (sums - counts[..., None] * moves / 2).transpose(1, 2, 0) @ moves.transpose(1, 0, 2)
    return scatter - cross - cross.mT


def draw_classes(probabilities: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Draw each cell's class."""
    return (probabilities[:, :-1].cumsum(axis=1) < uniform[:, None]).sum(axis=1)


def shuffled(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Order the rows at random, in a way that doesn't depend on the order that they came in."""
    return np.argsort(values.sum(axis=1), kind="stable")[rng.permutation(len(values))]


class Densities:
    """Each class's Gaussian in each unit. `log_priors` is (U, C), and `families` gives each class's family."""

    def __init__(
        self, cells: Cells, centres: np.ndarray, covariances: np.ndarray, log_priors: np.ndarray, families: np.ndarray
    ) -> None:
        self.cells, self.centres, self.covariances, self.log_priors = cells, centres, covariances, log_priors
        self.classes = [slice(*np.searchsorted(families, [own, own + 1])) for own in range(families[-1] + 1)]
        total = covariances + cells.excess_errors[:, None]
        inverses, log_determinants = linalg.invert(linalg.pack(total.reshape(-1, *covariances.shape[1:])))
        self.precisions = linalg.unpack(inverses).reshape(total.shape)
        self.log_determinants = log_determinants.reshape(total.shape[:2])
        self.quadratic = (-0.5 * inverses * linalg.multiplicity(total.shape[-1])).T.reshape(*total.shape[:2], -1)

    def summarise(self) -> Summary:
        """Take the expectation step."""
        n_units, n_classes, size = self.centres.shape
        counts, residuals = np.zeros((n_units, n_classes)), np.zeros(self.centres.shape)
        scatter, log_likelihood = np.zeros((n_classes, size, size)), np.zeros(n_classes)
        tiles, step = self.cells.tiles, 16 if len(self.cells.values) > 2**15 else len(self.cells.tiles)
        totals = parallel.total(self._sums, [tiles[first : first + step] for first in range(0, len(tiles), step)])
        for index, (sums, squares, own_likelihood) in totals.items():
            own_counts, sums = sums[:, -1], sums[:, :-1].mT
            own_scatter = recentred(linalg.unpack(squares), sums, own_counts, self.centres)
            sums = sums - own_counts[..., None] * self.centres
            if self.cells.excess_errors[index].any():
                gain = self.covariances @ self.precisions[index]
                unknown = own_counts.sum(axis=0)[:, None, None] * (gain @ self.cells.excess_errors[index])
                sums = (sums.transpose(1, 0, 2) @ gain.mT).transpose(1, 0, 2)
                own_scatter = gain @ own_scatter @ gain.mT + unknown
            counts, residuals, scatter = counts + own_counts, residuals + sums, scatter + own_scatter
            log_likelihood += own_likelihood
        return Summary(counts, residuals, linalg.symmetric(scatter), log_likelihood)

    def probabilities(self, temperature: float = 1) -> np.ndarray:
        """Find each cell's class probabilities, (N, C). A higher temperature flattens them."""
        out = np.zeros((len(self.cells.values), len(self.covariances)))
        for tile in self.cells.tiles:
            joint = self._log_joint(tile, tile.outer())
            out[tile.rows, self.classes[tile.family]] = _normalise(joint / temperature)[0].T
        return out

    def denoised(
        self, classes: np.ndarray, excess_errors: np.ndarray | float = 0, noise: np.ndarray | None = None
    ) -> np.ndarray:
        """Find what cells of these classes would have measured, less their centres, with smaller `excess_errors`.

        It is the expected value, or a draw if standard normal `noise` is given.
        """
        cells, out = self.cells, self.cells.values - self.centres[self.cells.unit, classes]
        for index, target in enumerate(np.broadcast_to(excess_errors, cells.excess_errors.shape)):
            if not (removed := cells.excess_errors[index] - target).any():
                continue
            gains = (self.covariances + target) @ self.precisions[index]
            roots, rows = linalg.root(linalg.symmetric(gains @ removed)), np.flatnonzero(cells.error_index == index)
            for own in np.unique(classes[rows]):
                chosen = rows[classes[rows] == own]
                out[chosen] = out[chosen] @ gains[own].T + (0 if noise is None else noise[chosen] @ roots[own])
        return out

    def _sums(self, tiles: list[Tile]) -> dict[int, tuple[np.ndarray, ...]]:
        n_units, n_classes, size = self.centres.shape
        shapes = (n_units, size + 1, n_classes), (size * (size + 1) // 2, n_classes), n_classes
        totals = {index: tuple(map(np.zeros, shapes)) for index in {tile.error_index for tile in tiles}}
        for tile in tiles:
            (sums, squares, log_likelihood), classes = totals[tile.error_index], self.classes[tile.family]
            outer = tile.outer()
            probabilities, log_density = _normalise(self._log_joint(tile, outer))
            sums[tile.units, :, classes] += (tile.transposed @ probabilities.T).reshape(len(tile.units), size + 1, -1)
            squares[:, classes] += outer @ probabilities.T
            log_likelihood[classes] += probabilities @ log_density
        return totals

    def _log_joint(self, tile: Tile, outer: np.ndarray) -> np.ndarray:
        """Find the log density of each of the family's classes with each cell, up to a constant."""
        classes = self.classes[tile.family]
        own = tile.error_index, classes
        centres = self.centres[tile.units, classes].transpose(1, 0, 2)
        slopes = centres @ self.precisions[own]
        constant = (slopes * centres).sum(axis=2) + self.log_determinants[own][:, None]
        linear = np.dstack([slopes, self.log_priors[tile.units, classes].T - constant / 2])
        return self.quadratic[own] @ outer + (tile.design @ linear.reshape(len(linear), -1).T).T


def _normalise(log_joint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each column's probabilities and log total."""
    largest = log_joint.max(axis=0)
    # The lower limit keeps subnormal numbers, which are slow, out of the products.
    joint = np.exp(np.maximum(log_joint - largest, -60))
    total = joint.sum(axis=0)
    return joint / total, largest + np.log(total)
