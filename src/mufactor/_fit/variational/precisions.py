"""The precision of each cell's ζ given its sample's effects: what the engine asks of it, and its unrestricted form.

Shapes are in N cells, V latent columns that vary by cell, R regressors, B bins and p features.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from ..._util import linalg
from ..._util.grouping import sum_by, tiles


class TileErrors(Protocol):
    """The covariances of a tile's cells. Loadings come as the form's `Frame` has prepared them."""

    def eta_variance(self, products: np.ndarray, cells: Any) -> np.ndarray:
        """`λ' V λ` for some of the cells, (cells, features)."""

    def divergence(self) -> float:
        """Sum `tr(Φ⁻¹ V) - log |V|` over the cells."""

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply each cell's vector by its covariance, (cells, V)."""

    def rows(self) -> np.ndarray:
        """Give what `Precisions.of_cells` holds for these cells."""

    def statistics(self, regressors: np.ndarray) -> np.ndarray:
        """Give the columns that each feature sums with its weights, beyond 1 and the regressors, (cells, any)."""

    def moments(self, regressors: np.ndarray) -> np.ndarray:
        """Give the unweighted sums that go with them."""


class Frame(Protocol):
    """The constants of one bin in one pass."""

    def products(self, loadings: np.ndarray) -> np.ndarray:
        """Prepare loadings (features, V), so that weights times the result is the precision from the data."""

    def errors(self, rows: np.ndarray) -> TileErrors:
        """Read some cells' rows of `Precisions.of_cells`."""

    def best_errors(self, of_data: np.ndarray) -> TileErrors:
        """Find the covariances that go with this precision from the data."""


class BinSums(NamedTuple):
    """What a pass adds up for the features' regressions."""

    weighted: np.ndarray
    """Of 1, the regressors and `TileErrors.statistics`, with each feature's weights: (B, 1 + R + any, p)."""
    moments: np.ndarray
    """`TileErrors.moments` for each bin."""


class SecondMoments(NamedTuple):
    """With weights w, regressors d and cell covariances V."""

    gram: np.ndarray
    """Packed `Σ w E d d'` around the weighted mean, (packed, p). It only sets steps' lengths, so may be approximate."""
    pull: np.ndarray
    """`Σ w V λ`, exactly: (p, V)."""
    covariance: np.ndarray
    """`Σ V`, exactly: (V, V)."""


class Precisions(Protocol):
    """All cells' precisions, in one of two forms."""

    @property
    def bin_of_cell(self) -> np.ndarray: ...

    @property
    def of_cells(self) -> np.ndarray:
        """The part that has a row for each cell."""

    def frames(self, prior_precision: np.ndarray) -> list[Frame]: ...

    def arrays(self) -> list[np.ndarray]:
        """List coordinates in which any extrapolation is valid."""

    def moved_to(self, arrays: list[np.ndarray]) -> Self: ...

    def change_basis(self, basis: np.ndarray) -> Self:
        """Describe the same precisions by new latent variables, with `old = basis @ new`."""

    def sum_by(self, groups: np.ndarray, n_groups: int) -> np.ndarray:
        """Add up the precisions of each group's cells, (groups, V, V)."""

    def improved(self, of_cells: np.ndarray, sums: BinSums, loadings: np.ndarray, prior_precision: np.ndarray) -> Self:
        """Take over the results of a pass."""

    def second_moments(self, sums: BinSums, loadings: np.ndarray) -> SecondMoments:
        """Finish the sums of a pass that started from these precisions."""


@dataclass(frozen=True)
class FullPrecisions:
    """Any precision for each cell. It takes N V² numbers, and N p V² operations in a pass."""

    of_cells: np.ndarray
    """Roots, with `precision = root @ root.T`: (N, V, V)."""

    @property
    def bin_of_cell(self) -> np.ndarray:
        return np.zeros(len(self.of_cells), dtype=np.uint8)

    def frames(self, prior_precision: np.ndarray) -> list[Frame]:
        return [FullFrame(prior_precision, self.of_cells.dtype)]

    def arrays(self) -> list[np.ndarray]:
        return [self.of_cells]

    def moved_to(self, arrays: list[np.ndarray]) -> FullPrecisions:
        return FullPrecisions(*arrays)

    def change_basis(self, basis: np.ndarray) -> FullPrecisions:
        return FullPrecisions(basis.T.astype(self.of_cells.dtype) @ self.of_cells)

    def sum_by(self, groups: np.ndarray, n_groups: int) -> np.ndarray:
        n_cells, size, _ = self.of_cells.shape
        total = np.zeros((n_groups, size, size))
        for cells in tiles(n_cells, size**2):
            total += sum_by(groups[cells], _squares(self.of_cells[cells]), n_groups)
        return total

    def improved(
        self, of_cells: np.ndarray, sums: BinSums, loadings: np.ndarray, prior_precision: np.ndarray
    ) -> FullPrecisions:
        return FullPrecisions(of_cells)

    def second_moments(self, sums: BinSums, loadings: np.ndarray) -> SecondMoments:
        size = loadings.shape[1]
        n_packed = size * (size + 1) // 2
        weighted = sums.weighted[0]
        # The rows are 1, R regressors, their R (R + 1) / 2 products, and the packed covariance.
        n_regressors = linalg.order(weighted[:-n_packed]) - 1
        gram = weighted[1 + n_regressors : -n_packed].astype(np.float64)
        gram -= linalg.outer((weighted[1 : 1 + n_regressors] / np.sqrt(np.maximum(weighted[0], 1e-30), dtype=float)).T)
        of_errors = weighted[-n_packed:]
        gram[linalg.positions(n_regressors)[-size:, -size:][linalg.triangle(size)]] += of_errors
        pull = (linalg.unpack(of_errors) @ loadings[:, :, None])[:, :, 0]
        return SecondMoments(gram, pull, linalg.unpack(sums.moments.T)[0])


@dataclass(frozen=True)
class FullFrame:
    """Unrestricted precisions need no bins, so one frame serves all cells."""

    prior_precision: np.ndarray
    dtype: np.dtype

    def products(self, loadings: np.ndarray) -> np.ndarray:
        return linalg.outer(loadings).T

    def errors(self, rows: np.ndarray) -> FullErrors:
        return FullErrors(self, linalg.pack(_squares(rows)))

    def best_errors(self, of_data: np.ndarray) -> FullErrors:
        precision = of_data.T + linalg.pack(self.prior_precision[None])
        # Rounding in the sums over features must not make a precision indefinite.
        precision[np.diag(linalg.positions(len(self.prior_precision)))] *= 1 + 16 * np.finfo(of_data.dtype).eps
        return FullErrors(self, precision)


class FullErrors:
    """A tile's covariances, packed with a column for each cell."""

    def __init__(self, frame: FullFrame, precision: np.ndarray) -> None:
        self.frame = frame
        self.precision = precision
        self.covariance, self.log_det_of_precision = linalg.invert(precision)

    @cached_property
    def _with_multiplicity(self) -> np.ndarray:
        return self.covariance * linalg.multiplicity(len(self.frame.prior_precision))

    def eta_variance(self, products: np.ndarray, cells: Any) -> np.ndarray:
        return self._with_multiplicity.T[cells].astype(products.dtype) @ products.T

    def divergence(self) -> float:
        traces = linalg.pack(self.frame.prior_precision[None]).T @ self._with_multiplicity
        return float(traces.sum() + self.log_det_of_precision.sum())

    def times(self, vectors: np.ndarray) -> np.ndarray:
        return np.einsum("nkl,nl->nk", linalg.unpack(self.covariance), vectors).astype(vectors.dtype)

    def rows(self) -> np.ndarray:
        return np.linalg.cholesky(linalg.unpack(self.precision)).astype(self.frame.dtype)

    def statistics(self, regressors: np.ndarray) -> np.ndarray:
        return np.vstack([linalg.outer(regressors), self.covariance.astype(regressors.dtype)]).T

    def moments(self, regressors: np.ndarray) -> np.ndarray:
        return self.covariance.sum(axis=1)


def _squares(roots: np.ndarray) -> np.ndarray:
    """Multiply each root by its transpose, in double precision."""
    roots = roots.astype(np.float64, copy=False)
    return roots @ np.ascontiguousarray(roots.mT)
