"""Permutation tests in which a donor's units always move together.

A difference between donors is tested by exchanging donors. Any other is tested by reversing each donor's own
contrast, which for pairs is to swap the two labels. What moves is the tested direction after the other terms have
been projected out, so the test is exact without such terms, and approximate with them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations, product

import numpy as np
from scipy import linalg

from .._util.grouping import sum_by, tiles
from .regression import UnitModel

TIE = 1e-9


def permutation_test(
    model: UnitModel, weights: np.ndarray, responses: np.ndarray, *, between: bool, n_permutations: int, seed: int
) -> tuple[float, float]:
    """Find the p-value for all responses together, and the smallest that any responses could have given.

    All arrangements are used if there are at most `n_permutations`.
    """
    tested, rng = model.directions(weights), np.random.default_rng(seed)
    others = model.basis @ linalg.null_space(tested.T @ model.basis)
    whitened = model.whiten(responses)
    columns = np.hstack([tested, others, whitened - others @ (others.T @ whitened)])
    q, rank = len(weights), model.rank
    if between:
        of_donors = sum_by(model.donor, columns, len(model.sizes)) / np.sqrt(model.sizes)[:, None]
        batches = _exchanged(of_donors[:, :q], of_donors, n_permutations, rng)
    else:
        parts = sum_by(model.donor, tested[:, :, None] * columns[:, None, :], len(model.sizes))
        batches = _reversed(parts[np.einsum("jss->j", parts[:, :, :q]) > TIE], n_permutations, rng)
    squares = np.concatenate([(batch**2).sum(axis=1) for batch in batches])
    overlap, lost, score = (part.sum(axis=1) for part in np.split(squares, [q, rank], axis=1))
    statistic = score / np.maximum(np.sqrt(q * overlap[0]) - lost, TIE)
    return float((statistic >= statistic[0] * (1 - TIE)).mean()), float((overlap >= overlap[0] * (1 - TIE)).mean())


def _exchanged(tested: np.ndarray, columns: np.ndarray, limit: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the columns' products with the tested rows in other orders, the observed one first."""
    _, first, labels, counts = np.unique(
        tested.round(9) + 0.0, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    rows, labels = tested[first], labels.ravel()
    yield (tested.T @ columns)[None]
    if math.lgamma(len(labels) + 1) - sum(math.lgamma(count + 1) for count in counts) <= math.log(limit + 1):
        orders = np.array([np.argsort(places) for places in _placements(tuple(range(len(labels))), counts.tolist())])
        arranged = np.sort(labels)[orders]
        yield rows[arranged[(arranged != labels).any(axis=1)]].mT @ columns
        return
    for batch in tiles(limit, tested.size):
        yield rows[rng.permuted(np.tile(labels, (len(np.r_[batch]), 1)), axis=1)].mT @ columns


def _placements(free: tuple[int, ...], counts: list[int]) -> Iterator[tuple[int, ...]]:
    """List every way to give each label its count of the free places."""
    if len(counts) == 1:
        yield free
        return
    for chosen in combinations(free, counts[0]):
        rest = tuple(place for place in free if place not in chosen)
        yield from (chosen + others for others in _placements(rest, counts[1:]))


def _reversed(parts: np.ndarray, limit: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield sums of the donors' parts with other signs, the observed one first. Reversing all changes nothing."""
    yield parts.sum(axis=0)[None]
    if 2 ** (len(parts) - 1) <= limit + 1:
        signs = np.array(list(product([1], *[[1, -1]] * (len(parts) - 1))))
        yield np.tensordot(signs[1:], parts, axes=1)
        return
    for batch in tiles(limit, len(parts)):
        yield np.tensordot(rng.choice([-1.0, 1.0], (len(np.r_[batch]), len(parts))), parts, axes=1)
