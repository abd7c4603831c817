"""A hash of each cell's values. It is part of the stored format, and must never change.

A cell's hash depends on nothing but that cell, so it survives subsetting and reordering. Numbers are rounded to the
24 bits of single precision first, so their type doesn't matter, nor whether zeros are stored.
"""

from __future__ import annotations

import numpy as np

from .._util.compiled import kernel
from . import matrices
from .blocks import Blocks
from .matrices import Matrix
from .source import Block, Source


def hash_source(source: Source) -> np.ndarray:
    """Hash each cell's values in one pass. A cell that lacks the modality gets zero, as does a row of zeros."""
    cells = np.flatnonzero(source.rows >= 0)
    if len(cells) == 0:
        return np.zeros(len(source.rows), dtype=np.uint32)
    return hash_blocks(Blocks([source], cells))[:, 0]


def hash_blocks(blocks: Blocks) -> np.ndarray:
    """Do the same for each of the blocks' sources, (cells, sources)."""
    n_cells = len(blocks.sources[0].rows)
    return blocks.per_cell(blocks.total(_hash_block, np.arange(n_cells)), n_cells)


def scrambled(numbers: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 generator's output function, which spreads each bit over all."""
    numbers = (numbers + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))


def _hash_block(block: Block, cells: np.ndarray) -> list[np.ndarray]:
    hashes = np.zeros((len(cells), len(block)), dtype=np.uint32)
    for index, part in enumerate(block):
        hashes[part.cells, index] = hash_matrix(part.matrix)
    return [hashes]


def hash_matrix(matrix: Matrix) -> np.ndarray:
    multipliers = scrambled(np.arange(matrix.shape[1], dtype=np.uint64)) | np.uint64(1)
    return _hash_rows(*matrices.kernel_arguments(matrix), multipliers)


@kernel
def _hash_rows(data: np.ndarray, indices: np.ndarray | None, indptr: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    """Sum each value's bits times its column's multiplier, modulo 2⁶⁴, and keep the upper half."""
    hashes = np.empty(len(indptr) - 1, dtype=np.uint32)
    dropped = np.uint64(29)
    for row in range(len(hashes)):
        values = data[indptr[row] : indptr[row + 1]]
        total = np.uint64(0)
        for k in range(len(values)):
            column = np.uint64(k if indices is None else indices[np.uint64(indptr[row] + k)])
            # Adding zero makes -0 into 0. Ties round to even, as in a cast to single precision.
            bits = np.float64(values[k] + 0.0).view(np.uint64)
            rounded = (bits + np.uint64(2**28 - 1) + ((bits >> dropped) & np.uint64(1))) >> dropped
            total += multipliers[column] * (rounded if values[k] == values[k] else np.uint64(1))
        hashes[row] = total >> np.uint64(32)
    return hashes
