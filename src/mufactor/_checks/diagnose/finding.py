"""One measured discrepancy, and the tables that findings make."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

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


@dataclass(frozen=True)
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
    """The features at fault."""
    factors: tuple[int, ...] = ()
    """The factors at fault."""
    column: pd.Series | None = None
    """What the model lacks, for each checked cell: numbers, or a categorical."""

    @property
    def threshold(self) -> float:
        return float(np.maximum(self.size, self.noise))

    @property
    def severity(self) -> float:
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


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.severity)


def by_part(findings: list[Finding]) -> pd.DataFrame:
    """Make a row for each finding."""
    rows = [
        {"check": own.check, "part": own.part, **_row([own])}
        for check in CHECKS
        for own in worst_first(finding for finding in findings if finding.check == check)
    ]
    return pd.DataFrame(rows)


def by_check(findings: list[Finding], judge: Callable[[list[Finding]], tuple[float, str]] | None) -> pd.DataFrame:
    """Make a row for each check. `judge` says how far flagged findings move a tested contrast."""
    rows = []
    for check in CHECKS:
        own = worst_first(finding for finding in findings if finding.check == check)
        row, flagged = _row(own), [finding for finding in own if finding.flagged]
        shift, verdict = judge(flagged) if judge and flagged else (np.nan, "")
        advice = f"{row.pop('advice')} {verdict}".strip()
        rows.append(row | {"contrast_shift": shift, "advice": advice})
    return pd.DataFrame(rows, index=pd.Index(CHECKS, name="check"))


def _row(findings: list[Finding]) -> dict[str, object]:
    worst, flagged = findings[0], [finding for finding in findings if finding.flagged]
    caveats = [finding.caveat for finding in findings if finding.caveat and not flagged]
    sentences = caveats[:1] if np.isnan(worst.value) else ["No fault found.", *caveats[:1]]
    if flagged:
        shown, n_more = flagged[:MOST_OBSERVATIONS], len(flagged) - MOST_OBSERVATIONS
        sentences = [finding.observation for finding in shown]
        sentences += [f"The table of parts flags {n_more} more."] * (n_more > 0)
        sentences += dict.fromkeys(finding.remedy for finding in shown)
    return {
        "value": float(worst.value),
        "threshold": worst.threshold,
        "flagged": worst.flagged,
        "statistic": worst.statistic,
        "low_power": bool(caveats),
        "advice": " ".join(sentences),
    }
