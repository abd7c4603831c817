from __future__ import annotations

import numpy as np
import pandas as pd

from .._model.hierarchy import mean_by
from .._scverse.container import Data
from .._scverse.stored import Stored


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
    effects, layout = stored.model.fit_.effects, stored.model.fit_.layout
    if effects.has_donors:
        values = np.einsum("jkk->jk", effects.donor_score_covariance) if variance else effects.donor_scores
        columns = [*layout.factor_names, *layout.donor_factor_names]
        return pd.DataFrame(
            np.delete(values, layout.structure.links, axis=1), pd.Index(effects.donor_labels, name="donor"), columns
        )
    if (donors := stored.labels("donor")) is None:
        raise ValueError("This fit has no donors. Fit again with `donor_key`.")
    # The donor terms were dropped, so the cells' errors are independent.
    values = stored.variances / np.bincount(donors.codes)[donors.codes, None] if variance else stored.scores
    means = mean_by(donors.codes.astype(np.intp), values, len(donors.categories))
    return pd.DataFrame(means, donors.categories.rename("donor"), stored.factor_names)
