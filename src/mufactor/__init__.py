"""Multi-modal factor analysis with donor random effects."""

from importlib.metadata import version

from . import datasets, get, pl, tl
from ._classes.estimator import LatentClassModel
from ._estimator import FactorModel
from ._model.families import Censored
from ._model.identification import IdentificationWarning
from ._report import report

__all__ = [
    "Censored",
    "FactorModel",
    "IdentificationWarning",
    "LatentClassModel",
    "datasets",
    "get",
    "pl",
    "report",
    "tl",
]
__version__ = version("mufactor")
