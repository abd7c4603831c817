"""The parameters of a Gaussian mixture with random effects of donors and batches on each class."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._util.grouping import rows_by
from .cells import Cells
from .densities import Densities

FIRST_EFFECT_SCALE = 0.1
FIRST_CONCENTRATION = 8.0
LARGE_ERROR = 10
"""The excess error variance at which a cell's value is halved, for the first covariance."""
_CLASS_AXIS = {"means": 0, "covariances": 0, "weights": 0, "effects": 1, "effect_scales": 1, "counts": 1}
"""The fields that have an entry for each class, and the axis that it lies along."""


@dataclass(frozen=True)
class Mixture:
    """With C classes, K factors, U units, and L levels in F columns: the donor and each batch column."""

    means: np.ndarray
    """(C, K)."""
    covariances: np.ndarray
    """Within a class and a unit, the floor of measurement error included, (C, K, K)."""
    weights: np.ndarray
    """(C,)."""
    shifts: np.ndarray
    """What a level adds to all classes, (L, K)."""
    effects: np.ndarray
    """What it adds to each class, (L, C, K)."""
    effect_scales: np.ndarray
    """κ: the covariance of a column's effects on a class, as a multiple of the class's own, (F, C)."""
    counts: np.ndarray
    """Each unit's expected number of cells in each class, (U, C)."""
    concentration: float
    """Of the Dirichlet distribution of the units' proportions."""
    typical_covariance: np.ndarray
    """What each class's covariance is pulled toward, (K, K)."""
    typical_scales: np.ndarray
    """What each class's κ is pulled toward, (F,)."""
    shift_precision: np.ndarray
    """Of the shifts' prior, (K, K)."""
    floor: float
    """The error variance that every cell has in every direction."""

    @classmethod
    def of_one_class(cls, cells: Cells, floor: float) -> Mixture:
        """Start from centred cells, with no effects."""
        n_units, n_columns = cells.levels.shape
        n_levels = cells.levels.max(initial=-1) + 1
        identity = np.eye(cells.n_factors)
        covariance = floor * identity
        for kind, excess in enumerate(cells.excess_errors):
            # This leaves out the directions in which a cell is all error.
            damped = cells.values[cells.error_index == kind] @ np.linalg.inv(identity + excess / LARGE_ERROR)
            covariance += damped.T @ damped / cells.n_cells
        return cls(
            means=np.zeros((1, cells.n_factors)),
            covariances=covariance[None],
            weights=np.ones(1),
            shifts=np.zeros((n_levels, cells.n_factors)),
            effects=np.zeros((n_levels, 1, cells.n_factors)),
            effect_scales=np.full((n_columns, 1), FIRST_EFFECT_SCALE),
            counts=np.zeros((n_units, 1)),
            concentration=FIRST_CONCENTRATION,
            typical_covariance=covariance,
            typical_scales=np.full(n_columns, FIRST_EFFECT_SCALE),
            shift_precision=np.linalg.inv(covariance),
            floor=floor,
        )

    @property
    def n_classes(self) -> int:
        return len(self.means)

    @property
    def n_factors(self) -> int:
        return self.means.shape[1]

    @property
    def proportions(self) -> np.ndarray:
        """Each unit's shares of the classes, shrunk toward `weights`, (U, C)."""
        counts = self.counts + self.concentration * self.weights
        return counts / counts.sum(axis=1, keepdims=True)

    @cached_property
    def precisions(self) -> np.ndarray:
        return np.linalg.inv(self.covariances)

    @property
    def level_offsets(self) -> np.ndarray:
        """Each level's shift and effects together, (L, C, K)."""
        return self.effects + self.shifts[:, None]

    def offsets(self, levels: np.ndarray) -> np.ndarray:
        """Add up the offsets of each unit's levels, (U, C, K)."""
        return self.level_offsets[levels].sum(axis=1)

    def centres(self, levels: np.ndarray) -> np.ndarray:
        """Find each class's mean in each unit, (U, C, K)."""
        return self.means + self.offsets(levels)

    def level_counts(self, levels: np.ndarray) -> np.ndarray:
        """Count each level's cells in each class, (L, C)."""
        counts = np.zeros(self.effects.shape[:2])
        np.add.at(counts, levels, self.counts[:, None])
        return counts

    def take(self, classes: np.ndarray) -> Mixture:
        """Keep these classes, in this order. A class may be repeated."""
        taken: dict[str, Any] = {}
        for name, axis in _CLASS_AXIS.items():
            taken[name] = getattr(self, name).take(classes, axis)
        return replace(self, **taken)

    def join(self, other: Mixture) -> Mixture:
        """Append the other's classes. What all classes share comes from this mixture."""
        joined: dict[str, Any] = {}
        for name, axis in _CLASS_AXIS.items():
            joined[name] = np.concatenate([getattr(self, name), getattr(other, name)], axis)
        return replace(self, **joined)

    def densities(self, cells: Cells, families: np.ndarray | None = None) -> Densities:
        """Prepare a pass over the cells. `families` gives each class's family, (C,), if the cells have them."""
        if families is None:
            families = np.zeros(self.n_classes, np.intp)
        # Charging for the effects' uncertainty keeps a few cells from fitting an effect to themselves.
        effect_precisions = 1 / self.effect_scales + self.level_counts(cells.levels)[cells.levels]
        uncertainty = (1 / effect_precisions).sum(axis=1)
        log_priors = np.log(self.proportions) - self.n_factors / 2 * uncertainty
        return Densities(cells, self.centres(cells.levels), self.covariances, log_priors, families)


def expected_offsets(mixture: Mixture, cells: Cells, weights: np.ndarray) -> np.ndarray:
    """Average the offsets of each cell's unit over the classes, (N, K), with these weights, (N, C)."""
    of_units = mixture.offsets(cells.levels)
    of_cells = np.empty(cells.values.shape)
    for unit, rows in enumerate(rows_by(cells.unit, len(of_units))):
        of_cells[rows] = weights[rows] @ of_units[unit]
    return of_cells
