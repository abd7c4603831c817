from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from .._fit.result import FitResult
from .._posterior.cells import Posterior
from .._posterior.imputation.corrected import Corrector
from .._posterior.imputation.entries import impute_entries
from .._scverse.container import Data
from .._scverse.fitted_data import FittedData
from .._scverse.stored import Stored


def impute(
    data: Data,
    modality: str | None = None,
    *,
    features: Iterable[str] | None = None,
    gene_symbols: str | None = None,
    keep_observed: bool = True,
    reference: Data | None = None,
    key: str = "factor",
) -> AnnData:
    """Predict the values of a modality that were not observed: in cells that lack it, and scattered NaN.

    The model's prediction is checked and improved on the cells that have the modality: see :doc:`/new_data`.

    Parameters
    ----------
    data
        An object after :func:`factor` or :func:`project`.
    modality
        The modality to predict. It may be one that a projected object lacks altogether. By default, all the
        assays of an AnnData.
    features
        Some of its fitted features. By default all.
    gene_symbols
        A `var` column of names to use for the features.
    keep_observed
        Whether observed entries keep their value, with variance zero. Otherwise they too get the model's prediction.
    reference
        The object that these cells were projected onto or taken from. What the model misses is then learnt from its
        cells. Give it where few of these cells have the modality, or none.
    key
        The fit to use.

    Returns
    -------
    An AnnData of all cells × fitted features, in the data's units. `layers["variance"]` is the predictive variance,
    noise included, and `layers["imputed"]` marks what was not observed. Counts of a cell that lacks the modality
    are for a typical depth.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3, missing=0.3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mf.tl.impute(mdata, "adt").shape
    (600, 30)
    """
    stored = Stored(data, key)
    named = stored.features(gene_symbols)
    is_one_matrix = not stored.container.is_multimodal and stored.origin.modalities.keys() == set(named.modalities)
    if modality is not None or not is_one_matrix:
        modality = named.modalities[named.modality_index(modality)]
    chosen, labels = stored.fit.schema.reported.choose(named, modality, features)
    fitted_data = FittedData(stored)
    posterior = fitted_data.posterior()
    cells = _with_corrector(stored.fit, posterior)
    teacher = cells if reference is None else _cells_of(Stored(reference, key), stored.fit)
    mean, variance, values = impute_entries(*cells, chosen.originals, teacher)
    mean = chosen.shift + chosen.slope * mean
    variance = chosen.slope**2 * variance
    values = chosen.shift + chosen.slope * values
    imputed = np.isnan(values)
    # A twin's gaps may differ from those of the feature that it repeats.
    twins = np.flatnonzero(np.isin(chosen.inputs, stored.fit.schema.twins.inputs))
    of_twins = fitted_data.values(chosen.inputs[twins])
    imputed[:, twins] = np.isnan(of_twins)
    values[:, twins] = np.where(imputed[:, twins], values[:, twins], of_twins)
    if keep_observed:
        mean = np.where(np.isnan(values), mean, values)
        variance = np.where(np.isnan(values), variance, 0)
    layers = {"variance": variance, "imputed": imputed}
    return AnnData(mean, obs=stored.container.obs(), var=pd.DataFrame(index=labels), layers=layers)


def _cells_of(reference: Stored, fit: FitResult) -> tuple[Corrector, Posterior]:
    if not np.array_equal(reference.fit.loadings, fit.loadings):
        raise ValueError("`reference` has another fit than these cells. Pass the object that they were projected onto.")
    return _with_corrector(reference.fit, FittedData(reference).posterior())


def _with_corrector(fit: FitResult, posterior: Posterior) -> tuple[Corrector, Posterior]:
    return Corrector(posterior, fit.transfer, fit.calibration, fit.predicting_loadings), posterior
