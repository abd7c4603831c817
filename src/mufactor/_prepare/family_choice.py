"""The family that `likelihood="auto"` stands for. Values that could be of two kinds are refused."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import numpy as np
from scipy import special

from .._data.moments import Ranges, dense_rows
from .._data.normalisation import Probe
from .._model.families import FAMILIES, Family, Likelihood
from .._util.subsample import pick
from .blanks import LONGEST_SCALE, Rows
from .size_factors import SURELY_ITEMS, binary_data_have_depth

MOSTLY_WHOLE = 0.5
"""Continuous values have a smaller share of whole numbers among those that aren't zero."""
LARGEST_EXACT_LOG2 = 12
"""Single precision tells the logs of larger counts from no other numbers."""
LARGEST_TYPICAL_COUNT = 1e6
"""Of the median feature. No assay counts so many molecules of most of its features."""
STEADY_RATIO = 0.8
"""Of variance to mean. That of counts is at least 1."""
MANY_ERRORS = 3.5
"""A departure from counts by this many standard errors isn't chance."""
MANY_EXPECTED = 8
"""Nor is the lack of so many values that counts would have had."""
SHARED_CEILING = 0.25
"""The least share of the features that reach the top of a scale."""
NARROW_VARIATION = 0.6
"""With a larger ratio of standard deviation to mean, two groups of cells can make counts symmetric."""
INDEPENDENT_FEATURES = 8
"""Features share depth and factors, so more of them tell their common skewness no better than this many."""

# In a small table chance hides what sets other values apart, so there it is counts that must show their signs.
FEW_ROWS = 250
MOST_ITEMS = 500
"""A table with more features comes from sequencing."""
SHARED_REACH = 1.5
"""The items of one scale reach about equally far: this is the highest value over the median feature's highest."""
SHORT_TAIL = 3.5
"""And their highest value is at most this many times the median feature's mean, unless the scale is short."""
SHORT_SCALE = 5
NARROWEST_VARIATION = 0.2
"""Depth and biology make counts vary by more, unless they are technical replicates."""
SOME_ERRORS = 2.5

# The noise beside the factors is judged in a sample, and only in dense values that no few cells dominate.
SAMPLED_CELLS = 256
SAMPLED_FEATURES = 64
MOST_FACTORS = 8
HIGHEST_RATIO = 4

# Peaks are often capped, as at 4 by ArchR. They are more and sparser than the items of a scale.
LOWEST_CAP = 3
DENSEST_PEAKS = 0.25

# Counts with a code for missing values, such as -1, reach far further above zero than below, and are often zero.
LONG_TAIL = 10
MANY_ZEROS = 0.05

# A lowest value that many features share is a code, such as 0 for an undetected protein, if it is far from the rest.
FARTHEST_MINIMUM = 8
"""In standard deviations of a feature's other values."""
FARTHEST_ZERO_OF_LOG_CPM = 20
LARGEST_LOG_CPM = 20
SHARED_MINIMUM = 0.1
MOST_CODED = 0.7
FEWEST_UNCODED = 5

# Values aren't on a log scale if enough of them are in features that are both skewed and widely spread.
FEWEST_JUDGED_VALUES = 20
FEWEST_JUDGED_FEATURES = 5
HIGH_VARIATION = 0.6
DENSEST_SPARSE = 0.7
LARGEST_LOG = 100


class _SkewLimit(NamedTuple):
    skewness: float
    share: float


SPARSE_LIMIT = _SkewLimit(skewness=2, share=0.05)
DENSE_LIMIT = _SkewLimit(skewness=1, share=0.5)


def requested_family(request: str | Likelihood) -> type[Family] | None:
    """Find the family that was asked for, or `None` for `"auto"`."""
    return FAMILIES.get(request.family if isinstance(request, Likelihood) else request)


def guess_family(rows: Rows, given_sizes: Any) -> type[Family]:
    """Choose the family that the values call for. `given_sizes` is as in `Depth.learn`."""
    name = rows.name
    ranges = rows.ranges_of_others.take(np.flatnonzero(rows.ranges.non_zero > 0))
    lowest = ranges.minimum.min()
    highest = ranges.maximum.max()
    if _is_a_code(rows, lowest):
        _refuse(
            name,
            f"has {lowest:g} in many features, far below their other values. If that stands for missing or undetected "
            "ones, make them NaN, or see `mf.Censored`",
        )
    if lowest < 0:
        has_many_zeros = ranges.non_zero.sum() < (1 - MANY_ZEROS) * ranges.count.sum()
        if ranges.nearly_whole and has_many_zeros and highest > LONG_TAIL * -lowest:
            _refuse(name, "looks like counts, but has negative values. If those stand for missing ones, make them NaN")
        return FAMILIES["gaussian"]
    if highest <= 1 and ranges.nearly_whole:
        if not ranges.whole:
            _refuse(name, "holds 0 and 1, and a few values between them. Round those or make them NaN if it is binary")
        return FAMILIES["cloglog" if binary_data_have_depth(name, rows.aligned, given_sizes) else "bernoulli"]
    if highest <= 1 or ranges.whole_share <= MOSTLY_WHOLE or _is_log2_of_counts(ranges):
        if _is_too_skewed(ranges):
            _refuse(name, "is fractional, and too skewed to be on a log scale")
        return FAMILIES["gaussian"]
    if _is_steadier_than_counts(ranges) or _is_steadier_beside_factors(rows):
        return FAMILIES["gaussian"]
    may_be_scale = _may_be_a_small_scale(ranges)
    if may_be_scale and _is_steadier_than_counts(ranges, n_errors=0):
        return FAMILIES["gaussian"]
    doubt = _doubt_about_counts(ranges)
    if may_be_scale and not doubt:
        doubt = "all features reach about equally far, as on a scale, and the rows are too few to tell"
    if doubt:
        _refuse(name, f"holds whole numbers that may not be counts: {doubt}")
    return FAMILIES["negative_binomial"]


def _refuse(name: str, cause: str) -> NoReturn:
    raise ValueError(
        f"Modality {name!r} {cause}. For intensities or normalised counts, take logs, as with `sc.pp.log1p`. For "
        "counts, also corrected ones from SoupX or alevin, pass likelihood='negative_binomial'. To fit the values as "
        "they are, as suits ratings and copy numbers, pass likelihood='gaussian'."
    )


def _is_a_code(rows: Rows, lowest: float) -> bool:
    """Say whether the lowest value lies far below the others of the features that have it."""
    ranges = rows.ranges
    is_judged = (ranges.minimum == lowest) & (ranges.at_minimum > rows.n_lowest)
    is_judged &= ranges.count - ranges.at_minimum >= FEWEST_UNCODED
    n_lowest = ranges.at_minimum[ranges.minimum == lowest].sum()
    if lowest % 1 or is_judged.mean() < SHARED_MINIMUM or n_lowest > MOST_CODED * ranges.count.sum():
        return False
    judged = ranges.take(np.flatnonzero(is_judged))
    n_others = judged.count - judged.at_minimum
    mean = (judged.total - judged.at_minimum * lowest) / n_others
    variance = (judged.squares - judged.at_minimum * lowest**2) / n_others - mean**2
    gap = mean - lowest
    farthest = FARTHEST_MINIMUM if ranges.maximum.max() > LARGEST_LOG_CPM else FARTHEST_ZERO_OF_LOG_CPM
    # Two levels, and the rare lowest level of a scale, are as far apart.
    is_far = (gap**2 > farthest**2 * variance) & (variance > 1e-10 * gap**2)
    is_far &= (gap > LONGEST_SCALE) | (not ranges.whole)
    # So are the zeros of shallow cells, once their counts are normalised and logged.
    return bool(is_far.mean() > 0.5 and not Probe.sample(rows.aligned).log_base)


def _is_log2_of_counts(ranges: Ranges) -> bool:
    """Recognise `log2(1 + count)`, which is a whole number for the commonest counts, by the features' maxima."""
    maxima = ranges.maximum[(ranges.maximum % 1 > 0) & (ranges.maximum < LARGEST_EXACT_LOG2)]
    counts = 2**maxima
    return len(maxima) > 1 and np.allclose(counts, np.rint(counts), rtol=1e-6)


def _is_steadier_than_counts(ranges: Ranges, n_errors: float = MANY_ERRORS) -> bool:
    """Compare variances with means. Counting alone makes them equal, and depth and biology only add variance."""
    mean, variance, _ = ranges.shape(ranges.count)
    n_free = np.maximum(ranges.count - 1, 1)
    total_variance = (variance * ranges.count / n_free).sum()
    standard_error = np.sqrt((2 * mean**2 / n_free).sum())
    return bool(total_variance < min(STEADY_RATIO * mean.sum(), mean.sum() - n_errors * standard_error))


def _is_steadier_beside_factors(rows: Rows) -> bool:
    """Compare variances with means once the first principal components are gone. Counting noise would remain."""
    ranges = rows.ranges_of_others
    mean, variance, _ = ranges.shape(ranges.count)
    features = pick(np.flatnonzero(mean >= 1), SAMPLED_FEATURES, rng=None)
    if np.median(mean) < 1 or np.mean(variance[features] / mean[features]) > HIGHEST_RATIO:
        return False
    measured = np.setdiff1d(np.flatnonzero(rows.aligned.rows >= 0), np.union1d(rows.all_nan, rows.all_zero))
    values = dense_rows(rows.aligned.source(rows.columns[features]), pick(measured, SAMPLED_CELLS, rng=None))
    values = values[:, np.nansum(values, axis=0) > 0]
    sample_mean = np.nanmean(values, axis=0)
    residuals = (values - sample_mean) / np.sqrt(sample_mean)
    squares = np.linalg.svd(np.nan_to_num(residuals), compute_uv=False) ** 2

    n_cells, n_features = values.shape
    remaining = squares.sum() - np.cumsum(squares[:MOST_FACTORS])
    n_removed = 1 + np.arange(len(remaining))
    # A component takes at most about this much of the noise, by the law of Marchenko and Pastur.
    most_taken = (np.sqrt(n_cells) + np.sqrt(n_features)) ** 2
    n_free = np.count_nonzero(~np.isnan(values)) - n_features
    least_noise = n_free - n_removed * most_taken - MANY_ERRORS * np.sqrt(3 * values.size)
    return bool((remaining < STEADY_RATIO * least_noise).any())


def _may_be_a_small_scale(ranges: Ranges) -> bool:
    """Say whether a small table lacks the long tails and the unequal features that real counts have."""
    if ranges.count.max() > FEW_ROWS or len(ranges.count) > MOST_ITEMS:
        return False
    highest = ranges.maximum.max()
    is_dense = ranges.non_zero.sum() > DENSEST_PEAKS * ranges.count.sum()
    has_short_tail = highest <= SHORT_TAIL * np.median(ranges.total / ranges.count)
    shares_reach = highest <= SHARED_REACH * np.median(ranges.maximum)
    return bool(shares_reach and (has_short_tail or (highest <= SHORT_SCALE and is_dense)))


def _doubt_about_counts(ranges: Ranges) -> str | None:
    """Say what these values have that counts don't, if anything."""
    mean, variance, skewness = ranges.shape(ranges.count)
    if np.median(ranges.total / ranges.non_zero) > LARGEST_TYPICAL_COUNT:
        return "they are too large"
    if not ranges.nearly_whole:
        return f"{1 - ranges.whole_share:.0%} of the values that aren't zero are fractions"

    # However its mean varies between cells, a count is zero at least as often as a Poisson count is.
    fewest_zeros = ranges.count @ np.exp(-mean)
    n_zeros = (ranges.count - ranges.non_zero).sum()
    if n_zeros < fewest_zeros / 2 - MANY_EXPECTED:
        return "too few of them are zero"

    ceiling = ranges.maximum.max()
    n_at_ceiling = np.count_nonzero(ranges.maximum == ceiling)
    is_sparse = ranges.non_zero.sum() < DENSEST_PEAKS * ranges.count.sum()
    may_be_peaks = is_sparse and ceiling >= LOWEST_CAP and len(mean) > SURELY_ITEMS
    if n_at_ceiling > max(SHARED_CEILING * len(mean), 1) and not may_be_peaks:
        size = mean**2 / np.maximum(variance - mean, 1e-6 * mean)
        chance_above = special.betainc(ceiling + 1, size, mean / (mean + size))
        if ranges.count @ chance_above > MANY_EXPECTED:
            return f"they stop at {ceiling:g}, as a scale does"

    variation = np.sqrt(variance) / mean
    count_skewness = np.mean(variation * (2 - mean / np.maximum(variance, mean)))
    standard_error = np.sqrt(6 / ranges.count.mean() / min(len(mean), INDEPENDENT_FEATURES))
    least_skewness = min(count_skewness / 3, count_skewness - MANY_ERRORS * standard_error)
    if variation.mean() < NARROW_VARIATION and skewness.mean() < least_skewness:
        return "they lie symmetrically around their means"
    is_narrow = variation.mean() < NARROWEST_VARIATION and len(mean) <= MOST_ITEMS
    if is_narrow and skewness.mean() < SOME_ERRORS * standard_error:
        return "they vary little, and show none of the skew of counts"
    return None


def _is_too_skewed(ranges: Ranges) -> bool:
    """Judge by the shape of each feature's non-zero values, which no change of units alters."""
    judged = ranges.take(np.flatnonzero(ranges.non_zero >= FEWEST_JUDGED_VALUES))
    is_dense = ranges.non_zero.sum() > DENSEST_SPARSE * ranges.count.sum()
    # Dense logs and proportions are often skewed too, as for the markers of rare cells.
    may_be_logs = is_dense and ranges.maximum.max() <= LARGEST_LOG
    if may_be_logs or len(judged.count) < FEWEST_JUDGED_FEATURES:
        return False
    limit = DENSE_LIMIT if is_dense else SPARSE_LIMIT
    mean, variance, skewness = judged.shape(judged.non_zero)
    is_skewed = (skewness > limit.skewness) & (np.sqrt(variance) > HIGH_VARIATION * mean)
    return bool(np.average(is_skewed, weights=judged.non_zero) > limit.share)
