"""The posterior of some cells' scores under fitted parameters, and everything computed from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Blocks
from .._data.source import Block, Part
from .._model.parameters import Parameters
from .._model.problem import Modality, Problem
from .._util import linalg, parallel
from .._util.grouping import mean_by, sum_by, tile_rows, tiles
from .prediction import Prediction
from .shared_error import SharedCovariances, SharedError

TILE_ENTRIES = 2**18
"""How many entries are predicted at a time."""
MISFIT_PRIOR = 10
"""In degrees of freedom."""


def misfit_of(squares: np.ndarray, n_values: np.ndarray | int, n_columns: int) -> np.ndarray:
    """Average the squares over ψ that no scores could fit in each cell. With few values to spare, that is near one."""
    return (np.maximum(squares, 0) + MISFIT_PRIOR) / (np.maximum(n_values - n_columns, 0) + MISFIT_PRIOR)


class Projected(NamedTuple):
    """`Λ' W t` as `unshrunk` describes it, where an engine has taken it on its way."""

    weight: np.ndarray
    """W, (p,)."""
    values: np.ndarray
    """(cells, modalities, L)."""


@dataclass
class Posterior:
    """Arrays cover all L latent columns, and are on the standardised scale of `parameters`."""

    problem: Problem
    parameters: Parameters
    scores: np.ndarray
    """(cells, L)."""
    own_covariance: np.ndarray
    """Packed covariances of the leading latent columns given the sample's effects, one in each row."""
    own_index: np.ndarray | None
    """Each cell's row of `own_covariance`, unless every cell has its own."""
    shared: SharedError
    weight: np.ndarray
    """Each sample's summed weights, (samples, p)."""
    misfit: np.ndarray
    """See `misfit_of`, (cells, modalities). It is zero for other families than the Gaussian."""
    known_covariance: np.ndarray | None = None
    """What effects that were taken as known add to each group's covariance, (groups, L, L)."""
    own_variance: np.ndarray | None = None
    """Each cell's own variances, where its row of `own_covariance` is only the mean of similar cells."""
    projected: Projected | None = None

    @cached_property
    def shared_covariances(self) -> SharedCovariances:
        """Of each group's shared error, and of its mean over each donor."""
        covariances = self.shared.covariances()
        if self.known_covariance is None:
            return covariances
        return covariances._replace(of_groups=covariances.of_groups + self.known_covariance)

    @cached_property
    def eta_variance(self) -> np.ndarray:
        """What uncertainty about a sample's effects adds to the variance of its cells' η, (samples, p)."""
        return self.shared.donors.eta_variance(self.shared.coupling.base)

    def variances(self, n_factors: int) -> np.ndarray:
        """Find the marginal variances of the first latent columns, (cells, factors)."""
        return self.own_variances(n_factors) + self.shared_variances(n_factors)

    def own_variances(self, n_factors: int, cells: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """Find the part of those that would remain if the samples' effects were known."""
        diagonal = np.diag(linalg.positions(n_factors))
        if self.own_variance is not None:
            return self.own_variance[cells, :n_factors].astype(float)
        if self.own_index is None:
            return self.own_covariance[cells][:, diagonal].astype(float)
        return self.own_covariance[:, diagonal].astype(float)[self.own_index[cells]]

    def shared_variances(self, n_factors: int, cells: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """Find the part that the cells of a sample share."""
        of_groups = np.einsum("gkk->gk", self.shared_covariances.of_groups)[:, :n_factors]
        return np.take(of_groups, self.shared.coupling.group_of_cell[cells], axis=0)

    def donor_means(self) -> tuple[np.ndarray, np.ndarray]:
        """Find the posterior mean (donors, L) and covariance (donors, L, L) of each donor's mean score."""
        hierarchy = self.problem.hierarchy
        coupling = self.shared.coupling
        group_sizes = np.bincount(coupling.group_of_cell)
        donor_sizes = np.bincount(hierarchy.donor_of_cell)
        donor_of_group = hierarchy.donor_of_sample[coupling.sample]
        # The cells' own errors are independent, so they average out. The shared one doesn't.
        summed = sum_by(donor_of_group, coupling.covariance * group_sizes[:, None, None], hierarchy.n_donors)
        covariance = self.shared_covariances.of_donors + summed / donor_sizes[:, None, None] ** 2
        mean = mean_by(hierarchy.donor_of_cell, self.scores, hierarchy.n_donors)
        return mean, covariance

    def draw_errors(
        self, n_draws: int, n_factors: int, rng: np.random.Generator, variances: np.ndarray | None = None
    ) -> np.ndarray:
        """Draw the scores' errors jointly for all cells, (draws, cells, factors).

        The cells' own errors are scaled so that the whole has these `variances`, if any are given.
        """
        scales = np.ones((len(self.scores), 1))
        if variances is not None:
            own_variances = np.maximum(variances - self.shared_variances(n_factors), 0)
            scales = np.sqrt(own_variances / self.own_variances(n_factors))
        of_groups = self.shared.draw(n_draws, rng)[:, :, :n_factors]
        errors = of_groups[:, self.shared.coupling.group_of_cell]
        n_packed = n_factors * (n_factors + 1) // 2
        for cells in tiles(len(self.scores), n_factors * max(n_factors, n_draws)):
            rows = cells if self.own_index is None else self.own_index[cells]
            covariance = linalg.unpack(self.own_covariance[rows, :n_packed].T).astype(float)
            normal = rng.standard_normal((len(covariance), n_factors, n_draws))
            errors[:, cells] += scales[cells] * (np.linalg.cholesky(covariance) @ normal).transpose(2, 0, 1)
        return errors

    def total(self, work: Callable[[list[Prediction]], Any], cells: np.ndarray | None = None) -> Any:
        """Add up `work` over tiles of cells, as `parallel.add` does. Only one tile for each thread is in memory.

        `work` gets a prediction for each of the problem's modalities, all for the same cells.
        """
        problem = self.problem
        blocks = problem.blocks if cells is None else Blocks(problem.blocks.sources, cells)
        # Some approximations rest on a tile's averages, so the tiles mustn't depend on the number of threads.
        blocks = blocks.for_dense_work().in_multiples_of(tile_rows(problem.n_features, TILE_ENTRIES))
        return blocks.total(
            partial(_Predictor(self).over_block, work),
            np.arange(problem.n_cells),
            problem.hierarchy.sample_of_cell,
            problem.design,
            self.scores,
            problem.log_size,
            self.own_covariance if self.own_index is None else self.own_index,
        )


class _Predictor:
    """Predicts blocks of cells. It is sent to Dask's workers, so it keeps nothing that has a row for each cell."""

    def __init__(self, posterior: Posterior) -> None:
        parameters = posterior.parameters
        loadings = parameters.loadings
        self.modalities = posterior.problem.modalities
        self.parameters = parameters
        self.slopes = parameters.slopes
        self.offsets = posterior.shared.donors.sample_offsets
        self.eta_variance = posterior.eta_variance
        self.prior_variance = (loadings @ parameters.cell_covariance * loadings).sum(axis=1)

        self.variance_table: np.ndarray | None = None
        """`λ' V λ` for each of the few own covariances V that cells share, (covariances, p)."""
        if posterior.own_index is not None:
            covariances = linalg.unpack(posterior.own_covariance.T)
            self.variance_table = linalg.RowProducts(loadings, n_uses=len(covariances)).forms(covariances)
        self.loading_products: np.ndarray | None = None
        """Takes a packed V to `λ' V λ`, (packed entries, p). It is large, and so is made where it is used."""

    def over_block(
        self,
        work: Callable[[list[Prediction]], Any],
        block: Block,
        cells: np.ndarray,
        samples: np.ndarray,
        design: np.ndarray,
        scores: np.ndarray,
        log_size: np.ndarray,
        own_covariance: np.ndarray,
    ) -> Any:
        """Add up `work` over a block's tiles. `own_covariance` is packed, or else holds rows of `variance_table`."""
        total = None
        for rows in tiles(len(cells), len(self.slopes), entries=TILE_ENTRIES):
            regressors = np.hstack([design[rows], scores[rows]])
            predictions = []
            for index, modality in enumerate(self.modalities):
                prediction = self._predict(
                    modality,
                    part=block[index].take(np.arange(rows.start, rows.stop), len(cells)),
                    cells=cells[rows],
                    samples=samples[rows],
                    regressors=regressors,
                    log_size=log_size[rows, index],
                    own_covariance=own_covariance[rows],
                )
                predictions.append(prediction)
            total = parallel.add(total, work(predictions))
        return total

    def _predict(
        self,
        modality: Modality,
        part: Part,
        cells: np.ndarray,
        samples: np.ndarray,
        regressors: np.ndarray,
        log_size: np.ndarray,
        own_covariance: np.ndarray,
    ) -> Prediction:
        features = modality.features
        shared_variance = self.eta_variance[:, features][samples]
        return Prediction(
            modality=modality,
            cells=cells,
            samples=samples,
            log_size=log_size,
            values=_values_or_nan(modality, part, len(cells)),
            mean=regressors @ self.slopes[features].T + self.offsets[:, features][samples] + log_size[:, None],
            variance=self._own_variance(own_covariance, features) + shared_variance,
            noise=self.parameters.noise(features),
            shared_variance=shared_variance,
            prior_variance=self.prior_variance[features],
        )

    def _own_variance(self, own_covariance: np.ndarray, features: slice) -> np.ndarray:
        """Find the variance of η given the sample's effects, (cells, features)."""
        if self.variance_table is not None:
            return self.variance_table[:, features][own_covariance]
        if self.loading_products is None:
            size = linalg.order(own_covariance.T)
            products = linalg.outer(self.parameters.loadings[:, :size]) * linalg.multiplicity(size)
            self.loading_products = products.astype(own_covariance.dtype)
        return own_covariance @ self.loading_products[:, features]


def _values_or_nan(modality: Modality, part: Part, n_cells: int) -> np.ndarray:
    """Standardise a tile, with rows of NaN for the cells that lack the modality, (cells, features)."""
    observed = modality.standardise(part.matrix)
    if len(part.cells) == n_cells:
        return observed
    values = np.full((n_cells, observed.shape[1]), np.nan)
    values[part.cells] = observed
    return values
