"""From the end of the iteration to a result: fix the axes, score the cells, and allow for the fit's own errors."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._model import variance
from .._model.options import Options
from .._model.parameters import Parameters
from .._model.problem import Problem
from .._model.rotation import OBLIQUE_ROTATIONS, order_and_signs, rotated_basis
from .._model.shrinkage import Shrunk
from .._model.structure import Structure
from .._posterior.calibration import Calibration
from .._posterior.cells import Posterior
from .._posterior.effects import Effects
from .._posterior.imputation.corrected import Transfer
from .._posterior.information import Information
from .._prepare.layout import Layout
from .._util import linalg
from .collapse import with_scale_restored
from .engine import Engine
from .loadings import posterior_of_loadings
from .number.choice import Solved
from .number.rare import rare_factors
from .number.support import Support
from .programs import form_programs
from .result import FitResult
from .solver import Solution


def finish(problem: Problem, options: Options, solved: Solved) -> tuple[FitResult, Posterior]:
    engine = solved.engine
    layout, solution = form_programs(engine, solved.layout, options, solved.solution)
    structure = layout.structure
    rotated = structure.without_rotation() if options.nonnegative else structure
    mean_weight = solution.weight / problem.n_cells_of_feature
    if options.moderate:
        solution = with_scale_restored(engine, rotated, solution, mean_weight)

    signal = None
    marks_of_free = None if solved.free_are_supported is None else np.full(structure.n_free, solved.free_are_supported)
    if options.rotation == "sparse" and rotated.n_free and marks_of_free is None:
        signal = _signal(engine, solution, layout, options, mean_weight)
        marks_of_free = np.arange(rotated.n_free) < signal.shape[1]
    basis, shrunk = _axes_and_loadings(problem, structure, options, solution, signal)
    posterior = engine.posterior(engine.change_basis(solution.state, basis))
    parameters = posterior.parameters
    support = Support(posterior.shared.donors, layout.schema, structure, mean_weight, float(options.moderate), engine)
    supported = support.marks(marks_of_free)
    # A factor that noise would give as well has no true loadings to be right about.
    shrunk.sign_probability[:, rotated.free] *= supported[rotated.free]
    information = Information.of(problem, structure, parameters, mean_weight)
    calibration = Calibration.learn(posterior, information, solved.kept) if options.moderate else None

    are_correlated = structure.n_factors > 1 and (rotated.n_programs > 0 or options.rotation in OBLIQUE_ROTATIONS)
    term_names = variance.term_names(problem, structure, are_correlated)
    fit = FitResult(
        options=options,
        layout=layout,
        parameters=parameters,
        shrunk_loadings=shrunk.mean,
        sign_probabilities=shrunk.sign_probability,
        effects=Effects.of(posterior),
        calibration=calibration,
        transfer=Transfer.measure(posterior, calibration),
        is_exact=problem.is_exact,
        converged=solution.converged,
        objectives=np.array(solution.objectives),
        log_likelihood=solution.log_likelihood,
        n_parameters=structure.count_parameters(problem, len(layout.links)),
        mean_weight=mean_weight,
        term_names=term_names,
        variance_parts=_variance_parts(problem, structure, parameters, shrunk.mean, mean_weight, term_names),
        evens_modalities=True,
        n_own=solved.n_own,
        supported=supported,
        rare=rare_factors(posterior.scores[:, : structure.n_factors], solved.kept),
    )
    return fit, posterior


def _axes_and_loadings(
    problem: Problem, structure: Structure, options: Options, solution: Solution, signal: np.ndarray | None
) -> tuple[np.ndarray, Shrunk]:
    """Rotate, shrink the loadings along those axes, and sort the factors by what then remains. The basis is (L, L)."""
    rotated = structure.without_rotation() if options.nonnegative else structure
    unrotated = solution.state.parameters
    mean_weight = solution.weight / problem.n_cells_of_feature
    feature_sd = np.sqrt(variance.total(problem, structure, unrotated, mean_weight))[:, None]
    basis = rotated_basis(unrotated, feature_sd, problem, rotated, options.rotation, signal)

    parameters = unrotated.change_basis(basis)
    information = Information.of(problem, structure, parameters, mean_weight)
    from_summaries = _basis_between(solution.summaries.donors.parameters.loadings, parameters.loadings)
    shrunk = posterior_of_loadings(
        solution.summaries, from_summaries, information, bool(options.moderate), rotated.n_programs
    )

    loadings = np.hstack([shrunk.mean, parameters.loadings[:, structure.n_factors :]])
    sorting = order_and_signs(loadings / feature_sd, rotated, rotated.n_free if signal is None else signal.shape[1])
    of_factors = sorting[: structure.n_factors, : structure.n_factors]
    return basis @ sorting, Shrunk(shrunk.mean @ of_factors, shrunk.sign_probability @ np.abs(of_factors))


def _signal(
    engine: Engine, solution: Solution, layout: Layout, options: Options, mean_weight: np.ndarray
) -> np.ndarray:
    """Find the mixes of the free factors that are above the noise."""
    donors = solution.summaries.donors
    support = Support(donors, layout.schema, layout.structure, mean_weight, float(options.moderate), engine)
    free = np.arange(layout.structure.n_factors)[layout.structure.free]
    supported = donors.parameters.loadings[:, free] @ support.root(free) @ support.of_free()
    return _basis_between(solution.state.parameters.loadings[:, free], supported)


def _basis_between(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Find the mixes of some loadings that give others."""
    return linalg.pseudo_inverse(old.T @ old) @ (old.T @ new)


def _variance_parts(
    problem: Problem,
    structure: Structure,
    parameters: Parameters,
    shrunk_loadings: np.ndarray,
    mean_weight: np.ndarray,
    term_names: list[str],
) -> np.ndarray:
    """Split each feature's variance. What shrinkage takes from its loadings counts as residual."""
    loadings = np.hstack([shrunk_loadings, parameters.loadings[:, structure.n_factors :]])
    of_factors, of_terms = variance.components(problem, structure, replace(parameters, loadings=loadings), mean_weight)
    shrunk_total = of_factors.sum(axis=1) + sum(of_terms.values())
    of_terms["residual"] += np.maximum(variance.total(problem, structure, parameters, mean_weight) - shrunk_total, 0)
    return np.column_stack([of_factors, *(of_terms[name] for name in term_names)])
