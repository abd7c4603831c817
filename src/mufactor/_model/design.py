"""One design matrix for all covariates, and which of its columns act where."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .._util.formula import Encoder, check_codes, check_spelling, columns_of
from .._util.grouping import mean_by
from .._util.labels import by_modality
from .._util.linalg import dependent_columns
from .._util.messages import listing
from .levels import Hierarchy

LATENT = -1
"""In place of a modality's index: the factors."""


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
        is_modality = target != LATENT
        mask[0] = is_modality  # The factors have no intercept.
        for term in self.terms:
            if term.target == target or (term.target is None and is_modality):
                mask[term.columns] = True
        return mask

    def encode(self, obs: pd.DataFrame | None, modalities: Sequence[str], observed: np.ndarray) -> np.ndarray:
        """Make the (cells, columns) matrix. A cell that lacks a modality may lack its covariates, and gets NaN.

        `observed` says which cells have which modality, (cells, modalities).
        """
        matrix = np.full((len(observed), self.n_columns), np.nan)
        matrix[:, 0] = 1
        for term in self.terms:
            table, needed = _table(term.encoder.formula, term.target, obs, modalities, observed)
            # The other cells' values serve only to impute, so they may be absent or have new levels.
            with suppress(KeyError, ValueError):
                has_values = table[columns_of(term.encoder.formula)].notna().all(axis=1).to_numpy()
                is_unfilled = np.isnan(matrix[:, term.columns]).any(axis=1)
                self._fill(matrix, term, table, np.flatnonzero(has_values & is_unfilled & ~needed))
            self._fill(matrix, term, table, np.flatnonzero(needed))
        return matrix

    def _fill(self, matrix: np.ndarray, term: Term, table: pd.DataFrame, cells: np.ndarray) -> None:
        """Write one term's columns for some cells."""
        if len(cells):
            values = term.encoder.encode(table.iloc[cells]).to_numpy()
            matrix[np.ix_(cells, term.columns)] = (values - self.center[term.columns]) / self.scale[term.columns]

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
        check_formulas(covariates, latent_covariates, obs if isinstance(obs, pd.DataFrame) else ())
        terms = []
        names = ["Intercept"]
        columns = [np.ones(len(observed))]
        for formula, target in _formulas(covariates, latent_covariates, modalities):
            table, needed = _table(formula, target, obs, modalities, observed)
            if target != LATENT:
                check_codes(formula, table)
            table = table[needed]
            encoder = Encoder.learn(formula, table)
            places = []
            for name, values in encoder.encode(table).items():
                column = np.full(len(observed), np.nan)
                column[needed] = values
                places.append(_place(str(name), column, names, columns))
            terms.append(Term(encoder, target, columns=np.array(places, dtype=np.intp)))

        matrix = np.column_stack(columns)
        center = np.nanmean(matrix, axis=0)
        center[0] = 0
        scale = np.nanstd(matrix, axis=0)
        is_constant = scale <= 1e-12 * np.abs(center)
        scale[is_constant] = 1
        matrix = (matrix - center) / scale

        design = cls(terms, names, center, scale)
        design._check_rank(np.nan_to_num(matrix), modalities, observed)
        if np.isnan(matrix).any():
            # Cells that lack a modality may still have its covariates.
            matrix = design.encode(obs, modalities, observed)
        return design, matrix

    def _check_rank(self, matrix: np.ndarray, modalities: Sequence[str], observed: np.ndarray) -> None:
        """Check each modality's columns in its own cells, and together with the factors' columns in all cells."""
        if not self.terms:
            return
        of_factors = self.acts_on(LATENT)
        has_data = np.asarray(observed.any(axis=1))
        for index, modality in enumerate(modalities):
            of_modality = self.acts_on(index)
            self._refuse_dependent(modality, matrix, cells=observed[:, index], acting=of_modality)
            if of_factors.any():
                self._refuse_dependent(modality, matrix, cells=has_data, acting=of_modality | of_factors)

    def _refuse_dependent(self, modality: str, matrix: np.ndarray, cells: np.ndarray, acting: np.ndarray) -> None:
        columns = np.flatnonzero(acting)
        dependent = dependent_columns(matrix[:, columns][cells])
        if dependent:
            names = [self.names[column] for column in columns[dependent]]
            raise ValueError(
                f"The covariates of {modality!r} are rank deficient: {listing(names, limit=12)} depend on each other. "
                "Leave one of these terms out."
            )


def check_formulas(
    covariates: str | Mapping[str, str] | None, latent_covariates: str | None, columns: Collection[object]
) -> None:
    """Look for slips in a new fit's formulas, given the names of all `columns` that they could mean."""
    on_features = covariates.values() if isinstance(covariates, Mapping) else [covariates]
    for formula in (*on_features, latent_covariates):
        if formula is not None:
            check_spelling(formula, columns)


def _place(name: str, column: np.ndarray, names: list[str], columns: list[np.ndarray]) -> int:
    """Share a column that an earlier modality has with the same values, or else add it. Return its place."""
    for place, other in enumerate(columns):
        # A user's column may be called "Intercept" too.
        if place == 0 or names[place] != name:
            continue
        differs = np.abs(other - column) > 0  # False where either is NaN.
        if not differs.any():
            np.copyto(other, column, where=np.isnan(other))
            return place
    names.append(name)
    columns.append(column)
    return len(names) - 1


def _formulas(
    covariates: str | Mapping[str, str] | None, latent_covariates: str | None, modalities: Sequence[str]
) -> list[tuple[str, int | None]]:
    """List each formula with its target."""
    formulas: list[tuple[str, int | None]] = []
    if isinstance(covariates, Mapping):
        of_modalities = by_modality(covariates, list(modalities), default=None)
        for index, name in enumerate(modalities):
            if of_modalities[name] is not None:
                formulas.append((of_modalities[name], index))
    elif covariates is not None:
        formulas.append((covariates, None))
    if latent_covariates is None:
        return formulas

    on_features = set()
    for formula, _ in formulas:
        on_features.update(columns_of(formula))
    in_both = on_features.intersection(columns_of(latent_covariates))
    if in_both:
        raise ValueError(
            f"{listing(sorted(in_both))} is in both `covariates` and `latent_covariates`, and its effects on features "
            "and on factors can't be told apart. Keep it in one."
        )
    return [*formulas, (latent_covariates, LATENT)]


def _table(
    formula: str, target: int | None, obs: pd.DataFrame | None, modalities: Sequence[str], observed: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray]:
    """Give the table that a formula reads, and say which cells it acts on."""
    if not isinstance(obs, pd.DataFrame) or len(obs) != len(observed):
        raise ValueError(f"{formula!r} needs `obs`: a DataFrame with a row for each of the {len(observed)} cells.")
    if target is None or target == LATENT:
        return obs, np.ones(len(obs), dtype=bool)
    # A modality's column, such as "adt:batch", comes before the one that all share.
    of_modality = {}
    for name in columns_of(formula):
        prefixed = f"{modalities[target]}:{name}"
        if prefixed in obs:
            of_modality[name] = obs[prefixed]
    return obs.assign(**of_modality), observed[:, target]


def fill_gaps(matrix: np.ndarray, hierarchy: Hierarchy) -> tuple[np.ndarray, np.ndarray | None]:
    """Replace NaN by the column's mean in the cell's sample, else its donor, else zero. Also give the variance left.

    Both are (cells, columns). A covariate of donors then stays constant within donors.
    """
    missing = np.isnan(matrix)
    if not missing.any():
        return matrix, None
    # Columns are standardised, so with nothing else to go by a value has mean zero and variance one.
    matrix = np.nan_to_num(matrix)
    variance = missing.astype(np.float32)
    partly_known = missing.any(axis=0) & ~missing.all(axis=0)
    for column in np.flatnonzero(partly_known):
        known = ~missing[:, column]
        values = matrix[known, column]
        for unit_of_cell in (hierarchy.donor_of_cell, hierarchy.sample_of_cell):
            known_units = unit_of_cell[known]
            means = mean_by(known_units, values, unit_of_cell.max() + 1)
            gaps = ~known & np.isin(unit_of_cell, known_units)
            matrix[gaps, column] = means[unit_of_cell[gaps]]
            variance[gaps, column] = np.var(values - means[known_units])
    return matrix, variance
