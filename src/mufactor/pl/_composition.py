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
from ._docs import documented
from ._figure import OnePanel, finish, panel, width_of
from ._groups import read_groups, room_for_names, single_group
from ._style import BLACK, PALETTE
from ._text import LEGEND_ROWS, label, longest, name_above, name_ticks, side_legend

SMALLEST_GAP = 0.7
"""Between groups of bars, in bars."""
MOST_SPACED_BARS = 60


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
) -> OnePanel:
    """Plot each donor's shares of the latent classes as a stacked bar. They are means of the cells' probabilities.

    Parameters
    ----------
    {data}
    groupby
        An `obs` column, such as the condition, to set the bars apart by. A donor gets a bar in each of its levels,
        or of its few numbers.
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
    probabilities = read_probabilities(stored, key_added)
    bars = read_groups(stored, donor_key)
    if groupby is not None and not bars.column:
        # Without donors, each group is one bar.
        bars = read_groups(stored, groupby)
        groupby = None
    groups = single_group(len(stored.cells)) if groupby is None else read_groups(stored, groupby).labels

    shares = probabilities.groupby([groups, bars.labels], observed=True).mean()
    group_of_bar, group_names = pd.factorize(shares.index.get_level_values(0))
    bar_names = shares.index.get_level_values(1)
    gap = max(SMALLEST_GAP, len(shares) / 60)
    at = np.arange(len(shares)) + gap * group_of_bar

    width = np.clip(1 + 0.28 * at[-1], 2, 9) + _legend_width(shares.columns)
    plot_ax = panel(ax, (width, 3.4 + 0.8 * longest(bar_names)))
    _draw_stacks(plot_ax, at, shares)
    name_ticks(plot_ax, "x", bar_names, at, most=room_for_names(plot_ax))
    plot_ax.set(xlim=(-0.6, at[-1] + 0.6), ylim=(0, 1), xlabel=label(bars.column), ylabel="Share of cells")
    plot_ax.yaxis.set_major_formatter(PercentFormatter(1))
    if groupby is not None:
        centres = pd.Series(at).groupby(group_of_bar).mean().to_numpy()
        _name_groups(plot_ax, group_names, centres)
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)


def _legend_width(class_names: pd.Index) -> float:
    n_columns = 1 if len(class_names) <= LEGEND_ROWS else 2
    return n_columns * max(longest(class_names) + 0.5, 1.1)


def _draw_stacks(ax: Axes, at: np.ndarray, shares: pd.DataFrame) -> None:
    """Stack the `shares`, (bars, classes), and name the classes."""
    is_spaced = len(at) <= MOST_SPACED_BARS
    width = 0.85 if is_spaced else 1
    edge_width = 0.4 if is_spaced else 0
    bottoms = shares.cumsum(axis=1) - shares
    handles = []
    for name, style in zip(shares, _styles(shares.shape[1]), strict=True):
        ax.bar(at, shares[name], width=width, bottom=bottoms[name], lw=edge_width, **style)
        handles.append(Patch(label=label(name), **style))
    # The legend runs in the order of the stack.
    side_legend(ax, handles[::-1])


def _styles(n_classes: int) -> list[dict[str, Any]]:
    """Use the palette, then paler, darker and hatched copies, so that neighbours in a stack always differ."""
    hues = np.array([to_rgb(color) for color in PALETTE if color != BLACK])
    paler = 1 - (1 - hues) * 0.4
    darker = hues * 0.55
    shades = np.vstack([hues, paler, darker])
    styles = []
    for index in range(n_classes):
        hatch = "" if index < len(shades) else "////"
        styles.append({"facecolor": shades[index % len(shades)], "edgecolor": "white", "hatch": hatch})
    return styles


def _name_groups(ax: Axes, names: pd.Index, centres: np.ndarray) -> None:
    closest = np.diff(centres).min(initial=np.inf)
    inches_each = closest / np.ptp(ax.get_xlim()) * width_of(ax)
    rotation = 90 if longest(names) > 1.3 * inches_each else 0
    name_above(ax, centres, [label(name) for name in names], rotation)
