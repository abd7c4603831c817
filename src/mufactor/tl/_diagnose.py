from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd

from .._scverse.comparison import columns_under_test
from .._scverse.container import Data
from .._scverse.diagnosis import CheckRequest, run_checks
from .._scverse.results import ResultWriter
from .._scverse.stored import Stored
from .._store.keys import DIAGNOSTIC_DETAILS, DIAGNOSTICS, checked_key, detail_name
from .._util.labels import as_names


def diagnose(
    data: Data,
    *,
    groupby: str | Iterable[str] | None = None,
    obs_keys: str | Iterable[str] | None = None,
    depth_key: str | Iterable[str] | None = None,
    refit: bool = True,
    max_cells: int | None = None,
    gene_symbols: str | None = None,
    rng: int | np.random.Generator | None = 0,
    key: str = "factor",
    key_added: str = "diagnostics",
) -> pd.DataFrame:
    """Check the model against the data, and say how to mend each fault.

    A check is flagged when a discrepancy is both large enough to matter and beyond chance.
    :doc:`/diagnostics` describes the nine checks.

    Parameters
    ----------
    data
        An object with a fit, and the data that it was fitted to.
    groupby
        `obs` columns of groups for `invariance`. By default two are chosen: those that `tl.associate` tested,
        and then those of up to 8 levels in which loadings seem to differ most.
    obs_keys
        Technical `obs` columns for `unit_dependence`. By default every column that the model lacks.
    depth_key
        `obs` columns of sequencing depth. By default those with a usual name, such as `total_counts`.
    refit
        Whether to fit again from another start and with heavier priors, for `identification`.
    max_cells
        How many cells to check, drawn equally from each donor or sample. By default 1,000 to 20,000, fewer with more
        features. The number is logged and stored.
    gene_symbols
        A `var` column of names to use for the features.
    rng
        Seed of the choice of cells, the randomised residuals and the other start.
    key
        The fit to use.
    key_added
        Its name in `uns[key]`. Any but the default also goes before the names of the details.

    Returns
    -------
    A table with a row for each check:

    - `value`, `threshold`: the worst discrepancy and its limit. `value` is NaN where the check couldn't run;
    - `flagged`: whether `value` is above `threshold`;
    - `statistic`: what `value` measures;
    - `low_power`: whether a clean check could have missed a fault that matters;
    - `contrast_shift`: how far a flagged fault moves any contrast that `tl.associate` tested, in standard errors;
    - `advice`: what was found, and its remedy.

    It is stored as `uns[key]["diagnostics"]`, and :func:`mufactor.get.diagnostics` reads it. Beside it are
    `"diagnostic_parts"`, `"feature_diagnostics"`,
    `"donor_diagnostics"`, `"residual_correlation"` and `"diagnostics_params"`.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 2, donor_key="donor")
    >>> bool(mf.tl.diagnose(mdata).loc["dimension", "flagged"])
    True
    """
    request = CheckRequest(
        groupby=None if groupby is None else as_names(groupby),
        obs_keys=None if obs_keys is None else as_names(obs_keys),
        depth_key=None if depth_key is None else as_names(depth_key),
        refit=bool(refit),
        max_cells=max_cells,
        gene_symbols=gene_symbols,
        rng=rng,
    )
    stored = Stored(data, key)
    details = [detail_name(checked_key(key_added), detail) for detail in DIAGNOSTIC_DETAILS]
    writer = ResultWriter(stored, "diagnose", key_added, details=details)
    results = run_checks(stored, request)
    columns = [*as_names(request.groupby), *as_names(request.obs_keys), *as_names(request.depth_key)]
    columns += columns_under_test(stored)
    values = [results[name] for name in (DIAGNOSTICS, *DIAGNOSTIC_DETAILS)]
    writer.save(*values, arguments=vars(request), columns=columns)
    return results[DIAGNOSTICS].copy()
