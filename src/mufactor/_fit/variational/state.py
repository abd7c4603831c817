"""What the variational engine carries between passes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._model.parameters import Parameters


class VariationalState(NamedTuple):
    """The parameters, and the Gaussian posterior that goes with them."""

    parameters: Parameters
    zeta: np.ndarray
    """Each cell's mean of ζ."""
    location: np.ndarray
    """Each sample's `u_j + u_s`."""
    offsets: np.ndarray
    """Each sample's `b_j + b_s`."""
    covariance: np.ndarray
    """Each cell's packed covariance."""
    eta_variance: np.ndarray
    """What each sample's effects add to the variance of η."""

    def means(self) -> list[np.ndarray]:
        return [self.zeta, self.location, self.offsets]

    def moved_to(self, parameters: Parameters, means: list[np.ndarray]) -> VariationalState:
        zeta, location, offsets = means
        return self._replace(parameters=parameters, zeta=zeta, location=location, offsets=offsets)
