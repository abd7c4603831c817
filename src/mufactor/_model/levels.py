"""Which sample each cell comes from, and which donor each sample."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .._util.grouping import cross
from .._util.labels import complete_labels
from .._util.messages import logger


@dataclass(frozen=True)
class Hierarchy:
    """Cells in samples in donors. A level that the model lacks is a placeholder with empty labels.

    Without samples each donor has one, and without donors each sample is its own donor.
    """

    sample_of_cell: np.ndarray
    """(cells,)."""
    donor_of_sample: np.ndarray
    """(samples,), in increasing order."""
    donor_labels: np.ndarray
    """(donors,)."""
    sample_labels: np.ndarray
    """(samples,). They are unique only within a donor."""
    has_donors: bool
    has_samples: bool

    @property
    def n_samples(self) -> int:
        return len(self.donor_of_sample)

    @property
    def n_donors(self) -> int:
        return len(self.donor_labels)

    @cached_property
    def donor_of_cell(self) -> np.ndarray:
        return self.donor_of_sample[self.sample_of_cell]

    @cached_property
    def sample_sizes(self) -> np.ndarray:
        return np.bincount(self.sample_of_cell, minlength=self.n_samples)

    @classmethod
    def build(cls, n_cells: int, donors: Any = None, samples: Any = None) -> Hierarchy:
        """Nest the labels. The same sample label in two donors means two samples."""
        cell_donors = _read_level(donors, n_cells, "donor")
        cell_samples = _read_level(samples, n_cells, "sample")
        nested = cross(cell_donors.codes, cell_samples.codes)
        if donors is None:
            donor_of_sample = np.arange(len(nested.first_row))
            donor_labels = np.full(len(donor_of_sample), "", dtype=object)
        else:
            donor_of_sample = cell_donors.codes[nested.first_row].astype(np.intp)
            donor_labels = cell_donors.categories.to_numpy(dtype=object)
        return cls(
            sample_of_cell=nested.of_row,
            donor_of_sample=donor_of_sample,
            donor_labels=donor_labels,
            sample_labels=np.asarray(cell_samples[nested.first_row], dtype=object),
            has_donors=donors is not None,
            has_samples=samples is not None,
        )

    @classmethod
    def identified(cls, n_cells: int, donors: Any = None, samples: Any = None) -> Hierarchy:
        """Nest the labels, and drop each level that the data can't tell from its neighbour."""
        full = cls.build(n_cells, donors, samples)
        if full.has_samples:
            reason = full._why_samples_are_unidentified()
            if reason is not None:
                logger.info("Sample terms can't be identified and are dropped: %s.", reason)
                return cls.identified(n_cells, donors=donors, samples=None)
        if full.has_donors:
            reason = full._why_donors_are_unidentified()
            if reason is not None:
                logger.info("Donor terms can't be identified and are dropped: %s.", reason)
                return cls.identified(n_cells, donors=None, samples=samples)
        return full

    def _why_samples_are_unidentified(self) -> str | None:
        if self.n_samples == len(self.sample_of_cell):
            return "each sample is one cell"
        if self.n_samples == (self.n_donors if self.has_donors else 1):
            return "no donor has two samples"
        return None

    def _why_donors_are_unidentified(self) -> str | None:
        if self.n_donors == 1:
            return "there is one donor"
        if self.n_donors == len(self.sample_of_cell):
            return "each donor is one cell"
        return None


def _read_level(labels: Any, n_cells: int, level: str) -> pd.Categorical:
    """Read each cell's label. Without the level, all cells share the empty one."""
    if labels is None:
        return pd.Categorical.from_codes(np.zeros(n_cells, dtype=np.int8), [""])
    return complete_labels(labels, n_cells, f"{level} label")
