"""Read an `obs` column as groups or as numbers, and draw the spread of values within groups."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._scverse.stored import Stored
from .._util.grouping import Crossing, cross
from .._util.labels import as_categorical, as_variable
from ._figure import width_of
from ._text import longest, name_ticks

MOST_NUMBERS_AS_GROUPS = 50
MOST_NAMES = 60
MOST_TICK_STEPS = 8
INCHES_PER_UPRIGHT_NAME = 0.12
PAGE_WIDTH = 12
"""In inches."""


class NamedGroups(NamedTuple):
    """The groups of a column."""

    column: str
    """Empty if all cells are one group."""
    labels: pd.Categorical
    """(cells,)"""
    numbers: np.ndarray | None = None
    """Each group's value, where the column holds numbers."""


def read_column(stored: Stored, name: str) -> pd.Categorical | np.ndarray:
    """Read labels as groups, and numbers as floats that are NaN unless finite. Donors and samples are always labels."""
    column = stored.container.column(name)
    values = as_categorical(column, keep_order=True) if _is_donor_or_sample(stored, name) else as_variable(column)
    if isinstance(values, np.ndarray):
        values = np.where(np.isfinite(values), values, np.nan)
    _require_values(name, values)
    return values


def read_groups(stored: Stored, groupby: str | None) -> NamedGroups:
    """Group the cells by a column's labels or numbers. By default by donor, if the fit has any, or all together."""
    if groupby is None and stored.fit.has_donors:
        groupby = stored.origin.donor_key
    if groupby is None:
        return NamedGroups("", single_group(len(stored.cells)))
    column = read_column(stored, groupby)
    if isinstance(column, pd.Categorical):
        return NamedGroups(groupby, column)
    numbers = _distinct(column)
    # A number that describes donors or samples, such as age, has at most a value for each.
    if len(numbers) > max(MOST_NUMBERS_AS_GROUPS, stored.hierarchy.n_samples):
        raise ValueError(
            f"The column {groupby!r} holds {len(numbers):,} different numbers. "
            "Group them with `pandas.cut` or `.astype('category')`."
        )
    return NamedGroups(groupby, as_categorical(column), numbers)


def single_group(n_cells: int) -> pd.Categorical:
    return pd.Categorical.from_codes(np.zeros(n_cells, dtype=int), ["all cells"])


def _is_donor_or_sample(stored: Stored, name: str) -> bool:
    return name in (stored.origin.donor_key, stored.origin.sample_key)


def _require_values(name: str, values: Any) -> None:
    if pd.isna(values).all():
        raise ValueError(f"The column {name!r} has no values. Choose another.")


def patterns(observed: np.ndarray) -> Crossing:
    """Find the combinations of modalities in `observed`, (cells, modalities). The commonest comes first."""
    combinations = cross(*observed.T)
    commonest_first = np.argsort(-combinations.sizes, kind="stable")
    ranks = np.argsort(commonest_first)
    return Crossing(of_row=ranks[combinations.of_row], first_row=combinations.first_row[commonest_first])


def size_for(names: Any, n_series: int = 1, height: float = 3.2) -> tuple[float, float]:
    """Size a panel that has these groups along its x axis."""
    width = float(np.clip(1.2 + (0.2 + 0.1 * n_series) * len(names), 2.8, 11))
    names_will_turn = longest(names) * len(names) > 0.6 * width
    if names_will_turn:
        height += 0.9 * longest(names)
    return width, height


def columns_that_fit(width: float) -> int:
    """Count the panels of this width to put in a row."""
    return int(np.clip(PAGE_WIDTH // width, 1, 3))


def room_for_names(ax: Axes) -> int:
    """Count the upright names that fit along a panel's x axis."""
    return min(MOST_NAMES, int(width_of(ax) / INCHES_PER_UPRIGHT_NAME) + 1)


def name_groups(ax: Axes, names: Any, is_named: bool = True) -> None:
    """Put groups along the x axis. Where they are many, only some are named."""
    name_ticks(ax, "x", names if is_named else [], most=room_for_names(ax))
    ax.set_xlim(-0.6, len(names) - 0.4)


def _distinct(numbers: np.ndarray) -> np.ndarray:
    return np.unique(numbers[~np.isnan(numbers)])


def smallest_step(numbers: np.ndarray) -> float:
    steps = np.diff(_distinct(numbers))
    return float(steps.min()) if len(steps) else 1.0


def tick_numbers(ax: Axes, numbers: np.ndarray) -> None:
    """Put the ticks at the numbers that occur, such as days 0, 3 and 7, if there is room for them all."""
    distinct = _distinct(numbers)
    if np.ptp(distinct) <= MOST_TICK_STEPS * smallest_step(numbers):
        ax.set_xticks(distinct)
        ax.xaxis.set_major_formatter("{x:.10g}")


def ranges(ax: Axes, at: np.ndarray, table: pd.DataFrame, color: Any, n_marks: int, name: str | None = None) -> None:
    """Draw each row's central 95% as a thin line, its central half as a thick one, and its median as a dot.

    `table` has a column for each quantile. The more marks a panel has, the thinner they are.
    """
    weight = float(np.clip(220 / n_marks, 1.2, 5))
    ax.vlines(at, table[0.025], table[0.975], color=color, lw=max(weight / 4.5, 0.5))
    ax.vlines(at, table[0.25], table[0.75], color=color, lw=weight)
    ax.plot(at, table[0.5], "o", ms=1.5 + weight, color=color, mec="white", mew=weight / 7, label=name)


def dodge(index: int, n_marks: int) -> float:
    """Shift one of several marks that share a place."""
    from_middle = index - (n_marks - 1) / 2
    return from_middle * min(0.25, 0.75 / n_marks)
