"""What the estimator takes: a matrix, or a mapping from modality to matrix."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array

from .source import Source

SINGLE = "X"
"""The name of the only modality of a plain matrix."""


@dataclass(frozen=True)
class Aligned:
    """A matrix, with how its rows and columns map to the model's cells and features. Nothing is copied."""

    matrix: Any
    rows: np.ndarray
    """Each cell's row, or -1 where the cell lacks the modality."""
    names: np.ndarray | None = None
    """Of the matrix's columns."""
    columns: np.ndarray | None = None
    """For a fitted model: the column of each of its features, or -1 where it is absent."""
    mask: np.ndarray | None = None
    """The columns to fit."""
    recorded_totals: np.ndarray | None = None
    """Each cell's `total_counts`, which only fits in format 1 use."""
    screened: bool = False
    """Whether empty cells are already marked in `rows`."""

    def source(self, columns: np.ndarray) -> Source:
        return Source(self.matrix, self.rows).with_columns(columns)

    def without_cells(self, cells: np.ndarray) -> Aligned:
        rows = self.rows.copy()
        rows[cells] = -1
        return replace(self, rows=rows)


def is_lazy(matrix: Any) -> bool:
    """Say whether a matrix is on disk or in Dask, so that converting it would load it."""
    return hasattr(matrix, "chunks") or hasattr(matrix, "to_memory")


def align(X: Any) -> dict[str, Aligned]:
    """Wrap each modality, in the order given."""
    given = X if isinstance(X, Mapping) else {SINGLE: X}
    inputs = {str(name): _align(name, matrix) for name, matrix in given.items()}

    row_counts = {len(aligned.rows) for aligned in inputs.values()}
    if len(row_counts) != 1:
        raise ValueError(
            f"Every modality needs a row for each cell, but the row counts are {sorted(row_counts)}. "
            "Fill a cell's row with NaN where it lacks a modality."
        )
    indexes = [matrix.index for matrix in given.values() if isinstance(matrix, pd.DataFrame)]
    if not all(index.equals(indexes[0]) for index in indexes[1:]):
        raise ValueError("The modalities' rows are labelled differently. Reindex them to the same cells, in one order.")
    return inputs


def _align(name: Any, given: Any) -> Aligned:
    """Check one modality, and bring it into a form whose rows can be read."""
    aligned = given if isinstance(given, Aligned) else _wrap(name, given)
    matrix = aligned.matrix
    if len(matrix.shape) != 2 or np.dtype(matrix.dtype).kind not in "biuf":
        raise ValueError(f"Modality {name!r} isn't a matrix of real numbers: {matrix.shape}, {matrix.dtype}.")
    if hasattr(matrix, "to_memory") and matrix.format == "csc":
        matrix = matrix.to_memory()  # Rows can't be streamed from a file of columns.
    if sparse.issparse(matrix):
        matrix = matrix.tocsr()
    return replace(aligned, matrix=matrix)


def _wrap(name: Any, matrix: Any) -> Aligned:
    """Take a bare matrix to have a row for each cell, in order."""
    names = matrix.columns.astype(str).to_numpy(dtype=object) if isinstance(matrix, pd.DataFrame) else None
    if not is_lazy(matrix):
        matrix = check_array(matrix, accept_sparse="csr", ensure_all_finite=False, input_name=str(name))
    return Aligned(matrix, rows=np.arange(matrix.shape[0]), names=names)


@dataclass(frozen=True)
class Observations:
    """The matrices, and what comes with them for each cell."""

    modalities: dict[str, Aligned]
    donors: Any = None
    samples: Any = None
    obs: pd.DataFrame | None = None
    size_factors: Any = None
    """An array, `False` for none, `None` to find them from the counts, or a mapping from modality to these."""

    @property
    def n_cells(self) -> int:
        return len(next(iter(self.modalities.values())).rows)

    def take(self, cells: np.ndarray) -> Observations:
        """Keep or repeat some cells, without copying any matrix. Size factors must be arrays by modality."""

        def rows_of(table: Any) -> Any:
            return None if table is None else table.take(cells)

        modalities = {
            name: replace(aligned, rows=aligned.rows[cells], recorded_totals=None)
            for name, aligned in self.modalities.items()
        }
        size_factors = {name: sizes[cells] for name, sizes in self.size_factors.items()}
        return Observations(
            modalities=modalities,
            donors=rows_of(self.donors),
            samples=rows_of(self.samples),
            obs=rows_of(self.obs),
            size_factors=size_factors,
        )
