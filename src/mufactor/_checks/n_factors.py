"""Four criteria for the number of factors, and a recommendation from them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from .._data.inputs import Observations
from .._fit.fitting import fit_identified, refit, warn_unless_converged
from .._fit.inference import infer, log_likelihood
from .._fit.result import FitResult
from .._model.levels import Hierarchy
from .._model.options import Options
from .._posterior.cells import Posterior
from .._util.grouping import deal
from .._util.messages import logger
from .._util.subsample import pick
from .residual_structure import ResidualStructure
from .residuals import ResidualSample, enough_cells

CRITERIA = {
    "held_out": "held-out prediction",
    "eigenvalue": "eigenvalues",
    "bic": "BIC",
    "residual_correlation": "residual correlation",
}
LARGEST_VARIANCE_RATIO = 2.0
NEGLIGIBLE_CORRELATION, NEGLIGIBLE_SHARE = 0.01, 0.1
"""An excess of residual correlation that doesn't count: absolute, or as a share of what chance gives."""


FEWEST_DONORS = 3


def compare_candidates(
    observations: Observations, options: Options, numbers: list[int], n_folds: int, progress: bool
) -> pd.DataFrame:
    """Fit each number of factors, to all cells and without each fold, and recommend one. `options.rng` is a number."""
    descriptions = {}
    log_likelihoods = {}
    folds = None
    # The largest goes first, so that one that the data can't identify is refused at once.
    for n_factors in tqdm(numbers[::-1], "Candidates", delay=3, leave=False, disable=not progress):
        fit, posterior = fit_identified(observations, replace(options, n_factors=n_factors))
        folds = folds or _Folds(posterior.problem.hierarchy, n_folds, options.rng)
        sized = _with_size_factors(observations, fit, posterior)
        descriptions[n_factors] = describe_fit(fit, _thinned(fit, posterior, sized, options.rng), options.rng)
        log_likelihoods[n_factors] = folds.log_likelihoods(fit, sized)
    assert folds is not None
    predictions = compare_predictions(np.array([log_likelihoods[number] for number in numbers]), folds.sizes)
    table = predictions.join(pd.DataFrame([descriptions[number] for number in numbers]))
    return recommend(table.set_axis(pd.Index(numbers, name="n_factors")))


def _with_size_factors(observations: Observations, fit: FitResult, posterior: Posterior) -> Observations:
    """Fix each cell's size factors, so that every subset of the cells keeps them."""
    size_factors = {}
    for modality, log_size in zip(fit.schema.modalities, posterior.problem.log_size.T, strict=True):
        if modality.depth.method != "none":
            size_factors[modality.name] = np.exp(log_size) * modality.depth.typical
    return replace(observations, size_factors=size_factors)


def _thinned(fit: FitResult, posterior: Posterior, observations: Observations, seed: int) -> Posterior:
    """Keep as many cells as the residuals' correlations need."""
    problem = posterior.problem
    size = enough_cells(problem.n_features)
    cells = pick(np.arange(problem.n_cells), size, np.random.default_rng(seed), problem.hierarchy.sample_of_cell)
    if len(cells) == problem.n_cells:
        return posterior
    return infer(fit, observations.take(cells), start=posterior.scores[cells, : fit.n_factors])


class _Folds:
    """The cells that each fold holds out, and the features that it is scored on. Both serve every candidate."""

    def __init__(self, hierarchy: Hierarchy, n_folds: int, seed: int) -> None:
        units = hierarchy.donor_of_cell
        if hierarchy.n_donors < FEWEST_DONORS:
            logger.info("With fewer than %d donors of several cells, the folds hold out cells.", FEWEST_DONORS)
            units = np.arange(len(units))
        self.of_cell = deal(units, n_folds, np.random.default_rng(seed))
        self.sizes = np.bincount(self.of_cell)
        self.scored: dict[int, np.ndarray] = {}

    def log_likelihoods(self, fit: FitResult, observations: Observations) -> list[float]:
        totals = []
        for fold in range(len(self.sizes)):
            trained = _train(fit, observations.take(np.flatnonzero(self.of_cell != fold)))
            is_scored = fit.features.over_inputs(self.scored.setdefault(fold, predictable(fit, trained)), fill=False)
            held_out = observations.take(np.flatnonzero(self.of_cell == fold))
            modalities = {}
            for name, aligned in held_out.modalities.items():
                kept = is_scored[fit.features.inputs_of(name)]
                modalities[name] = replace(aligned, columns=np.where(kept, np.arange(len(kept)), -1))
            totals.append(log_likelihood(trained, replace(held_out, modalities=modalities)))
        return totals


def _train(fit: FitResult, observations: Observations) -> FitResult:
    # A warm start would carry over what the fit has learnt from the held-out donors.
    try:
        trained, _ = refit(fit, observations, fit.options, warm=False)
    except ValueError as error:
        raise ValueError(
            f"The model can't be fitted without one fold of donors: {str(error).rstrip('.')}. "
            "Leave out any modality or feature that only one or two donors have."
        ) from error
    warn_unless_converged(trained)
    return trained


def describe_fit(fit: FitResult, posterior: Posterior, seed: int) -> dict[str, float]:
    """Measure one candidate on the cells that it was fitted to. `posterior` may hold only some of them."""
    rng, n_cells = np.random.default_rng(seed), fit.n_cells
    residuals = ResidualStructure(ResidualSample.of(posterior, fit.structure, rng, n_cells))
    spectrum, (spread, chance) = residuals.spectrum(rng), residuals.spread()
    # A mean square over m pairs exceeds its expectation by 2.33 √(2 / m) once in a hundred.
    n_pairs = max(np.isfinite(residuals.correlation).sum() / 2, 1)
    allowance = max(NEGLIGIBLE_CORRELATION**2, (NEGLIGIBLE_SHARE + 2.33 * np.sqrt(2 / n_pairs)) * chance**2)
    return {
        "eigenvalue": spectrum.values[0],
        "eigenvalue_limit": spectrum.noise_limit,
        "bic": np.log(n_cells) * fit.n_parameters - 2 * fit.objectives[-1],
        "residual_correlation": spread,
        "residual_correlation_limit": np.sqrt(chance**2 + allowance),
    }


def predictable(fit: FitResult, trained: FitResult) -> np.ndarray:
    """Mark the fitted features to score a fold on, given the fits with and without it.

    A feature that varies almost only in the held-out donors is a surprise to every candidate, and so large a one that
    the slightest difference between them would outweigh all other features.
    """
    alike = np.abs(np.log(trained.total_variance / fit.total_variance)) < np.log(LARGEST_VARIANCE_RATIO)
    return np.concatenate([alike[own] | ~alike[own].any() for own in fit.schema.spans])


def compare_predictions(log_likelihoods: np.ndarray, sizes: np.ndarray) -> pd.DataFrame:
    """Take the held-out log-likelihoods, (candidates, folds), and the folds' cell counts.

    Folds differ far more than candidates do, so the standard error is that of the paired difference from the best.
    """
    per_cell = log_likelihoods.sum(axis=1) / sizes.sum()
    best, n_folds = per_cell.argmax(), len(sizes)
    deviations = log_likelihoods - log_likelihoods[best] - np.outer(per_cell - per_cell[best], sizes)
    se = np.sqrt(n_folds / (n_folds - 1) * (deviations**2).sum(axis=1)) / sizes.sum()
    return pd.DataFrame({"held_out": per_cell, "held_out_gap": per_cell - per_cell[best], "held_out_se": se})


def choices(table: pd.DataFrame) -> dict[str, int | None]:
    """Find the fewest factors that satisfy each criterion, or `None` where no candidate does."""
    enough = {
        "held_out": table["held_out_gap"] + table["held_out_se"] >= 0,
        "eigenvalue": table["eigenvalue"] <= table["eigenvalue_limit"],
        "bic": table["bic"] == table["bic"].min(),
        "residual_correlation": table["residual_correlation"] <= table["residual_correlation_limit"],
    }
    return {name: int(met.idxmax()) if met.any() else None for name, met in enough.items()}


def agree(table: pd.DataFrame) -> bool:
    """Say whether all criteria choose the same candidate."""
    return len(set(choices(table).values())) == 1


def recommend(table: pd.DataFrame) -> pd.DataFrame:
    """Follow held-out prediction, which alone doesn't assume that the model is right. Add who agrees, and a note."""
    chosen, candidates = choices(table), table.index
    recommended = candidates == chosen["held_out"]
    return table.assign(
        chosen_by=[", ".join(name for name in chosen if chosen[name] == n) for n in candidates],
        recommended=recommended,
        note=np.where(recommended, _note(table), ""),
    )


def _note(table: pd.DataFrame) -> str:
    chosen, candidates = choices(table), table.index
    best = chosen["held_out"]
    verdicts = (f"{CRITERIA[name]} {f'over {candidates[-1]}' if n is None else n}" for name, n in chosen.items())
    note = f"All four criteria choose {best}." if agree(table) else f"The criteria disagree: {', '.join(verdicts)}."
    if best == candidates[-1] and not agree(table):
        return f"{note} Prediction is still improving at the largest candidate, so try larger ones."
    if best == candidates[0] and candidates[0] > 1:
        return f"{note} That is the smallest candidate, so fewer may do."
    return note
