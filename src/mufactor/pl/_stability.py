from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from .._checks.resampling import STABLE
from .._scverse.container import Data
from .._scverse.results import load_result
from .._scverse.stored import Stored
from ._docs import documented
from ._figure import OnePanel, finish, panel
from ._style import BLUE, GREY, ORANGE
from ._text import longest, name_ticks, note, side_legend


@documented
def stability(
    data: Data,
    *,
    key: str = "factor",
    key_added: str = "uncertainty",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OnePanel:
    """Plot how well each factor would repeat in other donors, from :func:`~mufactor.tl.uncertainty`.

    A factor whose point lies left of the dashed line is unstable. If its ring lies to the right, it only mixes with
    other factors, and together they are stable.

    Parameters
    ----------
    {data}
    {key}
    {key_added}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> table = mf.tl.uncertainty(mdata)
    >>> ax = mf.pl.stability(mdata, show=False)
    """
    result = load_result(Stored(data, key), "uncertainty", key_added).value
    table = result["stability"]
    rows = np.arange(len(table))
    is_stable = table["stable"].to_numpy(dtype=bool)
    plain = table["stability"].to_numpy(dtype=float)
    aligned = table["aligned_stability"].to_numpy(dtype=float)

    plot_ax = panel(ax, (4.8 + longest(table.index), 1.2 + 0.2 * max(len(table), 3)))
    plot_ax.axvline(STABLE, color=GREY, lw=0.8, ls="--")
    plot_ax.hlines(rows, 0, np.maximum(plain, aligned), color="#E0E0E0", lw=0.8, zorder=0)
    marks = plot_ax.plot(plain[is_stable], rows[is_stable], "o", color=BLUE, ms=5, label="Stable")
    marks += plot_ax.plot(plain[~is_stable], rows[~is_stable], "s", color=ORANGE, ms=5, label="Unstable")
    marks += plot_ax.plot(aligned, rows, "o", mfc="none", mec=GREY, ms=9, zorder=1, label="If rotated")
    name_ticks(plot_ax, "y", table.index)
    plot_ax.set(xlim=(0, 1.04), ylim=(len(table) - 0.4, -0.6), xlabel="Stability (congruence of the loadings)")
    note(plot_ax, f"{result['method'].capitalize()} over {result['unit']}s, {len(result['congruence'])} refits")
    side_legend(plot_ax, [mark for mark in marks if np.size(mark.get_xdata())])
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)
