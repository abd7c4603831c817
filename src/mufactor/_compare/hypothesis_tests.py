"""Test a design's hypotheses on responses that have one value for each unit, whatever those measure.

The steps are `Units.of`, `UnitDesign.build` on a row for each unit, its `require_testable`, `compare` and
`with_qvalues`.
"""

from __future__ import annotations

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.utils import check_scalar

from .._util.messages import unknown
from .design import Hypothesis, UnitDesign
from .permutation import permutation_test
from .regression import UnitModel

METHODS = ("t", "permutation")
_ESTIMATES = ["estimate", "se", "df", "statistic", "pvalue", "ci_low", "ci_high", "n_donors", "df_num"]


class Method(NamedTuple):
    """How p-values are found. Intervals always come from Student's t."""

    permutes: bool
    n_permutations: int
    seed: int

    @classmethod
    def of(cls, name: str, n_permutations: int = 9999, rng: int | np.random.Generator | None = 0) -> Method:
        if name not in METHODS:
            raise ValueError(unknown("method", name, METHODS))
        check_scalar(n_permutations, "n_permutations", Integral, min_val=1)
        return cls(name == "permutation", n_permutations, int(np.random.default_rng(rng).integers(2**32)))


def compare(design: UnitDesign, responses: pd.DataFrame, method: Method) -> pd.DataFrame:
    """Make a row for each hypothesis and response, with the columns `response`, `term` and the test's.

    A unit is left out where its response is NaN. A row is NaN where the remaining units can't test it.
    The statistic is t, or F for a joint test, which has no estimate.
    """
    rows = [_rows(design, responses[[name]].to_numpy(dtype=float), method, jointly=False) for name in responses]
    named = [
        {"response": name, **own[index]}
        for index in range(len(design.hypotheses))
        for name, own in zip(responses, rows, strict=True)
    ]
    return pd.DataFrame(named, columns=["response", "term", *_ESTIMATES, *["min_pvalue"] * method.permutes])


def compare_all(design: UnitDesign, responses: np.ndarray, method: Method) -> pd.DataFrame:
    """Make a row for each hypothesis, with one F test over all responses that no rotation of them changes."""
    columns = ["term", "statistic", "df_num", "df", "pvalue", *["min_pvalue"] * method.permutes, "n_donors"]
    return pd.DataFrame(_rows(design, responses, method, jointly=True), columns=columns)


def with_qvalues(table: pd.DataFrame) -> pd.DataFrame:
    """Add Benjamini and Hochberg's `qvalue`, over all rows of each term."""
    tested = table.dropna(subset="pvalue")
    qvalues = tested.groupby("term", sort=False)["pvalue"].transform(stats.false_discovery_control)
    table = table.copy()
    table.insert(list(table).index("pvalue") + 1, "qvalue", qvalues.astype(float))
    return table


def _rows(design: UnitDesign, values: np.ndarray, method: Method, jointly: bool) -> list[dict[str, Any]]:
    known = np.isfinite(values).all(axis=1)
    design, values = (design, values) if known.all() else (design.take(known), values[known])
    rows = [{"term": own.name, "n_donors": len(np.unique(design.donor))} for own in design.hypotheses]
    if not values.size or not np.ptp(values, axis=0).any():
        return rows
    model = UnitModel.fit(design.matrix, design.donor, values)
    for row, hypothesis in zip(rows, design.hypotheses, strict=True):
        if model.is_estimable(hypothesis.weights) and model.is_replicated(hypothesis.weights):
            row |= _parametric(model, hypothesis, values, jointly)
            if method.permutes:
                options = {"n_permutations": method.n_permutations, "seed": method.seed}
                row["pvalue"], row["min_pvalue"] = permutation_test(
                    model, hypothesis.weights, values, between=design.is_between_donors(hypothesis), **options
                )
    return rows


def _parametric(model: UnitModel, hypothesis: Hypothesis, values: np.ndarray, jointly: bool) -> dict[str, float]:
    if jointly or len(hypothesis.weights) > 1:
        test = model.joint(hypothesis.weights, values)
        return test._asdict() | {"pvalue": test.pvalue}
    (estimate,), (se,), df = model.contrast(hypothesis.weights, values)
    statistic, margin = estimate / se if se > 0 else np.nan, se * stats.t.ppf(0.975, df)
    test_of_one = {"df": df, "df_num": 1.0, "statistic": statistic, "pvalue": 2 * stats.t.sf(abs(statistic), df)}
    return {"estimate": estimate, "se": se, "ci_low": estimate - margin, "ci_high": estimate + margin} | test_of_one
