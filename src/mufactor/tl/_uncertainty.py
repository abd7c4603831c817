from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_scalar
from tqdm.auto import tqdm

from .._checks import resampling
from .._data.inputs import Observations
from .._fit.estimates import OverInputs
from .._fit.fitting import refit, warn_unless_converged
from .._fit.result import FitResult
from .._scverse.container import Data
from .._scverse.fitted_data import FittedData
from .._scverse.replicates import Replicates, read_replicates
from .._scverse.results import ResultWriter
from .._scverse.stored import Stored
from .._store.keys import checked_key
from .._store.options import readable
from .._util.messages import listing, logger, unknown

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
    key_added: str = "uncertainty",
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
        Whether to set donors aside, and take each sample as a replicate, or each row if the fit has no samples.
        The errors then describe these donors, and not others like them.
    progress
        Whether to show a progress bar after three seconds.
    key
        The fit to use.
    key_added
        Its name in `uns[key]`. Any but the default also replaces `factor` in the slots of the standard errors.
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
    `uns[key][key_added]`, whose `df` is the degrees of freedom for t intervals.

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
    stored = Stored(data, key)
    fit = stored.fit
    slots = stored.keys.errors(checked_key(key_added))
    writer = ResultWriter(stored, "uncertainty", key_added, slots={"varm": [slots.loadings], "var": [slots.psi]})
    _check_fitted_cells(stored)
    replicates = _replicates(stored, donor_key, independent)
    generator = np.random.default_rng(rng)
    scheme = resampling.Scheme.of(method, replicates.codes, n_resamples, generator)

    refits = _refits(stored, scheme, replicates, generator)
    with tqdm(refits, "Refitting", scheme.n_resamples, delay=3, leave=False, disable=not progress) as bar:
        spread = resampling.spread(fit, bar, scheme.inflation)
    table = resampling.stability(spread, scheme.inflation, fit.factor_names)
    table["most_influential"] = ""
    if method == "jackknife" and replicates.kind != "cell":
        left_out = [
            np.unique(replicates.codes[scheme.fold_of_cell == fold]) for fold in spread.congruence.argmin(axis=0)
        ]
        table["most_influential"] = [", ".join(replicates.names[codes]) for codes in left_out]

    transaction = writer.update.transaction
    over_inputs = OverInputs(fit)
    transaction.put_features(slots.loadings, np.abs(over_inputs.effects(spread.loadings_se)), stored.places)
    transaction.put_features(slots.psi, over_inputs.variances(spread.psi_se), stored.places)
    arguments = {
        "method": method,
        "n_resamples": n_resamples,
        "donor_key": donor_key,
        "independent": bool(independent),
        "rng": rng,
    }
    result = {"unit": replicates.kind, "df": scheme.df, "stability": table.copy(), "congruence": spread.congruence}
    writer.save(result | readable(arguments), arguments=arguments, columns=None)
    return table


def _check_fitted_cells(stored: Stored) -> None:
    if stored.is_projection:
        raise ValueError("These cells were projected, not fitted. Run `mf.tl.uncertainty` on the reference.")
    if len(stored.cells) != (n_fitted := stored.fit.n_cells):
        raise ValueError(
            f"The fit's uncertainty comes from all of its {n_fitted} cells, and this object has {len(stored.cells)}. "
            "Run `mf.tl.uncertainty` before subsetting, or fit again."
        )


def _replicates(stored: Stored, donor_key: str | None, independent: bool) -> Replicates:
    replicates = read_replicates(stored, donor_key, independent)
    if replicates.kind == "cell" and not independent:
        logger.warning("This fit has no donors, so cells are resampled. If they share donors, pass `donor_key=`.")
    if len(replicates.names) < FEWEST_DONORS:
        raise ValueError(
            f"Resampling needs at least {FEWEST_DONORS} {replicates.kind}s, and there are {len(replicates.names)}. "
            + _smaller_units(stored, replicates)
        )
    return replicates


def _smaller_units(stored: Stored, replicates: Replicates) -> str:
    if replicates.kind == "donor":
        smaller = "cells" if stored.origin.sample_key is None else "samples"
        return f"`independent=True` resamples {smaller}, which gives errors that describe only these donors."
    return "To resample cells, pass a column that names each cell as `donor_key`."


def _refits(
    stored: Stored, scheme: resampling.Scheme, replicates: Replicates, rng: np.random.Generator
) -> Iterator[FitResult]:
    observations = FittedData(stored).observations
    options = replace(stored.fit.options, progress=False)
    for cells, copy, left_out in scheme.resamples(rng):
        drawn = observations.take(cells)
        if replicates.kind != "cell" and copy.any():
            drawn = _with_new_labels(drawn, copy)
        try:
            fit, _ = refit(stored.fit, drawn, options, scores=stored.scores[cells])
        except ValueError as error:
            raise ValueError(
                f"The model can't be fitted without {listing(replicates.names[left_out])}: {str(error).rstrip('.')}. "
                f"Leave out what only they have. {_smaller_units(stored, replicates)}"
            ) from error
        warn_unless_converged(fit)
        yield fit


def _with_new_labels(drawn: Observations, copy: np.ndarray) -> Observations:
    """Give each further draw of a donor its own label, and so its own effects. Without donors, do so for samples."""
    level = "samples" if drawn.donors is None else "donors"
    labels = getattr(drawn, level)
    if labels is None:
        return drawn
    names = [f"{name}\n{draw}" if draw else name for draw in range(copy.max() + 1) for name in labels.categories]
    relabelled: dict[str, Any] = {level: pd.Categorical.from_codes(copy * len(labels.categories) + labels.codes, names)}
    return replace(drawn, **relabelled)
