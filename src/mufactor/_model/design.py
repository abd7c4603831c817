"""One design matrix for all covariates, and which of its columns act where."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .._util.formula import Encoder, columns_of
from .._util.grouping import mean_by
from .._util.linalg import dependent_columns
from .._util.messages import listing, unknown
from .levels import Hierarchy

LATENT = -1


@dataclass(frozen=True)
class Term:
    """A formula, and the modality that it acts on: an index, `LATENT` for the factors, or `None` for all."""

    encoder: Encoder
    target: int | None
    columns: np.ndarray
    """Where its columns stand in the design."""


@dataclass(frozen=True)
class Design:
    """The intercept, then every covariate column, centred and scaled."""

    terms: list[Term]
    names: list[str]
    center: np.ndarray
    scale: np.ndarray

    @property
    def n_columns(self) -> int:
        return len(self.names)

    def acts_on(self, target: int) -> np.ndarray:
        """Say which columns act on a modality, or on the factors."""
        mask = np.zeros(self.n_columns, dtype=bool)
        mask[0] = target != LATENT
        for term in self.terms:
            if term.target == target or (term.target is None and target != LATENT):
                mask[term.columns] = True
        return mask

    def encode(self, obs: pd.DataFrame | None, modalities: Sequence[str], observed: np.ndarray) -> np.ndarray:
        """Make the (cells, columns) matrix. A cell that lacks a modality may lack its covariates, and gets NaN."""
        matrix = np.full((len(observed), self.n_columns), np.nan)
        matrix[:, 0] = 1

        def place(term: Term, table: pd.DataFrame, cells: np.ndarray) -> None:
            if len(cells):
                values = term.encoder.encode(table.iloc[cells]).to_numpy()
                matrix[np.ix_(cells, term.columns)] = (values - self.center[term.columns]) / self.scale[term.columns]

        for term in self.terms:
            table, needed = _table(term.encoder.formula, term.target, obs, modalities, observed)
            # The other cells' values serve only to impute, so they may be absent or have new levels.
            with suppress(KeyError, ValueError):
                complete = table[columns_of(term.encoder.formula)].notna().all(axis=1).to_numpy()
                place(term, table, np.flatnonzero(complete & ~needed & np.isnan(matrix[:, term.columns]).any(axis=1)))
            place(term, table, np.flatnonzero(needed))
        return matrix

    @classmethod
    def learn(
        cls,
        covariates: str | Mapping[str, str] | None,
        latent_covariates: str | None,
        obs: pd.DataFrame | None,
        modalities: Sequence[str],
        observed: np.ndarray,
    ) -> tuple[Design, np.ndarray]:
        """Learn the encoding, check that every coefficient is identified, and return it with the matrix."""
        terms, names, columns = [], ["Intercept"], [np.ones(len(observed))]
        for formula, target in _formulas(covariates, latent_covariates, modalities):
            table, cells = _table(formula, target, obs, modalities, observed)
            table = table[cells]
            encoder = Encoder.learn(formula, table)
            places = []
            for name, values in encoder.encode(table).items():
                column = np.full(len(observed), np.nan)
                column[cells] = values
                places.append(_place(str(name), column, names, columns))
            terms.append(Term(encoder, target, np.array(places, dtype=np.intp)))
        matrix = np.column_stack(columns)
        center, scale = np.nanmean(matrix, axis=0), np.nanstd(matrix, axis=0)
        center[0], scale[scale <= 1e-12 * np.abs(center)] = 0, 1
        design = cls(terms, names, center, scale)
        matrix = (matrix - center) / scale
        design._check_rank(np.nan_to_num(matrix), modalities, observed)
        return design, design.encode(obs, modalities, observed) if np.isnan(matrix).any() else matrix

    def _check_rank(self, matrix: np.ndarray, modalities: Sequence[str], observed: np.ndarray) -> None:
        for index, modality in enumerate(modalities if self.terms else ()):
            checks = [(np.flatnonzero(self.acts_on(index)), observed[:, index])]
            if self.acts_on(LATENT).any():
                checks.append(
                    (np.flatnonzero(self.acts_on(index) | self.acts_on(LATENT)), np.asarray(observed.any(axis=1)))
                )
            for columns, rows in checks:
                if dependent := dependent_columns(matrix[:, columns][rows]):
                    raise ValueError(
                        f"The covariates of {modality!r} are rank deficient: "
                        f"{listing((self.names[columns[i]] for i in dependent), 12)} depend on each other. "
                        "Leave one of these terms out."
                    )


def _place(name: str, column: np.ndarray, names: list[str], columns: list[np.ndarray]) -> int:
    """Share a column that an earlier modality has with the same values, or else add it."""
    for place, (other_name, other) in enumerate(zip(names, columns, strict=True)):
        if other_name == name and not (np.abs(other - column) > 0).any():
            np.copyto(other, column, where=np.isnan(other))
            return place
    names.append(name)
    columns.append(column)
    return len(names) - 1


def _formulas(
    covariates: str | Mapping[str, str] | None, latent_covariates: str | None, modalities: Sequence[str]
) -> list[tuple[str, int | None]]:
    formulas: list[tuple[str, int | None]] = []
    if isinstance(covariates, Mapping):
        for name in covariates.keys() - set(modalities):
            raise KeyError(unknown("modality", name, modalities))
        formulas = [(covariates[name], i) for i, name in enumerate(modalities) if covariates.get(name) is not None]
    elif covariates is not None:
        formulas = [(covariates, None)]
    if latent_covariates is None:
        return formulas
    if both := {name for formula, _ in formulas for name in columns_of(formula)} & set(columns_of(latent_covariates)):
        raise ValueError(
            f"{listing(sorted(both))} is in both `covariates` and `latent_covariates`, and its effects on features "
            "and on factors can't be told apart. Keep it in one."
        )
    return [*formulas, (latent_covariates, LATENT)]


def _table(
    formula: str, target: int | None, obs: pd.DataFrame | None, modalities: Sequence[str], observed: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray]:
    if not isinstance(obs, pd.DataFrame) or len(obs) != len(observed):
        raise ValueError(f"{formula!r} needs `obs`: a DataFrame with a row for each of the {len(observed)} cells.")
    if target is None or target == LATENT:
        return obs, np.ones(len(obs), dtype=bool)
    own = {name: obs[key] for name in columns_of(formula) if (key := f"{modalities[target]}:{name}") in obs}
    return obs.assign(**own), observed[:, target]


def fill_gaps(matrix: np.ndarray, hierarchy: Hierarchy) -> tuple[np.ndarray, np.ndarray | None]:
    """Replace NaN by the column's mean in the cell's sample, else its donor, else zero. Also give the variance left.

    A covariate of donors then stays constant within donors.
    """
    if not (missing := np.isnan(matrix)).any():
        return matrix, None
    matrix, variance = np.nan_to_num(matrix), missing.astype(np.float32)
    for column in np.flatnonzero(missing.any(axis=0) & ~missing.all(axis=0)):
        known = ~missing[:, column]
        for unit in (hierarchy.donor_of_cell, hierarchy.sample_of_cell):
            means, gaps = (
                mean_by(unit[known], matrix[known, column], unit.max() + 1),
                ~known & np.isin(unit, unit[known]),
            )
            matrix[gaps, column], variance[gaps, column] = (
                means[unit[gaps]],
                np.var(matrix[known, column] - means[unit[known]]),
            )
    return matrix, variance
