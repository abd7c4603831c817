"""The posterior of some cells' scores under fitted parameters, and everything computed from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from .._data.blocks import Blocks
from .._data.source import Block
from .._model.parameters import Parameters
from .._model.problem import Modality, Problem
from .._util import linalg
from .._util.grouping import mean_by, sum_by, tiles
from .._util.parallel import add
from .prediction import Prediction
from .shared_error import SharedError


@dataclass
class Posterior:
    """Arrays cover all L latent columns, and are on the standardised scale of `parameters`."""

    problem: Problem
    parameters: Parameters
    scores: np.ndarray
    own_covariance: np.ndarray
    """Packed covariances of the leading latent columns given the sample's effects, one in each row."""
    own_index: np.ndarray | None
    """Each cell's row of `own_covariance`, unless every cell has its own."""
    shared: SharedError
    weight: np.ndarray
    """Each sample's summed weights, (samples, p)."""
    known_covariance: np.ndarray | None = None
    """What effects that were taken as known add to each group's covariance."""

    @cached_property
    def shared_covariances(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each group's shared error, and of its mean over each donor."""
        of_groups, of_donors = self.shared.covariances()
        return of_groups + (0 if self.known_covariance is None else self.known_covariance), of_donors

    @cached_property
    def eta_variance(self) -> np.ndarray:
        """What uncertainty about a sample's effects adds to the variance of its cells' η, (samples, p)."""
        return self.shared.donors.eta_variance(self.shared.coupling.base)

    def variances(self, n_factors: int) -> np.ndarray:
        """Find the marginal variances of the first latent columns, (cells, factors)."""
        own = self.own_covariance[:, np.diag(linalg.positions(n_factors))]
        shared = np.einsum("gkk->gk", self.shared_covariances[0])[:, :n_factors][self.shared.coupling.group_of_cell]
        return np.add(shared, own if self.own_index is None else own[self.own_index], out=shared)

    def donor_means(self) -> tuple[np.ndarray, np.ndarray]:
        """Find the posterior mean and covariance of each donor's mean score."""
        hierarchy, coupling = self.problem.hierarchy, self.shared.coupling
        own = coupling.covariance * np.bincount(coupling.group_of_cell)[:, None, None]
        own = sum_by(hierarchy.donor_of_sample[coupling.sample], own, hierarchy.n_donors)
        covariance = self.shared_covariances[1] + own / np.bincount(hierarchy.donor_of_cell)[:, None, None] ** 2
        return mean_by(hierarchy.donor_of_cell, self.scores, hierarchy.n_donors), covariance

    def draw_errors(self, n_draws: int, n_factors: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the scores' errors jointly for all cells, (draws, cells, factors)."""
        errors = self.shared.draw(n_draws, rng)[:, :, :n_factors][:, self.shared.coupling.group_of_cell]
        n_packed = len(linalg.triangle(n_factors)[0])
        for cells in tiles(len(self.scores), n_factors * max(n_factors, n_draws)):
            own = self.own_covariance[cells if self.own_index is None else self.own_index[cells], :n_packed]
            root = np.linalg.cholesky(linalg.unpack(own.T).astype(float))
            errors[:, cells] += (root @ rng.standard_normal((len(root), n_factors, n_draws))).transpose(2, 0, 1)
        return errors

    def total(self, work: Callable[[list[Prediction]], Any], cells: np.ndarray | None = None) -> Any:
        """Add up `work` over tiles of cells, as `parallel.add` does. Only one tile for each thread is in memory.

        `work` gets a prediction for each of the problem's modalities, all for the same cells.
        """
        problem = self.problem
        blocks = problem.blocks if cells is None else Blocks(problem.blocks.sources, cells)
        table, own = (None, self.own_covariance) if self.own_index is None else (self.own_covariance, self.own_index)
        predictor = _Predictor(
            problem.modalities, self.parameters, self.shared.donors.sample_offsets, self.eta_variance, table
        )
        per_cell = problem.hierarchy.sample_of_cell, problem.design, self.scores, problem.log_size, own
        return blocks.total(partial(predictor.over_block, work), np.arange(problem.n_cells), *per_cell)


class _Predictor:
    def __init__(
        self,
        modalities: list[Modality],
        parameters: Parameters,
        offsets: np.ndarray,
        eta_variance: np.ndarray,
        table: np.ndarray | None,
    ) -> None:
        self.modalities, self.parameters, self.slopes = modalities, parameters, parameters.slopes
        self.offsets, self.eta_variance = offsets, eta_variance
        self.prior_variance = (parameters.loadings @ parameters.cell_covariance * parameters.loadings).sum(axis=1)
        self.table = (
            None if table is None else linalg.RowProducts(parameters.loadings, len(table)).forms(linalg.unpack(table.T))
        )
        self.outer: np.ndarray | None = None

    def over_block(self, work: Callable[[list[Prediction]], Any], block: Block, *per_cell: np.ndarray) -> Any:
        n_cells = len(per_cell[0])
        pieces = tiles(n_cells, len(self.slopes), entries=2**18)
        return reduce(add, (work(self._tile(block, n_cells, rows, *(a[rows] for a in per_cell))) for rows in pieces))

    def _own_variance(self, own: np.ndarray, features: slice) -> np.ndarray:
        if self.table is not None:
            return self.table[:, features][own]
        if self.outer is None:
            size = linalg.order(own.T)
            self.outer = (linalg.outer(self.parameters.loadings[:, :size]) * linalg.multiplicity(size)).astype(
                own.dtype
            )
        return own @ self.outer[:, features]

    def _tile(
        self,
        block: Block,
        n_cells: int,
        rows: slice,
        cells: np.ndarray,
        samples: np.ndarray,
        design: np.ndarray,
        scores: np.ndarray,
        log_size: np.ndarray,
        own: np.ndarray,
    ) -> list[Prediction]:
        predictions, regressors = [], np.hstack([design, scores])
        for index, (modality, part) in enumerate(zip(self.modalities, block, strict=True)):
            features, part = modality.features, part.take(np.r_[rows], n_cells)
            mean = regressors @ self.slopes[features].T + self.offsets[:, features][samples] + log_size[:, index, None]
            shared = self.eta_variance[:, features][samples]
            variance = self._own_variance(own, features) + shared
            values = modality.standardise(part.matrix)
            if len(part.cells) < len(cells):
                observed, values = values, np.full(mean.shape, np.nan)
                values[part.cells] = observed
            predictions.append(
                Prediction(
                    modality,
                    cells,
                    samples,
                    log_size[:, index],
                    values,
                    mean,
                    variance,
                    self.parameters.noise(features),
                    shared,
                    self.prior_variance[features],
                )
            )
        return predictions
