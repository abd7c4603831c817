"""One pass over some cells: their residuals on a bounded set of features, and sums for all features."""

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

MOST_ENTRIES, MOST_FEATURES = 2**24, 4096
FEWEST_CELLS, MOST_CELLS = 1000, 20_000
OUTLIER = 3.0


def choose_features(problem: Problem, size: int, rng: np.random.Generator) -> np.ndarray:
    """Choose up to `size` of the features that any cell has, equally from each modality."""
    present = np.flatnonzero(problem.present)
    return pick(present, size, rng, problem.modality_of_feature)


def enough_cells(n_features: int, entries: int = MOST_ENTRIES) -> int:
    """Count the cells that a check uses by default. With as many, sampling noise is below the sizes that matter."""
    return budget(n_features, entries, FEWEST_CELLS, MOST_CELLS)


class FeatureSums(NamedTuple):
    """Over each feature's observed entries, with r the residual and m the left-out mean of η."""

    powers: np.ndarray
    """Of r, from the 0th to the 4th."""
    outliers: np.ndarray
    trend: np.ndarray
    """m, m², |r| and |r| m."""
    zeros: np.ndarray
    """Observed, and expected."""
    response: np.ndarray
    """r times the gradient in η, and what that would be for a Gaussian. Randomised residuals respond less."""
    leverage: np.ndarray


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
    """The residuals of some cells."""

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
        problem, hierarchy = posterior.problem, posterior.problem.hierarchy
        features = choose_features(problem, MOST_FEATURES, rng)
        loadings = posterior.parameters.loadings[:, : structure.n_varying].astype(np.float32)
        errors = _own_errors(posterior, structure.n_varying, rng)
        work = partial(_of_tile, features, loadings, errors, int(rng.integers(2**32)))
        of_features, *pieces = posterior.total(work)
        of_cells, seen, residuals, absorbed = (problem.blocks.per_cell(own, problem.n_cells) for own in pieces)
        response, gaussian = of_features.response[:, features]
        absorbed *= np.clip(response / np.maximum(gaussian, 1e-12), 0, 1.5).astype(np.float32)
        norms = np.sqrt(_sum_squares(residuals) + _sum_squares(absorbed))
        for part in (residuals, absorbed):
            part *= (np.sqrt(seen.sum(axis=0)) / np.maximum(norms, 1e-12)).astype(np.float32)
        n_varying = (~problem.of_samples).sum()
        spent = (hierarchy.n_samples + n_varying + structure.n_factors) / (n_fitted or problem.n_cells)
        cells = CellSums(*of_cells.transpose(1, 0, 2))
        return cls(features, seen, residuals, absorbed, max(1 - float(spent), 0.05), of_features, cells)


def _sum_squares(values: np.ndarray) -> np.ndarray:
    return np.einsum("np,np->p", values, values)


def _own_errors(posterior: Posterior, n_varying: int, rng: np.random.Generator) -> np.ndarray:
    """Draw each cell's error given its sample's effects. The error that a sample shares cancels in η."""
    root = np.linalg.cholesky(linalg.unpack(posterior.own_covariance.T)[:, :n_varying, :n_varying].astype(float))
    root = root if posterior.own_index is None else root[posterior.own_index]
    return np.einsum("nkl,nl->nk", root, rng.standard_normal(root.shape[:2])).astype(np.float32)


def _of_tile(
    features: np.ndarray, loadings: np.ndarray, errors: np.ndarray, seed: int, predictions: list[Prediction]
) -> tuple[FeatureSums, list[np.ndarray], list[np.ndarray], list[np.ndarray], list[np.ndarray]]:
    of_features, of_cells, *matrices = zip(*(_of_modality(own, seed) for own in predictions), strict=True)
    seen, residuals, root_weight = (
        np.hstack(parts) if len(features) == len(loadings) else np.hstack(parts)[:, features] for parts in matrices
    )
    absorbed = root_weight * (errors[predictions[0].cells] @ loadings[features].T)
    sums = FeatureSums(*(np.concatenate(parts, axis=-1, dtype=float) for parts in zip(*of_features, strict=True)))
    return sums, [np.stack(of_cells, axis=2)], [seen], [residuals], [absorbed]


def _of_modality(
    prediction: Prediction, seed: int
) -> tuple[FeatureSums, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    seen = ~np.isnan(prediction.values)

    def observed(values: np.ndarray) -> np.ndarray:
        return (values if seen.all() else np.where(seen, values, 0)).astype(np.float32)

    def by_feature(*terms: np.ndarray) -> np.ndarray:
        return np.stack([np.ones(len(seen), np.float32) @ term for term in terms])

    residuals, fitted = observed(prediction.residuals(seed)), observed(prediction.left_out[0])
    leverage, root_weight = observed(prediction.leverage), np.sqrt(observed(prediction.sites.weight))
    ones, squares, sizes, kept = seen.astype(np.float32), residuals**2, np.abs(residuals), np.sqrt(1 - leverage)
    outliers, (is_zero, chance) = (sizes > OUTLIER).astype(np.float32), map(observed, _zeros(prediction))
    of_features = FeatureSums(
        by_feature(ones, residuals, squares, squares * residuals, squares * squares),
        by_feature(outliers)[0],
        by_feature(fitted, fitted * fitted, sizes, sizes * fitted),
        by_feature(is_zero, chance),
        by_feature(residuals * observed(prediction.sites.gradient), root_weight * kept),
        by_feature(leverage)[0],
    )
    terms = ones, residuals, squares, outliers, observed(prediction.values), ones - is_zero
    of_cells = np.column_stack([term @ np.ones(seen.shape[1], np.float32) for term in terms])
    return of_features, of_cells, seen, residuals * kept, root_weight


def zero_of(modality: Modality) -> np.ndarray:
    """Standardise each feature's zero. A minimum that many values share is what scaling made of zero."""
    ranges, zero = modality.ranges, np.zeros(len(modality.center))
    if ranges is not None and not modality.family.is_discrete:
        zero = np.where(ranges.at_minimum > np.maximum(ranges.count / 100, 2), ranges.minimum, 0)
    return (zero - modality.center) / modality.scale


def _zeros(prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
    """Find the entries that are zero, and each entry's chance of that."""
    modality, values = prediction.modality, prediction.values
    is_zero = values == zero_of(modality)
    if modality.family.link is Link.LOG:
        return is_zero, prediction.cdf(np.zeros_like(values))[1]
    # A binary feature's intercept, or a limit of detection, leaves no room for an excess.
    return is_zero, is_zero & modality.family.matches_zeros
