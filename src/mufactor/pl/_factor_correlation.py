from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .. import get
from .._scverse.container import Data
from .._scverse.stored import Stored
from .._util.messages import unknown
from ._docs import documented
from ._figure import OnePanel, finish
from ._heatmap import heatmap, heatmap_panel, numbers_in
from ._style import DIVERGING
from ._text import note

LEVELS = ("cells", "donors", "model")
MOST_FACTORS_WITH_NUMBERS = 15


@documented
def factor_correlation(
    data: Data,
    level: str = "cells",
    *,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OnePanel:
    """Plot the correlations between factors.

    Parameters
    ----------
    {data}
    level
        `"cells"` correlates the scores of all cells, and `"donors"` the donors' mean scores. `"model"` is the fitted
        correlation among the cells of one donor or sample, which `rotation="varimax"` holds at zero.
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> ax = mf.pl.factor_correlation(mdata, show=False)
    """
    if level not in LEVELS:
        raise ValueError(unknown("level", level, LEVELS))
    if level == "model":
        fit = Stored(data, key).fit
        table = pd.DataFrame(fit.factor_covariance, index=fit.factor_names, columns=fit.factor_names)
        source = "in the model"
    else:
        scores = get.scores(data, key=key) if level == "cells" else get.donor_scores(data, key=key)
        if len(scores) < 3:
            raise ValueError(f"A correlation needs at least 3 {level}, and there are {len(scores)}. Use another level.")
        correlations = np.atleast_2d(np.corrcoef(scores, rowvar=False))
        table = pd.DataFrame(correlations, index=scores.columns, columns=scores.columns)
        source = f"over {len(scores):,} {level}"

    has_numbers = len(table) <= MOST_FACTORS_WITH_NUMBERS
    texts = numbers_in(table, decimals=2) if has_numbers else None
    plot_ax = heatmap_panel(ax, table, (0.42, 0.36) if has_numbers else (0.17, 0.17))
    heatmap(plot_ax, table, "Correlation", DIVERGING, (-1, 1), texts)
    note(plot_ax, source)
    return finish(plot_ax, show=show, return_fig=return_fig, ax=ax)
