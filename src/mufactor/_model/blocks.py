"""Aligned blocks of cells from dense, sparse, on-disk or Dask matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from . import matrices, parallel
from .matrices import Matrix

BLOCK_ENTRIES = 2**24
CACHED_ENTRIES = 2**25


@dataclass(frozen=True)
class Source:
    """Where one modality's values are. Nothing is read or copied until a block is wanted."""

    matrix: Any
    rows: np.ndarray
    """Each cell's row, or -1 where the cell lacks the modality."""
    columns: np.ndarray | None = None
    transform: Callable[[Matrix, np.ndarray], Matrix] | None = None
    """Applied to each block, with its cells' `transform_argument`."""
    transform_argument: np.ndarray | None = None

    @property
    def n_features(self) -> int:
        return self.matrix.shape[1] if self.columns is None else len(self.columns)

    @property
    def is_dask(self) -> bool:
        return hasattr(self.matrix, "__dask_graph__")

    @property
    def in_memory(self) -> bool:
        return isinstance(self.matrix, np.ndarray) or sparse.issparse(self.matrix)

    @property
    def entries_per_cell(self) -> float:
        """Roughly how many values a block holds for each cell."""
        n_rows, n_columns = self.matrix.shape
        if sparse.issparse(self.matrix):
            return 2 * self.matrix.nnz / max(n_rows, 1) * self.n_features / n_columns
        stored_sparse = hasattr(self.matrix, "format") or sparse.issparse(getattr(self.matrix, "_meta", None))
        return self.n_features / 2 if stored_sparse else max(self.n_features, n_columns / 4)

    def with_columns(self, columns: np.ndarray) -> Source:
        """Keep some of the matrix's columns."""
        return replace(self, columns=None if np.array_equal(columns, np.arange(self.matrix.shape[1])) else columns)


class Part(NamedTuple):
    """One modality of a block: a row for each cell that has it, and those cells' positions in the block."""

    matrix: Matrix
    cells: np.ndarray

    def take(self, cells: np.ndarray, n_cells: int) -> Part:
        """Restrict to some cells of the block, in the order given."""
        rows = np.full(n_cells, -1)
        rows[self.cells] = np.arange(len(self.cells))
        kept = np.flatnonzero(rows[cells] >= 0)
        matrix = matrices.take_rows(self.matrix, rows[cells][kept]) if len(kept) else self.matrix[:0]
        return Part(matrix, kept)


Block = list[Part]


@dataclass
class Blocks:
    """Runs a function over blocks of cells, in threads or on Dask's scheduler, and adds up the results."""

    sources: Sequence[Source]
    cells: np.ndarray
    _cache: dict[int, Block] = field(default_factory=dict, init=False)

    @property
    def in_memory(self) -> bool:
        return all(source.in_memory for source in self.sources)

    @property
    def entries_per_cell(self) -> float:
        return sum(source.entries_per_cell for source in self.sources) + 1

    def sorted_by(self, key: np.ndarray) -> Blocks:
        """Bring cells with equal keys together, where the order of reading is free."""
        order = np.argsort(key[self.cells], kind="stable")
        if not self.in_memory or (np.diff(order) > 0).all():
            return self
        return Blocks(self.sources, self.cells[order])

    def per_cell(self, pieces: list[np.ndarray], n_cells: int) -> np.ndarray:
        """Put the blocks' rows back in the order of the cells. The list is emptied."""
        out = np.zeros((n_cells, *pieces[0].shape[1:]), pieces[0].dtype)
        stop = len(self.cells)
        while pieces:
            piece = pieces.pop()
            out[self.cells[stop - len(piece) : stop]] = piece
            stop -= len(piece)
        return out

    def total(self, work: Callable[..., Any], *per_cell: np.ndarray) -> Any:
        """Add up `work(block, *rows of per_cell)`, as `parallel.add` does."""
        if any(source.is_dask for source in self.sources):
            from .cluster import total

            return total(work, self.sources, self.pieces, per_cell)

        def run(index: int) -> Any:
            cells = self.pieces[index]
            return work(self._read(index), *(matrices.take_rows(values, cells) for values in per_cell))

        return parallel.total(run, range(len(self.pieces)))

    @cached_property
    def pieces(self) -> list[np.ndarray]:
        """The cells of each block."""
        n_cells = len(self.cells)
        n_blocks = -(-n_cells // int(np.clip(BLOCK_ENTRIES / self.entries_per_cell, 64, 16384)))
        for source in self.sources:
            if source.is_dask:
                from .cluster import pieces_along_chunks

                return pieces_along_chunks(source, self.cells, -(-n_cells // n_blocks))
        if n_cells * sum(source.n_features for source in self.sources) > 2**18:
            n_blocks += -n_blocks % parallel.n_threads()
        return np.array_split(self.cells, min(n_blocks, n_cells))

    def _read(self, index: int) -> Block:
        if index in self._cache:
            return self._cache[index]
        cells = self.pieces[index]
        block = [part_reader(source, cells)(source.matrix, source.rows[cells]) for source in self.sources]
        if sum(map(len, self.pieces[: index + 1])) * self.entries_per_cell <= CACHED_ENTRIES:
            self._cache[index] = block
        return block


def part_reader(source: Source, cells: np.ndarray) -> Callable[[Any, np.ndarray], Part]:
    """Make a small function that reads these cells from a matrix, given their rows in it."""
    argument = None if source.transform_argument is None else source.transform_argument[cells]
    return partial(_read_part, source.columns, source.n_features, source.transform, argument)


def _read_part(
    columns: np.ndarray | None,
    n_features: int,
    transform: Callable[[Matrix, np.ndarray], Matrix] | None,
    argument: np.ndarray | None,
    matrix: Any,
    rows: np.ndarray,
) -> Part:
    cells = np.flatnonzero(rows >= 0)
    if len(cells) == 0:
        return Part(np.empty((0, n_features), np.float32), cells)
    values = matrices.tidy(matrices.take_rows(matrix, rows[cells]), columns)
    if transform is not None and argument is not None:
        values = transform(values, argument[cells])
    return Part(values, cells)
