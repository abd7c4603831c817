"""Run every check of `tl.diagnose` on a stored fit, with the `obs` columns that each needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from .._checks.diagnose import columns, correlation, depth, factors, groups, refits, shape
from .._checks.diagnose.checked import Checked
from .._checks.diagnose.finding import Finding, by_check, by_part
from .._checks.residual_structure import ResidualStructure
from .._checks.residuals import MOST_ENTRIES, ResidualSample, enough_cells
from .._store.options import readable
from .._util.labels import is_number
from .._util.messages import listing, logger
from . import obs_columns
from .cell_sample import CellSample
from .comparison import columns_under_test, latest_test, read_retest
from .replicates import read_replicates
from .stored import Stored

MOST_GROUPS = 8
Named: TypeAlias = dict[str, pd.Series] | None
"""The columns that an argument named, if it was given."""


@dataclass(frozen=True)
class CheckRequest:
    """`tl.diagnose` documents each."""

    groupby: list[str] | None = None
    obs_keys: list[str] | None = None
    depth_key: list[str] | None = None
    refit: bool = True
    max_cells: int | None = None
    gene_symbols: str | None = None
    rng: Any = 0


def run_checks(stored: Stored, request: CheckRequest) -> dict[str, Any]:
    """Make what `tl.diagnose` stores, and write nothing."""
    named = [_named(stored, keys) for keys in (request.groupby, request.obs_keys, request.depth_key)]
    rng = np.random.default_rng(request.rng)
    sample = CellSample(stored, request.max_cells, rng)
    checked = _checked(sample, request.gene_symbols, rng)
    findings = list(_obs_findings(sample, checked, *named))
    features = shape.feature_table(checked)
    structure = ResidualStructure(checked.sample)
    pairs = structure.pairs(checked.owner)
    findings += [
        correlation.dimension(checked, structure, rng),
        correlation.local_dependence(checked, pairs),
        *factors.identification(checked, features),
        *_refit_findings(sample, checked, request, rng),
        *shape.shape_findings(checked, features),
        factors.score_certainty(checked),
    ]
    # Names may repeat, so they go in columns and not in the index.
    names = pd.DataFrame({"modality": stored.fit.features.modality_names, "feature": checked.labels})
    counts = {"n_cells": len(sample.cells), "n_compared_features": len(checked.sample.features)}
    return {
        "diagnostics": by_check(findings, _judge(sample, checked, findings)),
        "diagnostic_parts": by_part(findings),
        "feature_diagnostics": pd.concat([names, features], axis=1),
        "donor_diagnostics": shape.donor_table(checked),
        "residual_correlation": correlation.correlation_tables(checked, structure, pairs),
        "diagnostics_params": counts | readable(vars(request)),
    }


def _named(stored: Stored, keys: list[str] | None) -> Named:
    return None if keys is None else {name: stored.container.column(name) for name in keys}


def _checked(sample: CellSample, gene_symbols: str | None, rng: np.random.Generator) -> Checked:
    stored = sample.stored
    fit = stored.fit
    labels = stored.features(gene_symbols).labels.to_numpy(dtype=object)
    residuals = ResidualSample.of(sample.posterior, fit.structure, rng, fit.n_cells)
    if len(residuals.features) < len(labels):
        logger.info(
            "Comparing the residuals of %d of %d features with each other.", len(residuals.features), len(labels)
        )
    return Checked(fit, sample.posterior, residuals, labels, sample.weights, fit.n_cells, stored.is_projection)


def _refit_findings(
    sample: CellSample, checked: Checked, request: CheckRequest, rng: np.random.Generator
) -> list[Finding]:
    stored = sample.stored
    if not request.refit:
        return refits.skipped("`refit=False`.")
    if stored.is_projection:
        return refits.skipped("the model was fitted to other cells: check the reference.")
    cells = sample.cells
    size = enough_cells(len(stored.fit.features), MOST_ENTRIES // 4)
    if request.max_cells is None and not stored.fit.is_exact and size < len(cells):
        logger.info("Fitting again on %d cells.", size)
        cells = sample.choose(size, rng)
    return refits.refit_findings(checked, sample.data.observations.take(cells), stored.scores[cells], rng)


def _judge(
    sample: CellSample, checked: Checked, findings: list[Finding]
) -> Callable[[list[Finding]], tuple[float, str]] | None:
    test = latest_test(sample.stored)
    if test is None or not any(finding.flagged for finding in findings):
        return None
    try:
        return read_retest(sample.stored, test, checked, sample.cells).judge
    except (KeyError, ValueError) as error:
        logger.warning("The stored test can't be run again, so no fault is held against it. %s", error)
        return None


def _obs_findings(
    sample: CellSample, checked: Checked, groupings: Named, technical: Named, depths: Named
) -> Iterator[Finding]:
    """Run the checks that use `obs`, on the columns that were named or else on all that suit each."""
    available = obs_columns.all_columns(sample.stored)
    depths = obs_columns.depth_columns(available) if depths is None else depths
    if wrong := [name for name, column in depths.items() if not is_number(column)]:
        raise ValueError(f"`depth_key` must name columns of numbers, and {listing(wrong)} isn't one.")
    others = obs_columns.as_variables(
        {name: column for name, column in available.items() if name not in depths}, sample.cells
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
        table = available[
            [name for name, column in available.items() if name in tested or column.nunique() <= MOST_GROUPS]
        ]
        table = table.drop(columns=stored.origin.donor_key or [], errors="ignore")
    else:
        table = obs_columns.required(named, sample.cells, "groupby")
    replicates = read_replicates(stored, donor_key=None, independent=False)
    donors = None if replicates.kind == "cell" else replicates.codes[sample.cells]
    wanted = [name for name in named or tested if name in table]
    return groups.group_findings(checked, table, wanted, donors)
