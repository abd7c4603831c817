"""Whether a column of classes is still the one that was written, perhaps with other names."""

from __future__ import annotations

import numpy as np
import pandas as pd

from .._util.grouping import cross
from .._util.labels import as_categorical


def names_in_column(column: pd.Series, probabilities: np.ndarray) -> dict[int, str] | None:
    """Find the label of each class that is some cell's likeliest, or `None` if cells were moved between classes."""
    has_class = np.isfinite(probabilities).all(axis=1)
    labels = as_categorical(column)[has_class]
    likeliest = probabilities[has_class].argmax(axis=1)
    pairs = cross(likeliest, labels.codes).first_row
    names = dict(zip(likeliest[pairs].tolist(), labels[pairs], strict=True))
    is_one_to_one = len(set(names.values())) == len(pairs) and not labels.isna().any()
    return names if is_one_to_one else None
