"""Which cells count as one replicate."""

from __future__ import annotations

import pandas as pd

from .._model.labels import as_categorical
from .stored import Stored


def replicates(stored: Stored, donor_key: str | None, independent: bool) -> pd.Categorical | None:
    """Label each cell by `donor_key`, else by the fit's donors, else by its samples. `None` means independent cells."""
    if independent:
        if donor_key is not None:
            raise ValueError("`independent=True` treats each cell as a donor, so it can't go with `donor_key`.")
        return None
    if donor_key is None:
        donors = stored.labels("donor")
        return stored.labels("sample") if donors is None else donors
    donors = as_categorical(stored.container.column(donor_key, strict=True))
    if n_missing := int(donors.isna().sum()):
        raise ValueError(f"{n_missing} cells have no {donor_key!r}. Label them, or leave them out.")
    return donors
