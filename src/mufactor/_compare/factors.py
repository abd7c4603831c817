"""The tests of every factor, in every group, as tables. The D scores are the factors', then the donor factors'."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._fit.result import FitResult
from .._util import linalg
from .._util.messages import listing, logger
from .design import UnitDesign
from .hypothesis_tests import Method, compare, compare_all, with_qvalues
from .shares import factor_shares, offset_shares


class TestedGroup(NamedTuple):
    """Some units, and their design with the hypotheses that they can test."""

    name: str | None
    members: np.ndarray
    """Which of all units it has."""
    design: UnitDesign
    spread: np.ndarray
    """Each factor's standard deviation within these units."""


class SkippedTerm(NamedTuple):
    """A hypothesis that one group can't test."""

    group: str | None
    term: str
    reason: str


@dataclass(frozen=True)
class FactorTests:
    """What is tested where. It can be run on several versions of the units' scores."""

    fit: FitResult
    groups: list[TestedGroup]
    skipped: pd.DataFrame
    method: Method

    @classmethod
    def plan(
        cls,
        fit: FitResult,
        design: UnitDesign,
        usable: np.ndarray,
        groups: pd.Categorical | None,
        spread: np.ndarray,
        method: Method,
    ) -> FactorTests:
        """Refuse a design that can't be tested. A group that can't test a term is skipped instead.

        `usable` and `groups` are (units,), and `spread` is (groups, factors).
        """
        design.take(usable).require_testable()
        planned = []
        skipped = []
        names = [None] if groups is None else groups.categories
        for code, name in enumerate(names):
            members = usable if groups is None else usable & (groups.codes == code)
            group_design = design.take(members)
            obstacles = group_design.obstacles()
            for term, reason in obstacles.items():
                skipped.append(SkippedTerm(name, term, reason))
            testable = [hypothesis for hypothesis in design.hypotheses if hypothesis.name not in obstacles]
            if testable:
                planned.append(TestedGroup(name, members, group_design.testing(testable), spread[code]))

        if not planned:
            example = f" In {skipped[0].group!r}: {skipped[0].reason}" if skipped else ""
            raise ValueError(f"No group can be tested.{example}")
        table = pd.DataFrame(skipped, columns=list(SkippedTerm._fields)).astype("category")
        if skipped:
            logger.warning("Some terms aren't tested in %s. %s", listing(table["group"].unique()), skipped[0].reason)
        return cls(fit, planned, table, method)

    @property
    def names(self) -> list[str]:
        return self.fit.score_names

    def loadings(self, included: np.ndarray | None = None) -> np.ndarray:
        """Standardise the loadings of the factors and donor factors, (fitted features, D)."""
        return self.fit.score_loadings * self._scale(included)[:, None]

    def run(
        self, scores: np.ndarray, offsets: np.ndarray | None, included: np.ndarray | None = None
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Test the units' `scores`, (units, D), factor by factor and over all factors.

        `offsets` is (units, fitted features), and `included` says which features the scores are made of.
        """
        if offsets is not None:
            offsets = offsets * self._scale(included)
        loadings = self.loadings(included)
        by_factor_tables = []
        overall_tables = []
        for group in self.groups:
            by_factor, overall = self._run_group(group, scores, offsets, loadings)
            by_factor_tables.append(by_factor)
            overall_tables.append(overall)
        by_factor = with_qvalues(pd.concat(by_factor_tables, ignore_index=True))
        overall = with_qvalues(pd.concat(overall_tables, ignore_index=True))

        untested = by_factor.loc[by_factor["pvalue"].isna(), "factor"].unique()
        if len(untested):
            logger.warning("%s: too few donors have the features that determine the score.", listing(untested))
        return by_factor, overall

    def _scale(self, included: np.ndarray | None) -> np.ndarray:
        """Find what standardises each feature, or zero for one that isn't included."""
        scale = 1 / np.sqrt(self.fit.total_variance)
        return scale if included is None else np.where(included, scale, 0)

    def _run_group(
        self, group: TestedGroup, scores: np.ndarray, offsets: np.ndarray | None, loadings: np.ndarray
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        design = group.design
        scores = scores[group.members]
        shape = (len(design.hypotheses), len(self.names))

        by_factor = compare(design, pd.DataFrame(scores, columns=self.names), self.method)
        by_factor = by_factor.rename(columns={"response": "factor"})
        estimates = by_factor["estimate"].to_numpy().reshape(shape)
        # Donor factors don't vary within units.
        spread = np.full(len(self.names), np.nan)
        spread[: len(group.spread)] = group.spread
        by_factor["estimate_within"] = (estimates / spread).ravel()
        by_factor["share"] = factor_shares(estimates, loadings).ravel()

        is_tested = by_factor["pvalue"].notna().to_numpy().reshape(shape).any(axis=0)
        overall = compare_all(design, self._decorrelated(scores, is_tested), self.method)
        if offsets is None:
            overall["offset_share"] = np.nan
        else:
            overall["offset_share"] = offset_shares(design, offsets[group.members], estimates, loadings)

        kinds = design.kinds()
        for table in (by_factor, overall):
            table["design"] = table["term"].map(kinds)
            if group.name is not None:
                table.insert(0, "group", group.name)
        return by_factor, overall

    def _decorrelated(self, scores: np.ndarray, is_tested: np.ndarray) -> np.ndarray:
        """Put the tested factors on axes that are independent among cells, so that oblique rotations agree too."""
        n_factors = self.fit.n_factors
        covariance = np.eye(len(self.names))
        covariance[:n_factors, :n_factors] = self.fit.factor_covariance
        root = linalg.root(covariance[np.ix_(is_tested, is_tested)])
        return scores[:, is_tested] @ np.linalg.pinv(root)
