"""Precisions that are diagonal in a basis that similar cells share: N V numbers, and N p V operations in a pass.

A cell of bin b has the covariance `U_b diag(1 / h) U_b'`. Both the bases U and the cells' h are fitted to raise the
bound. Shapes are as in `precisions`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import eigh

from ..._util import linalg, scratch
from ..._util.grouping import sum_by, tiles
from .precisions import BinSums, Frame, FullPrecisions, SecondMoments

ROTATION_RIDGE = 0.1
"""Two axes whose precisions rise and fall together can turn freely in their plane. This holds them still."""
LARGEST_TURN = 0.5
"""How far a basis moves in one step, beyond which a quadratic doesn't describe the bound."""


@dataclass(frozen=True)
class BinnedPrecisions:
    """See `Precisions` for the methods."""

    bin_of_cell: np.ndarray
    bases: np.ndarray
    """U, (B, V, V)."""
    of_cells: np.ndarray
    """`log h`, (N, V)."""

    @classmethod
    def common(cls, precision: np.ndarray, prior: np.ndarray, n_cells: int, dtype: type) -> BinnedPrecisions:
        """Give all cells the same precision, in one bin."""
        diagonal, basis = eigh(precision, prior)
        return cls(np.zeros(n_cells, np.uint8), basis[None], np.tile(np.log(diagonal).astype(dtype), (n_cells, 1)))

    def frames(self, prior_precision: np.ndarray) -> list[Frame]:
        dtype = self.of_cells.dtype
        of_prior = _diagonal_in(self.bases, prior_precision).astype(dtype)
        _, log_dets = np.linalg.slogdet(self.bases)
        return [_BinFrame(*of_bin) for of_bin in zip(self.bases.astype(dtype), of_prior, log_dets, strict=True)]

    def arrays(self) -> list[np.ndarray]:
        return [self.bases, self.of_cells]

    def moved_to(self, arrays: list[np.ndarray]) -> BinnedPrecisions:
        return BinnedPrecisions(self.bin_of_cell, *arrays)

    def change_basis(self, basis: np.ndarray) -> BinnedPrecisions:
        return replace(self, bases=np.linalg.inv(basis) @ self.bases)

    def sum_by(self, groups: np.ndarray, n_groups: int) -> np.ndarray:
        n_bins, size, _ = self.bases.shape
        diagonals = np.zeros((n_groups * n_bins, size))
        for cells in tiles(len(groups), size, entries=2**21):
            crossed = groups[cells].astype(np.intp) * n_bins + self.bin_of_cell[cells]
            diagonals += sum_by(crossed, np.exp(self.of_cells[cells]), len(diagonals))
        axes = np.linalg.inv(self.bases).reshape(-1, size)
        return linalg.RowProducts(axes, n_uses=n_groups).grams(diagonals.reshape(n_groups, -1))

    def rebinned(self, bin_of_cell: np.ndarray, prior_precision: np.ndarray) -> BinnedPrecisions:
        """Move the cells to other bins, whose bases diagonalise both their mean precision and the prior's.

        Such a basis also suits cells that differ only in depth.
        """
        n_bins = int(bin_of_cell.max()) + 1
        bases = np.stack([eigh(total, prior_precision)[1] for total in self.sum_by(bin_of_cell, n_bins)])
        of_cells = np.empty_like(self.of_cells)
        for old_bin, old_basis in enumerate(self.bases):
            members = np.flatnonzero(self.bin_of_cell == old_bin)
            overlaps = np.linalg.solve(old_basis, bases) ** 2
            for new_bin, overlap in enumerate(overlaps.astype(of_cells.dtype)):
                cells = members[bin_of_cell[members] == new_bin]
                of_cells[cells] = np.log(np.exp(self.of_cells[cells]) @ overlap)
        return BinnedPrecisions(bin_of_cell, bases, of_cells)

    def unrestricted(self) -> FullPrecisions:
        """Give the same precisions in the form that is free to move anywhere."""
        roots = np.linalg.inv(self.bases).mT.astype(self.of_cells.dtype)[self.bin_of_cell]
        roots *= np.exp(self.of_cells / 2)[:, None]
        return FullPrecisions(roots)

    def improved(
        self, of_cells: np.ndarray, sums: BinSums, loadings: np.ndarray, prior_precision: np.ndarray
    ) -> BinnedPrecisions:
        size = loadings.shape[1]
        turned = self._turned(loadings)
        n_cells = sums.moments[:, :1, :1]
        prior = self.bases.mT @ prior_precision @ self.bases
        summed_variance = sums.moments[:, :1, -2 * size : -size]
        weight = sums.weighted[:, :1].astype(turned.dtype)
        weighted_variance = sums.weighted[:, -size:].astype(turned.dtype)
        # Means over each bin's cells, whose precisions in its basis are P: of P_lk / h_k, h_l / h_k and P.
        correlation = (turned @ (turned * weighted_variance).mT + prior * summed_variance) / n_cells
        ratio = sums.moments[:, -size:, -2 * size : -size] / n_cells
        precision = turned @ (turned * weight).mT / n_cells + prior
        turns = np.stack([_turn(*of_bin) for of_bin in zip(correlation, ratio, precision, strict=True)])
        return BinnedPrecisions(self.bin_of_cell, self.bases @ turns, of_cells)

    def second_moments(self, sums: BinSums, loadings: np.ndarray) -> SecondMoments:
        """Take a feature's weights to shift the mean of a bin's regressors, and to keep their spread.

        That is exact for Gaussian regressors with weights that are exponential in them.
        """
        size = loadings.shape[1]
        dtype = self.of_cells.dtype
        n_regressors = sums.weighted.shape[1] - 1 - size
        regressors = slice(1, 1 + n_regressors)
        n_cells = sums.moments[:, :1, :1]
        summed_covariances = (self.bases * sums.moments[:, :1, -2 * size : -size]) @ self.bases.mT
        totals = sums.moments[:, :1, regressors]
        spread = sums.moments[:, regressors, regressors] - totals.mT @ totals / n_cells
        spread[:, -size:, -size:] += summed_covariances

        weight = np.maximum(sums.weighted[:, :1], 1e-30).astype(dtype)
        means = sums.weighted[:, regressors].astype(dtype)
        means -= weight * (means.sum(axis=0) / weight.sum(axis=0))
        means /= np.sqrt(weight)
        gram = linalg.pack(spread / n_cells).astype(dtype) @ weight[:, 0] + linalg.summed_outer(means)
        # Rounding must not make a feature's equations indefinite.
        gram[np.diag(linalg.positions(n_regressors))] *= 1 + 16 * np.finfo(dtype).eps

        turned = self._turned(loadings)
        turned *= sums.weighted[:, -size:]
        pull = np.tensordot(turned, self.bases.astype(dtype), axes=([0, 1], [0, 2]))
        return SecondMoments(gram, pull, summed_covariances.sum(axis=0))

    def _turned(self, loadings: np.ndarray) -> np.ndarray:
        """Give the loadings in each bin's basis, in the working precision: (B, V, p)."""
        dtype = self.of_cells.dtype
        return np.tensordot(self.bases.astype(dtype), loadings.astype(dtype), axes=(1, 1))


def _diagonal_in(bases: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Find the diagonal of `U' matrix U` for each basis."""
    return (bases * (matrix @ bases)).sum(axis=-2)


def _turn(correlation: np.ndarray, ratio: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Take a quasi-Newton step toward the basis that best diagonalises all of a bin's precisions.

    This is joint diagonalisation as in Ablin, Cardoso and Gramfort (2019). Each pair of axes is solved on its own.
    """
    curvature = ratio * (1 + ROTATION_RIDGE)
    step = (correlation.T - curvature.T * correlation) / (curvature * curvature.T - 1)
    np.fill_diagonal(step, 0)
    length = np.linalg.norm(step * (ratio / ratio.T) ** 0.25, ord=2)
    turn = np.eye(len(step)) + step / max(length / LARGEST_TURN, 1)
    # The cells' h were found in the old basis, so each axis keeps its mean precision.
    return turn * np.sqrt(np.diag(precision) / _diagonal_in(turn, precision))


@dataclass(frozen=True)
class _BinFrame:
    basis: np.ndarray
    of_prior: np.ndarray
    """The diagonal of the prior's precision in this basis."""
    log_det: float

    def products(self, loadings: np.ndarray) -> np.ndarray:
        return np.square(loadings @ self.basis)

    def errors(self, rows: np.ndarray) -> _BinErrors:
        return _BinErrors(self, np.exp(rows))

    def best_errors(self, of_data: np.ndarray) -> _BinErrors:
        return _BinErrors(self, of_data + self.of_prior)


class _BinErrors:
    def __init__(self, frame: _BinFrame, precision: np.ndarray) -> None:
        self.frame = frame
        self.precision = precision
        self.variance = 1 / precision

    def eta_variance(self, products: np.ndarray, cells: Any) -> np.ndarray:
        return scratch.product(self.variance[cells], products.T)

    def divergence(self) -> float:
        terms = self.variance * self.frame.of_prior + np.log(self.precision)
        return float(terms.sum(dtype=np.float64) - 2 * len(terms) * self.frame.log_det)

    def times(self, vectors: np.ndarray) -> np.ndarray:
        return (vectors @ self.frame.basis * self.variance) @ self.frame.basis.T

    def rows(self) -> np.ndarray:
        return np.log(self.precision)

    def statistics(self, regressors: np.ndarray) -> np.ndarray:
        return self.variance

    def moments(self, regressors: np.ndarray) -> np.ndarray:
        columns = np.hstack([np.ones_like(regressors[:, :1]), regressors, self.variance, self.precision])
        return columns.T @ columns


def bin_coordinates(scores: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Place cells so that those with the same modalities and similar scores are close."""
    # A modality more or less changes a precision more than any score does.
    patterns = observed[:, observed.any(axis=0) & ~observed.all(axis=0)] * np.float32(3 * scores.std(axis=0).max() + 1)
    return np.hstack([scores, patterns], dtype=np.float32)


def make_bins(points: np.ndarray, n_bins: int) -> np.ndarray:
    """Cut the bin with the most spread along one axis in two there, until there are enough. Order doesn't matter."""
    members = [np.arange(len(points))]
    cuts = [_best_cut(points)]
    while len(members) < n_bins:
        widest = int(np.argmax([spread for spread, _ in cuts]))
        _, is_beyond = cuts[widest]
        if is_beyond.all() or not is_beyond.any():
            break
        cells = members.pop(widest)
        del cuts[widest]
        for half in (cells[is_beyond], cells[~is_beyond]):
            members.append(half)
            cuts.append(_best_cut(points[half]))
    bin_of_cell = np.empty(len(points), np.uint8)
    for index, cells in enumerate(members):
        bin_of_cell[cells] = index
    return bin_of_cell


def _best_cut(points: np.ndarray) -> tuple[float, np.ndarray]:
    """Find the sum of squares along the first principal axis, and which points lie beyond the mean on it."""
    centred = points - points.mean(axis=0, dtype=np.float64).astype(points.dtype)
    squares, axes = np.linalg.eigh(centred.T @ centred)
    return float(squares[-1]), centred @ axes[:, -1] > 0
