"""The one pass over the cells that gives their class probabilities and summed moments.

There are N cells, K factors, U units, C classes and G kinds of measurement error.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._util import linalg, parallel
from .cells import Cells, MixtureTile

MOST_CELLS_IN_ONE_THREAD = 2**15
TILES_PER_TASK = 16
LEAST_LOG_RATIO = -60
"""A limit on a class's log density below the best one's. It keeps out subnormal numbers, which are slow."""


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


class _RawSums(NamedTuple):
    """Over the cells with one kind of error, weighted by their class probabilities."""

    values_and_counts: np.ndarray
    """(U, K + 1, C)."""
    squares: np.ndarray
    """Packed outer products, (K (K + 1) / 2, C)."""
    log_likelihood: np.ndarray
    """(C,)."""


class Densities:
    """Each class's Gaussian in each unit.

    `centres` is (U, C, K), `covariances` (C, K, K) and `log_priors` (U, C). `families` gives each class's family, (C,),
    in rising order.
    """

    def __init__(
        self, cells: Cells, centres: np.ndarray, covariances: np.ndarray, log_priors: np.ndarray, families: np.ndarray
    ) -> None:
        self.cells = cells
        self.centres = centres
        self.covariances = covariances
        self.log_priors = log_priors
        starts = np.searchsorted(families, np.arange(families[-1] + 2))
        self.classes_of_family = [slice(starts[family], starts[family + 1]) for family in range(families[-1] + 1)]

        with_errors = covariances + cells.excess_errors[:, None]
        n_kinds, n_classes, n_factors, _ = with_errors.shape
        inverses, log_determinants = linalg.invert(linalg.pack(with_errors.reshape(-1, n_factors, n_factors)))
        self.precisions = linalg.unpack(inverses).reshape(with_errors.shape)
        self.log_determinants = log_determinants.reshape(n_kinds, n_classes)
        # Times a cell's packed outer product, this gives the quadratic term of its log density.
        self.quadratic = (-0.5 * inverses * linalg.multiplicity(n_factors)).T.reshape(n_kinds, n_classes, -1)

    def summarise(self) -> Summary:
        """Take the expectation step."""
        n_units, n_classes, n_factors = self.centres.shape
        counts = np.zeros((n_units, n_classes))
        residuals = np.zeros((n_units, n_classes, n_factors))
        scatter = np.zeros((n_classes, n_factors, n_factors))
        log_likelihood = np.zeros(n_classes)
        for error_index, sums in parallel.total(self._sum_tiles, self._tasks()).items():
            part = self._summarise_kind(error_index, sums)
            counts += part.counts
            residuals += part.residuals
            scatter += part.scatter
            log_likelihood += part.log_likelihood
        return Summary(counts, residuals, linalg.symmetric(scatter), log_likelihood)

    def probabilities(self, temperature: float = 1) -> np.ndarray:
        """Find each cell's class probabilities, (N, C). A higher temperature flattens them."""
        probabilities = np.zeros((self.cells.n_cells, len(self.covariances)))
        for tile in self.cells.tiles:
            log_joint = self._log_joint(tile, tile.outer())
            in_tile, _ = _normalise(log_joint / temperature)
            probabilities[tile.rows, self.classes_of_family[tile.family]] = in_tile.T
        return probabilities

    def denoised(
        self, classes: np.ndarray, excess_errors: np.ndarray | float = 0, noise: np.ndarray | None = None
    ) -> np.ndarray:
        """Find what cells of these classes would have measured, less their centres, with smaller `excess_errors`.

        It is the expected value, (N, K), or a draw if standard normal `noise` of that shape is given.
        """
        cells = self.cells
        residuals = cells.values - self.centres[cells.unit, classes]
        for error_index, smaller_error in enumerate(np.broadcast_to(excess_errors, cells.excess_errors.shape)):
            removed = cells.excess_errors[error_index] - smaller_error
            if not removed.any():
                continue
            gains = (self.covariances + smaller_error) @ self.precisions[error_index]
            noise_roots = linalg.root(linalg.symmetric(gains @ removed))
            rows_of_kind = np.flatnonzero(cells.error_index == error_index)
            for class_index in np.unique(classes[rows_of_kind]):
                rows = rows_of_kind[classes[rows_of_kind] == class_index]
                shrunk = residuals[rows] @ gains[class_index].T
                if noise is not None:
                    shrunk += noise[rows] @ noise_roots[class_index]
                residuals[rows] = shrunk
        return residuals

    def _tasks(self) -> list[list[MixtureTile]]:
        """Share the tiles among threads, if there are enough cells to repay that."""
        tiles = self.cells.tiles
        if self.cells.n_cells <= MOST_CELLS_IN_ONE_THREAD:
            return [tiles]
        return [tiles[first : first + TILES_PER_TASK] for first in range(0, len(tiles), TILES_PER_TASK)]

    def _sum_tiles(self, tiles: list[MixtureTile]) -> dict[int, _RawSums]:
        """Sum the cells of each kind of error."""
        n_units, n_classes, n_factors = self.centres.shape
        sums_of_kind = {}
        for error_index in {tile.error_index for tile in tiles}:
            sums_of_kind[error_index] = _RawSums(
                values_and_counts=np.zeros((n_units, n_factors + 1, n_classes)),
                squares=np.zeros((n_factors * (n_factors + 1) // 2, n_classes)),
                log_likelihood=np.zeros(n_classes),
            )
        for tile in tiles:
            sums = sums_of_kind[tile.error_index]
            classes = self.classes_of_family[tile.family]
            outer = tile.outer()
            probabilities, log_density = _normalise(self._log_joint(tile, outer))
            by_unit = (tile.transposed @ probabilities.T).reshape(len(tile.units), n_factors + 1, -1)
            sums.values_and_counts[tile.units, :, classes] += by_unit
            sums.squares[:, classes] += outer @ probabilities.T
            sums.log_likelihood[classes] += probabilities @ log_density
        return sums_of_kind

    def _summarise_kind(self, error_index: int, sums: _RawSums) -> Summary:
        """Centre the sums of one kind of cell, and take its excess error out of them."""
        counts = sums.values_and_counts[:, -1]
        values = sums.values_and_counts[:, :-1].mT
        scatter = recentred(linalg.unpack(sums.squares), values, counts, self.centres)
        residuals = values - counts[..., None] * self.centres
        excess = self.cells.excess_errors[error_index]
        if excess.any():
            # Each residual shrinks to its posterior mean, and its posterior covariance joins the scatter.
            gains = self.covariances @ self.precisions[error_index]
            uncertainty = counts.sum(axis=0)[:, None, None] * (gains @ excess)
            residuals = (residuals.transpose(1, 0, 2) @ gains.mT).transpose(1, 0, 2)
            scatter = gains @ scatter @ gains.mT + uncertainty
        return Summary(counts, residuals, scatter, sums.log_likelihood)

    def _log_joint(self, tile: MixtureTile, outer: np.ndarray) -> np.ndarray:
        """Find the log density of each of the family's classes with each cell, up to a constant, (classes, cells)."""
        classes = self.classes_of_family[tile.family]
        centres = self.centres[tile.units, classes].transpose(1, 0, 2)
        slopes = centres @ self.precisions[tile.error_index, classes]
        constants = (slopes * centres).sum(axis=2) + self.log_determinants[tile.error_index, classes][:, None]
        intercepts = self.log_priors[tile.units, classes].T - constants / 2
        coefficients = np.dstack([slopes, intercepts]).reshape(len(slopes), -1)
        return self.quadratic[tile.error_index, classes] @ outer + (tile.design @ coefficients.T).T


def recentred(scatter: np.ndarray, sums: np.ndarray, counts: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Find each class's scatter, (C, K, K), once the centre of each of its units has moved.

    `sums` are of the residuals from the old centres. They and `moves` are (U, C, K), and `counts` is (U, C).
    """
    halfway = sums - counts[..., None] * moves / 2
    products = halfway.transpose(1, 2, 0) @ moves.transpose(1, 0, 2)
    return scatter - products - products.mT


def draw_classes(probabilities: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Draw each cell's class, from its probabilities, (N, C), and a uniform number, (N,)."""
    return (probabilities[:, :-1].cumsum(axis=1) < uniform[:, None]).sum(axis=1)


def _normalise(log_joint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each column's probabilities and log total."""
    largest = log_joint.max(axis=0)
    joint = np.exp(np.maximum(log_joint - largest, LEAST_LOG_RATIO))
    total = joint.sum(axis=0)
    return joint / total, largest + np.log(total)
