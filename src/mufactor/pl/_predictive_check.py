from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._scverse.container import Data
from .._scverse.results import load_result
from .._scverse.stored import Stored
from .._util.labels import as_names
from .._util.messages import unknown
from ._docs import documented
from ._figure import OneOrMorePanels, finish, one_or_all, panels
from ._style import GREY, INK, colors
from ._text import note, side_legend, swatch

MOST_BOLD_POINTS = 300
TITLES = {
    "covariance": "Covariances",
    "quantile": "Marginal quantiles",
    "tail": "99th percentiles",
    "zeros": "Zero fractions",
    "contrast": "Group contrasts",
    "donor_spread": "Spread of donors",
}


@documented
def predictive_check(
    data: Data,
    statistics: str | Iterable[str] | None = None,
    *,
    key: str = "factor",
    key_added: str = "predictive_check",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OneOrMorePanels:
    """Plot statistics of the data against the simulations of :func:`mufactor.tl.predictive_check`.

    Each point is a feature, a pair of features or a quantile, and its line is the simulations' 95% range.
    If the model is right, nearly all lines cross the diagonal.

    Parameters
    ----------
    {data}
    statistics
        Some of `"covariance"`, `"quantile"`, `"tail"`, `"zeros"`, `"contrast"` and `"donor_spread"`.
        By default all that apply to the fit.
    {key}
    {key_added}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> summary = mf.tl.predictive_check(mdata)
    >>> axes = mf.pl.predictive_check(mdata, show=False)
    """
    stored = Stored(data, key)
    table = load_result(stored, "predictive_check", key_added).value["table"]
    wanted = _choose_statistics(table, statistics)
    if ax is not None and len(wanted) > 1:
        raise ValueError("`ax` holds one panel. Name one of the `statistics`, or leave `ax` out.")
    table = table[table["statistic"].isin(wanted)]
    modalities = stored.fit.modality_names
    color_of = dict(zip(modalities, colors(len(modalities)), strict=True))
    color_of["across"] = GREY

    n_columns = 2 if len(wanted) == 4 else 3
    axes = panels(len(wanted), n_columns, (3.7, 3.4)) if ax is None else [ax]
    for statistic_ax, name in zip(axes, wanted, strict=True):
        _draw(statistic_ax, table[table["statistic"] == name], TITLES[name], color_of)
    if len(modalities) > 1:
        shown = set(table["modality"])
        handles = [swatch(name, color) for name, color in color_of.items() if name in shown]
        side_legend(axes[-1], handles, on_figure=ax is None)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _choose_statistics(table: pd.DataFrame, statistics: str | Iterable[str] | None) -> list[str]:
    computed = set(table["statistic"])
    available = [name for name in TITLES if name in computed]
    if statistics is None:
        return available
    wanted = as_names(statistics)
    if not wanted:
        raise ValueError("`statistics` is empty. Name at least one, or leave it out.")
    for name in wanted:
        if name not in available:
            raise KeyError(unknown("statistic for this fit:", name, available))
    return wanted


def _draw(ax: Axes, table: pd.DataFrame, title: str, color_of: dict[str, Any]) -> None:
    # Shuffled, so that no modality hides another.
    table = table.iloc[np.random.default_rng(0).permutation(len(table))]
    color = [color_of[name] for name in table["modality"]]
    is_dense = len(table) > MOST_BOLD_POINTS
    ax.hlines(table["observed"], table["low"], table["high"], color=color, lw=0.6, alpha=0.15 if is_dense else 0.35)
    ax.scatter(table["expected"], table["observed"], s=5 if is_dense else 11, c=color, linewidths=0, zorder=3)

    ends = table[["observed", "low", "high"]].to_numpy()
    span = max(np.ptp(ends), 1e-3)
    limits = (ends.min() - 0.05 * span, ends.min() + 1.05 * span)
    ax.plot(limits, limits, color=INK, lw=0.8, ls="--", zorder=4)
    ax.set(xlim=limits, ylim=limits, xlabel="Simulated", ylabel="Observed")
    ax.set_title(title, loc="left", fontsize=10, fontweight="bold", pad=3)
    note(ax, f"{table['outside'].mean():.0%} outside")
