from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._scverse.container import Data
from .._scverse.results import load_result
from .._scverse.stored import Stored
from .._util.messages import unknown
from ._figure import GREY, INK, colors, documented, finish, note, one_or_all, panels, side_legend, swatches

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
) -> Any:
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
    wanted = _chosen([name for name in TITLES if name in set(table["statistic"])], statistics)
    if ax is not None and len(wanted) > 1:
        raise ValueError("`ax` holds one panel. Name one of the `statistics`, or leave `ax` out.")
    modalities = stored.fit.modality_names
    shades = dict(zip(modalities, colors(len(modalities)), strict=True)) | {"across": GREY}
    axes = panels(len(wanted), 2 if len(wanted) == 4 else 3, (3.7, 3.4)) if ax is None else [ax]
    for panel, name in zip(axes, wanted, strict=True):
        _draw(panel, table[table["statistic"] == name], TITLES[name], shades)
    if len(modalities) > 1:
        shown = [name for name in shades if name in set(table.loc[table["statistic"].isin(wanted), "modality"])]
        side_legend(axes[-1], swatches(shown, map(shades.get, shown)), on_figure=ax is None)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _chosen(available: list[str], statistics: str | Iterable[str] | None) -> list[str]:
    wanted = available if statistics is None else [statistics] if isinstance(statistics, str) else list(statistics)
    for name in (name for name in wanted or [""] if name not in available):
        raise KeyError(unknown("statistic for this fit:", name, available))
    return wanted


def _draw(ax: Axes, table: pd.DataFrame, title: str, shades: dict[str, Any]) -> None:
    # Shuffled, so that no modality hides another.
    table = table.iloc[np.random.default_rng(0).permutation(len(table))]
    color, is_dense = [shades[name] for name in table["modality"]], len(table) > 300
    ax.hlines(table["observed"], table["low"], table["high"], color=color, lw=0.6, alpha=0.15 if is_dense else 0.35)
    ax.scatter(table["expected"], table["observed"], 5 if is_dense else 11, color, linewidths=0, zorder=3)
    ends = table[["observed", "low", "high"]].to_numpy()
    limits = ends.min() + np.array([-0.05, 1.05]) * max(np.ptp(ends), 1e-3)
    ax.plot(limits, limits, color=INK, lw=0.8, ls="--", zorder=4)
    ax.set(xlim=limits, ylim=limits, xlabel="Simulated", ylabel="Observed")
    ax.set_title(title, loc="left", fontsize=10, fontweight="bold", pad=3)
    note(ax, f"{table['outside'].mean():.0%} outside")
