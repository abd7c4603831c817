"""Observation models. Each is one module of this package, which is all that a new one needs."""

import importlib
import pkgutil

from .base import FAMILIES, Family, Likelihood, Link, Noise, Sites, Slopes, simple_families
from .censored import Censored

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["FAMILIES", "Censored", "Family", "Likelihood", "Link", "Noise", "Sites", "Slopes", "simple_families"]
