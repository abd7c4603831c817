"""The levels of random effects. Each puts the samples into units, which share an effect."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from .._util.grouping import cross
from .._util.labels import complete_labels

DONOR = "donor"
SAMPLE = "sample"


@dataclass(frozen=True)
class Level:
    """Each unit has an effect u on the scores, and an offset b on each feature."""

    name: str
    unit_of_sample: np.ndarray
    """(samples,)."""
    labels: np.ndarray
    """(units,). Samples' labels are unique only within a donor."""

    @property
    def n_units(self) -> int:
        return len(self.labels)

    @cached_property
    def first_sample(self) -> np.ndarray:
        """One sample of each unit."""
        return np.unique(self.unit_of_sample, return_index=True)[1]

    def kernel(self, samples: np.ndarray) -> np.ndarray:
        """Give the correlation between the effects of some samples: (..., n) to (..., n, n)."""
        units = self.unit_of_sample[samples]
        return (units[..., :, None] == units[..., None, :]).astype(float)


@dataclass(frozen=True)
class Nesting:
    """Samples and their levels. A sample is a set of cells that share all their random effects.

    Without a level of samples each donor is one sample, and without donors each sample counts as its own donor.
    """

    levels: tuple[Level, ...]
    """From the coarsest to the finest. Whatever belongs to levels is listed in this order."""
    sample_sizes: np.ndarray

    @property
    def level_names(self) -> list[str]:
        return [level.name for level in self.levels]

    @property
    def has_donors(self) -> bool:
        return DONOR in self.level_names

    @property
    def has_samples(self) -> bool:
        return SAMPLE in self.level_names

    @property
    def n_samples(self) -> int:
        return len(self.sample_sizes)

    @property
    def n_donors(self) -> int:
        return self.level(DONOR).n_units

    @property
    def donor_of_sample(self) -> np.ndarray:
        """(samples,), in increasing order."""
        return self.level(DONOR).unit_of_sample

    @property
    def donor_labels(self) -> np.ndarray:
        return self.level(DONOR).labels

    @property
    def sample_labels(self) -> np.ndarray:
        return self.level(SAMPLE).labels

    @cached_property
    def cluster_of_sample(self) -> np.ndarray:
        """Number the sets of samples that shared effects tie together, (samples,)."""
        samples = np.arange(self.n_samples)
        partners = [samples, *(level.first_sample[level.unit_of_sample] for level in self.levels)]
        edges = np.tile(samples, len(partners)), np.concatenate(partners)
        graph = sparse.csr_matrix((np.ones(len(edges[0])), edges))
        return connected_components(graph, directed=False)[1]

    def level(self, name: str) -> Level:
        """Find a level. For one that the model lacks, each sample is a unit with an empty label."""
        if name in self.level_names:
            return self.levels[self.level_names.index(name)]
        return Level(name, np.arange(self.n_samples), np.full(self.n_samples, "", dtype=object))

    def of_level(self, name: str, of_levels: np.ndarray) -> np.ndarray:
        """Pick one level's values from (levels, ...). They are zero for a level that the model lacks."""
        return of_levels[[level.name == name for level in self.levels]].sum(axis=0)

    def unit_names(self, name: str) -> pd.Index:
        """Name a level's units in a way that other data can be matched with."""
        if name == SAMPLE:
            return pd.MultiIndex.from_arrays([self.donor_labels[self.donor_of_sample], self.sample_labels])
        return pd.Index(self.level(name).labels)


@dataclass(frozen=True)
class Hierarchy(Nesting):
    """Cells in samples, and samples in the units of each level."""

    sample_of_cell: np.ndarray
    """(cells,)."""

    @cached_property
    def donor_of_cell(self) -> np.ndarray:
        return self.donor_of_sample[self.sample_of_cell]

    def unit_of_cell(self, level: Level) -> np.ndarray:
        return level.unit_of_sample[self.sample_of_cell]

    @classmethod
    def build(cls, n_cells: int, donors: Any = None, samples: Any = None) -> Hierarchy:
        """Nest the labels. The same sample label in two donors means two samples."""
        cell_donors = _read_level(donors, n_cells, DONOR)
        cell_samples = _read_level(samples, n_cells, SAMPLE)
        nested = cross(cell_donors.codes, cell_samples.codes)
        levels = []
        if donors is not None:
            donor_of_sample = cell_donors.codes[nested.first_row].astype(np.intp)
            levels.append(Level(DONOR, donor_of_sample, cell_donors.categories.to_numpy(dtype=object)))
        if samples is not None:
            labels = np.asarray(cell_samples[nested.first_row], dtype=object)
            levels.append(Level(SAMPLE, np.arange(len(labels)), labels))
        return cls(levels=tuple(levels), sample_sizes=nested.sizes, sample_of_cell=nested.of_row)

    @classmethod
    def identified(cls, is_measured: np.ndarray, donors: Any, samples: Any) -> tuple[Hierarchy, list[str]]:
        """Nest the labels, drop each level that the measured cells can't tell from its neighbour, and say why."""
        full = cls.build(len(is_measured), donors, samples)
        n_cells = is_measured.sum()
        measured_samples = full.samples_with(is_measured)
        n_samples = len(measured_samples)
        n_donors = len(np.unique(full.donor_of_sample[measured_samples])) if full.has_donors else 1

        if full.has_samples and n_samples in (n_cells, n_donors):
            reason = "each sample is one cell" if n_samples == n_cells else "no donor has two samples"
            reduced, sentences = cls.identified(is_measured, donors, samples=None)
            return reduced, [f"Sample terms can't be identified and are dropped: {reason}.", *sentences]
        if full.has_donors and n_donors in (1, n_cells):
            reason = "there is one donor" if n_donors == 1 else "each donor is one cell"
            reduced, sentences = cls.identified(is_measured, donors=None, samples=samples)
            return reduced, [f"Donor terms can't be identified and are dropped: {reason}.", *sentences]
        return full, []

    def samples_with(self, is_marked: np.ndarray) -> np.ndarray:
        """Find the samples that have any of the marked cells."""
        return np.flatnonzero(np.bincount(self.sample_of_cell[is_marked]))


def _read_level(labels: Any, n_cells: int, level: str) -> pd.Categorical:
    """Read each cell's label. Without the level, all cells share the empty one."""
    if labels is None:
        return pd.Categorical.from_codes(np.zeros(n_cells, dtype=np.int8), [""])
    return complete_labels(labels, n_cells, f"{level} label")
