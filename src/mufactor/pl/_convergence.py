from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._scverse.container import Data
from .._scverse.stored import Stored
from ._figure import PALETTE, documented, finish, note, panel, side_legend


@documented
def convergence(
    data: Data, *, key: str = "factor", ax: Axes | None = None, show: bool | None = None, return_fig: bool = False
) -> Any:
    """Plot how much each step of the fit changed the log-likelihood, or its bound.

    The changes should dwindle. Small falls are normal with `moderate=True`, which trades some likelihood for its
    priors. A long plateau means that a factor is barely identified.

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
    fit, own = Stored(data, key).fit, panel(ax, (4.8, 3.4))
    changes = np.diff(fit.objectives)
    steps = np.arange(1, len(changes) + 1)
    own.plot(steps[changes != 0], np.abs(changes[changes != 0]), color=PALETTE[0], lw=0.8)
    marks = [
        own.plot(steps[at], np.abs(changes[at]), "o", ms=4, color=PALETTE[0], mfc=fill, label=name)[0]
        for name, at, fill in (("rise", changes > 0, PALETTE[0]), ("fall", changes < 0, "white"))
    ]
    own.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    objective = "log-likelihood" if fit.is_exact else "variational bound"
    own.set(xlabel="Step", ylabel=f"Change in {objective}", yscale="log" if changes.any() else "linear")
    note(own, f"{'converged' if fit.converged else 'not converged'} after {fit.n_steps} steps")
    if (changes < 0).any():
        side_legend(own, marks)
    return finish(own, show=show, return_fig=return_fig, ax=ax)
