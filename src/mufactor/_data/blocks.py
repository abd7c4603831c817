"""Aligned blocks of cells from dense, sparse, on-disk or Dask matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .._util import parallel
from . import matrices
from .source import Block, Source, part_reader

BLOCK_ENTRIES = 2**24
CACHED_ENTRIES = 2**25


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
            from .dask import total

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
                from .dask import pieces_along_chunks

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
