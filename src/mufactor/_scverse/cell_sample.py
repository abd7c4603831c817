"""The cells that a check uses, with their data and posterior."""

from __future__ import annotations

from functools import cached_property
from numbers import Integral

import numpy as np
from sklearn.utils import check_scalar

from .._checks.residuals import MOST_ENTRIES, enough_cells
from .._posterior.cells import Posterior
from .._util.grouping import cross
from .._util.messages import logger
from .._util.subsample import pick
from .fitted_data import FittedData
from .stored import Stored


class CellSample:
    """All cells, or as many as `max_cells`, taken equally from each sample and set of observed modalities."""

    def __init__(self, stored: Stored, max_cells: int | None, rng: np.random.Generator) -> None:
        if max_cells is not None:
            check_scalar(max_cells, "max_cells", Integral, min_val=50)
        self.stored = stored
        self.data = FittedData(stored)
        self._strata = cross(*stored.observed.T, stored.hierarchy.sample_of_cell).of_row
        # Other families cost far more for each entry.
        entries = MOST_ENTRIES if stored.fit.is_exact else MOST_ENTRIES // 2
        self.cells = self.choose(max_cells or enough_cells(len(stored.fit.features), entries), rng)
        if len(self.cells) < len(stored.cells):
            logger.info(
                "Checking %d of %d cells, drawn equally from each donor or sample. `max_cells` sets their number.",
                len(self.cells),
                len(stored.cells),
            )

    def choose(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return pick(np.arange(len(self._strata)), size, rng, self._strata)

    @property
    def weights(self) -> np.ndarray:
        """How many cells each chosen one stands for."""
        chosen = self._strata[self.cells]
        return np.bincount(self._strata)[chosen] / np.bincount(chosen)[chosen]

    @cached_property
    def posterior(self) -> Posterior:
        return self.data.posterior(self.cells)
