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
from .source import Part, Source, part_reader

FAN_IN = 4


def pieces_along_chunks(source: Source, cells: np.ndarray, block_size: int) -> list[np.ndarray]:
    """Cut the cells into blocks of up to about `block_size`, at this source's chunk boundaries where possible."""
    rows = np.maximum.accumulate(source.rows[cells])
    chunk = np.searchsorted(np.cumsum(source.matrix.chunks[0]), rows, side="right")
    runs = np.split(cells, np.flatnonzero(np.diff(chunk)) + 1)
    return [piece for run in runs for piece in np.array_split(run, max(round(len(run) / block_size), 1))]


def total(
    work: Callable[..., Any], sources: Sequence[Source], pieces: list[np.ndarray], per_cell: Sequence[np.ndarray]
) -> Any:
    """Add up `work(block, *rows of per_cell)` on the active scheduler."""
    shared_work = _literal(work)
    parts = [_parts(source, pieces) for source in sources]
    results = [
        dask.delayed(_run)(shared_work, list(block), _literal([values[cells] for values in per_cell]))
        for cells, block in zip(pieces, zip(*parts, strict=True), strict=True)
    ]
    while len(results) > 1:
        results = [dask.delayed(_add)(results[first : first + FAN_IN]) for first in range(0, len(results), FAN_IN)]
    # The graph holds the cells' current scores, which change with every pass and so can't stay on the workers.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
        return results[0].compute()


class _Opaque:
    """Keeps Dask from looking for tasks inside a value."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _literal(value: Any) -> Delayed:
    return dask.delayed(_Opaque(value), name=f"mufactor-{uuid4().hex}", traverse=False)


def _parts(source: Source, pieces: list[np.ndarray]) -> list[Delayed]:
    if not source.is_dask:
        read = (part_reader(source, cells)(source.matrix, source.rows[cells]) for cells in pieces)
        return [dask.delayed(getattr)(_literal(part), "value") for part in read]
    chunks = source.matrix.to_delayed()
    starts = np.cumsum([0, *source.matrix.chunks[0]])
    parts = []
    for cells in pieces:
        rows = source.rows[cells]
        present = np.sort(rows[rows >= 0])
        chunk_of_row = np.searchsorted(starts, present, side="right") - 1
        strips = [
            dask.delayed(_take)(list(chunks[chunk]), _literal(present[chunk_of_row == chunk] - starts[chunk]))
            for chunk in np.unique(chunk_of_row)
        ]
        local_rows = np.where(rows >= 0, np.searchsorted(present, rows), -1)
        parts.append(dask.delayed(_read)(strips, _literal((part_reader(source, cells), local_rows))))
    return parts


def _stack(pieces: list[Any], axis: int) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if sparse.issparse(pieces[0]):
        return (sparse.hstack if axis else sparse.vstack)(pieces, format="csr")
    return np.concatenate(pieces, axis=axis)


def _take(chunks: list[Any], rows: _Opaque) -> Any:
    chunks = [chunk.tocsr() if sparse.issparse(chunk) else chunk for chunk in chunks]
    return _stack([matrices.take_rows(chunk, rows.value) for chunk in chunks], axis=1)


def _read(strips: list[Any], plan: _Opaque) -> Part:
    reader, rows = plan.value
    return reader(_stack(strips, axis=0) if strips else None, rows)


def _run(work: _Opaque, block: list[Part], per_cell: _Opaque) -> Any:
    return work.value(block, *per_cell.value)


def _add(results: list[Any]) -> Any:
    return reduce(parallel.add, results)
