"""Improves the model's imputation of one modality, by what the cells that have it show.

A refinement is learnt for one kind of hole: gaps in cells that have the modality, or cells that lack it. It adds the
links between single features. In a small cohort it then mixes the result with a regression on all other features.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import optimize

from ..._model.families import Link
from ..._util.subsample import budget, pick
from ..cells import Posterior
from ..prediction import Prediction
from .corrected import Corrector, Tile
from .links import Links
from .regression import Regression

FEWEST_CELLS = 10
MOST_CELLS = 4000
MOST_ENTRIES = 2**23
MOST_SOURCES = 5000
"""Of each modality. Those that say the most of the factors are taken."""
SMALL_COHORT = 1000
MOST_REGRESSED_CELLS = 400
FARTHEST = 5
"""In standard deviations. Values beyond it count as this far when they are learnt from."""
UNTRUSTED_LEVERAGE = 0.25
"""With so many slopes for each value, the model looks good on its own cells whether it is or not."""
LEAST_SHARE = 0.1
"""Of a count's mean or an outcome's chance, that a correction leaves."""
POOLED_CELLS = 10
"""A feature's error is drawn toward its modality's with the weight of this many cells."""


class _Arrays(NamedTuple):
    """For some cells. The first three are (cells, targets), in the data's units, and the others (cells, sources)."""

    mean: np.ndarray
    variance: np.ndarray
    values: np.ndarray
    residuals: np.ndarray
    source_values: np.ndarray


class Refinement:
    """Learns on construction, for all of a modality's features, so that no result depends on which are asked for."""

    def __init__(self, corrector: Corrector, posterior: Posterior, index: int, *, of_gaps: bool) -> None:
        problem = posterior.problem
        targets = np.flatnonzero(problem.modalities[index].present)
        self.index = index
        self.targets = targets
        self.of_gaps = of_gaps
        self.family = problem.modalities[index].family
        ranges = problem.modalities[index].ranges
        self.largest = np.inf if ranges is None else np.maximum(ranges.maximum[targets], 1)
        self.links: Links | None = None
        self.mix: _Mix | None = None

        weight = posterior.weight.sum(axis=0) / np.maximum(problem.n_cells_of_feature, 1)
        self.sources = _choose_sources(posterior, weight, None if of_gaps else index)
        pool = np.flatnonzero(problem.observed[:, index] & (of_gaps | (problem.observed.sum(axis=1) > 1)))
        if len(pool) < FEWEST_CELLS or len(self.sources) == 0 or len(targets) == 0:
            return
        n_cells = budget(len(self.sources) + len(targets), MOST_ENTRIES, MOST_REGRESSED_CELLS, MOST_CELLS)
        pieces = posterior.total(partial(self._training_arrays, corrector), pick(pool, n_cells, rng=None))
        known = _Arrays(*(np.concatenate(arrays) for arrays in zip(*pieces, strict=True)))

        features = problem.modalities[index].features.start + targets
        own_source = np.where(np.isin(features, self.sources), np.searchsorted(self.sources, features), -1)
        left, right = _implied_correlation(corrector, weight, problem.observed[pool].sum(axis=0) > 0)
        errors = np.clip((known.values - known.mean) / np.sqrt(known.variance), -FARTHEST, FARTHEST)
        self.links = Links.learn(errors, known.residuals, own_source, (of_gaps * left[features], right[self.sources]))

        # A regression on a few projected cells would be no match for a model that was fitted to many.
        assert corrector.calibration is not None
        n_fitted = corrector.calibration.information.n_within[index]
        if max(n_fitted, len(pool)) <= SMALL_COHORT and 2 * len(pool) >= n_fitted and self.family.link is not Link.LOG:
            rows = pick(np.arange(len(errors)), MOST_REGRESSED_CELLS, rng=None)
            n_values = n_fitted * np.mean(~np.isnan(errors), axis=0)
            leverage = posterior.parameters.slopes.shape[1] / np.maximum(n_values, 1)
            linked = self._linked(_Arrays(*(values[rows] for values in known)))
            self.mix = _Mix.learn(linked, leverage, problem.modality_of_feature[self.sources], own_source)

    def refine(self, tile: Tile, mean: np.ndarray, variance: np.ndarray) -> None:
        """Improve the model's results for this kind of hole, in place. They cover all of the modality's features."""
        is_hole = np.isnan(tile.predictions[self.index].values[:, self.targets])
        is_hole &= tile.observed[:, self.index, None] == self.of_gaps
        if self.links is None or not is_hole.any():
            return
        arrays = self._linked(self._arrays(tile, mean, variance))
        if self.mix is not None:
            arrays = self.mix.apply(arrays)
        arrays = self._within_support(arrays, mean[:, self.targets])
        mean[:, self.targets] = np.where(is_hole, arrays.mean, mean[:, self.targets])
        variance[:, self.targets] = np.where(is_hole, arrays.variance, variance[:, self.targets])

    def _within_support(self, arrays: _Arrays, of_model: np.ndarray) -> _Arrays:
        """Keep counts plausible, and keep a linear correction from making an outcome impossible."""
        if not self.family.is_discrete:
            return arrays
        if self.family.link is Link.LOG:
            mean = np.maximum(arrays.mean, LEAST_SHARE * of_model)
            # At a typical depth no mean is above every count, as the exponential of an extrapolated η can be.
            return arrays._replace(mean=mean if self.of_gaps else np.minimum(mean, self.largest))
        if self.mix is None:
            chance = np.clip(arrays.mean, LEAST_SHARE * of_model, 1 - LEAST_SHARE * (1 - of_model))
        else:
            base_rate = self.mix.of_targets.mean.clip(1 / MOST_REGRESSED_CELLS, 1 - 1 / MOST_REGRESSED_CELLS)
            chance = np.clip(arrays.mean, LEAST_SHARE * base_rate, 1 - LEAST_SHARE * (1 - base_rate))
        return arrays._replace(mean=chance, variance=chance * (1 - chance))

    def _training_arrays(self, corrector: Corrector, predictions: list[Prediction]) -> list[_Arrays]:
        tile = corrector.tile(predictions)
        if not self.of_gaps:
            tile = corrector.hiding(tile, self.index)
        return [self._arrays(tile, *corrector.expected(tile, self.index, left_out=self.of_gaps))]

    def _arrays(self, tile: Tile, mean: np.ndarray, variance: np.ndarray) -> _Arrays:
        residuals = []
        source_values = []
        for prediction in tile.predictions:
            span = prediction.modality.features
            columns = self.sources[(self.sources >= span.start) & (self.sources < span.stop)] - span.start
            if len(columns) == 0:
                continue
            values = prediction.values[:, columns]
            pearson = prediction.sites.gradient[:, columns] / np.sqrt(prediction.sites.weight[:, columns] + 1e-12)
            residuals.append(np.where(np.isnan(values), np.nan, np.clip(pearson, -FARTHEST, FARTHEST)))
            if prediction.modality.family.link is Link.LOG:
                values = np.log1p(values / np.exp(prediction.log_size[:, None]))
            source_values.append(values)
        return _Arrays(
            mean=mean[:, self.targets],
            variance=variance[:, self.targets],
            values=tile.predictions[self.index].raw_values[:, self.targets],
            residuals=np.hstack(residuals),
            source_values=np.hstack(source_values),
        )

    def _linked(self, arrays: _Arrays) -> _Arrays:
        assert self.links is not None
        return arrays._replace(
            mean=arrays.mean + np.sqrt(arrays.variance) * self.links.predict(arrays.residuals),
            variance=arrays.variance * (1 - self.links.explained),
        )


class _Scale(NamedTuple):
    """Each column's mean and standard deviation."""

    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> _Scale:
        masked = np.ma.masked_invalid(values)
        sd = masked.std(axis=0).filled(0)
        return cls(masked.mean(axis=0).filled(0), np.where(sd > 0, sd, np.inf))

    def standardise(self, values: np.ndarray) -> np.ndarray:
        return (values - self.mean) / self.sd


class _Mix(NamedTuple):
    """A weighted sum of how far the model and the regression put a value from its feature's mean."""

    regression: Regression
    of_targets: _Scale
    of_sources: _Scale
    weights: np.ndarray
    variance_ratio: np.ndarray
    """Of each target's mean squared error to the model's variance."""

    @classmethod
    def learn(cls, known: _Arrays, leverage: np.ndarray, modality: np.ndarray, own_source: np.ndarray) -> _Mix:
        """Weigh the two by how well they predict. `leverage` is each target's slopes over its values."""
        of_targets = _Scale.of(known.values)
        of_sources = _Scale.of(known.source_values)
        targets = of_targets.standardise(known.values)
        regression = Regression.learn(targets, of_sources.standardise(known.source_values), modality, own_source)
        # The model's slopes were fitted to these very values. So were its scores, which no formula undoes.
        by_model = targets - (targets - of_targets.standardise(known.mean)) / np.maximum(1 - leverage, 0.1)
        most_of_model = max(1 - np.median(leverage) / UNTRUSTED_LEVERAGE, 1e-6)

        seen = ~np.isnan(targets)
        predictions = np.stack([by_model, regression.left_out], axis=-1)
        weights = optimize.lsq_linear(predictions[seen], targets[seen], (0, [most_of_model, 1]), method="bvls").x
        weights /= max(weights.sum(), 1)
        squares = np.where(seen, targets - predictions @ weights, 0) ** 2
        claimed = np.where(seen, known.variance / of_targets.sd**2, 0).sum(axis=0)
        n_seen = seen.sum(axis=0)
        ratios = squares.sum(axis=0) / np.maximum(claimed, 1e-300)
        pooled = squares.sum() / max(claimed.sum(), 1e-300)
        variance_ratio = (n_seen * ratios + POOLED_CELLS * pooled) / (n_seen + POOLED_CELLS)
        return cls(regression, of_targets, of_sources, weights, variance_ratio)

    def apply(self, arrays: _Arrays) -> _Arrays:
        """Mix, for the targets that varied among the cells that were learnt from."""
        sources = self.of_sources.standardise(arrays.source_values)
        by_regression = self.regression.predict(sources)
        mixed = self.weights[0] * self.of_targets.standardise(arrays.mean) + self.weights[1] * by_regression
        varied = np.isfinite(self.of_targets.sd)
        mean = self.of_targets.mean + np.where(varied, self.of_targets.sd, 0) * mixed
        novelty = np.maximum(self.regression.relative_variance(sources), 1)[:, None]
        variance = arrays.variance * self.variance_ratio * (1 + self.weights[1] * (novelty - 1))
        return arrays._replace(
            mean=np.where(varied, mean, arrays.mean), variance=np.where(varied, variance, arrays.variance)
        )


def _choose_sources(posterior: Posterior, weight: np.ndarray, without: int | None) -> np.ndarray:
    """List the features to predict from, in all modalities but that one."""
    signal = weight * (posterior.parameters.loadings**2).sum(axis=1)
    is_source = np.zeros(len(signal), dtype=bool)
    for index, modality in enumerate(posterior.problem.modalities):
        strongest = np.argsort(-signal[modality.features], kind="stable")[:MOST_SOURCES]
        is_source[modality.features.start + strongest] = index != without
    return np.flatnonzero(is_source & (weight > 0))


def _implied_correlation(
    corrector: Corrector, weight: np.ndarray, modalities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Factor the correlation that residuals have for being taken from the same scores, as `-left @ right.T`."""
    assert corrector.calibration is not None
    covariance = corrector.calibration.information.model_covariance(modalities)
    loadings = corrector.parameters.loadings[:, : len(covariance)] * np.sqrt(weight)[:, None]
    leverage = (loadings @ covariance * loadings).sum(axis=1)
    loadings /= np.sqrt(np.maximum(1 - leverage, 1e-6))[:, None]
    return loadings @ covariance, loadings
