"""Temporary arrays whose memory serves one tile after another.

Some allocators, such as those of Dask's workers, return every large array to the system. Faulting its pages in again
then takes longer than the arithmetic on it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np


class _Buffers:
    def __init__(self) -> None:
        self.free: list[np.ndarray] = []
        self.lent: list[np.ndarray] = []


_buffers: ContextVar[_Buffers | None] = ContextVar("buffers", default=None)


@contextmanager
def reusing() -> Iterator[None]:
    """Within this, and in this thread, an array from `empty` is valid only until the next `release`."""
    token = _buffers.set(_Buffers())
    try:
        yield
    finally:
        _buffers.reset(token)


def release() -> None:
    """Take back all arrays. They are lent again in the same order, so each buffer keeps its job."""
    if (buffers := _buffers.get()) is not None:
        buffers.free += reversed(buffers.lent)
        buffers.lent = []


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Like `np.empty`."""
    buffers = _buffers.get()
    if buffers is None:
        return np.empty(shape, dtype)
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = buffers.free.pop() if buffers.free else None
    if buffer is None or len(buffer) < n_bytes:
        buffer = np.empty(n_bytes, np.uint8)
    buffers.lent.append(buffer)
    return np.ndarray(shape, dtype, buffer)


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right`, in an array from `empty`."""
    return np.matmul(left, right, out=empty((len(left), right.shape[1]), np.result_type(left, right)))
