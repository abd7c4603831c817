"""Means and sums of squares of groups: the cells of one sample that have the same modalities.

Modalities that the same cells have form one *channel*. A sample's offsets on a channel's features meet the
factors only through the mean score of the cells in that channel, which keeps the donor posterior small
however many patterns there are.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy import sparse

from ..._data import matrices
from ..._data.source import Block
from ..._model.problem import Modality, Problem
from ..._util.grouping import ByGroup, constant_within, cross, mean_by, rows_by, sum_by


class Groups:
    """One pass over the data. With G groups, S samples, M channels, p features and c design columns."""

    def __init__(self, problem: Problem) -> None:
        patterns, pattern_of_cell = problem.patterns
        hierarchy = problem.hierarchy
        groups = cross(hierarchy.sample_of_cell, pattern_of_cell)
        self.of_cell = groups.of_row
        self.size = groups.sizes
        self.sample = hierarchy.sample_of_cell[groups.first_row]
        self.pattern = pattern_of_cell[groups.first_row]
        self.pattern_channels, channel = np.unique(patterns, axis=1, return_inverse=True)
        self.channel_of_modality = channel.ravel()
        self.channel_of_feature = self.channel_of_modality[problem.modality_of_feature]
        self.partial = np.flatnonzero(self.size < hierarchy.sample_sizes[self.sample])
        """The groups that are only part of their sample."""
        self._average_channels(hierarchy.n_samples)
        self._summarise_design(problem, pattern_of_cell)
        self._summarise_data(problem)

    def channel_means(self, values: np.ndarray) -> np.ndarray:
        """Average a value for each group over each channel's cells: (G, d) to (S, M, d)."""
        weighted = (self.reach * self.size[:, None])[:, :, None] * values[:, None, :]
        return sum_by(self.sample, weighted, len(self.channel_size))

    def _average_channels(self, n_samples: int) -> None:
        observed = self.pattern_channels[self.pattern]
        self.channel_size = sum_by(self.sample, observed * self.size[:, None], n_samples)
        # A channel that a sample lacks has no data. It stands for all of the sample's cells, to predict them.
        member = observed | (self.channel_size[self.sample] == 0)
        self.reach = member / sum_by(self.sample, member * self.size[:, None], n_samples)[self.sample]
        """Each of a group's cells' weight in each channel's mean, (G, M)."""
        n_pairs = member.shape[1] ** 2
        weights = self.size[:, None, None] * self.reach[:, :, None] * self.reach[:, None, :]
        rows = (self.sample[:, None] * n_pairs + np.arange(n_pairs)).ravel()
        self.overlap = sparse.csr_array(
            (weights.ravel(), (rows, np.repeat(self.pattern, n_pairs))),
            shape=(n_samples * n_pairs, len(self.pattern_channels)),
        )
        """Takes each pattern's cell covariance to the covariance of two channel means, (S M M, patterns)."""

    def _summarise_design(self, problem: Problem, pattern_of_cell: np.ndarray) -> None:
        self.design = mean_by(self.of_cell, problem.design, len(self.size))
        self.channel_design = self.channel_means(self.design)
        has_channel = self.pattern_channels[self.pattern][:, :, None]
        self.design_of_channels = has_channel * (self.design[:, None] - self.channel_design[self.sample])
        """Each group's design less its sample's mean, in the channels that it has, (G, M, c)."""
        self.varying = np.flatnonzero(~constant_within(self.of_cell, problem.design, len(self.size)))
        self.design_deviations = problem.design[:, self.varying] - self.design[:, self.varying][self.of_cell]
        by_pattern = [self.design_deviations[cells] for cells in rows_by(pattern_of_cell, len(self.pattern_channels))]
        self.design_scatter = np.stack([rows.T @ rows for rows in by_pattern])

    def _summarise_data(self, problem: Problem) -> None:
        work = partial(_block_sums, problem.modalities)
        sums, squares, products = problem.blocks.total(work, self.of_cell, self.design_deviations)
        self.feature_size = self.channel_size[:, self.channel_of_feature] * problem.present
        """How many of each sample's cells have each feature, (S, p)."""
        is_measured = self.feature_size > 0
        self.inverse_size = is_measured / np.maximum(self.feature_size, 1)
        self.n_values = self.feature_size.sum(axis=0)
        self.n_free = self.n_values - is_measured.sum(axis=0)
        """Each feature's degrees of freedom within samples."""

        totals = np.hstack([piece.full(len(self.size)) for piece in sums])
        totals *= problem.present / problem.scale
        sample_totals = sum_by(self.sample, totals, len(self.channel_size))
        self.sample_means = sample_totals * self.inverse_size
        self.means = np.divide(totals, self.size[:, None], out=totals)
        self.deviations = self.means[self.partial]
        """The `partial` groups' means less their sample's, with a column for each feature."""
        self.deviations -= self.sample_means[self.sample[self.partial]]
        self.deviations *= self.pattern_channels[:, self.channel_of_feature][self.pattern[self.partial]]

        self.squares = squares / problem.scale**2 - np.einsum("sp,sp->p", sample_totals, self.sample_means)
        self.design_cross = self.deviations.T @ (self.size[:, None] * self.design)[self.partial]
        """Like `squares`, around the samples' means: `Σ y x'`, (p, c)."""
        self.design_cross[:, self.varying] += products / problem.scale[:, None]


def _block_sums(
    modalities: list[Modality], block: Block, groups: np.ndarray, design: np.ndarray
) -> tuple[tuple[ByGroup, ...], np.ndarray, np.ndarray]:
    sums, squares, products = [], [], []
    for modality, part in zip(modalities, block, strict=True):
        present, totals, square = matrices.centred_sums(part.matrix, groups[part.cells], modality.center)
        sums.append(ByGroup(present, totals))
        squares.append(square)
        products.append(matrices.transposed_times(part.matrix, design[part.cells]) if design.size else totals[:0].T)
    return tuple(sums), np.concatenate(squares), np.vstack(products)
