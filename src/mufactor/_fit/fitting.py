"""A fit, step by step."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._data.inputs import Observations
from .._model.identification import excess_of_factors
from .._model.options import Options
from .._model.problem import Problem
from .._posterior.cells import Posterior
from .._prepare.layout import Layout
from .._prepare.learning import learn_schema
from .._util import parallel
from .._util.messages import logger, warn
from .finishing import finish
from .inference import engine_for, pose
from .number.choice import Solved, solve_again, solve_given, solve_supported, with_room_for_programs
from .number.outliers import MOST_REFITS, report_outliers, without_outliers
from .programs import as_listed
from .result import FitResult


class Plan(NamedTuple):
    """The data as a problem, and the model to fit to them."""

    problem: Problem
    layout: Layout
    options: Options

    @property
    def objection(self) -> str | None:
        """Why the data can't identify this many factors, if they can't. Callers warn of it or refuse."""
        return excess_of_factors(self.problem, self.layout.structure, self.options)


@parallel.instead_of_blas()
def plan_fit(observations: Observations, options: Options, *, quiet: bool = False) -> Plan:
    """Learn all that comes before the parameters, and unless `quiet` tell the user what is left out."""
    schema, problem, left_out = learn_schema(observations, options)
    if left_out and not quiet:
        logger.warning("\n".join(left_out))
    return Plan(problem, Layout.build(schema, problem, options), options)


@parallel.instead_of_blas()
def run_fit(plan: Plan) -> tuple[FitResult, Posterior]:
    """Estimate the parameters from nothing."""
    problem, layout, options = plan
    if options.n_factors is None:
        solved = solve_supported(problem, layout, options)
        if options.nonnegative:
            solved = with_room_for_programs(problem, options, solved)
        fit, posterior = finish(problem, options, solved)
        kept = solved.kept
    else:
        solved = solve_given(problem, layout, options, np.arange(problem.n_cells))
        fit, posterior, kept = _finish_without_outliers(problem, options, solved)
    report_outliers(problem, kept)
    warn_unless_converged(fit)
    return fit, posterior


def fit_identified(observations: Observations, options: Options, *, quiet: bool = False) -> tuple[FitResult, Posterior]:
    """Plan and run a fit, and refuse more factors than the data can identify."""
    plan = plan_fit(observations, options, quiet=quiet)
    if plan.objection:
        raise ValueError(plan.objection)
    return run_fit(plan)


@parallel.instead_of_blas()
def refit(
    earlier: FitResult,
    observations: Observations,
    options: Options,
    *,
    warm: bool = True,
    scores: np.ndarray | None = None,
) -> tuple[FitResult, Posterior]:
    """Fit the same features, families and design to other cells. If `warm`, start from that fit and these `scores`."""
    problem = pose(earlier, observations)
    if not problem.present.all():
        raise ValueError("A refit needs some values of every fitted feature.")
    layout, parameters = as_listed(earlier.layout, options, earlier.parameters)
    engine = engine_for(problem, layout.structure)
    if warm:
        start = engine.settle(engine.resume(parameters, scores, earlier.effects.known(problem)), roughly=True)
    else:
        start = engine.start(layout.structure, np.random.default_rng(options.rng))
    solved = solve_again(problem, replace(earlier, layout=layout), engine, start, options)
    return _finish_without_outliers(problem, options, solved)[:2]


def warn_unless_converged(fit: FitResult) -> None:
    if not fit.converged:
        if fit.n_steps == fit.options.max_iter:
            remedy = "Raise `max_iter`, or use fewer factors."
        else:
            remedy = "No step improved it further. Check the data for extreme values, or use fewer factors."
        warn(
            f"The fit did not converge in {fit.n_steps} steps. {remedy}",
            ConvergenceWarning,
        )


def _finish_without_outliers(
    problem: Problem, options: Options, solved: Solved
) -> tuple[FitResult, Posterior, np.ndarray]:
    """Finish, and fit again while a handful of cells has taken a factor. Also give the cells that were kept."""
    fit, posterior = finish(problem, options, solved)
    for _ in range(MOST_REFITS if options.moderate else 0):
        kept = without_outliers(problem, posterior.scores[:, : fit.n_factors], fit.rare, solved.kept)
        if len(kept) == len(solved.kept):
            break
        solved = solve_given(problem, solved.layout, options, kept)
        fit, posterior = finish(problem, options, solved)
    return fit, posterior, solved.kept
