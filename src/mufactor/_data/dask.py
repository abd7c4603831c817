"""Blocks of Dask arrays. The work goes to the chunks, and only its sums come back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any
from uuid import uuid4

import dask
import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from .._util import parallel
from . import matrices
from .source import Part, Source, part_reader, read_part

FAN_IN = 4
"""How many results one task adds up."""


def pieces_along_chunks(source: Source, cells: np.ndarray, block_size: int) -> list[np.ndarray]:
    """Cut the cells into blocks of up to about `block_size`, at this source's chunk boundaries where possible."""
    # A cell that lacks the modality, or whose row is out of order, stays with the cells before it.
    rows = np.maximum.accumulate(source.rows[cells])
    chunk_of_cell = np.searchsorted(np.cumsum(source.matrix.chunks[0]), rows, side="right")
    boundaries = np.flatnonzero(np.diff(chunk_of_cell)) + 1
    pieces = []
    for in_chunk in np.split(cells, boundaries):
        n_pieces = max(round(len(in_chunk) / block_size), 1)
        pieces += np.array_split(in_chunk, n_pieces)
    return pieces


def block_tasks(sources: Sequence[Source], pieces: list[np.ndarray]) -> list[list[Delayed]]:
    """Make the tasks that read each piece's block."""
    parts_of_sources = [_parts(source, pieces) for source in sources]
    return [list(block) for block in zip(*parts_of_sources, strict=True)]


def keep(blocks: list[list[Delayed]], *, is_small: bool) -> list[list[Delayed]]:
    """Read the blocks once for all later passes, if they are small or the scheduler is a cluster's.

    Its workers put on disk what they can't hold, and read again what a lost worker held.
    """
    client = getattr(dask.base.get_scheduler(), "__self__", None)
    if not is_small and not hasattr(client, "scatter"):
        return blocks
    (kept,) = dask.persist(blocks)
    return kept


def total(
    work: Callable[..., Any], blocks: list[list[Delayed]], pieces: list[np.ndarray], per_cell: Sequence[np.ndarray]
) -> Any:
    """Add up `work(block, *rows of per_cell)` on the active scheduler."""
    shared_work = _literal(work)
    results = []
    for block, cells in zip(blocks, pieces, strict=True):
        rows = [values[cells] for values in per_cell]
        results.append(dask.delayed(_run)(shared_work, block, _literal(rows)))
    while len(results) > 1:
        results = [dask.delayed(_add)(results[first : first + FAN_IN]) for first in range(0, len(results), FAN_IN)]
    # The graph holds the cells' current scores, which change with every pass and so can't stay on the workers.
    # Only where `distributed` has its settings already: those that it adds meanwhile would be removed on leaving.
    threshold = "distributed.admin.large-graph-warning-threshold"
    with dask.config.set({threshold: "1 TB"} if dask.config.get(threshold, None) else {}):
        return results[0].compute()


class _Opaque:
    """Keeps Dask from looking for tasks inside a value."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _literal(value: Any) -> Delayed:
    return dask.delayed(_Opaque(value), name=f"mufactor-{uuid4().hex}", traverse=False)


def _parts(source: Source, pieces: list[np.ndarray]) -> list[Delayed]:
    """Make a task for each piece, which gives its `Part` of this modality."""
    if not source.is_dask:
        return [dask.delayed(_unwrap)(_literal(read_part(source, cells))) for cells in pieces]
    chunks = source.matrix.to_delayed()
    chunk_starts = np.cumsum([0, *source.matrix.chunks[0]])
    parts = []
    for cells in pieces:
        rows = source.rows[cells]
        wanted = np.sort(rows[rows >= 0])
        chunk_of_row = np.searchsorted(chunk_starts, wanted, side="right") - 1
        strips = []
        for chunk in np.unique(chunk_of_row):
            rows_in_chunk = wanted[chunk_of_row == chunk] - chunk_starts[chunk]
            strips.append(dask.delayed(_take_strip)(list(chunks[chunk]), _literal(rows_in_chunk)))
        rows_in_strips = np.where(rows >= 0, np.searchsorted(wanted, rows), -1)
        plan = (part_reader(source, cells), rows_in_strips)
        parts.append(dask.delayed(_read_strips)(strips, _literal(plan)))
    return parts


def _unwrap(opaque: _Opaque) -> Any:
    return opaque.value


def _take_strip(chunks: list[Any], rows: _Opaque) -> Any:
    """Take the same rows from chunks that stand side by side."""
    taken = []
    for chunk in chunks:
        by_rows = chunk.tocsr() if sparse.issparse(chunk) else chunk
        taken.append(matrices.unmasked(matrices.take_rows(by_rows, rows.value)))
    return matrices.stack(taken, axis=1)


def _read_strips(strips: list[Any], plan: _Opaque) -> Part:
    read, rows = plan.value
    # Where no cell has the modality there are no strips, and the matrix isn't looked at.
    matrix = matrices.stack(strips, axis=0) if strips else None
    return read(matrix, rows)


def _run(work: _Opaque, block: list[Part], per_cell: _Opaque) -> Any:
    return work.value(block, *per_cell.value)


def _add(results: list[Any]) -> Any:
    return reduce(parallel.add, results)
