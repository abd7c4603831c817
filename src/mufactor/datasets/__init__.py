"""Simulated data with known truth, and real data."""

from importlib import import_module
from typing import Any

_MODULES = {
    "simulate": "_simulate",
    "glioblastoma": "_glioblastoma",
    "bmmc_cite": "_bmmc_cite",
    "tcga_breast": "_tcga_breast",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
