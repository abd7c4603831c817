"""What may stand between a formula's operators, as in `log(dose + 1)`, and its values.

An expression is a Python syntax tree whose names are spelled as in the formula. It is walked, and never compiled.
"""

from __future__ import annotations

import ast
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from formulaic.transforms.contrasts import Contrasts, SumContrasts, TreatmentContrasts
from formulaic.utils.sentinels import UNSET

from ..labels import as_label, is_number
from ..messages import listing

MOST_BASIS_COLUMNS = 100
"""Of a spline or a polynomial."""

_ARITHMETIC: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ELEMENTWISE: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "exp")},
    **{f"np.{name}": getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs")},
}
_LEARNING = ("center", "scale", "standardize", "poly", "bs", "cr")
"""formulaic's transforms that learn constants from the first values that they see."""
_CODINGS: dict[str, Callable[..., Contrasts]] = {
    "Treatment": TRANSFORMS["Treatment"],
    "contr.treatment": TreatmentContrasts,
    "Sum": SumContrasts,
    "contr.sum": SumContrasts,
}
FUNCTIONS = ("C", "I", *_CODINGS, *_LEARNING, *_ELEMENTWISE)


def call_codings(tree: ast.expr) -> None:
    """Make `C(x, Sum)` into `C(x, Sum())`. Then every name that isn't called is a column, even `Treatment`."""

    def called(node: ast.expr) -> ast.expr:
        return ast.Call(node, [], []) if isinstance(node, ast.Name) and node.id in _CODINGS else node

    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "C":
            node.args[1:] = map(called, node.args[1:])
            for keyword in node.keywords:
                keyword.value = called(keyword.value)


def checked_columns(node: ast.expr) -> list[str]:
    """Name the columns in an expression, and refuse anything but these, constants, arithmetic and `FUNCTIONS`."""
    match node:
        case ast.Name(name) if name.startswith("`") or ".__" not in name:
            return [name.strip("`")]
        case ast.Constant(str() | int() | float() | None):
            return []
        case ast.Call(ast.Name(name), arguments, keywords) if name in FUNCTIONS and all(map(_is_public, keywords)):
            parts = [*arguments, *(keyword.value for keyword in keywords)]
        case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
            parts = [left, right]
        case ast.UnaryOp(ast.USub(), operand):
            parts = [operand]
        case ast.Compare(left, [sign], [right]) if type(sign) in _COMPARISONS:
            parts = [left, right]
        case ast.List(items) | ast.Tuple(items):
            parts = items
        case _:
            raise ValueError(
                f"{ast.unparse(node)!r} isn't allowed in a formula. Use columns, in backticks if their names hold "
                f"spaces or signs, arithmetic, comparisons and {', '.join(FUNCTIONS)}."
            )
    return [name for part in parts for name in checked_columns(part)]


def _is_public(keyword: ast.keyword) -> bool:
    return keyword.arg is not None and not keyword.arg.startswith("_")


@dataclass(frozen=True)
class Evaluator:
    """Computes expressions that `checked_columns` has passed."""

    table: pd.DataFrame
    learnt: dict[str, dict[str, Any]]
    """Each transform's constants, by the text of its call. Those that are absent are learnt and added."""

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return self.table[name.strip("`")]
            case ast.Constant(constant):
                return constant
            case ast.List(items) | ast.Tuple(items):
                return [self.value(item) for item in items]
            case ast.UnaryOp(sign, operand):
                return _ARITHMETIC[type(sign)](_numbers(self.value(operand)))
            case ast.BinOp(left, sign, right):
                return _ARITHMETIC[type(sign)](_numbers(self.value(left)), _numbers(self.value(right)))
            case ast.Compare(left, [comparison], [right]):
                first = self.value(left)
                second = self.value(right)
                return _COMPARISONS[type(comparison)](_spelled_for(second, first), _spelled_for(first, second))
            case ast.Call(ast.Name(name), arguments, keywords):
                values = [self.value(argument) for argument in arguments]
                options = {str(keyword.arg): self.value(keyword.value) for keyword in keywords}
                return self._call(name, ast.unparse(node), values, options)
        raise AssertionError(f"{ast.unparse(node)!r} wasn't checked.")

    def _call(self, name: str, text: str, values: list[Any], options: dict[str, Any]) -> Any:
        if name in _CODINGS:
            return _CODINGS[name](*values, **options)
        if name == "C":
            return _as_levels(*values, **options)
        if name in _LEARNING:
            return _transform(name, values, options, self.learnt.setdefault(text, {}))
        if len(values) != 1 or options:
            raise ValueError(f"{name} takes one argument.")
        return values[0] if name == "I" else _ELEMENTWISE[name](_numbers(values[0]))


def _holds_labels(value: Any) -> bool:
    return isinstance(getattr(value, "dtype", None), pd.CategoricalDtype)


def _numbers(value: Any) -> np.ndarray:
    if _holds_labels(value):
        raise ValueError(f"{value.name!r} holds labels, not numbers. If it should, convert it with `.astype(float)`.")
    return np.asarray(value, dtype=float)


def _spelled_for(column: Any, value: Any) -> Any:
    """Spell a constant as a column's levels are. Labels are text, also those that were numbers or flags."""
    is_constant = np.ndim(value) == 0
    if is_constant and _holds_labels(column):
        return as_label(value)
    if isinstance(value, str) and isinstance(column, pd.Series) and is_number(column):
        raise ValueError(f"{column.name!r} holds numbers, so write {value} without quotes.")
    return value


def _as_levels(data: Any, contrasts: Contrasts | None = None, *, levels: list[Any] | None = None) -> Any:
    """Do as formulaic's `C`, which would take a level that `levels` lacks for the baseline."""
    if not isinstance(contrasts, Contrasts | None):
        raise ValueError(f"C's second argument is one of {listing(_CODINGS)}.")
    if isinstance(contrasts, TreatmentContrasts) and contrasts.base is not UNSET:
        contrasts = replace(contrasts, base=_spelled_for(data, contrasts.base))
    if levels is not None:
        levels = [_spelled_for(data, level) for level in levels]
        if unlisted := set(data) - set(levels):
            raise ValueError(f"`levels` lacks {listing(sorted(unlisted))}.")
    return TRANSFORMS["C"](data, contrasts, levels=levels)


def _transform(name: str, values: list[Any], options: dict[str, Any], learnt: dict[str, Any]) -> Any:
    """Scale the first value, or expand it in a basis."""
    function = TRANSFORMS[name]
    arguments = inspect.signature(function).bind(*values, **options).arguments
    if any(size > MOST_BASIS_COLUMNS for size in (arguments.get("df") or 0, arguments.get("degree") or 0)):
        raise ValueError(f"`df` and `degree` can be at most {MOST_BASIS_COLUMNS}.")
    if name == "cr":
        # Otherwise its columns would add up to the intercept, which every design has.
        arguments.setdefault("constraints", "center")
    column = arguments.pop(next(iter(arguments)))
    return function(_numbers(column), **arguments | {"_state": learnt})
