"""`unit_dependence`: structure by batch, plate or any other column that the model lacks."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import pandas as pd

from ..._util.grouping import constant_within
from ..residual_structure import FALSE_ALARMS
from . import explained
from .checked import Checked, quoted, within
from .finding import Finding

CHECK = "unit_dependence"
OF_RESIDUALS, OF_SCORES, OF_OFFSETS = 0.01, 0.5, 0.1


def unit_dependence(checked: Checked, columns: pd.DataFrame, technical: Collection[str]) -> list[Finding]:
    """Test each column at the level where it varies: among cells, samples or donors."""
    hierarchy, findings = checked.problem.hierarchy, []
    level = FALSE_ALARMS / max(columns.shape[1] * len(checked.modalities), 1)
    for name, column in columns.items():
        known = column.notna().to_numpy()
        codes = pd.factorize(column)[0][known, None]
        tested = column if explained.is_labels(column) else column.rank(pct=True)
        if constant_within(hierarchy.sample_of_cell[known], codes, hierarchy.n_samples)[0]:
            of_donors = constant_within(hierarchy.donor_of_cell[known], codes, hierarchy.n_donors)[0]
            own = _among_units(checked, tested, bool(of_donors and hierarchy.has_donors), level)
        else:
            own = _among_cells(checked, tested, name in technical, level)
        findings += [replace(finding, column=column.rename(repr(name))) for finding in own]
    reason = "`obs` has no column that the model lacks. Name any in `obs_keys`."
    return findings or [Finding(CHECK, "residuals", "a column's share of the residuals", observation=reason)]


def _among_cells(checked: Checked, column: pd.Series, is_technical: bool, level: float) -> Iterator[Finding]:
    name, remedy = str(column.name), _remedy(checked, column)
    for modality, value, noise, features in explained.of_residuals(checked, column, level):
        place = f"residuals{within(modality)}"
        seen = f"{name!r} explains {value:.1%} of the {place}, most of all in {checked.names(features)}."
        statistic = f"the share of {name!r} in the {place}"
        yield Finding(CHECK, f"{name}: {place}", statistic, value, OF_RESIDUALS, noise, seen, remedy)
    # A factor can take a batch up, and then the residuals show nothing.
    if is_technical and (tracking := explained.of_scores(checked, column)) is not None:
        each, together, _, noise = tracking
        seen = f"The factors track {name!r} (R² = {together:.2f}), most of all {checked.factor_names[each.argmax()]!r}."
        statistic = f"the share of {name!r} in a direction of the scores"
        yield Finding(CHECK, f"{name}: scores", statistic, together, OF_SCORES, noise, seen, remedy)


def _remedy(checked: Checked, column: pd.Series) -> str:
    name, hierarchy = str(column.name), checked.problem.hierarchy
    remedy = f'If {name!r} is technical, add `covariates="~ {_term(column)}"`.'
    if explained.is_labels(column) and not hierarchy.has_samples:
        unit = "sample" if hierarchy.has_donors else "donor"
        remedy += f" If it marks {unit}s, use `{unit}_key={name!r}`."
    return f"{remedy} If it is biology, such as cell type, raise `n_factors`."


def _term(column: pd.Series) -> str:
    """Write a column as a formula's term. Numbers that stand for labels need `C`."""
    name = quoted(str(column.name))
    is_numbered = explained.is_labels(column) and column.cat.categories.str.fullmatch(r"-?\d+").all()
    return f"C({name})" if is_numbered else name


def _among_units(checked: Checked, column: pd.Series, of_donors: bool, level: float) -> Iterator[Finding]:
    name = str(column.name)
    remedy = (
        f'If {name!r} is technical, add `covariates="~ {_term(column)}"`, or put it in the formula of '
        "`mf.tl.associate`. If it is a condition under study, this is its effect beside the factors."
    )
    for modality, value, noise, features in explained.of_offsets(checked, column, of_donors, level):
        place = f"{'donor' if of_donors else 'sample'} offsets{within(modality)}"
        seen = f"{name!r} explains {value:.0%} of the {place}, most of all in {checked.names(features)}."
        statistic = f"the share of {name!r} in the {place}"
        yield Finding(CHECK, f"{name}: {place}", statistic, value, OF_OFFSETS, noise, seen, remedy)
