"""Read a test's units from an object with a fit: its donors, its groups, and the fit's covariates."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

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
            return cls(stored, units, pd.Categorical.from_codes(np.zeros(len(units), int), [""]))
        groups = as_categorical(stored.container.column(groupby), keep_order=True)
        if len(groups.categories) > MOST_GROUPS:
            raise ValueError(f"{groupby!r} has {len(groups.categories)} values. Group by a column of labels instead.")
        if n_missing := int(groups.isna().sum()):
            logger.info("%d cells have no %r, and are left out.", n_missing, groupby)
        units = units.split(groups.codes)
        return cls(stored, units, groups[units.first_cell])

    def scores(self, projections: Projections, included: np.ndarray | None = None) -> UnitScores:
        """Find the units' scores. `included` says which of the fitted features the projections are made of."""
        peers = pd.factorize(self.units.donor * (len(self.groups.categories) + 1) + self.groups.codes)[0]
        evidence = Evidence.of(self.stored.fit, included)
        return UnitScores(projections, self.stored.observed, self.units, peers, evidence)

    def with_covariates(self) -> tuple[FittedUnits, pd.DataFrame]:
        """Find the columns that the fit's covariates add to the design, after splitting the units as those need.

        A covariate of samples is still in the scores. One that is constant within units was subtracted, but with
        cells as the replicates. Either way its effect has to be estimated from the units.
        """
        if not (terms := [term for term in self._terms if term.target != LATENT]):
            return self, pd.DataFrame(index=pd.RangeIndex(len(self.units)))
        units, samples = self.units, self._samples
        encoded = [self._encode(term) for term in terms]
        for cells, values in encoded:
            of_samples = constant_within(samples.of_cell[cells], values, len(samples)) if len(cells) else False
            if np.any(of_samples) and not constant_within(units.of_cell[cells], values, len(units))[of_samples].all():
                units = units.split(samples.of_cell)
        columns = [_constant_part(units.of_cell[cells], values, len(units)) for cells, values in encoded]
        names = [f"{term.encoder.formula} in the fit" for term in terms]
        adjust = pd.DataFrame(np.hstack(columns), columns=np.repeat(names, [block.shape[1] for block in columns]))
        return FittedUnits(self.stored, units, self.groups[self.units.of_cell[units.first_cell]]), adjust

    def columns_in_fit(self) -> Iterator[tuple[str, str]]:
        """Yield each column that the fit saw, and the argument that named it."""
        for term in self._terms:
            argument = "latent_covariates" if term.target == LATENT else "covariates"
            yield from ((name, argument) for name in columns_of(term.encoder.formula))

    def offsets(self) -> np.ndarray | None:
        """Average the fitted offsets over each unit, if the units are made of whole fitted samples."""
        fit, samples = self.stored.fit, self._samples
        if not (fit.effects.has_donors or fit.effects.has_samples):
            return None
        unit = self.units.of_cell[samples.first_cell]
        fitted = fit.effects.match(self.stored.hierarchy)[1]
        is_whole = (fitted >= 0).all() and np.array_equal(fit.effects.sample_sizes[fitted], samples.sizes)
        if not (is_whole and np.array_equal(unit[samples.of_cell], self.units.of_cell)):
            return None
        totals = sum_by(unit, fit.effects.offsets[fitted] * samples.sizes[:, None], len(self.units))
        return totals / self.units.sizes[:, None]

    def own_variance(self) -> np.ndarray:
        """Find each unit's mean posterior variance, less what the cells of a sample typically share."""
        variances, effects = self.stored.variances, self.stored.fit.effects
        shared = np.einsum("gkk->gk", effects.group_covariance)[:, : variances.shape[1]]
        shared = mean_by(effects.sample_of_group, shared, len(effects.sample_sizes))
        typical = effects.sample_sizes @ shared / effects.sample_sizes.sum()
        return np.maximum(mean_by(self.units.of_cell, variances, len(self.units)) - typical, 0)

    @property
    def _terms(self) -> list[Term]:
        return self.stored.fit.schema.design.terms

    @cached_property
    def _samples(self) -> Units:
        """The samples as the fit has them."""
        hierarchy = self.stored.hierarchy
        return Units(hierarchy.sample_of_cell, cross(hierarchy.sample_of_cell).first_row, hierarchy.donor_of_sample)

    def _encode(self, term: Term) -> tuple[np.ndarray, np.ndarray]:
        """Encode a covariate formula for one cell of each kind, among the cells that it acts on."""
        schema = self.stored.fit.schema
        prefix = "" if term.target is None else f"{schema.names[term.target]}:"
        acts = (
            np.ones(len(self.stored.observed), dtype=bool)
            if term.target is None
            else self.stored.observed[:, term.target]
        )
        names = columns_of(term.encoder.formula)
        if not (names and acts.any()):
            return np.arange(0), np.zeros((0, 0))
        table = pd.DataFrame({name: _column(self.stored.covariates, prefix, name) for name in names})
        kinds = self.units
        for labels in (self._samples.of_cell, acts, *(table[name] for name in names)):
            kinds = kinds.split(labels)
        cells = kinds.first_cell[acts[kinds.first_cell]]
        values = term.encoder.encode(table.iloc[cells]).to_numpy()
        return cells, (values - schema.design.center[term.columns]) / schema.design.scale[term.columns]


def _column(covariates: pd.DataFrame, prefix: str, name: str) -> pd.Series:
    if prefix + name not in covariates:
        raise KeyError(f"The fit's covariate {name!r} is gone. Restore the column, or fit again.")
    return covariates[prefix + name]


def _constant_part(unit: np.ndarray, values: np.ndarray, n_units: int) -> np.ndarray:
    """Find the units' values of every combination of columns that is constant within units."""
    means = mean_by(unit, values, n_units)
    deviations = values - means[unit]
    spread, combinations = np.linalg.eigh(deviations.T @ deviations)
    constant = means @ combinations[:, spread < 1e-12 * len(values)]
    return np.where(np.abs(constant) < 1e-9, 0, constant)
