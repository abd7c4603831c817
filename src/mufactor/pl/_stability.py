from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._checks.resampling import STABLE
from .._scverse.container import Data
from .._scverse.results import load_result
from .._scverse.stored import Stored
from ._figure import GREY, PALETTE, documented, finish, longest, name_ticks, note, panel, side_legend


@documented
def stability(
    data: Data,
    *,
    key: str = "factor",
    key_added: str = "uncertainty",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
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
    record = load_result(Stored(data, key), "uncertainty", key_added).value
    table = record["stability"]
    rows, stable = np.arange(len(table)), table["stable"].to_numpy(dtype=bool)
    plain, aligned = (table[name].to_numpy(dtype=float) for name in ("stability", "aligned_stability"))
    own = panel(ax, (4.8 + longest(table.index), 1.2 + 0.2 * max(len(table), 3)))
    own.axvline(STABLE, color=GREY, lw=0.8, ls="--")
    own.hlines(rows, 0, np.maximum(plain, aligned), color="#E0E0E0", lw=0.8, zorder=0)
    handles = [
        *own.plot(plain[stable], rows[stable], "o", color=PALETTE[0], ms=5, label="Stable"),
        *own.plot(plain[~stable], rows[~stable], "s", color=PALETTE[1], ms=5, label="Unstable"),
        *own.plot(aligned, rows, "o", mfc="none", mec=GREY, ms=9, zorder=1, label="If rotated"),
    ]
    name_ticks(own, "y", table.index)
    own.set(xlim=(0, 1.04), ylim=(len(table) - 0.4, -0.6), xlabel="Stability (congruence of the loadings)")
    note(own, f"{record['method'].capitalize()} over {record['unit']}s, {len(record['congruence'])} refits")
    side_legend(own, [handle for handle in handles if np.size(handle.get_xdata())])
    return finish(own, show=show, return_fig=return_fig, ax=ax)
