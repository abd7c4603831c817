"""A comparison of conditions on a stored fit: the arguments that every test shares, and its units and design."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_scalar

from .._checks.diagnose.checked import Checked
from .._checks.diagnose.contrasts import Retest
from .._compare.design import Contrast, UnitDesign
from .._compare.hypothesis_tests import Method
from .._util.formula import check_spelling, columns_of, tidy_table
from .._util.labels import as_names
from .._util.messages import listing, logger
from .replicates import read_tested_replicates
from .results import Result, current_results, load_result
from .stored import Stored
from .units import FittedUnits


@dataclass(frozen=True)
class Comparison:
    """`tl.associate` documents each. They are stored with the test, so that it can be posed again."""

    formula: str
    groupby: str | None = None
    reference: Mapping[str, Any] | None = None
    contrast: Contrast | None = None
    terms: list[str] | None = None
    method: str = "t"
    n_permutations: int = 9999
    min_cells: int = 1
    donor_key: str | None = None
    independent: bool = False
    rng: Any = 0

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Comparison:
        """Take these from all of a tool's arguments, as they were given or stored."""
        given = cls(**{known.name: arguments[known.name] for known in fields(cls) if known.name in arguments})
        terms = None if given.terms is None else as_names(given.terms)
        return replace(given, terms=terms, independent=bool(given.independent))

    def how(self) -> Method:
        return Method.of(self.method, self.n_permutations, self.rng)

    def columns(self, stored: Stored) -> list[str | None]:
        """Name the `obs` columns that its result rests on."""
        return [*columns_of(self.formula), self.groupby, self.donor_key or stored.origin.donor_key]

    def pose(self, stored: Stored) -> tuple[FittedUnits, UnitDesign]:
        """Find the units, and the design with the hypotheses that may be tested on this fit."""
        check_scalar(self.min_cells, "min_cells", Integral, min_val=0)
        donors = read_tested_replicates(stored, self.donor_key, self.independent)
        table = self._read_table(stored)
        found, adjust = FittedUnits.read(stored, donors.codes, table, self.groupby).with_covariates()
        design = UnitDesign.build(
            self.formula,
            table.iloc[found.units.first_cell],
            found.units.donor,
            reference=self.reference,
            contrast=self.contrast,
            terms=self.terms,
            adjust=adjust,
        )
        return found, self._without_fitted_terms(design, dict(found.columns_in_fit()))

    def _read_table(self, stored: Stored) -> pd.DataFrame:
        check_spelling(self.formula, stored.container.column_names())
        names = columns_of(self.formula)
        donor = self.donor_key or stored.origin.donor_key
        if donor in names:
            raise ValueError(
                f"Leave {donor!r} out of the formula. Donors are the replicates, and are paired as needed."
            )
        if self.groupby in names:
            raise ValueError(
                f"{self.groupby!r} is constant within each level of `groupby`. Leave it out of the formula."
            )
        return tidy_table(self.formula, stored.container.table(names))

    def _without_fitted_terms(self, design: UnitDesign, seen: Mapping[str, str]) -> UnitDesign:
        """Test only what the fit didn't see. Its covariates stay in the design."""
        untested = [hypothesis for hypothesis in design.hypotheses if seen.keys() >= set(hypothesis.columns)]
        tested = [hypothesis for hypothesis in design.hypotheses if not seen.keys() >= set(hypothesis.columns)]
        if not untested:
            return design
        names = list(dict.fromkeys(name for hypothesis in untested for name in hypothesis.columns))
        if not tested or self.contrast is not None or self.terms is not None:
            effect = "removed from" if seen[names[0]] == "covariates" else "used to shape"
            raise ValueError(
                f"{names[0]!r} is among the fit's `{seen[names[0]]}`, so its effect has been {effect} the factors, "
                "and a test of it wouldn't be valid. Fit again without it, and test it here."
            )
        logger.warning("%s: adjusted for but not tested, being among the fit's covariates.", listing(names))
        return design.testing(tested)


def latest_test(stored: Stored) -> Result | None:
    """Read the last result of `tl.associate` that is of this object's cells."""
    names = current_results(stored, "associate")
    return load_result(stored, "associate", names[-1]) if names else None


def columns_under_test(stored: Stored) -> list[str]:
    """Name the columns of the latest test's formula."""
    test = latest_test(stored)
    return [] if test is None else columns_of(test.arguments["formula"])


def read_retest(stored: Stored, test: Result, checked: Checked, cells: np.ndarray) -> Retest:
    """Pose a stored test again, on some cells."""
    comparison = Comparison.from_arguments(test.arguments)
    found, design = comparison.pose(stored)
    table = test.value["table"]
    single = [hypothesis for hypothesis in design.hypotheses if len(hypothesis.weights) == 1]
    # A test from format 1 has lost its `contrast` or `reference`, so the formula's coefficients may have to stand in.
    same = [hypothesis for hypothesis in single if hypothesis.name in set(table["term"])]
    # `min_cells` counts all of a unit's cells, as the test did, and not only the checked ones.
    n_cells = found.scores(stored.projections).counts.max(axis=1)
    included = np.ones(len(stored.fit.features), dtype=bool)
    if test.arguments.get("exclude") is not None:
        included = ~stored.features(test.arguments.get("gene_symbols")).marked(test.arguments["exclude"])
    return Retest(
        checked=checked,
        units=replace(found.units, of_cell=found.units.of_cell[cells]),
        groups=found.groups.codes.astype(np.intp),
        usable=n_cells >= max(comparison.min_cells, 1),
        included=included,
        design=design.testing(same or single),
        significant=set(table.loc[table["qvalue"] < 0.05, "factor"]),
    )
