"""What the benchmarks share: timing, tables, and the way to the real data."""

from __future__ import annotations

import ctypes
import gc
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("MUFACTOR_TEST_DATA", ROOT.parent / "shared"))
sys.path.insert(0, str(ROOT / "tests"))  # for `helpers`, which prepares the real data
warnings.simplefilter("ignore", FutureWarning)


def timed(work: Callable[[], Any], repeats: int = 1) -> float:
    """Find the shortest wall-clock time of several runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def print_table(title: str, rows: Any) -> None:
    """Print a DataFrame or dicts as Markdown. The rows of an iterator are printed as they come."""
    print(f"\n### {title}\n", flush=True)
    if not isinstance(rows, Iterator):
        table = pd.DataFrame(rows)
        rows = table.astype(object).where(table.notna(), "").to_dict("records")
    for index, row in enumerate(rows):
        if index == 0:
            _print_line(row)
            _print_line(["---"] * len(row))
        _print_line(row.values())


def _print_line(values: Iterable[Any]) -> None:
    cells = (f"{value:.3g}" if isinstance(value, float) else str(value) for value in values)
    print("|", " | ".join(cells), "|", flush=True)


def measured(work: Callable[[], Any]) -> tuple[float, float]:
    """Find the time of one run, and the most memory in MB that the process held above what it held before."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # Freed memory that the process kept would otherwise be reused unseen.
    process = psutil.Process()
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(timed, work)
        while wait([running], timeout=0.005).not_done:
            peak = max(peak, process.memory_info().rss)
    return running.result(), (peak - before) / 1e6
