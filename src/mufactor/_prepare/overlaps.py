"""Features that repeat another in the cells that have both, though their gaps differ.

Sketches of whole features can't show those, so each such pair is correlated in a sample of the cells.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._data.inputs import Aligned
from .._data.moments import dense_rows
from .._data.normalisation import DASK_CELLS
from .._util.grouping import tiles
from .._util.subsample import pick
from .twins import FEWEST_CELLS, unit_ranks

SAMPLED_CELLS = 256
MOST_PAIRS = 2**25
"""No more are searched. Among so many features, a pair weighs too little to take a factor."""
VALUE_CORRELATION = 0.99995
RANK_CORRELATION = 0.999


class Columns(NamedTuple):
    """Some features of one modality. Arrays are (features,)."""

    aligned: Aligned
    columns: np.ndarray
    places: np.ndarray
    """Among the features of all modalities."""
    has_gaps: np.ndarray

    def take(self, features: np.ndarray) -> Columns:
        return Columns(self.aligned, self.columns[features], self.places[features], self.has_gaps[features])


class Link(NamedTuple):
    """Where both are measured, the `second` feature is `shift + slope * first`."""

    first: int
    second: int
    slope: float
    shift: float
    n_shared: float
    """About how many cells have both."""

    def reversed(self) -> Link:
        return Link(self.second, self.first, 1 / self.slope, -self.shift / self.slope, self.n_shared)


def find_links(modality_pairs: list[tuple[Columns, Columns]]) -> list[Link]:
    """Search each pair of modalities, which may be one modality twice."""
    searches = [search for left, right in modality_pairs for search in _with_other_gaps(left, right)]
    if sum(len(left.places) * len(right.places) for left, right in searches) > MOST_PAIRS:
        return []
    return [link for left, right in searches if len(left.places) and len(right.places) for link in _links(left, right)]


def _with_other_gaps(left: Columns, right: Columns) -> Iterator[tuple[Columns, Columns]]:
    """Leave out the pairs of features that the same cells have."""
    if not np.array_equal(left.aligned.rows >= 0, right.aligned.rows >= 0):
        yield left, right
        return
    yield left.take(left.has_gaps), right
    if left is not right:
        yield left.take(~left.has_gaps), right.take(right.has_gaps)


def _links(left: Columns, right: Columns) -> Iterator[Link]:
    shared = np.flatnonzero((left.aligned.rows >= 0) & (right.aligned.rows >= 0))
    if len(shared) < FEWEST_CELLS:
        return
    sources = [side.aligned.source(side.columns) for side in (left, right)]
    cells = pick(shared[:DASK_CELLS] if any(source.is_dask for source in sources) else shared, SAMPLED_CELLS, rng=None)
    left_values, right_values = (dense_rows(source, cells) for source in sources)
    others = _standardised(right_values)
    for tile in tiles(len(left.places), len(right.places)):
        is_close = _are_correlated(_standardised(left_values[:, tile]), others)
        is_close &= left.places[tile, None] != right.places
        for row in np.flatnonzero(is_close.any(axis=1)):
            partners = np.flatnonzero(is_close[row])
            values = left_values[:, tile][:, row]
            for partner in partners[_have_same_ranks(values, right_values[:, partners])]:
                slope, shift, n_both = _line(values, right_values[:, partner])
                n_shared = n_both / len(cells) * len(shared)
                yield Link(left.places[tile][row], right.places[partner], slope, shift, n_shared)


class _Standardised(NamedTuple):
    """Some cells' values, (cells, features)."""

    values: np.ndarray
    """With zeros for gaps, and for features that too few cells have."""
    is_measured: np.ndarray
    """(cells, 1) if there are no gaps."""


def _standardised(values: np.ndarray) -> _Standardised:
    is_measured = ~np.isnan(values)
    filled = np.where(is_measured, values, 0)
    centred = (filled - filled.sum(axis=0) / np.maximum(is_measured.sum(axis=0), 1)) * is_measured
    n_detected = np.count_nonzero(values > np.fmin.reduce(values, axis=0), axis=0)
    centred *= (n_detected >= FEWEST_CELLS - 1) / np.maximum(np.linalg.norm(centred, axis=0), 1e-300)
    if is_measured.all():
        is_measured = is_measured[:, :1]
    return _Standardised(centred.astype(np.float32), is_measured.astype(np.float32))


def _are_correlated(left: _Standardised, right: _Standardised) -> np.ndarray:
    """Correlate each pair over the cells that have both, (left features, right features)."""
    n_both = left.is_measured.T @ right.is_measured
    weights = (n_both >= FEWEST_CELLS) / np.maximum(n_both, 1)
    left_sums = left.values.T @ right.is_measured
    right_sums = left.is_measured.T @ right.values
    left_squares = left.values.T**2 @ right.is_measured - weights * left_sums**2
    right_squares = left.is_measured.T @ right.values**2 - weights * right_sums**2
    products = left.values.T @ right.values - weights * left_sums * right_sums
    # The small number is above what rounding leaves of a feature that is constant there.
    return (products**2 > np.maximum(VALUE_CORRELATION**2 * left_squares * right_squares, 1e-8)) & (weights > 0)


def _have_same_ranks(values: np.ndarray, partners: np.ndarray) -> np.ndarray:
    """Compare one feature with some others, (cells, partners). A few values that aren't tied can agree by chance."""
    is_gap = np.isnan(values[:, None] + partners)
    own = np.where(is_gap, np.nan, values[:, None])
    correlations = (unit_ranks(own) * unit_ranks(np.where(is_gap, np.nan, partners))).sum(axis=0)
    n_untied = np.count_nonzero(np.abs(own - np.nanmedian(own, axis=0)) > 0, axis=0)
    return (np.abs(correlations) > RANK_CORRELATION) & (n_untied >= FEWEST_CELLS)


def _line(first: np.ndarray, second: np.ndarray) -> tuple[float, float, int]:
    """Give the slope and shift that turn `first` into `second`, and the number of cells that have both."""
    has_both = ~np.isnan(first + second)
    first = first[has_both]
    second = second[has_both]
    slope = np.sign((first - first.mean()) @ second) * second.std() / first.std()
    return slope, second.mean() - slope * first.mean(), len(first)


def choose_twins(links: list[Link], n_values: np.ndarray) -> list[Link]:
    """Keep one link for each twin, from the best measured feature that it repeats and that is no twin itself."""
    rank = np.argsort(np.argsort(-n_values, kind="stable"))
    downward = [link if rank[link.first] < rank[link.second] else link.reversed() for link in links]
    of_twin: dict[int, Link] = {}
    for link in sorted(downward, key=lambda link: rank[link.first]):
        if link.first not in of_twin:
            of_twin.setdefault(link.second, link)
    return list(of_twin.values())
