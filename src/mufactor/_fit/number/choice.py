"""A fit with as many factors as the data support."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from ..._model.identification import check_identified, most_factors
from ..._model.options import Options
from ..._model.parameters import Parameters
from ..._model.problem import Problem
from ..._model.structure import Structure
from ..._prepare.layout import Layout
from ..._util.messages import logger
from ..engine import Engine
from ..exact.engine import ExactEngine
from ..exact.start import Seeds
from ..expansion import standard_basis
from ..inference import engine_for
from ..memory import check_memory
from ..solver import Solution, solve, solve_as_asked
from ..variational import start as variational_start
from ..variational.engine import VariationalEngine
from .counting import Count, count_factors
from .outliers import rejoin
from .support import Support

MOST_FACTORS = 50
TRIAL_STEPS = 4
MOST_TRIALS = 3


class Chosen(NamedTuple):
    """The end of the iteration, for the number of factors that was found."""

    layout: Layout
    engine: Engine
    solution: Solution
    kept: np.ndarray
    """The cells that aren't outlying."""


def fit_supported(problem: Problem, layout: Layout, options: Options) -> Chosen:
    """Count the factors and fit them. `layout` has the fewest that a model can have."""
    base = layout.structure
    most = max(min(MOST_FACTORS, most_factors(problem, options.noise) - base.n_programs), base.n_free)
    check_memory(problem, base, lean=True)
    as_gaussian = ExactEngine(problem if problem.is_exact else variational_start.gaussian_problem(problem))
    rng = np.random.default_rng(options.rng)
    count = count_factors(as_gaussian, base, most, bool(options.moderate), rng)
    structure, seeds = _lay_out(count, problem, layout, options)

    has_outliers = len(count.kept) < problem.n_cells
    fitted = problem.take(count.kept) if has_outliers and not problem.is_exact else problem
    # With a seed, the same number of factors then gives the same fit whether it is found or given.
    rng = np.random.default_rng(options.rng)
    engine: Engine
    if problem.is_exact:
        check_memory(problem, structure, lean=True)
        engine = count.engine
        start: Any = engine.start(structure, rng, seeds)
    else:
        engine, structure, start = _tried(fitted, structure, base, seeds, rng)
    solution = solve_as_asked(engine, structure, start, options)

    if structure.n_programs > base.n_programs:
        basis = np.eye(structure.loading_mask.shape[1])
        factors = np.s_[: structure.n_factors, : structure.n_factors]
        basis[factors] = standard_basis(solution.state.parameters.cell_covariance[factors], base.n_programs)
        solution = solution._replace(state=engine.change_basis(solution.state, basis))
        structure = _resized(base, structure.n_factors - base.n_programs)
    if has_outliers:
        whole = as_gaussian if problem.is_exact else engine_for(problem, structure, lean=True)
        solution = rejoin(problem, whole, engine, count.kept, solution)
        engine = whole
    logger.info("Fitted %d free factors, as many as the data support.", structure.n_free)
    return Chosen(replace(layout, structure=structure), engine, solution, count.kept)


def _lay_out(count: Count, problem: Problem, layout: Layout, options: Options) -> tuple[Structure, Seeds | None]:
    """Make the model to fit. A modality's own factor is held to it as a program, or noise in the others would win."""
    base = layout.structure
    own, between = count.seeds
    n_found = count.n_shared + own.shape[1] + between.shape[1]
    n_free = max(n_found, base.n_free)
    while n_free > base.n_free and not _is_identified(problem, layout, n_free):
        n_free -= 1
    if n_free != n_found or not options.moderate:
        return _resized(base, n_free), None
    return _resized(base, n_free - own.shape[1], own != 0), count.seeds


def _is_identified(problem: Problem, layout: Layout, n_free: int) -> bool:
    links = [(first, second) for first, second in layout.links.tolist()]
    try:
        check_identified(problem, layout.schema.design, _resized(layout.structure, n_free), layout.program_names, links)
    except ValueError:
        return False
    return True


def _resized(base: Structure, n_free: int, of_own: np.ndarray | None = None) -> Structure:
    """Give a model so many free factors, and after its programs others with the features `of_own` (p, any)."""
    n_design = len(base.latent_columns)
    before, _, after = np.split(base.slope_mask, [n_design + base.n_programs, n_design + base.n_factors], axis=1)
    of_own = before[:, :0] if of_own is None else of_own
    mask = np.hstack([before, of_own, np.ones((len(before), n_free), dtype=bool), after])
    return replace(base, n_programs=base.n_programs + of_own.shape[1], n_free=n_free, slope_mask=mask)


def _tried(
    problem: Problem, structure: Structure, base: Structure, seeds: Seeds | None, rng: np.random.Generator
) -> tuple[Engine, Structure, Any]:
    """Take a few steps under the real families, and drop what they don't support.

    Transformed values show more factors than there are: a curved link adds the squares of the strong ones.
    """
    check_memory(problem, structure, lean=True)
    engine = VariationalEngine(problem, structure.n_varying, lean=True)
    state = engine.start(structure, rng, seeds)
    for _ in range(MOST_TRIALS):
        solution = solve(engine, structure, state, strength=1, tol=None, max_iter=TRIAL_STEPS, progress=False)
        state = solution.state
        donors = engine.passes.donors(state)
        mean_weight = solution.weight / problem.observed.sum(axis=0)[problem.modality_of_feature]
        smaller, mixes, inverse = _supported_part(Support(donors, structure, mean_weight, moderate=1), base)
        if smaller.n_factors == structure.n_factors:
            break
        scores = engine.passes.scores(state, donors) @ inverse.T
        structure = smaller
        engine = VariationalEngine(problem, structure.n_varying, lean=True)
        parameters = _mixed(state.parameters, mixes, inverse)
        state = variational_start.from_scores(engine.passes, parameters, scores, donors.sample_offsets)
        state = engine.passes.improve(variational_start.rebinned(engine.passes, state)).state
    return engine, structure, state


def _supported_part(support: Support, base: Structure) -> tuple[Structure, np.ndarray, np.ndarray]:
    """Find the smaller model, and the matrices that take the loadings (L, l) and the scores (l, L) to it."""
    structure = support.structure
    mask = structure.loading_mask
    own = np.arange(base.n_programs, structure.n_programs)
    first_features = mask[:, own].argmax(axis=0)
    blocks = []
    of_own = [mask[:, :0]]
    for first in dict.fromkeys(first_features.tolist()):
        columns = own[first_features == first]
        strong = support.of_programs(columns)
        blocks.append((support.root(columns), strong))
        of_own.append(mask[:, columns[: strong.shape[1]]])
    strong = support.of_free()
    root = support.root(np.arange(structure.n_factors)[structure.free])
    n_own = sum(columns.shape[1] for columns in of_own)
    if n_own + strong.shape[1] < base.n_free:
        if not structure.n_free:
            return structure, np.eye(mask.shape[1]), np.eye(mask.shape[1])
        loadings = support.loadings[:, structure.free] @ root
        strong = np.linalg.eigh(loadings.T @ loadings)[1][:, -1:]
    blocks.append((root, strong))

    programs = np.eye(base.n_programs)
    others = np.eye(mask.shape[1] - structure.n_factors)
    mixes = scipy.linalg.block_diag(programs, *(root @ kept for root, kept in blocks), others)
    inverse = scipy.linalg.block_diag(programs, *(np.linalg.solve(root, kept).T for root, kept in blocks), others)
    return _resized(base, strong.shape[1], np.hstack(of_own)), mixes, inverse


def _mixed(parameters: Parameters, mixes: np.ndarray, inverse: np.ndarray) -> Parameters:
    return replace(
        parameters,
        loadings=parameters.loadings @ mixes,
        latent_coefficients=inverse @ parameters.latent_coefficients,
        cell_covariance=inverse @ parameters.cell_covariance @ inverse.T,
        level_covariances=inverse @ parameters.level_covariances @ inverse.T,
    )
