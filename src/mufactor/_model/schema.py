"""What a fit learns about its input, and how any data are then posed as a problem for it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from . import screening
from .blocks import Blocks, Source
from .depth import Depth
from .design import Design, fill_gaps
from .families import FAMILIES, Censored, CensoredGaussian, Family
from .hierarchy import Hierarchy
from .inputs import Aligned
from .labels import listing, match, unknown
from .problem import Modality, Problem
from .profile import Ranges, Spread

logger = logging.getLogger("mufactor")

DEFAULT_FACTORS = 10


@dataclass(frozen=True)
class ModalitySchema:
    """One modality. `names` and `input_mean` cover all of its features, and the other arrays the `used` ones."""

    name: str
    names: np.ndarray
    input_mean: np.ndarray
    used: np.ndarray
    likelihood: str
    center: np.ndarray
    scale: np.ndarray
    depth: Depth
    kind: str
    zeros_are_data: bool
    empty_row: np.ndarray | None = None
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None

    def family(self, features: np.ndarray | slice = np.s_[:]) -> Family:
        """Make the family of some used features, with any limits on the standardised scale."""
        if self.lower is None or self.upper is None:
            return FAMILIES[self.likelihood]()
        # A value that single precision has rounded off its limit still counts as censored.
        limits = (
            limit + sign * 2e-7 * np.abs(np.nan_to_num(limit, posinf=0, neginf=0))
            for limit, sign in ((self.lower, 1), (self.upper, -1))
        )
        return CensoredGaussian(*(((limit - self.center) / self.scale)[features] for limit in limits))


class Metadata(NamedTuple):
    """What comes with the matrices, for each cell."""

    groups: Any = None
    samples: Any = None
    obs: pd.DataFrame | None = None
    size_factors: Any = None


class _Screened(NamedTuple):
    """A modality whose empty cells are marked. `ranges` covers the used features in `present`."""

    aligned: Aligned
    ranges: Ranges | None
    present: np.ndarray


@dataclass(frozen=True)
class Schema:
    """The modalities, in the order in which their used features are stacked, and the design."""

    modalities: list[ModalitySchema]
    design: Design

    @property
    def names(self) -> list[str]:
        return [modality.name for modality in self.modalities]

    @property
    def edges(self) -> np.ndarray:
        """Where each modality starts among the stacked used features."""
        return np.cumsum([0, *(len(modality.used) for modality in self.modalities)])

    @property
    def used(self) -> np.ndarray:
        """Where the used features stand among all features."""
        starts = np.cumsum([0, *(len(modality.names) for modality in self.modalities)])
        return np.concatenate([start + modality.used for start, modality in zip(starts, self.modalities, strict=False)])

    def stacked(self, field: str) -> np.ndarray:
        return np.concatenate([getattr(modality, field) for modality in self.modalities])

    @classmethod
    def learn(
        cls, inputs: Mapping[str, Aligned], metadata: Metadata, hierarchy: Hierarchy, options: Mapping[str, Any]
    ) -> tuple[Schema, Problem]:
        """Screen the data, and pose the problem of fitting them."""
        likelihoods = by_modality(options["likelihood"], list(inputs), "auto")
        sizes = by_modality(metadata.size_factors, list(inputs), None)
        for request in likelihoods.values():
            screening.check_likelihood(request)
        n_factors = DEFAULT_FACTORS if options["n_components"] is None else options["n_components"]
        drafts = [
            _Draft(name, aligned, likelihoods[name], sizes[name], hierarchy, n_factors)
            for name, aligned in inputs.items()
        ]
        sketches = np.vstack([draft.spread.sketch[draft.kept] for draft in drafts])
        repeated = screening.duplicates(sketches, len(hierarchy.sample_of_cell))
        for draft, own in zip(
            drafts, np.split(repeated, np.cumsum([draft.kept.sum() for draft in drafts])), strict=False
        ):
            draft.keep(~own)
        _share_scales(drafts, options["noise"])
        observed = np.column_stack([draft.aligned.rows >= 0 for draft in drafts])
        _check_connected(observed, list(inputs))
        formulas = options["covariates"], options["latent_covariates"]
        design, matrix = Design.learn(*formulas, metadata.obs, list(inputs), observed)
        schema = cls([draft.schema(sizes[draft.name]) for draft in drafts], design)
        screened = [_Screened(d.aligned, _take(d.ranges, d.kept), np.ones(d.kept.sum(), dtype=bool)) for d in drafts]
        return schema, schema._problem(screened, matrix, sizes, hierarchy)

    def pose(self, inputs: Mapping[str, Aligned], metadata: Metadata, hierarchy: Hierarchy) -> Problem:
        """Pose any data in the fit's terms. Absent features become a modality that no cell has."""
        for name in inputs.keys() - set(self.names):
            raise KeyError(unknown("modality", name, self.names))
        n_cells = len(hierarchy.sample_of_cell)
        screened = [_screen(modality, inputs.get(modality.name), n_cells) for modality in self.modalities]
        observed = np.column_stack([own.aligned.rows >= 0 for own in screened])
        design = self.design.encode(metadata.obs, self.names, observed)
        return self._problem(screened, design, by_modality(metadata.size_factors, self.names, None), hierarchy)

    def positions(self, problem: Problem) -> np.ndarray:
        """Find where a problem's features stand among the used ones."""
        places = {
            modality.name: (start, modality.used) for modality, start in zip(self.modalities, self.edges, strict=False)
        }
        return np.concatenate(
            [places[m.name][0] + np.searchsorted(places[m.name][1], m.columns) for m in problem.modalities]
        )

    def _problem(
        self, screened: list[_Screened], design: np.ndarray, sizes: dict[str, Any], hierarchy: Hierarchy
    ) -> Problem:
        modalities: list[Modality] = []
        sources, log_sizes = [], []
        for schema, (aligned, ranges, present) in zip(self.modalities, screened, strict=True):
            log_size = np.log(schema.depth.size_factors(schema.name, aligned, sizes[schema.name]))
            for features in filter(np.any, (present, ~present)):
                start, columns = modalities[-1].features.stop if modalities else 0, schema.used[features]
                scaling = schema.family(features), schema.center[features], schema.scale[features]
                modality = Modality(schema.name, slice(start, start + len(columns)), columns, *scaling, has_gaps=False)
                source = Source(np.empty((0, len(columns))), np.full(len(design), -1))
                if features is present and ranges is not None:
                    source = aligned.source(columns if aligned.columns is None else aligned.columns[columns])
                    modality = modality._replace(has_gaps=ranges.count.min() < (aligned.rows >= 0).sum(), ranges=ranges)
                modalities.append(modality)
                sources.append(source)
                log_sizes.append(log_size)
        blocks = Blocks(sources, np.arange(len(design)))
        design, design_variance = fill_gaps(design, hierarchy)
        return Problem(blocks, modalities, hierarchy, design, np.column_stack(log_sizes), design_variance)


def by_modality(value: Any, names: list[str], default: Any) -> dict[str, Any]:
    """Spread one value, or a mapping for some modalities, over all of them."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    for name in value.keys() - set(names):
        raise KeyError(unknown("modality", name, names))
    return {name: value.get(name, default) for name in names}


class _Draft:
    """A modality while it is screened."""

    def __init__(
        self, name: str, aligned: Aligned, request: Any, size: Any, hierarchy: Hierarchy, n_factors: int
    ) -> None:
        n_features = aligned.matrix.shape[1]
        self.name, self.request = name, request
        self.names = _placeholders(n_features) if aligned.names is None else aligned.names
        self.columns = np.arange(n_features) if aligned.mask is None else np.flatnonzero(aligned.mask)
        blanks = screening.Blanks(zeros_are_data=isinstance(request, Censored) or size is False)
        self.aligned, ranges, blanks = screening.drop_empty_cells(name, aligned, self.columns, blanks, learn=True)
        self.zeros_are_data, self.empty_row = blanks
        if ranges is None:
            raise ValueError(f"Modality {name!r} has no values to fit. Check its mask, or leave it out.")
        self.ranges, self.spread = ranges, Spread(self.aligned.source(self.columns), ranges, hierarchy)
        self.likelihood = screening.choose_family(name, request, ranges, self.spread)
        screening.check_support(name, self.likelihood, ranges)
        screening.warn_of_padding(name, self.names[self.columns], ranges, self.spread, hierarchy)
        self.kept = screening.informative_features(name, self.likelihood, ranges, self.spread, n_factors)
        self.discrete = FAMILIES[self.likelihood].discrete
        self.scale = np.ones(len(self.columns)) if self.discrete else np.sqrt(self.spread.within_variance)

    def keep(self, of_kept: np.ndarray) -> None:
        self.kept[self.kept] = of_kept
        if not self.kept.any():
            raise ValueError(
                f"No feature of modality {self.name!r} can be fitted: each is constant, rare or a duplicate, "
                f"with n_samples={(self.aligned.rows >= 0).sum()}. Leave the modality out."
            )
        logger.info(
            "%s: fitting %d of %d features as %s.", self.name, self.kept.sum(), len(self.names), self.likelihood
        )

    def schema(self, size: Any) -> ModalitySchema:
        used, input_mean = self.columns[self.kept], np.full(len(self.names), np.nan)
        input_mean[self.columns] = np.where(self.ranges.count > 0, self.spread.mean, np.nan)
        # A centre that single precision can hold is subtracted without error.
        center = np.zeros(len(used)) if self.discrete else input_mean[used].astype(np.float32).astype(np.float64)
        depth = Depth.learn(self.aligned, size) if self.discrete else Depth("none")
        if self.discrete:
            logger.info("%s: size factors: %s.", self.name, depth.method)
        empty_row = None if self.empty_row is None else self.empty_row[self.kept]
        limits = _limits(self.name, self.request, len(self.names), used) if self.likelihood == "censored" else ()
        described = self.name, self.names, input_mean, used, self.likelihood, center, self.scale[self.kept]
        return ModalitySchema(
            *described, depth, _take(self.ranges, self.kept).kind, self.zeros_are_data, empty_row, *limits
        )


def _limits(name: str, request: Censored, n_features: int, used: np.ndarray) -> tuple[np.ndarray, ...]:
    limits = []
    for limit, none in ((request.lower, -np.inf), (request.upper, np.inf)):
        if isinstance(limit, str) or np.shape(limit) not in ((), (n_features,)):
            raise ValueError(f"A limit of modality {name!r} must be one number, or {n_features} numbers.")
        values = np.broadcast_to(np.asarray(limit, dtype=float), n_features)[used]
        limits.append(np.where(np.isnan(values), none, values))
    if (limits[0] >= limits[1]).any():
        raise ValueError(f"Each lower limit of modality {name!r} must be below its upper limit.")
    return tuple(limits)


def _share_scales(drafts: list[_Draft], noise: str) -> None:
    """Features that share a ψ in the data's units must share a scale."""
    for group in {"feature": [], "modality": [[draft] for draft in drafts], "shared": [drafts]}[noise]:
        common = np.sqrt(np.mean(np.concatenate([draft.scale[draft.kept] for draft in group]) ** 2))
        for draft in group:
            draft.scale = draft.scale if draft.discrete else np.full_like(draft.scale, common)


def _check_connected(observed: np.ndarray, names: list[str]) -> None:
    shared = observed.T.astype(np.float32) @ observed > 0
    reached = np.linalg.matrix_power(shared, len(names))[0]
    if not reached.all():
        raise ValueError(
            f"Modalities {listing(np.array(names)[reached])} and {listing(np.array(names)[~reached])} share no cell, "
            "so no factor can join them. Give the same cells the same names, or fit them separately."
        )


def _take(ranges: Ranges, features: np.ndarray) -> Ranges:
    return replace(ranges, **{name: value[features] for name, value in vars(ranges).items() if np.ndim(value)})


def _is_unnamed(schema: ModalitySchema, names: np.ndarray) -> bool:
    """Say whether the fit had only placeholders for names, which these names don't share."""
    return np.array_equal(schema.names, _placeholders(len(schema.names))) and not set(names) & set(schema.names)


def _placeholders(n_features: int) -> np.ndarray:
    return np.array([f"x{i}" for i in range(n_features)], dtype=object)


def _screen(schema: ModalitySchema, aligned: Aligned | None, n_cells: int) -> _Screened:
    """Find a fitted modality's features in new data, and check their values."""
    if aligned is None:
        return _Screened(Aligned(np.empty((0, 0)), np.full(n_cells, -1)), None, np.zeros(len(schema.used), dtype=bool))
    columns = aligned.columns
    if columns is None and aligned.names is not None and not _is_unnamed(schema, aligned.names):
        columns = match(schema.names, aligned.names)
    elif columns is None and aligned.matrix.shape[1] != len(schema.names):
        raise ValueError(f"Modality {schema.name!r} has {aligned.matrix.shape[1]} features, not {len(schema.names)}.")
    columns = np.arange(len(schema.names)) if columns is None else columns
    present = columns[schema.used] >= 0
    if not present.any():
        raise ValueError(
            f"None of the fitted features of {schema.name!r}, such as {listing(schema.names[schema.used], 3)}, "
            "is in these data. Use the same kind of feature names."
        )
    blanks = screening.Blanks(schema.zeros_are_data, None if schema.empty_row is None else schema.empty_row[present])
    aligned, used = replace(aligned, columns=columns), columns[schema.used][present]
    aligned, ranges, _ = screening.drop_empty_cells(schema.name, aligned, used, blanks, learn=False)
    if ranges is None:
        return _Screened(aligned, None, np.zeros_like(present))
    screening.check_support(schema.name, schema.likelihood, ranges)
    present[present] = ranges.count > 0
    return _Screened(aligned, _take(ranges, ranges.count > 0), present)
