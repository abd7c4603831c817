from __future__ import annotations

from .._estimator import FactorModel
from .._estimator.model import estimator_of
from .._scverse.container import Data
from .._scverse.query import reference_of
from .._scverse.stored import Stored


def model(data: Data, *, key: str = "factor") -> FactorModel:
    """Rebuild the fitted estimator from `uns[key]`.

    Its features are all those that each modality had at the fit, with the modalities in alphabetical order.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mf.get.model(mdata).modalities_
    {'adt': slice(0, 30, None), 'rna': slice(30, 330, None)}
    """
    return estimator_of(reference_of(Stored(data, key)))
