"""Four criteria for the number of factors, and a recommendation from them."""

from __future__ import annotations

import numpy as np
import pandas as pd

from .._model.estimator import FactorModel
from .._model.fit import Fit
from .._model.posterior import Posterior
from .residual_sample import ResidualSample
from .residual_structure import ResidualStructure

CRITERIA = {
    "held_out": "held-out prediction",
    "eigenvalue": "eigenvalues",
    "bic": "BIC",
    "residual_correlation": "residual correlation",
}
LARGEST_VARIANCE_RATIO = 2.0
NEGLIGIBLE_CORRELATION, NEGLIGIBLE_SHARE = 0.01, 0.1
"""An excess of residual correlation that doesn't count: absolute, or as a share of what chance gives."""


def describe_fit(fit: Fit, posterior: Posterior, seed: int) -> dict[str, float]:
    """Measure one candidate on the cells that it was fitted to. `posterior` may hold only some of them."""
    rng, n_cells = np.random.default_rng(seed), int(fit.effects.sample_sizes.sum())
    residuals = ResidualStructure(ResidualSample.of(posterior, fit.layout.structure, rng, n_cells))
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


def predictable(model: FactorModel, trained: FactorModel) -> np.ndarray:
    """Mark the features to score a fold on, given the fits with and without it.

    A feature that varies almost only in the held-out donors is a surprise to every candidate, and so large a one that
    the slightest difference between them would outweigh all other features.
    """
    alike = np.abs(np.log(trained.feature_variance_ / model.feature_variance_)) < np.log(LARGEST_VARIANCE_RATIO)
    return np.concatenate([alike[own] | ~alike[own].any() for own in model.modalities_.values()])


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
