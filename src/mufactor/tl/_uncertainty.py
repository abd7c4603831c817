from __future__ import annotations

import logging
from collections.abc import Iterator
from numbers import Integral

import numpy as np
import pandas as pd
from sklearn.utils import check_scalar
from tqdm.auto import tqdm

from .._model.estimator import FactorModel
from .._model.labels import as_categorical, listing, unknown
from .._scverse import writing
from .._scverse.container import Data
from .._scverse.replicates import replicates
from .._scverse.stored import Stored, take_cells
from .._stats import resampling

logger = logging.getLogger("mufactor")

FEWEST_DONORS = 3


def uncertainty(
    data: Data,
    *,
    method: str = "jackknife",
    n_resamples: int | None = None,
    donor_key: str | None = None,
    independent: bool = False,
    progress: bool = True,
    key: str = "factor",
    rng: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Estimate standard errors of the loadings and ψ, and each factor's stability, by resampling donors.

    Each refit starts from the fit, and its factors are turned onto the fit's before the loadings are compared.
    :doc:`/uncertainty` explains the results.

    Parameters
    ----------
    data
        An object with a fit, and with all of the cells and data that were fitted.
    method
        `"jackknife"` leaves out each group of donors in turn. `"bootstrap"` draws donors with replacement.
    n_resamples
        The number of refits. By default 15 for the jackknife, or one for each donor if that is fewer,
        and 100 for the bootstrap.
    donor_key
        The `obs` column to resample. By default the fit's donors, else its samples, else the cells.
    independent
        Whether to resample cells. The errors then describe these donors, and not others like them.
    progress
        Whether to show a progress bar after three seconds.
    key
        The fit to use.
    rng
        Seed for grouping or drawing the donors.

    Returns
    -------
    A table with a row for each factor:

    - `stability`: the estimated congruence of its loadings with those that unlimited donors would give;
    - `aligned_stability`: the same if the factors may be rotated. It stays high for factors that only mix;
    - `least_congruence`: the lowest congruence with a refit, and `most_influential`, who the jackknife left out of it;
    - `stable`: whether `stability` is at least 0.9.

    It also writes `varm["factor_loadings_se"]` and `var["factor_psi_se"]`, in the data's units, and
    `uns["factor"]["uncertainty"]`, whose `df` is the degrees of freedom for t intervals.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mf.tl.uncertainty(mdata)["stable"].tolist()
    [True, True, True]
    >>> mdata["adt"].varm["factor_loadings_se"].shape
    (30, 3)
    """
    if method not in resampling.DEFAULT_RESAMPLES:
        raise ValueError(unknown("method", method, resampling.DEFAULT_RESAMPLES))
    n_resamples = resampling.DEFAULT_RESAMPLES[method] if n_resamples is None else n_resamples
    check_scalar(n_resamples, "n_resamples", Integral, min_val=FEWEST_DONORS)
    stored, generator = Stored(data, key), np.random.default_rng(rng)
    writing.check_writable(data)
    _check_fitted_cells(stored)
    donors = _donors(stored, donor_key, independent)
    codes = np.arange(len(stored.cells)) if donors is None else donors.codes.astype(np.intp)
    names = stored.cells if donors is None else donors.categories
    scheme = resampling.Scheme.of(method, codes, n_resamples, generator)

    refits = _refits(stored, scheme, names, generator, relabel=donors is not None)
    with tqdm(refits, "Refitting", scheme.n_resamples, delay=3, leave=False, disable=not progress) as bar:
        found = resampling.spread(stored.model, bar, scheme.inflation)
    table = resampling.stability(found, scheme.inflation, stored.factor_names)
    is_named = method == "jackknife" and donors is not None
    table["most_influential"] = [
        ", ".join(names[np.unique(codes[scheme.fold_of_cell == fold])]) if is_named else ""
        for fold in found.congruence.argmin(axis=0)
    ]

    positions = {stored.arguments["modalities"][name]: places for name, places in stored.positions().items()}
    errors = {stored.keys.loadings_se: found.loadings_se, stored.keys.psi_se: found.psi_se}
    writing.write_features(writing.writable(data), errors, positions)
    about = {"method": method, "unit": "cell" if donors is None else "donor", "df": scheme.df}
    stored.save("uncertainty", about | {"stability": table.copy(), "congruence": found.congruence})
    return table


def _check_fitted_cells(stored: Stored) -> None:
    if stored.is_projection:
        raise ValueError("These cells were projected, not fitted. Run `mf.tl.uncertainty` on the reference.")
    if len(stored.cells) != (n_fitted := stored.model.fit_.effects.sample_sizes.sum()):
        raise ValueError(
            f"The fit's uncertainty comes from all of its {n_fitted} cells, and this object has {len(stored.cells)}. "
            "Run `mf.tl.uncertainty` before subsetting, or fit again."
        )


def _donors(stored: Stored, donor_key: str | None, independent: bool) -> pd.Categorical | None:
    donors = replicates(stored, donor_key, independent)
    if donors is None and not independent:
        logger.warning("This fit has no donors, so cells are resampled. If they share donors, pass `donor_key=`.")
    if donors is not None and len(donors.categories) < FEWEST_DONORS:
        raise ValueError(
            f"Resampling needs at least {FEWEST_DONORS} donors, and there are {len(donors.categories)}. "
            "`independent=True` resamples cells, which gives errors that describe only these donors."
        )
    return donors


def _refits(
    stored: Stored, scheme: resampling.Scheme, names: pd.Index, rng: np.random.Generator, relabel: bool
) -> Iterator[FactorModel]:
    (inputs, metadata), scores = stored.inputs(), stored.scores
    level = "groups" if stored.model.fit_.effects.has_donors else "samples"
    for cells, copy, left_out in scheme.resamples(rng):
        own, annotations = take_cells(inputs, metadata, cells)
        if relabel and copy.any() and (labels := getattr(annotations, level)) is not None:
            annotations = annotations._replace(**{level: _as_new_donors(labels, copy)})
        try:
            yield stored.model._refit(own, annotations, start=scores[cells], progress=False)[0]
        except ValueError as error:
            raise ValueError(
                f"The model can't be fitted without {listing(names[left_out])}: {str(error).rstrip('.')}. "
                "Leave out what only they have, or resample cells with `independent=True`."
            ) from error


def _as_new_donors(labels: pd.Series, copy: np.ndarray) -> pd.Categorical:
    """Give each further draw of a donor its own label, and so its own effects."""
    donors = as_categorical(labels)
    names = [f"{name}\n{draw}" if draw else name for draw in range(copy.max() + 1) for name in donors.categories]
    return pd.Categorical.from_codes(copy * len(donors.categories) + donors.codes, names)
