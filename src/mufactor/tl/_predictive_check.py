from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral

import numpy as np
import pandas as pd
from sklearn.utils import check_scalar

from .._checks.predictive import Replicator, Statistics, by_statistic, predictive_table
from .._checks.residuals import choose_features
from .._scverse import obs_columns
from .._scverse.cell_sample import CellSample
from .._scverse.comparison import columns_under_test
from .._scverse.container import Data
from .._scverse.results import ResultWriter
from .._scverse.stored import Stored
from .._store.keys import checked_key
from .._store.options import readable
from .._util.labels import as_names
from .._util.messages import listing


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
    key_added: str = "predictive_check",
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
    key_added
        Its name in `uns[key]`. A second result under another name doesn't replace the first.

    Returns
    -------
    A table with a row for each `statistic` and `modality`: the number `n` of values, the share `outside` the
    simulations' 95% range, and the mean (`bias`) and root mean square (`error`) of observed less expected.

    It is stored as `uns[key][key_added]["summary"]`, and every value in `"table"` beside it.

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
    stored = Stored(data, key)
    writer = ResultWriter(stored, "predictive_check", checked_key(key_added))
    generator = np.random.default_rng(rng)
    sample = CellSample(stored, max_cells, generator)
    groupby, groups = _groups(stored, groupby, sample.cells)
    named = stored.features(gene_symbols)
    wanted = None if features is None else as_names(features)
    problem = sample.posterior.problem
    if wanted is None:
        chosen = choose_features(problem, max_features, generator)
    else:
        chosen = np.sort(named.choose(None, wanted)[0])
        if len(absent := chosen[~problem.present[chosen]]):
            raise KeyError(f"These cells have no values of the fitted feature {listing(named.labels[absent])}.")

    replicator = Replicator(stored.fit, sample.posterior, chosen)
    table = predictive_table(
        Statistics(replicator, named.labels.to_numpy(dtype=object), groups), n_simulations, generator
    )
    summary = by_statistic(table)

    arguments = {
        "groupby": groupby,
        "features": wanted,
        "n_simulations": n_simulations,
        "max_cells": max_cells,
        "max_features": max_features,
        "gene_symbols": gene_symbols,
        "rng": rng,
    }
    result = {"summary": summary, "table": table, "n_cells": len(sample.cells), "n_features": len(chosen)}
    writer.save(result | readable(arguments), arguments=arguments, columns=[groupby])
    return summary.copy()


def _groups(stored: Stored, groupby: str | None, cells: np.ndarray) -> tuple[str | None, pd.Categorical | None]:
    """Name and read the column to contrast, if there is one."""
    container = stored.container
    if groupby is not None:
        return groupby, obs_columns.required({groupby: container.column(groupby)}, cells, "groupby")[groupby].array
    names = [name for name in (*columns_under_test(stored), "condition") if name in container.column_names()]
    variables = obs_columns.as_variables({name: container.column(name) for name in names}, cells)
    for name, column in variables.select_dtypes("category").items():
        return str(name), column.array
    return None, None
