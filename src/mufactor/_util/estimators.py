"""What the scikit-learn estimators share."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from sklearn.base import BaseEstimator

Estimator = TypeVar("Estimator", bound=BaseEstimator)


@contextmanager
def refitting(estimator: Estimator) -> Iterator[Estimator]:
    """Give an unfitted twin to fit. Its attributes replace the estimator's only if that succeeds.

    So nothing is left of an earlier fit after a new one, and nothing of it is lost to one that fails.
    """
    twin = copy.copy(estimator)
    for name in vars(estimator):
        if name.endswith("_"):
            delattr(twin, name)
    yield twin
    estimator.__dict__ = vars(twin)
