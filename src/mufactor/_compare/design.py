"""A formula as a design matrix on units, the hypotheses to test in it, and why one can't be tested."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from .._util.formula import model_matrix, parse, term_columns, tidy_table
from .._util.grouping import constant_within, mean_by
from .._util.labels import as_categorical
from .._util.messages import listing, unknown
from .regression import UnitModel

Contrast: TypeAlias = Sequence[Any] | Mapping[str, float]


class Hypothesis(NamedTuple):
    """That some combinations of the coefficients are zero. With several it is a joint test."""

    name: str
    weights: np.ndarray
    """(combinations, coefficients)."""
    columns: tuple[str, ...]
    """The table's columns that it is about."""


@dataclass(frozen=True)
class UnitDesign:
    """It knows nothing of the responses. The matrix may be rank deficient, so ask `obstacle` before testing."""

    matrix: np.ndarray
    owners: list[str]
    """The term that each coefficient belongs to."""
    table: pd.DataFrame
    donor: np.ndarray
    hypotheses: list[Hypothesis]

    @classmethod
    def build(
        cls,
        formula: str,
        table: pd.DataFrame,
        donor: np.ndarray,
        *,
        reference: Mapping[str, Any] | None = None,
        contrast: Contrast | None = None,
        terms: str | Iterable[str] | None = None,
        adjust: pd.DataFrame | None = None,
    ) -> UnitDesign:
        """Encode a table with a row for each unit.

        The hypotheses are `contrast`, or else each coefficient of `terms` and each such term that has several.
        `adjust` holds further numeric columns for the design, which aren't tested.
        """
        if contrast is not None and terms is not None:
            raise ValueError("`contrast` and `terms` both say what to test. Give one of them.")
        tidy = _with_references(tidy_table(formula, table), reference or {})
        for name in (name for name in tidy if tidy[name].nunique() < 2):
            raise ValueError(f"{name!r} is {str(tidy[name].iloc[0])!r} in every cell, so there is nothing to compare.")
        encoded = model_matrix(parse(f"{formula} + 1"), tidy)
        places = dict(encoded.model_spec.term_indices)
        owners = [str(term) for term, own in places.items() for _ in own]
        names, matrix = list(encoded.columns), encoded.to_numpy(dtype=float)
        if contrast is None:
            hypotheses = _of_terms(places, names, terms)
        elif isinstance(contrast, Mapping):
            hypotheses = [_of_weights(contrast, places, names)]
        else:
            hypotheses = [_of_levels(contrast, encoded.model_spec, tidy)]
        if adjust is not None:
            matrix, owners = np.hstack([matrix, adjust.to_numpy(dtype=float)]), [*owners, *adjust.columns]
            hypotheses = [h._replace(weights=np.pad(h.weights, ((0, 0), (0, adjust.shape[1])))) for h in hypotheses]
        return cls(matrix, owners, tidy, np.asarray(donor), hypotheses)

    def take(self, units: np.ndarray) -> UnitDesign:
        """Keep some units, with the same coefficients and hypotheses."""
        return replace(self, matrix=self.matrix[units], table=self.table.iloc[units], donor=self.donor[units])

    def testing(self, hypotheses: Iterable[Hypothesis]) -> UnitDesign:
        return replace(self, hypotheses=list(hypotheses))

    def kind(self, hypothesis: Hypothesis) -> str:
        """Say whether donors are compared with each other, with themselves, or both."""
        levels = self.table.groupby(list(hypothesis.columns), observed=True).ngroup()
        of_donors = levels.groupby(self.donor).nunique()
        if of_donors.max() == 1:
            return "between donors"
        if of_donors.min() == 1:
            return "partly paired"
        return "paired" if of_donors.max() == 2 else "repeated"

    def is_between_donors(self, hypothesis: Hypothesis) -> bool:
        """Say whether it compares the means of whole donors."""
        model, n_donors = self._plain_model, self.donor.max() + 1
        means = mean_by(self.donor, model.directions(hypothesis.weights), n_donors)[self.donor]
        # Beside an interaction, a donor-level column stands for a difference in only some of each donor's units.
        is_whole = (means**2).sum() > 0.9 * len(hypothesis.weights)
        columns = self.matrix[:, hypothesis.weights.any(axis=0)]
        return bool(is_whole and constant_within(self.donor, columns, n_donors).all())

    @cached_property
    def _plain_model(self) -> UnitModel:
        return UnitModel(self.matrix, self.donor)

    def obstacles(self) -> dict[str, str]:
        """Explain each hypothesis that these units can't test."""
        if not len(self.donor):
            return {hypothesis.name: "No cells are left to test." for hypothesis in self.hypotheses}
        found = {hypothesis.name: self._obstacle(hypothesis, self._plain_model) for hypothesis in self.hypotheses}
        return {name: reason for name, reason in found.items() if reason}

    def require_testable(self) -> None:
        """Refuse the first hypothesis that can't be tested."""
        obstacles = self.obstacles()
        for reason in obstacles.values():
            others = " To adjust for a term without testing it, name the others in `terms=`."
            raise ValueError(reason + others * (len(obstacles) < len(self.hypotheses)))

    def _obstacle(self, hypothesis: Hypothesis, model: UnitModel) -> str | None:
        estimable = model.is_estimable(hypothesis.weights)
        if estimable and model.is_replicated(hypothesis.weights):
            return None
        start = f"Can't test {hypothesis.name!r}: "
        if scarce := self._scarce_levels(hypothesis.columns):
            return f"{start}too few donors. {scarce} Each group needs at least 2, since donors are the replicates."
        n_donors, own = len(np.unique(self.donor)), {self.owners[i] for i in np.nonzero(hypothesis.weights)[1]}
        others = [name for name in self._dependent_terms(hypothesis, model) if name not in {*own, "1"}]
        if not estimable and others:
            return (
                f"{start}it is confounded with {listing(others)}, so these {n_donors} donors can't tell their effects "
                "apart. Leave one of them out, and read the result as the effect of both."
            )
        if not estimable:
            return f"{start}it doesn't vary among these donors, or its own columns depend on each other."
        return (
            f"{start}too few donors. With {n_donors} donors and {model.rank} coefficients, the estimate rests on "
            "a single donor. Use fewer terms, or merge rare levels."
        )

    def _scarce_levels(self, columns: Collection[str]) -> str:
        factors = [name for name in columns if isinstance(self.table[name].dtype, pd.CategoricalDtype)]
        if not factors:
            return ""
        counts = pd.Series(self.donor).groupby([self.table[name].array for name in factors], observed=False).nunique()
        scarce = counts[counts < 2].head(3)
        levels = (", ".join(map("{}={!r}".format, factors, map(str, np.atleast_1d(own)))) for own in scarce.index)
        return " ".join(f"{level} has {count}." for level, count in zip(levels, scarce, strict=True))

    def _dependent_terms(self, hypothesis: Hypothesis, model: UnitModel) -> list[str]:
        involved = (np.abs(model.undetermined(hypothesis.weights)) > 1e-6).any(axis=0)
        return list(dict.fromkeys(self.owners[i] for i in np.flatnonzero(involved)))


def _level(table: pd.DataFrame, column: str, level: Any) -> str:
    """Spell a level as the tidy table does."""
    if column not in table:
        raise KeyError(unknown("column of the formula", column, table))
    if not isinstance(table[column].dtype, pd.CategoricalDtype):
        raise ValueError(f"{column!r} holds numbers, so it has no levels. Make it categorical to compare its values.")
    if (text := as_categorical([level])[0]) not in table[column].cat.categories:
        raise KeyError(unknown(f"level of {column!r}:", level, table[column].cat.categories))
    return text


def _with_references(table: pd.DataFrame, reference: Mapping[str, Any]) -> pd.DataFrame:
    if not isinstance(reference, Mapping):
        raise TypeError("`reference` maps a column to its baseline level, as in {'condition': 'control'}.")
    for column, level in reference.items():
        first = _level(table, column, level)
        table[column] = table[column].cat.reorder_categories([first, *table[column].cat.categories.drop(first)])
    return table


def _of_terms(places: Mapping[Any, list[int]], names: list[str], terms: str | Iterable[str] | None) -> list[Hypothesis]:
    available = {str(term): term for term in places if term_columns(term)}
    wanted = list(available) if terms is None else [terms] if isinstance(terms, str) else list(dict.fromkeys(terms))
    if not wanted:
        raise ValueError("There is no term to test. Write a formula such as '~ condition + age'.")
    hypotheses, identity = [], np.eye(len(names))
    for name in wanted:
        if name not in available:
            raise KeyError(unknown("term", name, available))
        own, columns = list(places[available[name]]), tuple(dict.fromkeys(term_columns(available[name])))
        hypotheses += [Hypothesis(names[i], identity[[i]], columns) for i in own]
        if len(own) > 1:
            hypotheses.append(Hypothesis(name, identity[own], columns))
    return hypotheses


def _of_weights(contrast: Mapping[str, float], places: Mapping[Any, list[int]], names: list[str]) -> Hypothesis:
    for name in (name for name in contrast if name not in names[1:]):
        raise KeyError(unknown("coefficient", name, names[1:]))
    weights = np.array([[contrast.get(name, 0) for name in names]], dtype=float)
    if not (np.isfinite(weights).all() and weights.any()):
        raise ValueError("A contrast's weights must be finite, and not all zero.")
    columns = (name for term, own in places.items() if weights[0, own].any() for name in term_columns(term))
    label = " ".join(f"{weight:+g} {name}" for name, weight in contrast.items())
    return Hypothesis(label, weights, tuple(dict.fromkeys(columns)))


def _of_levels(contrast: Sequence[Any], spec: Any, table: pd.DataFrame) -> Hypothesis:
    """Compare two values of a column, averaged over the units' values of any column that it interacts with."""
    if isinstance(contrast, str) or len(contrast) != 3:
        raise ValueError("A contrast is (column, level, baseline level), or a mapping from coefficient to weight.")
    column, *levels = contrast
    if column not in table.select_dtypes(float):
        levels = [_level(table, column, level) for level in levels]
    settings = (table.assign(**{column: pd.Series(level, table.index, table[column].dtype)}) for level in levels)
    first, second = (model_matrix(spec, setting).to_numpy(dtype=float) for setting in settings)
    if not (weights := (first - second).mean(axis=0, keepdims=True)).any():
        raise ValueError(f"The contrast compares {levels[0]!r} with itself.")
    return Hypothesis(f"{column}[{levels[0]} - {levels[1]}]", weights, (column,))
