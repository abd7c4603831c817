"""Refuse a request that can't fit in memory, before any work is done on it."""

from __future__ import annotations

import psutil


def require_memory(n_bytes: float, what: str, remedy: str) -> None:
    """Raise a `MemoryError` that gives the size needed."""
    if n_bytes > (available := psutil.virtual_memory().available):
        raise MemoryError(
            f"{what} needs about {n_bytes / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB are free. {remedy}"
        )
