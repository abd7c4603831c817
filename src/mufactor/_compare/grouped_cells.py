"""The cells whose groups are compared for invariance. A unit is one donor's cells of one group."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from .._util.grouping import cross, deal
from .._util.messages import listing, logger
from .units import Units

SMALLEST_UNIT = 5
"""With fewer cells than this in a typical cell's unit, donors are pooled."""
FEWEST_POOLS = 3
MOST_POOLS = 40


@dataclass(frozen=True)
class GroupedCells:
    """Some cells, their units, and the groups that those belong to."""

    cells: np.ndarray
    """Their positions among all cells."""
    units: Units
    """Of these cells only."""
    group_of_unit: np.ndarray
    group_names: np.ndarray

    @property
    def n_groups(self) -> int:
        return len(self.group_names)

    @classmethod
    def of(cls, groups: pd.Categorical, donors: np.ndarray | None, cells: np.ndarray | None) -> GroupedCells:
        """Cross donors with the groups that have replicates. `groups` and `donors` cover all cells."""
        if donors is None:
            donors = np.arange(len(groups))
        cells = np.arange(len(groups)) if cells is None else np.sort(cells)
        cells = cells[groups.codes[cells] >= 0]
        is_replicated = _replicated_groups(groups[cells], donors[cells])
        cells = cells[is_replicated[groups.codes[cells]]]

        renumbered = np.cumsum(is_replicated) - 1
        group_of_cell = renumbered[groups.codes[cells]]
        units = Units.of_donors(donors[cells]).split(group_of_cell)
        if np.median(units.sizes[units.of_cell]) < SMALLEST_UNIT:
            units = Units.of_donors(_pool_donors(units, group_of_cell)).split(group_of_cell)
        names = groups.categories.to_numpy(dtype=object)[is_replicated]
        return cls(cells, units, group_of_cell[units.first_cell], names)


def _replicated_groups(groups: pd.Categorical, donors: np.ndarray) -> np.ndarray:
    """Say which of the categories have two donors or more. At least two must."""
    pairs = cross(groups.codes, donors)
    n_donors = np.bincount(groups.codes[pairs.first_row], minlength=len(groups.categories))
    is_replicated = n_donors > 1
    lone = groups.categories[n_donors == 1]
    if is_replicated.sum() < 2:
        found = f"{listing(lone)} come from one" if len(lone) else f"there are {is_replicated.sum()} groups"
        raise ValueError(
            "Groups are judged against the variation between their donors, so two of them need two donors each, "
            f"and {found}."
        )
    if len(lone):
        logger.warning("Groups with one donor are left out of the comparison: %s.", listing(lone))
    return is_replicated


def _pool_donors(units: Units, group_of_cell: np.ndarray) -> np.ndarray:
    """Give each cell a pool of donors, where each has too few cells for a slope, as in bulk data.

    Pools are as independent as their donors. A donor is pooled with those that have the same first group.
    """
    donors = cross(units.donor)
    donor_of_cell = donors.of_row[units.of_cell]
    first_group_of_donor = group_of_cell[units.first_cell[donors.first_row]]
    first_group_of_cell = first_group_of_donor[donor_of_cell]

    pool_of_cell = np.zeros_like(donor_of_cell)
    rng = np.random.default_rng(0)
    for group in np.unique(first_group_of_donor):
        members = first_group_of_cell == group
        n_cells = (group_of_cell[members] == group).sum()
        n_pools = int(np.clip(n_cells // SMALLEST_UNIT, FEWEST_POOLS, MOST_POOLS))
        pool_of_cell[members] = group * MOST_POOLS + deal(donor_of_cell[members], n_pools, rng)
    return pool_of_cell
