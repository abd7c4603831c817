"""Match a labelled Series or DataFrame with cells or features by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .messages import listing

_BY_POSITION = "or drop its labels, as with `.to_numpy()` or `.reset_index(drop=True)`, to go by position"


def by_feature(values: Any, names: Iterable[str], what: str) -> Any:
    """Put a Series in the order of the features, with NaN for those that it lacks. Anything else is left alone.

    A Series that is only numbered, in rising order, goes by position.
    """
    if not isinstance(values, pd.Series):
        return values
    features = pd.Index(names).astype(str)
    labels = values.index.astype(str)
    is_numbered = pd.api.types.is_integer_dtype(values.index) and not features.isin(labels).all()
    if labels.equals(features) or _is_default(values.index):
        return values
    if is_numbered and len(values) == len(features):
        if values.index.is_monotonic_increasing:
            return values
        raise ValueError(f"{what} is numbered out of order. Label it with the features' names, {_BY_POSITION}.")
    is_used = labels.isin(features)
    if not is_used.any():
        raise ValueError(
            f"{what} is labelled {listing(labels, 2)}, and the features are {listing(features, 2)}. "
            f"Label it with their names, {_BY_POSITION}."
        )
    used = values.set_axis(labels)[is_used]
    conflicts = used.groupby(level=0).nunique(dropna=False) > 1
    if conflicts.any():
        repeated = conflicts.index[conflicts]
        raise ValueError(f"{what} has several values for {listing(repeated, 3)}. Make the features' names unique.")
    return used[~used.index.duplicated()].reindex(features)


def by_cell(arguments: Mapping[str, Any], cells: pd.Index | None) -> dict[str, Any]:
    """Put each Series or DataFrame in the order of `cells`, also inside a mapping. `None` means unlabelled rows."""
    if cells is None:
        _check_same_order(arguments)
        return dict(arguments)
    ordered = {}
    for name, values in arguments.items():
        if isinstance(values, Mapping):
            ordered[name] = by_cell(values, cells)
        elif isinstance(values, pd.Series | pd.DataFrame):
            rows = rows_of_cells(values.index, cells, f"`{name}`")
            ordered[name] = values if rows is None else values.iloc[rows]
        else:
            ordered[name] = values
    return ordered


def rows_of_cells(labels: pd.Index, cells: pd.Index, what: str) -> np.ndarray | None:
    """Find each cell among a table's labels, (cells,), or `None` where its rows go by position."""
    if labels.equals(cells):
        return None
    rows = labels.get_indexer(cells) if labels.is_unique else np.full(len(cells), -1)
    if _is_default(labels) and len(labels) == len(cells) and (rows >= 0).all():
        raise ValueError(
            f"The rows of `X` have been shuffled, and {what} is numbered from zero, so it could follow either order. "
            "Give both the same index."
        )
    if (rows >= 0).all():
        return rows
    has_one_numbered = pd.api.types.is_integer_dtype(labels) != pd.api.types.is_integer_dtype(cells)
    if has_one_numbered or _is_default(labels) or _is_default(cells):
        return None
    raise ValueError(
        f"{what} is labelled differently from the cells: it repeats or lacks {listing(cells[rows < 0], 2)}. "
        f"Reindex it to the same cells, {_BY_POSITION}."
    )


def _check_same_order(arguments: Mapping[str, Any]) -> None:
    """Refuse tables that have the same labels in different orders, since at most one can be that of the rows."""
    indexes = {name: values.index for name, values in arguments.items() if isinstance(values, pd.Series | pd.DataFrame)}
    first_name = next(iter(indexes), "")
    for name, labels in indexes.items():
        first = indexes[first_name]
        if not labels.equals(first) and len(labels) == len(first) and labels.isin(first).all():
            raise ValueError(
                f"`{first_name}` and `{name}` list the same cells in different orders. "
                "Put both in the order of `X`, or make `X` a DataFrame with the cells' names."
            )


def _is_default(labels: pd.Index) -> bool:
    return pd.api.types.is_integer_dtype(labels) and labels.equals(pd.RangeIndex(len(labels)))
