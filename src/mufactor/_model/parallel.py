"""Run pieces of work in threads, and add up what they return."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


_threads: ContextVar[int | None] = ContextVar("threads", default=None)


def n_threads() -> int:
    """Count the threads that BLAS may use, so that `OMP_NUM_THREADS` and `threadpool_limits` bind us too."""
    return _threads.get() or max((pool["num_threads"] for pool in _blas().info()), default=1)


@contextmanager
def instead_of_blas() -> Iterator[None]:
    """Take over BLAS's threads. After each product its own would spin for a while, and slow ours."""
    token = _threads.set(n_threads())
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        _threads.reset(token)


@contextmanager
def _pool(n_workers: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(n_workers)
    try:
        with instead_of_blas():
            yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right`, with the columns of a large `right` shared among the threads."""
    pieces = np.array_split(right, n_threads() if right.size > 2**20 else 1, axis=1)
    return np.hstack(total(lambda piece: [left @ piece], pieces))


def total(work: Callable[[Any], Any], pieces: Sequence[Any], *, worthwhile: bool = True) -> Any:
    """Add up `work(piece)` over the pieces, in their order."""
    if len(pieces) == 1 or not worthwhile or (n_workers := n_threads()) == 1:
        return _accumulate(map(work, pieces))
    with _pool(n_workers) as pool:
        return _accumulate(pool.map(work, pieces))


def _accumulate(results: Iterator[Any]) -> Any:
    # After the first sum the arrays are our own, and allocating a large one afresh costs more than adding to it.
    return reduce(partial(add, in_place=True), results, add(next(results), next(results, None)))


def add(first: Any, second: Any, *, in_place: bool = False) -> Any:
    """Add two results: tuples and dicts by element, lists end to end, and arrays in float64."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, dict):
        return {key: add(first.get(key), second.get(key), in_place=in_place) for key in first | second}
    if isinstance(first, tuple):
        return getattr(type(first), "_make", tuple)(map(partial(add, in_place=in_place), first, second))
    if isinstance(first, np.ndarray):
        reuse = in_place and first.dtype == np.float64 and first.shape == np.shape(second)
        return np.add(first, second, dtype=np.float64, out=first if reuse else None)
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
