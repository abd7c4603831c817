"""Parameter expansion: let the latent variables have free means and covariances, then fold these back.

Plain EM crawls along the directions in which loadings and scores trade off. This step crosses them at once.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._model.parameters import Parameters
from .._model.problem import Problem
from .._model.structure import Structure
from .._posterior.donors import fold_blocks
from .._util import linalg
from .._util.grouping import mean_by
from .priors import COEFFICIENT_SD, LOADING_SD, LevelPrior, Prior
from .summaries import Summaries


class Expansion:
    """Regresses ζ, u_s and u_j on the design columns of their level, and updates their covariances."""

    def __init__(self, problem: Problem, structure: Structure) -> None:
        self.problem, self.structure = problem, structure
        hierarchy, design = problem.hierarchy, problem.design
        # A mean can be folded into the features' coefficients only if every feature has that column.
        self.foldable = structure.slope_mask[:, : design.shape[1]].all(axis=0)
        self.free = self.foldable | structure.latent_columns
        self.sample_design = mean_by(hierarchy.sample_of_cell, design, hierarchy.n_samples)
        self.donor_design = mean_by(hierarchy.donor_of_cell, design, hierarchy.n_donors)
        self.of_samples, self.of_donors = problem.of_samples, problem.of_donors

    def __call__(
        self, parameters: Parameters, summaries: Summaries, prior: Prior
    ) -> tuple[Parameters, np.ndarray, np.ndarray, np.ndarray]:
        """Return the parameters, the change of basis, the regression taken out of ζ, and what is left of u."""
        structure, hierarchy, donors = self.structure, self.problem.hierarchy, summaries.donors
        n_latent, n_design = parameters.latent_coefficients.shape
        factors, donor_factors = np.s_[: structure.n_factors], structure.donor_factors
        square, phi = (factors, factors), parameters.cell_covariance[factors, factors]
        cell_shift, cell_squares = _regress(summaries.cell_moments, np.flatnonzero(self.free), factors, n_design)
        shift, location, basis = cell_shift[:, :n_design].copy(), donors.location, np.eye(n_latent)
        sample_covariance, donor_covariance = parameters.sample_covariance.copy(), parameters.donor_covariance.copy()

        if hierarchy.has_samples:
            curvature = fold_blocks(donors.sample_curvature, n_latent)
            moments = _moments(self.sample_design, donors.sample_location, sample_covariance, curvature)
            slopes, squares = _regress(moments, np.flatnonzero(self.free & self.of_samples), factors, n_design)
            sample_covariance[square] = _shrunk(
                squares, hierarchy.n_samples, phi, prior.sample, np.vdot(sample_covariance[square], curvature[square])
            )
            shift += slopes[:, :n_design]
            location = location - self.sample_design @ slopes[:, :n_design].T
        if hierarchy.has_donors:
            moments = _moments(self.donor_design, donors.donor_location, donor_covariance, donors.donor_curvature)
            donor_factor_slopes, donor_factor_squares = _regress(
                moments, np.flatnonzero(self.foldable & self.of_donors), donor_factors, n_design
            )
            predictors = np.r_[np.flatnonzero(self.free & self.of_donors), n_design + np.r_[donor_factors]]
            slopes, squares = _regress(moments, predictors, factors, n_design)
            donor_covariance[square] = _shrunk(
                squares,
                hierarchy.n_donors,
                phi,
                prior.donor,
                np.vdot(donor_covariance[square], donors.donor_curvature[square]),
            )
            # u_j's regression on the donor factors goes into Γ, through the basis.
            carry = np.eye(n_latent) + slopes[:, n_design:]
            donor_shift = slopes[:, :n_design] + carry @ donor_factor_slopes[:, :n_design]
            shift += donor_shift
            location = location - (self.donor_design @ donor_shift.T)[hierarchy.donor_of_sample]
            gamma = parameters.loadings[prior.has_ridge, donor_factors]
            count = (
                hierarchy.n_donors * np.eye(len(donor_factor_squares))
                + prior.strength * gamma.T @ gamma / COEFFICIENT_SD**2
            )
            basis[:, donor_factors] = carry[:, donor_factors] @ linalg.root(
                _ratio(donor_factor_squares, count, np.eye(len(count)))
            )

        expanded_phi = self._cell_covariance(parameters, cell_squares, prior)
        basis[square] = _standard_basis(expanded_phi, structure.n_programs)
        cell_covariance = parameters.cell_covariance.copy()
        cell_covariance[square] = expanded_phi
        donor_covariance[donor_factors, donor_factors] = 0
        folded = replace(
            parameters,
            coefficients=parameters.coefficients + parameters.loadings @ (shift * self.foldable),
            latent_coefficients=parameters.latent_coefficients + shift * structure.latent_columns,
            cell_covariance=cell_covariance,
            sample_covariance=sample_covariance,
            donor_covariance=donor_covariance,
        ).change_basis(basis)
        folded.donor_covariance[donor_factors, donor_factors] = np.eye(structure.n_donor_factors)
        return folded, basis, cell_shift[:, :n_design], location

    def _cell_covariance(self, parameters: Parameters, squares: np.ndarray, prior: Prior) -> np.ndarray:
        """Estimate Cov ζ, with the pull of the priors that are stated in its units."""
        n_factors = self.structure.n_factors
        phi, loadings = (
            parameters.cell_covariance[:n_factors, :n_factors],
            parameters.loadings[prior.has_ridge, :n_factors],
        )
        count = self.problem.n_cells * phi + prior.strength * phi @ loadings.T @ loadings @ phi / LOADING_SD**2
        for level, covariance in (
            (prior.sample, parameters.sample_covariance),
            (prior.donor, parameters.donor_covariance),
        ):
            if level.location_df:
                squares = squares + level.location_df * phi
                count = count + level.location_df * level.spread * phi @ np.linalg.solve(
                    covariance[:n_factors, :n_factors], phi
                )
        return _ratio(squares, count, phi)


def _moments(design: np.ndarray, means: np.ndarray, covariance: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """`E Σ (x, u)(x, u)'`, given the posterior means of u and its prior covariance."""
    both = np.hstack([design, means])
    moments = both.T @ both
    moments[design.shape[1] :, design.shape[1] :] += len(means) * covariance - covariance @ curvature @ covariance
    return moments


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


def _shrunk(squares: np.ndarray, count: int, phi: np.ndarray, prior: LevelPrior, informed: float) -> np.ndarray:
    """Update a level's covariance. `informed` counts how many of its u the data determine, rather than the prior."""
    if not prior.location_df:
        return squares / count
    # The spread follows the covariance, so the share that the data leave undetermined is moved by a scoring step.
    excess = np.trace(np.linalg.solve(phi, squares)) / prior.spread - count * len(phi)
    factor = np.clip(max(1 + excess / max(informed, 1e-9), prior.least_spread / prior.spread), 0.5, 2)
    total = count + prior.location_df
    return (squares + prior.location_df * prior.spread * phi) / total * factor ** (1 - informed / len(phi) / total)


def _ratio(squares: np.ndarray, count: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Multiply `current` by `squares / count`, in a form that stays positive definite."""
    whiten = linalg.root(current) @ np.linalg.inv(linalg.root(count))
    return whiten @ squares @ whiten.T


def _standard_basis(covariance: np.ndarray, n_programs: int) -> np.ndarray:
    """Find the basis in which the covariance is `blockdiag(correlations, I)` and programs keep their zeros."""
    programs, free = np.s_[:n_programs], np.s_[n_programs:]
    basis = np.zeros_like(covariance)
    basis[free, free] = linalg.root(covariance[free, free])
    basis[programs, free] = np.linalg.solve(basis[free, free], covariance[free, programs]).T
    remaining = np.diag(covariance)[programs] - (basis[programs, free] ** 2).sum(axis=1)
    basis[programs, programs] = np.diag(np.sqrt(remaining))
    return basis
