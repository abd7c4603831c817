"""Tests of class proportions, from each unit's expected number of cells in each class."""

from __future__ import annotations

import numpy as np
import pandas as pd

from .._util.messages import unknown
from .design import UnitDesign
from .hypothesis_tests import Method, compare, compare_all, with_qvalues

SCALES = ("proportion", "logit")
HALF_A_CELL = 0.5


def compare_composition(
    design: UnitDesign, counts: pd.DataFrame, scale: str, method: Method
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Test the counts, (units, classes), class by class and over all classes."""
    if scale not in SCALES:
        raise ValueError(unknown("scale", scale, SCALES))
    design.require_testable()
    totals = counts.to_numpy().sum(axis=1, keepdims=True)
    proportions = counts / totals
    if scale == "proportion":
        responses = proportions.copy()
    else:
        odds = (counts + HALF_A_CELL) / (totals - counts + HALF_A_CELL)
        responses = np.log(odds)
    # A class with no cells, as in a subset, would be tested on its last digits. A constant isn't tested.
    has_no_cells = counts.sum() < HALF_A_CELL
    has_all_cells = counts.sum() > totals.sum() - HALF_A_CELL
    responses.loc[:, has_no_cells | has_all_cells] = 0.0

    by_class = with_qvalues(compare(design, responses, method)).rename(columns={"response": "class"})
    by_class["mean_proportion"] = by_class["class"].map(proportions.mean())
    overall = compare_all(design, responses.to_numpy(), method)
    kinds = design.kinds()
    for table in (by_class, overall):
        table["scale"] = scale
        table["design"] = table["term"].map(kinds)
    return by_class, overall
