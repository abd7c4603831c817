"""Count the factors before a fit, from the values as they look to its Gaussian start."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._model.structure import Structure
from ..exact.covariance import WithinCovariance
from ..exact.engine import ExactEngine
from ..exact.start import Seeds
from .between import find_between
from .edge import noise_limit, split_at_edge
from .outliers import others_than
from .within import Found, gather, search_channels


class Count(NamedTuple):
    """The factors that are above the noise, besides those that the programs stand for."""

    engine: ExactEngine
    """Of the cells that count."""
    kept: np.ndarray
    """Those cells."""
    n_shared: int
    seeds: Seeds
    """Small modalities' own factors as programs, and those of donors and samples as free factors."""

    @property
    def n_factors(self) -> int:
        return self.n_shared + self.seeds.of_programs.shape[1] + self.seeds.of_free.shape[1]


def count_factors(engine: ExactEngine, structure: Structure, most: int, robust: bool) -> Count:
    """Find up to `most` factors. If `robust`, outlying cells are left out."""
    most_with_programs = most + structure.n_programs
    covariance = WithinCovariance(engine.scatter, structure)
    of_channels = search_channels(covariance, most_with_programs, robust)
    outlying = np.concatenate([channel.outlying for channel in of_channels])
    kept = others_than(outlying, np.arange(engine.problem.n_cells), engine.problem)
    if len(kept) < engine.problem.n_cells:
        engine = ExactEngine(engine.problem.take(kept))
        covariance = WithinCovariance(engine.scatter, structure)
    within = gather(covariance, [channel.loadings for channel in of_channels], most_with_programs)

    n_shared, is_unclaimed = _beside_programs(within, structure, covariance.n_free)
    n_shared = int(np.clip(n_shared - _count_linked(within, structure, covariance.n_free), 0, most))
    own = within.own[:, is_unclaimed][:, : most - n_shared]
    room = most - n_shared - own.shape[1]
    between = find_between(covariance, structure, within, room)[:, :room]
    # Within samples, these factors start as strong as noise could be.
    strength = (between**2).T @ (1 / within.noise)
    between *= np.sqrt(np.minimum((noise_limit(covariance.n_free, 0) - 1) / 2 / strength, 1))
    return Count(engine, kept, n_shared, Seeds(own, between))


def _beside_programs(within: Found, structure: Structure, n_rows: np.ndarray) -> tuple[int, np.ndarray]:
    """Give each program whose features covary one of the factors. Count the shared ones left, and mark the own."""
    n_shared = within.shared.shape[1]
    is_unclaimed = np.ones(within.own.shape[1], dtype=bool)
    for features in structure.loading_mask[:, : structure.n_programs].T:
        strong = split_at_edge(within.loadings[features], within.noise[features], n_rows[features]).strong
        if strong.size:
            nearest_own = np.abs(strong[:, 0]).argmax() - within.shared.shape[1]
            if nearest_own >= 0:
                is_unclaimed[nearest_own] = False
            else:
                n_shared -= 1
    return n_shared, is_unclaimed


def _count_linked(within: Found, structure: Structure, n_rows: np.ndarray) -> int:
    """Count the shared factors that residual links stand for: they vanish with the links' first features."""
    if not structure.n_links:
        return 0
    others = np.delete(np.arange(len(n_rows)), structure.loading_mask[:, structure.links].argmax(axis=0))
    weak = split_at_edge(within.shared[others], within.noise[others], n_rows[others]).weak
    return min(weak.shape[1], structure.n_links)
