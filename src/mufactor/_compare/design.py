"""A formula as a design matrix on units, with the hypotheses to test in it, and why one can't be tested."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from .._util.formula import ModelMatrix, empty_cell, parse, tidy_table
from .._util.grouping import constant_within, cross, mean_by
from .._util.labels import as_label, as_names, is_number
from .._util.messages import listing
from .hypotheses import Hypothesis, find_level, of_levels, of_terms, of_weights
from .regression import NEGLIGIBLE, UnitModel

Contrast: TypeAlias = Sequence[Any] | Mapping[str, float]

INTERCEPT = "1"
MOSTLY = 0.9
"""The share of a contrast that must lie in the donors' means, for it to be one between whole donors."""
MOST_LEVELS_NAMED = 3


@dataclass(frozen=True)
class UnitDesign:
    """It knows nothing of the responses. The matrix may be rank deficient, so ask for `obstacles` before testing."""

    formula: str
    matrix: np.ndarray
    """(units, coefficients)."""
    term_of_coefficient: list[str]
    table: pd.DataFrame
    """The formula's columns, with a row for each unit."""
    donor: np.ndarray
    """Each unit's donor, as a code."""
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
        tidy = tidy_table(formula, table).astype(dict.fromkeys(parse(formula).coded_columns, "category"))
        tidy = _with_references(tidy, reference or {})
        for name, column in tidy.items():
            if column.nunique() < 2:
                raise ValueError(f"{name!r} is {str(column.iloc[0])!r} in every cell, so there is nothing to compare.")
        encoded = ModelMatrix.of(formula, tidy)
        term_of_coefficient = [term.name for term in encoded.terms for _ in term.coefficients]

        if contrast is None:
            hypotheses = of_terms(encoded, terms)
        elif isinstance(contrast, Mapping):
            hypotheses = [of_weights(encoded, contrast)]
        else:
            hypotheses = [of_levels(encoded, contrast, tidy)]
        design = cls(
            formula=formula,
            matrix=encoded.values,
            term_of_coefficient=term_of_coefficient,
            table=tidy,
            donor=np.asarray(donor),
            hypotheses=hypotheses,
        )
        return design if adjust is None else design.adjusted_for(adjust)

    @property
    def n_donors(self) -> int:
        return len(np.unique(self.donor))

    def adjusted_for(self, columns: pd.DataFrame) -> UnitDesign:
        """Add numeric columns, with a row for each unit, that no hypothesis is about."""
        hypotheses = []
        for hypothesis in self.hypotheses:
            zeros = np.zeros((len(hypothesis.weights), columns.shape[1]))
            hypotheses.append(hypothesis._replace(weights=np.hstack([hypothesis.weights, zeros])))
        return replace(
            self,
            matrix=np.hstack([self.matrix, columns.to_numpy(dtype=float)]),
            term_of_coefficient=[*self.term_of_coefficient, *columns.columns],
            hypotheses=hypotheses,
        )

    def take(self, units: np.ndarray) -> UnitDesign:
        """Keep some units, with the same coefficients and hypotheses."""
        return replace(self, matrix=self.matrix[units], table=self.table.iloc[units], donor=self.donor[units])

    def testing(self, hypotheses: Iterable[Hypothesis]) -> UnitDesign:
        return replace(self, hypotheses=list(hypotheses))

    def kind(self, hypothesis: Hypothesis) -> str:
        """Say whether donors are compared with each other, with themselves, or both."""
        columns = [self.table[name] for name in hypothesis.columns]
        levels_in_donors = cross(self.donor, *columns)
        _, n_levels = np.unique(self.donor[levels_in_donors.first_row], return_counts=True)
        if n_levels.max() == 1:
            return "between donors"
        if n_levels.min() == 1:
            return "partly paired"
        return "paired" if n_levels.max() == 2 else "repeated"

    def kinds(self) -> dict[str, str]:
        """Give the `kind` of each hypothesis, by its name."""
        return {hypothesis.name: self.kind(hypothesis) for hypothesis in self.hypotheses}

    def is_between_donors(self, hypothesis: Hypothesis) -> bool:
        """Say whether it compares the means of whole donors."""
        n_codes = self.donor.max() + 1
        columns = self.matrix[:, hypothesis.weights.any(axis=0)]
        if not constant_within(self.donor, columns, n_codes).all():
            return False
        # Beside an interaction, a donor-level column stands for a difference in only some of each donor's units.
        donor_means = mean_by(self.donor, self._model.directions(hypothesis.weights), n_codes)
        share_in_means = (donor_means[self.donor] ** 2).sum() / len(hypothesis.weights)
        return bool(share_in_means > MOSTLY)

    def obstacles(self) -> dict[str, str]:
        """Explain each hypothesis that these units can't test, by its name."""
        reasons = {}
        for hypothesis in self.hypotheses:
            if not len(self.donor):
                reasons[hypothesis.name] = "No cells are left to test."
            elif not self._model.is_testable(hypothesis.weights):
                reasons[hypothesis.name] = f"Can't test {hypothesis.name!r}: {self._why_untestable(hypothesis)}"
        return reasons

    def require_testable(self) -> None:
        """Refuse the first hypothesis that can't be tested."""
        reasons = list(self.obstacles().values())
        if not reasons:
            return
        message = reasons[0]
        if len(reasons) < len(self.hypotheses):
            message += " To adjust for a term without testing it, name the others in `terms=`."
        raise ValueError(message)

    @cached_property
    def _model(self) -> UnitModel:
        """What can be tested doesn't depend on the correlation, so this has none."""
        return UnitModel(self.matrix, self.donor)

    def _why_untestable(self, hypothesis: Hypothesis) -> str:
        is_estimable = self._model.is_estimable(hypothesis.weights)
        if not is_estimable and (reason := empty_cell(self.formula, self.table, among=self._involved(hypothesis))):
            return reason
        scarce = self._scarce_levels(hypothesis.columns)
        if scarce:
            return f"too few donors. {scarce} Each group needs at least 2, since donors are the replicates."
        if is_estimable:
            return (
                f"too few donors. With {self.n_donors} donors and {self._model.rank} coefficients, the estimate rests "
                "on a single donor. Use fewer terms, or merge rare levels."
            )
        confounders = self._confounders(hypothesis)
        if confounders:
            return (
                f"it is confounded with {listing(confounders)}, so these {self.n_donors} donors can't tell their "
                "effects apart. Leave one of them out, and read the result as the effect of both."
            )
        return "it doesn't vary among these donors, or its own columns depend on each other."

    def _scarce_levels(self, columns: Collection[str]) -> str:
        """Word which combinations of these columns' levels have fewer than two donors, or none."""
        names = [name for name in columns if not is_number(self.table[name])]
        if not names:
            return ""
        # Unlike a crossing, this counts the combinations that don't occur too.
        n_donors = pd.Series(self.donor).groupby([self.table[name].array for name in names], observed=False).nunique()
        sentences = []
        for levels, count in n_donors[n_donors < 2].head(MOST_LEVELS_NAMED).items():
            settings = [f"{name}={as_label(level)!r}" for name, level in zip(names, np.atleast_1d(levels), strict=True)]
            sentences.append(f"{', '.join(settings)} has {count}.")
        return " ".join(sentences)

    def _involved(self, hypothesis: Hypothesis) -> list[str]:
        """Name the terms whose columns depend on each other in a way that leaves the hypothesis open."""
        is_involved = (np.abs(self._model.undetermined(hypothesis.weights)) > NEGLIGIBLE).any(axis=0)
        return as_names(self.term_of_coefficient[index] for index in np.flatnonzero(is_involved))

    def _confounders(self, hypothesis: Hypothesis) -> list[str]:
        """Name the other terms whose columns depend on the tested ones."""
        tested = {self.term_of_coefficient[index] for index in np.flatnonzero(hypothesis.weights.any(axis=0))}
        return [term for term in self._involved(hypothesis) if term != INTERCEPT and term not in tested]


def _with_references(table: pd.DataFrame, reference: Mapping[str, Any]) -> pd.DataFrame:
    """Put each baseline level first, which is where the formula's coding looks for it."""
    if not isinstance(reference, Mapping):
        raise TypeError("`reference` maps a column to its baseline level, as in {'condition': 'control'}.")
    for column, level in reference.items():
        baseline = find_level(table, column, level)
        others = table[column].cat.categories.drop(baseline)
        table[column] = table[column].cat.reorder_categories([baseline, *others])
    return table
