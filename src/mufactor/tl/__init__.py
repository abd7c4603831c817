"""Tools. Each reads an AnnData or MuData, computes, and then writes or returns its result."""

from ._associate import associate
from ._associate_composition import associate_composition
from ._diagnose import diagnose
from ._factor import factor
from ._impute import impute
from ._invariance import invariance
from ._latent_classes import latent_classes
from ._predictive_check import predictive_check
from ._project import project
from ._select_n_factors import select_n_factors
from ._uncertainty import uncertainty

__all__ = [
    "associate",
    "associate_composition",
    "diagnose",
    "factor",
    "impute",
    "invariance",
    "latent_classes",
    "predictive_check",
    "project",
    "select_n_factors",
    "uncertainty",
]
