"""Plots. They draw what the tools have estimated."""

from importlib import import_module
from typing import Any

_MODULES = {
    "variance_explained": "_variance_explained",
    "loadings": "_loadings",
    "loadings_heatmap": "_loadings_heatmap",
    "qq": "_qq",
    "residuals_vs_fitted": "_residuals_vs_fitted",
    "residuals_vs_obs": "_residuals_vs_obs",
    "scale_location": "_scale_location",
    "residuals_by_donor": "_residuals_by_donor",
    "residual_correlation": "_residual_correlation",
    "psi": "_psi",
    "score_uncertainty": "_score_uncertainty",
    "predictive_check": "_predictive_check",
    "n_factors": "_n_factors",
    "convergence": "_convergence",
    "diagnostics": "_diagnostics",
    "overview": "_overview",
    "scores": "_scores",
    "score_pairs": "_score_pairs",
    "factor_correlation": "_factor_correlation",
    "covariate_association": "_covariate_association",
    "embedding": "_embedding",
    "associations": "_associations",
    "donor_scores": "_donor_scores",
    "invariance": "_invariance",
    "stability": "_stability",
    "composition": "_composition",
    "class_profiles": "_class_profiles",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
