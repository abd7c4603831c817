from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .._model.hierarchy import sum_by
from .._scverse import writing
from .._scverse.classes import RECORD, read_probabilities
from .._scverse.container import Data
from .._scverse.fitted_units import FittedUnits, read_donors
from .._scverse.stored import Stored
from .._scverse.tested_terms import read_columns, without_fitted_terms
from .._stats.comparisons import Method
from .._stats.composition import compare_composition
from .._stats.unit_design import Contrast, UnitDesign


def associate_composition(
    data: Data,
    formula: str,
    *,
    scale: str = "proportion",
    reference: Mapping[str, Any] | None = None,
    contrast: Contrast | None = None,
    terms: str | Iterable[str] | None = None,
    method: str = "t",
    n_permutations: int = 9999,
    min_cells: int = 1,
    donor_key: str | None = None,
    independent: bool = False,
    key: str = "factor",
    rng: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Test whether the proportions of the latent classes differ between conditions, with donors as the replicates.

    Cells' class probabilities are averaged for each donor, or for each donor and level of a column that varies within
    donors, and tested as :func:`associate` tests scores. Proportions sum to one, so a rise in one class is a fall in
    the others. See :doc:`/latent_classes`.

    Parameters
    ----------
    data
        An object after :func:`latent_classes`.
    formula
        Such as `"~ condition + age"`, without the donor.
    scale
        `"proportion"` estimates differences in proportion. `"logit"` estimates log odds ratios, and can be biased for
        a class with few cells in each donor if the conditions differ in their numbers of cells.
    reference, contrast, terms, method, n_permutations, min_cells, donor_key, independent, key, rng
        As in :func:`associate`.

    Returns
    -------
    A table with a row for each `class` and `term`: `estimate`, `se`, `ci_low` and `ci_high` on the `scale`;
    `statistic`, `df`, `pvalue`, and `qvalue` over the classes; the units' `mean_proportion`; `n_donors` and `design`.

    It is stored as `uns[key]["latent_classes"]["composition"]["table"]`. Beside it, `"overall"` has one test over all
    classes for each term.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=800, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mf.tl.latent_classes(mdata, 2)
    >>> mf.tl.associate_composition(mdata, "~ condition")[["class", "df"]].to_numpy().tolist()
    [['Class1', 6.0], ['Class2', 6.0]]
    """
    stored, how = Stored(data, key), Method.of(method, n_permutations, rng)
    writing.check_writable(data)
    probabilities = read_probabilities(stored)
    if probabilities.shape[1] < 2:
        raise ValueError("There is one class, so no proportions to compare. Give `mf.tl.latent_classes` a number.")
    donors, _ = read_donors(stored, donor_key, independent)
    cells = read_columns(stored, formula, None, donor_key)
    found, adjust = FittedUnits.read(stored, donors, cells).with_covariates()
    units = found.units
    choices: dict[str, Any] = {"reference": reference, "contrast": contrast, "terms": terms}
    design = UnitDesign.build(formula, cells.iloc[units.first_cell], units.donor, adjust=adjust, **choices)
    design = without_fitted_terms(design, dict(found.columns_in_fit()), contrast is None and terms is None)
    counts = pd.DataFrame(sum_by(units.of_cell, probabilities.to_numpy(), len(units)), columns=probabilities.columns)
    usable = units.sizes >= min_cells
    table, overall = compare_composition(design.take(usable), counts[usable], scale, how)
    result = {"table": table, "overall": overall, "formula": formula, "method": method}
    stored.save(RECORD, {**stored.record[RECORD], "composition": result})
    return table.copy()
