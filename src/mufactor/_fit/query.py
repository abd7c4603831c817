"""Notice a query whose different preprocessing would give plausible wrong scores.

The rules look at traces that preprocessing leaves, and not at where the cells lie: they may be of any type.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._data.hashes import hash_blocks
from .._data.inputs import Aligned
from .._data.normalisation import NATURAL, NO_LOG, NOT_NORMALISED, Probe
from .._model.families import Link
from .._model.problem import Problem
from .._posterior.cells import Posterior
from .._posterior.prediction import Prediction
from .._prepare import padding
from .._prepare.preparation import Preparation, learn_preparations
from .._util import parallel
from .._util.subsample import pick
from .result import FitResult

FEWEST_VALUES = 20
"""Fewer can look like another kind of values by chance."""
FEWEST_VALUES_FOR_SIGNS = 200
LARGEST_CHANGE_OF_WHOLE_SHARE = 0.9
LARGEST_DEPTH_RATIO = 1.1
ALL_COUNTS = 0.999
"""Features that hold this share of `target_sum` are those over which the cells were normalised."""
FEWEST_CELLS_FOR_RATIOS = 5
RANGE_MARGIN = 0.1
"""The share of their range, in logs, that cells' totals may lie beyond those that the reference recorded."""
FEWEST_AGREEING = 0.8

FLOOR_TOLERANCE = 0.01
"""In standard deviations."""
MOST_BELOW_FLOOR = 0.1
"""Of the features that have one."""

MOMENT_TOLERANCE = 0.01
"""In standard errors. A mean comes this close to zero by chance in under 1% of features."""
MOST_STANDARDISED = 0.25
FEWEST_FEATURES = 5

DENSE_RATE = 0.95
LARGEST_SHIFT = 1.0
"""Of a typical feature's mean, in standard deviations."""
MOST_LEFT_BY_RATIO = 0.5
"""Of the squares that a common shift would leave. More or less material shifts logs, and doesn't multiply them."""

N_CELLS_FOR_RESIDUALS = 64
LARGEST_RESIDUAL = 5.0


class Reference(NamedTuple):
    """A fit, and what is known of the values that it was fitted to. Lists have an item for each modality."""

    fit: FitResult
    preparations: list[Preparation]
    value_hashes: list[np.ndarray]
    """Of the fitted cells, where they are known."""

    @classmethod
    @parallel.instead_of_blas()
    def learn(cls, fit: FitResult, inputs: Mapping[str, Aligned], problem: Problem) -> Reference:
        return cls(fit, learn_preparations(fit.schema, inputs, problem), list(hash_blocks(problem.blocks).T))

    def objection(self, inputs: Mapping[str, Aligned], posterior: Posterior) -> str | None:
        """Say how a query was prepared differently, unless its values prove to be the reference's own."""
        for index, schema in enumerate(self.fit.schema.modalities):
            if not posterior.problem.observed[:, index].any():
                continue
            comparison = _Comparison(self, index, schema.matched(inputs[schema.name]), posterior)
            differences = ". It also ".join(comparison.differences())
            if differences and not comparison.has_fitted_values():
                return (
                    f"Modality {schema.name!r} {differences}. "
                    "Preprocess the query as the reference was, or pass `check_values=False` if it is."
                )
        return None


class _Comparison:
    """One modality of a query, beside what the reference recorded of it."""

    def __init__(self, reference: Reference, index: int, aligned: Aligned, posterior: Posterior) -> None:
        self.reference = reference
        self.index = index
        self.aligned = aligned
        self.posterior = posterior
        self.schema = reference.fit.schema.modalities[index]
        self.fitted = reference.preparations[index]
        self.modality = posterior.problem.modalities[index]
        assert self.modality.ranges is not None
        self.ranges = self.modality.ranges

    @cached_property
    def probe(self) -> Probe:
        return Probe.sample(self.aligned)

    @cached_property
    def _was_centred(self) -> bool:
        centres = (self.schema.center / self.schema.scale)[self.modality.present]
        return self.schema.kind == "centred values" and bool(np.median(centres) < 0.5)

    def differences(self) -> Iterator[str]:
        """Word each difference that is found, the plainest first."""
        yield from self._of_kind()
        if self.modality.family.link is Link.IDENTITY:
            yield from self._of_normalisation()
            yield from self._of_scaling()
            yield from self._of_units()
        yield from self._of_padding()
        if self._is_far_outside():
            yield "has values far outside the fitted range"

    def has_fitted_values(self) -> bool:
        """Say whether the cells that were looked at have exactly the values of some of the reference's."""
        is_skipped = np.ones(len(self.aligned.rows), dtype=bool)
        is_skipped[self.probe.cells] = False
        looked_at = self.aligned.without_cells(np.flatnonzero(is_skipped))
        hashes = self.schema.hash_values(looked_at)
        is_known = np.isin(hashes[self.probe.cells], self.reference.value_hashes[self.index])
        return bool(is_known.any() and is_known.all())

    def _of_kind(self) -> Iterator[str]:
        is_discrete = self.modality.family.is_discrete
        if self.ranges.non_zero.sum() < FEWEST_VALUES:
            return
        change = self.ranges.whole_share - self.fitted.whole_share
        if change > LARGEST_CHANGE_OF_WHOLE_SHARE and not is_discrete:
            yield "was fitted to fractional values, but the query has whole numbers"
        if change < -LARGEST_CHANGE_OF_WHOLE_SHARE:
            yield "was fitted to whole numbers, but the query has fractional values"
        elif is_discrete and not self.ranges.nearly_whole and self.probe.log_base and not self.fitted.log_base:
            yield "was fitted to counts, but the query has normalised or logged ones"
        elif self.modality.family.link is Link.LOG and self.ranges.maximum.max() == 1:
            # However shallow the cells are, counts that are so often positive would be above 1 this many times.
            n_expected = (self.ranges.non_zero**2 / np.maximum(self.ranges.count, 1)).sum() / 2
            has_larger = (self.schema.input_mean[self.schema.fitted] > self.fitted.detection_rates + 1e-6).any()
            if n_expected > padding.MANY_EXPECTED and has_larger and self.ranges.count.max() >= FEWEST_VALUES:
                yield "was fitted to counts, but the query has only 0 and 1"

    def _of_normalisation(self) -> Iterator[str]:
        fitted = self.fitted
        if not (fitted.log_base or len(fitted.means)) or not self.probe.may_be_normalised:
            return
        probe = self.probe
        if fitted.log_base and probe.log_base and probe.log_base != fitted.log_base:
            yield f"was fitted to {_scale(fitted.log_base)}, but the query has {_scale(probe.log_base)}"
        elif fitted.target_sum and probe.log_base and (difference := self._of_target_sum()):
            yield f"was fitted {_normalised(fitted.target_sum)}, but {difference}"
        elif len(fitted.means) and fitted.target_sum != NOT_NORMALISED:
            yield from self._of_totals()

    def _of_target_sum(self) -> str | None:
        fitted = self.fitted.target_sum
        found = self.probe.target_sum
        if found == NOT_NORMALISED != fitted:
            return "the query's counts were logged as they are"
        if found and _differ(found, fitted):
            return f"with all their genes the query's cells sum to {found:.6g}"
        if not found and (fitted == NOT_NORMALISED or self.probe.rules_out(fitted)):
            return "the query's cells have another `target_sum` or other size factors"
        return None

    def _of_totals(self) -> Iterator[str]:
        """Compare the unlogged values of the features that both sides have."""
        assert self.aligned.columns is not None
        is_shared = self.aligned.columns >= 0
        is_shared[self.schema.fitted] = self.modality.present
        values = self.probe.unlogged(self.fitted.log_base)[:, self.aligned.columns[is_shared]]
        fitted_means = self.fitted.means[is_shared]
        if not (self.fitted.target_sum and self.probe.target_sum):
            ratio = _common_ratio(values, fitted_means, self.fitted.total_range)
            if ratio and not self.modality.has_gaps:
                yield f"has {ratio:.2g} times the fitted values in nearly all features, as from another `target_sum`"
            return
        # Genes may have been cut before normalising on one side, and after it on the other.
        shares = values.sum(axis=1) / self.probe.target_sum
        fitted_share = fitted_means.sum() / self.fitted.target_sum
        has_all = shares.min() > ALL_COUNTS or (fitted_share > ALL_COUNTS and not self.modality.has_gaps)
        if has_all and _differ(shares.mean(), fitted_share):
            yield (
                f"was normalised over other genes: those that both have hold {fitted_share:.0%} of `target_sum` in the "
                f"reference, and {shares.mean():.0%} in the query. Cut genes at the same step in both"
            )

    def _of_scaling(self) -> Iterator[str]:
        present = self.modality.present
        minimum = self.ranges.minimum[present]
        scale = self.schema.scale[present]
        remedy = "Use the reference's means and standard deviations, or fit values that aren't scaled"
        floors = self.fitted.floors[present] if len(self.fitted.floors) else np.full(len(scale), -np.inf)
        is_below = minimum < np.minimum(floors - FLOOR_TOLERANCE * scale, 0)
        if is_below.sum() >= max(MOST_BELOW_FLOOR * np.isfinite(floors).sum(), FEWEST_FEATURES):
            yield f"goes below the reference's floor in the query, as if that was scaled on its own. {remedy}"
        elif self._is_standardised():
            yield f"has means of 0 or variances of 1 in the query, which was centred or scaled on its own. {remedy}"
        elif self._was_centred and minimum.min() >= 0 and self.ranges.count.sum() >= FEWEST_VALUES_FOR_SIGNS:
            yield f"was fitted to centred or scaled values, but the query has none below zero. {remedy}"

    def _of_units(self) -> Iterator[str]:
        """Find whether the features' means are far off, and all by one ratio, as under another base of logarithms."""
        present = self.modality.present
        if present.sum() < FEWEST_VALUES or self.ranges.count.max() < FEWEST_CELLS_FOR_RATIOS:
            return
        # Depth multiplies the means of sparse logs too.
        if self._was_centred or self.fitted.detection_rates.mean() < DENSE_RATE:
            return
        variance = self.reference.fit.total_variance[self.modality.features] * self.schema.scale**2
        weights = 1 / variance[present]
        fitted = self.schema.input_mean[self.schema.fitted][present]
        found = self.ranges.total[present] / self.ranges.count[present]
        ratio = (weights * fitted) @ found / max(weights @ fitted**2, 1e-300)
        shift = np.average(found - fitted, weights=weights)
        is_far = np.median(weights * (found - fitted) ** 2) > LARGEST_SHIFT**2
        left_by_ratio = weights @ (found - ratio * fitted) ** 2
        left_by_shift = weights @ (found - shift - fitted) ** 2
        if is_far and left_by_ratio < MOST_LEFT_BY_RATIO * left_by_shift:
            yield f"has {ratio:.2g} times the fitted means in the query, as in other units or another base of logs"

    def _of_padding(self) -> Iterator[str]:
        ranges = self.ranges
        if self._was_centred or not padding.may_be_padded(self.modality.family, self.schema.depth, ranges):
            return
        fitted_mean = self.schema.input_mean[self.schema.fitted]
        usual_total = ranges.count * fitted_mean
        depth = padding.relative_depth(np.abs(ranges.total), np.abs(usual_total) * (ranges.non_zero > 0))
        is_common = padding.is_common(self.fitted.detection_rates, depth * ranges.count) & (fitted_mean > 0)
        is_absent = is_common & (ranges.non_zero == 0)
        n_absent = int(is_absent.sum())
        if not padding.are_too_many(n_absent, len(fitted_mean)):
            return
        compared = is_common & ~is_absent
        if padding.many_are_low(ranges.total[compared] / usual_total[compared], n_absent):
            return
        # The markers of another cell type are absent too, but the scores account for those.
        scores = self.posterior.scores.mean(axis=0)
        shift = self.reference.fit.parameters.loadings[self.modality.features][is_absent, : len(scores)] @ scores
        if self.modality.family.link is Link.IDENTITY:
            expected_ratios = 1 + shift * self.schema.scale[is_absent] / fitted_mean[is_absent]
        else:
            expected_ratios = np.exp(shift)
        if np.median(expected_ratios) > padding.LOW_RATIO:
            yield (
                f"has {n_absent} common features that are zero in every cell of the query, as if it was padded. "
                "Drop the features that weren't measured, or set them to NaN"
            )

    def _is_standardised(self) -> bool:
        """Say whether many features have a mean of 0 or a variance of 1, more exactly than any sample of cells has."""
        is_varying = self.ranges.maximum > self.ranges.minimum
        if self.ranges.whole or not is_varying.any():
            return False
        ranges = self.ranges.take(np.flatnonzero(is_varying))
        mean, variance, _ = ranges.shape(ranges.count)
        tolerance = MOMENT_TOLERANCE / np.sqrt(ranges.count)
        is_centred = np.abs(mean) < tolerance * np.sqrt(variance)
        unbiased = variance * ranges.count / (ranges.count - 1)
        is_scaled = (np.abs(variance - 1) < tolerance) | (np.abs(unbiased - 1) < tolerance)
        return bool((is_centred | is_scaled).sum() >= max(MOST_STANDARDISED * len(mean), FEWEST_FEATURES))

    def _is_far_outside(self) -> bool:
        """Say whether most cells have huge residuals."""
        cells = pick(np.flatnonzero(self.posterior.problem.observed[:, self.index]), N_CELLS_FOR_RESIDUALS, rng=None)
        sizes = np.concatenate(self.posterior.total(partial(_residual_sizes, self.index), cells))
        # A fit to few cells has too little noise, and predicts others worse than its own.
        fit = self.reference.fit
        optimism = fit.n_cells / max(fit.n_cells - fit.n_factors - 1, 1)
        return bool(np.mean(sizes > LARGEST_RESIDUAL * optimism) > 0.5)


def _common_ratio(values: sparse.csr_array, fitted_means: np.ndarray, total_range: np.ndarray) -> float | None:
    """Find by how much the cells' totals are off, if that is beyond the reference's and nearly all features agree.

    Another cell type raises some features and lowers others. `values` are (cells, features).
    """
    means = values.mean(axis=0)
    is_detected = (means > 0) & (fitted_means > 0)
    if values.shape[0] < FEWEST_CELLS_FOR_RATIOS or is_detected.sum() < FEWEST_VALUES:
        return None
    ratio = np.median(values.sum(axis=1)) / fitted_means.sum()
    least, greatest = total_range
    margin = LARGEST_DEPTH_RATIO * (greatest / least) ** RANGE_MARGIN
    agrees = (means > fitted_means)[is_detected] == (ratio > 1)
    is_outside = not least / margin <= ratio <= greatest * margin
    return float(ratio) if is_outside and agrees.mean() > FEWEST_AGREEING else None


def _differ(first: float, second: float) -> bool:
    return max(first, second) > LARGEST_DEPTH_RATIO * min(first, second)


def _scale(log_base: float) -> str:
    if log_base == NO_LOG:
        return "normalised counts without `log1p`"
    return "`log1p` of counts" if log_base == NATURAL else f"logarithms to base {log_base:g}"


def _normalised(target_sum: float) -> str:
    if target_sum == NOT_NORMALISED:
        return "without `normalize_total`, and so with no `target_sum`"
    return f"after `normalize_total(target_sum={target_sum:.6g})`"


def _residual_sizes(index: int, predictions: list[Prediction]) -> list[np.ndarray]:
    """Find each cell's root mean squared residual in one modality."""
    residuals = predictions[index].residuals()
    n_values = np.maximum(np.isfinite(residuals).sum(axis=1), 1)
    return [np.sqrt(np.nansum(residuals**2, axis=1) / n_values)]
