"""Tools. Each reads an AnnData or MuData, computes, and then writes or returns its result."""

from importlib import import_module
from typing import Any

_MODULES = {
    "factor": "_factor",
    "impute": "_impute",
    "project": "_project",
    "associate": "_associate",
    "uncertainty": "_uncertainty",
    "invariance": "_invariance",
    "diagnose": "_diagnose",
    "select_n_factors": "_select_n_factors",
    "predictive_check": "_predictive_check",
    "latent_classes": "_latent_classes",
    "associate_composition": "_associate_composition",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
