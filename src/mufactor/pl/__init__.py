"""Plots. They draw what the tools have estimated."""

from ._associations import associations
from ._class_profiles import class_profiles
from ._composition import composition
from ._convergence import convergence
from ._covariate_association import covariate_association
from ._diagnostics import diagnostics
from ._donor_scores import donor_scores
from ._embedding import embedding
from ._factor_correlation import factor_correlation
from ._invariance import invariance
from ._loadings import loadings
from ._loadings_heatmap import loadings_heatmap
from ._n_factors import n_factors
from ._overview import overview
from ._predictive_check import predictive_check
from ._psi import psi
from ._qq import qq
from ._residual_correlation import residual_correlation
from ._residuals_by_donor import residuals_by_donor
from ._residuals_vs_fitted import residuals_vs_fitted
from ._residuals_vs_obs import residuals_vs_obs
from ._scale_location import scale_location
from ._score_pairs import score_pairs
from ._score_uncertainty import score_uncertainty
from ._scores import scores
from ._stability import stability
from ._variance_explained import variance_explained

__all__ = [
    "associations",
    "class_profiles",
    "composition",
    "convergence",
    "covariate_association",
    "diagnostics",
    "donor_scores",
    "embedding",
    "factor_correlation",
    "invariance",
    "loadings",
    "loadings_heatmap",
    "n_factors",
    "overview",
    "predictive_check",
    "psi",
    "qq",
    "residual_correlation",
    "residuals_by_donor",
    "residuals_vs_fitted",
    "residuals_vs_obs",
    "scale_location",
    "score_pairs",
    "score_uncertainty",
    "scores",
    "stability",
    "variance_explained",
]
