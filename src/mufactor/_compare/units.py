"""The units of a test: one for each donor, or for each donor and level where a column varies within donors."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .._util.grouping import cross
from .._util.labels import is_number
from .._util.messages import listing

MOST_NUMBERS = 30
"""A column of numbers with more values than this in one donor is taken to vary from cell to cell."""
MOST_UNITS = 500
"""In one donor."""


@dataclass(frozen=True)
class Units:
    """Cells in units in donors. Units are sorted by donor, and then by each label that split them."""

    of_cell: np.ndarray
    """Each cell's unit, (cells,)."""
    first_cell: np.ndarray
    """Each unit's first cell, in which to look up the columns that are constant in it, (units,)."""
    donor: np.ndarray
    """Each unit's donor, as a code, (units,)."""

    def __len__(self) -> int:
        return len(self.donor)

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each unit's number of cells."""
        return np.bincount(self.of_cell, minlength=len(self))

    @property
    def most_per_donor(self) -> int:
        return int(np.bincount(self.donor).max())

    @classmethod
    def of_donors(cls, donors: np.ndarray) -> Units:
        """Make one unit for each donor. `donors` has a code for each cell."""
        donors = np.asarray(donors, dtype=np.intp)
        crossing = cross(donors)
        return cls(crossing.of_row, crossing.first_row, donors[crossing.first_row])

    @classmethod
    def of(cls, donors: np.ndarray, table: pd.DataFrame) -> Units:
        """Split the cells by their donor's code and by every column of a formula's `tidy_table`."""
        whole_donors = cls.of_donors(donors)
        units = whole_donors
        for name, column in table.items():
            if is_number(column) and whole_donors.split(column).most_per_donor > MOST_NUMBERS:
                raise ValueError(
                    f"{name!r} varies from cell to cell, and the test compares donors or their samples. Average it "
                    "over each sample, cut it into a few bins, or remove it with `covariates=` in `mf.tl.factor`."
                )
            units = units.split(column)
        if units.most_per_donor > MOST_UNITS:
            raise ValueError(
                f"{listing(table)} split a donor into {units.most_per_donor} sets of cells, more than {MOST_UNITS}. "
                "Use fewer levels, or `groupby=` for one of the columns."
            )
        return units

    def split(self, labels: Any) -> Units:
        """Split the units further by a label for each cell."""
        # Most columns describe whole donors, and this check is much cheaper than a crossing.
        codes, _ = pd.factorize(labels)
        code_of_unit = codes[self.first_cell]
        if (codes == code_of_unit[self.of_cell]).all():
            return self
        crossing = cross(self.of_cell, labels)
        parent = self.of_cell[crossing.first_row]
        return Units(crossing.of_row, crossing.first_row, self.donor[parent])
