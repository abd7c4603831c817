"""Predictive checks: summaries of the data beside those of data simulated from the fit."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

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
MOST_PAIRED = 50


class Replicator:
    """Holds some features of the posterior's cells, and draws them anew, with the same gaps."""

    def __init__(self, fit: FitResult, posterior: Posterior, features: np.ndarray) -> None:
        problem = posterior.problem
        require_memory(64 * problem.n_cells * len(features), "This check", "Lower `max_cells` or `max_features`.")
        self.fit, self.posterior, self.features = fit, posterior, features
        self.parameters, self.owner = posterior.parameters.take(features), problem.modality_of_feature[features]
        self.log_size, self.discrete = (
            problem.log_size[:, self.owner],
            problem.by_feature(lambda family: family.is_discrete)[features],
        )
        self.observed = problem.blocks.per_cell(posterior.total(_Values(features)), problem.n_cells)

    def draw(self, rng: np.random.Generator, same_scores: bool = False) -> np.ndarray:
        """Draw new donors and cells, or new offsets and noise around a draw of the cells' own scores."""
        problem, schema = self.posterior.problem, self.fit.schema
        scores, offsets = draw_latent(self.parameters, problem.hierarchy, problem.design, rng)
        if same_scores:
            n_factors = self.fit.structure.n_factors
            scores[:, :n_factors] = (
                self.posterior.scores[:, :n_factors] + self.posterior.draw_errors(1, n_factors, rng)[0]
            )
        values = np.hstack([problem.design, scores]) @ self.parameters.slopes.T
        values += offsets[problem.hierarchy.sample_of_cell] + self.log_size
        for index, (modality, span) in enumerate(zip(schema.modalities, schema.spans, strict=True)):
            own = np.flatnonzero(self.owner == index)
            values[:, own] = modality.family(self.features[own] - span.start).sample(
                values[:, own], self.parameters.noise(own), rng
            )
        return np.where(np.isnan(self.observed), np.nan, values)


class _Values:
    def __init__(self, features: np.ndarray) -> None:
        self.features = features

    def __call__(self, predictions: list[Prediction]) -> list[np.ndarray]:
        return [np.hstack([prediction.values for prediction in predictions])[:, self.features]]


class Statistics:
    """The statistics of a matrix, on a scale where the data's features have mean 0 and SD 1.

    Counts are divided by their size factors and put through `log1p` first.
    """

    def __init__(self, replicator: Replicator, labels: np.ndarray, groups: pd.Categorical | None) -> None:
        problem = replicator.posterior.problem
        self.replicator, self.groups, self.hierarchy = replicator, groups, problem.hierarchy
        self.labels, self.seen = labels[replicator.features], ~np.isnan(replicator.observed)
        self.modalities = np.array([modality.name for modality in problem.modalities], dtype=object)[replicator.owner]
        self.zero = np.concatenate([zero_of(modality) for modality in problem.modalities])[replicator.features]
        is_count = np.array([m.family.link is Link.LOG for m in problem.modalities])
        self.counts = np.flatnonzero(is_count[replicator.owner])
        self.sizes = np.exp(replicator.log_size[:, self.counts])
        logged = self._logged(replicator.observed)
        self.center, sd = np.nanmean(logged, axis=0), np.nanstd(logged, axis=0)
        self.scale = np.where(sd > 0, sd, 1)

    def of(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the statistics that `rows` describes, but for the contrasts."""
        scaled, hierarchy = self._scaled(values), self.hierarchy
        means = self._means(hierarchy.sample_of_cell, scaled, hierarchy.n_samples)
        seen = self.seen[:, self.paired].astype(float)
        paired = np.nan_to_num(scaled[:, self.paired] - means[:, self.paired][hierarchy.sample_of_cell]) * seen
        yield (paired.T @ paired / np.maximum(seen.T @ seen, 1))[np.triu_indices(len(self.paired), 1)]
        for name in pd.unique(self.modalities):
            yield np.quantile(scaled[self.seen & (self.modalities == name)], LEVELS)
        ordered, rank = np.sort(np.where(self.seen, scaled, np.inf), axis=0), 0.99 * (self.seen.sum(axis=0) - 1)
        yield ordered[np.rint(rank).astype(np.intp), np.arange(len(rank))]
        yield (self._is_zero(values).sum(axis=0) / self.seen.sum(axis=0))[self.has_zeros]
        if hierarchy.has_donors:
            yield pd.DataFrame(self._means(hierarchy.donor_of_cell, scaled, hierarchy.n_donors)).std().to_numpy()

    def contrasts(self, values: np.ndarray) -> np.ndarray:
        """Subtract the first group's means from each other group's."""
        assert self.groups is not None
        means = self._means(
            self.groups.codes.astype(np.intp) + 1, self._scaled(values), len(self.groups.categories) + 1
        )
        return (means[2:] - means[1]).ravel()

    def rows(self) -> pd.DataFrame:
        """Describe each statistic, with the contrasts last."""
        first, second = (self.paired[side] for side in np.triu_indices(len(self.paired), 1))
        same = self.modalities[first] == self.modalities[second]
        parts = [
            ("covariance", np.where(same, self.modalities[first], "across"), self.labels[first], self.labels[second])
        ]
        parts += [("quantile", name, "", [f"{level:.4f}" for level in LEVELS]) for name in pd.unique(self.modalities)]
        parts += [("tail", self.modalities, self.labels, "")]
        parts += [("zeros", self.modalities[self.has_zeros], self.labels[self.has_zeros], "")]
        parts += [("donor_spread", self.modalities, self.labels, "")] * self.hierarchy.has_donors
        if self.groups is not None:
            baseline, *others = self.groups.categories
            parts += [("contrast", self.modalities, self.labels, f"{level} - {baseline}") for level in others]
        columns = ["statistic", "modality", "feature", "detail"]
        tables = (pd.DataFrame(dict(zip(columns, part, strict=True))) for part in parts)
        return pd.concat([table for table in tables if len(table)], ignore_index=True)

    @cached_property
    def paired(self) -> np.ndarray:
        """The features that the factors explain best in each modality, since most others barely covary."""
        replicator = self.replicator
        parts = replicator.fit.variance_parts
        share = (parts[:, : replicator.fit.structure.n_factors].sum(axis=1) / parts.sum(axis=1))[replicator.features]
        rank = pd.Series(-share).groupby(replicator.owner).rank(method="first").to_numpy()
        return np.sort(np.argsort(rank, kind="stable")[:MOST_PAIRED])

    @cached_property
    def has_zeros(self) -> np.ndarray:
        """The features of modalities that can or do have many zeros."""
        share = (
            pd.Series(self._is_zero(self.replicator.observed).mean(axis=0)).groupby(self.modalities).transform("mean")
        )
        return self.replicator.discrete | (share.to_numpy() > 0.01)

    def _is_zero(self, values: np.ndarray) -> np.ndarray:
        return np.abs(values - self.zero) < 1e-5

    def _logged(self, values: np.ndarray) -> np.ndarray:
        values = values.copy()
        values[:, self.counts] = np.log1p(values[:, self.counts] / self.sizes)
        return values

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.seen, (self._logged(values) - self.center) / self.scale, 0)

    def _means(self, groups: np.ndarray, scaled: np.ndarray, n_groups: int) -> np.ndarray:
        counts = sum_by(groups, self.seen, n_groups)
        return sum_by(groups, scaled, n_groups) / np.where(counts > 0, counts, np.nan)


def predictive_table(described: Statistics, n_simulations: int, rng: np.random.Generator) -> pd.DataFrame:
    """Set each statistic of the data beside the simulations' median and central 95%."""
    replicator = described.replicator

    def statistics(of_cells: np.ndarray, of_scores: np.ndarray) -> np.ndarray:
        contrasts = [] if described.groups is None else [described.contrasts(of_scores)]
        return np.concatenate([*described.of(of_cells), *contrasts])

    def simulated() -> np.ndarray:
        values = replicator.draw(rng)
        return statistics(values, values if described.groups is None else replicator.draw(rng, same_scores=True))

    observed, draws = statistics(replicator.observed, replicator.observed), [simulated() for _ in range(n_simulations)]
    # Weibull's positions make this a 95% range for one more draw: the least and the most of 39.
    low, expected, high = np.quantile(draws, [0.025, 0.5, 0.975], axis=0, method="weibull")
    table = described.rows().assign(observed=observed, expected=expected, low=low, high=high)
    table["outside"] = (observed < low - 1e-9) | (observed > high + 1e-9)
    return table.dropna(subset=["observed", "expected"]).reset_index(drop=True)


def by_statistic(table: pd.DataFrame) -> pd.DataFrame:
    """Summarise each statistic in each modality."""
    errors = table.assign(
        bias=table["observed"] - table["expected"], error=(table["observed"] - table["expected"]) ** 2
    )
    summary = errors.groupby(["statistic", "modality"], sort=False).agg(
        n=("outside", "size"), outside=("outside", "mean"), bias=("bias", "mean"), error=("error", "mean")
    )
    return summary.assign(error=np.sqrt(summary["error"])).reset_index()
