"""A mixture's EM steps, and its evidence.

There are C classes, K factors, U units, and L levels in F columns. `levels` is (U, F), as in `Cells`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from .._util.grouping import sum_by
from .cells import Cells
from .densities import Densities, Summary, recentred
from .mixture import Mixture

COVARIANCE_PRIOR = 2
"""A class's covariance is pulled toward the typical one with the weight of this many cells for each factor."""
SCALE_PRIOR = 2
"""Its κ is pulled toward the typical one with the weight of this many donors."""
LEAST_TYPICAL_SCALE = 1e-3
MOST_TYPICAL_SCALE = 10
CONCENTRATIONS = np.geomspace(0.5, 4096, 14)
TINY_COUNT = 1e-6
"""Added to a number of cells that may be zero, before dividing by it."""

MOST_ADAPTING_STEPS = 100
ADAPTING_TOL = 1e-4
SHIFT_STEPS = 5
"""For this many steps only new levels' shifts move, so that no class's effect has to stand in for them."""


class Run(NamedTuple):
    """The end of some EM steps."""

    mixture: Mixture
    evidence: np.ndarray
    """Each class's part of the approximate log marginal likelihood, before the last update, (C,)."""
    n_steps: int
    converged: bool


def run(mixture: Mixture, cells: Cells, n_steps: int, tol: float = 0, families: np.ndarray | None = None) -> Run:
    """Take EM steps, until one changes the log-likelihood by less than `tol` for each cell.

    With `families`, all that classes share is held fixed, so that each family is a problem of its own.
    """
    previous = -np.inf
    step = 0
    while True:
        step += 1
        densities = mixture.densities(cells, families)
        summary = densities.summarise()
        updated = _update(mixture, densities, summary, hold_shared=families is not None)
        log_likelihood = summary.log_likelihood.sum() / summary.counts.sum()
        converged = bool(abs(log_likelihood - previous) < tol)
        if converged or step == n_steps:
            evidence = _evidence(mixture, densities, summary)
            return Run(mixture=updated, evidence=evidence, n_steps=step, converged=converged)
        mixture = updated
        previous = log_likelihood


def adapt(mixture: Mixture, cells: Cells, new_levels: np.ndarray, new_units: np.ndarray) -> Mixture:
    """Infer the effects of new levels, marked (L,), and the proportions of new units, (U,). The classes stay fixed."""
    if not new_levels.any() and not new_units.any():
        return mixture
    previous = -np.inf
    for step in range(MOST_ADAPTING_STEPS):
        summary = mixture.densities(cells).summarise()
        moved = _locate(mixture, cells.levels, summary, is_free=new_levels, hold_means=True)
        if step < SHIFT_STEPS:
            mixture = replace(mixture, shifts=moved.shifts)
        else:
            mixture = replace(moved, counts=np.where(new_units[:, None], summary.counts, mixture.counts))
        log_likelihood = summary.log_likelihood.sum() / cells.n_cells
        # Each likelihood is from before its step, and both of those compared must include the effects.
        if step >= SHIFT_STEPS + 2 and abs(log_likelihood - previous) < ADAPTING_TOL:
            break
        previous = log_likelihood
    return mixture


def _update(old: Mixture, densities: Densities, summary: Summary, *, hold_shared: bool) -> Mixture:
    """Take the maximisation step."""
    levels = densities.cells.levels
    sizes = summary.counts.sum(axis=0)
    new = _locate(old, levels, summary, is_free=np.ones(len(old.shifts), bool), hold_shifts=hold_shared)
    scatter = recentred(summary.scatter, summary.residuals, summary.counts, new.centres(levels) - densities.centres)
    # One class has no others to learn typical values from.
    learn_from_classes = not hold_shared and old.n_classes > 1

    effect_scales = old.effect_scales.copy()
    typical_scales = old.typical_scales.copy()
    level_counts = new.level_counts(levels)
    for column, span in enumerate(_column_spans(levels)):
        old_scales = old.effect_scales[column]
        effects = new.effects[span]
        squares = effects.transpose(1, 2, 0) @ effects.transpose(1, 0, 2)
        scatter += squares / old_scales[:, None, None]
        # MacKay's update: the effects' size, over the number of them that the data determine.
        effect_sizes = (squares * old.precisions).sum(axis=(1, 2)) / old.n_factors
        n_determined = (1 - 1 / (1 + level_counts[span] * old_scales)).sum(axis=0)
        if learn_from_classes:
            pooled = effect_sizes.sum() / n_determined.sum()
            typical_scales[column] = np.clip(pooled, LEAST_TYPICAL_SCALE, MOST_TYPICAL_SCALE)
        effect_scales[column] = (effect_sizes + SCALE_PRIOR * typical_scales[column]) / (n_determined + SCALE_PRIOR)

    weights = (sizes + 1) / (sizes + 1).sum()
    typical_covariance = old.typical_covariance
    if hold_shared:
        weights *= old.weights.sum()
    else:
        typical_covariance = _floored((scatter.sum(axis=0) + typical_covariance) / (sizes.sum() + 1), old.floor)
    prior_cells = COVARIANCE_PRIOR * old.n_factors
    covariances = (scatter + prior_cells * typical_covariance) / (sizes + prior_cells)[:, None, None]
    return replace(
        new,
        covariances=_floored(covariances, old.floor),
        weights=weights,
        effect_scales=effect_scales,
        concentration=_best_concentration(summary.counts, weights) if learn_from_classes else old.concentration,
        typical_covariance=typical_covariance,
        typical_scales=typical_scales,
    )


def _locate(
    old: Mixture,
    levels: np.ndarray,
    summary: Summary,
    *,
    is_free: np.ndarray,
    hold_means: bool = False,
    hold_shifts: bool = False,
) -> Mixture:
    """Update the counts and means, and the shifts and effects of the free levels, marked (L,), a column at a time."""
    counted = replace(old, counts=summary.counts)
    level_counts = counted.level_counts(levels)
    means = old.means
    all_shifts = old.shifts.copy()
    all_effects = old.effects.copy()
    residuals = summary.residuals
    if not levels.size and not hold_means:
        means = means + residuals.sum(axis=0) / (summary.counts.sum(axis=0)[:, None] + TINY_COUNT)

    for column, span in enumerate(_column_spans(levels)):
        level_of_unit = levels[:, column] - span.start
        scales = old.effect_scales[column]
        counts = level_counts[span]
        old_centres = means + all_shifts[span, None] + all_effects[span]
        averages = old_centres + sum_by(level_of_unit, residuals, len(counts)) / (counts[..., None] + TINY_COUNT)

        # The effects are integrated out of these two regressions, or they would trade places for many steps.
        weights = (counts / (1 + counts * scales) + 1e-9)[..., None]
        shifts = all_shifts[span]
        if not hold_shifts:
            shifts = _best_shifts(old, averages - means, weights)
            if not hold_means:
                # What all levels share belongs to the means.
                shifts -= shifts.mean(axis=0)
        unshifted = averages - shifts[:, None]
        if not hold_means:
            means = (weights * unshifted).sum(axis=0) / weights.sum(axis=0)
        effects = weights * scales[:, None] * (unshifted - means)

        free = is_free[span]
        all_shifts[span][free] = shifts[free]
        all_effects[span][free] = effects[free]
        moves = means + all_shifts[span, None] + all_effects[span] - old_centres
        residuals = residuals - summary.counts[..., None] * moves[level_of_unit]
    return replace(counted, means=means, shifts=all_shifts, effects=all_effects)


def _best_shifts(mixture: Mixture, deviations: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Pool each level's deviations from the classes' means, (levels, C, K), with weights, (levels, C, 1)."""
    precision = np.tensordot(weights[..., 0], mixture.precisions, 1) + mixture.shift_precision
    pull = ((weights * deviations).transpose(1, 0, 2) @ mixture.precisions).sum(axis=0)
    return np.linalg.solve(precision, pull[..., None])[..., 0]


def _best_concentration(counts: np.ndarray, weights: np.ndarray) -> float:
    """Choose the concentration under which the units' counts, (U, C), are likeliest."""
    unit_sizes = counts.sum(axis=1)
    log_likelihoods = []
    for concentration in CONCENTRATIONS:
        of_classes = _dirichlet_terms(counts, concentration * weights).sum()
        log_likelihoods.append(of_classes - _dirichlet_terms(unit_sizes, concentration))
    return float(CONCENTRATIONS[np.argmax(log_likelihoods)])


def _evidence(mixture: Mixture, densities: Densities, summary: Summary) -> np.ndarray:
    """Find each class's part of the log marginal likelihood, (C,)."""
    n_factors = mixture.n_factors
    levels = densities.cells.levels

    # The proportions are integrated out exactly.
    evidence = summary.log_likelihood - (summary.counts * densities.log_priors).sum(axis=0)
    evidence += _dirichlet_terms(summary.counts, mixture.concentration * mixture.weights)

    # The effects and the covariances are integrated out by Laplace's method.
    level_counts = mixture.level_counts(levels)
    for span, scales in zip(_column_spans(levels), mixture.effect_scales, strict=True):
        effects = mixture.effects[span].transpose(1, 0, 2)
        evidence -= ((effects @ mixture.precisions) * effects).sum(axis=(1, 2)) / scales / 2
        evidence -= n_factors / 2 * np.log1p(level_counts[span] * scales).sum(axis=0)
    prior_cells = COVARIANCE_PRIOR * n_factors
    ratio = mixture.precisions @ mixture.typical_covariance
    divergence = np.trace(ratio, axis1=1, axis2=2) - n_factors - np.linalg.slogdet(ratio).logabsdet
    evidence -= prior_cells / 2 * divergence
    evidence -= n_factors * (n_factors + 1) / 4 * np.log1p(summary.counts.sum(axis=0) / prior_cells)

    # A class's mean and weight are charged as in the Bayesian information criterion.
    return evidence - (n_factors + 1) / 2 * np.log(densities.cells.n_cells)


def _column_spans(levels: np.ndarray) -> list[slice]:
    """Find where each column's levels lie among all levels."""
    return [slice(column.min(), column.max() + 1) for column in levels.T]


def _dirichlet_terms(counts: np.ndarray, prior: np.ndarray | float) -> np.ndarray:
    """Sum the terms of the Dirichlet-multinomial log-likelihood over the units, which are the rows."""
    return (gammaln(counts + prior) - gammaln(prior)).sum(axis=0)


def _floored(covariances: np.ndarray, floor: float) -> np.ndarray:
    """No class can be tighter than the measurement error."""
    variances, axes = np.linalg.eigh(covariances)
    return (axes * np.maximum(variances, floor)[..., None, :]) @ axes.mT
