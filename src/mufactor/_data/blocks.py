"""Aligned blocks of cells from dense, sparse, on-disk or Dask matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .._util import parallel
from . import matrices
from .source import Block, Source, read_part

BLOCK_ENTRIES = 2**24
"""About how many values a block holds, within the limits on its cells."""
FEWEST_BLOCK_CELLS = 64
MOST_BLOCK_CELLS = 16384
CACHED_ENTRIES = 2**25
"""The first blocks are kept from one pass to the next, up to this many values."""
KEPT_FROM_PASS = 3
"""Dask keeps the blocks from this pass on. Most work that isn't an iteration has ended before."""
THREADED_ENTRIES = 2**18
THREADED_STORED_ENTRIES = 2**20
"""Smaller data aren't cut up for the sake of threads: for work on every entry, and for work on those stored."""


@dataclass
class Blocks:
    """Runs a function over blocks of cells, in threads or on Dask's scheduler, and adds up the results."""

    sources: Sequence[Source]
    cells: np.ndarray
    grain: int = 1
    """Blocks start at multiples of this many cells, unless they follow Dask's chunks."""
    is_for_dense_work: bool = False
    _cache: dict[int, Block] = field(default_factory=dict, init=False)
    _tasks: list[list[Any]] = field(default_factory=list, init=False)
    _n_dask_passes: int = field(default=0, init=False)

    @property
    def in_memory(self) -> bool:
        return all(source.in_memory for source in self.sources)

    @property
    def entries_per_cell(self) -> float:
        return sum(source.entries_per_cell for source in self.sources) + 1

    def sorted_by(self, key: np.ndarray) -> Blocks:
        """Bring cells with equal keys together, where the order of reading is free."""
        order = np.argsort(key[self.cells], kind="stable")
        is_sorted = (np.diff(order) > 0).all()
        if is_sorted or not self.in_memory:
            return self
        return Blocks(self.sources, self.cells[order])

    def for_dense_work(self) -> Blocks:
        """Cut the same cells for work on their zeros too, which is worth threads sooner."""
        is_dask = any(source.is_dask for source in self.sources)
        return self if is_dask or len(self.pieces) > 1 else Blocks(self.sources, self.cells, is_for_dense_work=True)

    def in_multiples_of(self, grain: int) -> Blocks:
        """Cut the same cells so that tiles of this many are the same for any number of blocks."""
        is_dask = any(source.is_dask for source in self.sources)
        return (
            self
            if is_dask or len(self.pieces) == 1
            else Blocks(self.sources, self.cells, grain, self.is_for_dense_work)
        )

    def take(self, cells: np.ndarray) -> Blocks:
        """Keep some cells, and number them from zero. If they are few, they are read from disk or Dask only once."""
        taken = Blocks([source.take(cells) for source in self.sources], np.arange(len(cells)))
        if self.in_memory or len(cells) * self.entries_per_cell > CACHED_ENTRIES:
            return taken
        blocks = taken.total(_listed)
        sources = []
        for index, source in enumerate(taken.sources):
            matrix = matrices.stack([block[index].matrix for block in blocks if len(block[index].cells)])
            has_modality = source.rows >= 0
            sources.append(Source(matrix, rows=np.where(has_modality, np.cumsum(has_modality) - 1, -1)))
        return Blocks(sources, taken.cells)

    def per_cell(self, pieces: list[np.ndarray], n_cells: int) -> np.ndarray:
        """Put the blocks' rows back in the order of the cells. The list is emptied, to free each piece once copied."""
        out = np.zeros((n_cells, *pieces[0].shape[1:]), pieces[0].dtype)
        stop = len(self.cells)
        while pieces:
            piece = pieces.pop()
            start = stop - len(piece)
            out[self.cells[start:stop]] = piece
            stop = start
        return out

    def total(self, work: Callable[..., Any], *per_cell: np.ndarray) -> Any:
        """Add up `work(block, *rows of per_cell)`, as `parallel.add` does."""
        if any(source.is_dask for source in self.sources):
            return self._total_in_dask(work, per_cell)

        def run(index: int) -> Any:
            cells = self.pieces[index]
            block = self._read(index)
            rows = [matrices.take_rows(values, cells) for values in per_cell]
            return work(block, *rows)

        return parallel.total(run, range(len(self.pieces)))

    @cached_property
    def pieces(self) -> list[np.ndarray]:
        """The cells of each block."""
        n_cells = len(self.cells)
        most_cells = int(np.clip(BLOCK_ENTRIES / self.entries_per_cell, FEWEST_BLOCK_CELLS, MOST_BLOCK_CELLS))
        n_blocks = math.ceil(n_cells / most_cells)
        for source in self.sources:
            if source.is_dask:
                from .dask import pieces_along_chunks

                return pieces_along_chunks(source, self.cells, block_size=math.ceil(n_cells / n_blocks))
        n_features = sum(source.n_features for source in self.sources)
        is_dense_enough = self.is_for_dense_work or n_cells * self.entries_per_cell > THREADED_STORED_ENTRIES
        if is_dense_enough and n_cells * n_features > THREADED_ENTRIES:
            # Give all threads equally many.
            n_threads = parallel.n_threads()
            n_blocks = math.ceil(n_blocks / n_threads) * n_threads
        n_grains = math.ceil(n_cells / self.grain)
        starts = [grains[0] * self.grain for grains in np.array_split(np.arange(n_grains), min(n_blocks, n_grains))]
        return np.split(self.cells, starts[1:])

    def _total_in_dask(self, work: Callable[..., Any], per_cell: Sequence[np.ndarray]) -> Any:
        from . import dask

        self._n_dask_passes += 1
        if not self._tasks:
            self._tasks = dask.block_tasks(self.sources, self.pieces)
        if self._n_dask_passes == KEPT_FROM_PASS:
            self._tasks = dask.keep(self._tasks, is_small=len(self.cells) * self.entries_per_cell <= CACHED_ENTRIES)
        return dask.total(work, self._tasks, self.pieces, per_cell)

    def _read(self, index: int) -> Block:
        if index in self._cache:
            return self._cache[index]
        block = [read_part(source, self.pieces[index]) for source in self.sources]
        n_cells_so_far = sum(len(cells) for cells in self.pieces[: index + 1])
        if n_cells_so_far * self.entries_per_cell <= CACHED_ENTRIES:
            self._cache[index] = block
        return block


def _listed(block: Block) -> list[Block]:
    return [block]
