"""Whether a fault moves a tested contrast: the test is run again on the checked cells, with the fault taken out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ..._compare.design import UnitDesign
from ..._compare.hypothesis_tests import Method, compare
from ..._compare.unit_scores import Evidence, UnitScores
from ..._compare.units import Units
from ..._posterior.unshrunk import Projections, unshrunk_projections
from ..._util.grouping import mean_by
from ..._util.messages import listing
from .checked import Checked
from .explained import is_labels
from .finding import Finding

LARGE_SHIFT = 1.0


@dataclass
class Retest:
    """`units.of_cell` covers the checked cells. `groups` has a code for each unit, and -1 for none."""

    checked: Checked
    units: Units
    groups: np.ndarray
    design: UnitDesign
    significant: set[str]
    """The factors with a significant contrast."""

    def judge(self, flagged: list[Finding]) -> tuple[float, str]:
        """Find the largest shift of any contrast, in standard errors, and word it."""
        features = pd.unique(np.concatenate([finding.features for finding in flagged]))
        columns = [finding.column for finding in flagged if finding.column is not None]
        if columns and self._marks_replicates(columns[0]):
            return 0.0, f"The test already compares donors, each with its own levels of {columns[0].name}."
        if columns:
            how, table = f"Adjusting for {columns[0].name}", self._adjusted(columns[0])
        elif len(features):
            included = self._without(features)
            how, table = (
                f"Leaving out the {(~included).sum()} worst features",
                self._test(self._project(included), included),
            )
        else:
            names = {self.checked.factor_names[k] for finding in flagged for k in finding.factors}
            if affected := sorted(names & self.significant):
                return np.nan, f"The significant contrasts of {listing(affected)} rest on such a factor."
            return np.nan, "No significant contrast rests on such a factor." * bool(names)
        return self._compared(how, table)

    def _marks_replicates(self, column: pd.Series) -> bool:
        donors = pd.Series(self.units.donor[self.units.of_cell])
        return is_labels(column) and bool((donors.groupby(column.array, observed=True).nunique() == 1).all())

    def _compared(self, how: str, table: pd.DataFrame) -> tuple[float, str]:
        before = self._baseline
        shifts = ((table["estimate"] - before["estimate"]).abs() / before["se"])[before["se"] > 0]
        if shifts.isna().all():
            return (np.inf, f"{how} leaves no way to estimate the tested contrasts.") if len(shifts) else (np.nan, "")
        shift, row = float(shifts.max()), before.loc[shifts.idxmax()]
        verdict = f"{how} moves no tested contrast by more than {shift:.1f} standard errors."
        if shift > LARGE_SHIFT:
            verdict = f"{how} moves {row['term']} on {row['response']!r} by {shift:.1f} standard errors."
        if len(lost := before.loc[shifts.index[shifts.isna()], "response"].unique()):
            verdict += f" It leaves too little to test {listing(lost, 4)}."
        return shift, verdict

    @cached_property
    def _projections(self) -> Projections:
        return self._project(None)

    @cached_property
    def _baseline(self) -> pd.DataFrame:
        return self._test(self._projections)

    def _project(self, included: np.ndarray | None) -> Projections:
        return unshrunk_projections(self.checked.posterior, self.checked.fit.structure, included)

    def _without(self, features: np.ndarray) -> np.ndarray:
        """Leave out the first of these features, up to half of each modality."""
        owner, included = self.checked.problem.modality_of_feature, np.ones(self.checked.problem.n_features, bool)
        for index, size in enumerate(np.bincount(owner)):
            included[features[owner[features] == index][: max(size // 2, 1)]] = False
        return included

    def _adjusted(self, column: pd.Series) -> pd.DataFrame:
        """Take a column's effect from the variation within units, or where it has none, from the test's design."""
        unit, n_units, projections = self.units.of_cell, len(self.units), self._projections
        values = pd.get_dummies(column.to_frame(), dtype=float)
        values = (values - values.mean()).fillna(0).to_numpy()
        means = mean_by(unit, values, n_units)
        if np.allclose(values, means[unit]):
            padded = [
                own._replace(weights=np.pad(own.weights, ((0, 0), (0, means.shape[1]))))
                for own in self.design.hypotheses
            ]
            design = replace(self.design, matrix=np.hstack([self.design.matrix, means]), hypotheses=padded)
            return self._test(projections, design=design)
        adjusted = projections.values.copy()
        for index, cells in enumerate(self.checked.problem.observed.T):
            own = values[cells] - mean_by(unit[cells], values[cells], n_units)[unit[cells]]
            slopes = np.linalg.pinv(own.T @ own, 1e-10, hermitian=True) @ (own.T @ adjusted[cells, index])
            adjusted[cells, index] -= values[cells] @ slopes
        return self._test(projections._replace(values=adjusted))

    def _test(
        self, projections: Projections, included: np.ndarray | None = None, design: UnitDesign | None = None
    ) -> pd.DataFrame:
        fit, peers = self.checked.fit, self.units.donor * (self.groups.max() + 2) + self.groups + 1
        values = UnitScores(
            projections, self.checked.problem.observed, self.units, peers, Evidence.of(fit, included)
        ).values()
        scores = pd.DataFrame(values, columns=fit.score_names)
        members = (self.groups == group for group in np.unique(self.groups[self.groups >= 0]))
        tables = (compare((design or self.design).take(own), scores[own], Method.of("t")) for own in members)
        return pd.concat(tables, ignore_index=True)
