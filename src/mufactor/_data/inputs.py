"""What the estimator takes: a matrix, or a mapping from modality to matrix."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array

from .._util.labelled import rows_of_cells
from .source import Source
from .strips import by_rows, is_stored_by_columns

SINGLE = "X"
"""The name of the only modality of a plain matrix."""


@dataclass(frozen=True)
class SomeColumns:
    """Stands for some of a matrix's columns, such as one assay's, without copying them."""

    whole: Any
    columns: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.whole.shape[0], len(self.columns)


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
        matrix = self.matrix
        if isinstance(matrix, SomeColumns):
            columns = np.where(columns >= 0, matrix.columns[columns], -1)
            matrix = matrix.whole
        return Source(matrix, self.rows).with_columns(columns)

    def without_cells(self, cells: np.ndarray) -> Aligned:
        rows = self.rows.copy()
        rows[cells] = -1
        return replace(self, rows=rows)


def is_lazy(matrix: Any) -> bool:
    """Say whether a matrix is on disk or in Dask, so that converting it would load it."""
    return hasattr(matrix, "chunks") or hasattr(matrix, "to_memory")


def cell_labels(X: Any) -> pd.Index | None:
    """Name the cells as the first DataFrame does, if there is one."""
    matrices = X.values() if is_mapping(X) else [X]
    return next((matrix.index for matrix in matrices if isinstance(matrix, pd.DataFrame)), None)


def is_mapping(X: Any) -> bool:
    # SciPy's dictionary-of-keys matrix is a mapping too.
    return isinstance(X, Mapping) and not sparse.issparse(X)


def align(X: Any) -> dict[str, Aligned]:
    """Wrap each modality, in the order given. The rows of DataFrames are matched with those of the first."""
    given = X if is_mapping(X) else {SINGLE: X}
    row_counts = {np.shape(matrix)[:1] for matrix in given.values()}
    if len(row_counts) != 1:
        raise ValueError(
            f"Every modality needs a row for each cell, but the row counts are {sorted(map(sum, row_counts))}. "
            "Fill a cell's row with NaN where it lacks a modality."
        )
    cells = cell_labels(given)
    return {str(name): _wrap(name, matrix, cells) for name, matrix in given.items()}


def readable(name: Any, matrix: Any) -> Any:
    """Check one modality's matrix, and bring it into a form whose rows can be read."""
    if len(matrix.shape) != 2 or np.dtype(matrix.dtype).kind not in "biuf":
        raise ValueError(f"Modality {name!r} isn't a matrix of real numbers: {matrix.shape}, {matrix.dtype}.")
    if is_stored_by_columns(matrix):
        return by_rows(matrix)
    return matrix.tocsr() if sparse.issparse(matrix) else matrix


def as_array(name: Any, matrix: Any) -> Any:
    """Convert a table or a list, as scikit-learn does. That would load a lazy matrix, and drop a mask."""
    if is_lazy(matrix) or np.ma.isMaskedArray(matrix):
        return matrix
    return check_array(matrix, accept_sparse="csr", ensure_all_finite=False, input_name=str(name))


def _wrap(name: Any, given: Any, cells: pd.Index | None) -> Aligned:
    names = None
    rows = None
    if isinstance(given, pd.DataFrame):
        names = given.columns.astype(str).to_numpy(dtype=object)
        rows = rows_of_cells(given.index, cells, f"Modality {name!r}")
    matrix = readable(name, as_array(name, given))
    return Aligned(matrix, rows=np.arange(matrix.shape[0]) if rows is None else rows, names=names)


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
