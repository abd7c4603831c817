"""Formulas: checked so that they can't run code, and encoded in the same way for old and new cells."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names
from formulaic.utils.stateful_transforms import stateful_eval

from .labels import as_categorical, as_names, as_variable
from .messages import listing, unknown

FUNCTIONS = frozenset(
    {"C", "I", "Treatment", "Sum", "contr.treatment", "contr.sum", "center", "scale", "standardize", "poly", "bs", "cr"}
    | {"log", "log2", "log10", "exp"}
    | {f"np.{name}" for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs")}
)
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.USub, ast.cmpop, ast.BinOp, ast.UnaryOp, ast.Compare)


def parse(formula: str) -> Any:
    """Parse a one-sided formula, refusing anything but columns, arithmetic and the listed functions."""
    try:
        parsed = formulaic.Formula(formula) if isinstance(formula, str) else None
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"Can't read the formula {formula!r}: {error}") from None
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise ValueError(f"A formula is text with one side, such as '~ batch + age', not {formula!r}.")
    for term in parsed:
        term_columns(term)  # Raises for anything that isn't allowed.
    return parsed


def columns_of(formula: str) -> list[str]:
    """Name the columns that a formula reads."""
    names = []
    for term in parse(formula):
        names += term_columns(term)
    return as_names(names)


def term_columns(term: Any) -> list[str]:
    """Name the columns that one term of a parsed formula reads."""
    names = []
    for factor in term.factors:
        if factor.eval_method is Factor.EvalMethod.LOOKUP:
            names.append(factor.expr)
        elif factor.eval_method is Factor.EvalMethod.PYTHON:
            # Names in backticks aren't Python, and are parsed under an alias.
            aliases: dict[str, str] = {}
            tree = ast.parse(sanitize_variable_names(factor.expr, {}, aliases), mode="eval")
            names += [aliases.get(name, name) for name in _checked_names(tree.body, factor.expr)]
    return names


def _checked_names(node: ast.AST, text: str) -> list[str]:
    """Name the columns in an expression, and refuse whatever else could be run. `text` is for messages."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Constant):
        return []
    if isinstance(node, ast.Call) and ast.unparse(node.func) in FUNCTIONS:
        children: list[ast.AST] = [*node.args, *(keyword.value for keyword in node.keywords)]
    elif isinstance(node, _OPERATORS):
        children = list(ast.iter_child_nodes(node))
    else:
        raise ValueError(f"{text!r} isn't allowed in a formula. Use columns, arithmetic and {sorted(FUNCTIONS)}.")
    names = []
    for child in children:
        names += _checked_names(child, text)
    # A few characters of constants, such as 9**9**9, could use up all time or memory.
    if not names and isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow | ast.Mult):
        raise ValueError(f"{text!r} multiplies constants. Write the number itself.")
    return names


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


def model_matrix(spec: Any, table: pd.DataFrame) -> Any:
    """Encode a tidy table by a parsed formula or a `ModelSpec`. No row is dropped and no level is guessed."""
    with np.errstate(all="ignore"):
        if isinstance(spec, formulaic.ModelSpec):
            _check_levels(spec, table)
        try:
            matrix = spec.get_model_matrix(table, context={}, na_action="ignore")
        except FormulaicError as error:
            raise ValueError(f"Can't evaluate the formula: {error}") from None
    is_finite = np.isfinite(matrix.to_numpy(dtype=float)).all(axis=0)
    if not is_finite.all():
        raise ValueError(f"{listing(matrix.columns[~is_finite])} isn't finite for every cell.")
    return matrix


def _check_levels(spec: formulaic.ModelSpec, table: pd.DataFrame) -> None:
    """Refuse a level that the encoding doesn't know. formulaic would only warn, and take it for the baseline."""
    for term in spec.formula:
        for factor in term.factors:
            _, state = spec.encoder_state.get(factor.expr, (None, {}))
            if "categories" not in state:
                continue
            values = np.asarray(_evaluate(factor, spec, table))
            unseen = set(pd.unique(values)) - set(state["categories"])
            if unseen:
                raise ValueError(
                    f"The covariates have levels that the fit never saw: {listing(sorted(unseen))}. "
                    "Their effects are unknown. Recode them, or fit with these cells included."
                )


def _evaluate(factor: Factor, spec: formulaic.ModelSpec, table: pd.DataFrame) -> Any:
    """Find the values of one factor of a term, before they are encoded."""
    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        return table[factor.expr]
    namespace = {**TRANSFORMS, **dict(table.items())}
    return stateful_eval(factor.expr, namespace, metadata=None, state=dict(spec.transform_state), spec=spec)


@dataclass(frozen=True)
class Encoder:
    """A formula, with the levels and constants that it learnt. `state` is a Python literal, and is never run."""

    formula: str
    state: str

    @classmethod
    def learn(cls, formula: str, table: pd.DataFrame) -> Encoder:
        tidy = tidy_table(formula, table)
        spec = model_matrix(_with_intercept(formula), tidy).model_spec
        levels = {}
        for expression, (_, encoding) in spec.encoder_state.items():
            if "categories" in encoding:
                levels[expression] = encoding["categories"]
        state = {
            "categorical": tuple(tidy.select_dtypes("category")),
            "transforms": spec.transform_state,
            "levels": levels,
        }
        return cls(formula, repr(_plain(state)))

    def encode(self, table: pd.DataFrame) -> pd.DataFrame:
        """Make the design's columns, without the intercept."""
        state = ast.literal_eval(self.state)
        encoder_state = {}
        for expression, levels in state["levels"].items():
            encoder_state[expression] = (Factor.Kind.CATEGORICAL, {"categories": levels})
        spec = formulaic.ModelSpec(
            formula=_with_intercept(self.formula), transform_state=state["transforms"], encoder_state=encoder_state
        )
        tidy = tidy_table(self.formula, table, categorical=tuple(state["categorical"]))
        changed = set(tidy.select_dtypes("category")) - set(state["categorical"])
        if changed:
            raise ValueError(f"{listing(changed)} held numbers in the fit, but holds labels here.")
        return pd.DataFrame(model_matrix(spec, tidy)).iloc[:, 1:].astype(float)


def _with_intercept(formula: str) -> Any:
    # Every feature has its own intercept, so categories are always coded as contrasts.
    return parse(f"{formula} + 1")


def _plain(value: Any) -> Any:
    """Convert to the built-in types whose `repr` is a literal."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray | pd.Index):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value
