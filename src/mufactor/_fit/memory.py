"""How much memory a fit needs."""

from __future__ import annotations

import numpy as np

from .._model.problem import Problem
from .._model.structure import Structure
from .._util.grouping import cross
from .._util.memory import require_memory
from .anderson import MEMORY


def check_memory(problem: Problem, structure: Structure) -> None:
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
        n_groups = len(cross(hierarchy.sample_of_cell, pattern_of_cell).first_row)
        needs["the combinations of sample and observed modalities"] = 4 * n_groups * (n_features + n_latent**2)
    else:
        needs["the cells' posteriors"] = n_cells * n_latent * (n_latent + MEMORY / 2)
        needs["the samples' weights"] = n_features * n_slopes * (5 * hierarchy.n_samples + 2 * n_slopes)
    require_memory(
        8 * sum(needs.values()), f"This model, mostly for {max(needs, key=needs.__getitem__)},", "Use fewer of them."
    )
