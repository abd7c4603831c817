"""Labelled tables from a stored fit. Nothing is written."""

from importlib import import_module
from typing import Any

_MODULES = {
    "coefficients": "_coefficients",
    "donor_scores": "_donor_scores",
    "loadings": "_loadings",
    "model": "_model",
    "residuals": "_residuals",
    "scores": "_scores",
    "variance_explained": "_variance_explained",
    "score_draws": "_score_draws",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
