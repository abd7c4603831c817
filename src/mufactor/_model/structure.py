"""Which parameters are free, and the one check that the data can identify them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import structural_rank

from .design import LATENT, Design
from .hierarchy import mean_by
from .labels import listing
from .problem import Problem

NOISE_MODELS = ("feature", "modality", "shared")
MAX_LINKS = 200


class IdentificationWarning(UserWarning):
    """More factors were asked for than the data can identify.

    Examples
    --------
    >>> import warnings
    >>> import mufactor as mf
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", mf.IdentificationWarning)
    """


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
        """Lay out the model, and refuse one whose zeros don't identify it."""
        n_features = problem.n_features
        of_programs, of_links = _indicator(list(programs.values()), n_features), _indicator(_cliques(links), n_features)
        of_design = np.array([design.acts_on(index) for index in range(len(problem.modalities))])
        of_free, of_donors = (
            np.ones((n_features, n_free), dtype=bool),
            np.ones((n_features, n_donor_factors), dtype=bool),
        )
        mask = np.hstack([of_design[problem.modality_of_feature], of_programs, of_free, of_links, of_donors])
        counts = len(programs), n_free, of_links.shape[1], n_donor_factors
        structure = cls(*counts, mask, design.acts_on(LATENT), noise_groups(problem, noise))
        _check_levels(problem, design, n_donor_factors)
        _check_programs(structure, list(programs), links)
        if (programs or links) and n_features <= 40 and not _locally_identified(structure, links):
            raise ValueError(
                "These programs, links and free factors can't be identified together: different values give the same "
                "covariance. Give each program at least three features of its own, or use fewer factors or links."
            )
        return structure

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
        of_level = problem.n_features + _pairs(n_factors + 1)
        slopes = self.slope_mask.sum() - self.loading_mask[:, self.links].sum() + n_factors * self.latent_columns.sum()
        variances = self.noise_groups.max() + 1 + n_pairs + of_level * (hierarchy.has_donors + hierarchy.has_samples)
        return int(slopes + variances + _pairs(self.n_programs) - _pairs(self.n_free) - _pairs(self.n_donor_factors))


def noise_groups(problem: Problem, noise: str) -> np.ndarray:
    """Give each feature the number of its dispersion."""
    if noise == "feature":
        return np.arange(problem.n_features)
    if noise == "modality":
        return problem.modality_of_feature
    if len({modality.family.name for modality in problem.modalities}) > 1:
        raise ValueError("noise='shared' needs one likelihood for all modalities. Use noise='modality'.")
    return np.zeros(problem.n_features, dtype=np.intp)


def most_factors(problem: Problem, noise: str) -> int:
    """Count the factors that the features' covariances and the cells' deviations can identify."""
    n_features, hierarchy = problem.n_features, problem.hierarchy
    n_variances = noise_groups(problem, noise).max() + 1
    factors = np.arange(min(n_features, 2000))
    by_features = factors[n_features * factors - _pairs(factors) + n_variances <= _pairs(n_features + 1)].max()
    n_varying = (~problem.of_samples).sum()
    by_cells = problem.observed.any(axis=1).sum() - hierarchy.n_samples - n_varying - 1
    return int(max(min(by_features, by_cells), 0))


def _pairs(n: int | np.ndarray) -> int | np.ndarray:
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


def _check_levels(problem: Problem, design: Design, n_donor_factors: int) -> None:
    hierarchy = problem.hierarchy
    if n_donor_factors and not hierarchy.has_donors:
        raise ValueError("Donor factors need several donors with more than one cell each.")
    levels = [("donor", hierarchy.donor_of_cell, hierarchy.n_donors)] if hierarchy.has_donors else []
    levels += [("sample", hierarchy.sample_of_cell, hierarchy.n_samples)] if hierarchy.has_samples else []
    for kind, unit_of_cell, n_units in levels:
        columns = np.flatnonzero(problem.of_donors if kind == "donor" else problem.of_samples)
        spare = n_units - np.linalg.matrix_rank(mean_by(unit_of_cell, problem.design[:, columns], n_units))
        if spare < 1:
            raise ValueError(
                f"The covariates {listing(design.names[column] for column in columns[1:])} tell all {n_units} {kind}s "
                f"apart, so {kind} effects can't be identified beside them. Leave them out of the formula."
            )
        most = min(spare - 1, (problem.n_features - 1) // 2)
        if kind == "donor" and n_donor_factors > most:
            raise ValueError(
                f"These donors and features can identify at most {most} donor factors, not {n_donor_factors}."
            )


def _check_programs(structure: Structure, names: list[str], links: Sequence[tuple[int, int]]) -> None:
    mask = structure.loading_mask[:, : structure.n_factors]
    for column, name in enumerate(names):
        features = np.flatnonzero(mask[:, column])
        if len(features) < (2 if len(names) > 1 else 3):
            raise ValueError(f"Program {name!r} has {len(features)} usable features, too few to identify it.")
        if len(features) == 2 and tuple(features) in links:
            raise ValueError(
                f"A residual link joins the only two features of program {name!r}, which hides the program."
            )
    overlap = mask[:, : len(names)].T.astype(float) @ mask[:, : len(names)]
    for inner, outer in permutations(range(len(names)), 2):
        if overlap[inner, outer] == overlap[inner, inner]:
            raise ValueError(
                f"Program {names[inner]!r} is nested in {names[outer]!r}, so the two can't be told apart. "
                "Remove their common features from the larger one, or drop one."
            )
    for column, name in enumerate(names):
        others = np.delete(mask[~mask[:, column]], column, axis=1)
        if (structural_rank(sparse.csr_array(others)) if others.size else 0) < others.shape[1]:
            raise ValueError(f"Program {name!r} leaves out too few features to be told apart from the other factors.")


def _locally_identified(structure: Structure, links: Sequence[tuple[int, int]]) -> bool:
    """Check that the covariance's Jacobian at a generic point has full rank, rotations of the free factors aside."""
    mask = structure.loading_mask[:, : structure.n_factors]
    rng, eye = np.random.default_rng(0), np.eye(len(mask))
    loadings, phi = rng.normal(size=mask.shape) * mask, np.eye(mask.shape[1])
    program_pairs = list(combinations(range(structure.n_programs), 2))
    for first, second in program_pairs:
        phi[first, second] = phi[second, first] = rng.uniform(0.1, 0.5)
    slopes = [np.outer(eye[feature], loadings @ phi[factor]) for feature, factor in np.argwhere(mask)]
    slopes += [np.outer(loadings[:, first], loadings[:, second]) for first, second in program_pairs]
    slopes += [np.outer(eye[first], eye[second]) for first, second in links]
    slopes += [np.diag(structure.noise_groups == group) for group in np.unique(structure.noise_groups)]
    jacobian = np.array([(slope + slope.T)[np.tril_indices(len(mask))] for slope in slopes], dtype=float)
    return bool(np.linalg.matrix_rank(jacobian) >= len(slopes) - _pairs(structure.n_free))
