from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .._compare.design import Contrast
from .._compare.factors import FactorTests
from .._compare.unit_scores import spread_within
from .._fit.result import FitResult
from .._posterior.unshrunk import unshrunk_projections
from .._prepare.features import Features
from .._scverse.comparison import Comparison
from .._scverse.container import Data
from .._scverse.fitted_data import FittedData
from .._scverse.results import ResultWriter
from .._scverse.stored import Stored
from .._store.keys import checked_key
from .._store.options import readable
from .._util.labels import as_names
from .._util.messages import logger

N_TOP_FEATURES = 5
BESIDE = ["estimate", "se", "ci_low", "ci_high", "pvalue", "qvalue"]
COMPOSITION = "Without `groupby`, a contrast includes differences in the proportions of cell types."


def associate(
    data: Data,
    formula: str,
    *,
    groupby: str | None = None,
    reference: Mapping[str, Any] | None = None,
    contrast: Contrast | None = None,
    terms: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    method: str = "t",
    n_permutations: int = 9999,
    min_cells: int = 1,
    donor_key: str | None = None,
    independent: bool = False,
    gene_symbols: str | None = None,
    key: str = "factor",
    key_added: str = "associations",
    rng: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Test whether the factors differ between conditions, with donors as the replicates.

    Cells are reduced to one unshrunk score for each donor, or for each donor and level of a column that varies within
    donors. Pairing is found from the data, and the fit's `covariates` are adjusted for. See :doc:`/testing`.

    Parameters
    ----------
    data
        An object with a fit. Its matrices are read only for `exclude`.
    formula
        Such as `"~ condition + age"` or `"~ genotype * day"`, without the donor.
    groupby
        An `obs` column, such as cell types, to test within each level of.
    reference
        Baseline levels, as in `{"condition": "control"}`. By default each column's first category.
    contrast
        One comparison to test instead of the terms: `(column, level, baseline level)`, which is averaged over the
        columns that it interacts with, or weights by coefficient, as in `{"day[T.7]": 1, "day[T.3]": -1}`.
    terms
        The terms to test. The others are only adjusted for. By default all that the fit didn't have as covariates.
    exclude
        Features to leave out of the scores, such as those that :func:`invariance` flags. The results with all
        features follow, in columns such as `estimate_all_features`.
    method
        `"t"`, or `"permutation"` for p-values from exchanging donors, or the labels within them.
    n_permutations
        The number of random permutations. If there are fewer in all, each is used once.
    min_cells
        Leave out a donor, or its cells of one level or group, with fewer cells than this.
    donor_key
        The `obs` column of the replicates. By default the fit's donors.
    independent
        Whether to set donors aside, and take each sample as a replicate, or each row if the fit has no samples.
        It is refused where the fit's donors show that they aren't independent.
    gene_symbols
        A `var` column of names for `exclude` and `top_features`.
    key
        The fit to use.
    key_added
        Its name in `uns[key]`. A second result under another name doesn't replace the first.
    rng
        Seed of the permutations.

    Returns
    -------
    A table with a row for each `factor` and `term`, and each `group` of `groupby`:

    - `estimate`, `se`, `ci_low`, `ci_high`: the contrast and its 95% interval, measured in `unit`;
    - `statistic`, `df`, `pvalue`, and `qvalue` over all rows of a term. A term with several coefficients also has
      a row for their joint F test, with `df_num` above 1 and no estimate;
    - `min_pvalue`: the smallest p-value that the permutations can give;
    - `estimate_within`: the estimate in standard deviations among cells of the same donor, levels and group;
    - `share`: the factor's share of all that the factors carry of the contrast;
    - `n_donors`, `design`, `includes_composition` and `top_features`.

    It is stored as `uns[key][key_added]["table"]`, and :func:`mufactor.get.associations` reads it. Beside it are the
    arguments, and `"overall"`: one test over all factors for each term, with the `offset_share` of the contrast that
    no factor carries.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=1200, n_factors=3, n_donors=12, effect=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> table = mf.tl.associate(mdata, "~ condition")
    >>> table.query("qvalue < 0.001")[["term", "df", "design"]].to_numpy().tolist()
    [['condition[T.treated]', 10.0, 'between donors']]
    """
    comparison = Comparison.from_arguments(locals())
    stored = Stored(data, key)
    fit = stored.fit
    how = comparison.how()
    writer = ResultWriter(stored, "associate", checked_key(key_added))
    found, design = comparison.pose(stored)
    features = stored.features(gene_symbols)
    excluded = None if exclude is None else as_names(exclude)
    included = None if excluded is None else _included(features, excluded)

    scores = found.scores(stored.projections)
    usable = scores.counts.max(axis=1) >= max(min_cells, 1)
    # Cells without a group have the code -1, and their spread isn't needed.
    cells = stored.cell_results.uncalibrated(stored.fit)
    own_variance = found.own_variance(cells.variances)
    spread = spread_within(cells.scores, own_variance, found.units, found.groups.codes.astype(np.intp) + 1)
    tests = FactorTests.plan(fit, design, usable, None if groupby is None else found.groups, spread[1:], how)
    offsets = found.offsets() if groupby is None else None
    table, overall = tests.run(scores.values(), offsets)
    if included is not None:
        projections = unshrunk_projections(FittedData(stored).posterior(), fit.structure, included)
        table_without, overall_without = tests.run(found.scores(projections, included).values(), offsets, included)
        table = _beside(table_without, table)
        overall = _beside(overall_without, overall)

    mixes_types = groupby is None and found.units.sizes.max() > 1
    table["unit"] = np.where(table["factor"].isin(fit.factor_names), _unit(fit), "SD among donors")
    table["includes_composition"] = mixes_types
    table["top_features"] = table["factor"].map(_top_features(features, tests, included))
    if mixes_types:
        logger.info(COMPOSITION)
    arguments = vars(comparison) | {"exclude": excluded, "gene_symbols": gene_symbols}
    result = {"table": table, "overall": overall, "skipped": tests.skipped, **readable(arguments)}
    writer.save(result, arguments=arguments, columns=comparison.columns(stored))
    return table.copy()


def _included(features: Features, excluded: list[str]) -> np.ndarray:
    included = ~features.marked(excluded)
    if not included.any():
        raise ValueError("`exclude` names every fitted feature, so there is nothing left to score.")
    return included


def _beside(table: pd.DataFrame, original: pd.DataFrame) -> pd.DataFrame:
    return table.join(original.filter(BESIDE).add_suffix("_all_features"))


def _unit(fit: FitResult) -> str:
    if fit.has_samples:
        return "SD among cells of a sample"
    return "SD among cells of a donor" if fit.has_donors else "SD among observations"


def _top_features(features: Features, tests: FactorTests, included: np.ndarray | None) -> dict[str, str]:
    """List each factor's strongest features, and mark those that fall as it rises."""
    top = {}
    for name, loadings in zip(tests.names, tests.loadings(included).T, strict=True):
        strongest = np.argsort(-np.abs(loadings), kind="stable")[:N_TOP_FEATURES]
        strongest = strongest[loadings[strongest] != 0]
        top[name] = ", ".join(features.labels[i] + (" (-)" if loadings[i] < 0 else "") for i in strongest)
    return top
