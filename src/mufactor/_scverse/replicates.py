"""Which cells count as one replicate. `donor_key` and `independent` mean the same to every tool."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from .._util.grouping import cross
from .._util.labels import complete_labels
from .stored import Stored


class Replicates(NamedTuple):
    """Each cell's replicate, as a code, and the replicates' names."""

    codes: np.ndarray
    names: pd.Index
    kind: str
    """`"donor"`, `"sample"` or `"cell"`."""


def read_replicates(stored: Stored, donor_key: str | None, independent: bool) -> Replicates:
    """Take the column `donor_key`, or else the fit's donors.

    `independent` sets donors aside. Each sample is then a replicate, or each row if the fit has no samples.
    """
    if independent and donor_key is not None:
        raise ValueError("`independent=True` sets donors aside, so it can't go with `donor_key`.")
    stored.provenance.check_labels()
    donor_key = donor_key or stored.origin.donor_key
    if donor_key is not None and not independent:
        donors = _complete(stored, donor_key)
        return Replicates(donors.codes.astype(np.intp), donors.categories, "donor")
    if stored.origin.sample_key is None:
        return Replicates(np.arange(len(stored.cells)), stored.cells, "cell")
    samples = _complete(stored, stored.origin.sample_key)
    if donor_key is None:
        return Replicates(samples.codes.astype(np.intp), samples.categories, "sample")
    # The same sample label in two donors means two samples.
    donors = _complete(stored, donor_key)
    nested = cross(donors.codes, samples.codes)
    names = [f"{donors[cell]}: {samples[cell]}" for cell in nested.first_row]
    return Replicates(nested.of_row, pd.Index(names), "sample")


def read_tested_replicates(stored: Stored, donor_key: str | None, independent: bool) -> Replicates:
    """Do the same for a test, whose p-values would be wrong if the replicates weren't independent."""
    fitted_key = stored.origin.donor_key
    if donor_key is None and fitted_key is None and not independent:
        raise ValueError(
            "This fit has no donors, and cells of one donor aren't independent replicates. Name the column of donors "
            "with `donor_key=`. If every row, or every sample, is from a donor of its own, pass `independent=True`."
        )
    replicates = read_replicates(stored, donor_key, independent)
    if independent and fitted_key is not None and len(_complete(stored, fitted_key).categories) < len(replicates.names):
        raise ValueError(
            f"The rows aren't independent, since {fitted_key!r} groups them. Leave out `independent=True`."
        )
    return replicates


def _complete(stored: Stored, key: str) -> pd.Categorical:
    return complete_labels(stored.container.column(key, strict=True), len(stored.cells), repr(key))
