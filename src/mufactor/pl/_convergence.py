from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._scverse.container import Data
from .._scverse.stored import Stored
from ._docs import documented
from ._figure import OnePanel, finish, panel
from ._style import BLUE
from ._text import note, side_legend


@documented
def convergence(
    data: Data, *, key: str = "factor", ax: Axes | None = None, show: bool | None = None, return_fig: bool = False
) -> OnePanel:
    """Plot how much each step of the fit raised its objective: the log-likelihood, or its bound, plus the log prior.

    The gains should dwindle. A long plateau means that a factor is barely identified. A fit stored in format 1
    recorded no prior, so its steps may also fall.

    Parameters
    ----------
    {data}
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> ax = mf.pl.convergence(mdata, show=False)
    """
    fit = Stored(data, key).fit
    changes = np.diff(fit.objectives)
    steps = np.arange(1, len(changes) + 1)
    sizes = np.abs(changes)
    rose = changes > 0
    fell = changes < 0

    plot_ax = panel(ax, (4.8, 3.4))
    plot_ax.plot(steps[rose | fell], sizes[rose | fell], color=BLUE, lw=0.8)
    rises = plot_ax.plot(steps[rose], sizes[rose], "o", ms=4, color=BLUE, label="rise")
    falls = plot_ax.plot(steps[fell], sizes[fell], "o", ms=4, color=BLUE, mfc="white", label="fall")
    plot_ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    plot_ax.set(xlabel="Step", ylabel="Change in objective", yscale="log" if changes.any() else "linear")
    outcome = "converged" if fit.converged else "not converged"
    note(plot_ax, f"{outcome} after {fit.n_steps} steps")
    if fell.any():
        side_legend(plot_ax, rises + falls)
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)
