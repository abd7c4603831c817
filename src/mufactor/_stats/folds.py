"""Deal donors into folds."""

from __future__ import annotations

import numpy as np


def deal(unit_of_cell: np.ndarray, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Give each cell a fold, keeping the cells of a unit together and the folds about equally large."""
    sizes = np.bincount(unit_of_cell)
    order = rng.permutation(np.flatnonzero(sizes))
    order = order[np.argsort(-sizes[order], kind="stable")]
    n_folds, fold = min(n_folds, len(order)), np.zeros(len(sizes), dtype=np.intp)
    # Dealing forth and back evens out the sizes.
    rounds, places = np.divmod(np.arange(len(order)), n_folds)
    fold[order] = np.where(rounds % 2, n_folds - 1 - places, places)
    return fold[unit_of_cell]
