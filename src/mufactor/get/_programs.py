from __future__ import annotations

import numpy as np
import pandas as pd

from .._prepare.layout import listed_signs
from .._scverse.container import Data
from .._scverse.stored import Stored


def programs(data: Data, *, gene_symbols: str | None = None, key: str = "factor") -> pd.DataFrame:
    """List the features of each program, and those that a soft program added and dropped.

    Parameters
    ----------
    data
        An object with a fit that has `programs`.
    gene_symbols
        A `var` column of names to use for the features.
    key
        The fit to use.

    Returns
    -------
    A row for each `program` and `feature`, with the largest standardised `loading` first. `status` is `"kept"`,
    `"added"` or `"dropped"`. Features that weren't fitted are left out.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 2, programs={"first": mdata["rna"].var_names[:30:3]}, soft_programs=True)
    >>> list(mf.get.programs(mdata))
    ['program', 'feature', 'loading', 'status']
    """
    stored = Stored(data, key)
    fit = stored.fit
    if not fit.structure.n_programs:
        raise ValueError("This fit has no `programs`. `get.loadings` gives the features of its factors.")
    reported = fit.schema.reported
    _, labels = reported.among(stored.features(gene_symbols)).choose(None)
    loadings = reported.signed(fit.standardised_loadings)
    is_listed = reported.copied(listed_signs(fit.schema, fit.options.programs) != 0)
    is_member = reported.copied(fit.structure.program_mask)
    status = np.select([~is_member, ~is_listed], ["dropped", "added"], "kept")

    features, columns = np.nonzero(is_listed | is_member)
    order = np.lexsort((-np.abs(loadings[features, columns]), columns))
    features = features[order]
    columns = columns[order]
    return pd.DataFrame(
        {
            "program": np.array(fit.factor_names)[columns],
            "feature": labels[features],
            "loading": loadings[features, columns],
            "status": status[features, columns],
        }
    )
