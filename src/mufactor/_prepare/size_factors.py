"""Size factors: how deeply each cell was sequenced, on the scale of the fitted data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .._data import matrices
from .._data.blocks import Blocks
from .._data.inputs import Aligned
from .._data.source import Block, Source
from .._util.messages import logger

LARGEST_ABSENT_SHARE = 0.1
SMALL_PANEL, DENSE_PANEL, FEWEST_FEATURES = 500, 0.5, 5
FEWEST_COUNTS = 5
"""With fewer in a typical cell, its total says more about chance and biology than about depth."""


@dataclass(frozen=True)
class Depth:
    """How a modality's size factors are found.

    `method` is `"none"`, `"given"`, `"totals"`, `"recorded"` (totals from before features were removed) or
    `"geometric"`. A typical cell of the fitted data has size factor 1.
    """

    method: str
    profile: np.ndarray | None = None
    """Each feature's mean count, or its mean `log1p` for the geometric method."""
    typical: float = 1.0
    """The mean of the given values, or of the totals."""

    @classmethod
    def learn(cls, aligned: Aligned, given: Any) -> Depth:
        present, n_features = aligned.rows >= 0, aligned.matrix.shape[1]
        if given is False or (given is None and n_features < FEWEST_FEATURES):
            return cls("none")
        if given is not None:
            return cls("given", typical=float(_checked(given, present)[present].mean()))
        source = aligned.source(np.arange(n_features))
        sums, logs, counts, n_positive = Blocks([source], np.flatnonzero(present)).total(_column_sums)
        if sums.sum() < FEWEST_COUNTS * present.sum():
            return cls("none")
        counts = np.maximum(counts, 1)
        is_panel = n_features <= SMALL_PANEL and n_positive >= DENSE_PANEL * counts.sum()
        # Antibodies that were split from the genes often keep the whole cell's totals, which aren't their own.
        recorded = aligned.recorded_totals if aligned.is_cut or not is_panel else None
        if recorded is not None and recorded[present].sum() > 1.001 * sums.sum():
            depth = cls("recorded", sums / counts, float(recorded[present].mean()))
            if _covers(recorded, depth._own_totals(aligned)[0], present):
                return depth
        return (
            cls("geometric", logs / counts) if is_panel else cls("totals", sums / counts, float((sums / counts).sum()))
        )

    def size_factors(self, name: str, aligned: Aligned, given: Any) -> np.ndarray:
        """Find each cell's size factor. Cells that lack the modality get 1."""
        present = aligned.rows >= 0
        if self.method == "none" or not present.any():
            return np.ones(len(present))
        if given is not None and given is not False:
            return np.where(present, _checked(given, present) / self.typical, 1)
        if self.method == "given":
            raise ValueError(f"Modality {name!r} was fitted with given size factors, so these cells need them too.")
        observed, expected, n_seen = self._own_totals(aligned)
        if self.method == "geometric":
            observed, expected = (np.expm1(total / np.maximum(n_seen, 1)) for total in (observed, expected))
        sizes = np.divide(observed, expected, out=np.ones(len(present)), where=(observed > 0) & (expected > 0))
        if (totals := self._fuller_totals(aligned, observed)) is None:
            if (absent := self._absent_share(aligned)) > LARGEST_ABSENT_SHARE:
                logger.warning(
                    "%s: these cells lack features that held %.0f%% of the fitted counts, so their size factors "
                    "and scores are less certain than reported. Supply obs['total_counts'] from all features.",
                    name,
                    100 * absent,
                )
            return sizes
        # Totals on another scale than the matched genes suggest are over other genes than the fit's, and only relative.
        suggested = totals[present].mean() / sizes[present].mean()
        typical = self.typical if self.method == "recorded" or 2 / 3 < suggested / self.typical < 3 / 2 else suggested
        return np.where(present & (totals > 0), totals / typical, 1)

    def _absent_share(self, aligned: Aligned) -> float:
        assert self.profile is not None
        return 0.0 if aligned.columns is None else float(self.profile[aligned.columns < 0].sum() / self.profile.sum())

    def _fuller_totals(self, aligned: Aligned, matched: np.ndarray) -> np.ndarray | None:
        """Find totals over more genes than those that match the fit's, where the fit or these cells lack some."""
        lacks_some = aligned.columns is not None and bool((aligned.columns < 0).any())
        if not (self.method == "recorded" or (self.method == "totals" and lacks_some)):
            return None
        if aligned.recorded_totals is not None and _covers(aligned.recorded_totals, matched, aligned.rows >= 0):
            return aligned.recorded_totals
        assert self.profile is not None
        if self.method == "recorded" and aligned.matrix.shape[1] > 2 * len(self.profile):
            return Depth("totals", np.zeros(aligned.matrix.shape[1]))._own_totals(replace(aligned, columns=None))[0]
        return None

    def _own_totals(self, aligned: Aligned) -> np.ndarray:
        """Sum each cell's values, the fitted data's mean values of the same features, and count those features."""
        assert self.profile is not None
        columns = np.arange(len(self.profile)) if aligned.columns is None else aligned.columns
        source: Source = aligned.source(columns[columns >= 0])
        blocks = Blocks([source], np.flatnonzero(aligned.rows >= 0))
        work = partial(_row_sums, self.profile[columns >= 0], self.method == "geometric")
        return blocks.per_cell(blocks.total(work), len(aligned.rows)).T


def _checked(given: Any, present: np.ndarray) -> np.ndarray:
    values = np.asarray(given, dtype=float)
    if values.shape != present.shape:
        raise ValueError(f"Expected a size factor for each of {len(present)} cells, but got shape {values.shape}.")
    if n_bad := int((present & ~(np.isfinite(values) & (values > 0))).sum()):
        raise ValueError(
            f"{n_bad} cells have a size factor that is missing or not positive. Size factors aren't logged."
        )
    return values


def _covers(recorded: np.ndarray, own: np.ndarray, present: np.ndarray) -> bool:
    """Totals that are smaller than a cell's own sum were recorded for other values."""
    return bool((recorded[present] >= 0.999 * own[present]).all())


def _split_gaps(matrix: matrices.Matrix) -> tuple[np.ndarray, matrices.Matrix]:
    values = matrices.stored_values(matrix)
    gaps = ~np.isfinite(values)
    return np.where(gaps, 0, np.maximum(values, 0)), matrices.with_values(matrix, gaps.astype(values.dtype))


def _column_sums(block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    matrix = block[0].matrix
    (values, gaps), ones = _split_gaps(matrix), np.ones((matrix.shape[0], 1))
    terms = matrices.with_values(matrix, values), matrices.with_values(matrix, np.log1p(values)), gaps
    sums, logs, n_gaps = (matrices.transposed_times(term, ones)[:, 0] for term in terms)
    return sums, logs, len(ones) - n_gaps, int(np.count_nonzero(values))


def _row_sums(profile: np.ndarray, take_logs: bool, block: Block) -> list[np.ndarray]:
    matrix = block[0].matrix
    values, gaps = _split_gaps(matrix)
    complete = np.column_stack([profile, np.ones_like(profile)])
    observed = matrices.times(matrices.with_values(matrix, np.log1p(values) if take_logs else values), complete[:, 1:])
    return [np.hstack([observed, complete.sum(axis=0) - matrices.times(gaps, complete)])]
