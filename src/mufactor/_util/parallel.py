"""Run pieces of work in threads, and add up what they return."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Lock
from typing import Any

import joblib
import numpy as np
from threadpoolctl import ThreadpoolController

THREADED_PRODUCTS = 2**26
"""Fewer multiplications aren't worth sharing among threads."""


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def _limits(user_api: str) -> list[int]:
    return [pool["num_threads"] for pool in _libraries().select(user_api=user_api).info()]


class _Loan:
    """BLAS's threads while we use them. Its limit is the whole process's, so one caller at a time borrows them."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.n_threads: int | None = None


_loan = _Loan()
_is_worker = ContextVar("is_worker", default=False)


def n_threads() -> int:
    """Count the threads that BLAS may use, so that `OMP_NUM_THREADS` and `threadpool_limits` bind us too."""
    return _loan.n_threads or max(_limits("blas"), default=0) or _n_threads_without_blas()


def _n_threads_without_blas() -> int:
    """Count the cores, within OpenMP's limits. threadpoolctl doesn't see Accelerate, which is macOS's BLAS."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    allowed = int(asked) if asked.isdecimal() else 0
    return min([allowed or joblib.cpu_count(), *_limits("openmp")])


@contextmanager
def instead_of_blas() -> Iterator[None]:
    """Take over BLAS's threads. After each product its own would spin for a while, and slow ours."""
    # Only the thread that set the limit can lift it, so a fit in another thread doesn't prolong the loan.
    if not _loan.lock.acquire(blocking=False):
        yield
        return
    try:
        _loan.n_threads = n_threads()
        with _libraries().select(user_api="blas").limit(limits=1):
            yield
    finally:
        _loan.n_threads = None
        _loan.lock.release()


@contextmanager
def _pool(n_workers: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(n_workers, initializer=_is_worker.set, initargs=(True,))
    try:
        with instead_of_blas():
            yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right`, with the rows of a large product shared among the threads."""
    if left.size * right.shape[1] < THREADED_PRODUCTS:
        return left @ right
    out = np.empty((len(left), right.shape[1]), np.result_type(left, right))

    def multiply(rows: slice) -> None:
        np.matmul(left[rows], right, out=out[rows])

    total(multiply, shares(len(left)))
    return out


def shares(n_rows: int) -> list[slice]:
    """Cut rows into one piece for each thread."""
    size = math.ceil(n_rows / n_threads())
    return [slice(first, first + size) for first in range(0, n_rows, size)]


def total(work: Callable[[Any], Any], pieces: Sequence[Any], *, worthwhile: bool = True) -> Any:
    """Add up `work(piece)` over the pieces, in their order. Work that is already in a thread starts no more."""
    wants_threads = worthwhile and len(pieces) != 1 and not _is_worker.get()
    n_workers = n_threads() if wants_threads else 1
    if n_workers == 1:
        return _accumulate(work(piece) for piece in pieces)
    with _pool(n_workers) as pool:
        return _accumulate(pool.map(work, pieces))


def _accumulate(results: Iterator[Any]) -> Any:
    summed = add(next(results), next(results, None))
    # After the first sum the arrays are our own, and allocating a large one afresh costs more than adding to it.
    for result in results:
        summed = add(summed, result, in_place=True)
    return summed


def add(first: Any, second: Any, *, in_place: bool = False) -> Any:
    """Add two results: tuples and dicts by element, lists end to end, and arrays in float64. `None` adds nothing."""
    if first is None:
        return second
    if second is None:
        return first
    if isinstance(first, dict):
        return {key: add(first.get(key), second.get(key), in_place=in_place) for key in first | second}
    if isinstance(first, tuple):
        sums = [add(left, right, in_place=in_place) for left, right in zip(first, second, strict=True)]
        is_named = hasattr(first, "_fields")
        return type(first)(*sums) if is_named else tuple(sums)
    if isinstance(first, np.ndarray):
        reuse = in_place and first.dtype == np.float64 and first.shape == np.shape(second)
        return np.add(first, second, dtype=np.float64, out=first if reuse else None)
    return first + second
