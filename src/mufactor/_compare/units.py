"""The units of a test: one for each donor, or for each donor and level where a column varies within donors."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .._util.messages import listing

MOST_NUMBERS, MOST_UNITS = 30, 500


@dataclass(frozen=True)
class Units:
    """Cells in units in donors. Units are sorted by donor."""

    of_cell: np.ndarray
    first_cell: np.ndarray
    """A cell of each unit, to look up the columns that are constant in it."""
    donor: np.ndarray
    """Each unit's donor, as a code."""

    def __len__(self) -> int:
        return len(self.donor)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.of_cell, minlength=len(self))

    @classmethod
    def of(cls, donors: np.ndarray, table: pd.DataFrame) -> Units:
        """Split the cells by their donor's code and by every column of a formula's `tidy_table`."""
        _, first, codes = np.unique(donors, return_index=True, return_inverse=True)
        units = of_donors = cls(codes, first, np.asarray(donors)[first].astype(np.intp))
        for name, values in table.items():
            if pd.api.types.is_float_dtype(values) and of_donors.split(values).most_per_donor > MOST_NUMBERS:
                raise ValueError(
                    f"{name!r} varies from cell to cell, and the test compares donors or their samples. Average it "
                    "over each sample, cut it into a few bins, or remove it with `covariates=` in `mf.tl.factor`."
                )
            units = units.split(values)
        if units.most_per_donor > MOST_UNITS:
            raise ValueError(
                f"{listing(table)} split a donor into {units.most_per_donor} sets of cells, more than {MOST_UNITS}. "
                "Use fewer levels, or `groupby=` for one of the columns."
            )
        return units

    @property
    def most_per_donor(self) -> int:
        return int(np.bincount(self.donor).max())

    def split(self, labels: Any) -> Units:
        """Split the units further by a label for each cell."""
        codes, levels = pd.factorize(labels, sort=True, use_na_sentinel=False)
        if (codes == codes[self.first_cell][self.of_cell]).all():
            return self
        of_cell, pairs = pd.factorize(self.of_cell * len(levels) + codes, sort=True)
        first = np.empty(len(pairs), dtype=np.intp)
        first[of_cell] = np.arange(len(of_cell))
        return Units(of_cell, first, self.donor[pairs // len(levels)])
