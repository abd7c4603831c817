"""Multi-modal factor analysis with donor random effects."""

from importlib.metadata import version
from typing import Any

from . import datasets, get, pl, tl
from ._model.estimator import FactorModel
from ._model.families import Censored
from ._model.structure import IdentificationWarning
from ._stats.latent_class_model import LatentClassModel

__all__ = ["Censored", "FactorModel", "IdentificationWarning", "LatentClassModel", "datasets", "get", "pl", "tl"]
__version__ = version("mufactor")


def __getattr__(name: str) -> Any:
    if name != "report":
        raise AttributeError(name)
    from ._report import report

    return report
