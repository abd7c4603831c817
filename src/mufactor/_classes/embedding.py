"""An embedding in which donors and batches mix.

The mixture's effects take off what donors add to whole classes. What they add within a class, or along a continuum,
is then taken off as a smooth function of position. There are N cells, K factors and C classes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.cluster.vq import vq

from .._util.grouping import mean_by, rows_by
from .._util.subsample import shuffled
from .cells import Cells
from .densities import draw_classes
from .fit import ClassFit
from .labels import take_known
from .measurements import Measurements
from .mixture import expected_offsets

MAX_ANCHORS = 50
CELLS_PER_ANCHOR = 30
MOST_ANCHORING_CELLS = 5000
"""The anchors are placed among a sample of this many cells."""
K_MEANS_STEPS = 10
ROUNDS = 2
WIDTH = 0.3
"""Of the kernel `exp(-d² / width)`, as a share of the mean squared distance from a cell to its nearest anchor."""
LEAST_LOG_WEIGHT = -40
"""A limit on an anchor's log weight below the nearest one's. It keeps out subnormal numbers, which are slow."""
OTHER_CLASS = 1e-3
"""The weight of an anchor of another class, for classes too small to have one."""
RIDGE = 2
"""A donor's offset at an anchor is shrunk as if it had this many more cells there with none."""


def adjusted_scores(
    fit: ClassFit, cells: Cells, measurements: Measurements, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Find the class probabilities, (N, C), and the scores with all modalities in a typical donor, (N, K).

    What a cell's missing modalities would have added is drawn at random. Its expected value would put all such cells
    on a plane, where they would be each other's neighbours.
    """
    densities = fit.mixture.densities(cells)
    probabilities = densities.probabilities()
    values = cells.values
    if not np.array_equal(measurements.errors, measurements.complete_errors):
        # Each cell gets the same random numbers whatever the order of the cells.
        place = np.argsort(shuffled(values, rng))
        classes = draw_classes(probabilities, rng.random(cells.n_cells)[place])
        noise = rng.standard_normal(values.shape)[place]
        values = densities.denoised(classes, fit.basis.excess(measurements.complete_errors), noise)
        values += densities.centres[cells.unit, classes]
    # Flattened probabilities let the correction change gradually, so that it doesn't tear a continuum at a boundary.
    flattened = densities.probabilities(temperature=cells.n_factors)
    in_typical_donor = fit.basis.restore(values - expected_offsets(fit.mixture, cells, flattened))
    return probabilities, measurements.shrink_complete(in_typical_donor, fit.basis.centre)


@dataclass(frozen=True)
class Alignment:
    """Offsets of L levels at A anchors, for each of R rounds and F columns."""

    anchors: np.ndarray
    """(A, K)."""
    anchor_classes: np.ndarray
    """The commonest class around each anchor, (A,)."""
    width: float
    targets: np.ndarray
    """The fitted cells' mean around each anchor, (R, F, A, K). It is NaN until they have been aligned."""
    offsets: np.ndarray
    """(R, L, A, K)."""

    @classmethod
    def learn(
        cls, points: np.ndarray, probabilities: np.ndarray, levels: np.ndarray, rng: np.random.Generator
    ) -> tuple[Alignment, np.ndarray]:
        """Align points, (N, K), by their levels, (N, F). Return the aligned points too."""
        sample = shuffled(points, rng)[:MOST_ANCHORING_CELLS]
        anchors, nearest, width = _place_anchors(points[sample])
        n_anchors, n_factors = anchors.shape
        n_columns = levels.shape[1]
        n_levels = levels.max(initial=-1) + 1
        unfitted = cls(
            anchors=anchors,
            anchor_classes=mean_by(nearest, probabilities[sample], n_anchors).argmax(axis=1),
            width=width,
            targets=np.full((ROUNDS, n_columns, n_anchors, n_factors), np.nan),
            offsets=np.zeros((ROUNDS, 0, n_anchors, n_factors), np.float32),
        )
        return unfitted.carry(points, probabilities, levels, known=np.full(n_levels, -1))

    def carry(
        self, points: np.ndarray, probabilities: np.ndarray, levels: np.ndarray, known: np.ndarray
    ) -> tuple[Alignment, np.ndarray]:
        """Align any points. `known` gives each of their levels' place among the fitted ones, or -1."""
        points = points.astype(np.float32)
        targets = self.targets.copy()
        offsets = np.stack([take_known(of_round, known) for of_round in self.offsets])
        rows_of_columns = [rows_by(column, len(known)) for column in levels.T]
        for round_index in range(len(targets)):
            for column, rows_of_level in enumerate(rows_of_columns):
                self._align_column(
                    points,
                    probabilities,
                    rows_of_level,
                    is_new=known < 0,
                    target=targets[round_index, column],
                    offsets=offsets[round_index],
                )
        return replace(self, targets=targets, offsets=offsets), points

    def _align_column(
        self,
        points: np.ndarray,
        probabilities: np.ndarray,
        rows_of_level: list[np.ndarray],
        *,
        is_new: np.ndarray,
        target: np.ndarray,
        offsets: np.ndarray,
    ) -> None:
        """Move each level's points toward `target`, (A, K), in place.

        The `offsets`, (L, A, K), of new levels are filled in, and so is the target if there is none yet.
        """
        weights = {}
        sums = {}
        counts = {}
        for level, rows in enumerate(rows_of_level):
            # The levels of other columns have no rows here.
            if len(rows):
                weights[level] = self._weights(points[rows], probabilities[rows])
                sums[level] = weights[level] @ points[rows]
                counts[level] = weights[level].sum(axis=1, keepdims=True)
        if np.isnan(target).any():
            target[:] = sum(sums.values()) / sum(counts.values())
        for level in weights:
            if is_new[level]:
                offsets[level] = (sums[level] - counts[level] * target) / (counts[level] + RIDGE)
            points[rows_of_level[level]] -= weights[level].T @ offsets[level]

    def _weights(self, points: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Share each of n points among the anchors, (A, n)."""
        anchors = self.anchors.astype(np.float32)
        # This is -d² / width, but for a term that all of a point's anchors share.
        closeness = (anchors @ points.T - (anchors**2).sum(axis=1, keepdims=True) / 2) * (2 / self.width)
        weights = np.exp(np.maximum(closeness - closeness.max(axis=0), LEAST_LOG_WEIGHT))
        # Cells keep to their own class's anchors, so a class that other donors lack isn't pulled onto its neighbour.
        weights *= probabilities.T[self.anchor_classes] + OTHER_CLASS
        return weights / weights.sum(axis=0)


def _place_anchors(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Run k-means on shuffled points. Return its centres, each point's centre, and the kernel's width."""
    n_anchors = np.clip(len(points) // CELLS_PER_ANCHOR, 1, MAX_ANCHORS)
    anchors = points[:n_anchors]
    for _ in range(K_MEANS_STEPS):
        nearest, distances = vq(points, anchors, check_finite=False)
        used, nearest = np.unique(nearest, return_inverse=True)
        anchors = mean_by(nearest, points, len(used))
    width = max(WIDTH * float((distances**2).mean()), 1e-12)
    return anchors, nearest, width
