"""What the benchmarks share: timing, tables, and the way to the real data."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("MUFACTOR_TEST_DATA", ROOT.parent / "shared"))
sys.path.insert(0, str(ROOT / "tests"))  # for `helpers`, which prepares the real data


def timed(work: Callable[[], Any], repeats: int = 1) -> float:
    """Find the shortest wall-clock time of several runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def print_table(title: str, rows: Any) -> None:
    """Print a DataFrame, or a list of dicts, as Markdown."""
    table = pd.DataFrame(rows)
    lines = [list(table), ["---"] * table.shape[1], *table.astype(object).where(table.notna(), "").to_numpy()]
    print(f"\n### {title}\n")
    for line in lines:
        print(
            "|",
            " | ".join(f"{value:.3g}" if isinstance(value, float) else str(value) for value in line),
            "|",
            flush=True,
        )
