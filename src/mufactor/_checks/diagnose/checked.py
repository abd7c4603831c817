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
    """A fit, and the posterior and residuals of the cells that are checked."""

    fit: FitResult
    posterior: Posterior
    sample: ResidualSample
    labels: np.ndarray
    weights: np.ndarray
    """How many of the object's cells each checked one stands for."""
    n_fitted: int
    """How many cells the fit or the projection had."""
    is_projection: bool

    @property
    def problem(self) -> Problem:
        return self.posterior.problem

    @property
    def scores(self) -> np.ndarray:
        return self.posterior.scores[:, : self.fit.structure.n_factors]

    @property
    def factor_names(self) -> list[str]:
        return self.fit.factor_names

    @cached_property
    def modalities(self) -> dict[int, Modality]:
        """Those that any cell has, by their place in the problem."""
        return {i: own for i, own in enumerate(self.problem.modalities) if self.problem.observed[:, i].any()}

    @cached_property
    def owner(self) -> np.ndarray:
        """The modality of each of the sample's features."""
        return self.problem.modality_of_feature[self.sample.features]

    def names(self, features: np.ndarray, limit: int = 3) -> str:
        return listing(self.labels[features[:limit]], limit)


def within(modality: Modality) -> str:
    """Word which modality is meant, where there can be several."""
    return "" if modality.name == SINGLE else f" in {modality.name!r}"


def quoted(column: str) -> str:
    """Write a column's name as a formula needs it."""
    return column if column.isidentifier() else f"`{column}`"


def setting(argument: str, modality: Modality, value: str) -> str:
    """Word an argument of `tl.factor` for one modality."""
    return f"`{argument}={value if modality.name == SINGLE else {modality.name: value}!r}`"
