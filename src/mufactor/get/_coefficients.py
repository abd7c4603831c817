from __future__ import annotations

import pandas as pd

from .._fit.estimates import Estimates
from .._scverse.container import Data
from .._scverse.stored import Stored


def coefficients(
    data: Data, *, latent: bool = False, gene_symbols: str | None = None, key: str = "factor"
) -> pd.DataFrame:
    """Get the effects of the covariates, for one unit of each column of the design.

    Parameters
    ----------
    data
        An object with a fit.
    latent
        Whether to get factors × columns of `latent_covariates`, instead of fitted features × columns of `covariates`.
    gene_symbols
        A `var` column of names to use for the features.
    key
        The fit to use.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=2)
    >>> mf.tl.factor(mdata, 2, donor_key="donor", latent_covariates="~ condition")
    >>> list(mf.get.coefficients(mdata, latent=True))
    ['condition[T.treated]']
    """
    stored = Stored(data, key)
    if latent:
        return Estimates(stored.fit).latent_coefficients
    reported = stored.fit.schema.reported
    table = reported.table(Estimates(stored.fit).coefficients, stored.features(gene_symbols))
    return table.mul(reported.rows.eta_slope, axis=0)
