"""Which parameters are free, and which are fixed at zero."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from .design import LATENT, Design
from .levels import DONOR, Level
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
    """Which design columns act on the factors, (c,)."""
    noise_groups: np.ndarray
    """Features with the same number share a dispersion, (p,)."""
    holds_factors: bool = False
    """Whether Λ and Φ stay as they are, which they do only in the last steps of a fit with programs."""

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
        """Which latent columns act on each feature, (p, L)."""
        return self.slope_mask[:, len(self.latent_columns) :]

    @property
    def program_mask(self) -> np.ndarray:
        """Which features each program acts on, (p, programs)."""
        return self.loading_mask[:, : self.n_programs]

    @property
    def held_slopes(self) -> np.ndarray:
        """Which design and latent columns keep their slopes, (c + L,)."""
        is_factor = np.arange(self.loading_mask.shape[1]) < self.n_factors
        return np.r_[np.zeros_like(self.latent_columns), is_factor & self.holds_factors]

    def with_programs(self, members: np.ndarray) -> Structure:
        """Give the programs other features, (p, programs)."""
        changed = replace(self, slope_mask=self.slope_mask.copy())
        changed.program_mask[:] = members
        return changed

    def without_rotation(self) -> Structure:
        """Count every factor as a program, whose axis is fixed."""
        return replace(self, n_programs=self.n_factors, n_free=0)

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
        design_of_modality = np.array([design.acts_on(index) for index in range(len(problem.modalities))])
        of_design = design_of_modality[problem.modality_of_feature]
        of_programs = _indicator(list(programs.values()), n_features)
        of_free = np.ones((n_features, n_free), dtype=bool)
        of_links = _indicator(_cliques(links), n_features)
        of_donor_factors = np.ones((n_features, n_donor_factors), dtype=bool)
        return cls(
            n_programs=len(programs),
            n_free=n_free,
            n_links=of_links.shape[1],
            n_donor_factors=n_donor_factors,
            slope_mask=np.hstack([of_design, of_programs, of_free, of_links, of_donor_factors]),
            latent_columns=design.acts_on(LATENT),
            noise_groups=noise_groups(problem, noise),
        )

    def factors_of_level(self, level: Level) -> slice:
        """Find the latent columns that vary only between this level's units."""
        return self.donor_factors if level.name == DONOR else slice(0, 0)

    def fixed_effects(self, problem: Problem) -> list[np.ndarray]:
        """Count each feature's slopes that are estimated from the means of each level's units."""
        design_mask = self.slope_mask[:, : len(self.latent_columns)]
        of_coarser = np.zeros(len(self.latent_columns), dtype=bool)
        counts = []
        for level, columns in zip(problem.hierarchy.levels, problem.columns_of_levels, strict=True):
            factors = self.factors_of_level(level)
            counts.append(design_mask[:, columns & ~of_coarser].sum(axis=1) + factors.stop - factors.start)
            of_coarser |= columns
        return counts

    def count_parameters(self, problem: Problem, n_pairs: int) -> int:
        """Count the free parameters of a Gaussian model, less those that rotation leaves undetermined.

        `n_pairs` is the number of linked residuals. Each has one covariance, however many loadings express it.
        """
        n_feature_slopes = self.slope_mask.sum() - self.loading_mask[:, self.links].sum()
        n_factor_slopes = self.n_factors * self.latent_columns.sum()
        n_residual = self.noise_groups.max() + 1 + n_pairs
        n_correlations = count_pairs(self.n_programs)

        # A level has a variance for each feature, and a covariance of the factors.
        n_levels = len(problem.hierarchy.levels)
        n_of_levels = n_levels * (problem.n_features + count_pairs(self.n_factors + 1))

        n_rotations = count_pairs(self.n_free) + count_pairs(self.n_donor_factors)
        return int(n_feature_slopes + n_factor_slopes + n_residual + n_correlations + n_of_levels - n_rotations)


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
    """Mark the members of each set, (features, sets)."""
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
    while neighbours:
        feature = _next_to_eliminate(neighbours)
        others = neighbours.pop(feature)
        cliques.append([feature, *others])
        for other in others:
            neighbours[other].discard(feature)
            if not neighbours[other]:
                del neighbours[other]
    return cliques


def _next_to_eliminate(neighbours: dict[int, set[int]]) -> int:
    """Find the first feature whose neighbours are all linked to each other. Its column then adds no other link."""
    for feature in sorted(neighbours):
        pairs = combinations(neighbours[feature], 2)
        if all(second in neighbours[first] for first, second in pairs):
            return feature
    raise ValueError("The residual links form a ring of four or more features. Add a link across it, or drop one.")
