"""Stand-ins for the features that a query lacks.

The loadings describe counts relative to a depth that all of the fit's features gave. Without a cell type's markers
its depth would come out lower, and every other feature would seem to rise. So the absent features' weighted total is
predicted from the present ones, by a regression on what the model expects of cells with various scores.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import linalg

from ..._model.families import Family
from ..._model.parameters import Parameters
from ..._util.linalg import root

N_CELLS = 256
"""How many cells the regression sees."""
SCORE_SPREAD = 1.5
"""Wider than the scores' prior, as cell types lie in its tails."""


class Expectations(NamedTuple):
    """A fitted modality, for working out what it expects of a cell."""

    family: Family
    parameters: Parameters
    features: slice
    """Where its fitted features are in `parameters`."""
    fitted: np.ndarray
    """Where they are among its input features."""

    def of_random_cells(self, means: np.ndarray, take_logs: bool) -> np.ndarray:
        """Give expected values at a typical depth, (cells, input features). Those not fitted keep their `means`."""
        loadings = self.parameters.loadings[self.features]
        correlation = self.parameters.cell_covariance.copy()
        np.fill_diagonal(correlation, 1)  # Donor factors vary too.
        scores = (
            SCORE_SPREAD * np.random.default_rng(0).standard_normal((N_CELLS, len(correlation))) @ root(correlation)
        )
        eta = self.parameters.coefficients[self.features, 0] + scores @ loadings.T
        expected, _ = self.family.moments(eta, np.zeros(1), self.parameters.noise(self.features))
        values = np.tile(means, (N_CELLS, 1))
        values[:, self.fitted] = np.log1p(expected) if take_logs else expected
        return values


def stand_ins(cells: np.ndarray, weights: np.ndarray, means: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """Find multipliers of the present features' weighted counts whose sum predicts that of the absent ones.

    `cells` are those of `of_random_cells`, the other arguments (input features,), and the result (present features,).
    """
    expected = weights * means
    # As shares of a cell's total, so that relative errors count, and no cell outweighs the rest.
    shares = cells * weights
    shares /= shares.sum(axis=1, keepdims=True)
    present_shares = shares[:, is_present]
    absent_share = shares[:, ~is_present].sum(axis=1)

    # Equal multipliers are right for the average cell. Changes to them must keep that so.
    present_expected = expected[is_present]
    equal = expected[~is_present].sum() / present_expected.sum()
    errors = absent_share - equal * present_shares.sum(axis=1)
    rises = np.divide(present_shares, present_expected, out=np.zeros_like(present_shares), where=present_expected > 0)
    rises -= present_shares.sum(axis=1, keepdims=True) / present_expected.sum()

    # A ridge regression, whose penalty is the noise that a change brings in: a weighted count's variance is about its
    # mean. It is solved for the cells, which are fewer than the features.
    products = (rises * present_expected) @ rises.T
    noise = len(cells) / expected.sum() ** 2
    pulls = linalg.solve(products + noise * np.eye(len(cells)), errors, assume_a="pos")
    return equal + pulls @ rises
