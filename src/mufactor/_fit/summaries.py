"""What either engine hands to the parameter update."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._model.families import Slopes
from .._posterior.donors import DonorPosterior


class WithinSums(NamedTuple):
    """One modality's weighted cross-products around the samples' means, with regressors `d = (x, z)`."""

    gram: np.ndarray
    """Packed `E Σ w d d'`, for each feature, or once for all if `gram_scale` tells the features apart."""
    gram_scale: np.ndarray | None
    cross: np.ndarray
    """`E Σ w d y`, (c + L, features)."""
    tilt: np.ndarray | None = None
    """Each feature's weighted mean of d less the plain mean, over all samples: (features, c + L)."""


class Summaries(NamedTuple):
    """Expectations under the posterior at one set of parameters."""

    objective: float
    donors: DonorPosterior
    within: list[WithinSums]
    cell_moments: np.ndarray
    """`E Σ (x, ζ)(x, ζ)'` over all cells."""
    slopes: Slopes
    """Of the dispersions, from the sums within samples."""
    slopes_of_means: Slopes = Slopes()
    """What the samples' means add to those, where `slopes` leave them out."""
    extremes: np.ndarray | None = None
    """The regressors of the most extreme cells, (cells, c + L), which show how far a step of the slopes moves η."""
