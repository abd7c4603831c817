"""One measured discrepancy, and the tables that findings make."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

CHECKS = (
    "dimension",
    "local_dependence",
    "identification",
    "distribution",
    "mean_variance",
    "depth",
    "invariance",
    "score_certainty",
    "unit_dependence",
)
MOST_OBSERVATIONS = 3
BLUNT = 1.25
"""A check has little power where chance reaches this multiple of the size that matters."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Larger values are worse. A flag needs a value above both `size` and `noise`. NaN wasn't measured."""

    check: str
    part: str
    statistic: str
    value: float = np.nan
    size: float = np.nan
    """The least value that matters."""
    noise: float = 0.0
    """What chance reaches about once in a hundred data sets, over all that the check looks at."""
    observation: str = ""
    """What was seen, or why nothing could be measured."""
    remedy: str = ""
    blind_spot: str = ""
    """What the check could not have seen, apart from what `noise` hides."""
    features: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    """The features at fault, the worst first."""
    factors: tuple[int, ...] = ()
    """The factors at fault."""
    column: pd.Series | None = None
    """What the model lacks, for each checked cell: numbers, or a categorical."""

    @property
    def threshold(self) -> float:
        return float(np.maximum(self.size, self.noise))

    @property
    def severity(self) -> float:
        """The value as a multiple of the threshold. What wasn't measured ranks last."""
        return float(np.nan_to_num(self.value / self.threshold, nan=-np.inf))

    @property
    def flagged(self) -> bool:
        return bool(self.value > self.threshold)

    @property
    def caveat(self) -> str:
        """Why a clean result says little, if it does."""
        if np.isnan(self.value):
            return f"Not checked: {self.observation}"
        if self.noise > BLUNT * self.size:
            return f"Little power: {self.statistic} must pass {self.noise:.2g} to show, where {self.size:.2g} matters."
        return self.blind_spot


class Verdict(NamedTuple):
    """What a check's faults do to the contrasts that were tested."""

    shift: float = np.nan
    """The largest change of any estimate, in standard errors."""
    text: str = ""


Judge: TypeAlias = Callable[[list[Finding]], Verdict]
"""Holds one check's flagged findings, the worst first, against a test."""


def largest_above(values: np.ndarray, limit: float, fewest: int = 1) -> np.ndarray:
    """Find the places of the values above a limit, the largest first, and at least of the `fewest` largest."""
    n_above = int((values > limit).sum())
    return np.argsort(-values, kind="stable")[: max(n_above, fewest)]


def by_part(findings: list[Finding]) -> pd.DataFrame:
    """Make a row for each finding."""
    rows = []
    for check in CHECKS:
        for finding in _worst_first(findings, check):
            rows.append({"check": check, "part": finding.part, **_row([finding]), "advice": _advice([finding])})
    return pd.DataFrame(rows)


def by_check(findings: list[Finding], judge: Judge | None) -> pd.DataFrame:
    """Make a row for each check, from its worst finding."""
    rows = []
    for check in CHECKS:
        ranked = _worst_first(findings, check)
        flagged = _flagged(ranked)
        verdict = judge(flagged) if judge and flagged else Verdict()
        advice = f"{_advice(ranked)} {verdict.text}".strip()
        rows.append({**_row(ranked), "contrast_shift": verdict.shift, "advice": advice})
    return pd.DataFrame(rows, index=pd.Index(CHECKS, name="check"))


def _worst_first(findings: list[Finding], check: str) -> list[Finding]:
    of_check = [finding for finding in findings if finding.check == check]
    return sorted(of_check, key=lambda finding: -finding.severity)


def _flagged(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.flagged]


def _caveats(findings: list[Finding]) -> list[str]:
    return [finding.caveat for finding in findings if finding.caveat]


def _row(ranked: list[Finding]) -> dict[str, object]:
    worst = ranked[0]
    return {
        "value": float(worst.value),
        "threshold": worst.threshold,
        "flagged": worst.flagged,
        "statistic": worst.statistic,
        "low_power": bool(_caveats(ranked)) and not _flagged(ranked),
    }


def _advice(ranked: list[Finding]) -> str:
    """Say what was found and its remedy, or else why a clean result says little."""
    flagged = _flagged(ranked)
    if not flagged:
        sentences = [] if np.isnan(ranked[0].value) else ["No fault found."]
        return " ".join(sentences + _caveats(ranked)[:1])

    shown = flagged[:MOST_OBSERVATIONS]
    sentences = [finding.observation for finding in shown]
    if len(flagged) > len(shown):
        sentences.append(f"The table of parts flags {len(flagged) - len(shown)} more.")
    distinct_remedies = dict.fromkeys(finding.remedy for finding in shown)
    return " ".join([*sentences, *distinct_remedies])
