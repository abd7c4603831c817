"""The tests of every factor, in every group, as tables."""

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


class Group(NamedTuple):
    """Some units, and their design with the hypotheses that they can test."""

    name: str | None
    units: np.ndarray
    design: UnitDesign
    spread: np.ndarray
    """Each factor's standard deviation within these units."""


@dataclass(frozen=True)
class FactorTests:
    """What is tested where. It can be run on several versions of the units' scores."""

    fit: FitResult
    groups: list[Group]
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
        """Refuse a design that can't be tested. A group that can't test a term is skipped instead."""
        planned, skipped = [], []
        design.take(usable).require_testable()
        for code, name in enumerate([None] if groups is None else groups.categories):
            units = usable if groups is None else usable & (groups.codes == code)
            own = design.take(units)
            obstacles = own.obstacles()
            skipped += [(name, term, reason) for term, reason in obstacles.items()]
            if testable := [hypothesis for hypothesis in own.hypotheses if hypothesis.name not in obstacles]:
                planned.append(Group(name, units, own.testing(testable), spread[code]))
        if not planned:
            raise ValueError("No group can be tested." + "".join(f" In {n!r}: {why}" for n, _, why in skipped[:1]))
        table = pd.DataFrame(skipped, columns=["group", "term", "reason"]).astype("category")
        if skipped:
            logger.warning("Some terms aren't tested in %s. %s", listing(table["group"].unique()), skipped[0][2])
        return cls(fit, planned, table, method)

    @property
    def names(self) -> list[str]:
        return self.fit.score_names

    def loadings(self, included: np.ndarray | None = None) -> np.ndarray:
        """Standardise the loadings of the factors and donor factors, (fitted features, D)."""
        loadings = self.fit.score_loadings
        return loadings * self._scale(included)[:, None]

    def run(
        self, scores: np.ndarray, offsets: np.ndarray | None, included: np.ndarray | None = None
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Test the units' scores, factor by factor and over all factors."""
        offsets = None if offsets is None else offsets * self._scale(included)
        loadings = self.loadings(included)
        parts = [self._run_group(group, scores[group.units], offsets, loadings) for group in self.groups]
        table, overall = (with_qvalues(pd.concat(own, ignore_index=True)) for own in zip(*parts, strict=True))
        if len(untested := table.loc[table["pvalue"].isna(), "factor"].unique()):
            logger.warning("%s: too few donors have the features that determine the score.", listing(untested))
        return table, overall

    def _scale(self, included: np.ndarray | None) -> np.ndarray:
        return (1 if included is None else included) / np.sqrt(self.fit.total_variance)

    def _run_group(
        self, group: Group, scores: np.ndarray, offsets: np.ndarray | None, loadings: np.ndarray
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        design, shape = group.design, (-1, len(self.names))
        table = compare(design, pd.DataFrame(scores, columns=self.names), self.method)
        table = table.rename(columns={"response": "factor"})
        estimates = table["estimate"].to_numpy().reshape(shape)
        spread = np.pad(group.spread, (0, shape[1] - len(group.spread)), constant_values=np.nan)
        table["estimate_within"] = (estimates / spread).ravel()
        table["share"] = factor_shares(estimates, loadings).ravel()
        tested = table["pvalue"].notna().to_numpy().reshape(shape).any(axis=0)
        overall = compare_all(design, self._decorrelated(scores, tested), self.method)
        overall["offset_share"] = (
            np.nan if offsets is None else offset_shares(design, offsets[group.units], estimates, loadings)
        )
        kinds = {hypothesis.name: design.kind(hypothesis) for hypothesis in design.hypotheses}
        for own in (table, overall):
            own["design"] = own["term"].map(kinds)
            if group.name is not None:
                own.insert(0, "group", group.name)
        return table, overall

    def _decorrelated(self, scores: np.ndarray, tested: np.ndarray) -> np.ndarray:
        """Put the tested factors on axes that are independent among cells, so that oblique rotations agree too."""
        n_factors, covariance = self.fit.structure.n_factors, np.eye(len(tested))
        covariance[:n_factors, :n_factors] = self.fit.parameters.cell_covariance[:n_factors, :n_factors]
        return scores[:, tested] @ np.linalg.pinv(linalg.root(covariance[np.ix_(tested, tested)]))
