"""Run every check of `tl.diagnose` on a stored fit, with the `obs` columns that each needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._checks.diagnose import columns, correlation, depth, details, factors, groups, refits, shape
from .._checks.diagnose.checked import Checked
from .._checks.diagnose.finding import Finding, Judge, by_check, by_part
from .._checks.residual_structure import ResidualStructure
from .._checks.residuals import MOST_ENTRIES, ResidualSample, enough_cells
from .._store.options import readable
from .._util.labels import is_number, may_be_codes
from .._util.messages import listing, logger
from . import obs_columns
from .cell_sample import CellSample
from .comparison import columns_under_test, latest_test, read_retest
from .replicates import read_replicates
from .stored import Stored

MOST_GROUPS = 8
"""A column with more levels is screened for `invariance` only if it was named or tested."""
MOST_REFITTED_ENTRIES = MOST_ENTRIES // 4
"""For fits that aren't exact, whose steps cost far more."""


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


class _NamedColumns(NamedTuple):
    """The `obs` columns that each argument named, or `None` where it wasn't given."""

    groupby: dict[str, pd.Series] | None
    obs_keys: dict[str, pd.Series] | None
    depth_key: dict[str, pd.Series] | None


def run_checks(stored: Stored, request: CheckRequest) -> dict[str, Any]:
    """Make what `tl.diagnose` stores, and write nothing."""
    # These are read first, so that a wrong name is refused before any work.
    named = _NamedColumns(
        groupby=_read_columns(stored, request.groupby),
        obs_keys=_read_columns(stored, request.obs_keys),
        depth_key=_read_columns(stored, request.depth_key),
    )
    rng = np.random.default_rng(request.rng)
    sample = CellSample(stored, request.max_cells, rng)
    checked = _checked(sample, request.gene_symbols, rng)
    findings = _obs_findings(sample, checked, named)
    features = details.feature_table(checked)
    structure = ResidualStructure(checked.sample)
    pairs = structure.pairs(checked.modality_of_compared)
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
        "donor_diagnostics": details.donor_table(checked),
        "residual_correlation": correlation.correlation_tables(checked, structure, pairs),
        "diagnostics_params": counts | readable(vars(request)),
    }


def _read_columns(stored: Stored, keys: list[str] | None) -> dict[str, pd.Series] | None:
    if keys is None:
        return None
    return {name: stored.container.column(name) for name in keys}


def _checked(sample: CellSample, gene_symbols: str | None, rng: np.random.Generator) -> Checked:
    stored = sample.stored
    fit = stored.fit
    labels = stored.features(gene_symbols).labels.to_numpy(dtype=object)
    residuals = ResidualSample.of(sample.posterior, fit.structure, rng, fit.n_cells)
    n_compared = len(residuals.features)
    if n_compared < len(labels):
        logger.info("Comparing the residuals of %d of %d features with each other.", n_compared, len(labels))
    return Checked(
        fit=fit,
        posterior=sample.posterior,
        sample=residuals,
        labels=labels,
        weights=sample.weights,
        is_projection=stored.is_projection,
    )


def _refit_findings(
    sample: CellSample, checked: Checked, request: CheckRequest, rng: np.random.Generator
) -> list[Finding]:
    stored = sample.stored
    if not request.refit:
        return refits.skipped("`refit=False`.")
    if stored.is_projection:
        return refits.skipped("the model was fitted to other cells: check the reference.")
    cells = sample.cells
    size = enough_cells(len(stored.fit.features), MOST_REFITTED_ENTRIES)
    if request.max_cells is None and not stored.fit.is_exact and size < len(cells):
        logger.info("Fitting again on %d cells.", size)
        cells = sample.choose(size, rng)
    return refits.refit_findings(checked, sample.data.observations.take(cells), stored.scores[cells], rng)


def _judge(sample: CellSample, checked: Checked, findings: list[Finding]) -> Judge | None:
    """Pose the latest stored test again, if there is one, and a fault to hold against it."""
    test = latest_test(sample.stored)
    if test is None or not any(finding.flagged for finding in findings):
        return None
    try:
        return read_retest(sample.stored, test, checked, sample.cells).judge
    except (KeyError, ValueError) as error:
        logger.warning("The stored test can't be run again, so no fault is held against it. %s", error)
        return None


def _obs_findings(sample: CellSample, checked: Checked, named: _NamedColumns) -> list[Finding]:
    """Run the checks that use `obs`, on the columns that were named or else on all that suit each."""
    available = obs_columns.all_columns(sample.stored)
    depths = obs_columns.depth_columns(available) if named.depth_key is None else named.depth_key
    not_numbers = [name for name, column in depths.items() if not is_number(column)]
    if not_numbers:
        raise ValueError(f"`depth_key` must name columns of numbers, and {listing(not_numbers)} isn't one.")
    others = {name: column for name, column in available.items() if name not in depths}
    variables = obs_columns.as_variables(others, sample.cells)
    return [
        *depth.depth(checked, obs_columns.as_numbers(depths, sample.cells)),
        *_unit_dependence(sample, checked, others, variables, named.obs_keys),
        *_invariance(sample, checked, variables.select_dtypes("category"), named.groupby),
    ]


def _unit_dependence(
    sample: CellSample,
    checked: Checked,
    in_obs: dict[str, pd.Series],
    available: pd.DataFrame,
    named: dict[str, pd.Series] | None,
) -> list[Finding]:
    if named is None:
        accounted_for = [*obs_columns.modelled(sample.stored), *columns_under_test(sample.stored)]
        table = available.drop(columns=accounted_for, errors="ignore")
        technical = {name for name in table if obs_columns.TECHNICAL.search(name)}
    else:
        table = obs_columns.required(named, sample.cells, "obs_keys")
        technical = set(named)
    codes = [name for name, column in (named or in_obs).items() if may_be_codes(column)]
    return columns.unit_dependence(checked, table, technical, codes)


def _invariance(
    sample: CellSample, checked: Checked, available: pd.DataFrame, named: dict[str, pd.Series] | None
) -> list[Finding]:
    stored = sample.stored
    if named is None:
        tested = columns_under_test(stored)
        names = [name for name, column in available.items() if name in tested or column.nunique() <= MOST_GROUPS]
        # The fit's donors are compared in any case.
        table = available[[name for name in names if name != stored.origin.donor_key]]
        wanted = [name for name in tested if name in table]
    else:
        table = obs_columns.required(named, sample.cells, "groupby")
        wanted = list(named)
    replicates = read_replicates(stored, donor_key=None, independent=False)
    donors = None if replicates.kind == "cell" else replicates.codes[sample.cells]
    return groups.group_findings(checked, table, wanted, donors)
