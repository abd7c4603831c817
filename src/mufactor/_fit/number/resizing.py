"""The same model with other numbers of factors."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..._model.structure import Structure


def resized(base: Structure, n_free: int, of_own: np.ndarray | None = None) -> Structure:
    """Give a model so many free factors, and after its programs others with the features `of_own` (p, any)."""
    n_design = len(base.latent_columns)
    before, _, after = np.split(base.slope_mask, [n_design + base.n_programs, n_design + base.n_factors], axis=1)
    of_own = before[:, :0] if of_own is None else of_own
    mask = np.hstack([before, of_own, np.ones((len(before), n_free), dtype=bool), after])
    return replace(base, n_programs=base.n_programs + of_own.shape[1], n_free=n_free, slope_mask=mask)
