from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._checks.score_summaries import variance_shares
from .._scverse.container import Data
from .._scverse.obs_columns import all_columns
from .._scverse.stored import Stored
from .._util.labels import as_names
from ._figure import Factors, documented, finish, heatmap, heatmap_panel, note, pick_factors
from ._groups import read_column

MOST_COLUMNS = 20
MOST_WITH_NUMBERS = 25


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
) -> Any:
    """Plot the share of each factor's variance over cells that each `obs` column accounts for.

    This is R² from a straight line for numbers and from group means for groups, adjusted for the number of groups.
    Columns are taken one at a time, so confounded ones show the same pattern. Shares from 5% are printed, with the
    slope's sign for numbers. It is a description and no test: for that, use :func:`mufactor.tl.associate`.

    Parameters
    ----------
    {data}
    columns
        `obs` columns. Numbers with at most 12 different values count as groups. By default, the 20 that account for
        most, of all that vary and don't merely name the cells.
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
    values, names = stored.scores[:, chosen], [stored.factor_names[k] for k in chosen]
    found = {name: variance_shares(values, column) for name, column in _read(stored, columns)}
    if not found:
        raise ValueError("There is no `obs` column that varies among the cells. Add or name some.")
    ranked = sorted(found, key=lambda name: -found[name][0].max())
    rows = ranked[:MOST_COLUMNS] if columns is None else list(found)
    shares, signs = np.stack([found[name] for name in rows], axis=1)
    table, has_numbers = pd.DataFrame(100 * shares, rows, names), len(names) <= MOST_WITH_NUMBERS
    texts = np.vectorize(_text, otypes=[object])(table, signs) if has_numbers else None
    own = heatmap_panel(ax, table, (0.36 if has_numbers else 0.17, 0.3))
    heatmap(own, table, "Variance of the\nfactor explained (%)", "Blues", (0, 100), texts)
    if len(rows) < len(found):
        note(own, f"the strongest {len(rows)} of {len(found)} columns")
    return finish(own, show=show, return_fig=return_fig, ax=ax)


def _text(share: float, sign: float) -> str:
    return f"{('', '+', '−')[int(sign)]}{share:.0f}" if share >= 5 else ""


def _read(stored: Stored, columns: str | Iterable[str] | None) -> Iterator[tuple[str, pd.Categorical | np.ndarray]]:
    """Yield the columns that were asked for, or else all that can say something."""
    if columns is not None:
        for name in as_names(columns):
            if not _varies(column := read_column(stored, name)):
                raise ValueError(f"The column {name!r} is constant, or names single cells. Leave it out.")
            yield name, column
        return
    for name in all_columns(stored):
        with suppress(TypeError, ValueError):  # It holds lists, or nothing.
            if _varies(column := read_column(stored, name)):
                yield name, column


def _varies(column: pd.Categorical | np.ndarray) -> bool:
    return not isinstance(column, pd.Categorical) or 1 < len(column.categories) <= column.notna().sum() / 2
