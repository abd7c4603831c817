"""Read back the test that `tl.associate` stored, so that a check can run it again."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._model.formula import columns_of, tidy_table
from .._stats.checks.checked import Checked
from .._stats.checks.contrasts import Retest
from .._stats.unit_design import UnitDesign
from .fitted_units import FittedUnits, read_donors
from .stored import Stored


def columns_under_test(stored: Stored) -> list[str]:
    """Name the columns of the stored test's formula."""
    record = stored.record.get("associations")
    return [] if record is None else columns_of(str(record["formula"]))


def read_retest(stored: Stored, checked: Checked, cells: np.ndarray) -> Retest:
    """Pose the test on some cells. Where it had a `contrast` or `reference`, its columns' coefficients stand in."""
    record = stored.record["associations"]
    formula, donor_key = str(record["formula"]), record.get("donor_key")
    donors, _ = read_donors(stored, donor_key, bool(record.get("independent", False)))
    table = tidy_table(formula, stored.container.table(columns_of(formula)))
    found, adjust = FittedUnits.read(stored, donors, table, record.get("groupby")).with_covariates()
    design = UnitDesign.build(formula, table.iloc[found.units.first_cell], found.units.donor, adjust=adjust)
    single, results = [own for own in design.hypotheses if len(own.weights) == 1], record["table"]
    same = [own for own in single if own.name in set(results["term"])]
    units = replace(found.units, of_cell=found.units.of_cell[cells])
    significant = set(results.loc[results["qvalue"] < 0.05, "factor"])
    return Retest(checked, units, found.groups.codes.astype(np.intp), design.testing(same or single), significant)
