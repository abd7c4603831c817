"""The fixed problem that an engine works on: data, families, design and hierarchy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._data import matrices
from .._data.blocks import Blocks
from .._data.moments import Ranges
from .._util.grouping import constant_within, cross
from .families import Family, Link
from .levels import Hierarchy, Level

LARGEST_SINGLE_CENTER = 100
"""In standard deviations."""
LARGEST_SINGLE_SCALE = 1e15
"""Its square, and that of its inverse, still fit in single precision."""


class Modality(NamedTuple):
    """One modality's share of the fitted features. A value `y` is modelled as `(y - center) / scale`."""

    name: str
    features: slice
    family: Family
    center: np.ndarray
    scale: np.ndarray
    mean: np.ndarray
    """Each feature's mean in the fitted data."""
    present: np.ndarray
    """Which features these data have. The others count as unobserved in every cell."""
    has_gaps: bool = False
    """Whether cells that have the modality lack some values of the present features."""
    ranges: Ranges | None = None
    """Of the values at hand, unless no cell has any."""

    @property
    def kind(self) -> str | None:
        return None if self.ranges is None else self.ranges.kind

    @property
    def count_size(self) -> float:
        """The cube root of the mean cubed count."""
        if self.ranges is None or not self.family.is_discrete:
            return 0.0
        return float(np.cbrt(self.ranges.cubes.sum() / self.ranges.count.sum()))

    @property
    def is_exact(self) -> bool:
        """Whether the exact engine can take it."""
        return self.family.is_conjugate and not self.has_gaps

    @property
    def suits_single_precision(self) -> bool:
        """Whether products with the values can be centred afterwards, and keep enough digits."""
        is_in_range = (self.scale < LARGEST_SINGLE_SCALE) & (self.scale > 1 / LARGEST_SINGLE_SCALE)
        return bool((is_in_range & (np.abs(self.center) < LARGEST_SINGLE_CENTER * self.scale)).all())

    def times(self, matrix: matrices.Matrix, weights: np.ndarray) -> np.ndarray:
        """Multiply the standardised values by `weights`, without densifying them. Absent features need zero weights.

        Weights in single precision ask for no more than that.
        """
        scaled = weights / self.scale[:, None]
        if weights.dtype == np.float32 and self.suits_single_precision:
            scaled = scaled.astype(np.float32)
        return matrices.times(matrix, scaled) - self.center @ scaled

    def standardise(self, matrix: matrices.Matrix, dtype: type = np.float64) -> np.ndarray:
        """Make a dense tile of the values as the family sees them, with NaN for absent features."""
        values = matrices.to_dense(matrix)
        if self.family.link is Link.IDENTITY:
            values = (values - self.center) / self.scale
        if not self.present.all():
            values = np.where(self.present, values, np.nan)
        return values.astype(dtype, copy=False)


class KnownEffects(NamedTuple):
    """Effects of donors and samples that an earlier fit has seen, which inference holds fixed."""

    is_known: np.ndarray
    """Whether each sample's unit has been seen, (levels, samples)."""
    location: np.ndarray
    """The known part of each sample's u, summed over levels, (samples, L)."""
    offsets: np.ndarray
    """The known part of each sample's b, summed over levels, (samples, p)."""
    eta_variance: np.ndarray
    """What their uncertainty adds to the variance of η, (samples, p)."""


@dataclass(frozen=True)
class Problem:
    """Everything that stays the same from one iteration to the next."""

    blocks: Blocks
    modalities: list[Modality]
    hierarchy: Hierarchy
    design: np.ndarray
    log_size: np.ndarray
    """Offsets of η, (cells, modalities)."""
    design_variance: np.ndarray | None = None
    """Of the covariates that were filled in for cells that lack their modality."""
    known: KnownEffects | None = None

    @property
    def n_cells(self) -> int:
        return len(self.design)

    @property
    def n_features(self) -> int:
        return self.modalities[-1].features.stop

    @property
    def is_exact(self) -> bool:
        return all(modality.is_exact for modality in self.modalities)

    @cached_property
    def observed(self) -> np.ndarray:
        """Which cells have which modality, (cells, modalities)."""
        return np.column_stack([source.rows >= 0 for source in self.blocks.sources])

    @property
    def n_cells_of_feature(self) -> np.ndarray:
        """How many cells have each feature's modality."""
        return self.observed.sum(axis=0)[self.modality_of_feature]

    @property
    def n_values(self) -> np.ndarray:
        """How many values each feature has, in a problem whose cells have every modality between them."""
        return np.concatenate([modality.ranges.count for modality in self.modalities if modality.ranges is not None])

    @property
    def is_measured(self) -> np.ndarray:
        """Which cells have any modality."""
        return np.count_nonzero(self.observed, axis=1) > 0

    @cached_property
    def measured_samples(self) -> np.ndarray:
        """The samples that have any such cell."""
        return self.hierarchy.samples_with(self.is_measured)

    def take(self, cells: np.ndarray) -> Problem:
        """Keep some cells, among which every sample has one."""
        samples = self.hierarchy.sample_of_cell[cells]
        return replace(
            self,
            blocks=self.blocks.take(cells),
            hierarchy=replace(self.hierarchy, sample_of_cell=samples, sample_sizes=np.bincount(samples)),
            design=self.design[cells],
            log_size=self.log_size[cells],
            design_variance=None,
        )

    def n_measured(self, level: Level) -> int:
        """Count the units of a level that have any such cell."""
        return len(np.unique(level.unit_of_sample[self.measured_samples]))

    @cached_property
    def modality_of_feature(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.modalities)), [len(modality.center) for modality in self.modalities])

    @cached_property
    def center(self) -> np.ndarray:
        return np.concatenate([modality.center for modality in self.modalities])

    @cached_property
    def scale(self) -> np.ndarray:
        return np.concatenate([modality.scale for modality in self.modalities])

    @cached_property
    def present(self) -> np.ndarray:
        """Which of the fitted features these data have."""
        return np.concatenate([modality.present for modality in self.modalities])

    def by_feature(self, trait: Callable[[Family], Any]) -> np.ndarray:
        """Give each feature a trait of its family."""
        return np.array([trait(modality.family) for modality in self.modalities])[self.modality_of_feature]

    @cached_property
    def has_curved_link(self) -> np.ndarray:
        """Which features' η is a log or a logit. Such a scale has natural units, and long steps on it overshoot."""
        return self.by_feature(lambda family: family.link is not Link.IDENTITY)

    @cached_property
    def has_variance(self) -> np.ndarray:
        """Which features' dispersion is a variance ψ."""
        return self.by_feature(lambda family: family.dispersion_is_variance)

    @cached_property
    def columns_of_levels(self) -> list[np.ndarray]:
        """Which design columns are constant within the units of each level."""
        hierarchy = self.hierarchy
        return [
            constant_within(hierarchy.unit_of_cell(level), self.design, level.n_units) for level in hierarchy.levels
        ]

    @cached_property
    def of_donors(self) -> np.ndarray:
        """Which design columns are constant within donors."""
        return constant_within(self.hierarchy.donor_of_cell, self.design, self.hierarchy.n_donors)

    @cached_property
    def of_samples(self) -> np.ndarray:
        """Which design columns are constant within samples."""
        return constant_within(self.hierarchy.sample_of_cell, self.design, self.hierarchy.n_samples)

    @cached_property
    def patterns(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct rows of `observed`, and each cell's."""
        patterns = cross(*self.observed.T)
        return self.observed[patterns.first_row], patterns.of_row
