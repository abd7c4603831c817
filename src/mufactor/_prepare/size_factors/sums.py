"""The two passes over the counts: sums for each feature, and weighted sums for each cell."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from ..._data import matrices
from ..._data.blocks import Blocks
from ..._data.inputs import Aligned
from ..._data.source import Block
from ..._util.compiled import kernel

# A weighted count is an outlier above this many times its mean, plus a margin, at the cell's depth or a typical one.
OUTLIER_RATIO = 4.0
OUTLIER_MARGIN = 10.0
MOST_OUTLIERS = 0.2
"""Of a cell's detected features. Where more stand out, the cell is deep."""


class CountSums(NamedTuple):
    """Sums over cells, without the gaps. Arrays are (features,)."""

    counts: np.ndarray
    squares: np.ndarray
    n_seen: np.ndarray
    n_positive: int
    cell_means: list[np.ndarray]
    """Each cell's mean over its features, by block."""

    @property
    def means(self) -> np.ndarray:
        return self.counts / np.maximum(self.n_seen, 1)

    @property
    def variances(self) -> np.ndarray:
        return self.squares / np.maximum(self.n_seen, 1) - self.means**2


def feature_sums(aligned: Aligned, take_logs: bool) -> CountSums:
    """Sum every column of the matrix, or its `log1p`, over the cells that have the modality."""
    source = aligned.source(np.arange(aligned.matrix.shape[1]))
    return Blocks([source], np.flatnonzero(aligned.rows >= 0)).total(partial(_feature_sums_of_block, take_logs))


def columns_of_nan(aligned: Aligned) -> np.ndarray:
    """Mark the columns in which no cell has a value. The first cell usually shows that there are none."""
    cells = np.flatnonzero(aligned.rows >= 0)
    is_unseen = feature_sums(aligned.without_cells(cells[1:]), take_logs=False).n_seen == 0
    return feature_sums(aligned, take_logs=False).n_seen == 0 if is_unseen.any() else is_unseen


def depth_ratios(
    aligned: Aligned,
    columns: np.ndarray,
    weights: np.ndarray,
    means: np.ndarray,
    stand_ins: np.ndarray,
    take_logs: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Divide each cell's weighted total over `columns` by that of the fitted `means`, without gaps and outliers.

    Also sums the weighted counts times `stand_ins`, with gaps and outliers at their expected values. The arguments
    are (columns,) and the results (cells,), with zero for a cell that lacks the modality.
    """
    blocks = Blocks([aligned.source(columns)], np.flatnonzero(aligned.rows >= 0))
    pieces = blocks.total(partial(_depth_ratios_of_block, weights, weights * means, stand_ins, take_logs))
    ratios, stand_in_totals = blocks.per_cell(pieces, len(aligned.rows)).T
    return ratios, stand_in_totals


def _values(block: Block, take_logs: bool) -> matrices.Matrix:
    matrix = block[0].matrix
    if not take_logs:
        return matrix
    return matrices.with_values(matrix, np.log1p(np.maximum(matrices.stored_values(matrix), 0), dtype=np.float64))


def _feature_sums_of_block(take_logs: bool, block: Block) -> CountSums:
    matrix = _values(block, take_logs)
    counts, squares, n_seen, cell_means = _sum_columns(*matrices.kernel_arguments(matrix), matrix.shape[1])
    n_positive = int(np.count_nonzero(matrices.stored_values(matrix) > 0))
    return CountSums(counts, squares, n_seen, n_positive, [cell_means])


def _depth_ratios_of_block(
    weights: np.ndarray, expected: np.ndarray, stand_ins: np.ndarray, take_logs: bool, block: Block
) -> list[np.ndarray]:
    matrix = _values(block, take_logs)
    return [_sum_rows(*matrices.kernel_arguments(matrix), weights, expected, stand_ins)]


@kernel
def _sum_columns(
    data: np.ndarray, indices: np.ndarray | None, indptr: np.ndarray, n_columns: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    n_rows = len(indptr) - 1
    counts = np.zeros(n_columns)
    squares = np.zeros(n_columns)
    n_seen = np.full(n_columns, float(n_rows))
    row_means = np.zeros(n_rows)
    for row in range(n_rows):
        total = 0.0
        n_gaps = 0
        for entry in range(indptr[row], indptr[row + 1]):
            column = entry - indptr[row] if indices is None else indices[entry]
            value = np.float64(data[entry])
            if not np.isfinite(value):
                n_seen[column] -= 1
                n_gaps += 1
            elif value > 0:
                counts[column] += value
                squares[column] += value * value
                total += value
        row_means[row] = total / max(n_columns - n_gaps, 1)
    return counts, squares, n_seen, row_means


@kernel
def _sum_rows(
    data: np.ndarray,
    indices: np.ndarray | None,
    indptr: np.ndarray,
    weights: np.ndarray,
    expected: np.ndarray,
    stand_ins: np.ndarray,
) -> np.ndarray:
    """Give the two results of `depth_ratios` as columns. `expected` holds the weighted means."""
    out = np.zeros((len(indptr) - 1, 2))
    limits = OUTLIER_RATIO * expected + OUTLIER_MARGIN
    expected_total = expected.sum()
    for row in range(len(out)):
        # Outliers are judged at a depth that starts low, so that they can't hide one another by raising it.
        judged_depth = 1.0
        while True:
            total = 0.0
            stand_in_total = 0.0
            left_out = 0.0
            stand_ins_left_out = 0.0
            n_detected = 0
            n_outliers = 0
            for entry in range(indptr[row], indptr[row + 1]):
                column = entry - indptr[row] if indices is None else indices[entry]
                term = weights[column] * data[entry]
                is_gap = not np.isfinite(term)
                is_outlier = not is_gap and term > judged_depth * limits[column]
                n_detected += not is_gap and term > 0
                n_outliers += is_outlier
                if is_gap or is_outlier:
                    left_out += expected[column]
                    stand_ins_left_out += stand_ins[column] * expected[column]
                elif term > 0:
                    total += term
                    stand_in_total += stand_ins[column] * term
            ratio = total / (expected_total - left_out) if total > 0 else 0.0
            if n_outliers > MOST_OUTLIERS * n_detected:
                judged_depth = max(2 * judged_depth, ratio)
            elif n_outliers > 0 and ratio > judged_depth:
                judged_depth = ratio
            else:
                break
        out[row, 0] = ratio
        out[row, 1] = stand_in_total + ratio * stand_ins_left_out
    return out
