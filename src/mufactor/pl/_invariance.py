from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._compare.invariance import THRESHOLDS
from .._scverse.container import Data
from .._scverse.results import load_result
from .._scverse.stored import Stored
from .._util.messages import unknown
from ._docs import documented
from ._figure import OneOrMorePanels, finish, one_or_all, panel, panels
from ._style import GREY, ORANGE
from ._text import label, note

SMALLEST_PVALUE = 1e-300
UNFLAGGED = "#BDBDBD"


@documented
def invariance(
    data: Data,
    kind: str | None = None,
    *,
    n_labels: int = 6,
    gene_symbols: str | None = None,
    key: str = "factor",
    key_added: str = "invariance",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OneOrMorePanels:
    """Plot each feature's difference between groups against its evidence, from :func:`~mufactor.tl.invariance`.

    Flagged features are coloured: they are significant, and beyond the dashed lines. Differences are on the scale of
    the tables' `size`: standard deviations of the feature, or the log or logit scale for counts and binary data.

    Parameters
    ----------
    {data}
    kind
        `"loadings"`, `"intercepts"` or `"residual_variances"`. By default a panel for each.
    n_labels
        How many of the most significant flagged features to name.
    {gene_symbols}
    {key}
    {key_added}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> tables = mf.tl.invariance(mdata, "condition")
    >>> axes = mf.pl.invariance(mdata, show=False)
    """
    stored = Stored(data, key)
    result = load_result(stored, "invariance", key_added).value
    feature_names = np.asarray(stored.features(gene_symbols).labels)
    if kind is None:
        if ax is not None:
            raise ValueError("`ax` holds one panel. Name its `kind`, or leave `ax` out.")
        kinds = list(THRESHOLDS)
        axes = panels(len(kinds), size=(4.2, 3.7))
    else:
        if kind not in THRESHOLDS:
            raise ValueError(unknown("kind", kind, THRESHOLDS))
        kinds = [kind]
        axes = [panel(ax, (4.5, 3.7))]
    for kind_ax, name in zip(axes, kinds, strict=True):
        _volcano(kind_ax, name, result[name].assign(name=feature_names), result["groupby"], n_labels)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _volcano(ax: Axes, kind: str, table: pd.DataFrame, groupby: str, n_labels: int) -> None:
    groups = table["group"].cat.categories
    table = table[table["pvalue"].notna()]
    signed_size = np.sign(table["difference"]) * table["size"]
    evidence = -np.log10(table["pvalue"].clip(lower=SMALLEST_PVALUE))
    table = table.assign(x=signed_size, y=evidence)
    flagged = table[table["flagged"].to_numpy(dtype=bool)]
    named = flagged.nlargest(max(n_labels, 0), "y")

    style: dict[str, Any] = {"s": 9 if len(table) > 200 else 20, "lw": 0, "rasterized": len(table) > 5000}
    ax.scatter(table["x"], table["y"], color=UNFLAGGED, **style)
    ax.scatter(flagged["x"], flagged["y"], color=ORANGE, **style)
    threshold = THRESHOLDS[kind]
    for x in (-threshold, threshold):
        ax.axvline(x, color=GREY, lw=0.8, ls="--", zorder=0)

    largest = table["size"].to_numpy().max(initial=1.3 * threshold)
    # Names need room at the sides.
    reach = largest * (1.8 if len(named) else 1.1)
    top = 1.08 * table["y"].to_numpy().max(initial=3)
    ax.set(xlim=(-reach, reach), ylim=(0, top), ylabel="−log₁₀ p")
    measure = "Log ratio" if kind == "residual_variances" else "Standardised difference"
    who = label(groups[0], 20) if len(groups) == 1 else f"one {label(groupby, 20)} group"
    ax.set_xlabel(f"{measure}\n{who} against the rest")
    ax.set_title(kind.replace("_", " ").capitalize(), loc="left", fontsize=11)
    note(ax, f"{len(flagged)} of {len(table)} flagged" if len(table) else "not defined for these data")
    _name_points(ax, named, with_group=len(groups) > 1)


def _name_points(ax: Axes, table: pd.DataFrame, with_group: bool) -> None:
    """Put the names at the panel's edges, each as near its point's height as the one above allows.

    The table's highest point comes first. Heights are shares of the panel's.
    """
    step = min(0.1 if with_group else 0.055, 0.95 / max(len(table), 1))
    _, top = ax.get_ylim()
    for is_right, side in table.groupby(table["x"] > 0):
        line = {"arrowstyle": "-", "color": GREY, "lw": 0.5, "relpos": (0 if is_right else 1, 0.5), "shrinkB": 2}
        height = 1.0 + step / 2
        for rank, point in enumerate(side.itertuples()):
            room_for_the_rest = step * (len(side) - rank - 0.5)
            height = min(point.y / top, height - step)
            height = max(height, room_for_the_rest)
            text = label(point.name, 14)
            if with_group:
                text += f"\n({label(point.group, 12)})"
            ax.annotate(
                text,
                xy=(point.x, point.y),
                xytext=(1.0 if is_right else 0.02, height),
                textcoords="axes fraction",
                arrowprops=line,
                ha="right" if is_right else "left",
                va="center",
                fontsize=7.5,
            )
