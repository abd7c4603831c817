"""Which sample each cell comes from, and which donor each sample."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from .labels import as_categorical

logger = logging.getLogger("mufactor")


@dataclass(frozen=True)
class Hierarchy:
    """Cells in samples in donors. A level that the model lacks is a placeholder with empty labels.

    Without samples each donor has one, and without donors each sample is its own donor.
    """

    sample_of_cell: np.ndarray
    donor_of_sample: np.ndarray
    donor_labels: np.ndarray
    sample_labels: np.ndarray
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
        donor_codes, donor_labels = _codes(donors, n_cells, "donor")
        sample_codes, sample_labels = _codes(samples, n_cells, "sample")
        pairs, sample_of_cell = np.unique(donor_codes * len(sample_labels) + sample_codes, return_inverse=True)
        donor_of_sample, sample_label = np.divmod(pairs, len(sample_labels))
        if donors is None:
            donor_of_sample, donor_labels = np.arange(len(pairs)), np.full(len(pairs), "", dtype=object)
        levels = donors is not None, samples is not None
        return cls(sample_of_cell, donor_of_sample, donor_labels, sample_labels[sample_label], *levels)

    @classmethod
    def identified(cls, n_cells: int, donors: Any = None, samples: Any = None) -> Hierarchy:
        """Nest the labels, and drop each level that the data can't tell from its neighbour."""
        full = cls.build(n_cells, donors, samples)
        if samples is not None and full.n_samples in (n_cells, full.n_donors if donors is not None else 1):
            reason = "each sample is one cell" if full.n_samples == n_cells else "no donor has two samples"
            logger.info("Sample terms can't be identified and are dropped: %s.", reason)
            return cls.identified(n_cells, donors)
        if donors is not None and full.n_donors in (1, n_cells):
            reason = "there is one donor" if full.n_donors == 1 else "each donor is one cell"
            logger.info("Donor terms can't be identified and are dropped: %s.", reason)
            return cls.identified(n_cells, None, samples)
        return full


def _codes(labels: Any, n_cells: int, kind: str) -> tuple[np.ndarray, np.ndarray]:
    if labels is None:
        return np.zeros(n_cells, dtype=np.intp), np.array([""], dtype=object)
    if np.ndim(labels) != 1 or len(labels) != n_cells:
        raise ValueError(f"Expected one {kind} label for each of {n_cells} cells, but got shape {np.shape(labels)}.")
    levels = as_categorical(labels)
    if n_missing := int(levels.isna().sum()):
        raise ValueError(f"{n_missing} cells have no {kind} label. Label them, or leave them out.")
    return levels.codes.astype(np.intp), levels.categories.to_numpy(dtype=object)


def sum_by(groups: np.ndarray, values: np.ndarray, n_groups: int | np.integer) -> np.ndarray:
    """Add up the rows of `values` that share a group."""
    n_rows = len(groups)
    indicator = sparse.csc_array((np.ones(n_rows), groups, np.arange(n_rows + 1)), shape=(n_groups, n_rows))
    flat = values.reshape(n_rows, int(np.prod(values.shape[1:])))
    return (indicator @ flat).reshape(n_groups, *values.shape[1:])


def mean_by(groups: np.ndarray, values: np.ndarray, n_groups: int | np.integer) -> np.ndarray:
    """Average the rows of `values` that share a group. An empty group gets zero."""
    sizes = np.maximum(np.bincount(groups, minlength=n_groups), 1)
    return sum_by(groups, values, n_groups) / sizes.reshape(-1, *[1] * (values.ndim - 1))


def constant_within(groups: np.ndarray, columns: np.ndarray, n_groups: int) -> np.ndarray:
    """Say which columns take one value in each group."""
    representative = np.zeros(n_groups, dtype=np.intp)
    representative[groups] = np.arange(len(groups))
    return (np.abs(columns - columns[representative][groups]) < 1e-9).all(axis=0)
