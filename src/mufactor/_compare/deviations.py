"""How far each unit's intercepts, loadings and residual variances lie from the fitted ones.

A unit is one donor's cells of one group. Each deviation is one Newton step from the fit, so nothing is refitted.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from .._model.problem import Modality
from .._model.structure import Structure
from .._posterior.cells import Posterior
from .._posterior.prediction import Prediction
from .._util import linalg
from .._util.grouping import ByGroup, mean_by, sum_by
from .._util.memory import require_memory


class Units(NamedTuple):
    """The cells in use, the unit of each, and each unit's donor and group."""

    cells: np.ndarray
    of_cell: np.ndarray
    donor: np.ndarray
    group: np.ndarray

    @classmethod
    def cross(cls, cells: np.ndarray, donors: np.ndarray, groups: np.ndarray) -> Units:
        """`donors` and `groups` are codes for these cells."""
        keys, of_cell = np.unique(donors.astype(np.intp) * (groups.max() + 1) + groups, return_inverse=True)
        donor, group = np.divmod(keys, groups.max() + 1)
        return cls(cells, of_cell, np.unique(donor, return_inverse=True)[1], group)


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


def unit_deviations(posterior: Posterior, structure: Structure, units: Units) -> dict[str, Deviations]:
    """Pass over the data once. Residual variances come as ratios to the fitted ones."""
    problem, n_units, n_factors = posterior.problem, len(units.group), structure.n_factors
    needed = 48 * n_units * problem.n_features * (n_factors + 2)
    require_memory(needed, "Comparing these groups", "Use fewer groups.")
    unit_of_cell = np.zeros(problem.n_cells, dtype=np.intp)
    unit_of_cell[units.cells] = units.of_cell
    cells = units.cells[np.argsort(units.of_cell, kind="stable")] if problem.blocks.in_memory else units.cells
    totals = posterior.total(partial(_tile_sums, unit_of_cell, posterior.scores[:, :n_factors]), cells)
    parts = [_Modality(posterior, structure, units, index, total.full(n_units)) for index, total in enumerate(totals)]
    scores = posterior.scores[units.cells, :n_factors]
    stretch, ones = _loading_stretch(scores, units), np.ones((n_units, 1))
    values, variance, size = _join(part.loadings() for part in parts)
    loadings = Deviations(values @ stretch * (size > 0)[:, :, None], variance, np.einsum("ukk->uk", stretch), size)

    # Where a factor separates the groups, the fit bends its loadings to absorb a shift of intercepts. So follow each
    # group's own loadings from its mean score to that of all cells, and compare the intercepts there.
    distance = (mean_by(units.group[units.of_cell], scores, units.group.max() + 1) - scores.mean(axis=0))[units.group]
    values, variance, size = _join(part.intercepts() for part in parts)
    values = values[:, :, None] - loadings.values @ distance[:, :, None]
    intercepts = Deviations(
        values, variance, ones + np.einsum("uk,ukl,ul->u", distance, stretch, distance)[:, None], size
    )

    values, variance, size = _join(part.variances() for part in parts)
    variances = Deviations(values[:, :, None], variance, ones, size)
    return {"loadings": loadings, "intercepts": intercepts, "residual_variances": variances}


def _join(modalities: Iterable[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    return [np.concatenate(arrays, axis=1) for arrays in zip(*modalities, strict=True)]


def _tile_sums(unit_of_cell: np.ndarray, scores: np.ndarray, predictions: list[Prediction]) -> tuple[ByGroup, ...]:
    cells = predictions[0].cells
    present, unit = np.unique(unit_of_cell[cells], return_inverse=True)
    regressors = np.column_stack([np.ones(len(cells)), scores[cells]])
    members = [np.flatnonzero(unit == index) for index in range(len(present))] if len(present) > 1 else [np.s_[:]]
    return tuple(
        ByGroup(present, np.stack([_sums(regressors[rows], *(a[rows] for a in entries)) for rows in members]))
        for entries in map(_entries, predictions)
    )


def _entries(prediction: Prediction) -> tuple[np.ndarray, ...]:
    seen = ~np.isnan(prediction.values)
    if prediction.modality.family.is_conjugate and seen.all():
        # The commonest case needs none of the objective that `sites` evaluates.
        weight = np.broadcast_to(1 / prediction.noise.dispersion, seen.shape)
        return (prediction.values - prediction.mean) * weight, weight, prediction.variance, seen
    gradient, weight = prediction.sites.gradient, prediction.sites.weight
    return gradient, weight, prediction.leverage / np.maximum(weight, 1e-300), seen


def _sums(
    regressors: np.ndarray, gradient: np.ndarray, weight: np.ndarray, variance: np.ndarray, seen: np.ndarray
) -> np.ndarray:
    is_constant = weight.strides[0] == 0
    weighted = np.outer(regressors.sum(axis=0), weight[0]) if is_constant else regressors.T @ weight
    squares = np.einsum("np,np->p", gradient, gradient)
    absorbed = (
        weight[0] ** 2 * variance.sum(axis=0) if is_constant else np.einsum("np,np,np->p", weight, weight, variance)
    )
    return np.vstack([regressors.T @ gradient, weighted, squares, absorbed, np.count_nonzero(seen, axis=0)])


def _scatter(scores: np.ndarray, unit_of_cell: np.ndarray, n_units: int) -> np.ndarray:
    """Sum the scores' outer products around each unit's mean."""
    order, edges = np.argsort(unit_of_cell, kind="stable"), np.cumsum(np.bincount(unit_of_cell, minlength=n_units))
    centred = (own - own.sum(axis=0) / max(len(own), 1) for own in np.split(scores[order], edges[:-1]))
    return np.stack([own.T @ own for own in centred])


def _loading_stretch(scores: np.ndarray, units: Units) -> np.ndarray:
    """Invert the scores' covariance within the units of each unit's group."""
    n_units, n_groups = len(units.group), units.group.max() + 1
    n_free = np.bincount(units.group, np.bincount(units.of_cell) - 1)
    covariance = sum_by(units.group, _scatter(scores, units.of_cell, n_units), n_groups)
    covariance /= np.maximum(n_free, 1)[:, None, None]
    return np.linalg.inv(covariance + 1e-6 * np.eye(scores.shape[1]))[units.group]


class _Modality:
    """One modality's sums by unit. Each method returns values, their sampling variances and their sizes."""

    def __init__(self, posterior: Posterior, structure: Structure, units: Units, index: int, sums: np.ndarray) -> None:
        self.posterior, self.structure, self.units = posterior, structure, units
        self.modality: Modality = posterior.problem.modalities[index]
        observed = posterior.problem.observed[units.cells, index]
        self.cells, self.unit_of_cell = units.cells[observed], units.of_cell[observed]
        gradient, weight = np.split(sums[:, :-3], 2, axis=1)
        self.squares, self.absorbed, self.count = sums[:, -3:].swapaxes(0, 1)
        self.gradient, self.weight = gradient[:, 0], np.maximum(weight[:, 0], 1e-12)
        self.step = self.gradient / self.weight
        self.cross, self.weighted_scores = gradient[:, 1:].mT, weight[:, 1:].mT
        """Sums of the scores times the gradients, and times the weights: (units, features, factors)."""
        self.n_free = np.maximum(self.count - 1, 0)
        self.free_share = np.maximum(self.n_free, 1e-6) / np.maximum(self.count, 1)

    def intercepts(self) -> tuple[np.ndarray, ...]:
        posterior, features, links = self.posterior, self.modality.features, self.structure.links
        hierarchy, shape = posterior.problem.hierarchy, (len(self.count), posterior.problem.hierarchy.n_samples)
        pairs, counts = np.unique(
            self.unit_of_cell * shape[1] + hierarchy.sample_of_cell[self.cells], return_counts=True
        )
        unit, sample = np.divmod(pairs, shape[1])
        # The donors' offsets and the linked residuals have taken up part of any shift.
        taken = sum_by(unit, counts[:, None] * posterior.shared.donors.sample_offsets[sample, features], shape[0])
        linked = sum_by(self.unit_of_cell, posterior.scores[self.cells, links], shape[0])
        taken += linked @ posterior.parameters.loadings[features, links].T
        return self.step + taken / self._n_cells()[:, None], 1 / self.weight, self.count

    def loadings(self) -> tuple[np.ndarray, ...]:
        posterior, n_factors, weight = self.posterior, self.structure.n_factors, self.weight * self.free_share
        own = posterior.own_covariance[self.cells if posterior.own_index is None else posterior.own_index[self.cells]]
        covariance = linalg.unpack(sum_by(self.unit_of_cell, own, len(weight)).T) / self._n_cells()[:, None, None]
        # Residuals go with the scores even under the model, since both come from the same noise.
        expected = posterior.parameters.loadings[self.modality.features, : covariance.shape[1]] @ covariance
        cross = self.cross - self.weighted_scores * self.step[:, :, None]
        return cross / weight[:, :, None] - expected[:, :, :n_factors], 1 / weight, self.n_free

    def variances(self) -> tuple[np.ndarray, ...]:
        family = self.modality.family
        squares, kept = self._without_scores(self.squares - self.gradient**2 / np.maximum(self.count, 1))
        expected = np.maximum((self.weight - self.absorbed) * self.free_share * kept, 1e-12)
        variance = 2 / np.maximum(self.n_free, 1) + family.is_discrete / self.weight
        return squares / expected, variance, self.n_free * family.has_dispersion

    def _without_scores(self, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Regress on the scores in each group, so that its own loadings and factor variances don't count as noise."""
        group, n_factors = self.units.group, self.structure.n_factors
        scores = self.posterior.scores[self.cells, :n_factors]
        scatter = _scatter(scores, self.unit_of_cell, len(group))
        own = self.cross - self.gradient[:, :, None] * mean_by(self.unit_of_cell, scores, len(group))[:, None]
        pooled, cross, n_free = (sum_by(group, a, group.max() + 1) for a in (scatter, own, self.n_free))
        n_slopes = n_factors * (n_free > 2 * n_factors)
        slopes = (cross @ np.linalg.pinv(pooled, hermitian=True) * (n_slopes > 0)[:, :, None])[group]
        squares = squares - np.einsum("upk,upk->up", 2 * own - slopes @ scatter, slopes)
        return squares, (1 - n_slopes / np.maximum(n_free, 1))[group]

    def _n_cells(self) -> np.ndarray:
        return np.maximum(np.bincount(self.unit_of_cell, minlength=len(self.count)), 1)
