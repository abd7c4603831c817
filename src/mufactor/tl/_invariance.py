from __future__ import annotations

from numbers import Real

import numpy as np
import pandas as pd
from sklearn.utils import Bunch, check_scalar

from .._model.labels import as_categorical
from .._scverse import writing
from .._scverse.container import Data
from .._scverse.fitted_units import read_donors
from .._scverse.stored import Stored
from .._stats import invariance as stats

MOST_GROUPS = 100


class InvarianceTables(Bunch):
    """The tables `loadings`, `intercepts` and `residual_variances`, as keys or as attributes."""

    @property
    def flagged(self) -> list[str]:
        """The features whose loadings or intercepts differ, which are those that can bias a contrast."""
        differs = self["loadings"]["flagged"].to_numpy() | self["intercepts"]["flagged"].to_numpy()
        return list(self["loadings"].index[differs].unique())


def invariance(
    data: Data,
    groupby: str,
    *,
    fdr: float = 0.05,
    donor_key: str | None = None,
    independent: bool = False,
    gene_symbols: str | None = None,
    key: str = "factor",
) -> InvarianceTables:
    """Test whether each feature's loadings, intercept and residual variance are the same in all groups.

    Groups may differ in the factors themselves: only what the factors can't explain is tested, against its variation
    between donors. The groups may lie between donors, within them, or both. See :doc:`/uncertainty`.

    Parameters
    ----------
    data
        An object with a fit, and with the data that were fitted.
    groupby
        The `obs` column of groups. Each is compared with the average of the others. Unlabelled cells are left out.
    fdr
        The false-discovery rate in each table.
    donor_key
        The `obs` column of replicates. By default the fit's donors.
    independent
        For a fit without donors: whether every row is from a donor of its own, or every sample if it has samples.
    gene_symbols
        A `var` column of names to use for the features.
    key
        The fit to use.

    Returns
    -------
    The tables `loadings`, `intercepts` and `residual_variances`, and `flagged`, the list of features to pass as
    `exclude=` to :func:`~mufactor.tl.associate`. Each table describes each fitted feature's clearest difference:

    - `modality`, `group`, and for loadings `factor`: where it is;
    - `difference`, `se`: the group less the others, in the data's units. For variances it is the log of their ratio;
    - `size`: the absolute difference, in standard deviations of the feature or on the log or logit scale of counts;
    - `df`, `pvalue`, `qvalue`: the p-value allows for all groups and factors, and the q-value for all features;
    - `flagged`: whether `qvalue` is below `fdr` and `size` is above 0.15, 0.2 or log 1.5, by table.

    They are also written to `uns["factor"]["invariance"]`.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=1200, n_factors=3, n_donors=12, effect=1)
    >>> mdata["rna"].X[mdata.obs["condition"] == "treated", 0] += 2
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mf.tl.invariance(mdata, "condition").flagged
    ['rna1']
    """
    check_scalar(fdr, "fdr", Real, min_val=0, max_val=1, include_boundaries="right")
    stored = Stored(data, key)
    writing.check_writable(data)
    labels, groups = stored.fitted_labels(None, gene_symbols)[1], _groups(stored, groupby)
    donors, fit = read_donors(stored, donor_key, independent)[0], stored.model.fit_
    tables = stats.invariance(fit, stored.posterior(), groups, donors, fdr=fdr)
    modality = np.repeat(np.array(fit.layout.schema.names, dtype=object), np.diff(fit.layout.schema.edges))
    for table in tables.values():
        table.insert(0, "modality", pd.Categorical(modality))
    stored.save("invariance", {"groupby": groupby, **tables})
    return InvarianceTables(**{kind: table.set_axis(labels.rename("feature")) for kind, table in tables.items()})


def _groups(stored: Stored, groupby: str) -> pd.Categorical:
    groups = as_categorical(stored.container.column(groupby), keep_order=True)
    if len(groups.categories) > MOST_GROUPS:
        raise ValueError(
            f"{groupby!r} has {len(groups.categories)} values, and at most {MOST_GROUPS} groups can be compared. "
            "Cut it into a few bins, for example with `pandas.qcut`."
        )
    return groups
