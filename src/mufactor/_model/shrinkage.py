"""Empirical Bayes for many estimates of which most may be zero, as in the adaptive shrinkage of Stephens (2017).

Each column has its own prior: a mixture of zero and of centred normals, with weights learnt from that column.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

N_NORMALS = 6
NARROWEST = 0.5
"""The narrowest normal's variance, over the typical sampling variance."""
N_STEPS = 20
PSEUDO_COUNTS = np.array([1] + [0.1] * N_NORMALS, np.float32)[:, None]
"""Of each component, and their first weights. Zero is favoured, as the data can't tell it from a narrow normal."""


class Shrunk(NamedTuple):
    """Posterior summaries, in the shape of the estimates."""

    mean: np.ndarray
    sign_probability: np.ndarray
    """That the true value isn't zero, and has the sign of the estimate."""


def shrink(estimates: np.ndarray, variances: np.ndarray, is_free: np.ndarray) -> Shrunk:
    """Shrink estimates (n, K) with these sampling variances. Those that aren't free are zero."""
    # Arrays are (columns, components, n), which makes each step two batched products.
    squares = np.array(estimates.T[:, None] ** 2, np.float32, order="C")
    noise = np.array(variances.T[:, None], np.float32, order="C")
    counted = np.array(is_free.T[:, None], np.float32, order="C")
    prior = _prior_variances(estimates, variances)[:, :, None].astype(np.float32)

    precision = 1 / (prior + noise)
    exponents = squares * precision
    exponents -= exponents[:, -1:].copy()
    likelihood = np.exp(np.float32(-0.5) * np.minimum(exponents, 100)) * np.sqrt(precision * noise)
    weights = np.broadcast_to(PSEUDO_COUNTS, prior.shape)
    for _ in range(N_STEPS):
        weights = weights * (likelihood @ (counted / (weights.mT @ likelihood)).mT) + PSEUDO_COUNTS
    likelihood *= weights
    responsibility = (likelihood / likelihood.sum(axis=1, keepdims=True))[:, 1:]

    # Under one normal, the posterior has the mean `kept × estimate` and the variance `kept × noise`.
    kept = (prior * precision)[:, 1:]
    mean_kept = np.einsum("kjn,kjn->nk", responsibility, kept).astype(float)
    chances = special.ndtr(np.sqrt(kept * (squares / noise)))
    return Shrunk(
        mean=mean_kept * estimates,
        sign_probability=np.minimum(np.einsum("kjn,kjn->nk", responsibility, chances), 1).astype(float) * is_free,
    )


def _prior_variances(estimates: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Span each column's range, from below its noise to its largest estimate: (K, components)."""
    narrowest = NARROWEST / (1 / variances).mean(axis=0)
    widest = np.maximum(2 * (estimates**2 - variances).max(axis=0), 16 * narrowest)
    return np.column_stack([np.zeros_like(widest), np.geomspace(narrowest, widest, N_NORMALS, axis=1)])
