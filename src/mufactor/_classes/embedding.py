"""An embedding in which donors and batches mix.

The mixture's effects take off what donors add to whole classes. What they add within a class, or along a continuum,
is then taken off as a smooth function of position.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.cluster.vq import vq

from .._util.grouping import mean_by, rows_by
from .cells import Cells, draw_classes, shuffled
from .fit import ClassFit
from .labels import take_known
from .measurements import Measurements
from .mixture import expected_offsets

MAX_ANCHORS, CELLS_PER_ANCHOR, SAMPLE = 50, 30, 5000
ROUNDS = 2
WIDTH = 0.3
"""Of the kernel `exp(-d² / width)`, as a share of the mean squared distance from a cell to its nearest anchor."""
OTHER_CLASS = 1e-3
"""The weight of an anchor of another class, for classes too small to have one."""
RIDGE = 2
"""A donor's offset at an anchor is shrunk as if it had this many more cells there with none."""


def adjusted_scores(
    fit: ClassFit, cells: Cells, measurements: Measurements, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Find the class probabilities, and the scores that cells would have with all modalities in a typical donor.

    What a cell's missing modalities would have added is drawn at random. Its expected value would put all such cells
    on a plane, where they would be each other's neighbours.
    """
    densities, values, basis = fit.mixture.densities(cells), cells.values, fit.basis
    probabilities = densities.probabilities()
    if not np.array_equal(measurements.errors, measurements.complete_errors):
        order = np.argsort(shuffled(values, rng))
        classes = draw_classes(probabilities, rng.random(len(values))[order])
        noise = rng.standard_normal(values.shape)[order]
        values = densities.denoised(classes, basis.excess(measurements.complete_errors), noise)
        values += densities.centres[cells.unit, classes]
    # Flattened probabilities let the correction change gradually, so that it doesn't tear a continuum at a boundary.
    weights = densities.probabilities(temperature=values.shape[1])
    values = basis.centre + (values - expected_offsets(fit.mixture, cells, weights)) @ basis.inverse
    return probabilities, measurements.shrink_complete(values, basis.centre)


@dataclass(frozen=True)
class Alignment:
    """Offsets of L levels at A anchors, for each of R rounds and F columns."""

    anchors: np.ndarray
    anchor_classes: np.ndarray
    """The commonest class around each anchor."""
    width: float
    targets: np.ndarray
    """The fitted cells' mean around each anchor, (R, F, A, K)."""
    offsets: np.ndarray
    """(R, L, A, K)."""

    @classmethod
    def learn(
        cls, points: np.ndarray, probabilities: np.ndarray, levels: np.ndarray, rng: np.random.Generator
    ) -> tuple[Alignment, np.ndarray]:
        """Align points by their levels, (N, F). Return the aligned points too."""
        sample = shuffled(points, rng)[:SAMPLE]
        anchors, nearest, width = _place_anchors(points[sample])
        anchor_classes = mean_by(nearest, probabilities[sample], len(anchors)).argmax(axis=1)
        n_levels = levels.max(initial=-1) + 1
        targets = np.full((ROUNDS, levels.shape[1], *anchors.shape), np.nan)
        empty = cls(anchors, anchor_classes, width, targets, np.zeros((ROUNDS, 0, *anchors.shape), np.float32))
        return empty.carry(points, probabilities, levels, np.full(n_levels, -1))

    def carry(
        self, points: np.ndarray, probabilities: np.ndarray, levels: np.ndarray, known: np.ndarray
    ) -> tuple[Alignment, np.ndarray]:
        """Align any points. `known` gives each of their levels' place among the fitted ones, or -1."""
        points, targets = points.astype(np.float32), self.targets.copy()
        offsets = np.stack([take_known(own, known) for own in self.offsets])
        members = [rows_by(own, len(known)) for own in levels.T]
        for own_targets, own_offsets in zip(targets, offsets, strict=True):
            for target, column in zip(own_targets, members, strict=True):
                weights = {
                    level: self._weights(points[rows], probabilities[rows])
                    for level, rows in enumerate(column)
                    if len(rows)
                }
                sums = {level: own @ points[column[level]] for level, own in weights.items()}
                counts = {level: own.sum(axis=1, keepdims=True) for level, own in weights.items()}
                if np.isnan(target).any():
                    target[:] = sum(sums.values()) / sum(counts.values())
                for level, own in weights.items():
                    if known[level] < 0:
                        own_offsets[level] = (sums[level] - counts[level] * target) / (counts[level] + RIDGE)
                    points[column[level]] -= own.T @ own_offsets[level]
        return replace(self, targets=targets, offsets=offsets), points

    def _weights(self, points: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Share each point among the anchors, (A, n)."""
        anchors = self.anchors.astype(np.float32)
        closeness = (anchors @ points.T - (anchors**2).sum(axis=1, keepdims=True) / 2) * (2 / self.width)
        weights = np.exp(np.maximum(closeness - closeness.max(axis=0), -40))
        # Cells keep to their own class's anchors, so a class that other donors lack isn't pulled onto its neighbour.
        weights *= probabilities.T[self.anchor_classes] + OTHER_CLASS
        return weights / weights.sum(axis=0)


def _place_anchors(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Run k-means on shuffled points. Return its centres, each point's centre, and the kernel's width."""
    anchors = points[: np.clip(len(points) // CELLS_PER_ANCHOR, 1, MAX_ANCHORS)]
    for _ in range(10):
        nearest, distances = vq(points, anchors, check_finite=False)
        used, nearest = np.unique(nearest, return_inverse=True)
        anchors = mean_by(nearest, points, len(used))
    return anchors, nearest, max(WIDTH * float((distances**2).mean()), 1e-12)
