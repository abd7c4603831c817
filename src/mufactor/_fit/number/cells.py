"""A second look at the factors that a covariance shows, which allows for cells that are noisier than others.

Such cells widen the spectrum of the noise, and in wide data each of them looks like a factor.
Shapes are in n cells, p features and d candidate factors.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from ..._data import matrices
from ..._data.source import Block
from ..._model.problem import Modality
from ..._util.grouping import mean_by, sum_by
from ..exact.covariance import WithinCovariance
from ..exact.scatter import project
from .edge import noise_limit
from .rare import outlying_cells

PRIOR_FEATURES = 20
"""A cell's noise is drawn toward that of all cells with the weight of so many features."""
MOST_ROUNDS = 3
"""Further outlying cells may show only when the first are gone."""
SMALL_GROUP = 30
CENTRINGS = 4


class Screened(NamedTuple):
    """What is left of the candidates."""

    loadings: np.ndarray
    outlying: np.ndarray
    """The cells that would take a factor for themselves, and were left out."""


class _Rows(NamedTuple):
    """Cells' deviations from their groups' means, in units of the noise."""

    cells: np.ndarray
    groups: np.ndarray
    along: np.ndarray
    """The candidates' axes, (n, d)."""
    beside: np.ndarray
    """The sum of squares in all other directions."""

    @property
    def n_free(self) -> int:
        return len(self.cells) - int(np.count_nonzero(np.bincount(self.groups)))

    @property
    def n_centrings(self) -> int:
        """In small groups, a noisy cell moves the mean that the others deviate from, so it must be weighted down."""
        return CENTRINGS if self.n_free < (1 - 1 / SMALL_GROUP) * len(self.cells) else 1

    def centred(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Centre `along` on the groups' weighted means, and give each cell's share of its group's."""
        shares = 1 / (noise * np.bincount(self.groups, 1 / noise)[self.groups])
        means = sum_by(self.groups, self.along * shares[:, None], self.groups.max() + 1)
        return self.along - means[self.groups], shares

    def without(self, rows: np.ndarray) -> _Rows:
        cells, groups, along, beside = (np.delete(values, rows, axis=0) for values in self)
        return _Rows(cells, groups, along - mean_by(groups, along, groups.max() + 1)[groups], beside)


def screen(
    covariance: WithinCovariance, channel: int, loadings: np.ndarray, noise: np.ndarray, robust: bool
) -> Screened:
    """Keep what stays above the edge when each cell is scaled by its noise. If `robust`, outlying cells don't count."""
    if not loadings.size:
        return Screened(loadings, np.arange(0))
    is_in_channel = covariance.scatter.groups.channel_of_feature == channel
    n_features = int(is_in_channel.sum())
    sd = np.sqrt(noise)[:, None]
    axes = np.linalg.qr(loadings / sd)[0]
    rows = everyone = _read_rows(covariance, channel, axes / sd, is_in_channel / noise)
    strong = _strong_axes(rows, n_features)
    for _ in range(MOST_ROUNDS if robust else 0):
        # A fit takes the leading axes, whether they count or not.
        leading = np.linalg.eigh(rows.along.T @ rows.along)[1][:, ::-1][:, : max(strong.shape[1], 1)]
        outlying = np.union1d(outlying_cells(rows.along @ leading), outlying_cells(rows.along @ strong))
        if not len(outlying):
            break
        rows = rows.without(outlying)
        strong = _strong_axes(rows, n_features)

    scores = rows.along @ strong
    values, mixes = np.linalg.eigh(scores.T @ scores / rows.n_free)
    kept = sd * axes @ (strong @ mixes * np.sqrt(np.maximum(values - 1, 1e-4)))
    return Screened(kept[:, ::-1], np.setdiff1d(everyone.cells, rows.cells, assume_unique=True))


def _strong_axes(rows: _Rows, n_features: int) -> np.ndarray:
    """Take axes out of the cells' noise until no other is above the edge, (d, any)."""
    n_rows = np.full(n_features, rows.n_free)
    n_axes = rows.along.shape[1]
    axes = np.eye(n_axes)
    n_strong = 0
    noise = np.ones(len(rows.cells))
    along, share_of_mean = rows.centred(noise)
    leverage = np.zeros(len(rows.cells))
    while n_strong < n_axes:
        for _ in range(rows.n_centrings):
            weak = along @ axes[:, n_strong:]
            squares = rows.beside + np.einsum("nd,nd->n", weak, weak)
            n_left = (n_features - n_strong) * np.maximum(1 - share_of_mean - leverage, 0)
            noise = (squares + PRIOR_FEATURES * squares.sum() / n_left.sum()) / (n_left + PRIOR_FEATURES)
            if rows.n_centrings > 1:
                along, share_of_mean = rows.centred(noise)
        whitened = along / np.sqrt(noise)[:, None]
        values, axes = np.linalg.eigh(whitened.T @ whitened)
        values = values[::-1]
        axes = axes[:, ::-1]
        level = (squares / noise).sum() / (n_features - n_strong)
        n_above = int(np.count_nonzero(values > level * noise_limit(n_rows, n_strong)))
        if n_above <= n_strong:
            break
        n_strong = n_above
        scores = whitened @ (axes[:, :n_strong] / np.sqrt(values[:n_strong]))
        leverage = np.einsum("nk,nk->n", scores, scores)
    return axes[:, :n_strong]


def _read_rows(covariance: WithinCovariance, channel: int, weights: np.ndarray, precision: np.ndarray) -> _Rows:
    """Take one pass. `weights` (p, d) and the noise's `precision` (p,) are zero outside the channel."""
    problem = covariance.scatter.problem
    groups = covariance.scatter.groups
    slopes = covariance.coefficients[:, groups.varying]
    both = np.hstack([weights, slopes * precision[:, None]])
    work = partial(_block_rows, problem.modalities, both.astype(np.float32), precision, groups.means)
    values = problem.blocks.per_cell(problem.blocks.total(work, groups.of_cell), problem.n_cells)

    cells = np.flatnonzero(groups.pattern_channels[groups.pattern, channel][groups.of_cell])
    of_cell = groups.of_cell[cells]
    design = groups.design_deviations[cells]
    projections = values[cells, 1:] - (groups.means @ both)[of_cell]
    along, along_slopes = np.split(projections, [weights.shape[1]], axis=1)
    fitted, fitted_slopes = np.split(design @ (slopes.T @ both), [weights.shape[1]], axis=1)
    along = along - fitted
    squares = values[cells, 0] + np.einsum("nc,nc->n", design, fitted_slopes - 2 * along_slopes)
    return _Rows(cells, of_cell, along, np.maximum(squares - np.einsum("nd,nd->n", along, along), 0))


def _block_rows(
    modalities: list[Modality],
    weights: np.ndarray,
    precision: np.ndarray,
    means: np.ndarray,
    block: Block,
    groups: np.ndarray,
) -> list[np.ndarray]:
    """Give each cell's squared distance from its group's mean, and then its projections."""
    distances = np.zeros(len(groups))
    for modality, part in zip(modalities, block, strict=True):
        features = modality.features
        if precision[features].any():
            present, group_of_row = np.unique(groups[part.cells], return_inverse=True)
            centres = modality.center + modality.scale * means[present, features]
            weights_of_raw = precision[features] / modality.scale**2
            distances[part.cells] += matrices.row_squares(part.matrix, group_of_row, centres, weights_of_raw)
    return [np.column_stack([distances, project(modalities, weights, block, len(groups))])]
