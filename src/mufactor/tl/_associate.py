from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_scalar

from .._model.labels import unknown
from .._model.projections import unshrunk_projections
from .._scverse import writing
from .._scverse.container import Data
from .._scverse.fitted_units import FittedUnits, read_donors
from .._scverse.stored import Stored
from .._scverse.tested_terms import read_columns, without_fitted_terms
from .._stats.associations import FactorTests
from .._stats.comparisons import Method
from .._stats.unit_design import Contrast, UnitDesign
from .._stats.unit_scores import spread_within

logger = logging.getLogger("mufactor")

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
        For a fit without donors: whether every row is from a donor of its own, or every sample if it has samples.
    gene_symbols
        A `var` column of names for `exclude` and `top_features`.
    key
        The fit to use.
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

    It is stored as `uns[key]["associations"]["table"]`. Beside it, `"overall"` has one test over all factors for each
    term, and the `offset_share` of the contrast that no factor carries.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=1200, n_factors=3, n_donors=12, effect=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> table = mf.tl.associate(mdata, "~ condition")
    >>> table.query("qvalue < 0.001")[["term", "df", "design"]].to_numpy().tolist()
    [['condition[T.treated]', 10.0, 'between donors']]
    """
    stored, how = Stored(data, key), Method.of(method, n_permutations, rng)
    check_scalar(min_cells, "min_cells", Integral, min_val=0)
    writing.check_writable(data)
    donors, _ = read_donors(stored, donor_key, independent)
    cells = read_columns(stored, formula, groupby, donor_key)
    found, adjust = FittedUnits.read(stored, donors, cells, groupby).with_covariates()
    units, fit = found.units, stored.model.fit_
    choices: dict[str, Any] = {"reference": reference, "contrast": contrast, "terms": terms}
    design = UnitDesign.build(formula, cells.iloc[units.first_cell], units.donor, adjust=adjust, **choices)
    design = without_fitted_terms(design, dict(found.columns_in_fit()), contrast is None and terms is None)
    included = _included(stored, exclude, gene_symbols)

    scores = found.scores(stored.projections)
    usable = scores.counts.max(axis=1) >= max(min_cells, 1)
    groups = found.groups if groupby is not None else None
    spread = spread_within(stored.scores, found.own_variance(), units, found.groups.codes.astype(np.intp) + 1)
    tests = FactorTests.plan(fit, design, usable, groups, spread[1:], how)
    offsets = found.offsets() if groupby is None else None
    table, overall = tests.run(scores.values(), offsets)
    if included is not None:
        posterior, schema = stored.posterior(), fit.layout.schema
        kept = included[schema.positions(posterior.problem)]
        projections = unshrunk_projections(posterior, fit.layout.structure, schema.names, kept)
        without = tests.run(found.scores(projections, included).values(), offsets, included)
        table, overall = map(_beside, without, (table, overall))

    mixes_types = groupby is None and units.sizes.max() > 1
    table["unit"] = np.where(table["factor"].isin(stored.factor_names), _unit(stored), "SD among donors")
    table["includes_composition"] = mixes_types
    table["top_features"] = table["factor"].map(_top_features(stored, tests, included, gene_symbols))
    if mixes_types:
        logger.info(COMPOSITION)
    record = {"table": table, "overall": overall, "skipped": tests.skipped, "formula": formula, "method": method}
    given = {"groupby": groupby, "donor_key": donor_key, "independent": bool(independent)}
    stored.save("associations", record | {name: value for name, value in given.items() if value is not None})
    return table.copy()


def _included(stored: Stored, exclude: str | Iterable[str] | None, gene_symbols: str | None) -> np.ndarray | None:
    """Say which fitted features stay. A name that several modalities have means all of those features."""
    if exclude is None:
        return None
    wanted = [exclude] if isinstance(exclude, str) else [str(name) for name in exclude]
    labels = pd.Index(stored.feature_labels(gene_symbols))
    owners = np.concatenate([[f"{name}:"] * (own.stop - own.start) for name, own in stored.model.modalities_.items()])
    prefixed = pd.Index(owners.astype(object) + labels.to_numpy(dtype=object))
    for name in (name for name in wanted if name not in labels and name not in prefixed):
        raise KeyError(unknown("feature", name, labels))
    included = ~(labels.isin(wanted) | prefixed.isin(wanted))[stored.model.used_features_]
    if not included.any():
        raise ValueError("`exclude` names every fitted feature, so there is nothing left to score.")
    return included


def _beside(table: pd.DataFrame, original: pd.DataFrame) -> pd.DataFrame:
    return table.join(original.filter(BESIDE).add_suffix("_all_features"))


def _unit(stored: Stored) -> str:
    effects = stored.model.fit_.effects
    if effects.has_samples or effects.has_donors:
        return f"SD among cells of a {'sample' if effects.has_samples else 'donor'}"
    return "SD among observations"


def _top_features(
    stored: Stored, tests: FactorTests, included: np.ndarray | None, gene_symbols: str | None
) -> dict[str, str]:
    """List each factor's strongest features, and mark those that fall as it rises."""
    labels, top = stored.fitted_labels(None, gene_symbols)[1], {}
    for name, loadings in zip(tests.names, tests.loadings(included).T, strict=True):
        strongest = np.argsort(-np.abs(loadings), kind="stable")[:N_TOP_FEATURES]
        top[name] = ", ".join(f"{labels[i]}{' (-)' * bool(loadings[i] < 0)}" for i in strongest if loadings[i])
    return top
