from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes

from .._scverse.container import Data
from .._scverse.stored import Stored
from ._docs import documented
from ._figure import OnePanel
from ._residuals_vs_obs import residuals_vs_obs


@documented
def residuals_by_donor(
    data: Data,
    modality: str | None = None,
    *,
    features: str | Iterable[str] | None = None,
    max_cells: int | None = None,
    rng: int | np.random.Generator | None = 0,
    gene_symbols: str | None = None,
    key: str = "factor",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> OnePanel:
    """Plot the spread of each donor's leave-one-out residuals, from about as many cells of each.

    The model gives every donor its own mean for each feature, but all donors one noise level. A donor whose ranges
    pass the grey lines is noisier than the rest, or has programs that the factors lack.

    Parameters
    ----------
    data
        An object fitted with `donor_key`.
    {residuals}
    {gene_symbols}
    {key}
    {ax}
    {show}

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> ax = mf.pl.residuals_by_donor(mdata, show=False)
    """
    donor_key = Stored(data, key).origin.donor_key
    if donor_key is None:
        raise ValueError("This fit has no donors. Fit again with `donor_key`, or use `mf.pl.residuals_vs_obs`.")
    return residuals_vs_obs(
        data,
        donor_key,
        modality,
        features=features,
        max_cells=max_cells,
        rng=rng,
        gene_symbols=gene_symbols,
        key=key,
        ax=ax,
        show=show,
        return_fig=return_fig,
    )
