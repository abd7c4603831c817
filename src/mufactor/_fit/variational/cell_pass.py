"""The variational engine's work on one block of cells. Only a tile of a few hundred cells is ever dense."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._data.source import Block, Part
from ..._model.families import Link, Noise, Sites, Slopes
from ..._model.problem import Modality
from ..._util import scratch
from ..._util.grouping import ByGroup, runs, tiles
from ..step_length import safe_share
from . import kernels
from .precisions import BinSums, Frame, TileErrors

TILE_ENTRIES = 2**19
LARGE_COUNTS = 300
"""Above this, a log-likelihood is a small difference of large terms, and needs double precision."""


class Terms(NamedTuple):
    """One modality's constants, in the working precision."""

    modality: Modality
    noise: Noise
    slopes: np.ndarray
    """On the covariates that vary within samples, then on the scores: (features, R)."""
    loadings: np.ndarray
    """(features, V)."""
    baseline: np.ndarray
    """Each sample's mean η, without size factors: (samples, features)."""
    eta_variance: np.ndarray
    """What each sample's effects add to the variance of η, (samples, features)."""


class CellInputs(NamedTuple):
    """What a pass needs of each cell. All are relative to the mean of its sample."""

    samples: np.ndarray
    design: np.ndarray
    log_size: np.ndarray
    deviations: np.ndarray
    bins: np.ndarray
    precisions: np.ndarray


class Tile(NamedTuple):
    """Some cells of one bin."""

    bin: int
    places: np.ndarray
    """Their positions in the block."""
    cells: CellInputs
    parts: list[Part]
    products: list[np.ndarray]
    """Each modality's loadings, as the bin's frame needs them."""

    def rows(self, index: int) -> Any:
        """Find the cells that have a modality."""
        cells = self.parts[index].cells
        return cells if len(cells) < len(self.places) else slice(None)


class PassSums(NamedTuple):
    """What a pass returns: the cells' new posteriors, and sums that add across blocks."""

    deviations: list[np.ndarray]
    precisions: list[np.ndarray]
    objective: float
    """The expected log-likelihood, less half of `d' Φ⁻¹ d + tr(Φ⁻¹ V) - log |V|`, before the step."""
    by_feature: np.ndarray
    """How many entries have a density, then the `Slopes`: (1 + fields, p)."""
    by_sample: ByGroup
    """The weights, and the gradients after the step: (samples, 2, p)."""
    cross: np.ndarray
    """The regressors times the gradients, after the step: (R, p)."""
    by_bin: BinSums


@dataclass
class CellPass:
    """The constants of one pass. It is sent to Dask's workers, so it keeps nothing that has a row for each cell."""

    terms: list[Terms]
    frames: list[Frame]
    prior_precision: np.ndarray
    latent_slopes: np.ndarray
    """Of the scores, on the covariates that vary within samples."""
    common_zeta: np.ndarray
    """Each sample's mean of ζ, (samples, V)."""

    @property
    def n_features(self) -> int:
        return self.terms[-1].modality.features.stop

    @scratch.reusing()
    def improve(self, block: Block, *per_cell: np.ndarray) -> PassSums:
        """Evaluate the bound, take a step for each cell, and add up what the update needs at the new scores."""
        cells = CellInputs(*per_cell)
        deviations = np.empty_like(cells.deviations)
        precisions = np.empty_like(cells.precisions)
        sums = _BlockSums(self, cells)
        objective = 0.0
        for tile in self.tiles(block, cells):
            frame = self.frames[tile.bin]
            errors = frame.errors(tile.cells.precisions)
            sites = self.evaluate(tile, self.eta(tile), errors, tile.products)
            old = tile.cells.deviations
            squares = (old @ self.prior_precision * old).sum(dtype=np.float64)
            objective += sum(of_modality.objective.sum() for of_modality in sites) - (squares + errors.divergence()) / 2

            errors = frame.best_errors(self.project(tile, [each.weight for each in sites], tile.products))
            new = old + self.step(tile, sites, errors)
            deviations[tile.places] = new
            precisions[tile.places] = errors.rows()
            sums.add(tile, sites, errors, self.regressors(tile.cells.design, new))
        return PassSums([deviations], [precisions], objective, *sums.result())

    def tiles(self, block: Block, cells: CellInputs) -> Iterator[Tile]:
        """Yield the tiles, whose temporary arrays last only until the next one."""
        order = np.argsort(cells.bins, kind="stable")
        width = max(self.n_features, 4 * cells.precisions[0].size)
        for index, run in runs(cells.bins[order].astype(np.intp)):
            products = [self.frames[index].products(terms.loadings) for terms in self.terms]
            n_tiles = len(tiles(run.stop - run.start, width, entries=TILE_ENTRIES))
            for places in np.array_split(order[run], n_tiles):
                scratch.release()
                parts = [_dense_rows(part, places) for part in block]
                yield Tile(index, places, CellInputs._make(values[places] for values in cells), parts, products)

    def regressors(self, design: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        return np.hstack([design, deviations + design @ self.latent_slopes.T])

    def eta(self, tile: Tile) -> list[np.ndarray]:
        """Find each modality's mean of η, (cells that have it, features)."""
        regressors = self.regressors(tile.cells.design, tile.cells.deviations)
        means = []
        for index, terms in enumerate(self.terms):
            rows = tile.rows(index)
            mean = scratch.product(regressors[rows], terms.slopes.T)
            log_size = tile.cells.log_size[rows, index] * terms.modality.family.takes_size_factors
            kernels.add_rows(mean, terms.baseline, tile.cells.samples[rows], log_size.astype(mean.dtype))
            means.append(mean)
        return means

    def evaluate(
        self, tile: Tile, means: list[np.ndarray], errors: TileErrors, products: list[np.ndarray]
    ) -> list[Sites]:
        """Evaluate each modality's family. Gradients and weights are in the working precision."""
        evaluated = []
        for index, (terms, mean) in enumerate(zip(self.terms, means, strict=True)):
            rows = tile.rows(index)
            variance = errors.eta_variance(products[index], rows)
            kernels.add_rows(variance, terms.eta_variance, tile.cells.samples[rows], np.zeros_like(variance[:, 0]))
            dtype = terms.noise.dispersion.dtype.type
            sites = terms.modality.family.sites(
                terms.modality.standardise(tile.parts[index].matrix, dtype),
                mean.astype(dtype, copy=False),
                variance.astype(dtype, copy=False),
                terms.noise,
            )
            gradient = np.require(sites.gradient, mean.dtype, ["C", "W"])
            weight = np.require(sites.weight, mean.dtype, ["C", "W"])
            evaluated.append(sites._replace(gradient=gradient, weight=weight))
        return evaluated

    def project(self, tile: Tile, values: list[np.ndarray], matrices: list[np.ndarray]) -> np.ndarray:
        """Add up `values @ matrix` over the modalities that each cell has."""
        total = np.zeros((len(tile.places), matrices[0].shape[1]), matrices[0].dtype)
        for index, (of_modality, matrix) in enumerate(zip(values, matrices, strict=True)):
            total[tile.rows(index)] += of_modality @ matrix
        return total

    def step(self, tile: Tile, sites: list[Sites], errors: TileErrors) -> np.ndarray:
        """Find each cell's step (cells, V), and move the sites' gradients in place to where it leads."""
        gradient = self.project(tile, [each.gradient for each in sites], [terms.loadings for terms in self.terms])
        gradient -= (tile.cells.deviations + self.common_zeta[tile.cells.samples]) @ self.prior_precision
        direction = errors.times(gradient)

        curvature = (direction @ self.prior_precision * direction).sum(axis=1)
        largest_change = np.zeros_like(curvature)
        changes = []
        for index, terms in enumerate(self.terms):
            rows = tile.rows(index)
            change = scratch.product(direction[rows], terms.loadings.T)
            curvature[rows] += kernels.weighted_squares(change, sites[index].weight)
            if terms.modality.family.link is not Link.IDENTITY:
                largest = np.maximum(change.max(axis=1), -change.min(axis=1))
                largest_change[rows] = np.maximum(largest_change[rows], largest)
            changes.append(change)

        # A restricted covariance isn't the inverse of the Hessian, so the best length needn't be one.
        share = np.minimum((gradient * direction).sum(axis=1) / np.maximum(curvature, 1e-30), 1)
        share *= safe_share(share * largest_change)
        for index, change in enumerate(changes):
            kernels.follow_step(sites[index].gradient, sites[index].weight, change, share[tile.rows(index)])
        return direction * share[:, None]


def _dense_rows(part: Part, places: np.ndarray) -> Part:
    """Like `Part.take` followed by `toarray`, which for a small tile spend most of their time on checks."""
    rows = np.searchsorted(part.cells, places)
    kept = np.flatnonzero(np.searchsorted(part.cells, places, side="right") > rows)
    matrix = part.matrix
    if isinstance(matrix, np.ndarray):
        return Part(matrix[rows[kept]], kept)
    dense = scratch.empty((len(kept), matrix.shape[1]), matrix.dtype)
    kernels.fill_rows(dense, matrix.data, matrix.indices, matrix.indptr, rows[kept])
    return Part(dense, kept)


class SampleSums:
    """Adds up two arrays of each modality, such as its weights and gradients, over the cells of each sample."""

    def __init__(self, cell_pass: CellPass, cells: CellInputs) -> None:
        self.samples = np.unique(cells.samples)
        dtype = cells.deviations.dtype
        self.sums = [np.zeros((2, len(self.samples), len(terms.slopes)), dtype) for terms in cell_pass.terms]

    def add(self, tile: Tile, pairs: list[tuple[np.ndarray, np.ndarray]]) -> None:
        places = np.searchsorted(self.samples, tile.cells.samples)
        for index, pair in enumerate(pairs):
            for total, values in zip(self.sums[index], pair, strict=True):
                kernels.add_to_rows(total, places[tile.rows(index)], values)

    def result(self) -> ByGroup:
        return ByGroup(self.samples, np.concatenate(self.sums, axis=2).swapaxes(0, 1))


class _BlockSums:
    """Adds up tiles in place."""

    def __init__(self, cell_pass: CellPass, cells: CellInputs) -> None:
        self.cell_pass = cell_pass
        self.by_sample = SampleSums(cell_pass, cells)
        self.by_feature = np.zeros((1 + len(Slopes._fields), cell_pass.n_features))
        self.cross = np.zeros((cell_pass.terms[0].slopes.shape[1], cell_pass.n_features), cells.deviations.dtype)
        self.by_bin: BinSums | None = None

    def add(self, tile: Tile, sites: list[Sites], errors: TileErrors, regressors: np.ndarray) -> None:
        columns = np.hstack([np.ones_like(regressors[:, :1]), regressors, errors.statistics(regressors)])
        moments = errors.moments(regressors)
        if self.by_bin is None:
            n_bins = len(self.cell_pass.frames)
            weighted = np.zeros((n_bins, columns.shape[1], self.cell_pass.n_features), columns.dtype)
            self.by_bin = BinSums(weighted, np.zeros((n_bins, *moments.shape)))
        self.by_bin.moments[tile.bin] += moments
        self.by_sample.add(tile, [(each.weight, each.gradient) for each in sites])
        for index, terms in enumerate(self.cell_pass.terms):
            rows = tile.rows(index)
            features = terms.modality.features
            self.by_bin.weighted[tile.bin, :, features] += scratch.product(columns[rows].T, sites[index].weight)
            self.cross[:, features] += scratch.product(regressors[rows].T, sites[index].gradient)
            for total, values in zip(self.by_feature, (sites[index].n_densities, *sites[index].slopes), strict=True):
                total[features] += values

    def result(self) -> tuple[np.ndarray, ByGroup, np.ndarray, BinSums]:
        assert self.by_bin is not None
        return self.by_feature, self.by_sample.result(), self.cross, self.by_bin
