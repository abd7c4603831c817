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
from ..._util.grouping import cross, mean_by
from ..._util.labels import is_number
from ..._util.messages import listing
from .checked import Checked
from .finding import Finding, Verdict

LARGE_SHIFT = 1.0
"""In standard errors."""


@dataclass
class Retest:
    """A stored test, posed on the checked cells."""

    checked: Checked
    units: Units
    """All of the test's units, with `of_cell` for only the checked cells."""
    groups: np.ndarray
    """Each unit's group, or -1 for none, (units,)."""
    usable: np.ndarray
    """The units that had enough cells for the test, (units,)."""
    included: np.ndarray
    """The fitted features that the test didn't exclude, (p,)."""
    design: UnitDesign
    significant: set[str]
    """The factors with a significant contrast."""

    def judge(self, flagged: list[Finding]) -> Verdict:
        """Hold the worst column at fault against the test, or else the features, or else the factors."""
        for finding in flagged:
            if finding.column is not None:
                return self._judge_column(finding.column)
        features = pd.unique(np.concatenate([finding.features for finding in flagged]))
        if len(features):
            return self._judge_features(features)
        return self._judge_factors(flagged)

    def _judge_column(self, column: pd.Series) -> Verdict:
        if self._marks_replicates(column):
            return Verdict(0.0, f"The test already compares donors, each with its own levels of {column.name}.")
        return self._verdict(f"Adjusting for {column.name}", self._test_adjusted(column))

    def _judge_features(self, features: np.ndarray) -> Verdict:
        included = self._without(features)
        n_left_out = self.included.sum() - included.sum()
        if n_left_out == 0:
            return Verdict(0.0, "The test already leaves out the features at fault.")
        table = self._test(self._project(included), included, self.design)
        return self._verdict(f"Leaving out the {n_left_out} worst features", table)

    def _judge_factors(self, flagged: list[Finding]) -> Verdict:
        names: set[str] = set()
        for finding in flagged:
            names.update(self.checked.fit.factor_names[factor] for factor in finding.factors)
        if not names:
            return Verdict()
        affected = sorted(names & self.significant)
        if affected:
            return Verdict(text=f"The significant contrasts of {listing(affected)} rest on such a factor.")
        return Verdict(text="No significant contrast rests on such a factor.")

    def _marks_replicates(self, column: pd.Series) -> bool:
        """Say whether each level of a column belongs to one donor."""
        if is_number(column):
            return False
        donors = pd.Series(self.units.donor[self.units.of_cell])
        donors_per_level = donors.groupby(column.array, observed=True).nunique()
        return bool((donors_per_level == 1).all())

    def _verdict(self, change: str, after: pd.DataFrame) -> Verdict:
        """Compare the test's table after a `change` with the one before, row by row."""
        before = self._baseline
        shifts = (after["estimate"] - before["estimate"]).abs() / before["se"]
        shifts = shifts[before["se"] > 0]
        if shifts.empty:
            return Verdict()
        if shifts.isna().all():
            return Verdict(np.inf, f"{change} leaves no way to estimate the tested contrasts.")

        shift = float(shifts.max())
        if shift > LARGE_SHIFT:
            moved = before.loc[shifts.idxmax()]
            text = f"{change} moves {moved['term']} on {moved['response']!r} by {shift:.1f} standard errors."
        else:
            text = f"{change} moves no tested contrast by more than {shift:.1f} standard errors."
        lost = before.loc[shifts.index[shifts.isna()], "response"].unique()
        if len(lost):
            text += f" It leaves too little to test {listing(lost, 4)}."
        return Verdict(shift, text)

    @cached_property
    def _projections(self) -> Projections:
        return self._project(self.included)

    @cached_property
    def _baseline(self) -> pd.DataFrame:
        return self._test(self._projections, self.included, self.design)

    def _project(self, included: np.ndarray) -> Projections:
        return unshrunk_projections(self.checked.posterior, self.checked.fit.structure, included)

    def _without(self, features: np.ndarray) -> np.ndarray:
        """Also leave out the first of these features, up to half of what the test has of each modality, (p,)."""
        modality_of_feature = self.checked.problem.modality_of_feature
        features = features[self.included[features]]
        included = self.included.copy()
        for index, n_tested in enumerate(np.bincount(modality_of_feature[self.included])):
            faulty = features[modality_of_feature[features] == index]
            included[faulty[: max(n_tested // 2, 1)]] = False
        return included

    def _test_adjusted(self, column: pd.Series) -> pd.DataFrame:
        """Take a column's effect from the variation within units, or where it has none, from the test's design."""
        encoded = pd.get_dummies(column.to_frame(), dtype=float)
        values = (encoded - encoded.mean()).fillna(0).to_numpy()
        means = mean_by(self.units.of_cell, values, len(self.units))
        if np.allclose(values, means[self.units.of_cell]):
            return self._test(self._projections, self.included, _with_columns(self.design, means))
        return self._test(self._regressed_out(values), self.included, self.design)

    def _regressed_out(self, values: np.ndarray) -> Projections:
        """Subtract the effect of some columns, (n, columns), with slopes from within the units."""
        adjusted = self._projections.values.copy()
        for index, cells in enumerate(self.checked.problem.observed.T):
            unit = self.units.of_cell[cells]
            centred = values[cells] - mean_by(unit, values[cells], len(self.units))[unit]
            inverse = np.linalg.pinv(centred.T @ centred, 1e-10, hermitian=True)
            slopes = inverse @ (centred.T @ adjusted[cells, index])
            adjusted[cells, index] -= values[cells] @ slopes
        return self._projections._replace(values=adjusted)

    def _test(self, projections: Projections, included: np.ndarray, design: UnitDesign) -> pd.DataFrame:
        """Make a row for each group, contrast and factor. `projections` are made of the `included` features."""
        fit = self.checked.fit
        peers = cross(self.units.donor, self.groups).of_row
        evidence = Evidence.of(fit, included)
        unit_scores = UnitScores(projections, self.checked.problem.observed, self.units, peers, evidence)
        scores = pd.DataFrame(unit_scores.values(), columns=fit.score_names)
        tables = []
        for group in np.unique(self.groups[self.usable & (self.groups >= 0)]):
            members = self.usable & (self.groups == group)
            # Only estimates and standard errors are needed, and permutations change neither.
            tables.append(compare(design.take(members), scores[members], Method.of("t")))
        return pd.concat(tables, ignore_index=True)


def _with_columns(design: UnitDesign, columns: np.ndarray) -> UnitDesign:
    """Add columns, (units, columns), that are adjusted for and not tested."""
    hypotheses = []
    for hypothesis in design.hypotheses:
        weights = np.pad(hypothesis.weights, ((0, 0), (0, columns.shape[1])))
        hypotheses.append(hypothesis._replace(weights=weights))
    return replace(design, matrix=np.hstack([design.matrix, columns]), hypotheses=hypotheses)
