"""Run pieces of work in threads, and add up what they return."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def n_threads() -> int:
    """Count the threads that BLAS may use, so that `OMP_NUM_THREADS` and `threadpool_limits` bind us too."""
    return max((pool["num_threads"] for pool in _blas().info()), default=1)


@contextmanager
def _pool(n_workers: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(n_workers)
    try:
        with _blas().limit(limits=1):
            yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def total(work: Callable[[Any], Any], pieces: Sequence[Any], *, worthwhile: bool = True) -> Any:
    """Add up `work(piece)` over the pieces, in their order."""
    if len(pieces) == 1 or not worthwhile or (n_workers := n_threads()) == 1:
        return reduce(add, map(work, pieces))
    with _pool(n_workers) as pool:
        return reduce(add, pool.map(work, pieces))


def add(first: Any, second: Any) -> Any:
    """Add two results: tuples and dicts by element, lists end to end, and arrays in float64."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, dict):
        return {key: add(first.get(key), second.get(key)) for key in first | second}
    if isinstance(first, tuple):
        return getattr(type(first), "_make", tuple)(map(add, first, second))
    if isinstance(first, np.ndarray):
        return np.add(first, second, dtype=np.float64)
    return first + second


@dataclass
class ByGroup:
    """Sums for those groups that a block holds."""

    groups: np.ndarray
    sums: np.ndarray

    def __add__(self, other: ByGroup) -> ByGroup:
        groups = np.union1d(self.groups, other.groups)
        sums = np.zeros((len(groups), *self.sums.shape[1:]))
        for piece in (self, other):
            sums[np.searchsorted(groups, piece.groups)] += piece.sums
        return ByGroup(groups, sums)

    def full(self, n_groups: int) -> np.ndarray:
        sums = np.zeros((n_groups, *self.sums.shape[1:]))
        sums[self.groups] = self.sums
        return sums
