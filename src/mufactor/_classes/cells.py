"""Cells as a mixture sees them, cut into tiles for its passes over them.

A unit is a set of cells with the same donor, sample and batches. There are N cells, K factors, U units, F columns with
effects, and G kinds of measurement error.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._util import linalg
from .._util.grouping import cross, rows_by, tiles

MOST_KEPT = 2**24
"""The cells' outer products are kept between passes if they have fewer entries than this."""
TILE_ENTRIES = 2**20
"""About how many entries the outer products of one tile have."""


@dataclass(frozen=True)
class Cells:
    """Noisy measurements of the scores."""

    values: np.ndarray
    """(N, K)."""
    unit: np.ndarray
    """Each cell's unit, (N,)."""
    levels: np.ndarray
    """Each unit's row of the mixture's effects, for the donor and each batch column, (U, F)."""
    error_index: np.ndarray
    """Each cell's kind of error, (N,)."""
    excess_errors: np.ndarray
    """What each kind of cell's error covariance adds to the floor that all cells have, (G, K, K)."""
    family: np.ndarray | None = None
    """If given, a cell can only belong to the classes of its family, (N,)."""

    @property
    def n_cells(self) -> int:
        return len(self.values)

    @property
    def n_factors(self) -> int:
        return self.values.shape[1]

    def take(self, rows: np.ndarray) -> Cells:
        return replace(self, values=self.values[rows], unit=self.unit[rows], error_index=self.error_index[rows])

    def within(self, family: np.ndarray) -> Cells:
        """Restrict each cell to a family of classes, and leave out those with a negative one."""
        return replace(self, family=family)

    @cached_property
    def tiles(self) -> list[MixtureTile]:
        family = np.zeros(self.n_cells, np.intp) if self.family is None else self.family
        # In the order of the units, a tile touches few of them.
        by_unit = np.argsort(self.unit, kind="stable")
        included = by_unit[family[by_unit] >= 0]
        kinds = cross(family[included], self.error_index[included])
        all_tiles = []
        for places in rows_by(kinds.of_row, len(kinds.first_row)):
            for piece in tiles(len(places), self.n_factors**2, TILE_ENTRIES):
                rows = included[places[piece]]
                all_tiles.append(MixtureTile.of(self, rows, family[rows[0]]))
        return all_tiles


class MixtureTile(NamedTuple):
    """Some n cells, from u units, with the same family and error covariance."""

    rows: np.ndarray
    """(n,)."""
    family: int
    error_index: int
    values: np.ndarray
    """(n, K)."""
    units: np.ndarray
    """(u,)."""
    design: sparse.csr_array
    """Each cell's values and a one, in its unit's columns, (n, u (K + 1))."""
    transposed: sparse.csc_array
    """`design.T`, which is costly to set up on every pass."""
    kept_outer: np.ndarray | None

    @classmethod
    def of(cls, cells: Cells, rows: np.ndarray, family: int) -> MixtureTile:
        units, unit_of_row = np.unique(cells.unit[rows], return_inverse=True)
        with_ones = np.column_stack([cells.values[rows], np.ones(len(rows))])
        values = with_ones[:, :-1]
        width = cells.n_factors + 1
        columns = (unit_of_row[:, None] * width + np.arange(width)).astype(np.int32)
        row_starts = np.arange(0, with_ones.size + 1, width, dtype=np.int32)
        shape = (len(rows), len(units) * width)
        design = sparse.csr_array((with_ones.ravel(), columns.ravel(), row_starts), shape=shape)
        return cls(
            rows=rows,
            family=family,
            error_index=cells.error_index[rows[0]],
            values=values,
            units=units,
            design=design,
            transposed=design.T,
            kept_outer=linalg.outer(values) if cells.values.size * width < MOST_KEPT else None,
        )

    def outer(self) -> np.ndarray:
        """Give each cell's packed outer product with itself, (K (K + 1) / 2, n)."""
        return linalg.outer(self.values) if self.kept_outer is None else self.kept_outer
