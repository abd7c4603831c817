"""Mark what may be noise."""

from __future__ import annotations

import numpy as np

from .._fit.result import FitResult

PALE = 0.3
"""The opacity of a bar that may be noise."""
BELOW_NOISE = "below the noise"
SURE_SIGN = 0.95
"""The probability from which a loading's sign counts as sure."""


def is_below_noise(fit: FitResult) -> np.ndarray:
    """Mark the factors that are no stronger than noise, (K,). A fit from format 1 doesn't say, and has none."""
    return np.zeros(fit.n_factors, dtype=bool) if fit.supported is None else ~fit.supported


def has_unsure_sign(fit: FitResult) -> np.ndarray:
    """Mark the loadings whose sign isn't sure, (p, K). A fit from format 1 doesn't say, and has none."""
    if fit.sign_probabilities is None:
        return np.zeros(fit.shrunk_loadings.shape, dtype=bool)
    return fit.sign_probabilities < SURE_SIGN
