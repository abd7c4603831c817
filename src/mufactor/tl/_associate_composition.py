from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .._compare.composition import compare_composition
from .._compare.design import Contrast
from .._scverse.classes import read_probabilities
from .._scverse.comparison import Comparison
from .._scverse.container import Data
from .._scverse.results import ResultWriter
from .._scverse.stored import Stored
from .._store.keys import checked_key
from .._store.options import readable
from .._util.grouping import sum_by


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
    classes: str = "latent_classes",
    key_added: str | None = None,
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
    classes
        The `key_added` of :func:`latent_classes`.
    key_added
        A name for the result in `uns[key]`. By default it is kept with the classes, as their `"composition"`.

    Returns
    -------
    A table with a row for each `class` and `term`: `estimate`, `se`, `ci_low` and `ci_high` on the `scale`;
    `statistic`, `df`, `pvalue`, and `qvalue` over the classes; the units' `mean_proportion`; `n_donors` and `design`.

    It is stored as `uns[key]["latent_classes"]["composition"]["table"]`, or as `uns[key][key_added]["table"]`. Beside
    it are the arguments, and `"overall"`: one test over all classes for each term.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=800, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mf.tl.latent_classes(mdata, 2)
    >>> mf.tl.associate_composition(mdata, "~ condition")[["class", "df"]].to_numpy().tolist()
    [['Class1', 6.0], ['Class2', 6.0]]
    """
    comparison = Comparison.from_arguments(locals())
    stored = Stored(data, key)
    how = comparison.how()
    probabilities = read_probabilities(stored, classes)
    if probabilities.shape[1] < 2:
        raise ValueError("There is one class, so no proportions to compare. Give `mf.tl.latent_classes` a number.")
    name = f"{classes}/composition" if key_added is None else checked_key(key_added)
    writer = ResultWriter(stored, "associate_composition", name, parent=classes)
    found, design = comparison.pose(stored)

    units = found.units
    counts = pd.DataFrame(sum_by(units.of_cell, probabilities.to_numpy(), len(units)), columns=probabilities.columns)
    usable = units.sizes >= min_cells
    table, overall = compare_composition(design.take(usable), counts[usable], scale, how)

    arguments = vars(comparison) | {"scale": scale, "classes": classes}
    result = {"table": table, "overall": overall, **readable(arguments)}
    writer.save(result, arguments=arguments, columns=comparison.columns(stored))
    return table.copy()
