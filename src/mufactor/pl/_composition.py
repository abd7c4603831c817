from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from .._scverse.classes import read_probabilities
from .._scverse.container import Data
from .._scverse.stored import Stored
from ._figure import PALETTE, documented, finish, label, longest, name_ticks, panel, side_legend
from ._groups import read_groups, room_for_names

GAP = 0.7


@documented
def composition(
    data: Data,
    groupby: str | None = None,
    *,
    donor_key: str | None = None,
    key: str = "factor",
    key_added: str = "latent_classes",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot each donor's shares of the latent classes as a stacked bar. They are means of the cells' probabilities.

    Parameters
    ----------
    {data}
    groupby
        An `obs` column, such as the condition, to set the bars apart by. A donor gets a bar in each of its levels.
    donor_key
        The `obs` column that has a bar for each level. By default the fit's donors.
    {key}
    {key_added}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mf.tl.latent_classes(mdata, 3)
    >>> ax = mf.pl.composition(mdata, "condition", show=False)
    """
    stored = Stored(data, key)
    probabilities, (bar_name, bars) = read_probabilities(stored, key_added), read_groups(stored, donor_key)
    groups = np.zeros(len(bars), dtype=int) if groupby is None else read_groups(stored, groupby)[1]
    if groupby is not None and not bar_name:
        bar_name, bars, groups, groupby = groupby, groups, np.zeros(len(bars), dtype=int), None
    shares = probabilities.groupby([groups, bars], observed=True).mean()
    group, group_names = pd.factorize(shares.index.get_level_values(0))
    at, names = np.arange(len(shares)) + max(GAP, len(shares) / 60) * group, shares.index.get_level_values(1)
    n_columns = 1 + (shares.shape[1] > 17)
    own = panel(ax, (np.clip(1 + 0.28 * at[-1], 2, 9) + 1.1 * n_columns, 3.4 + 0.8 * longest(names)))
    styles, tops = _styles(shares.shape[1]), shares.cumsum(axis=1)
    for name, style in zip(shares, styles, strict=True):
        width = 0.85 if len(at) <= 60 else 1
        own.bar(at, shares[name], width, tops[name] - shares[name], lw=0.4 * (len(at) <= 60), **style)
    name_ticks(own, "x", names, at, most=room_for_names(own))
    own.set(xlim=(-0.6, at[-1] + 0.6), ylim=(0, 1), xlabel=label(bar_name), ylabel="Share of cells")
    own.yaxis.set_major_formatter(PercentFormatter(1))
    if groupby is not None:
        _name_groups(own, group_names, pd.Series(at).groupby(group).mean().to_numpy())
    # The legend runs in the order of the stack.
    side_legend(own, [Patch(label=name, **style) for name, style in zip(shares, styles, strict=True)][::-1])
    return finish(own, show=show, return_fig=return_fig, ax=ax)


def _styles(n_classes: int) -> list[dict[str, Any]]:
    """Use the palette, then paler, darker and hatched copies, so that neighbours in a stack always differ."""
    hues = np.array([to_rgb(color) for color in PALETTE if color != "#000000"])
    shades = np.vstack([hues, 1 - (1 - hues) * 0.4, hues * 0.55])
    return [
        {"facecolor": shades[own % len(shades)], "edgecolor": "white", "hatch": "////" * (own >= len(shades))}
        for own in range(n_classes)
    ]


def _name_groups(ax: Axes, names: pd.Index, centres: np.ndarray) -> None:
    above = ax.secondary_xaxis("top")
    room = np.diff(centres).min(initial=np.inf) / np.ptp(ax.get_xlim()) * ax.bbox.width / ax.figure.dpi
    above.set_xticks(centres, [label(name) for name in names], fontsize=9, rotation=90 * (longest(names) > 1.3 * room))
    above.tick_params(length=0)
    above.spines[:].set_visible(False)
