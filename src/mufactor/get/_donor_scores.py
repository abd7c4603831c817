from __future__ import annotations

import numpy as np
import pandas as pd

from .._scverse.container import Data
from .._scverse.replicates import read_replicates
from .._scverse.stored import Stored
from .._util.grouping import mean_by


def donor_scores(data: Data, *, variance: bool = False, key: str = "factor") -> pd.DataFrame:
    """Get each donor's mean score over its fitted cells, as donors × factors, followed by any donor factors.

    These are shrunk toward zero. To compare conditions, use :func:`mufactor.tl.associate`.

    Parameters
    ----------
    data
        An object fitted with `donor_key`.
    variance
        Whether to get the posterior variances instead of the means.
    key
        The fit to use.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3, n_donors=6)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mf.get.donor_scores(mdata).shape
    (6, 3)
    """
    stored = Stored(data, key)
    fit = stored.fit
    if fit.has_donors:
        stored.provenance.check_labels()
        effects = fit.effects
        values = np.einsum("jkk->jk", effects.donor_score_covariance) if variance else effects.donor_scores
        return pd.DataFrame(values[:, fit.structure.scored], pd.Index(fit.donors, name="donor"), fit.score_names)
    if stored.origin.donor_key is None:
        raise ValueError("This fit has no donors. Fit again with `donor_key`.")
    # The donor terms were dropped, so the cells' errors are independent.
    donors = read_replicates(stored, donor_key=None, independent=False)
    values = stored.variances / np.bincount(donors.codes)[donors.codes, None] if variance else stored.scores
    means = mean_by(donors.codes, values, len(donors.names))
    return pd.DataFrame(means, donors.names.rename("donor"), fit.factor_names)
