"""Which of a fit's factors are above the noise, judged mostly from its estimates."""

from __future__ import annotations

import numpy as np
import scipy.linalg

from ..._model.structure import Structure
from ..._posterior.donors import DonorPosterior
from ..._prepare.schema import Schema
from ..._util import linalg
from ..engine import Engine
from ..exact.covariance import WithinCovariance
from ..exact.engine import ExactEngine
from ..priors import PSI_DF, PSI_SHARE
from .between import split_between
from .cells import screen
from .edge import Split, noise_limit, split_at_edge, split_by_modality, with_own

CLEAR_MULTIPLE = 4
"""Of the strength of the edge. Cells of unequal noise don't give a direction that is stronger than this."""
DEPTH_SHARE = 0.5
"""A direction with more of its square in shifts of whole modalities is an error of their size factors."""


class Support:
    """Sets the covariance that a fit implies against what noise gives. Its loadings must not have been shrunk."""

    def __init__(
        self,
        donors: DonorPosterior,
        schema: Schema,
        structure: Structure,
        mean_weight: np.ndarray,
        moderate: float,
        engine: Engine | None = None,
    ) -> None:
        """With the `engine` of a fit to complete Gaussian data, it allows for cells that are noisier than others."""
        self.engine = engine
        problem = donors.problem
        hierarchy = problem.hierarchy
        parameters = donors.parameters
        self.donors = donors
        self.structure = structure
        self.information = mean_weight.copy()
        self.n_rows = np.empty(problem.n_features)
        """Each feature's degrees of freedom within samples."""
        for modality, is_observed in zip(problem.modalities, problem.observed.T, strict=True):
            features = modality.features
            self.information[features] *= modality.family.information_share(parameters.noise(features))
            self.n_rows[features] = np.count_nonzero(is_observed) - len(hierarchy.samples_with(is_observed))
        self.n_rows = np.maximum(self.n_rows - np.count_nonzero(~problem.of_samples), 1)
        self.loadings = parameters.loadings * np.sqrt(self.information)[:, None]
        """In units of the noise."""
        estimated = [
            index for index, each in enumerate(schema.modalities) if each.depth.method not in ("none", "given")
        ]
        shifts = (problem.modality_of_feature[:, None] == estimated) * np.sqrt(self.information)[:, None]
        self.depth_axes = shifts / np.linalg.norm(shifts, axis=0)
        """The loadings that an error of each estimated size factor has."""
        self.unique = np.ones(problem.n_features)
        """The variance that the factors leave. A moderated noise is larger, by the degrees of freedom that they use."""
        if moderate:
            of_prior = moderate * PSI_DF * problem.has_variance * (1 - PSI_SHARE / parameters.dispersion)
            n_values = self.n_rows if hierarchy.levels else self.n_rows + 1
            self.unique = np.maximum(n_values - structure.n_factors + of_prior, 0.1) / n_values

    def marks(self, of_free: np.ndarray | None = None) -> np.ndarray:
        """Mark each program that is above the noise, and a free factor for each direction of theirs that is.

        `of_free` holds the free factors' marks, where they are known.
        """
        structure = self.structure
        marks = np.zeros(structure.n_factors, dtype=bool)
        for program in range(structure.n_programs):
            marks[program] = self.of_programs(np.array([program])).size > 0
        free = np.arange(structure.n_factors)[structure.free]
        if of_free is not None:
            marks[free] = of_free
            return marks
        strong = self.of_free()
        if strong.shape[1] in (0, len(free)):
            marks[free] = strong.size > 0
            return marks
        # Rotation mixes strong and weak directions. Take the factors whose scores and loadings best span the strong.
        root = self.root(free)
        loadings = self.loadings[:, free]
        axes = np.linalg.qr(loadings @ root @ strong)[0]
        nearness = np.linalg.norm(axes.T @ loadings, axis=0) / np.maximum(np.linalg.norm(loadings, axis=0), 1e-12)
        order = scipy.linalg.qr((root @ strong).T * nearness, mode="r", pivoting=True)[1]
        marks[free[order[: strong.shape[1]]]] = True
        return marks

    def root(self, columns: np.ndarray) -> np.ndarray:
        """Find the matrix that makes some factors out of uncorrelated ones. The mixes below are of the latter."""
        return linalg.root(self.donors.parameters.cell_covariance[np.ix_(columns, columns)])

    def of_programs(self, columns: np.ndarray) -> np.ndarray:
        """Find the supported mixes of some programs that have the same features, (programs, any)."""
        features = self.structure.loading_mask[:, columns[0]]
        loadings = self.loadings[np.ix_(features, columns)] @ self.root(columns)
        split = split_at_edge(loadings, self.unique[features], self.n_rows[features])
        return self._with_levels(self._without_depth(split, columns), columns, features)

    def of_free(self) -> np.ndarray:
        """Find the supported mixes of the free factors, (free factors, any)."""
        structure = self.structure
        columns = np.arange(structure.n_factors)[structure.free]
        loadings = self.loadings[:, columns] @ self.root(columns)
        spans = [modality.features for modality in self.donors.problem.modalities]
        n_rows = self.n_rows - structure.n_programs
        if isinstance(self.engine, ExactEngine) and self.engine.groups.channel_size.shape[1] == 1:
            split = self._beside_noisy_cells(self.engine, split_at_edge(loadings, self.unique, n_rows), loadings)
            small = [span for span in spans if span.stop - span.start <= len(loadings) / 2]
            split = with_own(split, loadings, self.unique, n_rows, small)
        else:
            split = split_by_modality(loadings, self.unique, n_rows, spans)
        return self._with_levels(self._without_depth(split, columns), columns, np.ones(len(loadings), dtype=bool))

    def _beside_noisy_cells(self, engine: ExactEngine, split: Split, loadings: np.ndarray) -> Split:
        """Keep the strong directions that stay so when each cell is scaled by its noise. That takes a pass."""
        candidates = loadings @ split.strong
        n_strong = candidates.shape[1]
        clear = CLEAR_MULTIPLE * (noise_limit(self.n_rows, n_strong) - 1)
        if not n_strong or np.linalg.eigvalsh(candidates.T @ candidates)[0] > clear:
            return split
        sd = 1 / np.sqrt(self.information)[:, None]
        covariance = WithinCovariance(engine.scatter, self.structure)
        noise = (self.unique + ((loadings @ split.weak) ** 2).sum(axis=1)) / self.information
        kept = screen(covariance, 0, candidates * sd, noise, robust=False).loadings
        mixes = np.linalg.qr(np.linalg.lstsq(candidates, kept / sd)[0], mode="complete")[0]
        strong, demoted = np.hsplit(split.strong @ mixes, [kept.shape[1]])
        return Split(strong, np.hstack([demoted, split.weak]))

    def _without_depth(self, split: Split, columns: np.ndarray) -> Split:
        """Leave out the weakest directions while they only mend size factors, which strong factors bend.

        A stronger one stays, or it would take the place of a real factor.
        """
        if not self.depth_axes.size or not split.strong.size:
            return split
        loadings = self.loadings[:, columns] @ self.root(columns) @ split.strong
        squares, mixes = np.linalg.eigh(loadings.T @ loadings)
        shares = ((self.depth_axes.T @ loadings @ mixes) ** 2).sum(axis=0) / squares
        n_errors = np.cumprod(shares > DEPTH_SHARE).sum()
        return split._replace(strong=split.strong @ mixes[:, n_errors:])

    def _with_levels(self, split: Split, columns: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Add the directions that are weak within samples, but in which donors or samples differ beyond their noise."""
        problem = self.donors.problem
        hierarchy = problem.hierarchy
        strong, weak = split
        root = self.root(columns)
        noise = np.full(problem.n_features, np.mean(1 / hierarchy.sample_sizes))
        for index in reversed(range(len(hierarchy.levels))):
            if not weak.size:
                break
            level = hierarchy.levels[index]
            n_parents = hierarchy.levels[index - 1].n_units if index else 1
            n_contrasts = max(problem.n_measured(level) - n_parents, 1)
            noise = noise + self.donors.parameters.offset_variances[index] * self.information
            locations = self.donors.level_locations[index, level.first_sample][:, columns]
            scores = np.linalg.solve(root, locations.T).T @ weak
            spread = linalg.root(scores.T @ scores / n_contrasts)
            loadings = self.loadings[np.ix_(features, columns)] @ root @ weak @ spread
            found = split_between(loadings, noise[features], n_contrasts).strong
            mixes = np.linalg.qr(spread @ found, mode="complete")[0]
            strong = np.hstack([strong, weak @ mixes[:, : found.shape[1]]])
            weak = weak @ mixes[:, found.shape[1] :]
            noise = noise * n_parents / level.n_units
        return strong
