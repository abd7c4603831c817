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
FEWEST_DONORS = 3
LARGEST_VARIANCE_RATIO = 2.0
"""A feature isn't scored in a fold if leaving the fold out changes its variance by more than this."""
NEGLIGIBLE_CORRELATION = 0.01
"""An excess of residual correlation that doesn't count."""
NEGLIGIBLE_SHARE = 0.1
"""The same, as a share of the mean square that chance gives."""
ONCE_IN_A_HUNDRED = 2.33
"""The 99th percentile of the standard normal distribution."""


def compare_candidates(
    observations: Observations, options: Options, numbers: list[int], n_folds: int, progress: bool
) -> pd.DataFrame:
    """Fit each number of factors, to all cells and without each fold, and recommend one. `options.rng` is a number."""
    descriptions = {}
    log_likelihoods = {}
    folds = None
    # The largest goes first, so that one that the data can't identify is refused at once.
    for n_factors in tqdm(numbers[::-1], "Candidates", delay=3, leave=False, disable=not progress):
        fit, posterior = fit_identified(observations, replace(options, n_factors=n_factors), quiet=folds is not None)
        if folds is None:
            folds = _Folds(posterior.problem.hierarchy, n_folds, options.rng)
        sized = _with_size_factors(observations, fit, posterior)
        descriptions[n_factors] = describe_fit(fit, _thinned(fit, posterior, sized, options.rng), options.rng)
        log_likelihoods[n_factors] = folds.log_likelihoods(fit, sized)
    assert folds is not None
    predictions = compare_predictions(np.array([log_likelihoods[number] for number in numbers]), folds.sizes)
    table = predictions.join(pd.DataFrame([descriptions[number] for number in numbers]))
    table.index = pd.Index(numbers, name="n_factors")
    by_default, _ = fit_identified(observations, replace(options, n_factors=None), quiet=True)
    return recommend(table, n_supported=by_default.structure.n_free)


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
    rng = np.random.default_rng(seed)
    cells = pick(np.arange(problem.n_cells), size, rng, strata=problem.hierarchy.sample_of_cell)
    if len(cells) == problem.n_cells:
        return posterior
    return infer(fit, observations.take(cells), start=posterior.scores[cells, : fit.n_factors])


class _Folds:
    """The cells that each fold holds out, and the features that it is scored on. Both serve every candidate."""

    def __init__(self, hierarchy: Hierarchy, n_folds: int, seed: int) -> None:
        unit_of_cell = hierarchy.donor_of_cell
        if hierarchy.n_donors < FEWEST_DONORS:
            logger.info("With fewer than %d donors of several cells, the folds hold out cells.", FEWEST_DONORS)
            unit_of_cell = np.arange(len(unit_of_cell))
        self.of_cell = deal(unit_of_cell, n_folds, np.random.default_rng(seed))
        self.sizes = np.bincount(self.of_cell)
        self.scored: dict[int, np.ndarray] = {}

    def log_likelihoods(self, fit: FitResult, observations: Observations) -> list[float]:
        """Score each fold under a fit to the others."""
        totals = []
        for fold in range(len(self.sizes)):
            trained = _train(fit, observations.take(np.flatnonzero(self.of_cell != fold)))
            if fold not in self.scored:
                self.scored[fold] = predictable(fit, trained)
            held_out = observations.take(np.flatnonzero(self.of_cell == fold))
            totals.append(log_likelihood(trained, _keep_features(held_out, fit, self.scored[fold])))
        return totals


def _keep_features(observations: Observations, fit: FitResult, is_kept: np.ndarray) -> Observations:
    """Treat all but the marked fitted features, (p,), as not measured."""
    is_kept_input = fit.features.over_inputs(is_kept, fill=False)
    modalities = {}
    for name, aligned in observations.modalities.items():
        kept = is_kept_input[fit.features.inputs_of(name)]
        modalities[name] = replace(aligned, columns=np.where(kept, np.arange(len(kept)), -1))
    return replace(observations, modalities=modalities)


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
    rng = np.random.default_rng(seed)
    residuals = ResidualStructure(ResidualSample.of(posterior, fit.structure, rng, n_fitted=fit.n_cells))
    spectrum = residuals.spectrum(rng)
    spread, chance = residuals.spread()
    # A mean square over m pairs has a relative error of √(2 / m).
    n_pairs = max(np.isfinite(residuals.correlation).sum() / 2, 1)
    allowed_share = NEGLIGIBLE_SHARE + ONCE_IN_A_HUNDRED * np.sqrt(2 / n_pairs)
    allowance = max(NEGLIGIBLE_CORRELATION**2, allowed_share * chance**2)
    return {
        "eigenvalue": spectrum.values[0],
        "eigenvalue_limit": spectrum.noise_limit,
        # `fit.bic` is NaN unless the fit is an exact maximum, and candidates are compared regardless.
        "bic": np.log(fit.n_cells) * fit.n_parameters - 2 * fit.log_likelihood,
        "residual_correlation": spread,
        "residual_correlation_limit": np.sqrt(chance**2 + allowance),
    }


def predictable(fit: FitResult, trained: FitResult) -> np.ndarray:
    """Mark the fitted features to score a fold on, (p,), given the fits with and without it.

    A feature that varies almost only in the held-out donors is a surprise to every candidate, and so large a one that
    the slightest difference between them would outweigh all other features.
    """
    is_scored = np.abs(np.log(trained.total_variance / fit.total_variance)) < np.log(LARGEST_VARIANCE_RATIO)
    for span in fit.schema.spans:
        # No modality is left out whole.
        if not is_scored[span].any():
            is_scored[span] = True
    return is_scored


def compare_predictions(log_likelihoods: np.ndarray, sizes: np.ndarray) -> pd.DataFrame:
    """Take the held-out log-likelihoods, (candidates, folds), and the folds' cell counts.

    Folds differ far more than candidates do, so the standard error is that of the paired difference from the best.
    """
    n_folds = len(sizes)
    per_cell = log_likelihoods.sum(axis=1) / sizes.sum()
    best = per_cell.argmax()
    gaps = per_cell - per_cell[best]
    deviations = log_likelihoods - log_likelihoods[best] - np.outer(gaps, sizes)
    se = np.sqrt(n_folds / (n_folds - 1) * (deviations**2).sum(axis=1)) / sizes.sum()
    return pd.DataFrame({"held_out": per_cell, "held_out_gap": gaps, "held_out_se": se})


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


def recommend(table: pd.DataFrame, n_supported: int | None = None) -> pd.DataFrame:
    """Follow held-out prediction, which alone doesn't assume that the model is right. Add who agrees, and a note."""
    chosen = choices(table)
    chosen_by = []
    for n_factors in table.index:
        criteria = [name for name, choice in chosen.items() if choice == n_factors]
        chosen_by.append(", ".join(criteria))
    recommended = table.index == chosen["held_out"]
    note = _note(table)
    if n_supported not in (None, chosen["held_out"]):
        note += f" Without `n_factors`, a fit takes {n_supported}, as many as are above the noise in these cells."
    return table.assign(chosen_by=chosen_by, recommended=recommended, note=np.where(recommended, note, ""))


def _note(table: pd.DataFrame) -> str:
    chosen = choices(table)
    best = chosen["held_out"]
    smallest = table.index[0]
    largest = table.index[-1]
    if agree(table):
        note = f"All four criteria choose {best}."
    else:
        verdicts = []
        for name, choice in chosen.items():
            verdict = f"over {largest}" if choice is None else str(choice)
            verdicts.append(f"{CRITERIA[name]} {verdict}")
        note = f"The criteria disagree: {', '.join(verdicts)}."
        if best == largest:
            return f"{note} Prediction is still improving at the largest candidate, so try larger ones."
    if best == smallest and smallest > 1:
        return f"{note} That is the smallest candidate, so fewer may do."
    return note
