"""Refit to resampled donors, align the factors, and measure how far they move. There are p features and K factors."""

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
"""The congruence from which a factor counts as stable."""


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
    """The cells of a fold are left out or drawn together. In the bootstrap, each unit is a fold."""

    @classmethod
    def of(cls, method: str, unit_of_cell: np.ndarray, n_resamples: int, rng: np.random.Generator) -> Scheme:
        fold_of_cell = unit_of_cell
        if method == "jackknife":
            fold_of_cell = deal(unit_of_cell, n_resamples, rng)
            # There are no more folds than units.
            n_resamples = int(fold_of_cell.max()) + 1
        return cls(method=method, unit_of_cell=unit_of_cell, n_resamples=n_resamples, fold_of_cell=fold_of_cell)

    @property
    def inflation(self) -> float:
        """The estimate's variance, as a multiple of the variance among the refits."""
        n_folds = self.fold_of_cell.max() + 1
        if self.method == "jackknife":
            return float((n_folds - 1) ** 2 / n_folds)
        return float(n_folds / (n_folds - 1))

    @property
    def df(self) -> float:
        """Degrees of freedom for intervals. A few large donors leave fewer than their number suggests."""
        sizes = np.bincount(self.fold_of_cell).astype(float)
        effective_folds = sizes.sum() ** 2 / (sizes @ sizes)
        return float(np.clip(effective_folds - 1, 1, self.n_resamples - 1))

    def resamples(self, rng: np.random.Generator) -> Iterator[Resample]:
        n_units = self.unit_of_cell.max() + 1
        for index in range(self.n_resamples):
            if self.method == "jackknife":
                n_copies = (self.fold_of_cell != index).astype(np.intp)
            else:
                drawn_units = rng.integers(n_units, size=n_units)
                n_copies = np.bincount(drawn_units, minlength=n_units)[self.unit_of_cell]
            cells = np.repeat(np.arange(len(n_copies)), n_copies)
            first_copy = np.cumsum(n_copies) - n_copies
            yield Resample(
                cells=cells,
                copy=np.arange(len(cells)) - first_copy[cells],
                left_out=np.unique(self.unit_of_cell[n_copies == 0]),
            )


class RefitSpread(NamedTuple):
    """How far the refits lie from each other. Arrays cover the fitted features, in the data's units."""

    loadings_se: np.ndarray
    """(p, K)."""
    psi_se: np.ndarray
    """(p,)."""
    congruence: np.ndarray
    """Of each factor's standardised loadings with those of its match in each refit, (refits, K)."""
    aligned_congruence: np.ndarray
    """The same once the refit has been turned onto the fit."""


def spread(fit: FitResult, refits: Iterable[FitResult], inflation: float) -> RefitSpread:
    """Compare the refits with the fit, holding one at a time."""
    estimates = Estimates(fit)
    n_programs = fit.structure.n_programs
    scale = np.sqrt(estimates.total_variance)[:, None]
    # Shrinkage depends on the axes, and would hide how much the estimates vary.
    target = estimates.unshrunk_loadings / scale

    # The columns are the changes in the loadings, and then in ψ.
    sums = np.zeros((len(target), fit.n_factors + 1))
    squares = np.zeros_like(sums)
    congruences = []
    aligned_congruences = []
    for refit in refits:
        refitted = Estimates(refit)
        loadings = refitted.unshrunk_loadings / scale
        if fit.options.nonnegative:
            # Such factors can't be turned, only paired.
            aligned = loadings[:, linear_sum_assignment(congruence(target, loadings), maximize=True)[1]]
        else:
            aligned = turn_onto(loadings, refit.factor_covariance, target, fit.factor_covariance, n_programs)
        changes = np.column_stack([(aligned - target) * scale, refitted.psi - estimates.psi])
        sums += changes
        squares += changes**2
        congruences.append(matched_congruence(target, loadings, n_programs))
        aligned_congruences.append(np.diag(congruence(target, aligned)))

    n_refits = len(congruences)
    centred_squares = np.maximum(squares - sums**2 / n_refits, 0)
    se = np.sqrt(inflation * centred_squares / (n_refits - 1))
    return RefitSpread(
        loadings_se=se[:, :-1],
        psi_se=se[:, -1],
        congruence=np.array(congruences),
        aligned_congruence=np.array(aligned_congruences),
    )


def turn_onto(
    loadings: np.ndarray, covariance: np.ndarray, target: np.ndarray, target_covariance: np.ndarray, n_programs: int
) -> np.ndarray:
    """Describe a model's loadings, (p, K), on the axes nearest to `target`. Programs can only change sign."""
    signs = np.where((loadings * target).sum(axis=0) < 0, -1, 1)
    aligned = loadings * signs
    if loadings.shape[1] > n_programs:
        # Correlated factors are turned in their uncorrelated form, and then given the target's correlations.
        free = np.s_[n_programs:]
        target_root = linalg.root(target_covariance[free, free])
        uncorrelated = loadings[:, free] @ linalg.root(covariance[free, free])
        rotation, _ = orthogonal_procrustes(uncorrelated, target[:, free] @ target_root)
        aligned[:, free] = uncorrelated @ rotation @ np.linalg.inv(target_root)
    return aligned


def congruence(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Find Tucker's congruence, the absolute cosine, of every column of `first` with every column of `second`."""
    norms = np.outer(np.linalg.norm(first, axis=0), np.linalg.norm(second, axis=0))
    return np.minimum(np.abs(first.T @ second) / np.maximum(norms, 1e-300), 1)


def matched_congruence(reference: np.ndarray, loadings: np.ndarray, n_programs: int) -> np.ndarray:
    """Pair the free factors one to one, and each program with itself. Give each pair's congruence, (K,)."""
    cosines = congruence(reference, loadings)
    of_programs = np.diag(cosines)[:n_programs]
    among_free = cosines[n_programs:, n_programs:]
    rows, columns = linear_sum_assignment(among_free, maximize=True)
    return np.concatenate([of_programs, among_free[rows, columns]])


def stability(found: RefitSpread, inflation: float, factor_names: list[str]) -> pd.DataFrame:
    """Estimate each factor's congruence with what unlimited donors would give."""
    table = pd.DataFrame(index=pd.Index(factor_names, dtype=object, name="factor"))
    table["stability"] = _widened(found.congruence, inflation)
    table["aligned_stability"] = _widened(found.aligned_congruence, inflation)
    table["least_congruence"] = found.congruence.min(axis=0)
    table["stable"] = table["stability"] >= STABLE
    return table


def _widened(cosines: np.ndarray, inflation: float) -> np.ndarray:
    """Pool the refits' cosines, (refits, K), into one for each factor.

    Jackknife refits share most of their data, so their angles to the fit are widened as their variance is.
    """
    squared_tangents = 1 / np.maximum(cosines, 1e-6) ** 2 - 1
    return 1 / np.sqrt(1 + inflation * squared_tangents.mean(axis=0))
