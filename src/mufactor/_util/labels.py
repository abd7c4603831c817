"""Labels and names: one spelling for each, and the one rule that tells them from numbers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from natsort import natsorted

from .messages import unknown

MOST_CODES = 50
MOST_SCATTERED_CODES = 20
MOST_SKIPPED_CODES = 0.2
"""As a share of the codes in use."""


def is_number(column: pd.Series) -> bool:
    """Say whether a column holds numbers. Text, flags and categoricals hold labels, whatever they look like."""
    if column.dtype == object:
        return pd.api.types.infer_dtype(column) in ("integer", "floating", "mixed-integer-float")
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)


def may_be_codes(column: pd.Series) -> bool:
    """Say whether numbers might as well be labels: a few integers, or whole numbers that count up."""
    if not is_number(column):
        return False
    distinct = np.asarray(column.dropna().unique(), dtype=float)
    if not 0 < len(distinct) <= MOST_CODES or not all(number.is_integer() for number in distinct):
        return False
    n_skipped = np.ptp(distinct) + 1 - len(distinct)
    may_count_up = distinct.min() in (0, 1) or len(distinct) <= MOST_SCATTERED_CODES
    counts_up = may_count_up and n_skipped <= MOST_SKIPPED_CODES * len(distinct)
    # pandas makes floats of integers that have gaps.
    were_integers = pd.api.types.infer_dtype(column) == "integer" or column.hasnans
    return bool(len(distinct) <= 2 or counts_up or (were_integers and len(distinct) <= MOST_SCATTERED_CODES))


def as_variable(column: pd.Series) -> np.ndarray | pd.Categorical:
    """Read numbers as floats, with NaN for what is missing, and labels as a categorical in their own order."""
    if is_number(column):
        return column.to_numpy(dtype=float, na_value=np.nan)
    return as_categorical(column, keep_order=True)


def as_categorical(values: Any, *, keep_order: bool = False) -> pd.Categorical:
    """Turn labels of any type into text, so that `1`, `1.0` and `"1"` agree. Missing labels stay missing.

    Levels are those in use, in numeric order if all are numbers. `keep_order` keeps a categorical's own order, and
    gives text the order that anndata will give it on saving, so that a baseline stays the same.
    """
    is_categorical = isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)
    codes, distinct = pd.factorize(pd.Series(values), sort=keep_order and is_categorical)
    texts = [as_label(value) for value in distinct]
    levels = list(dict.fromkeys(texts))
    if not (keep_order and is_categorical):
        is_text = all(isinstance(value, str) for value in distinct)
        levels = natsorted(sorted(levels)) if keep_order and is_text else _in_order(levels)
    categories = pd.Index(levels, dtype=object)
    # A missing label has the code -1, which picks the appended entry.
    new_codes = np.append(categories.get_indexer(texts), -1)
    return pd.Categorical.from_codes(new_codes[codes], categories)


def as_label(value: Any) -> str:
    """Spell one label."""
    is_whole_float = isinstance(value, float | np.floating) and value.is_integer()
    return str(int(value)) if is_whole_float else str(value)


def _in_order(levels: list[str]) -> list[str]:
    numbers = np.asarray(pd.to_numeric(np.array(levels, dtype=object), errors="coerce"), dtype=float)
    if np.isnan(numbers).any():
        return sorted(levels)
    return [level for _, level in sorted(zip(numbers, levels, strict=True))]


def complete_labels(values: Any, n_cells: int, what: str) -> pd.Categorical:
    """Read a label for every cell, and refuse any gap. `what` names one label, as in `"donor label"`."""
    if np.ndim(values) != 1 or len(values) != n_cells:
        raise ValueError(f"Expected one {what} for each of {n_cells} cells, but got shape {np.shape(values)}.")
    labels = as_categorical(values)
    if n_missing := int(labels.isna().sum()):
        raise ValueError(f"{n_missing} cells have no {what}. Label them, or leave them out.")
    return labels


def as_names(names: str | Iterable[str] | None) -> list[str]:
    """Accept one name, several or none, or a Series of flags that is labelled with them."""
    if isinstance(names, pd.Series) and pd.api.types.is_bool_dtype(names):
        names = names.index[names.to_numpy(dtype=bool, na_value=False)]
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def match(wanted: Iterable[str], available: Iterable[str]) -> np.ndarray:
    """Find each wanted name's position, or -1. The nth copy of a repeated name matches the nth copy."""

    def numbered(names: Iterable[str]) -> pd.MultiIndex:
        series = pd.Series(list(names), dtype=object)
        return pd.MultiIndex.from_arrays([series, series.groupby(series).cumcount()])

    return numbered(available).get_indexer(numbered(wanted))


def by_modality(value: Any, names: list[str], default: Any) -> dict[str, Any]:
    """Spread one value, or a mapping for some modalities, over all of them."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    for name in value:
        if name not in names:
            raise KeyError(unknown("modality", name, names))
    return {name: value.get(name, default) for name in names}
