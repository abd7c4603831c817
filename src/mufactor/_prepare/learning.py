"""Learn a schema from the data that are to be fitted."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._data.inputs import Aligned, Observations
from .._data.moments import Ranges, Spread
from .._model.design import Design
from .._model.families import Likelihood, Link
from .._model.identification import DEFAULT_FACTORS
from .._model.levels import Hierarchy
from .._model.options import Options
from .._model.problem import Problem
from .._util.labels import by_modality
from .._util.messages import listing, logger
from . import screening
from .schema import ModalitySchema, Schema, Screened, placeholder_names
from .size_factors import Depth


def learn_schema(observations: Observations, hierarchy: Hierarchy, options: Options) -> tuple[Schema, Problem]:
    """Screen the data, and pose the problem of fitting them."""
    names = list(observations.modalities)
    requests = by_modality(options.likelihood, names, "auto")
    given_sizes = by_modality(observations.size_factors, names, None)
    n_factors = DEFAULT_FACTORS if options.n_factors is None else options.n_factors
    drafts = [
        _Draft(name, aligned, requests[name], given_sizes[name], hierarchy, n_factors)
        for name, aligned in observations.modalities.items()
    ]
    _drop_duplicates(drafts, observations.n_cells)
    _share_scales(drafts, options.noise)

    observed = np.column_stack([draft.aligned.rows >= 0 for draft in drafts])
    _check_connected(observed, names)
    design, matrix = Design.learn(options.covariates, options.latent_covariates, observations.obs, names, observed)
    schema = Schema([draft.schema() for draft in drafts], design)
    screened = [Screened(draft.aligned, draft.kept_ranges) for draft in drafts]
    return schema, schema.problem(screened, matrix, given_sizes, hierarchy)


class _Draft:
    """A modality while it is screened. `kept` and `scale` cover the `columns` that its mask lets through."""

    def __init__(
        self, name: str, aligned: Aligned, request: Any, given_sizes: Any, hierarchy: Hierarchy, n_factors: int
    ) -> None:
        n_features = aligned.matrix.shape[1]
        self.name = name
        self.request = request
        self.given_sizes = given_sizes
        self.names = placeholder_names(n_features) if aligned.names is None else aligned.names
        self.columns = np.arange(n_features) if aligned.mask is None else np.flatnonzero(aligned.mask)

        requested = screening.requested_family(request)
        zeros_are_data = given_sizes is False or (requested is not None and requested.zeros_are_data)
        self.aligned, ranges, self.blanks = screening.drop_empty_cells(
            name, aligned, self.columns, screening.Blanks(zeros_are_data), learn=True
        )
        if ranges is None:
            raise ValueError(f"Modality {name!r} has no values to fit. Check its mask, or leave it out.")
        self.ranges = ranges
        self.spread = Spread(self.aligned.source(self.columns), ranges, hierarchy.sample_of_cell)

        self.family = requested or screening.guess_family(name, ranges, self.spread, self.aligned, given_sizes)
        self.family.check_support(name, ranges)
        screening.warn_of_padding(name, self.names[self.columns], ranges, self.spread, hierarchy)
        self.kept = screening.informative_features(name, self.family, ranges, self.spread, n_factors)
        self.is_standardised = self.family.link is Link.IDENTITY
        self.scale = np.sqrt(self.spread.within_variance) if self.is_standardised else np.ones(len(self.columns))

    @property
    def kept_ranges(self) -> Ranges:
        return self.ranges.take(np.flatnonzero(self.kept))

    def keep(self, of_kept: np.ndarray) -> None:
        self.kept[self.kept] = of_kept
        if not self.kept.any():
            raise ValueError(
                f"No feature of modality {self.name!r} can be fitted: each is constant, rare or a duplicate, "
                f"with n_samples={(self.aligned.rows >= 0).sum()}. Leave the modality out."
            )
        logger.info(
            "%s: fitting %d of %d features as %s.", self.name, self.kept.sum(), len(self.names), self.family.name
        )

    def schema(self) -> ModalitySchema:
        fitted = self.columns[self.kept]
        input_mean = np.full(len(self.names), np.nan)
        input_mean[self.columns] = np.where(self.ranges.count > 0, self.spread.mean, np.nan)
        center = np.zeros(len(fitted))
        if self.is_standardised:
            # A centre that single precision can hold is subtracted without error.
            center = input_mean[fitted].astype(np.float32).astype(np.float64)
        depth = Depth("none")
        if self.family.takes_size_factors:
            depth = Depth.learn(self.aligned, self.given_sizes, self.family)
            logger.info("%s: size factors: %s.", self.name, depth.method)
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
            depth=depth,
            kind=self.kept_ranges.kind,
            zeros_are_data=self.blanks.zeros_are_data,
            empty_row=None if self.blanks.empty_row is None else self.blanks.empty_row[self.kept],
        )


def _drop_duplicates(drafts: list[_Draft], n_cells: int) -> None:
    sketches = [draft.spread.sketch[draft.kept] for draft in drafts]
    repeated = screening.duplicates(np.vstack(sketches), n_cells)
    stops = np.cumsum([len(sketch) for sketch in sketches])
    for draft, is_repeat in zip(drafts, np.split(repeated, stops[:-1]), strict=True):
        draft.keep(~is_repeat)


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
