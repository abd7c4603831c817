"""Choose a mixture's classes, by splitting and merging them wherever that raises the evidence.

All classes are tried at once. Each cell is first drawn into one class, and is then shared only among that class's
candidates, so a round costs about as much for thirty classes as for one.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._util.grouping import rows_by
from .cells import Cells, draw_classes
from .cuts import cut
from .mixture import Mixture, run

MAX_ROUNDS = 12
COINCIDENT = 0.05
"""The Bhattacharyya distance below which two classes are one: that of equal Gaussians 0.6 standard deviations apart."""
EMPTY = 2
"""The expected number of cells below which a class has none."""


class Search:
    """Holds the current mixture."""

    def __init__(self, cells: Cells, floor: float, n_starts: int, rng: np.random.Generator) -> None:
        self.cells, self.n_starts, self.rng = cells, n_starts, rng
        self.mixture = run(Mixture.of_one_class(cells, floor), cells, 20, 1e-2).mixture

    def explore(self, max_classes: int) -> None:
        """Split and merge until neither helps."""
        for _ in range(MAX_ROUNDS):
            if not (self._split(0, max_classes - self.mixture.n_classes) or self._merge(0, max_classes)):
                return
        self._merge(0, max_classes)

    def resize(self, n_classes: int) -> None:
        """Take the best splits or merges until there are this many classes."""
        while missing := n_classes - self.mixture.n_classes:
            n_changes = -(-abs(missing) // 3)
            (self._split if missing > 0 else self._merge)(n_changes, n_changes)

    def _split(self, least: int, most: int) -> bool:
        if most <= 0:
            return False
        parents, densities = np.arange(self.mixture.n_classes), self.mixture.densities(self.cells)
        classes = draw_classes(densities.probabilities(), self.rng.random(len(self.cells.values)))
        cells, residuals = self.cells.within(classes), densities.denoised(classes)
        # Some starts ignore the effects, which may be hiding a class that only some donors have.
        with_effects = residuals + self.mixture.effects[cells.levels].sum(axis=1)[cells.unit, classes]
        whole = run(self.mixture, cells, 2, families=parents)
        twins = whole.mixture.take(parents.repeat(2))
        twins, pool, gains = replace(twins, weights=twins.weights / 2), self.mixture, []
        for start in range(self.n_starts):
            children, points = 2 * classes, with_effects if start % 2 else residuals
            for rows in rows_by(classes, len(parents)):
                children[rows] += cut(points[rows], start, self.rng)
            halves = run(twins, self.cells.within(children), 1, families=np.arange(twins.n_classes)).mixture
            halves, evidence, *_ = run(halves, cells, 12, 3e-3, families=parents.repeat(2))
            pool = pool.join(halves)
            gains.append(evidence.reshape(-1, 2).sum(axis=1) - whole.evidence)
        chosen = _best(np.max(gains, axis=0), least, most)
        first = len(parents) * (1 + 2 * np.argmax(gains, axis=0)[chosen]) + 2 * chosen
        return self._adopt(pool, chosen, np.r_[first, first + 1])

    def _merge(self, least: int, most: int) -> bool:
        if not len(pairs := _closest_pairs(self.mixture)):
            return False
        families, family = np.arange(len(pairs)), np.full(self.mixture.n_classes, -1)
        family[pairs] = families[:, None]
        probabilities = self.mixture.densities(self.cells).probabilities()
        drawn = family[draw_classes(probabilities, self.rng.random(len(probabilities)))]
        # If the one class without a pair holds every cell, any merge will do.
        cells = self.cells.within(drawn if drawn.max() >= 0 else drawn + 1)
        apart = run(self.mixture.take(pairs.ravel()), cells, 2, families=families.repeat(2))
        together = run(_merged(self.mixture, pairs), cells, 4, families=families)
        chosen = _best(together.evidence - apart.evidence.reshape(-1, 2).sum(axis=1), least, most)
        return self._adopt(self.mixture.join(together.mixture), pairs[chosen], self.mixture.n_classes + chosen)

    def _adopt(self, pool: Mixture, dropped: np.ndarray, added: np.ndarray) -> bool:
        if len(added):
            kept = np.setdiff1d(np.arange(self.mixture.n_classes), dropped)
            self.mixture = run(pool.take(np.r_[kept, added]), self.cells, 15, 5e-3).mixture
        return bool(len(added))


def prune(mixture: Mixture) -> tuple[Mixture, int, int]:
    """Drop empty classes and merge those that coincide. Also count each kind."""
    sizes = mixture.counts.sum(axis=0)
    full = mixture.take(np.flatnonzero(sizes >= min(EMPTY, sizes.max())))
    pairs = _closest_pairs(full)
    pairs = pairs[_distances(full)[*pairs.T] < COINCIDENT]
    pruned = full.take(np.setdiff1d(np.arange(full.n_classes), pairs)).join(_merged(full, pairs))
    return pruned, mixture.n_classes - full.n_classes, len(pairs)


def _best(gains: np.ndarray, least: int, most: int) -> np.ndarray:
    return np.argsort(-gains, kind="stable")[: np.clip((gains > 0).sum(), least, most)]


def _distances(mixture: Mixture) -> np.ndarray:
    """Find the Bhattacharyya distance between each two classes."""
    covariances, gaps = (mixture.covariances + mixture.covariances[:, None]) / 2, mixture.means - mixture.means[:, None]
    log_determinants = np.linalg.slogdet(covariances)[1]
    own = np.diag(log_determinants)
    apart = (np.linalg.solve(covariances, gaps[..., None])[..., 0] * gaps).sum(axis=2)
    return apart / 8 + log_determinants / 2 - (own + own[:, None]) / 4


def _closest_pairs(mixture: Mixture) -> np.ndarray:
    """Pair the classes up, the closest first, (pairs, 2)."""
    candidates, pairs = np.transpose(np.triu_indices(mixture.n_classes, 1)), list[int]()
    for pair in candidates[np.argsort(_distances(mixture)[*candidates.T])].tolist():
        if not set(pair) & set(pairs):
            pairs += pair
    return np.array(pairs, dtype=np.intp).reshape(-1, 2)


def _merged(mixture: Mixture, pairs: np.ndarray) -> Mixture:
    """Start a class for each pair, from its larger one."""
    larger = pairs[np.arange(len(pairs)), mixture.weights[pairs].argmax(axis=1)]
    totals = {"weights": mixture.weights[pairs].sum(axis=1), "counts": mixture.counts[:, pairs].sum(axis=2)}
    return replace(mixture.take(larger), **totals)
