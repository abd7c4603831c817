from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import fields
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_scalar

from .._checks.n_factors import agree, compare_candidates
from .._model.options import Options
from .._scverse.container import Container, Data
from .._scverse.request import Selection, read_request
from .._scverse.selection import stage_selection
from .._scverse.transaction import Slot
from .._store.keys import Keys, checked_key
from .._util.messages import logger, unknown

TOLERANCE = 1e-6
"""Surplus factors creep along a flat likelihood, long after the criteria have settled."""


def select_n_factors(
    data: Data,
    candidates: Iterable[int],
    *,
    n_folds: int = 5,
    progress: bool = True,
    key: str = "factor",
    key_added: str | None = None,
    rng: int | np.random.Generator | None = 0,
    **factor_arguments: Any,
) -> pd.DataFrame:
    """Compare numbers of factors by four criteria, and recommend one.

    :func:`~mufactor.tl.factor` counts the factors above the noise by itself. This asks how many predict new donors.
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
    key_added
        The whole name of the slot in `uns`. By default `"factor_selection"`.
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
    - `note`: in that row, whether the criteria agree, whether to try other candidates, and what the default is if
      it differs;
    - `n_cells`: how many cells were compared.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(600, {"rna": 60}, n_factors=3)
    >>> table = mf.tl.select_n_factors(mdata, [2, 3, 4], donor_key="donor")
    >>> table.query("recommended")["note"].item()
    'All four criteria choose 3.'
    """
    numbers = _checked(candidates)
    check_scalar(n_folds, "n_folds", Integral, min_val=2)
    if refused := factor_arguments.keys() & {"n_factors", "copy"}:
        raise TypeError(f"`{min(refused)}` doesn't apply here: pass `candidates`. No fit is stored.")
    of_selection = {known.name for known in fields(Selection)}
    accepted = of_selection | {known.name for known in fields(Options)}
    if strange := sorted(factor_arguments.keys() - accepted):
        raise TypeError(unknown("argument", strange[0], sorted(accepted)))
    container = Container(data)
    name = Keys(key).selection if key_added is None else checked_key(key_added)
    transaction = stage_selection(container, name)
    seed = int(np.random.default_rng(rng).integers(2**31))
    selection = Selection(**{name: value for name, value in factor_arguments.items() if name in of_selection})
    of_model = {name: value for name, value in factor_arguments.items() if name not in of_selection}
    request = read_request(container, selection, Options(**{"tol": TOLERANCE, **of_model}, progress=False, rng=seed))

    table = compare_candidates(request.observations, request.options, numbers, n_folds, progress)

    logger.log(logging.INFO if agree(table) else logging.WARNING, "%s", "".join(table["note"]))
    table["n_cells"] = len(container.cells)
    transaction.put(Slot(None, "uns", name), table.copy())
    transaction.commit()
    return table


def _checked(candidates: Iterable[int]) -> list[int]:
    numbers = list(candidates) if isinstance(candidates, Iterable) else []
    if len(set(numbers)) < 2:
        raise ValueError(f"`candidates` must list at least two numbers, such as `[5, 10, 15]`, not {candidates!r}.")
    return sorted({int(check_scalar(number, "Each candidate", Integral, min_val=0)) for number in numbers})
