"""Read a test's units from an object with a fit: its donors, its groups, and the fit's covariates."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._compare.unit_scores import Evidence, UnitScores
from .._compare.units import Units
from .._model.design import LATENT, Term
from .._posterior.unshrunk import Projections
from .._util.formula import columns_of
from .._util.grouping import constant_within, cross, mean_by, sum_by
from .._util.labels import as_categorical
from .._util.messages import logger
from .stored import Stored

MOST_GROUPS = 1000


class _EncodedTerm(NamedTuple):
    """One of the fit's covariate formulas, encoded for one cell of each kind among those that it acts on."""

    cells: np.ndarray
    values: np.ndarray
    """(cells, design columns), standardised as in the fit."""


@dataclass(frozen=True)
class FittedUnits:
    """The units of a fit's cells, each within one group."""

    stored: Stored
    units: Units
    groups: pd.Categorical
    """Each unit's group, which is missing for cells without one."""

    @classmethod
    def read(cls, stored: Stored, donors: np.ndarray, table: pd.DataFrame, groupby: str | None = None) -> FittedUnits:
        """Split the donors by the columns of a `tidy_table`, and by `groupby`."""
        units = Units.of(donors, table)
        if groupby is None:
            one_group = pd.Categorical.from_codes(np.zeros(len(units), int), [""])
            return cls(stored, units, one_group)
        groups = as_categorical(stored.container.column(groupby), keep_order=True)
        if len(groups.categories) > MOST_GROUPS:
            raise ValueError(f"{groupby!r} has {len(groups.categories)} values. Group by a column of labels instead.")
        n_missing = int(groups.isna().sum())
        if n_missing:
            logger.info("%d cells have no %r, and are left out.", n_missing, groupby)
        units = units.split(groups.codes)
        return cls(stored, units, groups[units.first_cell])

    def scores(self, projections: Projections, included: np.ndarray | None = None) -> UnitScores:
        """Find the units' scores. `included` says which of the fitted features the projections are made of."""
        peers = cross(self.units.donor, self.groups.codes).of_row
        evidence = Evidence.of(self.stored.fit, included)
        return UnitScores(projections, self.stored.observed, self.units, peers, evidence)

    def with_covariates(self) -> tuple[FittedUnits, pd.DataFrame]:
        """Find the columns that the fit's covariates add to the design, after splitting the units as those need.

        A covariate of samples is still in the scores. One that is constant within units was subtracted, but with
        cells as the replicates. Either way its effect has to be estimated from the units.
        """
        terms = [term for term in self._terms if term.target != LATENT]
        if not terms:
            return self, pd.DataFrame(index=pd.RangeIndex(len(self.units)))
        encoded_terms = [self._encode(term) for term in terms]
        units = self.units
        if any(self._needs_samples(encoded) for encoded in encoded_terms):
            units = units.split(self._samples.of_cell)

        blocks = []
        names = []
        for term, encoded in zip(terms, encoded_terms, strict=True):
            block = _constant_part(units.of_cell[encoded.cells], encoded.values, len(units))
            blocks.append(block)
            names += [f"{term.encoder.formula} in the fit" for _ in block.T]
        parent = self.units.of_cell[units.first_cell]
        return FittedUnits(self.stored, units, self.groups[parent]), pd.DataFrame(np.hstack(blocks), columns=names)

    def columns_in_fit(self) -> Iterator[tuple[str, str]]:
        """Yield each column that the fit saw, and the argument that named it."""
        for term in self._terms:
            argument = "latent_covariates" if term.target == LATENT else "covariates"
            for name in columns_of(term.encoder.formula):
                yield name, argument

    def offsets(self) -> np.ndarray | None:
        """Average the fitted offsets over each unit, (units, features), if units are made of whole fitted samples."""
        fit = self.stored.fit
        if not (fit.has_donors or fit.has_samples):
            return None
        samples = self._samples
        _, place_in_fit = fit.effects.match(self.stored.hierarchy)
        if (place_in_fit < 0).any() or not np.array_equal(fit.effects.sample_sizes[place_in_fit], samples.sizes):
            return None
        unit_of_sample = self.units.of_cell[samples.first_cell]
        if not np.array_equal(unit_of_sample[samples.of_cell], self.units.of_cell):
            return None
        sample_totals = fit.effects.offsets[place_in_fit] * samples.sizes[:, None]
        return sum_by(unit_of_sample, sample_totals, len(self.units)) / self.units.sizes[:, None]

    def own_variance(self, variances: np.ndarray) -> np.ndarray:
        """Average the cells' `variances` by unit, less what a sample's cells typically share, (units, factors)."""
        fit = self.stored.fit
        effects = fit.effects
        shared_in_groups = np.einsum("gkk->gk", effects.group_covariance)[:, : fit.n_factors]
        shared_in_samples = mean_by(effects.sample_of_group, shared_in_groups, len(effects.sample_sizes))
        typically_shared = effects.sample_sizes @ shared_in_samples / fit.n_cells
        total = mean_by(self.units.of_cell, variances, len(self.units))
        return np.maximum(total - typically_shared, 0)

    @property
    def _terms(self) -> list[Term]:
        return self.stored.fit.schema.design.terms

    @cached_property
    def _samples(self) -> Units:
        """The samples as the fit has them."""
        hierarchy = self.stored.hierarchy
        samples = cross(hierarchy.sample_of_cell)
        return Units(samples.of_row, samples.first_row, hierarchy.donor_of_sample)

    def _needs_samples(self, encoded: _EncodedTerm) -> bool:
        """Say whether a column that describes whole samples varies within the units."""
        cells, values = encoded
        if not len(cells):
            return False
        describes_samples = constant_within(self._samples.of_cell[cells], values, len(self._samples))
        if not describes_samples.any():
            return False
        return not constant_within(self.units.of_cell[cells], values[:, describes_samples], len(self.units)).all()

    def _encode(self, term: Term) -> _EncodedTerm:
        schema = self.stored.fit.schema
        if term.target is None:
            prefix = ""
            is_affected = np.ones(len(self.stored.observed), dtype=bool)
        else:
            prefix = f"{schema.names[term.target]}:"
            is_affected = self.stored.observed[:, term.target]
        names = columns_of(term.encoder.formula)
        if not (names and is_affected.any()):
            return _EncodedTerm(cells=np.arange(0), values=np.zeros((0, 0)))

        table = pd.DataFrame({name: _column(self.stored.covariates, prefix, name) for name in names})
        kinds = self.units.split(self._samples.of_cell).split(is_affected)
        for name in names:
            kinds = kinds.split(table[name])
        cells = kinds.first_cell[is_affected[kinds.first_cell]]
        values = term.encoder.encode(table.iloc[cells]).to_numpy()
        standardised = (values - schema.design.center[term.columns]) / schema.design.scale[term.columns]
        return _EncodedTerm(cells, standardised)


def _column(covariates: pd.DataFrame, prefix: str, name: str) -> pd.Series:
    if prefix + name not in covariates:
        raise KeyError(f"The fit's covariate {name!r} is gone. Restore the column, or fit again.")
    return covariates[prefix + name]


def _constant_part(unit: np.ndarray, values: np.ndarray, n_units: int) -> np.ndarray:
    """Find the units' values of every combination of columns that is constant within units, (units, combinations)."""
    means = mean_by(unit, values, n_units)
    deviations = values - means[unit]
    squares_within, combinations = np.linalg.eigh(deviations.T @ deviations)
    is_constant = squares_within < 1e-12 * len(values)
    constant = means @ combinations[:, is_constant]
    # The regression scales each column to length one, which would turn rounding errors into a covariate.
    return np.where(np.abs(constant) < 1e-9, 0, constant)
