"""Refuse a request that can't fit in memory, before any work is done on it."""

from __future__ import annotations

import numpy as np
import psutil

from .problem import Problem
from .solver import MEMORY
from .structure import Structure


def check(problem: Problem, structure: Structure) -> None:
    """Estimate the largest arrays of a fit."""
    hierarchy, (patterns, pattern_of_cell) = problem.hierarchy, problem.patterns
    n_cells, n_features, n_latent = problem.n_cells, problem.n_features, structure.loading_mask.shape[1]
    n_slopes, per_donor = structure.slope_mask.shape[1], np.bincount(hierarchy.donor_of_sample).astype(float)
    n_channels = np.unique(patterns, axis=1).shape[1] if problem.is_exact else 1
    needs = {
        "the factors and features": n_features * (n_latent**2 / 2 + 3 * MEMORY * n_slopes),
        "the scores": 6 * n_cells * n_latent,
        "the samples of each donor": (per_donor**2).sum() * (2 * n_features + 2 * (n_channels * n_latent) ** 2)
        + 8 * (per_donor.max() * (n_channels + 1) * n_latent) ** 2,
    }
    if problem.is_exact:
        n_groups = len(np.unique(hierarchy.sample_of_cell * len(patterns) + pattern_of_cell))
        needs["the combinations of sample and observed modalities"] = 4 * n_groups * (n_features + n_latent**2)
    else:
        needs["the cells' posteriors"] = n_cells * n_latent * (n_latent + MEMORY / 2)
        needs["the samples' weights"] = n_features * n_slopes * (5 * hierarchy.n_samples + 2 * n_slopes)
    require(
        8 * sum(needs.values()), f"This model, mostly for {max(needs, key=needs.__getitem__)},", "Use fewer of them."
    )


def require(n_bytes: float, what: str, remedy: str) -> None:
    """Raise a `MemoryError` that gives the size needed."""
    if n_bytes > (available := psutil.virtual_memory().available):
        raise MemoryError(
            f"{what} needs about {n_bytes / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB are free. {remedy}"
        )
