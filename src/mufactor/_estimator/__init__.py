"""The scikit-learn estimator: a thin shell over a fit's result."""

from .model import FactorModel, estimator_of

__all__ = ["FactorModel", "estimator_of"]
