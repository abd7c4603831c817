"""The one way to keep a costly step to a budget of cells."""

from __future__ import annotations

import numpy as np


def budget(n_features: int, entries: int, fewest: int, most: int) -> int:
    """Count the cells that hold about this many entries, within limits."""
    return int(np.clip(entries // n_features, fewest, most))


def pick(pool: np.ndarray, size: int, rng: np.random.Generator | None, strata: np.ndarray | None = None) -> np.ndarray:
    """Choose up to `size` of the rows in `pool`, and keep their order.

    With `rng` they are drawn at random, as equally from the `strata` of all rows as their sizes allow.
    Without it they are evenly spaced.
    """
    if len(pool) <= size:
        return pool
    if rng is None:
        return pool[np.linspace(0, len(pool) - 1, size).astype(np.intp)]
    order = rng.permutation(len(pool))
    if strata is not None:
        order = order[np.argsort(_turns(strata[pool][order]), kind="stable")]
    return pool[np.sort(order[:size])]


def shuffled(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Order the rows of `values`, (cells, columns), at random. The first n are then a sample of n.

    Unlike `pick`, it chooses the same cells whatever order they came in.
    """
    by_value = np.argsort(values.sum(axis=1), kind="stable")
    return by_value[rng.permutation(len(values))]


def _turns(strata: np.ndarray) -> np.ndarray:
    """Count the earlier rows of each row's stratum."""
    order = np.argsort(strata, kind="stable")
    turns = np.empty(len(strata), dtype=np.intp)
    turns[order] = np.arange(len(strata)) - np.searchsorted(strata[order], strata[order])
    return turns


def top_up(chosen: np.ndarray, observed: np.ndarray, size: int, rng: np.random.Generator | None) -> np.ndarray:
    """Add cells until each modality, a column of `observed`, has `size` or all of its own. The rarest goes first."""
    for has_modality in sorted(observed.T, key=np.count_nonzero):
        others = np.setdiff1d(np.flatnonzero(has_modality), chosen, assume_unique=True)
        n_missing = max(size - int(has_modality[chosen].sum()), 0)
        chosen = np.union1d(chosen, pick(others, n_missing, rng))
    return chosen
