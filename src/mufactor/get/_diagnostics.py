from __future__ import annotations

import pandas as pd

from .._scverse.container import Data
from .._scverse.results import load_result
from .._scverse.stored import Stored
from .._store.keys import detail_name
from .._util.messages import unknown

DETAILS = {"check": None, "part": "diagnostic_parts", "feature": "feature_diagnostics", "donor": "donor_diagnostics"}


def diagnostics(data: Data, key_added: str = "diagnostics", *, by: str = "check", key: str = "factor") -> pd.DataFrame:
    """Get the stored checks of :func:`mufactor.tl.diagnose`.

    They are refused if the object no longer has the cells that were checked, as after subsetting.

    Parameters
    ----------
    data
        An object with a fit and its checks.
    key_added
        That of the checks.
    by
        Whether to get a row for each `"check"`, each `"part"` of a check, each `"feature"` or each `"donor"`.
    key
        The fit to use.

    Returns
    -------
    A copy of the table, with the arguments of `tl.diagnose` in its `attrs`.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> _ = mf.tl.diagnose(mdata, refit=False)
    >>> len(mf.get.diagnostics(mdata, by="donor"))
    8
    """
    if by not in DETAILS:
        raise ValueError(unknown("`by`", by, DETAILS))
    detail = DETAILS[by]
    entry = None if detail is None else detail_name(key_added, detail)
    checks = load_result(Stored(data, key), "diagnose", key_added, entry)
    table = checks.value.copy()
    table.attrs = dict(checks.arguments)
    return table
