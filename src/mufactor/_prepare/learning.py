"""Learn a schema from the data that are to be fitted."""

from __future__ import annotations

from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from .._data.inputs import Aligned, Observations
from .._data.matrices import with_single_digits
from .._data.moments import Ranges, Spread, dense_rows
from .._model.design import Design
from .._model.families import Likelihood, Link
from .._model.levels import Hierarchy
from .._model.options import Options
from .._model.problem import Problem
from .._util.labels import by_modality
from .._util.messages import listing, logger
from .._util.subsample import top_up
from . import overlaps, screening, twins
from .blanks import Blanks, Rows
from .family_choice import guess_family, requested_family
from .padding import find_padding, may_be_padded
from .schema import ModalitySchema, Schema, Screened, placeholder_names
from .size_factors import Depth
from .twins import Twins

MOST_LOST = 0.1
"""The share of a modality's values that may go unused because only a twin has them."""


def learn_schema(observations: Observations, options: Options) -> tuple[Schema, Problem, list[str]]:
    """Screen the data, and pose the problem of fitting them. The sentences say what was left out."""
    names = list(observations.modalities)
    requests = by_modality(options.likelihood, names, "auto")
    given_sizes = by_modality(observations.size_factors, names, None)
    drafts = [
        _Draft(name, aligned, requests[name], given_sizes[name]) for name, aligned in observations.modalities.items()
    ]
    observed = np.column_stack([draft.aligned.rows >= 0 for draft in drafts])
    _check_connected(observed, names)
    is_measured = np.count_nonzero(observed, axis=1) > 0
    hierarchy, left_out = Hierarchy.identified(is_measured, observations.donors, observations.samples)

    for draft in drafts:
        draft.screen_features(hierarchy)
        if options.check_values:
            draft.refuse_padding(hierarchy)
    found_twins = _set_twins_aside(drafts, observed)
    _share_scales(drafts, options.noise)
    left_out += [sentence for draft in drafts for sentence in draft.summary()]

    design, matrix = Design.learn(options.covariates, options.latent_covariates, observations.obs, names, observed)
    schema = Schema([draft.schema() for draft in drafts], design, found_twins)
    screened = [Screened(draft.aligned, draft.kept_ranges) for draft in drafts]
    return schema, schema.problem(screened, matrix, given_sizes, hierarchy), left_out


class _Draft:
    """A modality while it is screened: first its cells, then its features.

    Arrays of features cover the `columns` that its mask lets through.
    """

    def __init__(self, name: str, aligned: Aligned, request: Any, given_sizes: Any) -> None:
        n_features = aligned.matrix.shape[1]
        self.name = name
        self.request = request
        self.names = placeholder_names(n_features) if aligned.names is None else aligned.names
        self.columns = np.arange(n_features) if aligned.mask is None else np.flatnonzero(aligned.mask)
        no_values = ValueError(
            f"Modality {name!r} has no values to fit. Check its mask, or leave it out of `modalities`."
        )
        if len(self.columns) == 0 or not (aligned.rows >= 0).any():
            raise no_values
        rows = Rows(name, aligned, self.columns)
        if not rows.ranges.non_zero.any():
            raise no_values

        self.family = requested_family(request) or guess_family(rows, given_sizes)
        self.depth, self.blanks = self._learn_depth_and_blanks(rows, given_sizes)
        empty = rows.empty(self.blanks)
        self.n_blank = len(empty) - len(rows.all_nan)
        self.aligned, ranges = rows.without(empty)
        if ranges is None:
            raise no_values
        self.ranges = ranges
        self.family.check_support(name, ranges)
        self.is_standardised = self.family.link is Link.IDENTITY

    def _learn_depth_and_blanks(self, rows: Rows, given_sizes: Any) -> tuple[Depth, Blanks]:
        if given_sizes is False or self.family.zeros_are_data:
            return Depth("none"), Blanks(zeros_are_data=True)
        if self.family.takes_size_factors:
            # Without given size factors, a cell that has no counts has no depth either.
            blanks = Blanks(zeros_are_data=given_sizes is not None and rows.has_few_detections)
            depth = Depth.learn(rows.aligned.without_cells(rows.empty(blanks)), given_sizes, self.family)
            logger.info("%s: size factors: %s.", self.name, depth.method)
            if depth.method != "none":
                return depth, blanks
        return Depth("none"), rows.learn_blanks()

    def screen_features(self, hierarchy: Hierarchy) -> None:
        self.spread = Spread(self.aligned.source(self.columns), self.ranges, hierarchy.sample_of_cell)
        self.dropped = screening.uninformative_features(
            self.name, self.family, self.aligned, self.columns, self.ranges, self.spread
        )
        self.kept = ~np.any(list(self.dropped.values()), axis=0)
        self.scale = np.ones(len(self.columns))
        if self.is_standardised:
            self.scale = np.sqrt(screening.cell_variance(self.spread))
        if self.dropped[screening.CONSTANT_WITHIN].sum() > self.kept.sum():
            raise ValueError(
                f"Most features of modality {self.name!r} have one value in all rows of a donor or sample. If it was "
                "measured once for each, keep its values in the row that they belong to, and set the other rows to "
                "NaN. Otherwise leave it out of `modalities`, or fit without `donor_key` and `sample_key`."
            )
        self._require_features()

    def refuse_padding(self, hierarchy: Hierarchy) -> None:
        if not may_be_padded(self.family, self.depth, self.ranges):
            return
        padded = find_padding(self.aligned, self.columns, self.ranges, self.spread, hierarchy)
        if len(padded):
            raise ValueError(
                f"{len(padded)} features of modality {self.name!r} ({listing(self.names[padded], limit=3)}) are zero "
                "throughout some donors, samples or consecutive cells, and common in the rest, as if cohorts were "
                "joined with join='outer'. Keep their common features with join='inner', or set the unmeasured "
                "values to NaN. If the zeros were measured, pass check_values=False."
            )

    def is_like(self, other: _Draft) -> bool:
        """Under another family or other size factors, the same values don't mean the same η."""
        return other is self or (other.family is self.family and other.depth.method == self.depth.method == "none")

    def set_aside(self, is_twin: np.ndarray) -> None:
        """Stop fitting some of the kept features."""
        repeats = np.zeros_like(self.kept)
        repeats[self.kept] = is_twin
        self.dropped["duplicates, which share the results of the feature that they repeat"] = repeats
        self.kept &= ~repeats
        self._require_features()
        logger.info(
            "%s: fitting %d of %d features as %s.", self.name, self.kept.sum(), len(self.names), self.family.name
        )

    def summary(self) -> list[str]:
        """Say what isn't fitted, beyond what the mask and NaN leave out."""
        sentences = []
        if not self.kept.all():
            sentences.append(f"Modality {self.name!r} is fitted without {self._reasons()}.")
        if self.n_blank:
            sentences.append(
                f"{self.n_blank} cells have no counts in modality {self.name!r}, and are taken to lack it."
            )
        return sentences

    def _reasons(self) -> str:
        return "; ".join(
            f"{marked.sum()} features that are {reason} ({listing(self.names[self.columns[marked]], limit=2)})"
            for reason, marked in self.dropped.items()
            if marked.any()
        )

    def _require_features(self) -> None:
        if not self.kept.any():
            raise ValueError(
                f"No feature of modality {self.name!r} can be fitted, with n_samples={(self.aligned.rows >= 0).sum()}. "
                f"It has {self._reasons()}. Leave it out of `modalities`."
            )

    @property
    def kept_ranges(self) -> Ranges:
        return self.ranges.take(np.flatnonzero(self.kept))

    def schema(self) -> ModalitySchema:
        fitted = self.columns[self.kept]
        input_mean = np.full(len(self.names), np.nan)
        input_mean[self.columns] = np.where(self.ranges.count > 0, self.spread.mean, np.nan)
        center = np.zeros(len(fitted))
        if self.is_standardised:
            # A centre that single precision can hold is subtracted without error.
            center = with_single_digits(input_mean[fitted])
        has_settings = isinstance(self.request, Likelihood)
        return ModalitySchema(
            name=self.name,
            names=self.names,
            input_mean=input_mean,
            fitted=fitted,
            likelihood=self.family.name,
            settings=self.request.settings(self.name, len(self.names), fitted) if has_settings else {},
            center=center,
            scale=self.scale[self.kept],
            depth=self.depth,
            kind=self.kept_ranges.kind,
            zeros_are_data=self.blanks.zeros_are_data,
            empty_row=None if self.blanks.empty_row is None else self.blanks.empty_row[self.kept],
        )


def _set_twins_aside(drafts: list[_Draft], observed: np.ndarray) -> Twins:
    """Find the kept features that repeat an earlier one, also of another modality, and stop fitting them."""
    starts = np.cumsum([0, *(len(draft.names) for draft in drafts)])
    modality = np.repeat(np.arange(len(drafts)), [draft.kept.sum() for draft in drafts])
    columns = np.concatenate([draft.columns[draft.kept] for draft in drafts])
    mean = np.concatenate([draft.spread.mean[draft.kept] for draft in drafts])
    variance = np.concatenate([draft.spread.variance[draft.kept] for draft in drafts])
    sketches = np.vstack([draft.spread.sketch[draft.kept] for draft in drafts])

    first, signs = twins.find_repeats(sketches, partial(_read_sample, drafts, observed, modality, columns))
    slope = signs * np.sqrt(variance / variance[first])
    shift = mean - slope * mean[first]
    for link in _links_across_gaps(drafts, modality, is_original=first == np.arange(len(first))):
        copies = first == link.second
        first[copies] = link.first
        shift[copies] += slope[copies] * link.shift
        slope[copies] *= link.slope
    is_twin = first != np.arange(len(first))
    eta_maps = np.zeros((2, len(first)))
    for index, draft in enumerate(drafts):
        features = modality == index
        is_alike = np.array([draft.is_like(other) for other in drafts])
        eta_maps[:, features] = draft.family.eta_of_copy(slope[features], shift[features])
        is_twin[features] &= is_alike[modality[first[features]]] & np.isfinite(eta_maps[:, features]).all(axis=0)
        is_twin[features] &= observed[:, index].sum() >= twins.FEWEST_CELLS
        draft.set_aside(is_twin[features])

    place_among_fitted = np.cumsum(~is_twin) - 1
    return Twins(
        inputs=(starts[modality] + columns)[is_twin],
        originals=place_among_fitted[first[is_twin]],
        slope=slope[is_twin],
        shift=shift[is_twin],
        eta_slope=eta_maps[0, is_twin],
        eta_shift=eta_maps[1, is_twin],
    )


def _links_across_gaps(drafts: list[_Draft], modality: np.ndarray, is_original: np.ndarray) -> list[overlaps.Link]:
    """Find the twins whose gaps differ from their original's. Refuse if much would be lost without their own values."""
    n_values = np.concatenate([draft.ranges.count[draft.kept] for draft in drafts])
    searched = {}
    for index, draft in enumerate(drafts):
        places = np.flatnonzero(modality == index)
        has_gaps = n_values[places] < np.count_nonzero(draft.aligned.rows >= 0)
        of_draft = overlaps.Columns(draft.aligned, draft.columns[draft.kept], places, has_gaps)
        searched[draft] = of_draft.take(is_original[places])
    pairs = [(searched[a], searched[b]) for a, b in combinations_with_replacement(drafts, 2) if a.is_like(b)]
    links = overlaps.choose_twins(overlaps.find_links(pairs), n_values)

    n_lost = np.zeros(len(n_values))
    for link in links:
        n_lost[link.second] = max(n_values[link.second] - link.n_shared, 0)
    for index, draft in enumerate(drafts):
        features = modality == index
        if n_lost[features].sum() > MOST_LOST * n_values[features].sum():
            names = draft.names[draft.columns[draft.kept][n_lost[features] > 0]]
            raise ValueError(
                f"{len(names)} features of modality {draft.name!r} ({listing(names, limit=3)}) duplicate others where "
                "both are measured, and also have many values of their own. Merge each pair into one feature, or "
                "leave one of each out with `mask_var`."
            )
    return links


def _read_sample(
    drafts: list[_Draft], observed: np.ndarray, modality: np.ndarray, columns: np.ndarray, features: np.ndarray
) -> np.ndarray:
    """Read some of the stacked features, in a sample of the cells that have their modalities."""
    indices = np.unique(modality[features])
    cells = top_up(np.arange(0), observed[:, indices], twins.RANKED_CELLS, rng=None)
    sources = [drafts[index].aligned.source(columns[features[modality[features] == index]]) for index in indices]
    return np.hstack([dense_rows(source, cells) for source in sources])


def _share_scales(drafts: list[_Draft], noise: str) -> None:
    """Features that share a ψ in the data's units must share a scale."""
    if noise == "feature":
        return
    for sharing in [drafts] if noise == "shared" else [[draft] for draft in drafts]:
        scales = np.concatenate([draft.scale[draft.kept] for draft in sharing])
        for draft in sharing:
            if draft.is_standardised:
                draft.scale = np.full_like(draft.scale, np.sqrt(np.mean(scales**2)))


def _check_connected(observed: np.ndarray, names: list[str]) -> None:
    share_cells = observed.T.astype(np.float32) @ observed > 0
    reached = np.linalg.matrix_power(share_cells, len(names))[0]
    if not reached.all():
        raise ValueError(
            f"Modalities {listing(np.array(names)[reached])} and {listing(np.array(names)[~reached])} share no cell, "
            "so no factor can join them. Give the same cells the same names, or fit them separately."
        )
