"""Features that repeat another, up to units and rounding.

Fitted side by side, such a pair would get a factor of its own and no noise. So only one is fitted, and each
of its twins is given its results, in the twin's own units.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.stats import rankdata

from .._data.moments import SKETCH_WIDTH
from .features import Features

FEWEST_CELLS = 10
"""In fewer, features can agree by chance."""
VALUE_DISTANCE = 0.03
"""Between the sketches of two twins' values. It stands for a correlation of about 0.99995."""
RANK_DISTANCE = 0.15
"""Between the sketches of their ranks, for a correlation of about 0.999."""
SEARCHED_COORDINATES = 3
RANKED_CELLS = 512


class Twins(NamedTuple):
    """Each twin's values are `shift + slope * original`, and likewise its η. Arrays are (twins,)."""

    inputs: np.ndarray
    """Their places among all input features."""
    originals: np.ndarray
    """The places of the features that they repeat, among the fitted ones."""
    slope: np.ndarray
    shift: np.ndarray
    eta_slope: np.ndarray
    eta_shift: np.ndarray

    @classmethod
    def none(cls) -> Twins:
        return cls(np.arange(0), np.arange(0), np.zeros(0), np.zeros(0), np.zeros(0), np.zeros(0))


@dataclass(frozen=True)
class Reported:
    """The features that have results, in the input's order: the twins, and the fitted ones as twins of themselves."""

    rows: Twins

    @classmethod
    def of(cls, fitted: np.ndarray, twins: Twins) -> Reported:
        ones = np.ones(len(fitted))
        zeros = np.zeros(len(fitted))
        themselves = Twins(fitted, np.arange(len(fitted)), ones, zeros, ones, zeros)
        order = np.argsort(np.concatenate([fitted, twins.inputs]))
        return cls(Twins(*(np.concatenate(pair)[order] for pair in zip(themselves, twins, strict=True))))

    def among(self, features: Features) -> Features:
        """Make a lookup in which the twins count as fitted."""
        return replace(features, fitted=self.rows.inputs)

    def choose(self, features: Features, modality: str | None, wanted: Any = None) -> tuple[Twins, pd.Index]:
        """Find and label some features, as `Features.choose` does."""
        places, labels = self.among(features).choose(modality, wanted)
        return Twins(*(values[places] for values in self.rows)), labels

    def table(self, of_fitted: pd.DataFrame, features: Features) -> pd.DataFrame:
        """Give each feature its original's row of a table."""
        return of_fitted.iloc[self.rows.originals].set_axis(self.among(features).index)

    # Each of these takes an array (fitted features, ...) to one (reported features, ...).

    def copied(self, values: np.ndarray) -> np.ndarray:
        """Share what has no units."""
        return values[self.rows.originals]

    def signed(self, values: np.ndarray) -> np.ndarray:
        """Share standardised effects on η."""
        return (self.copied(values).T * np.sign(self.rows.eta_slope)).T

    def effects(self, values: np.ndarray) -> np.ndarray:
        """Share effects on η."""
        return (self.copied(values).T * self.rows.eta_slope).T

    def variances(self, values: np.ndarray) -> np.ndarray:
        """Share variances on the scale of η."""
        return (self.copied(values).T * self.rows.eta_slope**2).T

    def intercepts(self, values: np.ndarray) -> np.ndarray:
        return self.effects(values) + self.rows.eta_shift


def find_repeats(sketches: np.ndarray, read: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Find for each feature the first that it repeats, which may be itself, and the sign of their correlation.

    `sketches` are those of `Spread`, (features, 8). `read` gives some features' values in a sample of cells,
    (cells, features).
    """
    first = np.arange(len(sketches))
    signs = np.where(sketches[:, 0] < 0, -1, 1)
    sketches = sketches * signs[:, None]

    # In a few dimensions the tree finds its candidates much sooner, and they are still few.
    tree = KDTree(sketches[:, :SEARCHED_COORDINATES], balanced_tree=False)
    pairs = _close(tree.query_pairs(VALUE_DISTANCE, output_type="ndarray"), sketches, VALUE_DISTANCE)
    if len(pairs):
        # One large shift, as of a donor or an outlier, makes any features' values agree, but not their ranks.
        candidates = np.unique(pairs)
        rank_sketches = np.zeros_like(sketches)
        rank_sketches[candidates] = _rank_sketches(read(candidates) * signs[candidates])
        earlier, later = _close(pairs, rank_sketches, RANK_DISTANCE).T
        np.minimum.at(first, later, earlier)
    while (first[first] != first).any():
        first = first[first]
    return first, signs * signs[first]


def _close(pairs: np.ndarray, points: np.ndarray, distance: float) -> np.ndarray:
    squares = np.zeros(len(pairs))
    for coordinate in points.T:
        squares += (coordinate[pairs[:, 0]] - coordinate[pairs[:, 1]]) ** 2
    return pairs[squares <= distance**2]


def _rank_sketches(values: np.ndarray) -> np.ndarray:
    """Project each column's standardised ranks on random directions: (cells, features) to (features, 8)."""
    return unit_ranks(values).T @ np.random.default_rng(0).standard_normal((len(values), SKETCH_WIDTH))


def unit_ranks(values: np.ndarray) -> np.ndarray:
    """Rank each column, and give it mean zero and length one. Gaps get zero."""
    ranks = rankdata(values, axis=0, nan_policy="omit")
    n_values = np.count_nonzero(~np.isnan(values), axis=0)
    ranks = np.nan_to_num(ranks - (n_values + 1) / 2)
    return ranks / np.maximum(np.linalg.norm(ranks, axis=0), 1e-300)
