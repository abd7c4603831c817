"""Labels and names: one spelling for each, and suggestions for those that are mistyped."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd


def as_categorical(values: Any, *, keep_order: bool = False) -> pd.Categorical:
    """Turn labels of any type into text, so that `1`, `1.0` and `"1"` agree. Missing labels stay missing.

    Levels are those in use, in numeric order if all are numbers. `keep_order` keeps a categorical's own order.
    """
    ordered = keep_order and isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)
    codes, uniques = pd.factorize(pd.Series(values), sort=ordered)
    text = [_text(value) for value in uniques]
    levels = list(dict.fromkeys(text))
    if not ordered:
        numbers = np.asarray(pd.to_numeric(np.array(levels, dtype=object), errors="coerce"), dtype=float)
        levels = (
            sorted(levels) if np.isnan(numbers).any() else [v for _, v in sorted(zip(numbers, levels, strict=True))]
        )
    categories = pd.Index(levels, dtype=object)
    return pd.Categorical.from_codes(np.append(categories.get_indexer(text), -1)[codes], categories)


def _text(value: Any) -> str:
    return str(int(value)) if isinstance(value, float | np.floating) and value.is_integer() else str(value)


def unknown(kind: str, name: Any, known: Iterable[Any]) -> str:
    """Word the error for a name that doesn't exist."""
    choices = [str(choice) for choice in dict.fromkeys(known)]
    nearest = difflib.get_close_matches(str(name), choices, n=5, cutoff=0)
    return f"Unknown {kind} {name!r}. " + (f"Nearest: {listing(nearest)}." if nearest else "There are none.")


def listing(names: Iterable[Any], limit: int = 6) -> str:
    """Quote the first few names."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")


def match(wanted: Iterable[str], available: Iterable[str]) -> np.ndarray:
    """Find each wanted name's position, or -1. The nth copy of a repeated name matches the nth copy."""

    def numbered(names: Iterable[str]) -> pd.MultiIndex:
        series = pd.Series(list(names), dtype=object)
        return pd.MultiIndex.from_arrays([series, series.groupby(series).cumcount()])

    return numbered(available).get_indexer(numbered(wanted))
