"""What a family provides: its support, link, noise, prior and start, and its expected log-likelihood."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from ..._data import matrices
from ..._data.matrices import Matrix
from ..._data.moments import Ranges


class Link(Enum):
    """What η is, in terms of the mean."""

    IDENTITY = "identity"
    LOG = "log"
    LOGIT = "logit"
    CLOGLOG = "complementary log-log"


class Noise(NamedTuple):
    """Each feature's dispersion, and Student's degrees of freedom."""

    dispersion: np.ndarray
    df: np.ndarray


class Slopes(NamedTuple):
    """By feature: gradient and Fisher information of the objective in log dispersion, and in log `df`."""

    dispersion: Any = 0.0
    dispersion_information: Any = 0.0
    df: Any = 0.0
    df_information: Any = 0.0
    dispersion_curvature: Any = 0.0
    """The observed information, from a family in which it can far exceed the expected."""


class Sites(NamedTuple):
    """`E log p(y | η)` summed by feature, its derivative in η's mean, and -2 times that in η's variance."""

    objective: np.ndarray
    gradient: np.ndarray
    weight: np.ndarray
    slopes: Slopes
    n_densities: Any = None
    """How many of a feature's entries have a density, which depends on its units."""


class Total:
    """Sums an array over the observed entries of each column."""

    def __init__(self, seen: np.ndarray | None, n_rows: int) -> None:
        self.seen = seen
        self.count = n_rows if seen is None else seen.sum(axis=0, dtype=np.float64)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        # Over one tile the working precision is enough, and BLAS sums faster than NumPy.
        ones = np.ones(len(values), values.dtype)
        return (ones @ (values if self.seen is None else values * self.seen)).astype(np.float64)


class Family:
    """An observation model. The defaults suit continuous values with mean η and a variance ψ.

    Arrays are (cells, features). With the identity link they are standardised, and otherwise as in the data.
    """

    name: ClassVar[str]
    request_type: ClassVar[type[Likelihood] | None] = None
    """How users ask for it, if it needs settings and not only its name."""
    heavier_tailed: ClassVar[str | None] = None
    """The family to suggest when this one's residuals spread too far."""

    # Support
    is_discrete: ClassVar[bool] = False
    """Whether values have probabilities and not densities, so that their information depends on their mean."""
    zeros_are_data: ClassVar[bool] = False
    """Whether a row of zeros is always an observation, and never a cell that wasn't measured."""
    has_bounds: ClassVar[bool] = False
    """Whether an observed value may be only a bound on the true one."""
    matches_zeros: ClassVar[bool] = False
    """Whether the fit gives each feature its observed share of zeros, so that no excess can be seen."""

    # Link
    link: ClassVar[Link] = Link.IDENTITY
    takes_size_factors: ClassVar[bool] = False
    is_conjugate: ClassVar[bool] = False
    """Whether it is `N(η, ψ)`, under which posteriors are exact."""

    # Noise and prior
    has_dispersion: ClassVar[bool] = True
    dispersion_is_variance: ClassVar[bool] = True
    """Whether the dispersion is in η's squared units. It then has the prior of ψ, and sets the offsets' scale."""
    dispersion_range: ClassVar[tuple[float, float]] = (1e-6, 1e6)
    log_dispersion_sd: ClassVar[float] = np.inf
    """Of a log-normal prior around the modality's geometric mean."""
    has_df: ClassVar[bool] = False
    shrinks_slopes: ClassVar[bool] = False
    """Whether loadings and coefficients need a prior to stay finite."""

    @classmethod
    def with_settings(cls, settings: Mapping[str, np.ndarray], center: np.ndarray, scale: np.ndarray) -> Self:
        """Make the family of some features, from their `Likelihood.settings` and how they are standardised."""
        return cls()

    @classmethod
    def check_support(cls, modality: str, ranges: Ranges) -> None:
        """Refuse values that the family can't produce."""

    def check_gaps(self, modality: str, has_gaps: np.ndarray) -> None:
        """Refuse NaN among the values of the marked features, if it could mean more than one thing."""

    @classmethod
    def eta_of_copy(cls, slope: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a feature that is `shift + slope * y`, give the slope and shift of its η, or NaN if it has none."""
        return slope, shift

    @classmethod
    def n_detected(cls, ranges: Ranges) -> np.ndarray:
        """Count the values that tell each feature from a constant."""
        return ranges.count - ranges.at_minimum

    def sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise) -> Sites:
        """Evaluate entries whose η is Gaussian. Those that are NaN get no gradient and no weight."""
        if not np.isnan(y.max(initial=0)):
            sites = self._sites(y, mean, variance, noise, Total(None, len(y)))
            return sites._replace(n_densities=len(y))
        missing = np.isnan(y)
        seen = (~missing).astype(y.dtype)
        total = Total(seen, len(y))
        sites = self._sites(np.where(missing, 0, y), mean, variance, noise, total)
        return sites._replace(gradient=sites.gradient * seen, weight=sites.weight * seen, n_densities=total.count)

    def _sites(self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise, total: Total) -> Sites:
        raise NotImplementedError

    def cdf(self, y: np.ndarray, eta: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        """`P(Y < y)` and `P(Y <= y)`, given η."""
        raise NotImplementedError

    def sample(self, eta: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def moments(self, mean: np.ndarray, variance: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        """Mean and variance of a new observation when η is Gaussian."""
        return mean, variance + noise.dispersion

    def information_share(self, noise: Noise) -> Any:
        """How much of an entry's weight is information about η."""
        return 1.0

    def noise_on_link_scale(self, dispersion: np.ndarray, mean_weight: np.ndarray) -> np.ndarray:
        """Give each feature a residual variance that can be compared with the variance of η."""
        return 1 / np.maximum(mean_weight, 1e-12)

    # A fit starts from a short Gaussian fit of transformed values. `mean` is each feature's mean in the data.

    def start_values(self, matrix: Matrix, size: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Transform a matrix's stored values to look Gaussian. `size` holds its cells' size factors."""
        return matrices.stored_values(matrix)

    def start_typical(self, mean: np.ndarray) -> np.ndarray:
        """Give a typical transformed value, which is their centre and stands in for NaN."""
        return mean

    def start_scale(self, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Guess the spread of the transformed values."""
        return scale

    def start_stretch(self, transformed_mean: np.ndarray) -> np.ndarray:
        """Say how many units of η one unit of the transformed values is."""
        return np.ones_like(transformed_mean)

    def start_dispersion(self, residual_variance: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Guess the dispersion, from the Gaussian fit's residual variance on the scale of η."""
        return residual_variance

    def start_intercept_shift(self, mean: np.ndarray) -> np.ndarray:
        """For links other than the identity: say how far η lies above the log of the mean."""
        return np.zeros_like(mean)


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A request for a family that has settings. Each field is a number, a value for each feature, or `None`."""

    family: ClassVar[str]

    def settings(self, modality: str, n_features: int, fitted: np.ndarray) -> dict[str, np.ndarray]:
        """Check the request, and give each setting for the `fitted` ones among a modality's features."""
        raise NotImplementedError


FAMILIES: dict[str, type[Family]] = {}
FamilyType = TypeVar("FamilyType", bound=type[Family])


def register(family: FamilyType) -> FamilyType:
    """Make a family available under its name."""
    FAMILIES[family.name] = family
    return family


def simple_families() -> list[str]:
    """Name the families that have no settings."""
    return [name for name, family in FAMILIES.items() if family.request_type is None]
