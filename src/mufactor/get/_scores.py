from __future__ import annotations

import pandas as pd
from anndata import AnnData

from .._scverse.container import Data
from .._scverse.stored import Stored


def scores(data: Data, *, as_anndata: bool = False, key: str = "factor") -> pd.DataFrame | AnnData:
    """Get the scores as cells × factors.

    Parameters
    ----------
    data
        An object with a fit.
    as_anndata
        Whether to return an AnnData for scanpy's plots, with the factors as variables, `layers["variance"]`,
        and the object's `obs` and embeddings.
    key
        The fit to use.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> list(mf.get.scores(mdata))
    ['Factor1', 'Factor2', 'Factor3']
    """
    stored = Stored(data, key)
    if not as_anndata:
        return pd.DataFrame(stored.scores, stored.cells, stored.factor_names, copy=True)
    container = stored.container
    return AnnData(
        stored.scores.copy(),
        obs=container.obs(),
        var=pd.DataFrame(index=stored.factor_names),
        obsm=container.embeddings(),
        layers={"variance": stored.variances.copy()},
    )
