"""Refuse a request that can't fit in memory, before any work is done on it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


class Room(NamedTuple):
    """What one limit leaves to this process."""

    n_bytes: float
    where: str


def require_memory(n_bytes: float, what: str, remedy: str) -> None:
    """Raise a `MemoryError` that gives the size needed."""
    room = min(_rooms())
    if n_bytes > room.n_bytes:
        free = max(room.n_bytes, 0)
        raise MemoryError(
            f"{what} needs about {n_bytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free {room.where}. {remedy}"
        )


def _rooms() -> Iterator[Room]:
    """Ask every limit. psutil knows only the machine's memory, and Dask only the outermost cgroup."""
    yield Room(psutil.virtual_memory().available, "on this machine")
    used = psutil.Process().memory_info()
    if granted := _slurm_bytes():
        yield Room(granted - used.rss, "in this Slurm job")
    if sys.platform == "linux":
        yield from _cgroup_rooms()
        rlimits = {
            "-v": (psutil.RLIMIT_AS, used.vms),
            "-d": (psutil.RLIMIT_DATA, used.data),
            "-m": (psutil.RLIMIT_RSS, used.rss),
        }
        for flag, (resource, taken) in rlimits.items():
            limit, _ = psutil.Process().rlimit(resource)
            if limit != psutil.RLIM_INFINITY:
                yield Room(limit - taken, f"under `ulimit {flag}`")


def _slurm_bytes() -> int:
    """Find what Slurm granted on this node, or zero for no limit. Some clusters enforce it without cgroups."""

    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    n_cpus = number("CPUS_ON_NODE") or number("CPUS_PER_TASK") or 1
    return 2**20 * (number("MEM_PER_NODE") or number("MEM_PER_CPU") * n_cpus)


def _cgroup_rooms() -> Iterator[Room]:
    """Ask the process's cgroup and all that hold it, in both versions of the interface."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, limit_file, held = CGROUP_ROOT, "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):
            root, limit_file, held = CGROUP_ROOT / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
        else:
            continue
        own = PurePosixPath(group.lstrip("/"))
        for folder in (own, *own.parents):
            limit = _read(root / folder / limit_file).strip()
            if limit.isdecimal():
                # Cached files count as used too, but the kernel gives them up on demand.
                usage = dict(entry.split() for entry in _read(root / folder / "memory.stat").splitlines())
                taken = sum(int(usage.get(kind, 0)) for kind in held)
                yield Room(int(limit) - taken, "in this container or job (cgroup)")


def _read(path: Path) -> str:
    """Read a file of the kernel's. A container may hide any of them."""
    try:
        return path.read_text()
    except OSError:
        return ""
