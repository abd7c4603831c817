"""The cells that a check uses, with their data and posterior."""

from __future__ import annotations

import logging
from functools import cached_property
from numbers import Integral

import numpy as np
import pandas as pd
from sklearn.utils import check_scalar

from .._model.inputs import Aligned
from .._model.posterior import Posterior
from .._model.schema import Metadata
from .._stats.residual_sample import MOST_ENTRIES, enough_cells, spread_evenly
from .stored import Stored, take_cells

logger = logging.getLogger("mufactor")


class CellSample:
    """All cells, or as many as `max_cells`, taken equally from each sample and set of observed modalities."""

    def __init__(self, stored: Stored, max_cells: int | None, rng: np.random.Generator) -> None:
        if max_cells is not None:
            check_scalar(max_cells, "max_cells", Integral, min_val=50)
        self.stored, (self._inputs, self._metadata) = stored, stored.inputs()
        self.n_features, self.is_exact = int(stored.model.used_features_.sum()), stored.model.fit_.is_exact
        # Other families cost far more for each entry.
        self.cells = self.choose(max_cells or enough_cells(self.n_features, MOST_ENTRIES // (2 - self.is_exact)), rng)
        if len(self.cells) < len(stored.cells):
            logger.info(
                "Checking %d of %d cells, drawn equally from each donor or sample. `max_cells` sets their number.",
                len(self.cells),
                len(stored.cells),
            )

    @cached_property
    def _strata(self) -> np.ndarray:
        hierarchy = self.stored.model.fit_.hierarchy_of(len(self.stored.cells), self._metadata)
        table = pd.DataFrame(self.stored.observed).assign(sample=hierarchy.sample_of_cell)
        return table.groupby(list(table)).ngroup().to_numpy()

    def choose(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return spread_evenly(self._strata, size, rng)

    @property
    def weights(self) -> np.ndarray:
        """How many cells each chosen one stands for."""
        chosen = self._strata[self.cells]
        return np.bincount(self._strata)[chosen] / np.bincount(chosen)[chosen]

    def data(self, cells: np.ndarray) -> tuple[dict[str, Aligned], Metadata, np.ndarray]:
        """Take some cells' input and stored scores."""
        return *take_cells(self._inputs, self._metadata, cells), self.stored.scores[cells]

    @cached_property
    def posterior(self) -> Posterior:
        inputs, metadata, scores = self.data(self.cells)
        return self.stored.checked_posterior(inputs, metadata, scores, self.stored.variances[self.cells])

    def labels(self, gene_symbols: str | None) -> np.ndarray:
        """Label the fitted features, in the order of the posterior's problem."""
        positions = self.stored.model.fit_.layout.schema.positions(self.posterior.problem)
        return self.stored.fitted_labels(None, gene_symbols)[1].to_numpy(dtype=object)[positions]
