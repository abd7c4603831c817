"""Multi-modal factor analysis with donor random effects."""

from importlib.metadata import version

from . import datasets, get, pl, tl
from ._model.estimator import FactorModel
from ._model.families import Censored
from ._model.structure import IdentificationWarning
from ._report import report
from ._stats.latent_class_model import LatentClassModel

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
