"""One step of the parameters, from either engine's summaries."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._model.parameters import Parameters
from .._model.problem import Problem
from .._model.structure import Structure
from .expansion import Expansion
from .priors import Prior
from .slopes import slope_change
from .summaries import Summaries

DF_RANGE = 1.0, 200.0
LEAST_OFFSET_VARIANCE = 1e-12
SCALE_STEP_RANGE = 0.2, 5.0
"""A scoring step for a scale is trusted this far. The line search can't serve thousands of separate scales."""


class Step(NamedTuple):
    """The new parameters, and what an engine needs to carry its state over to them."""

    parameters: Parameters
    slope_change: np.ndarray
    """Before the change of basis."""
    basis: np.ndarray
    cell_shift: np.ndarray
    """The regression of ζ on the design that has been taken out of it, (L, c)."""


class Updater:
    """A Newton step for each feature, a fixed-point step for each variance, then the expansion step."""

    def __init__(self, problem: Problem, structure: Structure) -> None:
        self.problem = problem
        self.structure = structure
        self.expansion = Expansion(problem, structure)
        self.dispersion_range = problem.by_feature(lambda family: family.dispersion_range).T

    def __call__(self, parameters: Parameters, summaries: Summaries, prior: Prior) -> Step:
        change = slope_change(self.structure, summaries, prior.ridge(parameters))
        coefficients, loadings = np.hsplit(parameters.slopes + change, [parameters.coefficients.shape[1]])
        stepped = replace(
            parameters,
            coefficients=coefficients,
            loadings=loadings,
            dispersion=self._dispersion(parameters, summaries, prior),
            df=self._df(parameters, summaries),
            offset_variances=self._offset_variances(parameters, summaries, prior),
        )
        expanded, basis, cell_shift = self.expansion(self.within_bounds(stepped), summaries, prior)
        return Step(expanded, change, basis, cell_shift)

    def within_bounds(self, parameters: Parameters) -> Parameters:
        return replace(
            parameters,
            dispersion=np.clip(parameters.dispersion, *self.dispersion_range),
            df=np.clip(parameters.df, *DF_RANGE),
            offset_variances=np.maximum(parameters.offset_variances, LEAST_OFFSET_VARIANCE),
        )

    def _offset_variances(self, parameters: Parameters, summaries: Summaries, prior: Prior) -> np.ndarray:
        """Take a scoring step for each τ². Where the data determine every offset, it lands on the best value."""
        variances = parameters.offset_variances.copy()
        unit = prior.unit(parameters)
        for index, level in enumerate(prior.levels):
            evidence = summaries.donors.offset_evidence
            current = parameters.offset_variances[index]
            squares = current**2 * evidence.of_levels.observed[index]
            n_informed = current * evidence.of_levels.expected[index]
            count = n_informed - level.spent(current)
            information = current**2 * evidence.information[index]

            ratio = level.common_ratio(current, unit)
            centre_step = prior.centre_step(
                gradient=squares / current - count,
                information=information,
                pull=level.offset_df * (ratio * unit / current - 1),
                precision=level.offset_df,
            )
            centre = np.maximum(ratio * np.exp(centre_step), level.least_ratio) * unit
            gradient = (squares + level.offset_df * centre) / current - count - level.offset_df
            curvature = information * count / np.maximum(n_informed, 1e-300) + level.offset_df
            variances[index] *= np.maximum(1 + gradient / np.maximum(curvature, 1e-300), SCALE_STEP_RANGE[0])
        return variances

    def _dispersion(self, parameters: Parameters, summaries: Summaries, prior: Prior) -> np.ndarray:
        within = summaries.slopes
        of_means = summaries.slopes_of_means
        prior_gradient, prior_information = prior.dispersion_slopes(parameters)
        gradient = within.dispersion + prior.dispersion_spent / 2
        centre_step = prior.centre_step(gradient, within.dispersion_information, prior_gradient, prior.alpha_precision)

        gradient = gradient + of_means.dispersion + prior_gradient + prior.alpha_precision * centre_step
        information = within.dispersion_information + of_means.dispersion_information + prior_information
        return parameters.dispersion * _pooled_factor(gradient, information, self.structure.noise_groups)

    def _df(self, parameters: Parameters, summaries: Summaries) -> np.ndarray:
        if not any(modality.family.has_df for modality in self.problem.modalities):
            return parameters.df
        slopes = summaries.slopes
        return parameters.df * _pooled_factor(slopes.df, slopes.df_information, self.problem.modality_of_feature)


def _pooled_factor(gradient: np.ndarray, information: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Take a scoring step for a scale that each group of features shares. It is exact for a Gaussian variance."""
    ratio = np.bincount(groups, gradient) / np.maximum(np.bincount(groups, information), 1e-300)
    return np.clip(1 + ratio, *SCALE_STEP_RANGE)[groups]
