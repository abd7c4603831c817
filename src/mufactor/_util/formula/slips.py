"""Refuse a new formula that can be read, but may not mean what its writer meant."""

from __future__ import annotations

import re
from collections.abc import Iterable

import pandas as pd

from ..labels import may_be_codes
from .syntax import WORD, parse, quoted


def check_spelling(formula: str, available: Iterable[object]) -> None:
    """Refuse operators that are likely part of a name among the `available` columns, or meant as arithmetic."""
    if isinstance(formula, str):
        _check_backticks(formula, [name for name in available if isinstance(name, str)])
    columns = parse(formula).columns
    tokens = parse(formula).tokens
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if token in ("**", "^") and before != ")":
            raise ValueError(f"In a formula, `{token}` crosses terms. For a power, write `I({before}**{after})`.")
        if token == "-" and after.strip("`") not in (*columns, "1", "0") and "(" not in after:
            raise ValueError(
                f"In {formula!r}, `-` takes away the term {after!r}, which isn't among the others. For a difference "
                f"write `I({before} - {after})`, and for a column called '{before}-{after}' use backticks."
            )


def _check_backticks(formula: str, available: list[str]) -> None:
    unquoted = WORD.sub(lambda word: "``" if word.lastgroup in ("quoted", "text") else word[0], formula)
    for name in sorted(available, key=len, reverse=True):
        needs_backticks = re.search(r"\w", name) and not WORD.fullmatch(name)
        if needs_backticks and re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", unquoted):
            raise ValueError(
                f"{formula!r} would read the column {name!r} as several words. Put it in backticks: `{name}`. "
                "If you don't mean that column, space the words differently."
            )


def check_codes(formula: str, table: pd.DataFrame) -> None:
    """Refuse a bare column of whole numbers that may be labels. With two values, a slope and labels are the same."""
    for name, variable in parse(formula).variables.items():
        if not variable.is_bare or name not in table:
            continue
        n_values = table[name].nunique()
        if n_values > 2 and may_be_codes(table[name]):
            raise ValueError(
                f"{name!r} holds {n_values} whole numbers, which may be labels or amounts. In `covariates`, write "
                f"C({quoted(name)}) to give each its own effect, as for batches, or I({quoted(name)}) for one slope."
            )
