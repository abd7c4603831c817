from __future__ import annotations

import pandas as pd

from .._fit.estimates import Estimates
from .._scverse.container import Data
from .._scverse.stored import Stored
from .._util.messages import unknown


def variance_explained(
    data: Data, *, by: str = "modality", gene_symbols: str | None = None, key: str = "factor"
) -> pd.DataFrame:
    """Get the share of variance that each term of the model accounts for. Each row sums to one.

    A factor's column is its variation among the cells of one donor or sample. `donors` is all variation between
    donors, along the factors and off them, and likewise `samples`. Where the model has them there are also columns
    for donor factors, `covariates` and `latent_covariates`, and `shared` for what correlated terms explain
    jointly, which can be negative. What shrinkage takes from the loadings counts as `residual`.
    For counts and binary data the shares are on the log or logit scale.

    Parameters
    ----------
    data
        An object with a fit.
    by
        `"feature"` for a row for each fitted feature, or `"modality"` for the mean of each modality's rows.
    gene_symbols
        A `var` column of names to use for the features.
    key
        The fit to use.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=2)
    >>> mf.tl.factor(mdata, 2, donor_key="donor")
    >>> list(mf.get.variance_explained(mdata))
    ['Factor1', 'Factor2', 'shared', 'donors', 'residual']
    """
    if by not in ("modality", "feature"):
        raise ValueError(unknown("`by`", by, ("modality", "feature")))
    stored = Stored(data, key)
    table = stored.fit.schema.reported.table(Estimates(stored.fit).variance_explained, stored.features(gene_symbols))
    return table if by == "feature" else table.groupby(level="modality", sort=False).mean()
