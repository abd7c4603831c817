from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .. import get
from .._scverse.container import Data
from .._scverse.stored import Stored
from .._util.messages import unknown
from ._figure import DIVERGING, documented, finish, heatmap, heatmap_panel, note

LEVELS = ("cells", "donors", "model")
MOST_WITH_NUMBERS = 15


@documented
def factor_correlation(
    data: Data,
    level: str = "cells",
    *,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot the correlations between factors.

    Parameters
    ----------
    {data}
    level
        `"cells"` correlates the scores of all cells, and `"donors"` the donors' mean scores. `"model"` is the fitted
        correlation among the cells of one donor or sample, which is zero except for programs and after promax.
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
    stored = Stored(data, key)
    if level == "model":
        table = pd.DataFrame(stored.fit.factor_covariance, stored.factor_names, stored.factor_names)
        source = "in the model"
    else:
        values = get.scores(data, key=key) if level == "cells" else get.donor_scores(data, key=key)
        if len(values) < 3:
            raise ValueError(f"A correlation needs at least 3 {level}, and there are {len(values)}. Use another level.")
        table = pd.DataFrame(np.atleast_2d(np.corrcoef(values, rowvar=False)), values.columns, values.columns)
        source = f"over {len(values):,} {level}"
    has_numbers = len(table) <= MOST_WITH_NUMBERS
    texts = np.vectorize(lambda r: f"{r:z.2f}".replace("-", "−"))(table) if has_numbers else None
    own = heatmap_panel(ax, table, (0.42, 0.36) if has_numbers else (0.17, 0.17))
    heatmap(own, table, "Correlation", DIVERGING, (-1, 1), texts)
    note(own, source)
    return finish(own, show=show, return_fig=return_fig, ax=ax)
