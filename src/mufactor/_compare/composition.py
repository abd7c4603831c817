"""Tests of class proportions, from each unit's expected number of cells in each class."""

from __future__ import annotations

import numpy as np
import pandas as pd

from .._util.messages import unknown
from .design import UnitDesign
from .hypothesis_tests import Method, compare, compare_all, with_qvalues

SCALES = ("proportion", "logit")


def compare_composition(
    design: UnitDesign, counts: pd.DataFrame, scale: str, method: Method
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Test the counts, (units, classes), class by class and over all classes."""
    if scale not in SCALES:
        raise ValueError(unknown("scale", scale, SCALES))
    design.require_testable()
    totals = counts.to_numpy().sum(axis=1, keepdims=True)
    proportions = counts / totals
    responses = proportions.copy() if scale == "proportion" else np.log((counts + 0.5) / (totals - counts + 0.5))
    # A class with no cells, as in a subset, would be tested on its last digits. A constant isn't tested.
    responses.loc[:, (counts.sum() < 0.5) | (counts.sum() > totals.sum() - 0.5)] = 0.0
    table = with_qvalues(compare(design, responses, method)).rename(columns={"response": "class"})
    overall = compare_all(design, responses.to_numpy(), method)
    table["mean_proportion"] = table["class"].map(proportions.mean())
    kinds = {hypothesis.name: design.kind(hypothesis) for hypothesis in design.hypotheses}
    for own in (table, overall):
        own["scale"], own["design"] = scale, own["term"].map(kinds)
    return table, overall
