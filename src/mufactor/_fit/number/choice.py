"""The iteration of a fit, with the number of factors that was given or with as many as the data support."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._model.identification import check_identified, most_factors
from ..._model.options import Options
from ..._model.problem import Problem
from ..._model.structure import Structure
from ..._prepare.layout import Layout
from ..._util.messages import logger
from ..engine import Engine, State
from ..exact.engine import ExactEngine
from ..exact.start import Seeds
from ..inference import engine_for
from ..memory import check_memory
from ..programs import count_nonnegative
from ..result import FitResult
from ..solver import Solution, solve_as_asked
from ..variational.start import gaussian_problem
from .counting import Count, count_factors
from .outliers import rejoin
from .own import count_held, hold, set_free
from .resizing import resized
from .trial import try_factors

MOST_FACTORS = 50
SPARE_FACTORS = 2
"""Tried beyond the count where the values were transformed, which costs the weakest factors some strength."""


class Solved(NamedTuple):
    """The end of an iteration. The engine and the solution have all cells."""

    layout: Layout
    engine: Engine
    solution: Solution
    kept: np.ndarray
    """The cells that have shaped the parameters."""
    n_own: np.ndarray
    """How many of the free factors were held to each modality."""
    free_are_supported: bool | None = None
    """Where the free factors were counted: whether all are above the noise, or else none."""


def solve_given(problem: Problem, layout: Layout, options: Options, kept: np.ndarray) -> Solved:
    """Fit the layout's factors to the `kept` cells."""
    structure = layout.structure
    has_outliers = len(kept) < problem.n_cells
    engine = engine_for(problem.take(kept) if has_outliers else problem, structure, lean=True)
    start = engine.start(structure, np.random.default_rng(options.rng))
    solution = solve_as_asked(engine, structure, start, options)
    n_own = np.zeros(len(problem.modalities), dtype=int)
    if not has_outliers:
        return Solved(layout, engine, solution, kept, n_own)
    whole = engine_for(problem, structure, lean=True)
    return Solved(layout, whole, rejoin(problem, whole, engine, kept, solution), kept, n_own)


def solve_again(problem: Problem, earlier: FitResult, engine: Engine, start: State, options: Options) -> Solved:
    """Fit an earlier fit's model to all cells of the problem."""
    structure = earlier.structure
    if earlier.n_own.any():
        held, start = hold(engine, start, structure, earlier.n_own, earlier.mean_weight)
        solution = solve_as_asked(engine, held, start, options)
        solution = solution._replace(state=set_free(engine, solution.state, held, structure))
    else:
        solution = solve_as_asked(engine, structure, start, options)
    # Fewer cells may leave a factor below the edge, and it must still be rotated as it was.
    were_supported = earlier.supported is not None and earlier.supported[structure.free].all()
    everyone = np.arange(problem.n_cells)
    return Solved(earlier.layout, engine, solution, everyone, earlier.n_own, True if were_supported else None)


def solve_supported(problem: Problem, layout: Layout, options: Options) -> Solved:
    """Count the factors and fit them. `layout` has the fewest that a model can have."""
    base = layout.structure
    most = max(min(MOST_FACTORS, most_factors(problem, options.noise) - base.n_programs), base.n_free)
    check_memory(problem, base, lean=True)
    as_gaussian = ExactEngine(problem if problem.is_exact else gaussian_problem(problem))
    count = count_factors(as_gaussian, base, most, bool(options.moderate))
    n_spare = 0 if problem.is_exact else min(SPARE_FACTORS, most - count.n_factors)
    structure, seeds = _lay_out(count, n_spare, problem, layout, options)

    engine: Engine
    if problem.is_exact:
        check_memory(problem, structure, lean=True)
        engine = count.engine
        # The start draws the same numbers as if the number of factors had been given.
        start = engine.start(structure, np.random.default_rng(options.rng), seeds)
        solution = solve_as_asked(engine, structure, start, options)
        kept = count.kept
        is_noise = count.n_factors == 0
    else:
        engine, structure, solution, kept, is_noise = try_factors(
            problem, count.kept, structure, layout, seeds, options
        )

    n_own = count_held(problem, structure, base)
    if n_own.any():
        solution = solution._replace(state=set_free(engine, solution.state, structure, base))
        structure = resized(base, structure.n_factors - base.n_programs)
    if len(kept) < problem.n_cells:
        whole = as_gaussian if problem.is_exact else engine_for(problem, structure, lean=True)
        solution = rejoin(problem, whole, engine, kept, solution)
        engine = whole
    logger.info("The data support %d free factors.", 0 if is_noise else structure.n_free)
    # Maximum likelihood may have put other factors in the place of those that were counted.
    free_are_supported = None if seeds is None else not is_noise
    return Solved(replace(layout, structure=structure), engine, solution, kept, n_own, free_are_supported)


def with_room_for_programs(problem: Problem, options: Options, solved: Solved) -> Solved:
    """Fit again with a factor for each non-negative program, if those outnumber the dimensions that were counted."""
    structure = solved.layout.structure
    needed = count_nonnegative(solved.engine, structure, options, solved.solution)
    wanted = min(needed, MOST_FACTORS, most_factors(problem, options.noise))
    n_free = _most_identified(problem, solved.layout, wanted)
    if n_free <= structure.n_free or solved.free_are_supported is False:
        return solved
    return solve_given(problem, replace(solved.layout, structure=resized(structure, n_free)), options, solved.kept)


def _lay_out(
    count: Count, n_spare: int, problem: Problem, layout: Layout, options: Options
) -> tuple[Structure, Seeds | None]:
    """Make the model to fit, in which the modalities' own factors are programs."""
    base = layout.structure
    wanted = max(count.n_factors + n_spare, base.n_free)
    n_free = _most_identified(problem, layout, wanted)
    own = count.seeds.of_programs
    if n_free < wanted or (own.size and not options.moderate):
        return resized(base, n_free), None
    return resized(base, n_free - own.shape[1], own != 0), count.seeds


def _most_identified(problem: Problem, layout: Layout, n_free: int) -> int:
    """Lower a number of free factors until the data identify it, or it is the layout's."""
    while n_free > layout.structure.n_free and not _is_identified(problem, layout, n_free):
        n_free -= 1
    return n_free


def _is_identified(problem: Problem, layout: Layout, n_free: int) -> bool:
    links = [(first, second) for first, second in layout.links.tolist()]
    try:
        check_identified(problem, layout.schema.design, resized(layout.structure, n_free), layout.program_names, links)
    except ValueError:
        return False
    return True
