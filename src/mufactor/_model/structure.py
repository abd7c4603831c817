"""Which parameters are free, and which are fixed at zero."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from .design import LATENT, Design
from .problem import Problem

MAX_LINKS = 200


@dataclass(frozen=True)
class Structure:
    """The latent columns are the programs, the free factors, the links and the donor factors, in that order."""

    n_programs: int
    n_free: int
    n_links: int
    n_donor_factors: int
    slope_mask: np.ndarray
    """Which design and latent columns act on each feature, (p, c + L)."""
    latent_columns: np.ndarray
    """Which design columns act on the factors."""
    noise_groups: np.ndarray
    """Features with the same number share a dispersion."""

    @property
    def n_factors(self) -> int:
        return self.n_programs + self.n_free

    @property
    def n_varying(self) -> int:
        """How many latent columns vary from cell to cell."""
        return self.n_factors + self.n_links

    @property
    def free(self) -> slice:
        return slice(self.n_programs, self.n_factors)

    @property
    def links(self) -> slice:
        return slice(self.n_factors, self.n_varying)

    @property
    def donor_factors(self) -> slice:
        return slice(self.n_varying, self.n_varying + self.n_donor_factors)

    @property
    def scored(self) -> np.ndarray:
        """The latent columns that users see: the factors, then the donor factors."""
        return np.r_[: self.n_factors, self.donor_factors]

    @property
    def loading_mask(self) -> np.ndarray:
        return self.slope_mask[:, len(self.latent_columns) :]

    @classmethod
    def build(
        cls,
        problem: Problem,
        design: Design,
        programs: Mapping[str, np.ndarray],
        links: Sequence[tuple[int, int]],
        n_free: int,
        n_donor_factors: int,
        noise: str,
    ) -> Structure:
        """Lay out the model's latent columns, and the features that each acts on."""
        n_features = problem.n_features
        of_programs, of_links = _indicator(list(programs.values()), n_features), _indicator(_cliques(links), n_features)
        of_design = np.array([design.acts_on(index) for index in range(len(problem.modalities))])
        of_free, of_donors = (
            np.ones((n_features, n_free), dtype=bool),
            np.ones((n_features, n_donor_factors), dtype=bool),
        )
        mask = np.hstack([of_design[problem.modality_of_feature], of_programs, of_free, of_links, of_donors])
        counts = len(programs), n_free, of_links.shape[1], n_donor_factors
        return cls(*counts, mask, design.acts_on(LATENT), noise_groups(problem, noise))

    def fixed_effects(self, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
        """Count each feature's slopes that are estimated from the donors' means, and from the samples'."""
        fixed, of_donors = (
            self.slope_mask[:, : len(self.latent_columns)],
            problem.of_donors & problem.hierarchy.has_donors,
        )
        return fixed[:, of_donors].sum(axis=1) + self.n_donor_factors, fixed[:, problem.of_samples & ~of_donors].sum(
            axis=1
        )

    def count_parameters(self, problem: Problem, n_pairs: int) -> int:
        """Count the free parameters of a Gaussian model, less those that rotation leaves undetermined."""
        hierarchy, n_factors = problem.hierarchy, self.n_factors
        of_level = problem.n_features + count_pairs(n_factors + 1)
        slopes = self.slope_mask.sum() - self.loading_mask[:, self.links].sum() + n_factors * self.latent_columns.sum()
        variances = self.noise_groups.max() + 1 + n_pairs + of_level * (hierarchy.has_donors + hierarchy.has_samples)
        return int(
            slopes
            + variances
            + count_pairs(self.n_programs)
            - count_pairs(self.n_free)
            - count_pairs(self.n_donor_factors)
        )


def noise_groups(problem: Problem, noise: str) -> np.ndarray:
    """Give each feature the number of its dispersion."""
    if noise == "feature":
        return np.arange(problem.n_features)
    if noise == "modality":
        return problem.modality_of_feature
    if len({modality.family.name for modality in problem.modalities}) > 1:
        raise ValueError("noise='shared' needs one likelihood for all modalities. Use noise='modality'.")
    return np.zeros(problem.n_features, dtype=np.intp)


def count_pairs(n: int | np.ndarray) -> int | np.ndarray:
    """Count the ways to choose two of n."""
    return n * (n - 1) // 2


def _indicator(sets: Sequence[Sequence[int] | np.ndarray], n_features: int) -> np.ndarray:
    mask = np.zeros((n_features, len(sets)), dtype=bool)
    for column, features in enumerate(sets):
        mask[features, column] = True
    return mask


def _cliques(links: Sequence[tuple[int, int]]) -> list[list[int]]:
    """Write the links as latent columns, one for each column of the residual covariance's Cholesky factor."""
    if len(links) > MAX_LINKS:
        raise ValueError(f"At most {MAX_LINKS} residual links are supported, not {len(links)}.")
    neighbours: dict[int, set[int]] = {}
    for first, second in links:
        neighbours.setdefault(first, set()).add(second)
        neighbours.setdefault(second, set()).add(first)
    cliques = []
    while neighbours := {feature: others for feature, others in neighbours.items() if others}:
        closed = (f for f in sorted(neighbours) if all(b in neighbours[a] for a, b in combinations(neighbours[f], 2)))
        if (feature := next(closed, None)) is None:
            raise ValueError(
                "The residual links form a ring of four or more features. Add a link across it, or drop one."
            )
        cliques.append([feature, *neighbours.pop(feature)])
        for others in neighbours.values():
            others.discard(feature)
    return cliques
