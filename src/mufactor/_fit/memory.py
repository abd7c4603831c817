"""How much memory a fit needs."""

from __future__ import annotations

import numpy as np

from .._model.problem import Problem
from .._model.structure import Structure
from .._util.grouping import cross
from .._util.memory import require_memory
from .anderson import MEMORY, MEMORY_BYTES
from .variational.engine import covariances_fit
from .variational.start import has_bins

LIVE_STATES = 6
"""Besides those that are remembered: the accepted one, a trial, what a pass makes of each, and their pieces."""


def check_memory(problem: Problem, structure: Structure, *, lean: bool) -> None:
    """Estimate the largest arrays of a fit, in numbers of eight bytes."""
    hierarchy = problem.hierarchy
    patterns, pattern_of_cell = problem.patterns
    n_features = problem.n_features
    n_latent = structure.loading_mask.shape[1]
    n_slopes = structure.slope_mask.shape[1]
    per_donor = np.bincount(hierarchy.donor_of_sample).astype(float)
    n_channels = np.unique(patterns, axis=1).shape[1] if problem.is_exact else 1
    needs = {
        "the factors and features": n_features * (n_latent**2 / 2 + 3 * MEMORY * n_slopes),
        "the scores": 6 * problem.n_cells * n_latent,
        "the samples of each donor": (per_donor**2).sum() * (2 * n_features + 2 * (n_channels * n_latent) ** 2)
        + 8 * (per_donor.max() * (n_channels + 1) * n_latent) ** 2,
    }
    if problem.is_exact:
        n_groups = len(cross(hierarchy.sample_of_cell, pattern_of_cell).first_row)
        needs["the combinations of sample and observed modalities"] = 4 * n_groups * (n_features + n_latent**2)
    else:
        needs["the cells' posteriors"] = _cell_posteriors(problem, structure.n_varying, lean)
        needs["the samples' weights"] = n_features * hierarchy.n_samples * (2 * MEMORY + 5 * LIVE_STATES)
        needs["the features' regressions"] = 3 * n_features * n_slopes**2
    largest = max(needs, key=needs.__getitem__)
    require_memory(8 * sum(needs.values()), f"This model, mostly for {largest},", "Use fewer of them.")


def _cell_posteriors(problem: Problem, n_varying: int, lean: bool) -> float:
    """Count the variational states and the final covariances, which are in single precision."""
    state = problem.n_cells * n_varying * (2 if has_bins(problem, n_varying) else 1 + n_varying) / 2
    remembered = min(MEMORY * state, MEMORY_BYTES / 8)
    is_kept = covariances_fit(problem, n_varying) or not lean
    return LIVE_STATES * state + remembered + is_kept * problem.n_cells * n_varying**2 / 4
