"""What a user asks to test, as combinations of a design's coefficients."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import ModelSpec

from .._util.formula import model_matrix, term_columns
from .._util.labels import as_categorical, as_names, is_number
from .._util.messages import unknown


class Hypothesis(NamedTuple):
    """That some combinations of the coefficients are zero. With several it is a joint test."""

    name: str
    weights: np.ndarray
    """(combinations, coefficients)."""
    columns: tuple[str, ...]
    """The table's columns that it is about."""


def of_terms(spec: ModelSpec, terms: str | Iterable[str] | None) -> list[Hypothesis]:
    """Test each coefficient of these terms, or of all, and jointly each term that has several."""
    available = {str(term): term for term in spec.term_indices if term_columns(term)}
    wanted = list(available) if terms is None else as_names(terms)
    if not wanted:
        raise ValueError("There is no term to test. Write a formula such as '~ condition + age'.")
    identity = np.eye(len(spec.column_names))
    hypotheses = []
    for name in wanted:
        if name not in available:
            raise KeyError(unknown("term", name, available))
        term = available[name]
        coefficients = list(spec.term_indices[term])
        columns = tuple(as_names(term_columns(term)))
        for index in coefficients:
            hypotheses.append(Hypothesis(spec.column_names[index], identity[[index]], columns))
        if len(coefficients) > 1:
            hypotheses.append(Hypothesis(name, identity[coefficients], columns))
    return hypotheses


def of_weights(spec: ModelSpec, contrast: Mapping[str, float]) -> Hypothesis:
    """Test one weighted sum of the coefficients. The intercept, which comes first, can't be among them."""
    testable = spec.column_names[1:]
    for name in contrast:
        if name not in testable:
            raise KeyError(unknown("coefficient", name, testable))
    weights = np.array([contrast.get(name, 0) for name in spec.column_names], dtype=float)
    if not (np.isfinite(weights).all() and weights.any()):
        raise ValueError("A contrast's weights must be finite, and not all zero.")
    columns = []
    for term, coefficients in spec.term_indices.items():
        if weights[coefficients].any():
            columns += term_columns(term)
    label = " ".join(f"{weight:+g} {name}" for name, weight in contrast.items())
    return Hypothesis(label, weights[None], tuple(as_names(columns)))


def of_levels(spec: ModelSpec, contrast: Sequence[Any], table: pd.DataFrame) -> Hypothesis:
    """Compare two values of a column, averaged over the units' values of any column that it interacts with."""
    if isinstance(contrast, str) or len(contrast) != 3:
        raise ValueError("A contrast is (column, level, baseline level), or a mapping from coefficient to weight.")
    column, level, baseline = contrast
    if column not in table or not is_number(table[column]):
        level = find_level(table, column, level)
        baseline = find_level(table, column, baseline)
    change = _design_at(spec, table, column, level) - _design_at(spec, table, column, baseline)
    weights = change.mean(axis=0, keepdims=True)
    if not weights.any():
        raise ValueError(f"The contrast compares {level!r} with itself.")
    return Hypothesis(f"{column}[{level} - {baseline}]", weights, (column,))


def find_level(table: pd.DataFrame, column: str, level: Any) -> str:
    """Spell a level as the tidy table does."""
    if column not in table:
        raise KeyError(unknown("column of the formula", column, table))
    if is_number(table[column]):
        raise ValueError(f"{column!r} holds numbers, so it has no levels. Make it categorical to compare its values.")
    text = as_categorical([level])[0]
    levels = table[column].cat.categories
    if text not in levels:
        raise KeyError(unknown(f"level of {column!r}:", level, levels))
    return text


def _design_at(spec: ModelSpec, table: pd.DataFrame, column: str, value: Any) -> np.ndarray:
    """Encode the units as if all had this value in one column, (units, coefficients)."""
    changed = table.copy()
    changed[column] = pd.Series(value, index=table.index, dtype=table[column].dtype)
    return model_matrix(spec, changed).to_numpy(dtype=float)
