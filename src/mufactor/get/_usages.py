from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.signal import find_peaks

from .._checks.score_summaries import densities
from .._scverse.container import Data
from .._scverse.stored import Stored

LEAST_PROMINENCE = 0.05
"""Of a peak of the scores' density, as a share of the highest."""


def usages(data: Data, *, key: str = "factor") -> pd.DataFrame:
    """Get each cell's usage of non-negative programs, as cells × programs.

    A usage is how far the score lies above the program's resting level, or zero. That level is the lowest peak in the
    distribution of its scores, where the cells that don't use it gather. A cell with no modality gets NaN.

    Parameters
    ----------
    data
        The whole object that was fitted with `nonnegative=True`.
    key
        The fit to use.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=2)
    >>> mf.tl.factor(mdata, 4, donor_key="donor", nonnegative=True)
    >>> float(mf.get.usages(mdata).min(axis=None))
    0.0
    """
    stored = Stored(data, key)
    if not stored.fit.options.nonnegative:
        raise ValueError("Usages need a fit with `nonnegative=True`. `get.scores` gives the scores of any fit.")
    scores = stored.scores
    if stored.is_projection or len(scores) != stored.fit.n_cells:
        raise ValueError(
            "A program's resting level is found among all the fitted cells. Call `get.usages` before you subset them, "
            "and use `get.scores` for projected cells."
        )
    is_measured = stored.observed.sum(axis=1) > 0
    resting_levels = [_lowest_peak(of_program) for of_program in scores[is_measured].T]
    usage = np.where(is_measured[:, None], np.maximum(scores - resting_levels, 0), np.nan)
    return pd.DataFrame(usage, stored.cells, stored.factor_names)


def _lowest_peak(scores: np.ndarray) -> float:
    (density,) = densities(np.zeros(len(scores)), scores, n_groups=1)
    # The padding lets a peak lie at either end.
    peaks, _ = find_peaks(np.pad(density.to_numpy(), 1), prominence=LEAST_PROMINENCE)
    return float(density.index[peaks[0] - 1])
