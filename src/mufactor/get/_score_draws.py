from __future__ import annotations

from numbers import Integral

import numpy as np
from sklearn.utils import check_scalar

from .._fit.inference import infer
from .._scverse.container import Data
from .._scverse.fitted_data import FittedData
from .._scverse.stored import Stored
from .._util.memory import require_memory


def score_draws(
    data: Data, n_draws: int = 20, *, key: str = "factor", rng: int | np.random.Generator | None = 0
) -> np.ndarray:
    """Draw the scores of all cells jointly from their posterior, as draws × cells × factors.

    The cells of a donor share part of their error, and the draws keep that. They have the stored
    variances. To carry the scores' uncertainty into another analysis, run it on each draw and pool the results, as in
    the example and in :doc:`/testing`.

    Parameters
    ----------
    data
        An object with a fit, and the data that were fitted.
    n_draws
        The number of draws.
    key
        The fit to use.
    rng
        The seed.

    Returns
    -------
    An array whose cells are in the order of :func:`scores`.

    Examples
    --------
    >>> import numpy as np, mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> draws = mf.get.score_draws(mdata, 20)
    >>> draws.shape
    (20, 600, 3)

    The share of cells above 1 on the first factor, pooled over the draws by Rubin's rules:

    >>> donors = mdata.obs.groupby("donor", observed=True).indices.values()
    >>> shares = np.array([(draws[:, cells, 0] > 1).mean(axis=1) for cells in donors])
    >>> estimates, variances = shares.mean(axis=0), shares.var(axis=0, ddof=1) / len(shares)
    >>> estimate, variance = estimates.mean(), variances.mean() + (1 + 1 / 20) * estimates.var(ddof=1)
    """
    check_scalar(n_draws, "n_draws", Integral, min_val=1)
    stored = Stored(data, key)
    scores = stored.scores
    require_memory(
        8 * (n_draws + 4) * scores.size, "This many draws", "Take fewer at a time, each time with another `rng`."
    )
    # Reusing the fitted donor effects would treat them as known, and lose the error that a donor's cells share.
    posterior = infer(stored.fit, FittedData(stored).observations, reuse=False, start=scores)
    draws = posterior.draw_errors(n_draws, scores.shape[1], np.random.default_rng(rng), stored.variances)
    draws += scores
    return draws
