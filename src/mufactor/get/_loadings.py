from __future__ import annotations

from numbers import Real

import numpy as np
import pandas as pd
from sklearn.utils import check_scalar

from .._fit.estimates import Estimates
from .._scverse.container import Data
from .._scverse.stored import Stored


def loadings(
    data: Data,
    modality: str | None = None,
    *,
    standardized: bool = True,
    min_probability: float | None = None,
    donor_factors: bool = False,
    gene_symbols: str | None = None,
    key: str = "factor",
) -> pd.DataFrame:
    """Get the loadings as factors × fitted features, the form that decoupler's methods take.

    Parameters
    ----------
    data
        An object with a fit.
    modality
        One modality. By default all, with names that several share written as `"rna:CD4"`.
    standardized
        Whether to divide by each feature's standard deviation, so that features can be compared and ranked.
        Otherwise they are in the data's units, as in `varm`.
    min_probability
        Set to zero the loadings whose sign is less sure than this. With 0.95, those that remain are each factor's
        list of features.
    donor_factors
        Whether to get the loadings of the donor factors instead.
    gene_symbols
        A `var` column of names to use for the features.
    key
        The fit to use.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mf.get.loadings(mdata, "adt").shape
    (3, 30)
    """
    stored = Stored(data, key)
    estimates = Estimates(stored.fit)
    values = estimates.donor_loadings if donor_factors else estimates.loadings
    if min_probability is not None:
        check_scalar(min_probability, "min_probability", Real, min_val=0, max_val=1)
        if donor_factors:
            raise ValueError("Donor factors have no sign probabilities. Leave out `min_probability`.")
        if stored.fit.sign_probabilities is None:
            raise ValueError("A fit from version 0.1 has no sign probabilities. Fit again for `min_probability`.")
        values = np.where(stored.fit.sign_probabilities >= min_probability, values, 0)
    reported = stored.fit.schema.reported
    values = reported.effects(values)
    if standardized:
        values /= np.sqrt(reported.variances(estimates.total_variance))[:, None]
    features, labels = reported.among(stored.features(gene_symbols)).choose(modality)
    names = stored.fit.donor_factor_names if donor_factors else stored.fit.factor_names
    return pd.DataFrame(values[features].T, names, labels)
