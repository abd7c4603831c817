"""How far each unit's intercepts, loadings and residual variances lie from the fitted ones.

A unit is one donor's cells of one group. Each deviation is one Newton step from the fit, so nothing is refitted.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._model.structure import Structure
from .._posterior.cells import Posterior
from .._util import linalg
from .._util.grouping import cross, mean_by, rows_by, sum_by
from .._util.memory import require_memory
from .grouped_cells import GroupedCells
from .unit_sums import UnitSums, unit_sums

BYTES_PER_DEVIATION = 48
"""Six copies in double precision."""
RIDGE = 1e-6


class Deviations(NamedTuple):
    """Of one kind of parameter, with a column for each factor or a single one."""

    values: np.ndarray
    """(units, features, columns)."""
    variance: np.ndarray
    """What sampling cells alone gives each value, (units, features), to be multiplied by `stretch`."""
    stretch: np.ndarray
    """(units, columns)."""
    size: np.ndarray
    """How many cells' worth of information each value has, (units, features). With none it is undefined."""


class UnitDeviations(NamedTuple):
    """Residual variances come as ratios to the fitted ones."""

    loadings: Deviations
    intercepts: Deviations
    residual_variances: Deviations


class _Steps(NamedTuple):
    """`Deviations` before the spread of the scores is allowed for."""

    values: np.ndarray
    variance: np.ndarray
    size: np.ndarray

    @classmethod
    def join(cls, modalities: list[_Steps]) -> _Steps:
        return cls(
            values=np.concatenate([steps.values for steps in modalities], axis=1),
            variance=np.concatenate([steps.variance for steps in modalities], axis=1),
            size=np.concatenate([steps.size for steps in modalities], axis=1),
        )


def unit_deviations(posterior: Posterior, structure: Structure, grouped: GroupedCells) -> UnitDeviations:
    """Pass over the data once, and find every deviation of every unit."""
    n_units = len(grouped.units)
    n_deviations = n_units * posterior.problem.n_features * (structure.n_factors + 2)
    require_memory(BYTES_PER_DEVIATION * n_deviations, "Comparing these groups", "Use fewer groups.")
    modalities = []
    for index, sums in enumerate(unit_sums(posterior, grouped, structure.n_factors)):
        modalities.append(_ModalityInUnits(posterior, structure, grouped, index, sums))
    scores = posterior.scores[grouped.cells, : structure.n_factors]
    score_precision = _score_precision(scores, grouped)

    steps = _Steps.join([modality.loadings() for modality in modalities])
    loadings = Deviations(
        values=steps.values @ score_precision * (steps.size > 0)[:, :, None],
        variance=steps.variance,
        stretch=np.einsum("ukk->uk", score_precision),
        size=steps.size,
    )

    # Where a factor separates the groups, the fit bends its loadings to absorb a shift of intercepts. So follow each
    # group's loadings from its mean score to that of all cells, and compare the intercepts there.
    group_means = mean_by(grouped.group_of_unit[grouped.units.of_cell], scores, grouped.n_groups)
    distance = (group_means - scores.mean(axis=0))[grouped.group_of_unit]
    steps = _Steps.join([modality.intercepts() for modality in modalities])
    intercepts = Deviations(
        values=steps.values[:, :, None] - loadings.values @ distance[:, :, None],
        variance=steps.variance,
        stretch=1 + np.einsum("uk,ukl,ul->u", distance, score_precision, distance)[:, None],
        size=steps.size,
    )

    steps = _Steps.join([modality.residual_variances() for modality in modalities])
    residual_variances = Deviations(
        values=steps.values[:, :, None], variance=steps.variance, stretch=np.ones((n_units, 1)), size=steps.size
    )
    return UnitDeviations(loadings, intercepts, residual_variances)


def _scatter(scores: np.ndarray, unit_of_cell: np.ndarray, n_units: int) -> np.ndarray:
    """Sum the scores' outer products around each unit's mean, (units, factors, factors)."""
    n_factors = scores.shape[1]
    scatter = np.zeros((n_units, n_factors, n_factors))
    for unit, cells in enumerate(rows_by(unit_of_cell, n_units)):
        if len(cells):
            centred = scores[cells]
            centred -= centred.mean(axis=0)
            scatter[unit] = centred.T @ centred
    return scatter


def _score_precision(scores: np.ndarray, grouped: GroupedCells) -> np.ndarray:
    """Invert the scores' covariance within the units of each unit's group, (units, factors, factors)."""
    units = grouped.units
    scatter = sum_by(grouped.group_of_unit, _scatter(scores, units.of_cell, len(units)), grouped.n_groups)
    df = np.bincount(grouped.group_of_unit, weights=units.sizes - 1)
    covariance = scatter / np.maximum(df, 1)[:, None, None]
    return np.linalg.inv(covariance + RIDGE * np.eye(scores.shape[1]))[grouped.group_of_unit]


class _ModalityInUnits:
    """Turns one modality's sums into steps. Arrays are (units, features), with factors last where there are any."""

    def __init__(
        self, posterior: Posterior, structure: Structure, grouped: GroupedCells, index: int, sums: UnitSums
    ) -> None:
        self.posterior = posterior
        self.structure = structure
        self.grouped = grouped
        self.sums = sums
        self.modality = posterior.problem.modalities[index]

        has_modality = posterior.problem.observed[grouped.cells, index]
        self.cells = grouped.cells[has_modality]
        self.unit_of_cell = grouped.units.of_cell[has_modality]
        self.n_units = len(grouped.units)
        self.n_cells = np.maximum(np.bincount(self.unit_of_cell, minlength=self.n_units), 1)

        self.weight = np.maximum(sums.weight, 1e-12)
        self.intercept_step = sums.gradient / self.weight
        # A unit's intercept takes one degree of freedom from its slopes and variances.
        self.df = np.maximum(sums.n_observed - 1, 0)
        self.free_share = np.maximum(self.df, 1e-6) / np.maximum(sums.n_observed, 1)

    def intercepts(self) -> _Steps:
        """Add back the part of any shift that the samples' offsets and the linked residuals have taken up."""
        posterior = self.posterior
        features = self.modality.features
        links = self.structure.links

        sample_of_cell = posterior.problem.hierarchy.sample_of_cell[self.cells]
        pairs = cross(self.unit_of_cell, sample_of_cell)
        offsets = posterior.shared.donors.sample_offsets[sample_of_cell[pairs.first_row], features]
        in_offsets = sum_by(self.unit_of_cell[pairs.first_row], pairs.sizes[:, None] * offsets, self.n_units)
        link_scores = sum_by(self.unit_of_cell, posterior.scores[self.cells, links], self.n_units)
        in_links = link_scores @ posterior.parameters.loadings[features, links].T

        values = self.intercept_step + (in_offsets + in_links) / self.n_cells[:, None]
        return _Steps(values, variance=1 / self.weight, size=self.sums.n_observed)

    def loadings(self) -> _Steps:
        """Find the covariance of the residuals with the scores, beyond what the model expects."""
        posterior = self.posterior
        weight = self.weight * self.free_share
        products = self.sums.gradient_by_scores - self.sums.weight_by_scores * self.intercept_step[:, :, None]
        observed = products / weight[:, :, None]

        # Residuals go with the scores even under the model, since both come from the same noise.
        rows = self.cells if posterior.own_index is None else posterior.own_index[self.cells]
        packed = sum_by(self.unit_of_cell, posterior.own_covariance[rows], self.n_units)
        covariance = linalg.unpack(packed.T) / self.n_cells[:, None, None]
        expected = posterior.parameters.loadings[self.modality.features, : covariance.shape[1]] @ covariance

        return _Steps(observed - expected[:, :, : self.structure.n_factors], variance=1 / weight, size=self.df)

    def residual_variances(self) -> _Steps:
        """Find the ratio of the squared residuals to what the model expects."""
        sums = self.sums
        family = self.modality.family
        centred_squares = sums.squared_gradient - sums.gradient**2 / np.maximum(sums.n_observed, 1)
        explained, kept_share = self._explained_by_scores()
        expected = np.maximum((self.weight - sums.absorbed) * self.free_share * kept_share, 1e-12)

        variance = 2 / np.maximum(self.df, 1)
        if family.is_discrete:
            # Small counts have heavier tails than normal values.
            variance = variance + 1 / self.weight
        size = self.df if family.has_dispersion else np.zeros_like(self.df)
        return _Steps((centred_squares - explained) / expected, variance, size)

    def _explained_by_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Regress on the scores in each group, so that its loadings and factor variances don't count as noise.

        Return the sum of squares that this explains, and the share of the degrees of freedom that it leaves.
        """
        group = self.grouped.group_of_unit
        n_groups = self.grouped.n_groups
        n_factors = self.structure.n_factors
        scores = self.posterior.scores[self.cells, :n_factors]
        scatter = _scatter(scores, self.unit_of_cell, self.n_units)
        mean_scores = mean_by(self.unit_of_cell, scores, self.n_units)
        products = self.sums.gradient_by_scores - self.sums.gradient[:, :, None] * mean_scores[:, None]

        group_df = sum_by(group, self.df, n_groups)
        has_slopes = group_df > 2 * n_factors
        inverse_scatter = np.linalg.pinv(sum_by(group, scatter, n_groups), hermitian=True)
        group_slopes = sum_by(group, products, n_groups) @ inverse_scatter
        slopes = np.where(has_slopes[:, :, None], group_slopes, 0)[group]

        explained = np.einsum("upk,upk->up", 2 * products - slopes @ scatter, slopes)
        n_slopes = np.where(has_slopes, n_factors, 0)
        kept_share = 1 - n_slopes / np.maximum(group_df, 1)
        return explained, kept_share[group]
