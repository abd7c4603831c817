from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from .._scverse import writing
from .._scverse.classes import Classes, embedding_scale, read_batch, read_measurements, write_classes
from .._scverse.container import Data
from .._scverse.obs_columns import as_names
from .._scverse.stored import Stored
from .._stats.class_fit import ClassFit
from .._stats.latent_class_model import LatentClassModel
from .._stats.mixing import Alignment, adjusted_scores

logger = logging.getLogger("mufactor")


def latent_classes(
    data: Data,
    n_classes: int | None = None,
    *,
    batch_key: str | Iterable[str] | None = None,
    max_classes: int = 30,
    n_init: int = 4,
    search_cells: int = 10_000,
    tol: float = 3e-4,
    max_iter: int = 500,
    key: str = "factor",
    rng: int | np.random.Generator | None = 0,
) -> None:
    """Find classes of cells, and an embedding in which donors and batches mix.

    It fits :class:`~mufactor.LatentClassModel` to the scores, with their uncertainty as measurement error. The scores
    stay as they are, and are what to test. See :doc:`/latent_classes`.

    Parameters
    ----------
    data
        An object with a fit. Its matrices aren't read.
    n_classes
        By default it is chosen from the data. Empty and coincident classes are merged, so there may be fewer.
    batch_key
        One or several `obs` columns to mix over, beside the fit's donors. Samples are mixed only if named here.
    max_classes
        The most classes to choose by default.
    n_init
        Number of starts for each attempt to split a class.
    search_cells
        Classes are chosen on a random sample of this many cells, and then fitted to all. Raise it to find a class
        that would have under about 50 cells in the sample.
    tol, max_iter
        The final fit stops when a step changes the log-likelihood by less than `tol` for each cell.
    key
        The fit to use.
    rng
        The seed.

    Returns
    -------
    `None`. With `factor` for `key`, it writes:

    - `obs["factor_class"]`: the most probable class, from `Class1`, the largest, to the smallest;
    - `obsm["factor_class_probs"]`: the probabilities, cells × classes;
    - `obs["factor_class_entropy"]`: their entropy in nats, which is 0 for a cell whose class is certain;
    - `obsm["X_factor_adjusted"]`: the embedding, on the scale of `X_factor_scaled`, for neighbours and UMAP;
    - `uns["factor"]["latent_classes"]`: the classes' `means` and `weights`, the number that the data support
      (`n_supported`), the numbers merged (`n_empty`, `n_coincident`), and what :func:`project` needs.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=800, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mf.tl.latent_classes(mdata)
    >>> mdata.obsm["X_factor_adjusted"].shape
    (800, 3)
    """
    stored, generator = Stored(data, key), np.random.default_rng(rng)
    writing.check_writable(data)
    batches, sample_key = _read_batches(stored, as_names(batch_key)), stored.arguments["sample_key"]
    measurements, annotations = read_measurements(stored, batches, sample_key)
    options = {"max_classes": max_classes, "n_init": n_init, "search_cells": search_cells, "max_iter": max_iter}
    model = LatentClassModel(n_classes, **options, tol=tol, random_state=generator)
    cells = model._fit(measurements.values, annotations)
    probabilities, scores = adjusted_scores(model.fit_, cells, measurements, generator)
    alignment, embedding = Alignment.learn(
        scores @ embedding_scale(stored), probabilities, cells.levels[cells.unit], generator
    )
    _report(model.fit_, n_classes, max_classes)
    write_classes(stored, Classes(model.fit_, alignment, list(batches), sample_key), probabilities, embedding)


def carry_classes(classes: Classes, query: Stored, batches: pd.DataFrame, *, same_donors: bool) -> None:
    """Give the cells of a projection the reference's classes, and a place in its embedding."""
    measurements, annotations = read_measurements(query, batches, classes.sample_key)
    fit, cells = classes.fit.infer(measurements.values, annotations, reuse=same_donors)
    probabilities, scores = adjusted_scores(fit, cells, measurements, np.random.default_rng(0))
    known = classes.fit.labels.find(fit.labels, reuse=same_donors)[0]
    alignment, embedding = classes.alignment.carry(
        scores @ embedding_scale(query), probabilities, cells.levels[cells.unit], known
    )
    write_classes(query, replace(classes, fit=fit, alignment=alignment), probabilities, embedding)


def _read_batches(stored: Stored, keys: list[str]) -> pd.DataFrame:
    """Read the columns to mix over, less the one that is mixed over anyway."""
    effects = stored.model.fit_.effects
    if effects.has_donors or effects.has_samples:
        keys = [key for key in keys if key != stored.arguments["donor_key" if effects.has_donors else "sample_key"]]
    batches = pd.DataFrame({key: read_batch(stored.container, key) for key in keys})
    for key, n_levels in batches.nunique().items():
        if n_levels > len(batches) / 2:
            raise ValueError(
                f"{key!r} has {n_levels} values in {len(batches)} cells, so it doesn't name batches. Remove "
                "a continuous effect with `covariates=` in `mf.tl.factor`."
            )
    return batches


def _report(fit: ClassFit, asked: int | None, max_classes: int) -> None:
    if fit.n_empty or fit.n_coincident:
        level = logging.INFO if asked is None else logging.WARNING
        counts = fit.n_empty, fit.n_coincident, fit.mixture.n_classes
        logger.log(level, "Merged %d empty and %d coincident classes, which leaves %d.", *counts)
    if asked is None and fit.n_supported == max_classes:
        logger.warning("The search stopped at `max_classes=%d`. The data may support more.", max_classes)
    logger.info("Fitted %d classes. The data support %d.", fit.mixture.n_classes, fit.n_supported)
