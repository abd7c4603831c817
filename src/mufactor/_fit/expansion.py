"""Parameter expansion: let the latent variables have free means and covariances, then fold these back.

Plain EM crawls along the directions in which loadings and scores trade off. This step crosses them at once.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._model.parameters import Parameters
from .._model.problem import Problem
from .._model.structure import Structure
from .._posterior.donors import DonorPosterior
from .._util import linalg
from .._util.grouping import mean_by
from .level_prior import LevelPrior
from .priors import COEFFICIENT_SD, LOADING_SD, Prior
from .summaries import Summaries


class _ExpandedLevel(NamedTuple):
    shift: np.ndarray
    """The regression of u on the design, (L, c)."""
    covariance: np.ndarray
    """Of what that leaves of u on the factors."""
    basis: np.ndarray
    """The columns of the new basis for the level's own factors."""


class Expansion:
    """Regresses ζ, and each level's u, on the design columns that they can absorb, and updates their covariances."""

    def __init__(self, problem: Problem, structure: Structure) -> None:
        hierarchy = problem.hierarchy
        self.problem = problem
        self.structure = structure
        self.factors = slice(structure.n_factors)
        # A mean can be folded into the features' coefficients only if every feature has that column.
        self.foldable = structure.slope_mask[:, : problem.design.shape[1]].all(axis=0)
        self.free = self.foldable | structure.latent_columns
        self.unit_designs = [
            mean_by(hierarchy.unit_of_cell(level), problem.design, level.n_units) for level in hierarchy.levels
        ]

    def __call__(
        self, parameters: Parameters, summaries: Summaries, prior: Prior
    ) -> tuple[Parameters, np.ndarray, np.ndarray]:
        """Return the parameters, the change of basis, and the regression taken out of ζ."""
        structure = self.structure
        factors = self.factors
        levels = self.problem.hierarchy.levels
        n_latent, n_design = parameters.latent_coefficients.shape

        cell_slopes, cell_squares = _regress(summaries.cell_moments, np.flatnonzero(self.free), factors, n_design)
        cell_shift = cell_slopes[:, :n_design]
        cell_covariance = parameters.cell_covariance.copy()
        basis = np.eye(n_latent)
        if not structure.holds_factors:
            cell_covariance[factors, factors] = self._cell_covariance(parameters, cell_squares, prior)
            basis[factors, factors] = standard_basis(cell_covariance[factors, factors], structure.n_programs)

        shift = cell_shift.copy()
        level_covariances = np.zeros_like(parameters.level_covariances)
        for index, level in enumerate(levels):
            expanded = self._expand_level(index, parameters, summaries.donors, prior)
            shift += expanded.shift
            level_covariances[index, factors, factors] = expanded.covariance
            basis[:, structure.factors_of_level(level)] = expanded.basis

        folded = replace(
            parameters,
            coefficients=parameters.coefficients + parameters.loadings @ (shift * self.foldable),
            latent_coefficients=parameters.latent_coefficients + shift * structure.latent_columns,
            cell_covariance=cell_covariance,
            level_covariances=level_covariances,
        ).change_basis(basis)
        for level, covariance in zip(levels, folded.level_covariances, strict=True):
            level_factors = structure.factors_of_level(level)
            np.fill_diagonal(covariance[level_factors, level_factors], 1)
        return folded, basis, cell_shift

    def _expand_level(self, index: int, parameters: Parameters, donors: DonorPosterior, prior: Prior) -> _ExpandedLevel:
        level = self.problem.hierarchy.levels[index]
        is_constant = self.problem.columns_of_levels[index]
        factors = self.factors
        level_factors = self.structure.factors_of_level(level)
        n_latent, n_design = parameters.latent_coefficients.shape
        covariance = parameters.level_covariances[index]
        curvature = donors.level_curvatures[index]

        # E Σ (x, u)(x, u)'
        both = np.hstack([self.unit_designs[index], donors.level_locations[index, level.first_sample]])
        moments = both.T @ both
        moments[n_design:, n_design:] += level.n_units * covariance - covariance @ curvature @ covariance

        predictors = np.r_[np.flatnonzero(self.free & is_constant), n_design + np.arange(n_latent)[level_factors]]
        slopes, squares = _regress(moments, predictors, factors, n_design)
        n_informed = np.vdot(covariance[factors, factors], curvature[factors, factors])
        shrunk = _shrunk(squares, level.n_units, n_informed, parameters, prior.levels[index])

        # The regression of u on the level's own factors goes into their loadings, through the basis.
        carry = np.eye(n_latent) + slopes[:, n_design:]
        predictors = np.flatnonzero(self.foldable & is_constant)
        factor_slopes, factor_squares = _regress(moments, predictors, level_factors, n_design)
        loadings = parameters.loadings[prior.has_ridge, level_factors]
        identity = np.eye(len(factor_squares))
        count = level.n_units * identity + prior.strength * loadings.T @ loadings / COEFFICIENT_SD**2
        return _ExpandedLevel(
            shift=slopes[:, :n_design] + carry @ factor_slopes[:, :n_design],
            covariance=shrunk,
            basis=carry[:, level_factors] @ linalg.root(_ratio(factor_squares, count, identity)),
        )

    def _cell_covariance(self, parameters: Parameters, squares: np.ndarray, prior: Prior) -> np.ndarray:
        """Estimate Cov ζ, with the pull of the priors that are stated in its units."""
        factors = self.factors
        phi = parameters.cell_covariance[factors, factors]
        loadings = parameters.loadings[prior.has_ridge, factors]
        count = self.problem.n_cells * phi + prior.strength * phi @ loadings.T @ loadings @ phi / LOADING_SD**2
        for level, covariance in zip(prior.levels, parameters.level_covariances, strict=True):
            if level.location_df:
                squares = squares + level.location_df * phi
                count += level.location_df * level.spread * phi @ np.linalg.solve(covariance[factors, factors], phi)
        return _ratio(squares, count, phi)


def _regress(
    moments: np.ndarray, predictors: np.ndarray, targets: slice, n_design: int
) -> tuple[np.ndarray, np.ndarray]:
    """Regress some latent columns on some of all columns. Return the slopes, (L, c + L), and the residual squares."""
    columns = np.arange(n_design, len(moments))[targets]
    cross = moments[np.ix_(predictors, columns)]
    solution = np.linalg.pinv(moments[np.ix_(predictors, predictors)], rtol=1e-10, hermitian=True) @ cross
    slopes = np.zeros((len(moments) - n_design, len(moments)))
    slopes[np.ix_(columns - n_design, predictors)] = solution.T
    return slopes, linalg.symmetric(moments[np.ix_(columns, columns)] - cross.T @ solution)


def _shrunk(
    squares: np.ndarray, n_units: int, n_informed: float, parameters: Parameters, prior: LevelPrior
) -> np.ndarray:
    """Update a level's covariance. `n_informed` counts how many entries of its u the data determine."""
    if not prior.location_df:
        return squares / n_units
    n_factors = len(squares)
    factors = np.s_[:n_factors, :n_factors]
    total = n_units + prior.location_df
    updated = (squares + prior.location_df * prior.spread * parameters.cell_covariance[factors]) / total

    # EM moves the scale only by the share that data and prior determine, so a scoring step moves the rest.
    em_factor = np.trace(np.linalg.solve(parameters.level_covariances[prior.index][factors], updated)) / n_factors
    determined = (n_informed / n_factors + prior.location_df) / total
    scoring_factor = 1 + (em_factor - 1) / determined
    return updated * scoring_factor / em_factor


def _ratio(squares: np.ndarray, count: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Multiply `current` by `squares / count`, in a form that stays positive definite."""
    whiten = linalg.root(current) @ np.linalg.inv(linalg.root(count))
    return whiten @ squares @ whiten.T


def standard_basis(covariance: np.ndarray, n_programs: int) -> np.ndarray:
    """Find the basis in which the covariance is `blockdiag(correlations, I)` and programs keep their zeros."""
    programs = slice(n_programs)
    free = slice(n_programs, None)
    basis = np.zeros_like(covariance)
    basis[free, free] = linalg.root(covariance[free, free])
    basis[programs, free] = np.linalg.solve(basis[free, free], covariance[free, programs]).T
    remaining = np.diag(covariance)[programs] - (basis[programs, free] ** 2).sum(axis=1)
    basis[programs, programs] = np.diag(np.sqrt(remaining))
    return basis
