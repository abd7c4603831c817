from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral

import numpy as np
import pandas as pd
from sklearn.utils import check_scalar

from .._model.labels import unknown
from .._scverse import obs_columns, writing
from .._scverse.cell_sample import CellSample
from .._scverse.container import Data
from .._scverse.stored import Stored
from .._scverse.tested import columns_under_test
from .._stats.predictive import Replicator, Summaries, by_statistic, predictive_table
from .._stats.residual_sample import choose_features


def predictive_check(
    data: Data,
    groupby: str | None = None,
    *,
    features: Iterable[str] | None = None,
    n_simulations: int = 39,
    max_cells: int = 3000,
    max_features: int = 200,
    gene_symbols: str | None = None,
    rng: int | np.random.Generator | None = 0,
    key: str = "factor",
) -> pd.DataFrame:
    """Simulate from the fit, and compare the simulations with the data.

    The statistics are covariances, marginal quantiles, upper tails, zero fractions, the spread of donors'
    means, and contrasts between groups. :doc:`/diagnostics` defines them.

    Parameters
    ----------
    data
        An object with a fit, and the data that it was fitted to.
    groupby
        An `obs` column whose levels are contrasted with its first. By default the first column of labels that
        `tl.associate` tested, or else `"condition"`, or else none.
    features
        Fitted features to check. Write `"rna:CD4"` where a name is ambiguous.
    n_simulations
        How many data sets to simulate. A 95% range needs at least 39.
    max_cells, max_features
        How many to draw at random, equally from each donor or sample and from each modality.
    gene_symbols
        A `var` column of names to use for the features.
    rng
        Seed of that choice and of the simulations.
    key
        The fit to use.

    Returns
    -------
    A table with a row for each `statistic` and `modality`: the number `n` of values, the share `outside` the
    simulations' 95% range, and the mean (`bias`) and root mean square (`error`) of observed less expected.

    It is stored as `uns[key]["predictive_check"]["summary"]`, and every value in `"table"` beside it.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mf.tl.predictive_check(mdata)["statistic"].unique().tolist()
    ['covariance', 'quantile', 'tail', 'donor_spread', 'contrast']
    """
    check_scalar(n_simulations, "n_simulations", Integral, min_val=39)
    check_scalar(max_features, "max_features", Integral, min_val=2)
    writing.check_writable(data)
    stored, generator = Stored(data, key), np.random.default_rng(rng)
    sample = CellSample(stored, max_cells, generator)
    groups, labels = _groups(stored, groupby, sample.cells), sample.labels(gene_symbols)
    present = choose_features(sample.posterior.problem, max_features if features is None else len(labels), generator)
    chosen = present if features is None else present[_find(labels[present], obs_columns.as_names(features))]
    replicator = Replicator(stored.model.fit_, sample.posterior, chosen)
    table = predictive_table(Summaries(replicator, labels, groups), n_simulations, generator)
    summary = by_statistic(table)
    counts = {"n_cells": len(sample.cells), "n_features": len(chosen), "n_simulations": n_simulations}
    stored.save("predictive_check", {"summary": summary, "table": table, **counts})
    return summary.copy()


def _groups(stored: Stored, groupby: str | None, cells: np.ndarray) -> pd.Categorical | None:
    container = stored.container
    if groupby is not None:
        return obs_columns.required({groupby: container.column(groupby)}, cells, "groupby")[groupby].array
    names = (name for name in (*columns_under_test(stored), "condition") if name in container.column_names())
    labels = obs_columns.as_variables({name: container.column(name) for name in names}, cells).select_dtypes("category")
    return labels.iloc[:, 0].array if labels.shape[1] else None


def _find(labels: np.ndarray, wanted: list[str]) -> np.ndarray:
    for name in (name for name in wanted if name not in labels):
        raise KeyError(unknown("fitted feature", name, labels))
    if not wanted:
        raise ValueError("`features` is empty. Name at least one feature.")
    return np.flatnonzero(pd.Index(labels).isin(wanted))
