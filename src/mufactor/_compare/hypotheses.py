"""What a user asks to test, as combinations of a design's coefficients."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._util.formula import ModelMatrix, quoted
from .._util.labels import as_label, as_names, is_number
from .._util.messages import unknown


class Hypothesis(NamedTuple):
    """That some combinations of the coefficients are zero. With several it is a joint test."""

    name: str
    weights: np.ndarray
    """(combinations, coefficients)."""
    columns: tuple[str, ...]
    """The table's columns that it is about."""


def of_terms(matrix: ModelMatrix, terms: str | Iterable[str] | None) -> list[Hypothesis]:
    """Test each coefficient of these terms, or of all, and jointly each term that has several."""
    available = {term.name.replace("`", ""): term for term in matrix.terms if term.columns}
    wanted = list(available) if terms is None else as_names(str(name).replace("`", "") for name in as_names(terms))
    if not wanted:
        raise ValueError("There is no term to test. Write a formula such as '~ condition + age'.")
    identity = np.eye(len(matrix.names))
    hypotheses = []
    for name in wanted:
        if name not in available:
            raise KeyError(unknown("term", name, available))
        term = available[name]
        for index in term.coefficients:
            hypotheses.append(Hypothesis(matrix.names[index], identity[[index]], tuple(term.columns)))
        if len(term.coefficients) > 1:
            hypotheses.append(Hypothesis(term.name, identity[term.coefficients], tuple(term.columns)))
    return hypotheses


def of_weights(matrix: ModelMatrix, contrast: Mapping[str, float]) -> Hypothesis:
    """Test one weighted sum of the coefficients. The intercept, which comes first, can't be among them."""
    testable = matrix.names[1:]
    for name in contrast:
        if name not in testable:
            raise KeyError(unknown("coefficient", name, testable))
    weights = np.array([0, *(contrast.get(name, 0) for name in testable)], dtype=float)
    if not (np.isfinite(weights).all() and weights.any()):
        raise ValueError("A contrast's weights must be finite, and not all zero.")
    columns = []
    for term in matrix.terms:
        if weights[term.coefficients].any():
            columns += term.columns
    label = " ".join(f"{weight:+g} {name}" for name, weight in contrast.items())
    return Hypothesis(label, weights[None], tuple(as_names(columns)))


def of_levels(matrix: ModelMatrix, contrast: Sequence[Any], table: pd.DataFrame) -> Hypothesis:
    """Compare two values of a column, averaged over the units' values of any column that it interacts with."""
    if isinstance(contrast, str) or len(contrast) != 3:
        raise ValueError("A contrast is (column, level, baseline level), or a mapping from coefficient to weight.")
    column, level, baseline = contrast
    weights = (_design_at(matrix, table, column, level) - _design_at(matrix, table, column, baseline)).mean(axis=0)
    if not weights.any():
        raise ValueError(f"The contrast compares {level!r} with itself.")
    return Hypothesis(f"{column}[{level} - {baseline}]", weights[None], (column,))


def find_level(table: pd.DataFrame, column: str, level: Any) -> Any:
    """Spell a level as the table does."""
    if column not in table:
        raise KeyError(unknown("column of the formula", column, table))
    if is_number(table[column]):
        raise ValueError(
            f"{column!r} holds numbers, so it has no levels. Write C({quoted(column)}) to compare its values."
        )
    levels = {as_label(known): known for known in table[column].cat.categories}
    if as_label(level) not in levels:
        raise KeyError(unknown(f"level of {column!r}:", level, levels))
    return levels[as_label(level)]


def _design_at(matrix: ModelMatrix, table: pd.DataFrame, column: str, value: Any) -> np.ndarray:
    """Encode the units as if all had this value in one column, (units, coefficients)."""
    if column not in table or not is_number(table[column]):
        value = find_level(table, column, value)
    changed = table.copy()
    changed[column] = pd.Series(value, index=table.index, dtype=table[column].dtype)
    return matrix.encode(changed)
