"""The rule for a modality's size factors, which a fit learns and then applies to any cells.

A cell's size factor is its weighted total over that of the average fitted cell. A feature's weight is its mean over its
variance, so that each counts by how well it measures depth. A rare gene counts in full. HBB, with thousands of counts
in some cells and none in others, counts about as much as one molecule does.

A few antibodies are nearly all markers, which no weights can mend. Such a panel gets a geometric mean, which is the
same rule for the logs of its counts.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._data.inputs import Aligned
from ..._data.matrices import unmasked
from ..._model.families import Family, Link
from ..._util.messages import logger
from . import format_1
from .absent import Expectations, stand_ins
from .detections import depths_from_detections, detection_rates
from .sums import columns_of_nan, depth_ratios, feature_sums

METHODS = ("none", "given", "weighted", "logs", *format_1.METHODS)

FEWEST_FEATURES = 5
"""A total over fewer is not taken for depth."""
FEWEST_COUNTS = 5
"""With fewer in a typical cell, its total says more about chance and biology than about depth."""
MOST_ITEMS = 250
"""A modality that is named Bernoulli gets size factors only with more features."""
SURELY_ITEMS = 100
"""Binary data with up to this many features aren't sequenced peaks."""
SURELY_PEAKS = 5000
"""Those with at least this many are."""
STEADY_DEPTH = 0.1
"""Where the cells' numbers of ones vary by less beyond chance, relative to their mean, there is no depth to remove."""
SMALL_PANEL = 50
"""The most features that get a geometric mean."""
DENSE_PANEL = 0.5
"""The least share of their values that must be positive for it."""
LEAST_OVERDISPERSION = 0.1
"""However steady a feature is, it weighs no more than one whose variance is `μ + 0.1 μ²`."""
LARGEST_ABSENT_SHARE = 0.5
"""Of the weighted total. New cells that lack features with more get a warning."""


@dataclass(frozen=True)
class Depth:
    """How a modality's size factors are found. A typical cell of the fitted data has size factor 1.

    `method` is `"none"`, `"given"`, `"weighted"`, `"logs"`, or one that only fits in format 1 have.
    Arrays are (input features,).
    """

    method: str
    profile: np.ndarray | None = None
    """Each feature's mean, or with `"logs"` its mean `log1p`."""
    typical: float = 1.0
    """The mean of the given values, or of the plain totals: the unit of any size factors that are given later."""
    weights: np.ndarray | None = None
    rates: np.ndarray | None = None
    """For binary values that say whether a count was positive: that count's mean."""

    @classmethod
    def learn(cls, aligned: Aligned, given: Any, family: type[Family]) -> Depth:
        """Choose the method. `given` is a size factor for each cell, `False` for none, or `None` to find them."""
        present = aligned.rows >= 0
        if given is False:
            return cls("none")
        if given is not None:
            return cls("given", typical=float(_checked(given, present)[present].mean()))
        n_features = aligned.matrix.shape[1]
        if n_features < FEWEST_FEATURES or (family.link is Link.LOGIT and n_features <= MOST_ITEMS):
            return cls("none")

        sums = feature_sums(aligned, take_logs=False)
        if sums.counts.sum() < FEWEST_COUNTS * present.sum():
            return cls("none")
        is_panel = n_features <= SMALL_PANEL and sums.n_positive >= DENSE_PANEL * sums.n_seen.sum()
        if is_panel and family.link is Link.LOG:
            logs = feature_sums(aligned, take_logs=True)
            weight = logs.means.mean() / max(logs.variances.mean(), LEAST_OVERDISPERSION)
            return cls("logs", profile=logs.means, weights=np.full(n_features, weight))

        means = sums.means
        variances = np.maximum(sums.variances, means + LEAST_OVERDISPERSION * means**2)
        weights = np.divide(means, variances, out=np.zeros(n_features), where=means > 0)
        rates = None
        if family.link is Link.CLOGLOG:
            rates = detection_rates(means, np.concatenate(sums.cell_means))
        return cls("weighted", profile=means, typical=float(means.sum()), weights=weights, rates=rates)

    def size_factors(self, name: str, aligned: Aligned, given: Any, expectations: Expectations | None) -> np.ndarray:
        """Find each cell's size factor, (cells,). Cells that lack the modality, or have no counts, get 1.

        `expectations` come from the finished fit, and are needed for cells that lack some of its features.
        """
        present = aligned.rows >= 0
        if self.method == "none" or not present.any():
            return np.ones(len(present))
        if given is not None and given is not False:
            return np.where(present, _checked(given, present) / self.typical, 1)
        if self.method == "given":
            raise ValueError(f"Modality {name!r} was fitted with given size factors, so these cells need them too.")
        assert self.profile is not None
        if self.method in format_1.METHODS:
            return format_1.Totals(self.method, self.profile, self.typical).size_factors(name, aligned)
        return self._from_weighted_totals(name, aligned, expectations)

    def _from_weighted_totals(self, name: str, aligned: Aligned, expectations: Expectations | None) -> np.ndarray:
        assert self.profile is not None and self.weights is not None
        columns = np.arange(len(self.profile)) if aligned.columns is None else aligned.columns
        is_present = columns >= 0
        if expectations is not None:
            # A column of NaN, as an outer join leaves, is an absent feature.
            is_present &= ~columns_of_nan(aligned)[columns]
        weights = self.weights[is_present]
        means = self.profile[is_present]
        expected_total = self.weights @ self.profile
        absent_share = (self.weights * self.profile)[~is_present].sum() / expected_total
        if absent_share > LARGEST_ABSENT_SHARE:
            logger.warning(
                "%s: these cells lack features that held %.0f%% of the evidence on depth, so their size factors "
                "and scores are less certain than reported.",
                name,
                100 * absent_share,
            )
        take_logs = self.method == "logs"
        multipliers = np.zeros(len(weights))
        if absent_share > 0:
            assert expectations is not None
            random_cells = expectations.of_random_cells(self.profile, take_logs)
            multipliers = stand_ins(random_cells, self.weights, self.profile, is_present)

        ratios, absent_totals = depth_ratios(aligned, columns[is_present], weights, means, multipliers, take_logs)
        sizes = ratios * (1 - absent_share) + np.maximum(absent_totals, 0) / expected_total
        has_counts = ratios > 0
        if take_logs:
            sizes = np.expm1(sizes * self.profile.mean()) / np.expm1(self.profile.mean())
        if self.rates is not None:
            depths = depths_from_detections(ratios, self.rates[is_present], means, weights)
            sizes[has_counts] *= depths[has_counts] / ratios[has_counts]
        return np.where(has_counts, sizes, 1)


def binary_data_have_depth(name: str, aligned: Aligned, given: Any) -> bool:
    """Say whether 0/1 values come from sequencing, or refuse to guess. `given` is as in `Depth.learn`."""
    if given is not None:
        return given is not False
    n_features = aligned.matrix.shape[1]
    if n_features <= SURELY_ITEMS:
        return False
    sums = feature_sums(aligned, take_logs=False)
    shares = np.concatenate(sums.cell_means)
    n_ones = n_features * shares[shares > 0]
    if n_ones.mean() < FEWEST_COUNTS:
        return False
    if n_features >= SURELY_PEAKS:
        return True
    if n_ones.var() - sums.variances.sum() < (STEADY_DEPTH * n_ones.mean()) ** 2:
        return False
    raise ValueError(
        f"Some cells of the binary modality {name!r} have many more ones than others, which may be depth or a factor. "
        "For sequenced data such as peaks, pass likelihood='cloglog', or the depths as `size_factor_key`. For items "
        "or mutations, pass size_factor_key=False."
    )


def _checked(given: Any, present: np.ndarray) -> np.ndarray:
    values = np.asarray(unmasked(given), dtype=float)
    if values.shape != present.shape:
        raise ValueError(f"Expected a size factor for each of {len(present)} cells, but got shape {values.shape}.")
    is_usable = np.isfinite(values) & (values > 0)
    n_bad = int((present & ~is_usable).sum())
    if n_bad:
        raise ValueError(
            f"{n_bad} cells have a size factor that is missing or not positive. Size factors aren't logged."
        )
    return values
