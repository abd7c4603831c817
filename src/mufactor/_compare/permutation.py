"""Permutation tests in which a donor's units always move together.

A difference between donors is tested by exchanging donors. Any other is tested by reversing each donor's own
contrast, which for pairs is to swap the two labels. What moves is the tested direction after the other terms have
been projected out, so the test is exact without such terms, and approximate with them.

Shapes: q tested directions, J donors, and c columns: the tested directions, the other terms', then the responses.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
from scipy import linalg

from .._util.grouping import cross, sum_by, tiles
from .regression import UnitModel

TIE = 1e-9
DECIMALS = 9
"""Donors whose tested rows agree to this many places have the same label."""


def permutation_test(
    model: UnitModel, combinations: np.ndarray, responses: np.ndarray, *, between: bool, n_permutations: int, seed: int
) -> tuple[float, float]:
    """Find the p-value for all responses together, and the smallest that any responses could have given.

    All arrangements are used if there are at most `n_permutations`.
    """
    rng = np.random.default_rng(seed)
    n_tested = len(combinations)
    tested = model.directions(combinations)
    others = model.basis @ linalg.null_space(tested.T @ model.basis)
    whitened = model.whiten(responses)
    adjusted = whitened - others @ (others.T @ whitened)
    columns = np.hstack([tested, others, adjusted])

    if between:
        of_donors = sum_by(model.donor, columns, model.n_donors) / np.sqrt(model.units_per_donor)[:, None]
        batches = _exchanged(of_donors[:, :n_tested], of_donors, n_permutations, rng)
    else:
        products = sum_by(model.donor, tested[:, :, None] * columns[:, None, :], model.n_donors)
        has_contrast = np.einsum("jss->j", products[:, :, :n_tested]) > TIE
        batches = _reversed(products[has_contrast], n_permutations, rng)

    # How much of each moved direction lies along the tested one, the other terms and the responses.
    squares = np.concatenate([(batch**2).sum(axis=1) for batch in batches])
    along_tested = squares[:, :n_tested].sum(axis=1)
    along_others = squares[:, n_tested : model.rank].sum(axis=1)
    along_responses = squares[:, model.rank :].sum(axis=1)
    # What a moved direction shares with the other terms is lost to the test, so only the rest of its length counts.
    squared_length = np.sqrt(n_tested * along_tested[0])
    statistic = along_responses / np.maximum(squared_length - along_others, TIE)
    return _share_as_large(statistic), _share_as_large(along_tested)


def _share_as_large(values: np.ndarray) -> float:
    """Find the share of the arrangements that reach the first, which is the observed one."""
    return float((values >= values[0] * (1 - TIE)).mean())


def _exchanged(tested: np.ndarray, columns: np.ndarray, limit: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the products of the `tested` rows, (J, q), in other orders, with the `columns`, (J, c).

    Each batch is (arrangements, q, c), and the observed one comes first.
    """
    yield (tested.T @ columns)[None]
    # Adding zero turns -0.0 into 0.0.
    labels = cross(*(tested.round(DECIMALS) + 0.0).T)
    row_of_label = tested[labels.first_row]
    counts = labels.sizes.tolist()
    log_n_arrangements = math.lgamma(len(tested) + 1) - sum(math.lgamma(count + 1) for count in counts)
    if log_n_arrangements <= math.log(limit + 1):
        placements = np.array(list(_placements(tuple(range(len(tested))), counts)))
        arrangements = np.sort(labels.of_row)[np.argsort(placements, axis=1)]
        is_new = (arrangements != labels.of_row).any(axis=1)
        yield row_of_label[arrangements[is_new]].mT @ columns
        return
    for batch in tiles(limit, tested.size):
        copies = np.tile(labels.of_row, (batch.stop - batch.start, 1))
        yield row_of_label[rng.permuted(copies, axis=1)].mT @ columns


def _placements(free: tuple[int, ...], counts: list[int]) -> Iterator[tuple[int, ...]]:
    """List every way to give each label its count of the free places: the first label's places, then the second's."""
    if len(counts) == 1:
        yield free
        return
    for chosen in itertools.combinations(free, counts[0]):
        rest = tuple(place for place in free if place not in chosen)
        for of_other_labels in _placements(rest, counts[1:]):
            yield chosen + of_other_labels


def _reversed(products: np.ndarray, limit: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield sums of the donors' `products`, (J, q, c), with other signs.

    Each batch is (arrangements, q, c), and the observed one comes first.
    """
    yield products.sum(axis=0)[None]
    n_donors = len(products)
    # Reversing all changes nothing, so the first donor can keep its sign.
    if 2 ** (n_donors - 1) <= limit + 1:
        signs = np.array([(1, *of_others) for of_others in itertools.product([1, -1], repeat=n_donors - 1)])
        yield np.tensordot(signs[1:], products, axes=1)
        return
    for batch in tiles(limit, n_donors):
        signs = rng.choice([-1.0, 1.0], (batch.stop - batch.start, n_donors))
        yield np.tensordot(signs, products, axes=1)
