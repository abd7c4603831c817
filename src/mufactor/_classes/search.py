"""Choose a mixture's classes, by splitting and merging them wherever that raises the evidence.

All classes are tried at once. Each cell is first drawn into one class, and is then shared only among that class's
candidates, so a round costs about as much for thirty classes as for one.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from .._util.grouping import rows_by
from .cells import Cells
from .cuts import cut
from .densities import Densities, draw_classes
from .em import run
from .mixture import Mixture

MAX_ROUNDS = 12
COINCIDENT = 0.05
"""The Bhattacharyya distance below which two classes are one: that of equal Gaussians 0.6 standard deviations apart."""
EMPTY = 2
"""The expected number of cells below which a class has none."""


class Search:
    """Holds the current mixture."""

    def __init__(self, cells: Cells, floor: float, n_starts: int, rng: np.random.Generator) -> None:
        self.cells = cells
        self.n_starts = n_starts
        self.rng = rng
        self.mixture = run(Mixture.of_one_class(cells, floor), cells, n_steps=20, tol=1e-2).mixture

    def explore(self, max_classes: int) -> None:
        """Split and merge until neither helps."""
        for _ in range(MAX_ROUNDS):
            changed = self._split(fewest=0, most=max_classes - self.mixture.n_classes)
            if not changed:
                changed = self._merge(fewest=0, most=max_classes)
            if not changed:
                return
        self._merge(fewest=0, most=max_classes)

    def resize(self, n_classes: int) -> None:
        """Take the best splits or merges until there are this many classes, a third of the way at a time."""
        while self.mixture.n_classes != n_classes:
            n_changes = math.ceil(abs(n_classes - self.mixture.n_classes) / 3)
            if self.mixture.n_classes < n_classes:
                self._split(fewest=n_changes, most=n_changes)
            else:
                self._merge(fewest=n_changes, most=n_changes)

    def _split(self, fewest: int, most: int) -> bool:
        """Split the classes that gain by it, within limits on their number. Say whether any did."""
        if most <= 0:
            return False
        n_parents = self.mixture.n_classes
        parents = np.arange(n_parents)
        densities = self.mixture.densities(self.cells)
        parent_of_cell = self._draw_classes(densities)
        cells = self.cells.within(parent_of_cell)
        residuals = densities.denoised(parent_of_cell)
        # Some starts ignore the effects, which may be hiding a class that only some donors have.
        unit_effects = self.mixture.effects[cells.levels].sum(axis=1)
        with_effects = residuals + unit_effects[cells.unit, parent_of_cell]

        whole = run(self.mixture, cells, n_steps=2, families=parents)
        twins = whole.mixture.take(parents.repeat(2))
        twins = replace(twins, weights=twins.weights / 2)
        pool = self.mixture
        gains = np.empty((self.n_starts, n_parents))
        for start in range(self.n_starts):
            points = with_effects if start % 2 else residuals
            child_of_cell = 2 * parent_of_cell
            for rows in rows_by(parent_of_cell, n_parents):
                child_of_cell[rows] += cut(points[rows], start, self.rng)
            # One step fits each twin to its side of the cut. After that the two compete for their parent's cells.
            sides = run(twins, self.cells.within(child_of_cell), n_steps=1, families=np.arange(twins.n_classes))
            halves = run(sides.mixture, cells, n_steps=12, tol=3e-3, families=parents.repeat(2))
            pool = pool.join(halves.mixture)
            gains[start] = _sum_pairs(halves.evidence) - whole.evidence

        chosen = _best(gains.max(axis=0), fewest, most)
        best_start = gains.argmax(axis=0)[chosen]
        # The pool holds the parents, and then each start's two children of each.
        first_child = n_parents + 2 * (best_start * n_parents + chosen)
        return self._adopt(pool, dropped=chosen, added=np.concatenate([first_child, first_child + 1]))

    def _merge(self, fewest: int, most: int) -> bool:
        """Merge the pairs of classes that gain by it, within limits on their number. Say whether any did."""
        pairs = _closest_pairs(self.mixture)
        if not len(pairs):
            return False
        families = np.arange(len(pairs))
        family_of_class = np.full(self.mixture.n_classes, -1)
        family_of_class[pairs] = families[:, None]
        family_of_cell = family_of_class[self._draw_classes(self.mixture.densities(self.cells))]
        if (family_of_cell < 0).all():
            # The one class without a pair holds every cell, so any merge will do.
            family_of_cell[:] = 0
        cells = self.cells.within(family_of_cell)

        apart = run(self.mixture.take(pairs.ravel()), cells, n_steps=2, families=families.repeat(2))
        together = run(_merged(self.mixture, pairs), cells, n_steps=4, families=families)
        chosen = _best(together.evidence - _sum_pairs(apart.evidence), fewest, most)
        pool = self.mixture.join(together.mixture)
        return self._adopt(pool, dropped=pairs[chosen], added=self.mixture.n_classes + chosen)

    def _draw_classes(self, densities: Densities) -> np.ndarray:
        return draw_classes(densities.probabilities(), self.rng.random(self.cells.n_cells))

    def _adopt(self, pool: Mixture, dropped: np.ndarray, added: np.ndarray) -> bool:
        """Exchange some classes for others from `pool`, which starts with the current ones. Say whether any changed."""
        if not len(added):
            return False
        kept = np.setdiff1d(np.arange(self.mixture.n_classes), dropped)
        start = pool.take(np.concatenate([kept, added]))
        self.mixture = run(start, self.cells, n_steps=15, tol=5e-3).mixture
        return True


def prune(mixture: Mixture) -> tuple[Mixture, int, int]:
    """Drop empty classes and merge those that coincide. Also count each kind."""
    sizes = mixture.counts.sum(axis=0)
    # The largest class always stays.
    occupied = mixture.take(np.flatnonzero(sizes >= min(EMPTY, sizes.max())))
    n_empty = mixture.n_classes - occupied.n_classes

    pairs = _closest_pairs(occupied)
    coincident = pairs[_distances(occupied)[pairs[:, 0], pairs[:, 1]] < COINCIDENT]
    distinct = occupied.take(np.setdiff1d(np.arange(occupied.n_classes), coincident))
    return distinct.join(_merged(occupied, coincident)), n_empty, len(coincident)


def _best(gains: np.ndarray, fewest: int, most: int) -> np.ndarray:
    """Choose the changes with a positive gain, the best first, within limits on their number."""
    n_chosen = np.clip((gains > 0).sum(), fewest, most)
    return np.argsort(-gains, kind="stable")[:n_chosen]


def _sum_pairs(evidence: np.ndarray) -> np.ndarray:
    return evidence.reshape(-1, 2).sum(axis=1)


def _distances(mixture: Mixture) -> np.ndarray:
    """Find the Bhattacharyya distance between each two classes, (C, C)."""
    pooled = (mixture.covariances + mixture.covariances[:, None]) / 2
    gaps = mixture.means - mixture.means[:, None]
    squared_distances = (np.linalg.solve(pooled, gaps[..., None])[..., 0] * gaps).sum(axis=2)
    pair_log_determinants = np.linalg.slogdet(pooled).logabsdet
    log_determinants = np.diag(pair_log_determinants)
    return squared_distances / 8 + pair_log_determinants / 2 - (log_determinants + log_determinants[:, None]) / 4


def _closest_pairs(mixture: Mixture) -> np.ndarray:
    """Pair the classes up, the closest first, (pairs, 2). No class is in two pairs."""
    firsts, seconds = np.triu_indices(mixture.n_classes, 1)
    closest_first = np.argsort(_distances(mixture)[firsts, seconds])
    paired: list[int] = []
    for first, second in zip(firsts[closest_first].tolist(), seconds[closest_first].tolist(), strict=True):
        if first not in paired and second not in paired:
            paired += [first, second]
    return np.array(paired, dtype=np.intp).reshape(-1, 2)


def _merged(mixture: Mixture, pairs: np.ndarray) -> Mixture:
    """Start a class for each pair, from its larger one."""
    pair_weights = mixture.weights[pairs]
    larger = pairs[np.arange(len(pairs)), pair_weights.argmax(axis=1)]
    return replace(mixture.take(larger), weights=pair_weights.sum(axis=1), counts=mixture.counts[:, pairs].sum(axis=2))
