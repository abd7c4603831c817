"""Whether the data can tell the model's parameters apart."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations, permutations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, structural_rank

from .._util.grouping import rows_by
from .._util.messages import listing
from .design import Design
from .levels import DONOR
from .options import Options
from .problem import Problem
from .structure import Structure, count_pairs, noise_groups

TYPICAL_FACTORS = 10
"""Stands for a number that is yet to be found."""
MOST_COUNTED_FACTORS = 2000
MOST_CHECKED_PARAMETERS = 1000
"""A model with more is checked numerically only around its small programs."""
SMALL_PROGRAM = 40
"""A program with more features has covariances to spare, whatever links there are."""
TINY_PROGRAM = 6
MOST_CHECKED_TOGETHER = 10


class IdentificationWarning(UserWarning):
    """More factors were asked for than the data can identify.

    Examples
    --------
    >>> import warnings
    >>> import mufactor as mf
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", mf.IdentificationWarning)
    """


def most_factors(problem: Problem, noise: str) -> int:
    """Count the factors that the features' covariances and the cells' deviations can identify."""
    n_features = problem.n_features

    # There can be no more loadings and variances, rotations aside, than covariances of the features.
    candidates = np.arange(min(n_features, MOST_COUNTED_FACTORS))
    n_variances = noise_groups(problem, noise).max() + 1
    n_parameters = n_features * candidates - count_pairs(candidates) + n_variances
    by_features = candidates[n_parameters <= count_pairs(n_features + 1)].max()

    # The samples' means and the cells' covariates use up degrees of freedom, and the noise needs one.
    n_cell_covariates = (~problem.of_samples).sum()
    by_cells = _count_rows(problem)[1] - n_cell_covariates - 1
    return int(max(min(by_features, by_cells), 0))


def _count_rows(problem: Problem) -> tuple[int, int]:
    """Count the cells that have any modality, and those of them that follow another of the same sample."""
    n_cells = int(problem.is_measured.sum())
    return n_cells, n_cells - len(problem.measured_samples)


def count_free_factors(options: Options) -> int:
    """Take the number that was asked for, or else the fewest, which the fit then raises."""
    n_programs = len(options.programs)
    n_free = options.n_factors
    if n_free is None:
        n_free = 0 if n_programs else 1
    if n_free + n_programs == 0:
        raise ValueError("A model without programs needs at least one factor.")
    return int(n_free)


def excess_of_factors(problem: Problem, structure: Structure, options: Options) -> str | None:
    """Say why the data can't identify this many factors, if they can't."""
    n_asked = TYPICAL_FACTORS if options.n_factors is None else options.n_factors
    n_cells, n_repeats = _count_rows(problem)
    if n_repeats < min(n_cells / 4, 2 * n_asked):
        return (
            f"Factors are defined by how the cells of one donor or sample differ, and only {n_repeats} of "
            f"{n_cells} rows repeat one. Fit without donors and samples, and give `donor_key` to the tests."
        )
    most_free = max(most_factors(problem, options.noise) - structure.n_programs, 0)
    if structure.n_free > most_free:
        return (
            f"{problem.n_features} usable features and {n_cells} cells can identify at most {most_free} free "
            f"factors here, not {structure.n_free}. Use fewer factors, or more features."
        )
    return None


def check_identified(
    problem: Problem, design: Design, structure: Structure, program_names: list[str], links: Sequence[tuple[int, int]]
) -> None:
    """Refuse covariates, donor factors, programs and links whose zeros don't identify the model."""
    _check_levels(problem, design, structure.n_donor_factors)
    _check_programs(structure, program_names, links)
    has_zeros = bool(program_names or links)
    if has_zeros and not _locally_identified(structure, links):
        raise ValueError(
            "These programs, links and free factors can't be identified together: different values give the same "
            "covariance. Give each program at least three features of its own, or use fewer factors or links."
        )


def _check_levels(problem: Problem, design: Design, n_donor_factors: int) -> None:
    hierarchy = problem.hierarchy
    if n_donor_factors and not hierarchy.has_donors:
        raise ValueError("Donor factors need several donors with more than one cell each.")
    for level, is_constant in zip(hierarchy.levels, problem.columns_of_levels, strict=True):
        n_spare = _spare_units(problem, design, level.name, hierarchy.unit_of_cell(level), is_constant)
        most = min(n_spare - 1, (problem.n_features - 1) // 2)
        if level.name == DONOR and n_donor_factors > most:
            raise ValueError(
                f"These donors and features can identify at most {most} donor factors, not {n_donor_factors}."
            )


def _spare_units(
    problem: Problem, design: Design, level: str, unit_of_cell: np.ndarray, is_constant: np.ndarray
) -> int:
    """Count the donors or samples beyond those that the design's constant columns use up, and refuse none."""
    is_measured = problem.is_measured
    columns = np.flatnonzero(is_constant)
    units, first_cells = np.unique(unit_of_cell[is_measured], return_index=True)
    n_units = len(units)
    unit_design = problem.design[np.ix_(np.flatnonzero(is_measured)[first_cells], columns)]
    n_spare = int(n_units - np.linalg.matrix_rank(unit_design))
    if n_spare < 1:
        covariates = [design.names[column] for column in columns[1:]]
        raise ValueError(
            f"The covariates {listing(covariates)} tell all {n_units} {level}s "
            f"apart, so {level} effects can't be identified beside them. Leave them out of the formula."
        )
    return n_spare


def _check_programs(structure: Structure, names: list[str], links: Sequence[tuple[int, int]]) -> None:
    mask = structure.loading_mask[:, : structure.n_factors]

    # Its correlation with another program stands in for a third feature.
    fewest_features = 2 if len(names) > 1 else 3
    for column, name in enumerate(names):
        features = np.flatnonzero(mask[:, column])
        if len(features) < fewest_features:
            raise ValueError(f"Program {name!r} has {len(features)} usable features, too few to identify it.")
        if len(features) == 2 and tuple(features) in links:
            raise ValueError(
                f"A residual link joins the only two features of program {name!r}, which hides the program."
            )

    members = mask[:, : len(names)].astype(float)
    n_common = members.T @ members
    for inner, outer in permutations(range(len(names)), 2):
        if n_common[inner, outer] == n_common[inner, inner]:
            raise ValueError(
                f"Program {names[inner]!r} is nested in {names[outer]!r}, so the two can't be told apart. "
                "Remove their common features from the larger one, or drop one."
            )

    # If the features outside a program didn't determine all other factors, some mix of those could be added to it.
    for column, name in enumerate(names):
        outside = ~mask[:, column]
        other_factors = np.delete(mask[outside], column, axis=1)
        rank = structural_rank(sparse.csr_array(other_factors)) if other_factors.size else 0
        if rank < other_factors.shape[1]:
            raise ValueError(f"Program {name!r} leaves out too few features to be told apart from the other factors.")


def _locally_identified(structure: Structure, links: Sequence[tuple[int, int]]) -> bool:
    """Check that the covariance's Jacobian at a generic point has full rank, rotations of the free factors aside."""
    mask = structure.loading_mask[:, : structure.n_factors]
    point = _GenericPoint(structure)
    program_pairs = list(combinations(range(structure.n_programs), 2))
    if mask.sum() + len(mask) + len(program_pairs) + len(links) <= MOST_CHECKED_PARAMETERS:
        n_undetermined = point.count_undetermined(np.arange(len(mask)), structure.n_factors, program_pairs, links)
        return bool(n_undetermined <= count_pairs(structure.n_free))

    # What can't be found when all other parameters are known can't be found at all. The many features outside a small
    # program determine the free factors, so those count as known.
    for programs in _small_programs(mask[:, : structure.n_programs]):
        is_member = mask[:, programs].sum(axis=1) > 0
        pairs = [pair for pair in program_pairs if pair[0] in programs or pair[1] in programs]
        inner_links = [link for link in links if is_member[list(link)].all()]
        if point.count_undetermined(np.flatnonzero(is_member), structure.n_programs, pairs, inner_links):
            return False
    return True


def _small_programs(mask: np.ndarray) -> list[list[int]]:
    """List the sets of programs to check together: each small one alone, and the tiny ones that overlap."""
    sizes = mask.sum(axis=0)
    sets = [[program] for program in np.flatnonzero(sizes <= SMALL_PROGRAM).tolist()]
    tiny = np.flatnonzero(sizes <= TINY_PROGRAM)
    n_groups, group = connected_components(mask[:, tiny].T @ mask[:, tiny], directed=False)
    return sets + [tiny[rows].tolist() for rows in rows_by(group, n_groups) if 1 < len(rows) <= MOST_CHECKED_TOGETHER]


class _GenericPoint:
    """Random loadings and correlations that have the model's zeros."""

    def __init__(self, structure: Structure) -> None:
        rng = np.random.default_rng(0)
        self.mask = structure.loading_mask[:, : structure.n_factors]
        self.noise_groups = structure.noise_groups
        phi = np.eye(structure.n_factors)
        for first, second in combinations(range(structure.n_programs), 2):
            phi[first, second] = rng.uniform(0.1, 0.5)
            phi[second, first] = phi[first, second]
        loadings = rng.normal(size=self.mask.shape) * self.mask
        self.vectors = np.hstack([loadings, loadings @ phi])
        """The columns of Λ, then those of Λ Φ."""
        self.products = self.vectors.T @ self.vectors

    def count_undetermined(
        self, features: np.ndarray, n_factors: int, pairs: Sequence[tuple[int, int]], links: Sequence[tuple[int, int]]
    ) -> int:
        """Count the directions in which some parameters can move and leave `Λ Φ Λ' + Ψ` alone.

        They are these features' ψ and their loadings on the first `n_factors`, the correlations of some pairs of
        programs, and some links between the features.
        """
        # Each parameter's derivative is `u v' + v u'`, where u and v are among the vectors and the features' axes.
        rows = self.vectors[features]
        products = np.block([[self.products, rows.T], [rows, np.eye(len(features))]])
        axes = len(self.products) + np.arange(len(features))
        loaded, factors = np.nonzero(self.mask[features, :n_factors])
        of_loadings = np.column_stack([axes[loaded], self.mask.shape[1] + factors])
        of_links = axes[np.searchsorted(features, np.reshape(links, (-1, 2)))]
        of_pairs = np.array(pairs, dtype=np.intp).reshape(-1, 2)
        u, v = np.vstack([of_loadings, of_pairs, of_links, np.column_stack([axes, axes])]).T
        gram = products[np.ix_(u, u)] * products[np.ix_(v, v)] + products[np.ix_(u, v)] * products[np.ix_(v, u)]

        # Features that share a ψ move it together, and it is known if other features have it too.
        n_others = len(u) - len(features)
        groups = self.noise_groups[features]
        free_groups = np.setdiff1d(groups, np.delete(self.noise_groups, features))
        sums = sparse.block_diag([sparse.eye_array(n_others), (free_groups[:, None] == groups).astype(float)], "csr")
        gram = sums @ gram @ sums.T
        lengths = np.sqrt(np.diag(gram))
        return len(gram) - int(np.linalg.matrix_rank(gram / np.outer(lengths, lengths), hermitian=True))
