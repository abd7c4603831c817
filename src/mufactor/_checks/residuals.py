"""One pass over some cells: their residuals on a bounded set of features, and sums for all p features."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from .._model.families import Link
from .._model.problem import Modality, Problem
from .._model.structure import Structure
from .._posterior.cells import Posterior
from .._posterior.prediction import Prediction
from .._util import linalg
from .._util.subsample import budget, pick

MOST_ENTRIES = 2**24
MOST_FEATURES = 4096
FEWEST_CELLS = 1000
MOST_CELLS = 20_000
OUTLIER = 3.0
"""The size beyond which a residual is an outlier."""
MOST_RESPONSE = 1.5
"""A limit on how much more strongly than a Gaussian's a feature's residuals are taken to respond to η."""
LEAST_FREE_SHARE = 0.05


def choose_features(problem: Problem, size: int, rng: np.random.Generator) -> np.ndarray:
    """Choose up to `size` of the features that any cell has, equally from each modality."""
    present = np.flatnonzero(problem.present)
    return pick(present, size, rng, strata=problem.modality_of_feature)


def enough_cells(n_features: int, entries: int = MOST_ENTRIES) -> int:
    """Count the cells that a check uses by default. With as many, sampling noise is below the sizes that matter."""
    return budget(n_features, entries, FEWEST_CELLS, MOST_CELLS)


class FeatureSums(NamedTuple):
    """Over each feature's observed entries, with r the residual and m the left-out mean of η."""

    powers: np.ndarray
    """Of r, from the 0th to the 4th, (5, p)."""
    outliers: np.ndarray
    """(p,)."""
    trend: np.ndarray
    """m, m², |r| and |r| m, (4, p)."""
    zeros: np.ndarray
    """Observed, and expected, (2, p)."""
    response: np.ndarray
    """r times the gradient in η, and what that would be for a Gaussian, (2, p). Randomised residuals respond less."""
    leverage: np.ndarray
    """(p,)."""


class CellSums(NamedTuple):
    """Over each cell's observed entries, as (cells, modalities)."""

    n_values: np.ndarray
    residuals: np.ndarray
    squares: np.ndarray
    outliers: np.ndarray
    total: np.ndarray
    detected: np.ndarray


@dataclass
class ResidualSample:
    """The residuals of some cells. The matrices are (cells, features)."""

    features: np.ndarray
    """The features that the matrices cover."""
    seen: np.ndarray
    residuals: np.ndarray
    """Leave-one-out residuals times `√(1 - leverage)`, with unit spread together with `absorbed`. Zero if not seen."""
    absorbed: np.ndarray
    """A draw of the noise that the scores take up. Its cross-products are minus those that the model implies."""
    free_share: float
    """The share of the cells' degrees of freedom that the fit leaves."""
    of_features: FeatureSums
    of_cells: CellSums

    @cached_property
    def ones(self) -> np.ndarray:
        """`seen`, as numbers."""
        return self.seen.astype(np.float32)

    def squares(self, cells: np.ndarray) -> np.ndarray:
        """Sum each feature's squared residuals over the cells that are marked."""
        return self._squares if cells.all() else _sum_squares(self.residuals[cells])

    @cached_property
    def _squares(self) -> np.ndarray:
        return _sum_squares(self.residuals)

    @classmethod
    def of(
        cls, posterior: Posterior, structure: Structure, rng: np.random.Generator, n_fitted: int | None = None
    ) -> ResidualSample:
        """Use all of the posterior's cells. `n_fitted` counts those of the fit, if these are only some of them."""
        problem = posterior.problem
        features = choose_features(problem, MOST_FEATURES, rng)
        loadings = posterior.parameters.loadings[:, : structure.n_varying].astype(np.float32)
        errors = _draw_cell_errors(posterior, structure.n_varying, rng)
        seed = int(rng.integers(2**32))
        tiles = posterior.total(partial(_of_tile, features=features, loadings=loadings, errors=errors, seed=seed))
        cell_sums = problem.blocks.per_cell(tiles.cell_sums, problem.n_cells)
        seen = problem.blocks.per_cell(tiles.seen, problem.n_cells)
        residuals = problem.blocks.per_cell(tiles.residuals, problem.n_cells)
        absorbed = problem.blocks.per_cell(tiles.absorbed, problem.n_cells)

        # Residuals that respond less to η lose less to the scores.
        response, gaussian_response = tiles.of_features.response[:, features]
        absorbed *= np.clip(response / np.maximum(gaussian_response, 1e-12), 0, MOST_RESPONSE).astype(np.float32)
        norms = np.sqrt(_sum_squares(residuals) + _sum_squares(absorbed))
        to_unit_spread = (np.sqrt(seen.sum(axis=0)) / np.maximum(norms, 1e-12)).astype(np.float32)
        residuals *= to_unit_spread
        absorbed *= to_unit_spread

        n_cell_covariates = (~problem.of_samples).sum()
        n_spent = problem.hierarchy.n_samples + n_cell_covariates + structure.n_factors
        spent_share = float(n_spent / (n_fitted or problem.n_cells))
        return cls(
            features=features,
            seen=seen,
            residuals=residuals,
            absorbed=absorbed,
            free_share=max(1 - spent_share, LEAST_FREE_SHARE),
            of_features=tiles.of_features,
            of_cells=CellSums._make(cell_sums.transpose(1, 0, 2)),
        )


class _TileResiduals(NamedTuple):
    """What tiles of cells give. When these are added, the sums add up and the lists, of an array a tile, are joined."""

    of_features: FeatureSums
    cell_sums: list[np.ndarray]
    """(cells, fields of `CellSums`, modalities)."""
    seen: list[np.ndarray]
    residuals: list[np.ndarray]
    absorbed: list[np.ndarray]


class _ModalityResiduals(NamedTuple):
    """What one modality gives in one tile. The matrices cover all of its features."""

    of_features: FeatureSums
    of_cells: CellSums
    seen: np.ndarray
    residuals: np.ndarray
    root_weight: np.ndarray


def _sum_squares(values: np.ndarray) -> np.ndarray:
    return np.einsum("np,np->p", values, values)


def _draw_cell_errors(posterior: Posterior, n_varying: int, rng: np.random.Generator) -> np.ndarray:
    """Draw each cell's error given its sample's effects, (cells, n_varying). What a sample shares cancels in η."""
    covariances = linalg.unpack(posterior.own_covariance.T)[:, :n_varying, :n_varying]
    roots = np.linalg.cholesky(covariances.astype(float))
    if posterior.own_index is not None:
        roots = roots[posterior.own_index]
    noise = rng.standard_normal((len(roots), n_varying))
    return np.einsum("nkl,nl->nk", roots, noise).astype(np.float32)


def _of_tile(
    predictions: list[Prediction], *, features: np.ndarray, loadings: np.ndarray, errors: np.ndarray, seed: int
) -> _TileResiduals:
    """Join the modalities of one tile of cells, and keep `features` in the matrices."""
    modalities = [_of_modality(prediction, seed) for prediction in predictions]
    # A slice saves a copy of each matrix.
    columns = np.s_[:] if len(features) == len(loadings) else features
    seen = np.hstack([modality.seen for modality in modalities])[:, columns]
    residuals = np.hstack([modality.residuals for modality in modalities])[:, columns]
    root_weight = np.hstack([modality.root_weight for modality in modalities])[:, columns]
    absorbed = root_weight * (errors[predictions[0].cells] @ loadings[features].T)

    feature_sums = {}
    for name in FeatureSums._fields:
        pieces = [getattr(modality.of_features, name) for modality in modalities]
        feature_sums[name] = np.concatenate(pieces, axis=-1, dtype=float)
    cell_sums = np.stack([np.column_stack(modality.of_cells) for modality in modalities], axis=2)
    return _TileResiduals(
        of_features=FeatureSums(**feature_sums),
        cell_sums=[cell_sums],
        seen=[seen],
        residuals=[residuals],
        absorbed=[absorbed],
    )


def _of_modality(prediction: Prediction, seed: int) -> _ModalityResiduals:
    seen = ~np.isnan(prediction.values)
    is_complete = seen.all()

    def observed(values: np.ndarray) -> np.ndarray:
        """Put zero where nothing was seen."""
        return (values if is_complete else np.where(seen, values, 0)).astype(np.float32)

    ones = seen.astype(np.float32)
    residuals = observed(prediction.residuals(seed))
    fitted = observed(prediction.left_out[0])
    leverage = observed(prediction.leverage)
    root_weight = np.sqrt(observed(prediction.sites.weight))
    gradient = observed(prediction.sites.gradient)
    squares = residuals**2
    sizes = np.abs(residuals)
    outliers = (sizes > OUTLIER).astype(np.float32)
    root_free = np.sqrt(1 - leverage)
    is_zero, zero_chance = _zeros(prediction)
    zeros = observed(is_zero)

    of_features = FeatureSums(
        powers=_stacked_column_sums([ones, residuals, squares, squares * residuals, squares * squares]),
        outliers=_column_sums(outliers),
        trend=_stacked_column_sums([fitted, fitted * fitted, sizes, sizes * fitted]),
        zeros=_stacked_column_sums([zeros, observed(zero_chance)]),
        response=_stacked_column_sums([residuals * gradient, root_weight * root_free]),
        leverage=_column_sums(leverage),
    )
    of_cells = CellSums(
        n_values=_row_sums(ones),
        residuals=_row_sums(residuals),
        squares=_row_sums(squares),
        outliers=_row_sums(outliers),
        total=_row_sums(observed(prediction.values)),
        detected=_row_sums(ones - zeros),
    )
    return _ModalityResiduals(
        of_features=of_features, of_cells=of_cells, seen=seen, residuals=residuals * root_free, root_weight=root_weight
    )


def _column_sums(matrix: np.ndarray) -> np.ndarray:
    # BLAS sums faster than NumPy.
    return np.ones(len(matrix), np.float32) @ matrix


def _stacked_column_sums(matrices: list[np.ndarray]) -> np.ndarray:
    return np.stack([_column_sums(matrix) for matrix in matrices])


def _row_sums(matrix: np.ndarray) -> np.ndarray:
    return matrix @ np.ones(matrix.shape[1], np.float32)


def zero_of(modality: Modality) -> np.ndarray:
    """Standardise each feature's zero. A minimum that many values share is what scaling made of zero."""
    ranges = modality.ranges
    zero = np.zeros(len(modality.center))
    if ranges is not None and not modality.family.is_discrete:
        # Many is over 1% of the values, and over two.
        is_shared = ranges.at_minimum > np.maximum(ranges.count / 100, 2)
        zero = np.where(is_shared, ranges.minimum, 0)
    return (zero - modality.center) / modality.scale


def _zeros(prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
    """Find the entries that are zero, and each entry's chance of that."""
    family = prediction.modality.family
    is_zero = prediction.values == zero_of(prediction.modality)
    if family.link is Link.LOG:
        _, at_most_zero = prediction.cdf(np.zeros_like(prediction.values))
        return is_zero, at_most_zero
    if family.matches_zeros:
        # A binary feature's intercept, or a limit of detection, leaves no room for an excess.
        return is_zero, is_zero
    return is_zero, np.zeros_like(is_zero)
