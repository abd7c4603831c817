from __future__ import annotations

from numbers import Real

import pandas as pd
from sklearn.utils import Bunch, check_scalar

from .._compare.invariance import invariance as invariance_tables
from .._scverse.container import Data
from .._scverse.fitted_data import FittedData
from .._scverse.replicates import read_tested_replicates
from .._scverse.results import ResultWriter
from .._scverse.stored import Stored
from .._store.keys import checked_key
from .._store.options import readable
from .._util.labels import as_categorical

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
    key_added: str = "invariance",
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
        Whether to set donors aside, and take each sample as a replicate, or each row if the fit has no samples.
        It is refused where the fit's donors show that they aren't independent.
    gene_symbols
        A `var` column of names to use for the features.
    key
        The fit to use.
    key_added
        Its name in `uns[key]`. A second result under another name doesn't replace the first.

    Returns
    -------
    The tables `loadings`, `intercepts` and `residual_variances`, and `flagged`, the list of features to pass as
    `exclude=` to :func:`~mufactor.tl.associate`. Each table describes each fitted feature's clearest difference:

    - `modality`, `group`, and for loadings `factor`: where it is;
    - `difference`, `se`: the group less the others, in the data's units. For variances it is the log of their ratio;
    - `size`: the absolute difference, in standard deviations of the feature or on the log or logit scale of counts;
    - `df`, `pvalue`, `qvalue`: the p-value allows for all groups and factors, and the q-value for all features;
    - `flagged`: whether `qvalue` is below `fdr` and `size` is above 0.15, 0.2 or log 1.5, by table.

    They are also written to `uns[key][key_added]`.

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
    writer = ResultWriter(stored, "invariance", checked_key(key_added))
    features = stored.features(gene_symbols)
    groups = _groups(stored, groupby)
    donors = read_tested_replicates(stored, donor_key, independent)

    tables = invariance_tables(stored.fit, FittedData(stored).posterior(), groups, donors.codes, fdr=fdr)

    for table in tables.values():
        table.insert(0, "modality", pd.Categorical(features.modality_names))
    arguments = {"groupby": groupby, "fdr": fdr, "donor_key": donor_key, "independent": bool(independent)}
    columns = [groupby, donor_key or stored.origin.donor_key]
    writer.save(tables | readable(arguments), arguments=arguments, columns=columns)
    labels = features.labels.rename("feature")
    return InvarianceTables(**{kind: table.set_axis(labels).copy() for kind, table in tables.items()})


def _groups(stored: Stored, groupby: str) -> pd.Categorical:
    groups = as_categorical(stored.container.column(groupby), keep_order=True)
    if len(groups.categories) > MOST_GROUPS:
        raise ValueError(
            f"{groupby!r} has {len(groups.categories)} values, and at most {MOST_GROUPS} groups can be compared. "
            "Cut it into a few bins, for example with `pandas.qcut`."
        )
    return groups
