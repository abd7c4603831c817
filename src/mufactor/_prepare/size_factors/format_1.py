"""Size factors from plain totals. No new fit uses them, but a query of a fit in format 1 is read as its cells were."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._data import matrices
from ..._data.blocks import Blocks
from ..._data.inputs import Aligned
from ..._data.source import Block
from ..._util.messages import logger

METHODS = ("totals", "recorded", "geometric")

LARGEST_ABSENT_SHARE = 0.1
"""Of the fitted counts. New cells that lack features with more get a warning."""
LARGEST_SCALE_RATIO = 1.5
"""Totals that are further from what the fit's genes suggest were summed over other genes."""
ROUNDING = 0.001
"""Totals that differ by a smaller share are the same."""


class _CellTotals(NamedTuple):
    """Sums over those of the fit's features that a cell has. Arrays are (cells,)."""

    observed: np.ndarray
    expected: np.ndarray
    """The sum of the fitted data's means."""
    n_seen: np.ndarray


@dataclass(frozen=True)
class Totals:
    """`method` is `"totals"`, `"recorded"` (totals from before features were removed) or `"geometric"`."""

    method: str
    profile: np.ndarray
    """Each feature's mean count, or its mean `log1p` for the geometric method."""
    typical: float
    """The mean of the totals."""

    def size_factors(self, name: str, aligned: Aligned) -> np.ndarray:
        """Find each cell's size factor, (cells,). Cells that lack the modality get 1."""
        present = aligned.rows >= 0
        is_geometric = self.method == "geometric"
        observed, expected, n_seen = _cell_totals(aligned, self.profile, take_logs=is_geometric)
        if is_geometric:
            observed = np.expm1(observed / np.maximum(n_seen, 1))
            expected = np.expm1(expected / np.maximum(n_seen, 1))
        sizes = np.divide(observed, expected, out=np.ones(len(present)), where=(observed > 0) & (expected > 0))

        totals = self._fuller_totals(aligned, matched=observed)
        if totals is None:
            self._warn_of_absent_features(name, aligned)
            return sizes
        typical = self._typical_total(suggested=totals[present].mean() / sizes[present].mean())
        return np.where(present & (totals > 0), totals / typical, 1)

    def _fuller_totals(self, aligned: Aligned, matched: np.ndarray) -> np.ndarray | None:
        """Find totals over more genes than those that match the fit's, where the fit or these cells lack some."""
        fit_lacks_some = self.method == "recorded"
        cells_lack_some = self.method == "totals" and aligned.columns is not None and (aligned.columns < 0).any()
        if not (fit_lacks_some or cells_lack_some):
            return None
        if aligned.recorded_totals is not None and _covers(aligned.recorded_totals, matched, aligned.rows >= 0):
            return aligned.recorded_totals
        n_columns = aligned.matrix.shape[1]
        if fit_lacks_some and n_columns > 2 * len(self.profile):
            # With so many more genes than the fit, these cells are taken to have all of theirs.
            return _cell_totals(replace(aligned, columns=None), profile=np.zeros(n_columns)).observed
        return None

    def _typical_total(self, suggested: float) -> float:
        """Choose the total that stands for size factor 1. The matched genes put it at `suggested`."""
        if self.method == "recorded" or 1 / LARGEST_SCALE_RATIO < suggested / self.typical < LARGEST_SCALE_RATIO:
            return self.typical
        # Totals on another scale are over other genes than the fit's, and only relative.
        return suggested

    def _warn_of_absent_features(self, name: str, aligned: Aligned) -> None:
        if aligned.columns is None:
            return
        absent_share = self.profile[aligned.columns < 0].sum() / self.profile.sum()
        if absent_share > LARGEST_ABSENT_SHARE:
            logger.warning(
                "%s: these cells lack features that held %.0f%% of the fitted counts, so their size factors "
                "and scores are less certain than reported. Supply obs['total_counts'] from all features.",
                name,
                100 * absent_share,
            )


def _covers(recorded: np.ndarray, at_hand: np.ndarray, present: np.ndarray) -> bool:
    """Totals that are smaller than the sum of a cell's values at hand were recorded for other values."""
    return bool((recorded[present] >= (1 - ROUNDING) * at_hand[present]).all())


def _cell_totals(aligned: Aligned, profile: np.ndarray, take_logs: bool = False) -> _CellTotals:
    """Sum each cell's values, or their `log1p`, and the `profile` of the same features."""
    columns = np.arange(len(profile)) if aligned.columns is None else aligned.columns
    is_matched = columns >= 0
    blocks = Blocks([aligned.source(columns[is_matched])], np.flatnonzero(aligned.rows >= 0))
    pieces = blocks.total(partial(_row_sums, profile[is_matched], take_logs))
    observed, expected, n_seen = blocks.per_cell(pieces, len(aligned.rows)).T
    return _CellTotals(observed, expected, n_seen)


def _split_gaps(matrix: matrices.Matrix) -> tuple[np.ndarray, matrices.Matrix]:
    """Give the stored values with zero for gaps and negative ones, and a matrix with a one at each gap."""
    values = matrices.stored_values(matrix)
    is_gap = ~np.isfinite(values)
    counts = np.where(is_gap, 0, np.maximum(values, 0))
    return counts, matrices.with_values(matrix, is_gap.astype(values.dtype))


def _row_sums(profile: np.ndarray, take_logs: bool, block: Block) -> list[np.ndarray]:
    """Give a block's `_CellTotals` as the columns of one array."""
    matrix = block[0].matrix
    counts, gaps = _split_gaps(matrix)
    terms = matrices.with_values(matrix, np.log1p(counts) if take_logs else counts)
    ones = np.ones((len(profile), 1))
    observed = matrices.times(terms, ones)
    # The other two are sums over all features, less those over a cell's gaps.
    of_features = np.column_stack([profile, ones])
    expected_and_seen = of_features.sum(axis=0) - matrices.times(gaps, of_features)
    return [np.hstack([observed, expected_and_seen])]
