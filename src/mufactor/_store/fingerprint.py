"""Hashes of each cell's values and labels. They are part of the stored format, and must never change."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import numpy as np
import pandas as pd

from .._data import matrices
from .._data.hashes import hash_matrix, scrambled
from .._util.labels import as_variable


def hash_numbers(values: np.ndarray) -> np.ndarray:
    """Hash each row of an array."""
    matrix = matrices.tidy(np.reshape(values, (len(values), int(np.prod(values.shape[1:])))), columns=None)
    return hash_matrix(matrix)


def hash_labels(labels: pd.Categorical) -> np.ndarray:
    """Hash each label's text. A missing one gets zero."""
    of_levels = [zlib.crc32(f"label {level}".encode()) for level in labels.categories]
    return np.array([*of_levels, 0], dtype=np.uint32)[labels.codes]


def hash_column(column: pd.Series) -> np.ndarray:
    """Hash each cell's number or label."""
    variable = as_variable(column)
    return hash_labels(variable) if isinstance(variable, pd.Categorical) else hash_numbers(variable)


def digest(cell_hashes: np.ndarray, value_hashes: np.ndarray | None = None) -> int:
    """Reduce a set of cells, each with its value, to one number that doesn't depend on their order."""
    pairs = cell_hashes.astype(np.uint64) << np.uint64(32)
    if value_hashes is not None:
        pairs |= value_hashes
    return int(scrambled(pairs).sum() >> np.uint64(32))


def to_slot(hashes: Iterable[np.ndarray]) -> np.ndarray:
    """Put columns of hashes side by side, each as two halves in single precision.

    mudata can't update an `obsm` entry of integers, and a cast to single precision would round a whole hash.
    """
    return np.column_stack(list(hashes)).astype("<u4").view("<u2").astype(np.float32)


def from_slot(slot: np.ndarray) -> np.ndarray:
    """Invert `to_slot`. Rows that were filled in for cells without a fingerprint read as zeros."""
    halves = np.nan_to_num(np.ma.filled(slot, 0))
    return np.ascontiguousarray(halves, dtype="<u2").view("<u4")
