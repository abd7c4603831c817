"""A Gaussian mixture with random effects of donors and batches on each class: its parameters, EM step and evidence."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from .._util.grouping import rows_by, sum_by
from .cells import Cells, Densities, Summary, recentred

COVARIANCE_PRIOR = 2
"""A class's covariance is pulled toward the typical one with the weight of this many cells for each factor."""
SCALE_PRIOR = 2
"""Its κ is pulled toward the typical one with the weight of this many donors."""
CONCENTRATIONS = np.geomspace(0.5, 4096, 14)
_CLASS_AXIS = {"means": 0, "covariances": 0, "weights": 0, "effects": 1, "effect_scales": 1, "counts": 1}


@dataclass(frozen=True)
class Mixture:
    """With C classes, K factors, U units, and L levels in F columns: the donor and each batch column."""

    means: np.ndarray
    covariances: np.ndarray
    """Within a class and a unit, the floor of measurement error included, (C, K, K)."""
    weights: np.ndarray
    shifts: np.ndarray
    """What a level adds to all classes, (L, K)."""
    effects: np.ndarray
    """What it adds to each class, (L, C, K)."""
    effect_scales: np.ndarray
    """κ: the covariance of a column's effects on a class, as a multiple of the class's own, (F, C)."""
    counts: np.ndarray
    """(U, C)."""
    concentration: float
    """Of the Dirichlet distribution of the units' proportions."""
    typical_covariance: np.ndarray
    typical_scales: np.ndarray
    shift_precision: np.ndarray
    floor: float
    """The error variance that every cell has in every direction."""

    @classmethod
    def of_one_class(cls, cells: Cells, floor: float) -> Mixture:
        """Start from centred cells, with no effects."""
        (n_units, n_columns), size = cells.levels.shape, cells.values.shape[1]
        n_levels, covariance = cells.levels.max(initial=-1) + 1, floor * np.eye(size)
        for index, excess in enumerate(cells.excess_errors):
            # This leaves out the directions in which a cell is all error.
            own = cells.values[cells.error_index == index] @ np.linalg.inv(np.eye(size) + excess / 10)
            covariance = covariance + own.T @ own / len(cells.values)
        return cls(
            means=np.zeros((1, size)),
            covariances=covariance[None],
            weights=np.ones(1),
            shifts=np.zeros((n_levels, size)),
            effects=np.zeros((n_levels, 1, size)),
            effect_scales=np.full((n_columns, 1), 0.1),
            counts=np.zeros((n_units, 1)),
            concentration=8.0,
            typical_covariance=covariance,
            typical_scales=np.full(n_columns, 0.1),
            shift_precision=np.linalg.inv(covariance),
            floor=floor,
        )

    @property
    def n_classes(self) -> int:
        return len(self.means)

    @property
    def proportions(self) -> np.ndarray:
        counts = self.counts + self.concentration * self.weights
        return counts / counts.sum(axis=1, keepdims=True)

    @cached_property
    def precisions(self) -> np.ndarray:
        return np.linalg.inv(self.covariances)

    def offsets(self, levels: np.ndarray) -> np.ndarray:
        """Add up each unit's shifts and effects, (U, C, K)."""
        return (self.effects + self.shifts[:, None])[levels].sum(axis=1)

    def level_counts(self, levels: np.ndarray) -> np.ndarray:
        """Count each level's cells in each class, (L, C)."""
        counts = np.zeros(self.effects.shape[:2])
        np.add.at(counts, levels, self.counts[:, None])
        return counts

    def take(self, classes: np.ndarray) -> Mixture:
        return replace(self, **{name: getattr(self, name).take(classes, axis) for name, axis in _CLASS_AXIS.items()})

    def join(self, other: Mixture) -> Mixture:
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in _CLASS_AXIS}
        joined: dict[str, Any] = {name: np.concatenate(pair, _CLASS_AXIS[name]) for name, pair in pairs.items()}
        return replace(self, **joined)

    def densities(self, cells: Cells, families: np.ndarray | None = None) -> Densities:
        # Charging for the effects' uncertainty keeps a few cells from fitting an effect to themselves.
        uncertainty = (1 / (1 / self.effect_scales + self.level_counts(cells.levels)[cells.levels])).sum(axis=1)
        log_priors = np.log(self.proportions) - self.means.shape[1] / 2 * uncertainty
        families = np.zeros(self.n_classes, np.intp) if families is None else families
        return Densities(cells, self.means + self.offsets(cells.levels), self.covariances, log_priors, families)


class Run(NamedTuple):
    """The end of some EM steps."""

    mixture: Mixture
    evidence: np.ndarray
    """Each class's part of the approximate log marginal likelihood, before the last update."""
    n_steps: int
    converged: bool


def run(mixture: Mixture, cells: Cells, n_steps: int, tol: float = 0, families: np.ndarray | None = None) -> Run:
    """Take EM steps, until one changes the log-likelihood by less than `tol` for each cell.

    With `families`, all that classes share is held fixed, so that each family is a problem of its own.
    """
    previous, step = -np.inf, 0
    while True:
        densities = mixture.densities(cells, families)
        summary, step = densities.summarise(), step + 1
        updated = _update(mixture, cells.levels, densities.centres, summary, shared=families is None)
        likelihood = summary.log_likelihood.sum() / summary.counts.sum()
        if (converged := bool(abs(likelihood - previous) < tol)) or step == n_steps:
            return Run(updated, _evidence(mixture, densities, summary), step, converged)
        mixture, previous = updated, likelihood


def adapt(mixture: Mixture, cells: Cells, new_levels: np.ndarray, new_units: np.ndarray) -> Mixture:
    """Infer the effects of new levels and the proportions of new units, with the classes held fixed."""
    previous = -np.inf
    for step in range(100 if new_levels.any() or new_units.any() else 0):
        densities = mixture.densities(cells)
        summary = densities.summarise()
        # The shifts settle first, so that no class's effect has to stand in for them.
        moved = _locate(replace(mixture, counts=summary.counts), cells.levels, summary, new_levels, hold_means=True)
        counts = np.where(new_units[:, None] & (step >= 5), summary.counts, mixture.counts)
        mixture = replace(moved, counts=counts, effects=moved.effects if step >= 5 else mixture.effects)
        likelihood = summary.log_likelihood.sum() / len(cells.values)
        if step > 6 and abs(likelihood - previous) < 1e-4:
            break
        previous = likelihood
    return mixture


def expected_offsets(mixture: Mixture, cells: Cells, weights: np.ndarray) -> np.ndarray:
    """Average the offsets of each cell's unit over the classes, with these weights, (N, K)."""
    offsets, out = mixture.offsets(cells.levels), np.empty(cells.values.shape)
    for unit, rows in enumerate(rows_by(cells.unit, len(offsets))):
        out[rows] = weights[rows] @ offsets[unit]
    return out


def _update(old: Mixture, levels: np.ndarray, centres: np.ndarray, summary: Summary, *, shared: bool) -> Mixture:
    counts, sizes, size = summary.counts, summary.counts.sum(axis=0), old.means.shape[1]
    new = _locate(replace(old, counts=counts), levels, summary, np.ones(len(old.shifts), bool), hold_shifts=not shared)
    scatter = recentred(summary.scatter, summary.residuals, counts, new.means + new.offsets(levels) - centres)
    scales, typical_scales, level_counts = old.effect_scales.copy(), old.typical_scales.copy(), new.level_counts(levels)
    for column, rows in enumerate(_columns(levels)):
        squares = new.effects[rows].transpose(1, 2, 0) @ new.effects[rows].transpose(1, 0, 2)
        scatter += squares / scales[column][:, None, None]
        # MacKay's update: the effects' size, over the number of them that the data determine.
        found = (squares * old.precisions).sum(axis=(1, 2)) / size
        determined = (1 - 1 / (1 + level_counts[rows] * scales[column])).sum(axis=0)
        if shared and old.n_classes > 1:
            typical_scales[column] = np.clip(found.sum() / determined.sum(), 1e-3, 10)
        scales[column] = (found + SCALE_PRIOR * typical_scales[column]) / (determined + SCALE_PRIOR)
    typical, concentration, prior = old.typical_covariance, old.concentration, COVARIANCE_PRIOR * size
    weights = (sizes + 1) / (sizes + 1).sum() * (1 if shared else old.weights.sum())
    if shared:
        typical = _floored((scatter.sum(axis=0) + typical) / (sizes.sum() + 1), old.floor)
        fits = [_dirichlet(counts, c * weights).sum() - _dirichlet(counts.sum(axis=1), c) for c in CONCENTRATIONS]
        concentration = float(CONCENTRATIONS[np.argmax(fits)]) if old.n_classes > 1 else concentration
    return replace(
        new,
        covariances=_floored((scatter + prior * typical) / (sizes + prior)[:, None, None], old.floor),
        weights=weights,
        effect_scales=scales,
        concentration=concentration,
        typical_covariance=typical,
        typical_scales=typical_scales,
    )


def _locate(
    old: Mixture,
    levels: np.ndarray,
    summary: Summary,
    free: np.ndarray,
    *,
    hold_means: bool = False,
    hold_shifts: bool = False,
) -> Mixture:
    """Update the means, and the shifts and effects of the `free` levels, a column at a time."""
    means, shifts, effects, residuals = old.means, old.shifts.copy(), old.effects.copy(), summary.residuals
    if not levels.size and not hold_means:
        means = means + residuals.sum(axis=0) / (old.counts.sum(axis=0)[:, None] + 1e-6)
    level_counts = old.level_counts(levels)
    for rows, own, scale in zip(_columns(levels), levels.T, old.effect_scales, strict=True):
        counts, shift, before = level_counts[rows], shifts[rows], means + shifts[rows, None] + effects[rows]
        averages = before + sum_by(own - rows.start, residuals, len(counts)) / (counts[..., None] + 1e-6)
        # The effects are integrated out of these two regressions, or they would trade places for many steps.
        weights = (counts / (1 + counts * scale) + 1e-9)[..., None]
        if not hold_shifts:
            precision = np.tensordot(weights[..., 0], old.precisions, 1) + old.shift_precision
            pull = ((weights * (averages - means)).transpose(1, 0, 2) @ old.precisions).sum(axis=0)
            shift = np.linalg.solve(precision, pull[..., None])[..., 0]
            shift -= 0 if hold_means else shift.mean(axis=0)
        if not hold_means:
            means = (weights * (averages - shift[:, None])).sum(axis=0) / weights.sum(axis=0)
        effect = weights * scale[:, None] * (averages - shift[:, None] - means)
        shifts[rows][free[rows]], effects[rows][free[rows]] = shift[free[rows]], effect[free[rows]]
        moves = means + shifts[rows, None] + effects[rows] - before
        residuals = residuals - old.counts[..., None] * moves[own - rows.start]
    return replace(old, means=means, shifts=shifts, effects=effects)


def _evidence(mixture: Mixture, densities: Densities, summary: Summary) -> np.ndarray:
    """Integrate out the proportions exactly, and the effects and covariances by Laplace's method.

    A class's mean and weight are charged as in the Bayesian information criterion.
    """
    size, counts, levels = mixture.means.shape[1], summary.counts, densities.cells.levels
    evidence = summary.log_likelihood - (counts * densities.log_priors).sum(axis=0)
    evidence += _dirichlet(counts, mixture.concentration * mixture.weights)
    level_counts = mixture.level_counts(levels)
    for rows, scale in zip(_columns(levels), mixture.effect_scales, strict=True):
        effects = mixture.effects[rows].transpose(1, 0, 2)
        evidence -= ((effects @ mixture.precisions) * effects).sum(axis=(1, 2)) / scale / 2
        evidence -= size / 2 * np.log1p(level_counts[rows] * scale).sum(axis=0)
    ratio, prior = mixture.precisions @ mixture.typical_covariance, COVARIANCE_PRIOR * size
    evidence -= prior / 2 * (np.trace(ratio, axis1=1, axis2=2) - size - np.linalg.slogdet(ratio)[1])
    evidence -= size * (size + 1) / 4 * np.log1p(counts.sum(axis=0) / prior)
    return evidence - (size + 1) / 2 * np.log(len(densities.cells.values))


def _columns(levels: np.ndarray) -> list[slice]:
    return [slice(own.min(), own.max() + 1) for own in levels.T]


def _dirichlet(counts: np.ndarray, prior: np.ndarray | float) -> np.ndarray:
    return (gammaln(counts + prior) - gammaln(prior)).sum(axis=0)


def _floored(covariances: np.ndarray, floor: float) -> np.ndarray:
    """No class can be tighter than the measurement error."""
    values, vectors = np.linalg.eigh(covariances)
    return (vectors * np.maximum(values, floor)[..., None, :]) @ vectors.mT
