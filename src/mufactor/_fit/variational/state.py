"""What the variational engine carries between passes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._model.parameters import Parameters
from .precisions import Precisions


class VariationalState(NamedTuple):
    """The parameters, and the Gaussian posterior that goes with them. V counts the latent columns that vary by cell.

    The posterior of the samples' mean scores and offsets isn't stored. It is what the model would infer if each
    sample's mean η had been measured as `response`, with the precision `weight`, so it follows the parameters.
    """

    parameters: Parameters
    deviations: np.ndarray
    """Each cell's mean of ζ, less the mean of its sample's cells, (cells, V)."""
    precisions: Precisions
    """Of each cell's ζ, given its sample's effects."""
    response: np.ndarray
    """(samples, p)."""
    root_weight: np.ndarray
    """(samples, p). As a root, it can be extrapolated freely."""

    @property
    def weight(self) -> np.ndarray:
        return self.root_weight**2

    def means(self) -> list[np.ndarray]:
        return [self.deviations, self.response, self.root_weight, *self.precisions.arrays()]

    def moved_to(self, parameters: Parameters, means: list[np.ndarray]) -> VariationalState:
        deviations, response, root_weight, *of_precisions = means
        return VariationalState(parameters, deviations, self.precisions.moved_to(of_precisions), response, root_weight)
