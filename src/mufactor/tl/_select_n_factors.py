from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_scalar
from tqdm.auto import tqdm

from .._model.estimator import FactorModel
from .._model.inputs import Aligned
from .._model.posterior import Posterior
from .._model.schema import Metadata
from .._scverse import writing
from .._scverse.container import Data
from .._scverse.keys import Keys
from .._scverse.stored import take_cells
from .._stats import selection
from .._stats.folds import deal
from .._stats.residual_sample import enough_cells, spread_evenly
from ._factor import prepare, refusing_excess_factors

logger = logging.getLogger("mufactor")

FEWEST_DONORS = 3
TOLERANCE = 1e-6
"""Surplus factors creep along a flat likelihood, long after the criteria have settled."""


def select_n_factors(
    data: Data,
    candidates: Iterable[int],
    *,
    n_folds: int = 5,
    progress: bool = True,
    key: str = "factor",
    rng: int | np.random.Generator | None = 0,
    **factor_arguments: Any,
) -> pd.DataFrame:
    """Compare numbers of factors by four criteria, and recommend one.

    Each candidate is fitted to all cells, and once more for each fold of donors that is held out. No fit is stored.
    :doc:`/number_of_factors` explains the criteria.

    Parameters
    ----------
    data
        An AnnData or MuData. It needs no fit.
    candidates
        The numbers of factors to try, not counting `programs`.
    n_folds
        The number of folds. They hold whole donors, or cells if there are fewer than three donors.
    progress
        Whether to show a progress bar after three seconds.
    key
        Replaces `factor` in the name of the slot.
    rng
        Seed of the folds, the starting values and the null.
    **factor_arguments
        As in :func:`~mufactor.tl.factor`, such as `donor_key`. Here `tol` is 1e-6 by default.

    Returns
    -------
    A table indexed by the number of factors, which is also written to `uns["factor_selection"]`:

    - `held_out`: the log-likelihood of a held-out cell. `held_out_gap` is its difference from the best candidate's,
      with the standard error `held_out_se`;
    - `eigenvalue`: the largest of the residual correlations, and `eigenvalue_limit`, what a simulated null reaches;
    - `bic`;
    - `residual_correlation`: the root mean square beyond the model's, and `residual_correlation_limit`;
    - `chosen_by`: the criteria that choose this candidate;
    - `recommended`: true for the fewest factors that predict within one standard error of the best;
    - `note`: in that row, whether the criteria agree, and whether to try other candidates.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(600, {"rna": 60}, n_factors=3)
    >>> table = mf.tl.select_n_factors(mdata, [2, 3, 4], donor_key="donor")
    >>> table.query("recommended")["note"].item()
    'All four criteria choose 3.'
    """
    keys, numbers = Keys(key), _checked(candidates)
    check_scalar(n_folds, "n_folds", Integral, min_val=2)
    for name in factor_arguments.keys() & {"n_factors", "key_added", "copy"}:
        raise TypeError(f"`{name}` doesn't apply here: pass `candidates`, and `key` to name the table's slot.")
    writing.check_writable(data)
    seed = int(np.random.default_rng(rng).integers(2**31))
    factor_arguments.setdefault("tol", TOLERANCE)
    template, inputs, metadata, _ = prepare(data, rng=seed, progress=False, **factor_arguments)

    rows, log_likelihoods, folds = {}, {}, None
    # The largest goes first, so that one that the data can't identify is refused at once.
    for n_factors in tqdm(numbers[::-1], "Candidates", delay=3, leave=False, disable=not progress):
        model = FactorModel(**template.get_params() | {"n_components": n_factors})
        with refusing_excess_factors():
            posterior = model._fit(inputs, metadata)
        folds = folds or _Folds(posterior, n_folds, seed)
        cells = inputs, _with_size_factors(metadata, model, posterior)
        rows[n_factors] = selection.describe_fit(model.fit_, _thinned(model, posterior, *cells, seed), seed)
        log_likelihoods[n_factors] = folds.log_likelihoods(model, *cells)

    assert folds is not None
    predictions = selection.compare_predictions(np.array([log_likelihoods[n] for n in numbers]), folds.sizes)
    table = predictions.join(pd.DataFrame([rows[n] for n in numbers])).set_axis(pd.Index(numbers, name="n_factors"))
    table = selection.recommend(table)
    logger.log(logging.INFO if selection.agree(table) else logging.WARNING, "%s", "".join(table["note"]))
    writing.writable(data).uns[keys.selection] = table.copy()
    return table


def _checked(candidates: Iterable[int]) -> list[int]:
    numbers = list(candidates) if isinstance(candidates, Iterable) else []
    if len(set(numbers)) < 2:
        raise ValueError(f"`candidates` must list at least two numbers, such as `[5, 10, 15]`, not {candidates!r}.")
    return sorted({int(check_scalar(number, "Each candidate", Integral, min_val=0)) for number in numbers})


def _with_size_factors(metadata: Metadata, model: FactorModel, posterior: Posterior) -> Metadata:
    """Fix each cell's size factors, so that every subset of the cells keeps them."""
    modalities = zip(model.fit_.layout.schema.modalities, posterior.problem.log_size.T, strict=True)
    sizes = {m.name: np.exp(log_size) * m.depth.typical for m, log_size in modalities if m.depth.method != "none"}
    return metadata._replace(size_factors=sizes)


def _thinned(
    model: FactorModel, posterior: Posterior, inputs: dict[str, Aligned], metadata: Metadata, seed: int
) -> Posterior:
    """Keep as many cells as the residuals' correlations need."""
    problem, rng = posterior.problem, np.random.default_rng(seed)
    cells = spread_evenly(problem.hierarchy.sample_of_cell, enough_cells(problem.n_features), rng)
    if len(cells) == problem.n_cells:
        return posterior
    return model._infer(*take_cells(inputs, metadata, cells), start=posterior.scores[cells, : model.n_components_])


class _Folds:
    """The cells that each fold holds out, and the features that it is scored on. Both serve every candidate."""

    def __init__(self, posterior: Posterior, n_folds: int, seed: int) -> None:
        units = posterior.problem.hierarchy.donor_of_cell
        if units.max() + 1 < FEWEST_DONORS:
            logger.info("With fewer than %d donors of several cells, the folds hold out cells.", FEWEST_DONORS)
            units = np.arange(len(units))
        self.of_cell = deal(units, n_folds, np.random.default_rng(seed))
        self.sizes = np.bincount(self.of_cell)
        self.scored: dict[int, np.ndarray] = {}

    def log_likelihoods(self, model: FactorModel, inputs: dict[str, Aligned], metadata: Metadata) -> list[float]:
        found = []
        for fold in range(len(self.sizes)):
            trained = _train(model, *take_cells(inputs, metadata, np.flatnonzero(self.of_cell != fold)))
            scored = self.scored.setdefault(fold, selection.predictable(model, trained))
            held, annotations = take_cells(inputs, metadata, np.flatnonzero(self.of_cell == fold))
            for name, own in model.modalities_.items():
                held[name] = replace(held[name], columns=np.where(scored[own], np.arange(own.stop - own.start), -1))
            found.append(trained.fit_.log_likelihood(held, annotations))
        return found


def _train(model: FactorModel, inputs: dict[str, Aligned], metadata: Metadata) -> FactorModel:
    # A warm start would carry over what the fit has learnt from the held-out donors.
    try:
        return model._refit(inputs, metadata, warm=False)[0]
    except ValueError as error:
        raise ValueError(
            f"The model can't be fitted without one fold of donors: {str(error).rstrip('.')}. "
            "Leave out any modality or feature that only one or two donors have."
        ) from error
