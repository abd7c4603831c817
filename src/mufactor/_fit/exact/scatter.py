"""Products with the scatter of cells around their group's mean, for each pattern of observed modalities.

A tall pattern forms its scatter once. A wide one computes every product from the data.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from ..._data import kernels, matrices
from ..._data.blocks import Blocks
from ..._data.source import Block
from ..._model.problem import Modality, Problem
from ..._util import parallel
from ..._util.grouping import tiles
from .groups import Groups

SCATTER_ENTRIES = 2**26
SPARSE_BELOW = 0.4


class Products(NamedTuple):
    """With `t = y' weights + x' design_weights` for each cell's deviations (y, x) from its group's mean."""

    cross: np.ndarray
    """`Σ y (t' mix)`, (p, K)."""
    grams: np.ndarray
    """`Σ (x, t)(x, t)'` for each pattern."""


class Scatter:
    """Chooses tall or wide for each pattern, and forms the tall ones' scatter in one pass."""

    def __init__(self, problem: Problem, groups: Groups) -> None:
        self.problem, self.groups = problem, groups
        patterns, pattern_of_cell = problem.patterns
        layouts = {int(index): _FeatureOrder.of(problem, patterns[index]) for index in _tall_patterns(problem)}
        self.features = {index: layout.features for index, layout in layouts.items()}
        is_tall = np.isin(pattern_of_cell, list(layouts))
        self.wide = _subset(problem.blocks, ~is_tall & problem.observed.any(axis=1))
        self.tall: dict[int, np.ndarray] = {}
        if tall := _subset(problem.blocks, is_tall):
            work = partial(_raw_scatters, layouts)
            raw = tall.sorted_by(pattern_of_cell).total(work, pattern_of_cell, groups.design_deviations)
            self.tall = {index: self._within(index, layouts[index], raw.pop(index)) for index in layouts}

    def products(self, weights: np.ndarray, design_weights: np.ndarray, mix: np.ndarray | None = None) -> Products:
        """Take `weights` (p, K), and for each pattern `design_weights` (varying columns, K) and `mix` (K, K)."""
        n_patterns, n_design, width = design_weights.shape
        weights = weights.astype(float, copy=False)
        if mix is None:
            mix = np.broadcast_to(np.eye(width), (n_patterns, width, width))
        cross, grams = np.zeros(weights.shape), np.zeros((len(mix), n_design + width, n_design + width))
        if self.wide:
            cross, grams = self._wide_products(self.wide, weights, design_weights, mix)
        for index, scatter in self.tall.items():
            features = self.features[index]
            stacked = np.vstack([weights[features], design_weights[index]])
            product = parallel.product(stacked.T, scatter).T
            cross[features] += product[: len(features)] @ mix[index]
            grams[index, :n_design, n_design:] = product[len(features) :]
            grams[index, n_design:, :n_design] = product[len(features) :].T
            grams[index, n_design:, n_design:] = stacked.T @ product
        grams[:, :n_design, :n_design] = self.groups.design_scatter
        return Products(cross, grams)

    def _within(self, pattern: int, layout: _FeatureOrder, raw: np.ndarray) -> np.ndarray:
        members = np.flatnonzero(self.groups.pattern == pattern)
        features, sizes = self.features[pattern], self.groups.size[members]
        means = np.zeros((len(members), len(raw)))
        means[:, : len(features)] = self.groups.means[np.ix_(members, features)]
        left = means.copy()
        left[:, : len(layout.floor)] -= layout.standardise(layout.floor)
        scatter = raw - (left.T * sizes) @ means
        for rows in tiles(len(raw), len(raw)):
            scatter[rows, : rows.start] = scatter[: rows.start, rows].T
            scatter[rows, rows] = np.triu(scatter[rows, rows]) + np.triu(scatter[rows, rows], 1).T
        return scatter

    def _wide_products(
        self, blocks: Blocks, weights: np.ndarray, design_weights: np.ndarray, mix: np.ndarray
    ) -> Products:
        problem, groups = self.problem, self.groups
        group_scores = groups.means @ weights
        work = partial(_block_products, problem.modalities, weights, design_weights, mix, group_scores, groups.pattern)
        cross, grams = blocks.total(work, groups.of_cell, groups.design_deviations)
        return Products(cross / problem.scale[:, None], grams)


def project(modalities: list[Modality], weights: np.ndarray, block: Block, n_cells: int) -> np.ndarray:
    """Multiply a block's standardised values by `weights` (p, K), without densifying it."""
    scores = np.zeros((n_cells, weights.shape[1]))
    for modality, part in zip(modalities, block, strict=True):
        cells = part.cells if len(part.cells) < n_cells else slice(None)
        scores[cells] += modality.times(part.matrix, weights[modality.features])
    return scores


def _block_products(
    modalities: list[Modality],
    weights: np.ndarray,
    design_weights: np.ndarray,
    mix: np.ndarray,
    group_scores: np.ndarray,
    pattern_of_group: np.ndarray,
    block: Block,
    groups: np.ndarray,
    design: np.ndarray,
) -> Products:
    scores = project(modalities, weights, block, len(groups)) - group_scores[groups]
    grams = np.zeros((len(mix), *[design.shape[1] + scores.shape[1]] * 2))
    patterns = pattern_of_group[groups]
    for pattern in np.unique(patterns):
        cells = patterns == pattern
        projected = scores[cells] + design[cells] @ design_weights[pattern]
        both = np.hstack([design[cells], projected])
        grams[pattern], scores[cells] = both.T @ both, projected @ mix[pattern]
    # The scores sum to zero in each group, so the data need no centring here.
    return Products(np.vstack([matrices.transposed_times(part.matrix, scores[part.cells]) for part in block]), grams)


def _subset(blocks: Blocks, wanted: np.ndarray) -> Blocks | None:
    if not wanted.any():
        return None
    return blocks if wanted.all() else Blocks(blocks.sources, np.flatnonzero(wanted))


def _tall_patterns(problem: Problem) -> np.ndarray:
    """Pick the patterns whose scatter is cheaper than rereading their cells, the commonest first."""
    patterns, pattern_of_cell = problem.patterns
    sources = problem.blocks.sources
    n_features = patterns @ np.array([source.n_features for source in sources])
    entries = np.bincount(pattern_of_cell) * (patterns @ np.array([source.entries_per_cell for source in sources]))
    worthwhile = (2 * entries >= n_features**2) | (not problem.blocks.in_memory)
    candidates = np.flatnonzero(worthwhile & (n_features > 0) & (n_features**2 <= SCATTER_ENTRIES))
    candidates = candidates[np.argsort(-entries[candidates], kind="stable")]
    return candidates[np.cumsum(n_features[candidates] ** 2) <= SCATTER_ENTRIES]


class _FeatureOrder(NamedTuple):
    """A pattern's features, the sparsest first.

    Each product is then driven by the sparser of its two features. Sparse means mostly at the minimum, which is
    zero or what scaling made of zero.
    """

    features: np.ndarray
    places: dict[int, np.ndarray]
    """Where each modality's features stand."""
    center: np.ndarray
    factor: np.ndarray
    floor: np.ndarray
    """The minimum of each sparse feature."""

    @classmethod
    def of(cls, problem: Problem, pattern: np.ndarray) -> _FeatureOrder:
        density, floor = np.ones(problem.n_features), np.zeros(problem.n_features)
        for modality in problem.modalities:
            if (ranges := modality.ranges) is not None:
                density[modality.features], floor[modality.features] = (
                    1 - ranges.at_minimum / np.maximum(ranges.count, 1),
                    ranges.minimum,
                )
        features = np.flatnonzero(pattern[problem.modality_of_feature])
        features = features[np.argsort(np.minimum(density[features], SPARSE_BELOW), kind="stable")]
        place = np.zeros(problem.n_features, np.uint32)
        place[features] = np.arange(len(features))
        places = {int(index): place[problem.modalities[index].features] for index in np.flatnonzero(pattern)}
        sparse = features[density[features] < SPARSE_BELOW]
        return cls(features, places, problem.center[features], 1 / problem.scale[features], floor[sparse])

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """Standardise a value for each of the first features, in its own precision."""
        center, factor = (array[: len(values)].astype(values.dtype) for array in (self.center, self.factor))
        return (values - center) * factor


def _raw_scatters(
    layouts: dict[int, _FeatureOrder], block: Block, patterns: np.ndarray, design: np.ndarray
) -> dict[int, np.ndarray]:
    scatters = {}
    for pattern in np.unique(patterns).tolist():
        cells, layout = np.flatnonzero(patterns == pattern), layouts[pattern]
        parts = [block[index].take(cells, len(patterns)).matrix for index in layout.places]
        scatters[pattern] = _raw_scatter(layout, parts, design[cells])
    return scatters


def _raw_scatter(layout: _FeatureOrder, parts: list[matrices.Matrix], design: np.ndarray) -> np.ndarray:
    """Upper triangle of `(values - floor)' values`, standardised, in the precision of the largest modality."""
    dtype, n_features, n_sparse = (
        max(parts, key=lambda part: part.shape[1]).dtype,
        len(layout.features),
        len(layout.floor),
    )
    zero, background = layout.standardise(np.zeros(n_features, dtype)), layout.standardise(layout.floor.astype(dtype))
    scalings = [
        (places, layout.center[places].astype(dtype), layout.factor[places].astype(dtype))
        for places in layout.places.values()
    ]
    size, step = n_features + design.shape[1], 256 if 4 * n_sparse > n_features else 1024
    scatter, buffer = np.zeros((size, size), dtype), np.empty((step, size), dtype)
    dense = np.zeros((size - n_sparse, size - n_sparse), dtype)
    for first in range(0, len(design), step):
        last = min(first + step, len(design))
        tile = buffer[: last - first]
        tile[:, :n_features], tile[:, n_features:] = zero, design[first:last]
        for part, scaling in zip(parts, scalings, strict=True):
            kernels.place_standardised(
                tile, *matrices.kernel_arguments(matrices.row_range(part, first, last)), *scaling
            )
        if n_sparse:
            kernels.add_upper_products(scatter, tile, background)
        dense += tile[:, n_sparse:].T @ tile[:, n_sparse:]
    scatter[n_sparse:, n_sparse:] = dense
    return scatter
