from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from .._model.labels import listing
from .._scverse import obs_columns, writing
from .._scverse.cell_sample import CellSample
from .._scverse.container import Data
from .._scverse.replicates import replicates
from .._scverse.stored import Stored
from .._scverse.tested import columns_under_test, read_retest
from .._stats.checks import columns, correlation, depth, factors, groups, refits, shape
from .._stats.checks.checked import Checked
from .._stats.checks.finding import Finding, by_check, by_part
from .._stats.residual_sample import MOST_ENTRIES, ResidualSample, enough_cells
from .._stats.residual_structure import ResidualStructure

logger = logging.getLogger("mufactor")

MOST_GROUPS = 8
Named: TypeAlias = dict[str, pd.Series] | None
"""The columns that an argument named, if it was given."""


def diagnose(
    data: Data,
    *,
    groupby: str | Iterable[str] | None = None,
    obs_keys: str | Iterable[str] | None = None,
    depth_key: str | Iterable[str] | None = None,
    refit: bool = True,
    max_cells: int | None = None,
    gene_symbols: str | None = None,
    rng: int | np.random.Generator | None = 0,
    key: str = "factor",
) -> pd.DataFrame:
    """Check the model against the data, and say how to mend each fault.

    A check is flagged when a discrepancy is both large enough to matter and beyond chance.
    :doc:`/diagnostics` describes the nine checks.

    Parameters
    ----------
    data
        An object with a fit, and the data that it was fitted to.
    groupby
        `obs` columns of groups for `invariance`. By default two are chosen: those that `tl.associate` tested,
        and then those of up to 8 levels in which loadings seem to differ most.
    obs_keys
        Technical `obs` columns for `unit_dependence`. By default every column that the model lacks.
    depth_key
        `obs` columns of sequencing depth. By default those with a usual name, such as `total_counts`.
    refit
        Whether to fit again from another start and with heavier priors, for `identification`.
    max_cells
        How many cells to check, drawn equally from each donor or sample. By default 1,000 to 20,000, fewer with more
        features. The number is logged and stored.
    gene_symbols
        A `var` column of names to use for the features.
    rng
        Seed of the choice of cells, the randomised residuals and the other start.
    key
        The fit to use.

    Returns
    -------
    A table with a row for each check:

    - `value`, `threshold`: the worst discrepancy and its limit. `value` is NaN where the check couldn't run;
    - `flagged`: whether `value` is above `threshold`;
    - `statistic`: what `value` measures;
    - `low_power`: whether a clean check could have missed a fault that matters;
    - `contrast_shift`: how far a flagged fault moves any contrast that `tl.associate` tested, in standard errors;
    - `advice`: what was found, and its remedy.

    It is stored as `uns[key]["diagnostics"]`, beside `"diagnostic_parts"`, `"feature_diagnostics"`,
    `"donor_diagnostics"`, `"residual_correlation"` and `"diagnostics_params"`.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 2, donor_key="donor")
    >>> bool(mf.tl.diagnose(mdata).loc["dimension", "flagged"])
    True
    """
    options = {name: value for name, value in locals().items() if name not in ("data", "key")}
    writing.check_writable(data)
    stored = Stored(data, key)
    results = run_checks(stored, **options)
    for name, value in results.items():
        stored.save(name, value)
    return results["diagnostics"].copy()


def run_checks(
    stored: Stored,
    *,
    groupby: str | Iterable[str] | None = None,
    obs_keys: str | Iterable[str] | None = None,
    depth_key: str | Iterable[str] | None = None,
    refit: bool = True,
    max_cells: int | None = None,
    gene_symbols: str | None = None,
    rng: int | np.random.Generator | None = 0,
) -> dict[str, Any]:
    """Make what `diagnose` stores, and write nothing."""
    named, generator = [_named(stored, keys) for keys in (groupby, obs_keys, depth_key)], np.random.default_rng(rng)
    sample = CellSample(stored, max_cells, generator)
    checked = _checked(sample, gene_symbols, generator)
    findings = list(_obs_findings(sample, checked, *named))
    features, structure = shape.feature_table(checked), ResidualStructure(checked.sample)
    pairs = structure.pairs(checked.owner)
    findings += [
        correlation.dimension(checked, structure, generator),
        correlation.local_dependence(checked, pairs),
        *factors.identification(checked, features),
        *_refit_findings(sample, checked, refit, max_cells, generator),
        *shape.shape_findings(checked, features),
        factors.score_certainty(checked),
    ]
    return {
        "diagnostics": by_check(findings, _judge(sample, checked, findings)),
        "diagnostic_parts": by_part(findings),
        "feature_diagnostics": _labelled(checked, features),
        "donor_diagnostics": shape.donor_table(checked),
        "residual_correlation": correlation.correlation_tables(checked, structure, pairs),
        "diagnostics_params": {"n_cells": len(sample.cells), "n_compared_features": len(checked.sample.features)},
    }


def _named(stored: Stored, keys: str | Iterable[str] | None) -> Named:
    return None if keys is None else {name: stored.container.column(name) for name in obs_columns.as_names(keys)}


def _checked(sample: CellSample, gene_symbols: str | None, rng: np.random.Generator) -> Checked:
    fit, labels = sample.stored.model.fit_, sample.labels(gene_symbols)
    n_cells = int(fit.effects.sample_sizes.sum())
    residuals = ResidualSample.of(sample.posterior, fit.layout.structure, rng, n_cells)
    if len(residuals.features) < (n_features := sample.n_features):
        logger.info(
            "Comparing the residuals of %d of %d features with each other.", len(residuals.features), n_features
        )
    return Checked(fit, sample.posterior, residuals, labels, sample.weights, n_cells, sample.stored.is_projection)


def _refit_findings(
    sample: CellSample, checked: Checked, refit: bool, max_cells: int | None, rng: np.random.Generator
) -> list[Finding]:
    if not refit or sample.stored.is_projection:
        return refits.skipped(
            "the model was fitted to other cells: check the reference." if refit else "`refit=False`."
        )
    cells = sample.cells
    if not (max_cells or sample.is_exact) and (size := enough_cells(sample.n_features, MOST_ENTRIES // 4)) < len(cells):
        logger.info("Fitting again on %d cells.", size)
        cells = sample.choose(size, rng)
    return refits.refit_findings(checked, sample.stored.model, *sample.data(cells), rng)


def _judge(
    sample: CellSample, checked: Checked, findings: list[Finding]
) -> Callable[[list[Finding]], tuple[float, str]] | None:
    if not (columns_under_test(sample.stored) and any(finding.flagged for finding in findings)):
        return None
    try:
        return read_retest(sample.stored, checked, sample.cells).judge
    except (KeyError, ValueError) as error:
        logger.warning("The stored test can't be run again, so no fault is held against it. %s", error)
        return None


def _obs_findings(
    sample: CellSample, checked: Checked, groupings: Named, technical: Named, depths: Named
) -> Iterator[Finding]:
    """Run the checks that use `obs`, on the columns that were named or else on all that suit each."""
    available = obs_columns.all_columns(sample.stored)
    depths = obs_columns.depth_columns(available) if depths is None else depths
    if wrong := [name for name, own in depths.items() if not obs_columns.is_number(own)]:
        raise ValueError(f"`depth_key` must name columns of numbers, and {listing(wrong)} isn't one.")
    others = obs_columns.as_variables(
        {name: own for name, own in available.items() if name not in depths}, sample.cells
    )
    yield from depth.depth(checked, obs_columns.as_numbers(depths, sample.cells))
    yield from _unit_dependence(sample, checked, others, technical)
    yield from _invariance(sample, checked, others.select_dtypes("category"), groupings)


def _unit_dependence(sample: CellSample, checked: Checked, available: pd.DataFrame, named: Named) -> list[Finding]:
    if named is not None:
        return columns.unit_dependence(checked, obs_columns.required(named, sample.cells, "obs_keys"), named)
    known = [*obs_columns.modelled(sample.stored), *columns_under_test(sample.stored)]
    lacking = available.drop(columns=known, errors="ignore")
    return columns.unit_dependence(checked, lacking, set(filter(obs_columns.TECHNICAL.search, lacking)))


def _invariance(sample: CellSample, checked: Checked, available: pd.DataFrame, named: Named) -> list[Finding]:
    stored, tested = sample.stored, columns_under_test(sample.stored)
    if named is None:
        table = available[[name for name, own in available.items() if name in tested or own.nunique() <= MOST_GROUPS]]
        table = table.drop(columns=stored.arguments["donor_key"] or [], errors="ignore")
    else:
        table = obs_columns.required(named, sample.cells, "groupby")
    donors, wanted = replicates(stored, None, independent=False), [name for name in named or tested if name in table]
    return groups.group_findings(checked, table, wanted, None if donors is None else donors.codes[sample.cells])


def _labelled(checked: Checked, features: pd.DataFrame) -> pd.DataFrame:
    """Put the features in the model's order, with their names in columns, since names may repeat."""
    problem = checked.problem
    owner = np.array([modality.name for modality in problem.modalities], dtype=object)[problem.modality_of_feature]
    table = pd.concat([pd.DataFrame({"modality": owner, "feature": checked.labels}), features], axis=1)
    return table.iloc[np.argsort(checked.fit.layout.schema.positions(problem))].reset_index(drop=True)
