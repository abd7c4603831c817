"""Predictive checks: summaries of the data beside those of data simulated from the fit.

Matrices are (cells, features), over the features that are checked, with NaN where nothing was observed.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from .._fit.result import FitResult
from .._model.families import Link
from .._model.sampling import draw_latent
from .._posterior.cells import Posterior
from .._posterior.prediction import Prediction
from .._util.grouping import sum_by
from .._util.memory import require_memory
from .residuals import zero_of

LEVELS = special.ndtr(np.linspace(-3, 3, 25))
"""Of the quantiles of each modality's values."""
TAIL_LEVEL = 0.99
MOST_PAIRED = 50
"""Covariances are checked among this many features."""
MANY_ZEROS = 0.01
"""The share of zeros above which they are checked in a continuous modality too."""
ZERO_TOLERANCE = 1e-5
BYTES_PER_ENTRY = 64


class Replicator:
    """Holds some features of the posterior's cells, and draws them anew, with the same gaps."""

    def __init__(self, fit: FitResult, posterior: Posterior, features: np.ndarray) -> None:
        problem = posterior.problem
        n_entries = problem.n_cells * len(features)
        require_memory(BYTES_PER_ENTRY * n_entries, "This check", "Lower `max_cells` or `max_features`.")
        self.fit = fit
        self.posterior = posterior
        self.features = features
        self.parameters = posterior.parameters.take(features)
        self.modality_of_feature = problem.modality_of_feature[features]
        self.log_size = problem.log_size[:, self.modality_of_feature]
        self.is_discrete = problem.by_feature(lambda family: family.is_discrete)[features]
        self.observed = problem.blocks.per_cell(posterior.total(partial(_values_of_tile, features)), problem.n_cells)

    def draw(self, rng: np.random.Generator, same_scores: bool = False) -> np.ndarray:
        """Draw new donors and cells, or new offsets and noise around a draw of the cells' own scores."""
        problem = self.posterior.problem
        scores, offsets = draw_latent(self.parameters, problem.hierarchy, problem.design, rng)
        if same_scores:
            n_factors = self.fit.n_factors
            errors = self.posterior.draw_errors(1, n_factors, rng)[0]
            scores[:, :n_factors] = self.posterior.scores[:, :n_factors] + errors
        values = np.hstack([problem.design, scores]) @ self.parameters.slopes.T
        values += offsets[problem.hierarchy.sample_of_cell] + self.log_size

        # Each modality's η gives way to a draw from its family.
        schema = self.fit.schema
        for index, modality in enumerate(schema.modalities):
            columns = np.flatnonzero(self.modality_of_feature == index)
            family = modality.family(self.features[columns] - schema.spans[index].start)
            values[:, columns] = family.sample(values[:, columns], self.parameters.noise(columns), rng)
        return np.where(np.isnan(self.observed), np.nan, values)


def _values_of_tile(features: np.ndarray, predictions: list[Prediction]) -> list[np.ndarray]:
    values = np.hstack([prediction.values for prediction in predictions])
    return [values[:, features]]


class Statistics:
    """The statistics of a matrix, on a scale where the data's features have mean 0 and SD 1.

    Counts are divided by their size factors and put through `log1p` first. `labels` names all fitted features, and
    `groups` gives each cell's group to contrast.
    """

    def __init__(self, replicator: Replicator, labels: np.ndarray, groups: pd.Categorical | None) -> None:
        problem = replicator.posterior.problem
        self.replicator = replicator
        self.groups = groups
        self.hierarchy = problem.hierarchy
        self.labels = labels[replicator.features]
        self.seen = ~np.isnan(replicator.observed)
        modality_names = np.array([modality.name for modality in problem.modalities], dtype=object)
        self.modalities = modality_names[replicator.modality_of_feature]
        self.zero = np.concatenate([zero_of(modality) for modality in problem.modalities])[replicator.features]

        is_count = problem.by_feature(lambda family: family.link is Link.LOG)[replicator.features]
        self.count_columns = np.flatnonzero(is_count)
        self.size_factors = np.exp(replicator.log_size[:, self.count_columns])
        logged = self._logged(replicator.observed)
        self.center = np.nanmean(logged, axis=0)
        sd = np.nanstd(logged, axis=0)
        self.scale = np.where(sd > 0, sd, 1)

    def of(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the statistics that `rows` describes, but for the contrasts."""
        scaled = self._scaled(values)
        yield self._covariances(scaled)
        for name in pd.unique(self.modalities):
            yield np.quantile(scaled[self.seen & (self.modalities == name)], LEVELS)
        yield self._tails(scaled)
        zero_shares = self._is_zero(values).sum(axis=0) / self.seen.sum(axis=0)
        yield zero_shares[self.has_zeros]
        if self.hierarchy.has_donors:
            donor_means = self._means(self.hierarchy.donor_of_cell, scaled, self.hierarchy.n_donors)
            yield pd.DataFrame(donor_means).std().to_numpy()

    def contrasts(self, values: np.ndarray) -> np.ndarray:
        """Subtract the first group's means from each other group's."""
        assert self.groups is not None
        # Cells with no group have the code -1. They get a first row, which is dropped.
        codes = self.groups.codes.astype(np.intp) + 1
        means = self._means(codes, self._scaled(values), len(self.groups.categories) + 1)[1:]
        return (means[1:] - means[0]).ravel()

    def rows(self) -> pd.DataFrame:
        """Describe each statistic, with the contrasts last."""
        first_places, second_places = np.triu_indices(len(self.paired), 1)
        first = self.paired[first_places]
        second = self.paired[second_places]
        in_one_modality = self.modalities[first] == self.modalities[second]
        pair_modalities = np.where(in_one_modality, self.modalities[first], "across")
        tables = [_rows("covariance", pair_modalities, feature=self.labels[first], detail=self.labels[second])]
        for name in pd.unique(self.modalities):
            tables.append(_rows("quantile", name, detail=[f"{level:.4f}" for level in LEVELS]))
        tables.append(_rows("tail", self.modalities, feature=self.labels))
        tables.append(_rows("zeros", self.modalities[self.has_zeros], feature=self.labels[self.has_zeros]))
        if self.hierarchy.has_donors:
            tables.append(_rows("donor_spread", self.modalities, feature=self.labels))
        if self.groups is not None:
            baseline = self.groups.categories[0]
            for level in self.groups.categories[1:]:
                tables.append(_rows("contrast", self.modalities, feature=self.labels, detail=f"{level} - {baseline}"))
        return pd.concat([table for table in tables if len(table)], ignore_index=True)

    @cached_property
    def paired(self) -> np.ndarray:
        """The features that the factors explain best in each modality, since most others barely covary."""
        fit = self.replicator.fit
        explained = fit.variance_parts[:, : fit.n_factors].sum(axis=1) / fit.total_variance
        by_modality = pd.Series(explained[self.replicator.features]).groupby(self.replicator.modality_of_feature)
        rank = by_modality.rank(method="first", ascending=False).to_numpy()
        return np.sort(np.argsort(rank, kind="stable")[:MOST_PAIRED])

    @cached_property
    def has_zeros(self) -> np.ndarray:
        """The features of modalities that can or do have many zeros."""
        feature_shares = pd.Series(self._is_zero(self.replicator.observed).mean(axis=0))
        modality_shares = feature_shares.groupby(self.modalities).transform("mean").to_numpy()
        return self.replicator.is_discrete | (modality_shares > MANY_ZEROS)

    def _covariances(self, scaled: np.ndarray) -> np.ndarray:
        """Find the covariance within samples of each two of the `paired` features."""
        sample_of_cell = self.hierarchy.sample_of_cell
        sample_means = self._means(sample_of_cell, scaled, self.hierarchy.n_samples)[:, self.paired]
        seen = self.seen[:, self.paired].astype(float)
        centred = np.nan_to_num(scaled[:, self.paired] - sample_means[sample_of_cell]) * seen
        covariances = centred.T @ centred / np.maximum(seen.T @ seen, 1)
        return covariances[np.triu_indices(len(self.paired), 1)]

    def _tails(self, scaled: np.ndarray) -> np.ndarray:
        """Find each feature's observed value nearest to its `TAIL_LEVEL` quantile."""
        ordered = np.sort(np.where(self.seen, scaled, np.inf), axis=0)
        ranks = np.rint(TAIL_LEVEL * (self.seen.sum(axis=0) - 1)).astype(np.intp)
        return ordered[ranks, np.arange(len(ranks))]

    def _is_zero(self, values: np.ndarray) -> np.ndarray:
        return np.abs(values - self.zero) < ZERO_TOLERANCE

    def _logged(self, values: np.ndarray) -> np.ndarray:
        logged = values.copy()
        logged[:, self.count_columns] = np.log1p(values[:, self.count_columns] / self.size_factors)
        return logged

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        """Standardise, with zero where nothing was observed."""
        return np.where(self.seen, (self._logged(values) - self.center) / self.scale, 0)

    def _means(self, groups: np.ndarray, scaled: np.ndarray, n_groups: int) -> np.ndarray:
        """Average the observed values, (groups, features), with NaN where a group has none."""
        counts = sum_by(groups, self.seen, n_groups)
        return sum_by(groups, scaled, n_groups) / np.where(counts > 0, counts, np.nan)


def _rows(statistic: str, modality: Any, *, feature: Any = "", detail: Any = "") -> pd.DataFrame:
    """Describe the values of one statistic. Each column is one text for all of them, or one for each."""
    return pd.DataFrame({"statistic": statistic, "modality": modality, "feature": feature, "detail": detail})


def predictive_table(described: Statistics, n_simulations: int, rng: np.random.Generator) -> pd.DataFrame:
    """Set each statistic of the data beside the simulations' median and central 95%."""
    data = described.replicator.observed
    parts = list(described.of(data))
    if described.groups is not None:
        parts.append(described.contrasts(data))
    observed = np.concatenate(parts)

    simulated = [_simulate(described, rng) for _ in range(n_simulations)]
    # Weibull's positions make this a 95% range for one more draw: the least and the most of 39.
    low, expected, high = np.quantile(simulated, [0.025, 0.5, 0.975], axis=0, method="weibull")
    table = described.rows().assign(observed=observed, expected=expected, low=low, high=high)
    table["outside"] = (observed < low - 1e-9) | (observed > high + 1e-9)
    return table.dropna(subset=["observed", "expected"]).reset_index(drop=True)


def _simulate(described: Statistics, rng: np.random.Generator) -> np.ndarray:
    """Find all statistics of one simulation."""
    parts = list(described.of(described.replicator.draw(rng)))
    if described.groups is not None:
        # New cells would belong to no group, so contrasts come from a draw around the cells' own scores.
        parts.append(described.contrasts(described.replicator.draw(rng, same_scores=True)))
    return np.concatenate(parts)


def by_statistic(table: pd.DataFrame) -> pd.DataFrame:
    """Summarise each statistic in each modality."""
    differences = table["observed"] - table["expected"]
    grouped = table.assign(difference=differences, square=differences**2).groupby(["statistic", "modality"], sort=False)
    summary = grouped.agg(
        n=("outside", "size"),
        outside=("outside", "mean"),
        bias=("difference", "mean"),
        error=("square", "mean"),
    )
    summary["error"] = np.sqrt(summary["error"])
    return summary.reset_index()
