"""Products with the scatter of cells around their group's mean, for each pattern of observed modalities.

A tall pattern forms its scatter once. A wide one computes every product from the data.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from . import kernels, matrices
from .blocks import Block, Blocks
from .groups import Groups
from .problem import Modality, Problem

SCATTER_ENTRIES = 2**26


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
        layouts = {int(index): _layout(problem.modalities, patterns[index]) for index in _tall_patterns(problem)}
        self.features = {index: _features(problem.modalities, layout) for index, layout in layouts.items()}
        is_tall = np.isin(pattern_of_cell, list(layouts))
        self.wide = _subset(problem.blocks, ~is_tall & patterns.any(axis=1)[pattern_of_cell])
        self.tall: dict[int, np.ndarray] = {}
        if tall := _subset(problem.blocks, is_tall):
            work = partial(_raw_scatters, problem.modalities, layouts)
            raw = tall.sorted_by(pattern_of_cell).total(work, pattern_of_cell, groups.design_deviations)
            self.tall = {index: self._within(index, layouts[index], raw.pop(index)) for index in layouts}

    def products(self, weights: np.ndarray, design_weights: np.ndarray, mix: np.ndarray) -> Products:
        """Take `weights` (p, K), and for each pattern `design_weights` (varying columns, K) and `mix` (K, K)."""
        n_design, width = design_weights.shape[1:]
        cross, grams = np.zeros(weights.shape), np.zeros((len(mix), n_design + width, n_design + width))
        if self.wide:
            cross, grams = self._wide_products(self.wide, weights, design_weights, mix)
        for index, scatter in self.tall.items():
            features = self.features[index]
            stacked = np.vstack([weights[features], design_weights[index]])
            product = (stacked.T @ scatter).T
            cross[features] += product[: len(features)] @ mix[index]
            grams[index, :n_design, n_design:] = product[len(features) :]
            grams[index, n_design:, :n_design] = product[len(features) :].T
            grams[index, n_design:, n_design:] = stacked.T @ product
        grams[:, :n_design, :n_design] = self.groups.design_scatter
        return Products(cross, grams)

    def _within(self, pattern: int, layout: list[int], raw: np.ndarray) -> np.ndarray:
        members = np.flatnonzero(self.groups.pattern == pattern)
        features, sizes = self.features[pattern], self.groups.size[members]
        means = np.zeros((len(members), len(raw)))
        means[:, : len(features)] = self.groups.means[np.ix_(members, features)]
        background = _background([self.problem.modalities[index] for index in layout], np.float64)
        left = means.copy()
        left[:, : len(background)] -= background
        scatter = raw - (left.T * sizes) @ means
        for rows in matrices.tiles(len(raw), len(raw)):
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
        own = scores[cells] + design[cells] @ design_weights[pattern]
        both = np.hstack([design[cells], own])
        grams[pattern], scores[cells] = both.T @ both, own @ mix[pattern]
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
    worthwhile = (16 * entries >= n_features**2) | (not problem.blocks.in_memory)
    candidates = np.flatnonzero(worthwhile & (n_features > 0) & (n_features**2 <= SCATTER_ENTRIES))
    candidates = candidates[np.argsort(-entries[candidates], kind="stable")]
    return candidates[np.cumsum(n_features[candidates] ** 2) <= SCATTER_ENTRIES]


def _layout(modalities: list[Modality], pattern: np.ndarray) -> list[int]:
    """Order a pattern's modalities with the sparse ones first."""
    return sorted(np.flatnonzero(pattern).tolist(), key=lambda index: modalities[index].floor is None)


def _features(modalities: list[Modality], layout: list[int]) -> np.ndarray:
    return np.concatenate([np.r_[modalities[index].features] for index in layout])


def _standardise(modality: Modality, values: np.ndarray, out: np.ndarray) -> np.ndarray:
    np.subtract(values, modality.center.astype(out.dtype), out=out)
    return np.multiply(out, (1 / modality.scale).astype(out.dtype), out=out)


def _background(modalities: list[Modality], dtype: type | np.dtype) -> np.ndarray:
    floors = [(modality, modality.floor.astype(dtype)) for modality in modalities if modality.floor is not None]
    return np.concatenate([np.empty(0, dtype), *(_standardise(modality, floor, floor) for modality, floor in floors)])


def _raw_scatters(
    modalities: list[Modality], layouts: dict[int, list[int]], block: Block, patterns: np.ndarray, design: np.ndarray
) -> dict[int, np.ndarray]:
    scatters = {}
    for pattern in np.unique(patterns).tolist():
        cells, layout = np.flatnonzero(patterns == pattern), layouts[pattern]
        parts = [block[index].take(cells, len(patterns)).matrix for index in layout]
        scatters[pattern] = _raw_scatter([modalities[index] for index in layout], parts, design[cells])
    return scatters


def _raw_scatter(modalities: list[Modality], parts: list[matrices.Matrix], design: np.ndarray) -> np.ndarray:
    """Upper triangle of `(values - background)' values`, in the precision of the largest modality."""
    dtype = max(parts, key=lambda part: part.shape[1]).dtype
    background = _background(modalities, dtype)
    edges = np.cumsum([0, *(part.shape[1] for part in parts)])
    size, n_sparse = edges[-1] + design.shape[1], len(background)
    step = 256 if n_sparse else 2048
    scatter, buffer = np.zeros((size, size), dtype), np.empty((step, size), dtype)
    for first in range(0, len(design), step):
        last = min(first + step, len(design))
        tile = buffer[: last - first]
        for modality, part, start, stop in zip(modalities, parts, edges, edges[1:], strict=False):
            _standardise(modality, matrices.to_dense(matrices.row_range(part, first, last)), tile[:, start:stop])
        tile[:, edges[-1] :] = design[first:last]
        if n_sparse:
            kernels.add_upper_products(scatter, tile, background)
        scatter[n_sparse:, n_sparse:] += tile[:, n_sparse:].T @ tile[:, n_sparse:]
    return scatter
