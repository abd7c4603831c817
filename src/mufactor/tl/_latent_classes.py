from __future__ import annotations

import logging
from collections.abc import Iterable

import numpy as np
import pandas as pd

from .._classes.embedding import Alignment, adjusted_scores
from .._classes.fit import ClassFit, ClassOptions, fit_classes
from .._scverse.classes import ScoredCells, read_batch, read_measurements, stage_classes
from .._scverse.container import Data
from .._scverse.results import ResultWriter
from .._scverse.stored import Stored
from .._store.classes import Classes, write_classes
from .._store.keys import checked_key
from .._util.labels import as_names
from .._util.messages import logger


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
    key_added: str = "latent_classes",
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
    key_added
        Its name in `uns[key]`. Any but the default, such as `"coarse"`, also names the slots: `obs["coarse"]`,
        `obsm["coarse_probs"]`, `obs["coarse_entropy"]` and `obsm["X_coarse_adjusted"]`.
    rng
        The seed.

    Returns
    -------
    `None`. With `factor` for `key`, it writes:

    - `obs["factor_class"]`: the most probable class, from `Class1`, the largest, to the smallest;
    - `obsm["factor_class_probs"]`: the probabilities, cells × classes;
    - `obs["factor_class_entropy"]`: their entropy in nats, which is 0 for a cell whose class is certain;
    - `obsm["X_factor_adjusted"]`: the embedding, on the scale of `X_factor_scaled`, for neighbours and UMAP;
    - `obsm["factor_class_fingerprint"]`, which ties each cell to these classes;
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
    generator = np.random.default_rng(rng)
    options = ClassOptions(n_classes, max_classes, n_init, search_cells, tol, max_iter, random_state=generator)
    stored = Stored(data, key)
    keys = stored.keys.classes(checked_key(key_added))
    writer = ResultWriter(stored, "latent_classes", key_added, slots=keys.slots())
    batches = _read_batches(stored, as_names(batch_key))
    measurements, annotations = read_measurements(ScoredCells.of(stored), batches, stored.origin.sample_key)

    fit, cells = fit_classes(measurements.values, annotations, options)
    probabilities, scores = adjusted_scores(fit, cells, measurements, generator)
    points = scores @ stored.fit.embedding_scale
    alignment, embedding = Alignment.learn(points, probabilities, cells.levels[cells.unit], generator)
    _report(fit, n_classes, max_classes)

    classes = Classes(fit, alignment, list(batches), stored.origin.sample_key)
    stage_classes(writer.update.transaction, keys, classes, classes.names, probabilities, embedding)
    arguments = vars(options) | {"random_state": None, "rng": rng, "batch_key": classes.batch_keys}
    writer.save(write_classes(classes, stored.factor_names), arguments=arguments, columns=None)


def _read_batches(stored: Stored, keys: list[str]) -> pd.DataFrame:
    """Read the columns to mix over, less the one that is mixed over anyway."""
    if stored.fit.has_donors or stored.fit.has_samples:
        outermost = stored.origin.donor_key if stored.fit.has_donors else stored.origin.sample_key
        keys = [key for key in keys if key != outermost]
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
