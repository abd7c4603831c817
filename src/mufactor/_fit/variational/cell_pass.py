"""The variational engine's work on one block of cells. Only a tile of a few hundred cells is ever dense."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from ..._data.source import Block, Part
from ..._model.families import Link, Sites
from ..._model.parameters import Parameters
from ..._model.problem import Modality
from ..._util import linalg
from ..._util.grouping import ByGroup, runs, tiles
from ..._util.parallel import add
from ..slopes import LARGEST_ETA_STEP

LARGE_COUNTS = 10
"""Above this, a log-likelihood is a small difference of large terms, and needs double precision."""


class ModalitySums(NamedTuple):
    """With weights w, regressors d and working responses t, both relative to their sample's baseline."""

    by_sample: ByGroup
    """Rows: `Σ w`, the gradient in the offsets, `Σ w t`, then `Σ w d`."""
    gram: Any
    cross: Any
    slopes: np.ndarray


class PassSums(NamedTuple):
    """What a pass returns: the cells' new posteriors, and sums that add across blocks."""

    zeta: list[np.ndarray]
    covariance: list[np.ndarray]
    objective: float
    n_densities: np.ndarray
    precision: ByGroup
    modalities: tuple[ModalitySums, ...]


class _Tile(NamedTuple):
    """Cells in the order of their samples."""

    cells: np.ndarray
    parts: list[Part]
    samples: np.ndarray
    regressors: np.ndarray
    log_size: np.ndarray


class _CellStep(NamedTuple):
    """A Newton step for a tile's cells, with each modality's sites and its η less the sample's baseline."""

    change: np.ndarray
    precision: np.ndarray
    covariance: np.ndarray
    objective: float
    evaluated: list[tuple[Sites, np.ndarray]]


class _Terms(NamedTuple):
    """One modality's constants, in the working precision."""

    slopes: np.ndarray
    loadings: np.ndarray
    outer: np.ndarray
    baseline: np.ndarray
    eta_variance: np.ndarray


class CellPass:
    """The constants of one pass."""

    def __init__(
        self,
        modalities: list[Modality],
        parameters: Parameters,
        varying: np.ndarray,
        baseline: np.ndarray,
        eta_variance: np.ndarray,
        n_varying: int,
        dtype: type[np.floating],
        for_update: bool,
        final: bool,
    ) -> None:
        self.modalities, self.parameters, self.dtype = modalities, parameters, dtype
        self.for_update, self.final = for_update, final
        self.baseline, self.eta_variance = baseline.astype(dtype), eta_variance.astype(dtype)
        self.loadings = parameters.loadings[:, :n_varying].astype(dtype)
        self.slopes = np.hstack([parameters.coefficients[:, varying].astype(dtype), self.loadings])
        self.latent_slopes = parameters.latent_coefficients[:n_varying, varying]
        self.prior_precision = np.linalg.inv(parameters.cell_covariance[:n_varying, :n_varying])

    @cached_property
    def terms(self) -> list[_Terms]:
        return [
            _Terms(
                self.slopes[f],
                self.loadings[f],
                linalg.outer(self.loadings[f]),
                self.baseline[:, f],
                self.eta_variance[:, f],
            )
            for f in (modality.features for modality in self.modalities)
        ]

    @cached_property
    def steepest(self) -> np.ndarray:
        """The loadings along which a step of the scores changes a log mean the most."""
        curved = np.vstack(
            [
                self.loadings[:0],
                *(self.loadings[m.features] for m in self.modalities if m.family.link is not Link.IDENTITY),
            ]
        )
        return curved[np.argsort((curved**2).sum(axis=1))[-256:]]

    def improve(
        self,
        block: Block,
        samples: np.ndarray,
        design: np.ndarray,
        log_size: np.ndarray,
        zeta: np.ndarray,
        covariance: np.ndarray,
    ) -> PassSums:
        """Take a Newton step for each cell, and add up what the update needs at the new scores."""
        new_zeta, new_covariance = np.empty_like(zeta), np.empty_like(covariance)
        sums = _BlockSums(self, np.unique(samples), design.shape[1] + zeta.shape[1])
        objective = len(zeta) * np.linalg.slogdet(self.prior_precision)[1] / 2
        # With few features, the scores' variances and the dispersions would lag each other by a pass.
        n_rounds = 2 if self.for_update and len(self.slopes) <= 10 * zeta.shape[1] else 1
        for tile in self._tiles(block, samples, design, log_size, zeta):
            new_zeta[tile.cells], new_covariance[tile.cells] = zeta[tile.cells], covariance[tile.cells]
            for _ in range(n_rounds):
                step = self._step(tile, new_zeta[tile.cells], new_covariance[tile.cells])
                new_zeta[tile.cells] += step.change
                new_covariance[tile.cells] = step.covariance.T
                tile.regressors[:, design.shape[1] :] += step.change
            objective += step.objective
            sums.add(tile, step)
        return PassSums([new_zeta], [new_covariance], objective, *sums.result())

    def _step(self, tile: _Tile, zeta: np.ndarray, covariance: np.ndarray) -> _CellStep:
        covariance = covariance * linalg.multiplicity(zeta.shape[1]).T
        gradient, precision = -zeta @ self.prior_precision, np.zeros(covariance.T.shape)
        objective, evaluated = np.vdot(gradient, zeta) / 2, []
        for index, (terms, part) in enumerate(zip(self.terms, tile.parts, strict=True)):
            cells = part.cells if len(part.cells) < len(zeta) else slice(None)
            sites, deviation = self._sites(index, tile, covariance[cells])
            gradient[cells] += sites.gradient @ terms.loadings
            precision[:, cells] += terms.outer @ _distinct_rows(sites.weight).T
            objective += sites.objective.sum()
            evaluated.append((sites, deviation))
        objective += np.vdot(precision, covariance.T) / 2
        precision += linalg.pack(self.prior_precision[None])
        inverse, log_det = linalg.invert(precision)
        change = (linalg.unpack(inverse) @ gradient[:, :, None])[:, :, 0]
        share = limit_steps(change, self.steepest)
        objective += (share * (1 - share / 2)) @ (gradient * change).sum(axis=1) - log_det.sum() / 2
        return _CellStep(change * share[:, None], precision, inverse, objective, evaluated)

    def totals(
        self,
        block: Block,
        samples: np.ndarray,
        design: np.ndarray,
        log_size: np.ndarray,
        zeta: np.ndarray,
        _: np.ndarray,
    ) -> tuple[ByGroup, ...]:
        """Sum each sample's observed values and `exp(η)`, by feature."""

        def of_tile(tile: _Tile) -> Iterator[ByGroup]:
            for index, (modality, terms, part) in enumerate(zip(self.modalities, self.terms, tile.parts, strict=True)):
                y, samples = modality.standardise(part.matrix, self.dtype), tile.samples[part.cells]
                eta = (
                    tile.regressors[part.cells] @ terms.slopes.T
                    + terms.baseline[samples]
                    + tile.log_size[part.cells, index, None]
                )
                both = np.where(np.isnan(y), 0, np.stack([y, np.exp(np.minimum(eta, 30))]))
                sums = [both[:, run].sum(axis=1) for _, run in runs(samples)]
                yield ByGroup(np.unique(samples), np.reshape(sums, (-1, 2, y.shape[1])))

        return reduce(add, (tuple(of_tile(tile)) for tile in self._tiles(block, samples, design, log_size, zeta)))

    def _tiles(
        self, block: Block, samples: np.ndarray, design: np.ndarray, log_size: np.ndarray, zeta: np.ndarray
    ) -> Iterator[_Tile]:
        order = np.argsort(samples, kind="stable")
        regressors = np.hstack([design, zeta + design @ self.latent_slopes.T]).astype(self.dtype)
        for rows in tiles(len(order), max(len(self.slopes), regressors.shape[1] ** 2)):
            cells = order[rows]
            parts = [part.take(cells, len(order)) for part in block]
            yield _Tile(cells, parts, samples[cells], regressors[cells], log_size[cells].astype(self.dtype))

    def _sites(self, index: int, tile: _Tile, covariance: np.ndarray) -> tuple[Sites, np.ndarray]:
        """Evaluate a modality's family. Also return η less the sample's baseline."""
        modality, terms, part = self.modalities[index], self.terms[index], tile.parts[index]
        deviation = tile.regressors[part.cells] @ terms.slopes.T
        mean = deviation + tile.log_size[part.cells, index, None]
        if modality.is_exact and len(covariance):
            # Its weights don't depend on the cell, and its objective needs only the mean variance.
            variance = np.broadcast_to(covariance.mean(axis=0) @ terms.outer, mean.shape).copy()
        else:
            variance = covariance @ terms.outer
        for sample, run in runs(tile.samples[part.cells]):
            mean[run] += terms.baseline[sample]
            variance[run] += terms.eta_variance[sample]
        dtype = np.float64 if modality.count_size > LARGE_COUNTS else self.dtype
        noise, y = self.parameters.noise(modality.features, dtype), modality.standardise(part.matrix, dtype)
        sites = modality.family.sites(y, mean.astype(dtype, copy=False), variance.astype(dtype, copy=False), noise)
        if self.final and np.ndim(share := modality.family.information_share(noise)):
            sites = sites._replace(weight=sites.weight * share)
        if dtype is not self.dtype:
            sites = sites._replace(gradient=sites.gradient.astype(self.dtype), weight=sites.weight.astype(self.dtype))
        return sites, deviation


class _BlockSums:
    """Adds up tiles in place."""

    def __init__(self, cell_pass: CellPass, samples: np.ndarray, n_regressors: int) -> None:
        self.cell_pass, self.samples = cell_pass, samples
        self.precision = np.zeros((len(samples), len(cell_pass.terms[0].outer)))
        n_packed = len(linalg.triangle(n_regressors)[0]) if cell_pass.for_update else 0
        self.sums = [
            ModalitySums(
                ByGroup(samples, np.zeros((len(samples), 3 + n_regressors, len(terms.slopes)))),
                np.zeros((n_packed, len(terms.slopes)), cell_pass.dtype),
                np.zeros(terms.slopes.T.shape),
                np.zeros((4, len(terms.slopes))),
            )
            for terms in cell_pass.terms
        ]
        self.n_densities = [np.zeros(len(terms.slopes)) for terms in cell_pass.terms]

    def add(self, tile: _Tile, step: _CellStep) -> None:
        _, precision, covariance, _, evaluated = step
        places = np.searchsorted(self.samples, tile.samples)
        for place, run in runs(places):
            self.precision[place] += precision[:, run].sum(axis=1)
        with_ones = np.hstack([np.ones_like(tile.regressors[:, :1]), tile.regressors])
        if self.cell_pass.for_update:
            moments, n_latent = linalg.outer(tile.regressors), linalg.order(covariance)
            latent = linalg.positions(tile.regressors.shape[1])[-n_latent:, -n_latent:][linalg.triangle(n_latent)]
            moments[latent] += covariance
        for sums, n_densities, part, (sites, deviation) in zip(
            self.sums, self.n_densities, tile.parts, evaluated, strict=True
        ):
            if len(part.cells) == 0:
                continue
            weight, regressors = np.ascontiguousarray(sites.weight), with_ones[part.cells]
            response = np.add(np.multiply(deviation, weight, out=deviation), sites.gradient, out=deviation)
            for place, run in runs(places[part.cells]):
                weighted = regressors[run].T @ weight[run]
                sums.by_sample.sums[place, 0] += weighted[0]
                sums.by_sample.sums[place, 2] += regressors[run, 0] @ response[run]
                sums.by_sample.sums[place, 3:] += weighted[1:]
            n_densities += sites.n_densities
            if self.cell_pass.for_update:
                rows, of_cells = _distinct_rows(sites.weight), moments[:, part.cells]
                sums.gram[...] += (of_cells if len(rows) > 1 else of_cells.sum(axis=1, keepdims=True)) @ rows
                sums.cross[...] += regressors[:, 1:].T @ response
                sums.slopes[...] += np.broadcast_arrays(*sites.slopes, sums.slopes[0])[:4]

    def result(self) -> tuple[np.ndarray, ByGroup, tuple[ModalitySums, ...]]:
        for sums, terms in zip(self.sums, self.cell_pass.terms, strict=True):
            rows = sums.by_sample.sums
            rows[:, 1] = rows[:, 2] - np.einsum("sdp,pd->sp", rows[:, 3:], terms.slopes)
        return np.concatenate(self.n_densities), ByGroup(self.samples, self.precision), tuple(self.sums)


def limit_steps(steps: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Find the share of each step of the scores that keeps the change of every log mean within bounds."""
    return 1 / np.maximum(np.abs(steps @ loadings.T).max(axis=1, initial=0) / LARGEST_ETA_STEP, 1)


def _distinct_rows(weight: np.ndarray) -> np.ndarray:
    """Keep one row of weights that are the same for all cells, which a family returns broadcast."""
    return weight[:1] if weight.strides[0] == 0 else weight
