from __future__ import annotations

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._scverse.container import Data
from .._scverse.results import current_results, load_result
from .._scverse.stored import Stored
from ._convergence import convergence
from ._docs import documented
from ._figure import OneOrMorePanels, finish, panels
from ._groups import read_groups
from ._psi import psi
from ._qq import draw_qq
from ._residuals import DrawnResiduals
from ._residuals_vs_fitted import draw_against_fitted
from ._residuals_vs_obs import draw_against_column
from ._scale_location import draw_scale_location
from ._score_uncertainty import score_uncertainty
from ._text import longest

# The shared legend's width, and that of each entry's mark, in letters.
LEGEND_WIDTH = 165
MARK_WIDTH = 9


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
) -> OneOrMorePanels:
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
    donors = read_groups(stored, None)
    sample = DrawnResiduals(stored, gene_symbols=gene_symbols, max_cells=max_cells, rng=rng, groups=donors.labels.codes)
    tick_length = max(longest(donors.labels.categories), longest(stored.factor_names))
    axes = panels(6, n_columns=3, size=(4.2, 3.5 + tick_length / 2))
    qq_ax, fitted_ax, scale_ax, donors_ax, noise_ax, scores_ax = axes

    draw_qq(qq_ax, sample)
    draw_against_fitted(fitted_ax, sample)
    draw_scale_location(scale_ax, sample)
    if donors.column:
        draw_against_column(donors_ax, sample, donors.column, donors.labels)
    else:
        convergence(data, key=key, ax=donors_ax)
    psi(data, gene_symbols=gene_symbols, key=key, ax=noise_ax)
    score_uncertainty(data, key=key, ax=scores_ax)

    titles = ["Q-Q", "Residuals", "Scale-location", "Donors" if donors.column else "Convergence", "Noise", "Scores"]
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, loc="left", fontsize=10, fontweight="bold")
    _merge_legends([qq_ax, fitted_ax, scale_ax, donors_ax, noise_ax])
    # In this panel colours aren't modalities, so it keeps its legend.
    scores_legend = scores_ax.get_legend()
    if scores_legend is not None:
        scores_legend.set_bbox_to_anchor(None)
        scores_legend.set_loc("best")
    qq_ax.figure.supxlabel(_verdict(stored), fontsize=10)
    return finish(axes, show=show, return_fig=return_fig)


def _merge_legends(axes: list[Axes]) -> None:
    """Replace the panels' legends by one above the figure, which has each entry once."""
    handles: dict[str, Any] = {}
    for ax in axes:
        legend = ax.get_legend()
        if legend is None:
            continue
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True):
            handles.setdefault(text.get_text(), handle)
        legend.remove()
    n_letters = sum(len(text) + MARK_WIDTH for text in handles)
    n_rows = 1 + n_letters // LEGEND_WIDTH
    axes[0].figure.legend(
        handles=list(handles.values()),
        labels=list(handles),
        loc="outside upper center",
        ncols=math.ceil(len(handles) / n_rows),
        frameon=False,
        fontsize=9,
        columnspacing=1.2,
    )


def _verdict(stored: Stored) -> str:
    outcome = "converged" if stored.fit.converged else "did NOT converge"
    text = f"The fit {outcome} in {stored.fit.n_steps} steps."
    names = current_results(stored, "diagnose")
    if not names:
        return f"{text} For checks with thresholds and advice, run mf.tl.diagnose."
    checks = load_result(stored, "diagnose", names[-1]).value
    flagged = ", ".join(checks.index[checks["flagged"]])
    return f"{text} Flagged: {flagged or 'nothing'}."
