"""Which columns and terms a test on a fit may use."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import pandas as pd

from .._model.formula import columns_of, tidy_table
from .._model.labels import listing
from .._stats.unit_design import UnitDesign
from .stored import Stored

logger = logging.getLogger("mufactor")


def read_columns(stored: Stored, formula: str, groupby: str | None, donor_key: str | None) -> pd.DataFrame:
    names = columns_of(formula)
    if (donor := donor_key or stored.arguments["donor_key"]) in names:
        raise ValueError(f"Leave {donor!r} out of the formula. Donors are the replicates, and are paired as needed.")
    if groupby in names:
        raise ValueError(f"{groupby!r} is constant within each level of `groupby`. Leave it out of the formula.")
    return tidy_table(formula, stored.container.table(names))


def without_fitted_terms(design: UnitDesign, seen: Mapping[str, str], may_skip: bool) -> UnitDesign:
    """Test only what the fit didn't see. Its covariates stay in the design."""
    fitted = [own for own in design.hypotheses if seen.keys() >= set(own.columns)]
    names = list(dict.fromkeys(name for own in fitted for name in own.columns))
    if fitted and not (may_skip and len(fitted) < len(design.hypotheses)):
        effect = "removed from" if seen[names[0]] == "covariates" else "used to shape"
        raise ValueError(
            f"{names[0]!r} is among the fit's `{seen[names[0]]}`, so its effect has been {effect} the factors, and a "
            "test of it wouldn't be valid. Fit again without it, and test it here."
        )
    if fitted:
        logger.warning("%s: adjusted for but not tested, being among the fit's covariates.", listing(names))
    return design.testing(own for own in design.hypotheses if not seen.keys() >= set(own.columns))
