from __future__ import annotations

import textwrap

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._checks.n_factors import CRITERIA, choices
from .._scverse.container import Container, Data
from .._scverse.selection import load_selection
from .._store.keys import Keys
from .._util.messages import unknown
from ._docs import documented
from ._figure import OneOrMorePanels, finish, one_or_all, panel, panels
from ._style import BLUE, GREY, ORANGE
from ._text import note

MOST_TICKS = 10
AXIS_LABELS = {
    "held_out": "Held-out log-likelihood\nper cell, less the best (± SE)",
    "eigenvalue": "Largest residual eigenvalue",
    "bic": "BIC, less the best",
    "residual_correlation": "Residual correlation (RMS)",
}


@documented
def n_factors(
    data: Data,
    criterion: str | None = None,
    *,
    key: str = "factor",
    key_added: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OneOrMorePanels:
    """Plot the criteria of :func:`~mufactor.tl.select_n_factors` against the number of factors.

    A ring marks each criterion's own choice, and a vertical line the recommendation. Dashed curves are the limits
    that a candidate must get under.

    Parameters
    ----------
    data
        An object on which the numbers of factors have been compared.
    criterion
        `"held_out"`, `"eigenvalue"`, `"bic"` or `"residual_correlation"`. By default a panel for each.
    key, key_added
        Those of the comparison.
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(600, {"rna": 60}, n_factors=3)
    >>> table = mf.tl.select_n_factors(mdata, [2, 3, 4], donor_key="donor")
    >>> axes = mf.pl.n_factors(mdata, show=False)
    """
    table = load_selection(Container(data), key_added or Keys(key).selection)
    if criterion is None:
        if ax is not None:
            raise ValueError("`ax` holds one panel. Name its `criterion`, or leave `ax` out.")
        criteria = list(CRITERIA)
        axes = panels(len(criteria), n_columns=2, size=(3.8, 2.9))
        verdict = "".join(table["note"]).replace("`", "")
        axes[0].figure.suptitle(textwrap.fill(verdict, 105), fontsize=9)
    else:
        if criterion not in CRITERIA:
            raise ValueError(unknown("criterion", criterion, CRITERIA))
        criteria = [criterion]
        axes = [panel(ax)]
    for criterion_ax, name in zip(axes, criteria, strict=True):
        _draw(criterion_ax, table, name)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _values(table: pd.DataFrame, criterion: str) -> pd.Series:
    if criterion == "held_out":
        return table["held_out_gap"]
    if criterion == "bic":
        return table["bic"] - table["bic"].min()
    return table[criterion]


def _draw(ax: Axes, table: pd.DataFrame, criterion: str) -> None:
    values = _values(table, criterion)
    errors = table["held_out_se"] if criterion == "held_out" else None
    chosen = choices(table)[criterion]
    ax.axvline(table["recommended"].idxmax(), color="#D9D9D9", lw=3, zorder=0)
    ax.errorbar(table.index, values, yerr=errors, color=BLUE, marker="o", ms=4, lw=1.2, capsize=2)
    if f"{criterion}_limit" in table:
        ax.plot(table.index, table[f"{criterion}_limit"], color=GREY, ls="--", lw=1, label="Limit")
        ax.set_ylim(bottom=0)
        ax.legend(frameon=False, fontsize=8)
    if chosen is not None:
        ax.plot(chosen, values[chosen], "o", mfc="none", mec=ORANGE, ms=11, mew=1.5, clip_on=False)
    if len(table) <= MOST_TICKS:
        ax.set_xticks(table.index)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Number of factors", ylabel=AXIS_LABELS[criterion])
    note(ax, "no candidate is enough" if chosen is None else f"chooses {chosen}")
