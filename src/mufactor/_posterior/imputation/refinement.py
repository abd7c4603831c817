"""Improves the model's imputation of one modality, by what the cells that have it show.

A refinement is learnt for one kind of hole: gaps in cells that have the modality, or cells that lack it. It adds the
links between single features. In a small cohort it then mixes the result with a regression on all other features, as
far as that predicts better.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import optimize

from ..._model.families import Link
from ..._util.subsample import budget, pick
from ..calibration import SIGNIFICANT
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
    """Learns on construction. `targets` are positions within the modality."""

    def __init__(
        self, posterior: Posterior, corrector: Corrector, index: int, targets: np.ndarray, *, of_gaps: bool
    ) -> None:
        problem = posterior.problem
        self.index = index
        self.targets = targets
        self.of_gaps = of_gaps
        self.family = problem.modalities[index].family
        self.links: Links | None = None
        self.mix: _Mix | None = None

        weight = posterior.weight.sum(axis=0) / np.maximum(problem.observed.sum(axis=0), 1)[problem.modality_of_feature]
        self.sources = _choose_sources(posterior, weight, None if of_gaps else index)
        pool = np.flatnonzero(problem.observed[:, index] & (of_gaps | (problem.observed.sum(axis=1) > 1)))
        if len(pool) < FEWEST_CELLS or len(self.sources) == 0:
            return
        n_cells = budget(len(self.sources) + len(targets), MOST_ENTRIES, MOST_REGRESSED_CELLS, MOST_CELLS)
        pieces = posterior.total(partial(self._training_arrays, corrector), pick(pool, n_cells, rng=None))
        known = _Arrays(*(np.concatenate(arrays) for arrays in zip(*pieces, strict=True)))

        features = problem.modalities[index].features.start + targets
        own_source = np.where(np.isin(features, self.sources), np.searchsorted(self.sources, features), -1)
        left, right = _implied_correlation(corrector, weight, problem.observed[pool].sum(axis=0) > 0)
        errors = np.clip((known.values - known.mean) / np.sqrt(known.variance), -FARTHEST, FARTHEST)
        self.links = Links.learn(errors, known.residuals, own_source, (of_gaps * left[features], right[self.sources]))

        if len(pool) <= SMALL_COHORT and self.family.link is not Link.LOG:
            rows = pick(np.arange(len(errors)), MOST_REGRESSED_CELLS, rng=None)
            n_values = np.count_nonzero(~np.isnan(errors), axis=0) * len(pool) / len(errors)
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
        if self.family.is_discrete:
            highest = np.inf if self.family.link is Link.LOG else 1
            np.clip(arrays.mean, 0, highest, out=arrays.mean)
        mean[:, self.targets] = np.where(is_hole, arrays.mean, mean[:, self.targets])
        variance[:, self.targets] = np.where(is_hole, arrays.variance, variance[:, self.targets])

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
    def learn(cls, known: _Arrays, leverage: np.ndarray, modality: np.ndarray, own_source: np.ndarray) -> _Mix | None:
        """Give `None` unless a mix beats the model by more than chance."""
        of_targets = _Scale.of(known.values)
        of_sources = _Scale.of(known.source_values)
        targets = of_targets.standardise(known.values)
        regression = Regression.learn(targets, of_sources.standardise(known.source_values), modality, own_source)
        # The model's slopes were fitted to these very values.
        by_model = targets - (targets - of_targets.standardise(known.mean)) / np.maximum(1 - leverage, 0.1)

        seen = ~np.isnan(targets)
        predictions = np.stack([by_model, regression.left_out], axis=-1)
        weights = optimize.nnls(predictions[seen], targets[seen])[0]
        weights /= max(weights.sum(), 1)
        squares = np.where(seen, targets - predictions @ weights, 0) ** 2
        gains = (np.where(seen, targets - by_model, 0) ** 2 - squares).sum(axis=1)
        if not gains.mean() > SIGNIFICANT * gains.std() / np.sqrt(len(gains)):
            return None

        ratios = np.where(seen, squares * np.nan_to_num(of_targets.sd, posinf=0) ** 2 / known.variance, 0)
        pooled = ratios.sum() / seen.sum()
        variance_ratio = (ratios.sum(axis=0) + POOLED_CELLS * pooled) / (seen.sum(axis=0) + POOLED_CELLS)
        return cls(regression, of_targets, of_sources, weights, variance_ratio)

    def apply(self, arrays: _Arrays) -> _Arrays:
        """Mix, for the targets that varied among the cells that were learnt from."""
        by_regression = self.regression.predict(self.of_sources.standardise(arrays.source_values))
        mixed = self.weights[0] * self.of_targets.standardise(arrays.mean) + self.weights[1] * by_regression
        varied = np.isfinite(self.of_targets.sd)
        mean = self.of_targets.mean + np.where(varied, self.of_targets.sd, 0) * mixed
        return arrays._replace(
            mean=np.where(varied, mean, arrays.mean),
            variance=arrays.variance * np.where(varied, self.variance_ratio, 1),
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
