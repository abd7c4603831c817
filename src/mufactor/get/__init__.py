"""Labelled tables from a stored fit. Nothing is written."""

from ._associations import associations
from ._coefficients import coefficients
from ._diagnostics import diagnostics
from ._donor_scores import donor_scores
from ._loadings import loadings
from ._model import model
from ._programs import programs
from ._residuals import residuals
from ._score_draws import score_draws
from ._scores import scores
from ._usages import usages
from ._variance_explained import variance_explained

__all__ = [
    "associations",
    "coefficients",
    "diagnostics",
    "donor_scores",
    "loadings",
    "model",
    "programs",
    "residuals",
    "score_draws",
    "scores",
    "usages",
    "variance_explained",
]
