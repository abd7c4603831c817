"""How a contrast's change in the standardised features divides among the factors and the offsets."""

from __future__ import annotations

import numpy as np

from .design import UnitDesign
from .regression import UnitModel


def factor_shares(estimates: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Divide each contrast among the factors. `estimates` is (contrasts, D), and `loadings` (features, D)."""
    parts = estimates**2 * (loadings**2).sum(axis=0)
    total = np.nansum(parts, axis=1, keepdims=True)
    return parts / np.where(total > 0, total, np.nan)


def offset_shares(design: UnitDesign, offsets: np.ndarray, estimates: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Find the share of each hypothesis's contrast that lies outside the factors, from the units' offsets.

    Thousands of features differ a little between any two sets of donors, so that much is subtracted.
    """
    outside = offsets - (loadings @ np.linalg.lstsq(loadings, offsets.T)[0]).T
    model, shares = UnitModel.fit(design.matrix, design.donor, outside), np.full(len(estimates), np.nan)
    for index, (hypothesis, estimate) in enumerate(zip(design.hypotheses, estimates, strict=True)):
        if np.isfinite(estimate).any():
            change, se, _ = model.contrast(hypothesis.weights, outside)
            left = max((change**2 - se**2).sum(), 0)
            shares[index] = left / (left + ((loadings @ np.nan_to_num(estimate)) ** 2).sum())
    return shares
