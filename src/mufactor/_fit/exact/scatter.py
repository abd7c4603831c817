"""Products with the scatter of cells around their group's mean, for each pattern of observed modalities.

A tall pattern forms its scatter once. A wide one computes every product from the data.
"""

from __future__ import annotations

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..._data import matrices
from ..._data.blocks import Blocks
from ..._data.gram import Columns, Gram, gram_of
from ..._data.source import Block
from ..._model.problem import Modality, Problem
from ..._util import parallel
from ..._util.grouping import each_group
from .groups import Groups

SCATTER_ENTRIES = 2**26
"""The most that all tall patterns' scatters may hold."""
SPARSE_BELOW = 0.15
"""A feature that is above its minimum in more of the cells is quicker through BLAS."""


class Products(NamedTuple):
    """With `t = y' weights + x' design_weights` for each cell's deviations (y, x) from its group's mean."""

    cross: np.ndarray
    """`Σ y (t' mix)`, (p, K)."""
    grams: np.ndarray
    """`Σ (x, t)(x, t)'` for each pattern."""


class Scatter:
    """Chooses tall or wide for each pattern, and forms the tall ones' scatter in one pass."""

    def __init__(self, problem: Problem, groups: Groups) -> None:
        self.problem = problem
        self.groups = groups
        patterns, pattern_of_cell = problem.patterns
        orders = {int(index): _FeatureOrder.of(problem, patterns[index]) for index in _tall_patterns(problem)}
        is_tall = np.isin(pattern_of_cell, list(orders))
        self.wide = _subset(problem.blocks, ~is_tall & problem.observed.any(axis=1))
        self.tall: dict[int, _TallScatter] = {}
        if tall := _subset(problem.blocks, is_tall):
            work = partial(_block_grams, orders)
            grams = tall.sorted_by(pattern_of_cell).total(work, pattern_of_cell, groups.design_deviations)
            self.tall = {index: _TallScatter(groups, index, order, grams.pop(index)) for index, order in orders.items()}

    def products(self, weights: np.ndarray, design_weights: np.ndarray, mix: np.ndarray | None = None) -> Products:
        """Take `weights` (p, K), and for each pattern `design_weights` (varying columns, K) and `mix` (K, K).

        Weights in single precision ask for no more than that.
        """
        n_patterns, n_design, width = design_weights.shape
        if self.wide:
            cross, grams = self._wide_products(self.wide, weights, design_weights, mix)
        else:
            cross = np.zeros(weights.shape, weights.dtype)
            grams = np.zeros((n_patterns, n_design + width, n_design + width))
        for pattern, scatter in self.tall.items():
            stacked = np.vstack([weights[scatter.features], design_weights[pattern]], dtype=weights.dtype)
            product = scatter.times(stacked)
            of_features, of_design = np.split(product, [len(scatter.features)])
            cross[scatter.features] += of_features if mix is None else of_features @ mix[pattern]
            grams[pattern, :n_design, n_design:] = of_design
            grams[pattern, n_design:, :n_design] = of_design.T
            grams[pattern, n_design:, n_design:] = stacked.T @ product
        grams[:, :n_design, :n_design] = self.groups.design_scatter
        return Products(cross, grams)

    def _wide_products(
        self, blocks: Blocks, weights: np.ndarray, design_weights: np.ndarray, mix: np.ndarray | None
    ) -> Products:
        problem = self.problem
        groups = self.groups
        if not all(modality.suits_single_precision for modality in problem.modalities):
            weights = weights.astype(float)
        group_scores = parallel.product(groups.means, weights)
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
    mix: np.ndarray | None,
    group_scores: np.ndarray,
    pattern_of_group: np.ndarray,
    block: Block,
    groups: np.ndarray,
    design: np.ndarray,
) -> Products:
    n_patterns, n_design, width = design_weights.shape
    scores = project(modalities, weights, block, len(groups))
    scores -= group_scores[groups]
    grams = np.zeros((n_patterns, n_design + width, n_design + width))
    for pattern, cells in each_group(pattern_of_group[groups]):
        projected = both = scores[cells]
        if n_design:
            projected = projected + design[cells] @ design_weights[pattern]
            both = np.hstack([design[cells], projected])
        grams[pattern] = both.T @ both
        scores[cells] = projected if mix is None else projected @ mix[pattern]
    # The scores sum to zero in each group, so the data need no centring here.
    scores = scores.astype(weights.dtype, copy=False)
    cross = [matrices.transposed_times(part.matrix, matrices.take_rows(scores, part.cells)) for part in block]
    return Products(np.vstack(cross), grams)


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
    """A pattern's features, the sparse ones first.

    Sparse means mostly at the minimum, which is zero or what scaling made of zero.
    """

    features: np.ndarray
    n_sparse: int
    columns: dict[int, Columns]
    """Of each of the pattern's modalities."""
    origin: np.ndarray
    """What the products take from each feature, on the standardised scale."""

    @classmethod
    def of(cls, problem: Problem, pattern: np.ndarray) -> _FeatureOrder:
        is_sparse = np.zeros(problem.n_features, dtype=bool)
        origin = problem.center.copy()
        for modality in problem.modalities:
            if (ranges := modality.ranges) is not None:
                mostly_lowest = ranges.at_minimum > (1 - SPARSE_BELOW) * ranges.count
                is_sparse[modality.features] = mostly_lowest
                origin[modality.features][mostly_lowest] = ranges.minimum[mostly_lowest]
        features = np.flatnonzero(pattern[problem.modality_of_feature])
        features = features[np.argsort(~is_sparse[features], kind="stable")]
        places = np.zeros(problem.n_features, np.intp)
        places[features] = np.arange(len(features))
        columns = {}
        for index in np.flatnonzero(pattern).tolist():
            of_modality = problem.modalities[index].features
            columns[index] = Columns(places[of_modality], origin[of_modality], 1 / problem.scale[of_modality])
        standardised_origin = (origin - problem.center) / problem.scale
        return cls(features, int(is_sparse[features].sum()), columns, standardised_origin[features])


class _TallScatter:
    """One pattern's scatter, of its features and then of the design columns that vary."""

    def __init__(self, groups: Groups, pattern: int, order: _FeatureOrder, gram: Gram) -> None:
        self.features = order.features
        members = np.flatnonzero(groups.pattern == pattern)
        means = groups.means[np.ix_(members, order.features)] - order.origin
        means = np.pad(means * np.sqrt(groups.size[members])[:, None], ((0, 0), (0, len(groups.varying))))
        self.matrix = parallel.product(-means.T, means)
        gram.add_to(self.matrix)

    @cached_property
    def _in_single_precision(self) -> np.ndarray:
        return self.matrix.astype(np.float32)

    def times(self, vectors: np.ndarray) -> np.ndarray:
        matrix = self._in_single_precision if vectors.dtype == np.float32 else self.matrix
        return parallel.product(matrix, vectors)


def _block_grams(
    orders: dict[int, _FeatureOrder], block: Block, patterns: np.ndarray, design: np.ndarray
) -> dict[int, Gram]:
    grams = {}
    for pattern in np.unique(patterns).tolist():
        order = orders[pattern]
        cells = np.flatnonzero(patterns == pattern)
        parts = [block[index].take(cells, len(patterns)).matrix for index in order.columns]
        grams[pattern] = gram_of(parts, list(order.columns.values()), order.n_sparse, design[cells])
    return grams
