"""Take out of the deviations what a difference in the factors themselves would cause.

Such a difference lies along the loadings. The features that agree between the groups, the anchors, say how large it is.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from .._util import linalg
from .deviations import Deviations
from .group_differences import GroupDifferences, group_differences
from .grouped_cells import GroupedCells

OUTLYING = 3.0
"""A feature that differs by more robust standard deviations than this is weighted down."""
N_REWEIGHTINGS = 10
LEAST_KEPT = 0.02
"""A feature that keeps a smaller share of its difference has a factor to itself, and isn't tested."""


def differences_beyond_factors(
    deviations: Deviations,
    grouped: GroupedCells,
    loadings: np.ndarray,
    *,
    offset_variance: np.ndarray | float = 0.0,
    covariates: np.ndarray | None = None,
) -> GroupDifferences:
    """Compare the groups after taking out what lies along `loadings`, (features, directions).

    `offset_variance` is what donors and samples add to each feature's deviations, (features,).
    """
    seen = deviations.size > 0
    precision_in_units = seen / (deviations.variance + offset_variance)
    precision = precision_in_units.sum(axis=0) / np.maximum(seen.sum(axis=0), 1)
    rough = group_differences(_project_out(deviations, loadings, precision), grouped, covariates)
    rough_differences = np.nan_to_num(rough.difference).swapaxes(0, 1).reshape(len(loadings), -1)
    weights = _anchor_weights(rough_differences, loadings, precision)
    found = group_differences(_project_out(deviations, loadings, weights), grouped, covariates)

    # An anchor has pulled the factors toward itself. Undo that, unless no other feature measures them.
    inverse = np.linalg.pinv((loadings.T * weights) @ loadings)
    leverage = weights * (loadings @ inverse * loadings).sum(axis=1)
    kept = np.where(1 - leverage > LEAST_KEPT, 1 - leverage, np.nan)[:, None]
    return GroupDifferences(
        inside=found.inside / kept,
        difference=found.difference / kept,
        variance=found.variance / kept**2,
        df=found.df,
        least_variance=found.least_variance / kept,
    )


def _project_out(deviations: Deviations, loadings: np.ndarray, weights: np.ndarray) -> Deviations:
    """Regress each unit's deviations on the loadings, with a weight for each feature, and keep the residuals."""
    weights_in_units = (deviations.size > 0) * weights
    grams = linalg.RowProducts(loadings, len(weights_in_units)).grams(weights_in_units)
    products = loadings.T @ (weights_in_units[:, :, None] * deviations.values)
    along = np.linalg.pinv(grams, hermitian=True) @ products
    return deviations._replace(values=deviations.values - loadings @ along)


def _anchor_weights(differences: np.ndarray, loadings: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Weight down the features that differ, or their difference would be blamed on the rest of their factor.

    `differences` is (features, comparisons), and `precision` and the result are (features,).
    """
    seen = precision > 0
    weights = precision
    if not seen.any():
        return weights
    for _ in range(N_REWEIGHTINGS):
        weighted_loadings = loadings.T * weights
        along = np.linalg.pinv(weighted_loadings @ loadings) @ weighted_loadings @ differences
        misfit = np.abs(differences - loadings @ along) * np.sqrt(precision)[:, None]
        robust_sd = np.maximum(np.median(misfit[seen], axis=0) / special.ndtri(0.75), 1e-12)
        worst_misfit = (misfit / robust_sd).max(axis=1)
        weights = precision / np.maximum(worst_misfit / OUTLYING, 1) ** 2
    return weights
