"""Compare each group of units with the other groups, for thousands of features at once.

The variance is a sandwich over donors, so groups may lie between donors, within them, or partly both.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._util.grouping import cross, rows_by
from .deviations import Deviations
from .grouped_cells import GroupedCells
from .regression import UnitModel


class GroupDifferences(NamedTuple):
    """Arrays of (compared groups, features, columns), with NaN where a comparison can't be made."""

    inside: np.ndarray
    """The group's mean."""
    difference: np.ndarray
    """That, less the average of the other groups' means."""
    variance: np.ndarray
    """Of the difference, estimated from the donors."""
    df: np.ndarray
    least_variance: np.ndarray
    """What sampling cells alone would give."""


def compared_groups(n_groups: int) -> range:
    """Two groups need only one comparison, of the second with the first."""
    return range(1 if n_groups == 2 else 0, n_groups)


def group_differences(
    deviations: Deviations, grouped: GroupedCells, covariates: np.ndarray | None = None
) -> GroupDifferences:
    """Regress the deviations on the groups and on the units' `covariates`, (units, columns)."""
    if covariates is None:
        covariates = np.empty((len(grouped.units), 0))
    _, n_features, n_columns = deviations.values.shape
    shape = (len(compared_groups(grouped.n_groups)), n_features, n_columns)
    found = GroupDifferences._make(np.full(shape, np.nan) for _ in GroupDifferences._fields)
    # Features that the same units have share one regression. Eight units to a byte make the crossing short.
    patterns = cross(*np.packbits(deviations.size > 0, axis=0))
    for features in rows_by(patterns.of_row, len(patterns.first_row)):
        _compare_features(deviations, features, grouped, covariates, found)
    return found


def _compare_features(
    deviations: Deviations, features: np.ndarray, grouped: GroupedCells, covariates: np.ndarray, found: GroupDifferences
) -> None:
    """Fill in `found` for some features that the same units have."""
    weights = _unit_weights(deviations.size[:, features].mean(axis=1), grouped)
    units = np.flatnonzero(weights)
    present = np.unique(grouped.group_of_unit[units])
    if len(present) < 2:
        return
    indicators = grouped.group_of_unit[units, None] == present
    matrix = np.hstack([indicators, covariates[units]])
    model = UnitModel(matrix, grouped.units.donor[units], unit_weights=weights[units], always_sandwich=True)

    # Each row is a combination of the coefficients, for one of the groups that are present.
    inside = np.eye(len(present), matrix.shape[1])
    outside = (inside.sum(axis=0) - inside) / (len(present) - 1)
    differences = inside - outside
    compared = compared_groups(grouped.n_groups)
    tested = []
    for row, group in enumerate(present.tolist()):
        if group in compared and model.has_standard_error(differences[[row]]):
            tested.append(row)
    if not tested:
        return

    responses = deviations.values[np.ix_(units, features)].reshape(len(units), -1)
    contrasts = model.contrasts(differences[tested], responses)
    shape = (len(tested), len(features), -1)
    places = np.ix_(present[tested] - compared.start, features)
    found.inside[places] = (model.estimator(inside[tested]) @ responses).reshape(shape)
    found.difference[places] = contrasts.estimate.reshape(shape)
    found.variance[places] = contrasts.se.reshape(shape) ** 2
    found.df[places] = contrasts.df[:, None, None]
    squared_coefficients = model.estimator(differences[tested])[:, :, None] ** 2
    sampling_variance = deviations.variance[np.ix_(units, features)]
    found.least_variance[places] = sampling_variance.T @ (squared_coefficients * deviations.stretch[units])


def _unit_weights(size: np.ndarray, grouped: GroupedCells) -> np.ndarray:
    """Count all but small units alike, so that a donor's level cancels between its groups.

    A unit gets no weight if it has no information, or if no other unit of its group has any.
    """
    weights = np.zeros(len(size))
    for group in range(grouped.n_groups):
        members = (grouped.group_of_unit == group) & (size > 0)
        if members.sum() > 1:
            enough = np.median(size[members]) / 2
            weights[members] = np.minimum(size[members] / enough, 1)
    return weights
