"""What every check looks at."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..._data.inputs import SINGLE
from ..._fit.result import FitResult
from ..._model.problem import Modality, Problem
from ..._posterior.cells import Posterior
from ..._util.messages import listing
from ..residuals import ResidualSample


@dataclass
class Checked:
    """A fit with p features and K factors, and the posterior and residuals of the n cells that are checked."""

    fit: FitResult
    posterior: Posterior
    sample: ResidualSample
    labels: np.ndarray
    """The fitted features' names, (p,)."""
    weights: np.ndarray
    """How many of the object's cells each checked one stands for, (n,)."""
    is_projection: bool

    @property
    def problem(self) -> Problem:
        return self.posterior.problem

    @property
    def scores(self) -> np.ndarray:
        """The checked cells' scores, (n, K)."""
        return self.posterior.scores[:, : self.fit.n_factors]

    @property
    def n_free_cells(self) -> float:
        """The degrees of freedom that the fit leaves among all of its cells."""
        return self.fit.n_cells * self.sample.free_share

    @cached_property
    def modalities(self) -> dict[int, Modality]:
        """Those that any cell has, by their place in the problem."""
        observed = self.problem.observed
        return {index: modality for index, modality in enumerate(self.problem.modalities) if observed[:, index].any()}

    @cached_property
    def modality_of_compared(self) -> np.ndarray:
        """The modality of each feature whose residuals are kept, in the order of `sample.features`."""
        return self.problem.modality_of_feature[self.sample.features]

    def feature_listing(self, features: np.ndarray, limit: int = 3) -> str:
        """Quote the first few of some fitted features."""
        return listing(self.labels[features[:limit]], limit)

    def factor_listing(self, factors: np.ndarray) -> str:
        """Quote the first few of some factors, and count the rest."""
        return listing(np.array(self.fit.factor_names)[factors], limit=4)


def within(modality: Modality) -> str:
    """Word which modality is meant, where there can be several."""
    return "" if modality.name == SINGLE else f" in {modality.name!r}"


def setting(argument: str, modality: Modality, value: str) -> str:
    """Word an argument of `tl.factor` for one modality."""
    passed = value if modality.name == SINGLE else {modality.name: value}
    return f"`{argument}={passed!r}`"
