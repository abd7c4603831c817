"""Whether the data can tell the model's parameters apart."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations, permutations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import structural_rank

from .._util.grouping import mean_by
from .._util.messages import listing
from .design import Design
from .options import Options
from .problem import Problem
from .structure import Structure, count_pairs, noise_groups

DEFAULT_FACTORS = 10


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
    n_features, hierarchy = problem.n_features, problem.hierarchy
    n_variances = noise_groups(problem, noise).max() + 1
    factors = np.arange(min(n_features, 2000))
    by_features = factors[
        n_features * factors - count_pairs(factors) + n_variances <= count_pairs(n_features + 1)
    ].max()
    n_varying = (~problem.of_samples).sum()
    by_cells = problem.observed.any(axis=1).sum() - hierarchy.n_samples - n_varying - 1
    return int(max(min(by_features, by_cells), 0))


def count_free_factors(problem: Problem, options: Options) -> int:
    """Take the number that was asked for, or else the default as far as the data can identify it."""
    n_programs = len(options.programs)
    n_free = options.n_factors
    if n_free is None:
        room = most_factors(problem, options.noise) - n_programs
        n_free = max(min(DEFAULT_FACTORS, room), 0 if n_programs else 1)
    if n_free + n_programs == 0:
        raise ValueError("A model without programs needs at least one factor.")
    return int(n_free)


def excess_of_factors(problem: Problem, structure: Structure, options: Options) -> str | None:
    """Say why the data can't identify this many factors, if they can't."""
    n_asked = DEFAULT_FACTORS if options.n_factors is None else options.n_factors
    n_repeats = problem.n_cells - problem.hierarchy.n_samples
    if n_repeats < min(problem.n_cells / 4, 2 * n_asked):
        return (
            f"Factors are defined by how the cells of one donor or sample differ, and only {n_repeats} of "
            f"{problem.n_cells} rows repeat one. Fit without donors and samples, and give `donor_key` to the tests."
        )
    most_free = max(most_factors(problem, options.noise) - structure.n_programs, 0)
    if structure.n_free > most_free:
        return (
            f"{problem.n_features} usable features and {problem.n_cells} cells can identify at most {most_free} free "
            f"factors here, not {structure.n_free}. Use fewer factors, or more features."
        )
    return None


def check_identified(
    problem: Problem, design: Design, structure: Structure, program_names: list[str], links: Sequence[tuple[int, int]]
) -> None:
    """Refuse covariates, donor factors, programs and links whose zeros don't identify the model."""
    _check_levels(problem, design, structure.n_donor_factors)
    _check_programs(structure, program_names, links)
    if (program_names or links) and problem.n_features <= 40 and not _locally_identified(structure, links):
        raise ValueError(
            "These programs, links and free factors can't be identified together: different values give the same "
            "covariance. Give each program at least three features of its own, or use fewer factors or links."
        )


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
    return bool(np.linalg.matrix_rank(jacobian) >= len(slopes) - count_pairs(structure.n_free))
