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
from .design import UnitDesign
from .permutation import permutation_test
from .regression import UnitModel

METHODS = ("t", "permutation")
CONFIDENCE = 0.95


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
        seed = int(np.random.default_rng(rng).integers(2**32))
        return cls(permutes=name == "permutation", n_permutations=n_permutations, seed=seed)

    @property
    def extra_columns(self) -> list[str]:
        return ["min_pvalue"] if self.permutes else []


def compare(design: UnitDesign, responses: pd.DataFrame, method: Method) -> pd.DataFrame:
    """Make a row for each hypothesis and response, with the columns `response`, `term` and the test's.

    `responses` has a row for each unit, which is left out where it is NaN. A row of the result is NaN where the
    remaining units can't test it. The statistic is t, or F for a joint test, which has no estimate.
    """
    tests_of_response = {}
    for name in responses:
        values = responses[[name]].to_numpy(dtype=float)
        tests_of_response[name] = _test_hypotheses(design, values, method, jointly=False)
    rows = []
    for index in range(len(design.hypotheses)):
        for name, tests in tests_of_response.items():
            rows.append({"response": name, **tests[index]})
    columns = ["estimate", "se", "df", "statistic", "pvalue", "ci_low", "ci_high", "n_donors", "df_num"]
    return pd.DataFrame(rows, columns=["response", "term", *columns, *method.extra_columns])


def compare_all(design: UnitDesign, responses: np.ndarray, method: Method) -> pd.DataFrame:
    """Make a row for each hypothesis, with one F test over all `responses`, (units, K), that no rotation changes."""
    rows = _test_hypotheses(design, responses, method, jointly=True)
    columns = ["term", "statistic", "df_num", "df", "pvalue", *method.extra_columns, "n_donors"]
    return pd.DataFrame(rows, columns=columns)


def with_qvalues(table: pd.DataFrame) -> pd.DataFrame:
    """Add Benjamini and Hochberg's `qvalue`, over all rows of each term."""
    tested = table.dropna(subset="pvalue")
    qvalues = tested.groupby("term", sort=False)["pvalue"].transform(stats.false_discovery_control)
    table = table.copy()
    table.insert(table.columns.get_loc("pvalue") + 1, "qvalue", qvalues.astype(float))
    return table


def _test_hypotheses(design: UnitDesign, values: np.ndarray, method: Method, jointly: bool) -> list[dict[str, Any]]:
    """Make a row for each hypothesis, from the units that have all `values`, (units, K)."""
    is_known = np.isfinite(values).all(axis=1)
    if not is_known.all():
        design = design.take(is_known)
        values = values[is_known]
    n_donors = design.n_donors
    rows = [{"term": hypothesis.name, "n_donors": n_donors} for hypothesis in design.hypotheses]
    if not values.size or not np.ptp(values, axis=0).any():
        return rows

    model = UnitModel.fit(design.matrix, design.donor, values)
    for row, hypothesis in zip(rows, design.hypotheses, strict=True):
        combinations = hypothesis.weights
        if not model.is_testable(combinations):
            continue
        if jointly or len(combinations) > 1:
            row.update(_f_test(model, combinations, values))
        else:
            row.update(_t_test(model, combinations, values))
        if method.permutes:
            row["pvalue"], row["min_pvalue"] = permutation_test(
                model,
                combinations,
                values,
                between=design.is_between_donors(hypothesis),
                n_permutations=method.n_permutations,
                seed=method.seed,
            )
    return rows


def _f_test(model: UnitModel, combinations: np.ndarray, values: np.ndarray) -> dict[str, float]:
    test = model.joint(combinations, values)
    return {"statistic": test.statistic, "df_num": test.df_num, "df": test.df, "pvalue": test.pvalue}


def _t_test(model: UnitModel, combination: np.ndarray, values: np.ndarray) -> dict[str, float]:
    """Test one combination in one response."""
    contrast = model.contrasts(combination, values)
    estimate = contrast.estimate.item()
    se = contrast.se.item()
    df = contrast.df.item()
    statistic = estimate / se if se > 0 else np.nan
    margin = se * stats.t.ppf((1 + CONFIDENCE) / 2, df)
    return {
        "estimate": estimate,
        "se": se,
        "ci_low": estimate - margin,
        "ci_high": estimate + margin,
        "statistic": statistic,
        "df_num": 1.0,
        "df": df,
        "pvalue": 2 * stats.t.sf(abs(statistic), df),
    }
