"""Refit to resampled donors, align the factors, and measure how far they move."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import orthogonal_procrustes
from scipy.optimize import linear_sum_assignment

from .._fit.estimates import Estimates
from .._fit.result import FitResult
from .._util import linalg
from .._util.grouping import deal

DEFAULT_RESAMPLES = {"jackknife": 15, "bootstrap": 100}
STABLE = 0.9


class Resample(NamedTuple):
    """The cells to refit."""

    cells: np.ndarray
    copy: np.ndarray
    """For each of them, how often its unit had been drawn before."""
    left_out: np.ndarray
    """The units that are absent."""


@dataclass(frozen=True)
class Scheme:
    """A way to resample units of cells. `unit_of_cell` holds codes without gaps."""

    method: str
    unit_of_cell: np.ndarray
    n_resamples: int
    fold_of_cell: np.ndarray

    @classmethod
    def of(cls, method: str, unit_of_cell: np.ndarray, n_resamples: int, rng: np.random.Generator) -> Scheme:
        folds = deal(unit_of_cell, n_resamples, rng) if method == "jackknife" else unit_of_cell
        return cls(method, unit_of_cell, int(folds.max()) + 1 if method == "jackknife" else n_resamples, folds)

    @property
    def inflation(self) -> float:
        """The estimate's variance, as a multiple of the variance among the refits."""
        n_folds = self.fold_of_cell.max() + 1
        return float((n_folds - 1) ** 2 / n_folds if self.method == "jackknife" else n_folds / (n_folds - 1))

    @property
    def df(self) -> float:
        """Degrees of freedom for intervals. A few large donors leave fewer than their number suggests."""
        sizes = np.bincount(self.fold_of_cell).astype(float)
        return float(np.clip(sizes.sum() ** 2 / (sizes @ sizes) - 1, 1, self.n_resamples - 1))

    def resamples(self, rng: np.random.Generator) -> Iterator[Resample]:
        n_units = self.unit_of_cell.max() + 1
        for index in range(self.n_resamples):
            if self.method == "jackknife":
                times = (self.fold_of_cell != index).astype(np.intp)
            else:
                times = np.bincount(rng.integers(n_units, size=n_units), minlength=n_units)[self.unit_of_cell]
            cells = np.repeat(np.arange(len(times)), times)
            copy = np.arange(len(cells)) - (np.cumsum(times) - times)[cells]
            yield Resample(cells, copy, np.unique(self.unit_of_cell[times == 0]))


class RefitSpread(NamedTuple):
    """How far the refits lie from each other. Arrays cover the fitted features, in the data's units."""

    loadings_se: np.ndarray
    psi_se: np.ndarray
    congruence: np.ndarray
    """Of each factor's standardised loadings with those of its match in each refit, (refits, factors)."""
    aligned_congruence: np.ndarray
    """The same once the refit has been turned onto the fit."""


def spread(fit: FitResult, refits: Iterable[FitResult], inflation: float) -> RefitSpread:
    """Hold one refit at a time."""
    estimates = Estimates(fit)
    n_programs, scale = fit.structure.n_programs, np.sqrt(estimates.total_variance)[:, None]
    reference, standardised = estimates.loadings, fit.standardised_loadings
    total, squares, matched, turned = 0.0, 0.0, [], []
    for refit in refits:
        loadings = Estimates(refit).loadings / scale
        aligned = turn_onto(loadings, refit.factor_covariance, standardised, fit.factor_covariance, n_programs)
        change = np.column_stack([aligned * scale - reference, Estimates(refit).psi - estimates.psi])
        total, squares = total + change, squares + change**2
        matched.append(matched_congruence(standardised, loadings, n_programs))
        turned.append(np.diag(congruence(standardised, aligned)))
    se = np.sqrt(inflation * np.maximum(squares - total**2 / len(matched), 0) / (len(matched) - 1))
    return RefitSpread(se[:, :-1], se[:, -1], np.array(matched), np.array(turned))


def turn_onto(
    loadings: np.ndarray, covariance: np.ndarray, target: np.ndarray, target_covariance: np.ndarray, n_programs: int
) -> np.ndarray:
    """Describe a model's loadings on the axes nearest to `target`. Programs can only change sign."""
    aligned, free = loadings * np.where((loadings * target).sum(axis=0) < 0, -1, 1), np.s_[n_programs:]
    if loadings.shape[1] > n_programs:
        # Correlated factors are turned in their uncorrelated form, and then given the target's correlations.
        root, own = linalg.root(target_covariance[free, free]), loadings[:, free] @ linalg.root(covariance[free, free])
        aligned[:, free] = own @ orthogonal_procrustes(own, target[:, free] @ root)[0] @ np.linalg.inv(root)
    return aligned


def congruence(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Find Tucker's congruence, the absolute cosine, of every column of `first` with every column of `second`."""
    norms = np.outer(np.linalg.norm(first, axis=0), np.linalg.norm(second, axis=0))
    return np.minimum(np.abs(first.T @ second) / np.maximum(norms, 1e-300), 1)


def matched_congruence(reference: np.ndarray, loadings: np.ndarray, n_programs: int) -> np.ndarray:
    """Pair the free factors one to one, and each program with itself."""
    cosines = congruence(reference, loadings)
    free = cosines[n_programs:, n_programs:]
    return np.r_[np.diag(cosines)[:n_programs], free[linear_sum_assignment(free, maximize=True)]]


def stability(found: RefitSpread, inflation: float, factor_names: list[str]) -> pd.DataFrame:
    """Estimate each factor's congruence with what unlimited donors would give.

    Jackknife refits share most of their data, so their angles to the fit are widened as their variance is.
    """

    def widened(cosines: np.ndarray) -> np.ndarray:
        return 1 / np.sqrt(1 + inflation * np.mean(1 / np.maximum(cosines, 1e-6) ** 2 - 1, axis=0))

    table = pd.DataFrame(index=pd.Index(factor_names, dtype=object, name="factor"))
    table["stability"] = widened(found.congruence)
    table["aligned_stability"] = widened(found.aligned_congruence)
    table["least_congruence"] = found.congruence.min(axis=0)
    return table.assign(stable=table["stability"] >= STABLE)
