"""What the variational engine carries between passes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._model.parameters import Parameters
from .precisions import Precisions

LEAST_WEIGHT_SHARE = 1e-3
FARTHEST_RESPONSE = 1e4
"""From η. The bound is a difference of the responses' squares, which would be all rounding error for farther ones."""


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
    weight: np.ndarray
    """(samples, p)."""

    def means(self) -> list[np.ndarray]:
        """List the measurements by their natural parameters, in which a pass's step is a direction of ascent."""
        return [self.deviations, self.weight * self.response, self.weight, *self.precisions.arrays()]

    def moved_to(self, parameters: Parameters, means: list[np.ndarray]) -> VariationalState:
        deviations, weighted_response, weight, *of_precisions = means
        # An extrapolated weight may be negative. Raising it keeps the force with which the response pulls on η.
        force = weighted_response - weight * self.response
        response, weight = measurement(self.response, force, np.maximum(weight, LEAST_WEIGHT_SHARE * self.weight))
        return VariationalState(parameters, deviations, self.precisions.moved_to(of_precisions), response, weight)


def measurement(origin: np.ndarray, force: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the response that pulls on an η at the `origin` with this force, and its weight. No weight stays none."""
    weight = np.where(weight > 0, np.maximum(weight, np.abs(force) / FARTHEST_RESPONSE), 0)
    return origin + np.divide(force, weight, out=np.zeros_like(weight), where=weight > 0), weight
