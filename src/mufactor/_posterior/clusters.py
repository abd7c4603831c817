"""Clusters of samples that random effects tie together, such as those of one donor. Clusters are independent.

A *pair* is two samples of one cluster, or a sample with itself.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._model.problem import Problem
from .._util import linalg

BATCH_ENTRIES = 2**16
"""About how many entries the matrices of one batch hold."""


class Batch(NamedTuple):
    """B clusters of n samples each, which are solved together."""

    samples: np.ndarray
    """(B, n)."""
    pairs: np.ndarray
    """(B, pairs of each), in the order of a packed triangle."""
    kernels: np.ndarray
    """The correlation between the samples' effects at each level, (levels, B, n, n)."""


class Clusters:
    """The batches, and a numbering of the pairs. A batch's matrices have `pair_size` entries for each pair."""

    def __init__(self, problem: Problem, pair_size: int) -> None:
        cluster_of_sample = problem.hierarchy.cluster_of_sample
        in_order = np.argsort(cluster_of_sample, kind="stable")
        sizes = np.bincount(cluster_of_sample)
        pair_counts = sizes * (sizes + 1) // 2
        first_sample = np.cumsum(sizes) - sizes
        first_pair = np.cumsum(pair_counts) - pair_counts

        self.batches: list[Batch] = []
        self.first = np.empty(pair_counts.sum(), dtype=np.intp)
        """Each pair's first sample."""
        self.second = np.empty_like(self.first)
        for size in np.unique(sizes).tolist():
            alike = np.flatnonzero(sizes == size)
            rows, columns = linalg.triangle(size)
            n_batches = min(1 + len(alike) * size**2 * pair_size // BATCH_ENTRIES, len(alike))
            for clusters in np.array_split(alike, n_batches):
                samples = in_order[first_sample[clusters, None] + np.arange(size)]
                pairs = first_pair[clusters, None] + np.arange(len(rows))
                self.first[pairs] = samples[:, rows]
                self.second[pairs] = samples[:, columns]
                self.batches.append(Batch(samples, pairs, _kernels(problem, samples)))


def _kernels(problem: Problem, samples: np.ndarray) -> np.ndarray:
    levels = problem.hierarchy.levels
    kernels = np.empty((len(levels), *samples.shape, samples.shape[1]))
    for index, level in enumerate(levels):
        kernels[index] = level.kernel(samples)
    if problem.known is not None:
        # Effects that an earlier fit has seen are held fixed, by giving them no prior variance.
        kernels[problem.known.is_known[:, samples]] = 0
    return kernels
