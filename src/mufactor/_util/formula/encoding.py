"""Encode a table by a formula, in the same way for old and new cells."""

from __future__ import annotations

import ast
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor

from ..labels import as_categorical, as_label, as_variable
from ..messages import listing, unknown
from .expressions import Evaluator
from .syntax import columns_of, parse

_BAD_ARGUMENTS = (ArithmeticError, AttributeError, FormulaicError, LookupError, TypeError, ValueError)
"""What formulaic's functions raise for arguments that make no sense."""


def tidy_table(formula: str, table: pd.DataFrame, categorical: tuple[str, ...] = ()) -> pd.DataFrame:
    """Take a formula's columns, as floats or as categoricals of text without unused levels."""
    columns = {}
    for name in columns_of(formula):
        if name not in table:
            raise KeyError(unknown("column", name, table.columns))
        values = table[name]
        n_missing = int(values.isna().sum())
        if n_missing:
            raise ValueError(f"Column {name!r} is missing for {n_missing} cells. Fill it in, or leave those cells out.")
        columns[name] = as_categorical(values, keep_order=True) if name in categorical else as_variable(values)
    return pd.DataFrame(columns, index=pd.RangeIndex(len(table)))


class Learnt(NamedTuple):
    """What an encoding takes from the first table that it sees."""

    transforms: dict[str, dict[str, Any]]
    """The constants of each call such as `scale(age)`."""
    levels: dict[str, list[Any]]
    """Of each variable that has any."""


class EncodedTerm(NamedTuple):
    """One term of a `ModelMatrix`."""

    name: str
    columns: list[str]
    """The table's columns that it reads. The intercept has none."""
    coefficients: list[int]


@dataclass(frozen=True)
class ModelMatrix:
    """A tidy table as numbers. No row is dropped and no level is guessed."""

    formula: str
    values: np.ndarray
    """(rows, coefficients), with the intercept first."""
    names: list[str]
    terms: list[EncodedTerm]
    learnt: Learnt

    @classmethod
    def of(cls, formula: str, table: pd.DataFrame, learnt: Learnt | None = None) -> ModelMatrix:
        parsed = parse(formula)
        transforms, levels = learnt or ({}, {})
        variables = _evaluate(formula, table, transforms)
        _check_levels(variables, levels)
        encodings = {text: (Factor.Kind.CATEGORICAL, {"categories": known}) for text, known in levels.items()}
        # A DataFrame as the output would keep only one of two columns that are called "Intercept".
        spec = formulaic.ModelSpec(formula=parsed.terms, encoder_state=encodings, na_action="ignore", output="numpy")
        try:
            with np.errstate(all="ignore"):
                matrix = spec.get_model_matrix(table[[]], context=variables)
            values = np.asarray(matrix, dtype=float)
        except _BAD_ARGUMENTS as error:
            raise ValueError(f"Can't evaluate the formula {formula!r}: {error}") from None

        spec = matrix.model_spec
        names = list(spec.column_names)
        if values.shape != (len(table), len(names)):
            raise ValueError(f"Each term of {formula!r} must have a value for each cell.")
        is_finite = np.isfinite(values).all(axis=0)
        if not is_finite.all():
            raise ValueError(f"{listing(itertools.compress(names, ~is_finite))} isn't finite for every cell.")
        terms = [EncodedTerm(str(term), parsed.columns_in(term), places) for term, places in spec.term_indices.items()]
        levels = {text: state["categories"] for text, (_, state) in spec.encoder_state.items() if "categories" in state}
        return cls(formula, values, names, terms, Learnt(transforms, levels))

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """Encode other rows in the same way, (rows, coefficients)."""
        return self.of(self.formula, table, self.learnt).values


def _evaluate(formula: str, table: pd.DataFrame, transforms: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Compute each variable, before its levels are coded."""
    evaluator = Evaluator(table, transforms)
    values = {}
    for text, variable in parse(formula).variables.items():
        try:
            with np.errstate(all="ignore"):
                values[text] = evaluator.value(variable.tree)
        except _BAD_ARGUMENTS as error:
            raise ValueError(f"Can't evaluate {text} in the formula: {error}") from None
    return values


def _check_levels(variables: dict[str, Any], levels: dict[str, list[Any]]) -> None:
    """Refuse a level that the encoding doesn't know. formulaic would only warn, and take it for the baseline."""
    for text, known in levels.items():
        unseen = set(pd.unique(np.asarray(variables[text]))) - set(known)
        if unseen:
            raise ValueError(
                f"The covariates have levels that the fit never saw: {listing(sorted(unseen))}. "
                "Their effects are unknown. Recode them, or fit with these cells included."
            )


def empty_cell(formula: str, table: pd.DataFrame, among: list[str] | None = None) -> str | None:
    """Word the first combination of levels that an interaction needs and a tidy table lacks, with what to do.

    `among` names the terms to look at. By default all.
    """
    parsed = parse(formula)
    for term in parsed.terms:
        if term.degree < 2 or (among is not None and str(term) not in among):
            continue
        labels = {}
        for text in parsed.variables_in(term):
            values = Evaluator(table, {}).value(parsed.variables[text].tree)
            if text.startswith("C(") or isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
                labels[text] = np.asarray(values)
        present = set(zip(*labels.values(), strict=True))
        for levels in itertools.product(*map(pd.unique, labels.values())):
            if levels and levels not in present:
                settings = [f"{text}={as_label(level)!r}" for text, level in zip(labels, levels, strict=True)]
                return (
                    f"no cells have {' and '.join(settings)}, and the interaction {str(term)!r} can't be estimated "
                    "with an empty combination. Write `+` for it, leave out or merge one of these levels, or join "
                    "the columns into one."
                )
    return None


@dataclass(frozen=True)
class Encoder:
    """A formula, with the levels and constants that it learnt. `state` is a Python literal, and is never run."""

    formula: str
    state: str

    @classmethod
    def learn(cls, formula: str, table: pd.DataFrame) -> Encoder:
        tidy = tidy_table(formula, table)
        learnt = ModelMatrix.of(formula, tidy).learnt
        if reason := empty_cell(formula, tidy):
            raise ValueError(f"Can't fit {formula!r}: {reason}")
        state = {"categorical": tuple(tidy.select_dtypes("category")), **learnt._asdict()}
        return cls(formula, repr(_plain(state)))

    def encode(self, table: pd.DataFrame) -> pd.DataFrame:
        """Make the design's columns, without the intercept."""
        state = ast.literal_eval(self.state)
        tidy = tidy_table(self.formula, table, categorical=tuple(state["categorical"]))
        changed = set(tidy.select_dtypes("category")) - set(state["categorical"])
        if changed:
            raise ValueError(f"{listing(changed)} held numbers in the fit, but holds labels here.")
        transforms = {call: _with_arrays(constants) for call, constants in state["transforms"].items()}
        matrix = ModelMatrix.of(self.formula, tidy, Learnt(transforms, state["levels"]))
        return pd.DataFrame(matrix.values[:, 1:], columns=matrix.names[1:])


def _plain(value: Any) -> Any:
    """Convert to the built-in types whose `repr` is a literal."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _with_arrays(constants: dict[str, Any]) -> dict[str, Any]:
    return {name: np.array(value) if isinstance(value, list) else value for name, value in constants.items()}
