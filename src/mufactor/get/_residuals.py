from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np
import pandas as pd

from .._posterior.entries import gather
from .._posterior.prediction import Prediction
from .._scverse.container import Data
from .._scverse.fitted_data import FittedData
from .._scverse.stored import Stored
from .._util.messages import unknown

KINDS = ("quantile", "response", "fitted")


def residuals(
    data: Data,
    modality: str | None = None,
    *,
    features: Iterable[str] | None = None,
    kind: str = "quantile",
    gene_symbols: str | None = None,
    rng: int | np.random.Generator | None = 0,
    key: str = "factor",
) -> pd.DataFrame:
    """Get leave-one-out residuals as cells × fitted features, with NaN where nothing was observed.

    Each entry is compared with what all the other entries predict for it.

    Parameters
    ----------
    data
        An object with a fit, and the data that it was fitted to.
    modality
        One modality. By default all, side by side.
    features
        Some of the fitted features. By default all.
    kind
        `"quantile"` residuals are standard normal if the model is right, and randomised for counts and censored
        values. `"response"` is the value less its prediction, and `"fitted"` is that prediction.
    gene_symbols
        A `var` column of names to use for the features.
    rng
        Seed of the randomisation.
    key
        The fit to use.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> round(float(mf.get.residuals(mdata, "adt").std().mean()), 1)
    1.0
    """
    if kind not in KINDS:
        raise ValueError(unknown("kind", kind, KINDS))
    stored = Stored(data, key)
    chosen, labels = stored.fit.schema.reported.choose(stored.features(gene_symbols), modality, features)
    seed = int(np.random.default_rng(rng).integers(2**32))
    (values,) = gather(FittedData(stored).posterior(), chosen.originals, partial(_compute, kind, seed))
    values *= np.sign(chosen.slope) if kind == "quantile" else chosen.slope
    if kind == "fitted":
        values += chosen.shift
    return pd.DataFrame(values, stored.cells, labels)


def _compute(kind: str, seed: int, predictions: list[Prediction], index: int) -> list[np.ndarray]:
    prediction = predictions[index]
    if kind == "quantile":
        return [prediction.residuals(seed)]
    fitted, _ = prediction.expected(left_out=True)
    values = prediction.raw_values
    return [values - fitted if kind == "response" else np.where(np.isnan(values), np.nan, fitted)]
