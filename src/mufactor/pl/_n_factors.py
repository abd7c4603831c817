from __future__ import annotations

import textwrap
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._checks.n_factors import CRITERIA, choices
from .._scverse.container import Container, Data
from .._scverse.selection import load_selection
from .._store.keys import Keys
from .._util.messages import unknown
from ._figure import GREY, PALETTE, documented, finish, note, one_or_all, panel, panels

_AXIS_LABELS = {
    "held_out": "Held-out log-likelihood per cell,\nless the best (± SE)",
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
) -> Any:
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
    if criterion is not None and criterion not in CRITERIA:
        raise ValueError(unknown("criterion", criterion, CRITERIA))
    if criterion is None and ax is not None:
        raise ValueError("`ax` holds one panel. Name its `criterion`, or leave `ax` out.")
    names = list(CRITERIA) if criterion is None else [criterion]
    axes = panels(len(names), 2, (3.8, 2.9)) if criterion is None else [panel(ax)]
    for own, name in zip(axes, names, strict=True):
        _draw(own, table, name)
    if criterion is None:
        axes[0].figure.suptitle(textwrap.fill("".join(table["note"]), 105), fontsize=9)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _draw(ax: Axes, table: pd.DataFrame, name: str) -> None:
    values = {"held_out": table["held_out_gap"], "bic": table["bic"] - table["bic"].min()}.get(name, table[name])
    errors, chosen = table["held_out_se"] if name == "held_out" else None, choices(table)[name]
    ax.axvline(table["recommended"].idxmax(), color="#D9D9D9", lw=3, zorder=0)
    ax.errorbar(table.index, values, errors, color=PALETTE[0], marker="o", ms=4, lw=1.2, capsize=2)
    if f"{name}_limit" in table:
        ax.plot(table.index, table[f"{name}_limit"], color=GREY, ls="--", lw=1, label="Limit")
        ax.set_ylim(bottom=0)
        ax.legend(frameon=False, fontsize=8)
    if chosen is not None:
        ax.plot(chosen, values[chosen], "o", mfc="none", mec=PALETTE[1], ms=11, mew=1.5, clip_on=False)
    if len(table) <= 10:
        ax.set_xticks(table.index)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Number of factors", ylabel=_AXIS_LABELS[name])
    note(ax, "no candidate is enough" if chosen is None else f"chooses {chosen}")
