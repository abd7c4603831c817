"""Read an `obs` column as groups or as numbers, and draw the spread of values within groups."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._scverse.stored import Stored
from .._util.labels import as_categorical, is_number
from ._figure import inches, longest, name_ticks

MOST_NUMERIC_LEVELS = 12
MOST_NAMES = 60


def read_column(stored: Stored, name: str) -> pd.Categorical | np.ndarray:
    """Read a column as groups, unless it holds many different numbers and isn't the fit's donors or samples."""
    column = stored.container.column(name)
    is_design = name in (stored.origin.donor_key, stored.origin.sample_key)
    if is_number(column) and not is_design and column.nunique() > MOST_NUMERIC_LEVELS:
        values = column.to_numpy(dtype=float, na_value=np.nan)
        return np.where(np.isfinite(values), values, np.nan)
    if column.isna().all():
        raise ValueError(f"The column {name!r} has no values. Choose another.")
    return as_categorical(column, keep_order=True)


def read_groups(stored: Stored, groupby: str | None) -> tuple[str, pd.Categorical]:
    """Read and name the groups of a column. By default they are the donors, if the fit has any, or else all cells."""
    if groupby is None and stored.fit.has_donors:
        groupby = stored.origin.donor_key
    if groupby is None:
        return "", pd.Categorical.from_codes(np.zeros(len(stored.cells), dtype=int), ["all cells"])
    groups = read_column(stored, groupby)
    if not isinstance(groups, pd.Categorical):
        raise ValueError(
            f"The column {groupby!r} holds numbers. Group them with `pandas.cut` or `.astype('category')`."
        )
    return groupby, groups


def size_for(names: Any, n_series: int = 1, height: float = 3.2) -> tuple[float, float]:
    """Size a panel that has these groups along its x axis."""
    width = float(np.clip(1.2 + (0.2 + 0.1 * n_series) * len(names), 2.8, 11))
    return width, height + 0.9 * longest(names) * (longest(names) * len(names) > 0.6 * width)


def room_for_names(ax: Axes) -> int:
    """Count the upright names that fit along a panel's x axis."""
    return min(MOST_NAMES, int(inches(ax)[0] / 0.12) + 1)


def name_groups(ax: Axes, names: Any, is_named: bool = True) -> None:
    """Put groups along the x axis. Where they are many, only some are named."""
    name_ticks(ax, "x", names if is_named else [], most=room_for_names(ax))
    ax.set_xlim(-0.6, len(names) - 0.4)


def ranges(ax: Axes, at: np.ndarray, table: pd.DataFrame, color: Any, n_marks: int, name: str | None = None) -> None:
    """Draw each row's central 95% as a thin line, its central half as a thick one, and its median as a dot."""
    weight = float(np.clip(220 / n_marks, 1.2, 5))
    ax.vlines(at, table[0.025], table[0.975], color=color, lw=max(weight / 4.5, 0.5))
    ax.vlines(at, table[0.25], table[0.75], color=color, lw=weight)
    ax.plot(at, table[0.5], "o", ms=1.5 + weight, color=color, mec="white", mew=weight / 7, label=name)


def dodge(index: int, n: int) -> float:
    """Shift one of n marks that share a place."""
    return (index - (n - 1) / 2) * min(0.25, 0.75 / n)


def patterns(observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank each cell's combination of modalities, from the commonest, and find one cell that has each."""
    codes = pd.DataFrame(observed).groupby(list(range(observed.shape[1]))).ngroup().to_numpy()
    codes = np.argsort(np.argsort(-np.bincount(codes), kind="stable"))[codes]
    return codes, np.unique(codes, return_index=True)[1]
