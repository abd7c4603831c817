"""Notice a query whose different preprocessing would give plausible wrong scores.

The rules look at traces that preprocessing leaves, and not at where the cells lie: they may be of any type.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from .._data.inputs import Aligned
from .._data.normalisation import NATURAL, NO_LOG, NOT_NORMALISED, Probe
from .._fit.result import FitResult
from .._model.families import Link
from .._model.problem import Problem
from .._posterior.cells import Posterior
from .._posterior.prediction import Prediction
from .._prepare import padding
from .._store.preparation import Preparation
from .._util.subsample import pick
from .container import Container
from .provenance import read_obsm
from .slots import hash_values
from .stored import Stored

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

FLOOR_SHARE = 0.1
"""A minimum that this share of the cells have is a floor, as zero counts are."""
FEWEST_AT_FLOOR = 5
FLOOR_TOLERANCE = 0.01
"""In standard deviations."""
MOST_BELOW_FLOOR = 0.1
"""Of the features that have one."""

MOMENT_TOLERANCE = 0.01
"""In standard errors. A mean comes this close to zero by chance in under 1% of features."""
MOST_STANDARDISED = 0.25
FEWEST_FEATURES = 5

DETECTED_SHARE = 0.25
"""At least this share of the cells have a feature whose mean is 1 or more, and fewer in proportion below that."""

N_CELLS_FOR_RESIDUALS = 64
LARGEST_RESIDUAL = 5.0
LARGEST_MEAN_SHIFT = 0.1
"""Between the scores that the same cells have in the reference and in the query."""


def learn_preparations(fit: FitResult, inputs: Mapping[str, Aligned], problem: Problem) -> list[Preparation]:
    """Describe each fitted modality, from its ranges and a few of its cells."""
    preparations = []
    for schema, modality in zip(fit.schema.modalities, problem.modalities, strict=True):
        ranges = modality.ranges
        assert ranges is not None
        preparation = Preparation(ranges.whole_share)
        if not ranges.nearly_whole and ranges.minimum.min() >= 0:
            probe = Probe.sample(inputs[schema.name])
            preparation = preparation._replace(log_base=probe.log_base, target_sum=probe.target_sum)
            if probe.may_be_normalised and not modality.has_gaps:
                values = probe.unlogged(probe.log_base)
                totals = values.sum(axis=1)
                total_range = np.array([totals.min(), totals.max()]) / totals.mean()
                preparation = preparation._replace(means=values.mean(axis=0), total_range=total_range)
        has_floor = ranges.at_minimum >= np.maximum(FLOOR_SHARE * ranges.count, FEWEST_AT_FLOOR)
        # A scale of whole numbers may have lower levels, and a family with settings has its own account of limits.
        if has_floor.any() and not ranges.nearly_whole and not schema.settings:
            preparation = preparation._replace(floors=np.where(has_floor, ranges.minimum, -np.inf))
        preparations.append(preparation)
    return preparations


def check_query(reference: Stored, query: Container, inputs: Mapping[str, Aligned], posterior: Posterior) -> None:
    """Refuse a query with traces of other preprocessing, unless its cells prove to be the reference's own."""
    for index, name in enumerate(reference.fit.modality_names):
        if not posterior.problem.observed[:, index].any():
            continue
        comparison = _Comparison(reference, index, inputs[name], posterior)
        differences = ". It also ".join(comparison.differences())
        if differences and not comparison.has_fitted_values() and not _has_fitted_scores(reference, query, posterior):
            raise ValueError(
                f"Modality {name!r} {differences}. "
                "Preprocess the query as the reference was, or pass `check_values=False` if it is."
            )


class _Comparison:
    """One modality of a query, beside what the reference recorded of it."""

    def __init__(self, reference: Stored, index: int, aligned: Aligned, posterior: Posterior) -> None:
        self.reference = reference
        self.index = index
        self.aligned = aligned
        self.posterior = posterior
        self.schema = reference.fit.schema.modalities[index]
        self.fitted = reference.record.preparations[index]
        self.modality = posterior.problem.modalities[index]
        assert self.modality.ranges is not None
        self.ranges = self.modality.ranges

    @cached_property
    def probe(self) -> Probe:
        return Probe.sample(self.aligned)

    def differences(self) -> Iterator[str]:
        """Word each difference that is found, the plainest first."""
        yield from self._of_kind()
        if self.modality.family.link is Link.IDENTITY:
            yield from self._of_normalisation()
            yield from self._of_scaling()
        yield from self._of_padding()
        if self._is_far_outside():
            yield "has values far outside the fitted range"

    def has_fitted_values(self) -> bool:
        """Say whether the cells that were looked at have exactly the values of some of the reference's."""
        is_skipped = np.ones(len(self.aligned.rows), dtype=bool)
        is_skipped[self.probe.cells] = False
        looked_at = self.aligned.without_cells(np.flatnonzero(is_skipped))
        hashes = hash_values(self.reference.fit, self.schema.name, looked_at)
        is_known = np.isin(hashes[self.probe.cells], self.reference.provenance.value_hashes(self.schema.name))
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
        is_centred = self.schema.kind == "centred values" and np.median(self.schema.center[present] / scale) < 0.5
        if is_below.sum() >= max(MOST_BELOW_FLOOR * np.isfinite(floors).sum(), FEWEST_FEATURES):
            yield f"goes below the reference's floor in the query, as if that was scaled on its own. {remedy}"
        elif self._is_standardised():
            yield f"has means of 0 or variances of 1 in the query, which was centred or scaled on its own. {remedy}"
        elif is_centred and minimum.min() >= 0 and self.ranges.count.sum() >= FEWEST_VALUES_FOR_SIGNS:
            yield f"was fitted to centred or scaled values, but the query has none below zero. {remedy}"

    def _of_padding(self) -> Iterator[str]:
        ranges = self.ranges
        if not padding.may_be_padded(self.modality.family, self.schema.depth, ranges):
            return
        fitted_mean = self.schema.input_mean[self.schema.fitted]
        usual_total = ranges.count * fitted_mean
        depth = padding.relative_depth(np.abs(ranges.total), np.abs(usual_total) * (ranges.non_zero > 0))
        rate = DETECTED_SHARE * np.minimum(depth * fitted_mean, 1)
        is_common = (ranges.count * rate > padding.MANY_EXPECTED) & (fitted_mean > padding.COMMON_SHARE)
        is_absent = is_common & (ranges.non_zero == 0)
        n_absent = int(is_absent.sum())
        if n_absent <= padding.most_absent(len(fitted_mean)):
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
        return bool(np.mean(sizes > LARGEST_RESIDUAL) > 0.5)


def _has_fitted_scores(reference: Stored, query: Container, posterior: Posterior) -> bool:
    """Say whether the reference has cells of these names, with much the same scores and the same mean."""
    cells = reference.cells
    has_scores = reference.keys.scores in reference.container.data.obsm and (reference.container.table_rows >= 0).all()
    if not (has_scores and cells.is_unique and query.cells.isin(cells).all()):
        return False
    stored = read_obsm(reference.container, reference.keys.scores)[cells.get_indexer(query.cells)]
    shifts = reference.fit.scores(posterior) - stored
    # Unrelated cells would be twice the prior's variance apart.
    return bool(np.mean(shifts**2) < 1 and np.abs(shifts.mean(axis=0)).max(initial=0) < LARGEST_MEAN_SHIFT)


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
