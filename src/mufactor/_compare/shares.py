"""How a contrast's change in the standardised features divides among the factors and the offsets.

`estimates` is (hypotheses, D), with NaN where there is none, and `loadings` is (features, D).
"""

from __future__ import annotations

import numpy as np

from .design import UnitDesign
from .regression import UnitModel


def factor_shares(estimates: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Divide each contrast among the factors, (hypotheses, D)."""
    parts = estimates**2 * (loadings**2).sum(axis=0)
    total = np.nansum(parts, axis=1, keepdims=True)
    return parts / np.where(total > 0, total, np.nan)


def offset_shares(design: UnitDesign, offsets: np.ndarray, estimates: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Find the share of each contrast that lies outside the factors, from the units' `offsets`, (units, features)."""
    along_loadings = loadings @ np.linalg.lstsq(loadings, offsets.T)[0]
    outside = offsets - along_loadings.T
    model = UnitModel.fit(design.matrix, design.donor, outside)
    shares = np.full(len(estimates), np.nan)
    for index, hypothesis in enumerate(design.hypotheses):
        if not np.isfinite(estimates[index]).any():
            continue
        change = model.contrasts(hypothesis.weights, outside)
        # Thousands of features differ a little between any two sets of donors, so that much is subtracted.
        in_offsets = max((change.estimate**2 - change.se**2).sum(), 0)
        in_factors = ((loadings @ np.nan_to_num(estimates[index])) ** 2).sum()
        shares[index] = in_offsets / (in_offsets + in_factors)
    return shares
