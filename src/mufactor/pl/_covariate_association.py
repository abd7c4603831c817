from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._checks.score_summaries import variance_shares
from .._scverse.container import Data
from .._scverse.obs_columns import all_columns
from .._scverse.stored import Stored
from .._util.labels import as_names
from ._arguments import Factors, pick_factors
from ._docs import documented
from ._figure import OnePanel, finish
from ._groups import read_column
from ._heatmap import heatmap, heatmap_panel
from ._text import note

MOST_COLUMNS = 20
MOST_FACTORS_WITH_NUMBERS = 25
SMALLEST_PRINTED_PERCENT = 5
CELLS_PER_PARAMETER = 2


@documented
def covariate_association(
    data: Data,
    columns: str | Iterable[str] | None = None,
    *,
    factors: Factors = None,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OnePanel:
    """Plot the share of each factor's variance over cells that each `obs` column accounts for.

    This is R² from a straight line for numbers and from group means for groups, adjusted for the number of groups.
    Columns are taken one at a time, so confounded ones show the same pattern. Shares from 5% are printed, with the
    slope's sign for numbers. It is a description and no test: for that, use :func:`mufactor.tl.associate`.

    Parameters
    ----------
    {data}
    columns
        `obs` columns. Numeric ones are numbers, however few values they have, except the fit's donors and samples.
        By default, the 20 that account for most, of all that vary and don't merely name the cells.
    factors
        Names, or numbers such as `3` for `"Factor3"`. By default all.
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> ax = mf.pl.covariate_association(mdata, ["donor", "condition"], show=False)
    """
    stored = Stored(data, key)
    chosen = pick_factors(stored.factor_names, factors)
    names = [stored.factor_names[factor] for factor in chosen]
    scores = stored.scores[:, chosen]

    shares = {}
    signs = {}
    variables = _informative_columns(stored) if columns is None else _named_columns(stored, columns)
    for name, column in variables:
        shares[name], signs[name] = variance_shares(scores, column)
    if not shares:
        raise ValueError("There is no `obs` column that varies among the cells. Add or name some.")
    rows = list(shares)
    if columns is None:
        rows = sorted(rows, key=lambda name: -shares[name].max())[:MOST_COLUMNS]

    table = 100 * pd.DataFrame([shares[name] for name in rows], index=rows, columns=names)
    has_numbers = len(names) <= MOST_FACTORS_WITH_NUMBERS
    texts = _texts(table.to_numpy(), np.array([signs[name] for name in rows])) if has_numbers else None
    plot_ax = heatmap_panel(ax, table, (0.36 if has_numbers else 0.17, 0.3))
    heatmap(plot_ax, table, "Variance of the\nfactor explained (%)", "Blues", (0, 100), texts)
    if len(rows) < len(shares):
        note(plot_ax, f"the strongest {len(rows)} of {len(shares)} columns")
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)


def _texts(percents: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Write the larger shares with their slopes' signs. All three arrays are (columns, factors)."""
    prefixes = {-1: "−", 0: "", 1: "+"}
    texts = np.full(percents.shape, "", dtype=object)
    for row, column in np.argwhere(percents >= SMALLEST_PRINTED_PERCENT):
        prefix = prefixes[int(signs[row, column])]
        texts[row, column] = f"{prefix}{percents[row, column]:.0f}"
    return texts


def _named_columns(stored: Stored, names: str | Iterable[str]) -> Iterator[tuple[str, pd.Categorical | np.ndarray]]:
    for name in as_names(names):
        column = read_column(stored, name)
        if not _is_informative(column):
            raise ValueError(f"The column {name!r} is constant, or names single cells. Leave it out.")
        yield name, column


def _informative_columns(stored: Stored) -> Iterator[tuple[str, pd.Categorical | np.ndarray]]:
    for name in all_columns(stored):
        try:
            column = read_column(stored, name)
        except (TypeError, ValueError):  # It holds lists, or nothing.
            continue
        if _is_informative(column):
            yield name, column


def _is_informative(column: pd.Categorical | np.ndarray) -> bool:
    """Say whether a column varies, among enough cells that its group means or its line can't fit them all."""
    if isinstance(column, pd.Categorical):
        n_parameters = len(column.categories)
        varies = n_parameters > 1
    else:
        n_parameters = 2
        varies = np.nanmin(column) < np.nanmax(column)
    n_cells = np.count_nonzero(pd.notna(column))
    return bool(varies and n_cells >= CELLS_PER_PARAMETER * n_parameters)
