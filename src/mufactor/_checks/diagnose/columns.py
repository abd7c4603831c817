"""`unit_dependence`: structure by batch, plate or any other column that the model lacks."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import pandas as pd

from ..._util.formula import quoted
from ..._util.grouping import constant_within
from ..._util.labels import is_number
from ..residual_structure import FALSE_ALARMS
from . import explained
from .checked import Checked, within
from .finding import Finding

CHECK = "unit_dependence"
LARGE_SHARE_OF_RESIDUALS = 0.01
LARGE_SHARE_OF_SCORES = 0.5
LARGE_SHARE_OF_OFFSETS = 0.1


def unit_dependence(
    checked: Checked, columns: pd.DataFrame, technical: Collection[str], codes: Collection[str]
) -> list[Finding]:
    """Test each column at the level where it varies: among cells, samples or donors.

    `codes` names the columns of labels that were numbers, and so may be amounts after all.
    """
    n_tests = columns.shape[1] * len(checked.modalities)
    level = FALSE_ALARMS / max(n_tests, 1)
    findings = []
    for name, column in columns.items():
        findings += _of_column(checked, column, name in technical, name in codes, level)
    if findings:
        return findings
    unchecked = Finding(
        check=CHECK,
        part="residuals",
        statistic="a column's share of the residuals",
        observation="`obs` has no column that the model lacks. Name any in `obs_keys`.",
    )
    return [unchecked]


def _of_column(checked: Checked, column: pd.Series, is_technical: bool, is_code: bool, level: float) -> list[Finding]:
    hierarchy = checked.problem.hierarchy
    known = column.notna().to_numpy()
    values = pd.factorize(column)[0][known, None]
    if not constant_within(hierarchy.sample_of_cell[known], values, hierarchy.n_samples)[0]:
        return _about(column, _among_cells(checked, _ranked(column), is_technical, level))
    is_constant_in_donors = constant_within(hierarchy.donor_of_cell[known], values, hierarchy.n_donors)[0]
    of_donors = bool(is_constant_in_donors and hierarchy.has_donors)

    readings = [(column, _term(column))]
    if is_code and column.nunique() > 2:
        # A level for each of the donors' ages would leave nothing to test a trend against.
        readings.append((column.astype(float), f"I({quoted(str(column.name))})"))
    findings = []
    for reading, term in readings:
        findings += _about(reading, _among_units(checked, _ranked(reading), term, of_donors, level / len(readings)))
    worst_of_part = {finding.part: finding for finding in sorted(findings, key=lambda finding: finding.severity)}
    return list(worst_of_part.values())


def _ranked(column: pd.Series) -> pd.Series:
    """Keep a few extreme numbers from deciding the result."""
    return column.rank(pct=True) if is_number(column) else column


def _about(column: pd.Series, findings: Iterator[Finding]) -> list[Finding]:
    return [replace(finding, column=column.rename(repr(column.name))) for finding in findings]


def _among_cells(checked: Checked, column: pd.Series, is_technical: bool, level: float) -> Iterator[Finding]:
    name = str(column.name)
    remedy = _remedy_among_cells(checked, column)
    for share in explained.of_residuals(checked, column, level):
        place = f"residuals{within(share.modality)}"
        worst = checked.feature_listing(share.features)
        yield Finding(
            check=CHECK,
            part=f"{name}: {place}",
            statistic=f"the share of {name!r} in the {place}",
            value=share.value,
            size=LARGE_SHARE_OF_RESIDUALS,
            noise=share.noise,
            observation=f"{name!r} explains {share.value:.1%} of the {place}, most of all in {worst}.",
            remedy=remedy,
        )

    # A factor can take a batch up, and then the residuals show nothing.
    tracking = explained.of_scores(checked, column) if is_technical else None
    if tracking is not None:
        factor = checked.fit.factor_names[tracking.each.argmax()]
        yield Finding(
            check=CHECK,
            part=f"{name}: scores",
            statistic=f"the share of {name!r} in a direction of the scores",
            value=tracking.together,
            size=LARGE_SHARE_OF_SCORES,
            noise=tracking.noise,
            observation=f"The factors track {name!r} (R² = {tracking.together:.2f}), most of all {factor!r}.",
            remedy=remedy,
        )


def _remedy_among_cells(checked: Checked, column: pd.Series) -> str:
    name = str(column.name)
    hierarchy = checked.problem.hierarchy
    remedy = f'If {name!r} is technical, add `covariates="~ {_term(column)}"`.'
    if not is_number(column) and not hierarchy.has_samples:
        unit = "sample" if hierarchy.has_donors else "donor"
        remedy += f" If it marks {unit}s, use `{unit}_key={name!r}`."
    return f"{remedy} If it is biology, such as cell type, raise `n_factors`."


def _among_units(checked: Checked, column: pd.Series, term: str, of_donors: bool, level: float) -> Iterator[Finding]:
    name = str(column.name)
    unit = "donor" if of_donors else "sample"
    remedy = (
        f'If {name!r} is technical, add `covariates="~ {term}"`, or put it in the formula of '
        "`mf.tl.associate`. If it is a condition under study, this is its effect beside the factors."
    )
    for share in explained.of_offsets(checked, column, of_donors, level):
        place = f"{unit} offsets{within(share.modality)}"
        worst = checked.feature_listing(share.features)
        yield Finding(
            check=CHECK,
            part=f"{name}: {place}",
            statistic=f"the share of {name!r} in the {place}",
            value=share.value,
            size=LARGE_SHARE_OF_OFFSETS,
            noise=share.noise,
            observation=f"{name!r} explains {share.value:.0%} of the {place}, most of all in {worst}.",
            remedy=remedy,
        )


def _term(column: pd.Series) -> str:
    """Write a column as a formula's term. Numbers that stand for labels need `C`."""
    name = quoted(str(column.name))
    has_codes = not is_number(column) and column.cat.categories.str.fullmatch(r"-?\d+").all()
    return f"C({name})" if has_codes else name
