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
from ._figure import GREY, PALETTE, documented, finish, label, note, one_or_all, panel, panels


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
) -> Any:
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
    record, names = load_result(stored, "invariance", key_added).value, stored.features(gene_symbols).labels
    if kind is not None and kind not in THRESHOLDS:
        raise ValueError(unknown("kind", kind, THRESHOLDS))
    if kind is None and ax is not None:
        raise ValueError("`ax` holds one panel. Name its `kind`, or leave `ax` out.")
    kinds = list(THRESHOLDS) if kind is None else [kind]
    axes = panels(len(kinds), size=(4.2, 3.7)) if kind is None else [panel(ax, (4.5, 3.7))]
    for own, name in zip(axes, kinds, strict=True):
        _volcano(own, name, record[name].assign(name=np.asarray(names)), record["groupby"], n_labels)
    return finish(one_or_all(axes), show=show, return_fig=return_fig, ax=ax)


def _volcano(ax: Axes, kind: str, table: pd.DataFrame, groupby: str, n_labels: int) -> None:
    groups, table = table["group"].cat.categories, table[table["pvalue"].notna()]
    table = table.assign(x=np.sign(table["difference"]) * table["size"], y=-np.log10(table["pvalue"].clip(1e-300)))
    flagged = table[table["flagged"].to_numpy(dtype=bool)]
    style: dict[str, Any] = {"s": 9 if len(table) > 200 else 20, "lw": 0, "rasterized": len(table) > 5000}
    ax.scatter(table["x"], table["y"], color="#BDBDBD", **style)
    ax.scatter(flagged["x"], flagged["y"], color=PALETTE[1], **style)
    for side in (-1, 1):
        ax.axvline(side * THRESHOLDS[kind], color=GREY, lw=0.8, ls="--", zorder=0)
    reach = table["size"].to_numpy().max(initial=1.3 * THRESHOLDS[kind]) * (1.1 + 0.7 * bool(len(flagged) * n_labels))
    measure = "Log ratio" if kind == "residual_variances" else "Standardised difference"
    who = label(groups[0], 20) if len(groups) == 1 else f"one {label(groupby, 20)} group"
    ax.set(xlim=(-reach, reach), ylim=(0, 1.08 * table["y"].to_numpy().max(initial=3)), ylabel="−log₁₀ p")
    ax.set_xlabel(f"{measure}\n{who} against the rest")
    ax.set_title(kind.replace("_", " ").capitalize(), loc="left", fontsize=11)
    note(ax, f"{len(flagged)} of {len(table)} flagged" if len(table) else "not defined for these data")
    _name_points(ax, flagged.nlargest(max(n_labels, 0), "y"), with_group=len(groups) > 1)


def _name_points(ax: Axes, table: pd.DataFrame, with_group: bool) -> None:
    """Put the names at the panel's edges, each as near its point's height as the one above allows."""
    step = min(0.1 if with_group else 0.055, 0.95 / max(len(table), 1))
    for is_right, own in table.groupby(table["x"] > 0):
        height = 1.0 + step / 2
        style: dict[str, Any] = {"ha": "right" if is_right else "left", "va": "center", "fontsize": 7.5}
        line = {"arrowstyle": "-", "color": GREY, "lw": 0.5, "relpos": (0 if is_right else 1, 0.5), "shrinkB": 2}
        for rank, row in enumerate(own.itertuples()):
            height = max(min(row.y / ax.get_ylim()[1], height - step), step * (len(own) - rank - 0.5))
            text = label(row.name, 14) + (f"\n({label(row.group, 12)})" if with_group else "")
            place = 1.0 if is_right else 0.02, height
            ax.annotate(text, (row.x, row.y), place, textcoords="axes fraction", arrowprops=line, **style)
