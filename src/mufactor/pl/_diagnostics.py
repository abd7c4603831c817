from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._scverse.container import Data
from .._scverse.results import current_results, load_result
from .._scverse.stored import Stored
from . import _qq, _residuals_vs_fitted, _residuals_vs_obs, _scale_location
from ._convergence import convergence
from ._figure import documented, finish, longest, panels
from ._groups import read_groups
from ._psi import psi
from ._residuals import Residuals
from ._score_uncertainty import score_uncertainty


@documented
def diagnostics(
    data: Data,
    *,
    max_cells: int | None = None,
    rng: int | np.random.Generator | None = 0,
    gene_symbols: str | None = None,
    key: str = "factor",
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Draw the main checks of a fit on one page. It needs nothing but the fit and its data.

    The panels are :func:`qq`, :func:`residuals_vs_fitted`, :func:`scale_location`, :func:`residuals_by_donor` (or
    :func:`convergence` for a fit without donors), :func:`psi` and :func:`score_uncertainty`. Below them stand whether
    the fit converged, and which checks :func:`mufactor.tl.diagnose` has flagged.

    Parameters
    ----------
    {data}
    max_cells
        How many cells to take residuals from, evenly by donor. By default as many as keep the plot quick.
    rng
        Seed of that choice, and of the randomised residuals of counts and censored values.
    {gene_symbols}
    {key}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> axes = mf.pl.diagnostics(mdata, show=False)
    """
    stored = Stored(data, key)
    column, donors = read_groups(stored, None)
    sample = Residuals(stored, None, None, gene_symbols, max_cells, rng, donors.codes)
    axes = panels(6, 3, (4.2, 3.5 + max(longest(donors.categories), longest(stored.factor_names)) / 2))
    for ax, plot in zip(axes, (_qq, _residuals_vs_fitted, _scale_location), strict=False):
        plot.draw(ax, sample)
    if column:
        _residuals_vs_obs.draw(axes[3], sample, column, donors)
    else:
        convergence(data, key=key, ax=axes[3])
    psi(data, gene_symbols=gene_symbols, key=key, ax=axes[4])
    score_uncertainty(data, key=key, ax=axes[5])

    titles = "Q-Q", "Residuals", "Scale-location", "Donors" if column else "Convergence", "Noise", "Scores"
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, loc="left", fontsize=10, fontweight="bold")
    _merge_legends(axes[:5])
    if legend := axes[5].get_legend():
        legend.set_bbox_to_anchor(None)
        legend.set_loc("best")
    axes[0].figure.supxlabel(_verdict(stored), fontsize=10)
    return finish(axes, show=show, return_fig=return_fig)


def _merge_legends(axes: list[Axes]) -> None:
    entries: dict[str, Any] = {}
    for legend in filter(None, (ax.get_legend() for ax in axes)):
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True):
            entries.setdefault(text.get_text(), handle)
        legend.remove()
    n_rows = 1 + sum(len(text) + 9 for text in entries) // 165
    style: dict[str, Any] = {"ncols": -(-len(entries) // n_rows), "frameon": False, "fontsize": 9, "columnspacing": 1.2}
    axes[0].figure.legend(entries.values(), entries, loc="outside upper center", **style)


def _verdict(stored: Stored) -> str:
    fit, names = stored.fit, current_results(stored, "diagnose")
    text = f"The fit {'converged' if fit.converged else 'did NOT converge'} in {fit.n_steps} steps."
    if not names:
        return f"{text} For checks with thresholds and advice, run mf.tl.diagnose."
    checks = load_result(stored, "diagnose", names[-1]).value
    return f"{text} Flagged: {', '.join(checks.index[checks['flagged']]) or 'nothing'}."
