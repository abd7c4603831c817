"""Takes a fit from the likelihood's maximum to factors that are programs: given by gene sets, or non-negative."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from .._model import variance
from .._model.membership import soften
from .._model.options import Options
from .._model.parameters import Parameters
from .._model.rotation.processes import loadings_on_processes, lossless_directions, process_directions
from .._model.rotation.rays import count_rays, find_rays
from .._model.structure import Structure
from .._prepare.layout import Layout, listed_signs
from .._util.messages import listing, warn
from .engine import Engine
from .priors import Prior
from .slopes import slope_change
from .solver import Solution, solve

LEAST_AGREEMENT = 0.9
"""A program that correlates less with its process has lost it."""


def form_programs(engine: Engine, layout: Layout, options: Options, solution: Solution) -> tuple[Layout, Solution]:
    """Give the programs their final axes, order and signs. Soft programs' layout has the features that they chose."""
    fit = _Fit(engine, options, layout.structure, solution)
    if options.nonnegative:
        fit = _nonnegative(fit)
    elif layout.structure.n_programs:
        listed = listed_signs(layout.schema, options.programs)
        directions = process_directions(fit.standardised, listed)
        if options.soft_programs:
            fit = _soft(fit, directions, listed)
        elif not options.moderate:
            fit = _hard_at_maximum(fit, directions, layout.program_names)
        elif directions[:, layout.structure.free].any():
            fit = _hard(fit, directions)
        listed_cubes = (listed * fit.standardised[:, : listed.shape[1]] ** 3).sum(axis=0)
        fit = fit.with_scores(np.diag(np.where(listed_cubes < 0, -1.0, 1.0)))
    return replace(layout, structure=fit.structure), fit.solution


def count_nonnegative(engine: Engine, structure: Structure, options: Options, solution: Solution) -> int:
    """Count the non-negative programs in a fit's space. Three cell types span two dimensions, and need three."""
    fit = _Fit(engine, options, structure, solution)
    return count_rays(fit.standardised, fit.n_cells)


def as_listed(layout: Layout, options: Options, parameters: Parameters) -> tuple[Layout, Parameters]:
    """Take soft programs back to their given sets, from which a refit chooses again."""
    if not options.soft_programs:
        return layout, parameters
    structure = layout.structure.with_programs(listed_signs(layout.schema, options.programs) != 0)
    loadings = parameters.loadings * structure.loading_mask
    return replace(layout, structure=structure), replace(parameters, loadings=loadings)


def _hard(fit: _Fit, directions: np.ndarray) -> _Fit:
    """Move into each program the part of its process that the free factors took."""
    loadings = loadings_on_processes(fit.loadings, fit.covariance, directions, fit.structure.program_mask)
    return fit.with_scores(directions).with_loadings(loadings)


def _hard_at_maximum(fit: _Fit, directions: np.ndarray, names: list[str]) -> _Fit:
    """Move only as much as leaves the likelihood at its maximum."""
    lossless = lossless_directions(fit.standardised, directions)
    falls_short = np.abs((lossless * directions).sum(axis=1)) < LEAST_AGREEMENT
    if falls_short.any():
        warn(
            f"At the likelihood's maximum, free factors hold the process of {listing(np.array(names)[falls_short])}, "
            "and the program measures only the rest. Fit with `moderate=True`, or with `soft_programs=True`."
        )
    return fit.with_scores(lossless)


def _soft(fit: _Fit, directions: np.ndarray, listed: np.ndarray) -> _Fit:
    """Regress every feature on the sets' processes, and let each program load on those that follow it."""
    structure = fit.structure
    _, summaries = fit.engine.summarise(fit.solution.state)
    ridge = Prior(structure, float(fit.options.moderate), summaries).ridge(fit.solution.state.parameters)
    change = slope_change(structure.with_programs(np.ones_like(structure.program_mask)), summaries, ridge)
    without_zeros = fit.loadings + change[:, len(structure.latent_columns) :][:, : structure.n_factors]

    feature_sd = fit.feature_sd
    mixes, loadings = soften(without_zeros / feature_sd, fit.covariance, directions, listed, fit.n_cells)
    learnt = structure.with_programs(loadings[:, : structure.n_programs] != 0)
    return replace(fit, structure=learnt).with_scores(mixes).with_loadings(loadings * feature_sd)


def _nonnegative(fit: _Fit) -> _Fit:
    """Make factors of the rays that best describe the fit's space, with the strongest first.

    Raising the likelihood from there would undo them: it makes all loadings positive, and cancels that in the scores.
    """
    weights, rays = find_rays(fit.standardised, fit.n_cells)
    fit = fit.with_scores(rays).with_loadings(weights * fit.feature_sd)
    order = np.argsort(-(fit.standardised**2).sum(axis=0), kind="stable")
    return fit.with_scores(np.eye(len(order))[order])


@dataclass(frozen=True)
class _Fit:
    """A solution, and what it takes to go on from it."""

    engine: Engine
    options: Options
    structure: Structure
    solution: Solution

    @property
    def loadings(self) -> np.ndarray:
        return self.solution.state.parameters.loadings[:, : self.structure.n_factors]

    @property
    def covariance(self) -> np.ndarray:
        factors = slice(self.structure.n_factors)
        return self.solution.state.parameters.cell_covariance[factors, factors]

    @property
    def n_cells(self) -> np.ndarray:
        """How many cells have each feature's modality."""
        return self.engine.problem.n_cells_of_feature

    @property
    def feature_sd(self) -> np.ndarray:
        """(p, 1)."""
        mean_weight = self.solution.weight / self.n_cells
        total = variance.total(self.engine.problem, self.structure, self.solution.state.parameters, mean_weight)
        return np.sqrt(total)[:, None]

    @property
    def standardised(self) -> np.ndarray:
        return self.loadings / self.feature_sd

    def with_scores(self, mixes: np.ndarray) -> _Fit:
        """Describe the same model with these mixes of the factors as its first factors."""
        to_new = np.eye(self.structure.loading_mask.shape[1])
        to_new[: mixes.shape[0], : mixes.shape[1]] = mixes
        state = self.engine.change_basis(self.solution.state, np.linalg.inv(to_new))
        return replace(self, solution=self.solution._replace(state=state))

    def with_loadings(self, loadings: np.ndarray) -> _Fit:
        """Replace the factors' loadings, and fit everything but them and Φ again."""
        state = self.solution.state
        all_loadings = np.hstack([loadings, state.parameters.loadings[:, self.structure.n_factors :]])
        start = state.moved_to(replace(state.parameters, loadings=all_loadings), state.means())
        solution = solve(
            self.engine,
            replace(self.structure, holds_factors=True),
            start,
            strength=float(self.options.moderate),
            tol=self.options.tol,
            max_iter=self.options.max_iter,
            progress=self.options.progress,
        )
        # The steps that are recorded are those that found the factors, unless only these ones fell short.
        if solution.converged or not self.solution.converged:
            solution = solution._replace(converged=self.solution.converged, objectives=self.solution.objectives)
        return replace(self, solution=solution)
