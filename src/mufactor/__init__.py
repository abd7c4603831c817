"""Multi-modal factor analysis with donor random effects."""

from importlib.metadata import version
from typing import Any

from . import datasets, get, pl, tl
from ._model.estimator import FactorModel
from ._model.families import Censored

__all__ = ["Censored", "FactorModel", "datasets", "get", "pl", "tl"]
__version__ = version("mufactor")


def __getattr__(name: str) -> Any:
    if name != "report":
        raise AttributeError(name)
    from ._report import report

    return report
