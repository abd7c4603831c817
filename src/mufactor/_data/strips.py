"""Read by rows a sparse matrix that is stored by columns, without ever holding all of it."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from . import matrices

STRIP_ENTRIES = 2**21
"""About how many values of a CSC file are in memory at a time."""


def is_stored_by_columns(matrix: Any) -> bool:
    """Say whether any row of a lazy matrix costs a read of all of it: a CSC file, or Dask's chunks of one."""
    if hasattr(matrix, "__dask_graph__"):
        n_down, n_across = matrix.numblocks
        return sparse.issparse(matrix._meta) and n_down == 1 and n_across > 1
    return hasattr(matrix, "to_memory") and matrix.format == "csc"


def by_rows(matrix: Any) -> RowStrips:
    """Copy a matrix that `is_stored_by_columns` to a temporary file, in one pass."""
    return RowStrips(_strips(matrix), matrix.shape, matrix.dtype)


def _strips(matrix: Any) -> Iterator[Any]:
    """Load a few columns at a time."""
    if hasattr(matrix, "__dask_graph__"):
        for strip in matrix.blocks.ravel():
            yield strip.compute()
        return
    strip_of_column = matrix.group["indptr"][:-1] // STRIP_ENTRIES
    edges = [0, *(np.flatnonzero(np.diff(strip_of_column)) + 1), matrix.shape[1]]
    for first, stop in pairwise(edges):
        yield matrix[:, int(first) : int(stop)]


class _Written(NamedTuple):
    """Where an array is in the file."""

    place: slice
    dtype: np.dtype

    def within(self, file_bytes: np.ndarray) -> np.ndarray:
        return file_bytes[self.place].view(self.dtype)


class RowStrips:
    """Strips of columns, each as a CSR matrix in a file that lasts as long as this object. It is indexed by rows."""

    format = "csr"

    def __init__(self, strips: Iterable[Any], shape: tuple[int, int], dtype: np.dtype) -> None:
        self.shape = shape
        self.dtype = dtype
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._strips = []
        for strip in strips:
            rows = strip.tocsr()
            written = [self._write(array) for array in (rows.data, rows.indices, rows.indptr)]
            self._strips.append((rows.shape, written))
        self._file.flush()

    def __getitem__(self, rows: slice | np.ndarray) -> sparse.csr_array:
        # The file is mapped for one read only, so that its pages don't pile up as the process's memory.
        file_bytes = np.asarray(np.memmap(self._file, mode="r"))
        pieces = []
        for shape, written in self._strips:
            strip = sparse.csr_array(tuple(array.within(file_bytes) for array in written), shape=shape)
            pieces.append(strip[rows])
        return matrices.stack(pieces, axis=1)

    def _write(self, array: np.ndarray) -> _Written:
        self._file.write(bytes(-self._file.tell() % array.itemsize))
        start = self._file.tell()
        self._file.write(np.ascontiguousarray(array).data)
        return _Written(slice(start, start + array.nbytes), array.dtype)
