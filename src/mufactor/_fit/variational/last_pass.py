"""The pass that ends a fit or a projection. It gives each cell its full covariance, whatever form the state had."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._data.source import Block
from ..._model.families import Sites
from ..._posterior.cells import misfit_of
from ..._posterior.unshrunk import working_values
from ..._util import linalg, scratch
from ..._util.grouping import ByGroup, sum_by
from .cell_pass import CellInputs, CellPass, SampleSums, Terms, Tile
from .precisions import FullErrors, FullFrame


class LastSums(NamedTuple):
    """Lists have a row for each cell."""

    deviations: list[np.ndarray]
    covariances: list[np.ndarray]
    """Packed, or only their diagonals."""
    projections: list[np.ndarray]
    misfit: list[np.ndarray]
    by_sample: ByGroup
    """As in `PassSums`."""
    precision: ByGroup
    """Packed, and summed over each sample."""
    of_bins: np.ndarray
    """Each bin's summed covariances, packed: (bins, packed)."""


@dataclass
class LastPass:
    """It also takes the unshrunk projections, which would otherwise need as costly a pass of their own."""

    cell_pass: CellPass
    weighted_loadings: np.ndarray
    """(p, L)."""
    mean_weight: np.ndarray
    """Of each sample's cells, (samples, p)."""
    keeps_covariances: bool

    @scratch.reusing()
    def finish(self, block: Block, *per_cell: np.ndarray) -> LastSums:
        cell_pass = self.cell_pass
        cells = CellInputs(*per_cell)
        n_cells, size = cells.deviations.shape
        dtype = cells.deviations.dtype
        frame = FullFrame(cell_pass.prior_precision, dtype)
        products = [frame.products(terms.loadings) for terms in cell_pass.terms]
        n_packed = products[0].shape[1]
        kept = slice(None) if self.keeps_covariances else np.diag(linalg.positions(size))

        deviations = np.empty_like(cells.deviations)
        covariances = np.empty((n_cells, n_packed if self.keeps_covariances else size), dtype)
        projections = np.zeros((n_cells, len(products), self.weighted_loadings.shape[1]), np.float32)
        misfit = np.zeros((n_cells, len(products)))
        by_sample = SampleSums(cell_pass, cells)
        precision = np.zeros((len(by_sample.samples), n_packed))
        of_bins = np.zeros((len(cell_pass.frames), n_packed))
        for tile in cell_pass.tiles(block, cells):
            means = cell_pass.eta(tile)
            sites, errors = self._full_errors(tile, means, frame, products)
            for index, (mean, of_modality) in enumerate(zip(means, sites, strict=True)):
                places = tile.places[tile.rows(index)]
                projections[places, index] = self._project(tile, index, mean, of_modality)
                if cell_pass.terms[index].modality.family.is_conjugate:
                    misfit[places, index] = _misfit(of_modality, cell_pass.terms[index])
            deviations[tile.places] = tile.cells.deviations + cell_pass.step(tile, sites, errors)
            covariances[tile.places] = errors.covariance[kept].T
            by_sample.add(tile, [(each.weight, each.gradient) for each in sites])
            places = np.searchsorted(by_sample.samples, tile.cells.samples)
            precision += sum_by(places, errors.precision.T, len(precision))
            of_bins[tile.bin] += errors.covariance.sum(axis=1)
        summed_precision = ByGroup(by_sample.samples, precision)
        per_cell_results = [deviations], [covariances], [projections], [misfit]
        return LastSums(*per_cell_results, by_sample.result(), summed_precision, of_bins)

    def _full_errors(
        self, tile: Tile, means: list[np.ndarray], frame: FullFrame, products: list[np.ndarray]
    ) -> tuple[list[Sites], FullErrors]:
        """Evaluate the families, with weights that are information about η, and find the covariances from them."""
        cell_pass = self.cell_pass
        old_frame = cell_pass.frames[tile.bin]
        sites = cell_pass.evaluate(tile, means, old_frame.errors(tile.cells.precisions), tile.products)
        for terms, of_modality in zip(cell_pass.terms, sites, strict=True):
            of_modality.weight[...] *= terms.modality.family.information_share(terms.noise)
        return sites, frame.best_errors(cell_pass.project(tile, [each.weight for each in sites], products))

    def _project(self, tile: Tile, index: int, mean: np.ndarray, sites: Sites) -> np.ndarray:
        modality = self.cell_pass.terms[index].modality
        rows = tile.rows(index)
        eta = mean  # No later step reads the mean.
        eta -= tile.cells.log_size[rows, index, None].astype(mean.dtype)
        typical_weight = self.mean_weight[tile.cells.samples[rows], modality.features]
        return working_values(modality.family, eta, sites, typical_weight) @ self.weighted_loadings[modality.features]


def _misfit(sites: Sites, terms: Terms) -> np.ndarray:
    """Average each cell's squared Gaussian residuals over ψ, less the part that other scores would remove."""
    psi = terms.noise.dispersion.astype(float)
    n_values = np.maximum(np.count_nonzero(sites.weight, axis=1), 1)
    weighted = terms.loadings.T * (terms.modality.present / psi)
    pull = sites.gradient @ terms.loadings
    # A cell with gaps is taken to have its share of the information.
    removable = np.einsum("nk,nk->n", pull @ linalg.pseudo_inverse(weighted @ terms.loadings), pull)
    removable *= terms.modality.present.sum() / n_values
    return misfit_of(sites.gradient**2 @ psi - removable, n_values, pull.shape[1])
