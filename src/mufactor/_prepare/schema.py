"""What a fit has learnt about its input, and how any data are then posed as a problem for it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._data.blocks import Blocks
from .._data.hashes import hash_source
from .._data.inputs import Aligned, Observations
from .._data.moments import Ranges
from .._data.source import Source
from .._model.design import Design, fill_gaps
from .._model.families import FAMILIES, Family
from .._model.gene_sets import FeatureName
from .._model.levels import Hierarchy
from .._model.parameters import Parameters
from .._model.problem import Modality, Problem
from .._util.labels import by_modality
from .._util.messages import listing
from .blanks import Blanks, Rows
from .features import Features, match_features
from .size_factors import Depth, Expectations
from .twins import Reported, Twins


@dataclass(frozen=True)
class ModalitySchema:
    """One modality. `names` and `input_mean` cover its input features, and the other arrays the `fitted` ones."""

    name: str
    names: np.ndarray
    input_mean: np.ndarray
    fitted: np.ndarray
    likelihood: str
    settings: dict[str, np.ndarray]
    """The family's, such as limits of detection, in the data's units."""
    center: np.ndarray
    scale: np.ndarray
    depth: Depth
    kind: str
    zeros_are_data: bool
    empty_row: np.ndarray | None

    def family(self, features: np.ndarray | slice = np.s_[:]) -> Family:
        """Make the family of some fitted features."""
        settings = {name: values[features] for name, values in self.settings.items()}
        return FAMILIES[self.likelihood].with_settings(settings, self.center[features], self.scale[features])

    def matched(self, aligned: Aligned) -> Aligned:
        """Find the column of each input feature in any data."""
        return replace(aligned, columns=_find_columns(self, aligned))

    def hash_values(self, aligned: Aligned) -> np.ndarray:
        """Hash each cell's values of the fitted features."""
        return hash_source(aligned.source(self.fitted if aligned.columns is None else aligned.columns[self.fitted]))


class Screened(NamedTuple):
    """A modality whose empty cells are marked, and the ranges of its fitted features unless no cell has any."""

    aligned: Aligned
    ranges: Ranges | None


@dataclass(frozen=True)
class Schema:
    """The modalities, in the order in which their features are stacked, the design, and the duplicate features."""

    modalities: list[ModalitySchema]
    design: Design
    twins: Twins

    @property
    def names(self) -> list[str]:
        return [modality.name for modality in self.modalities]

    @cached_property
    def features(self) -> Features:
        names = {modality.name: modality.names for modality in self.modalities}
        return Features.named(names, [modality.fitted for modality in self.modalities])

    @cached_property
    def reported(self) -> Reported:
        return Reported.of(self.features.fitted, self.twins)

    @cached_property
    def spans(self) -> list[slice]:
        """Where each modality stands among the fitted features."""
        return [self.features.fitted_of(name) for name in self.names]

    @cached_property
    def center(self) -> np.ndarray:
        return np.concatenate([modality.center for modality in self.modalities])

    @cached_property
    def scale(self) -> np.ndarray:
        return np.concatenate([modality.scale for modality in self.modalities])

    def find(self, name: FeatureName) -> np.ndarray:
        """Find the fitted features that have a name, or whose twins do."""
        return self.reported.rows.originals[self._reported_features.find(name)]

    @cached_property
    def _reported_features(self) -> Features:
        return self.reported.among(self.features)

    def pose(self, observations: Observations, hierarchy: Hierarchy, parameters: Parameters) -> Problem:
        """Pose any data in the fit's terms. They may lack features and whole modalities."""
        inputs = by_modality(observations.modalities, self.names, None)
        screened = [_screen(modality, inputs[modality.name], observations.n_cells) for modality in self.modalities]
        observed = np.column_stack([aligned.rows >= 0 for aligned, _ in screened])
        design = self.design.encode(observations.obs, self.names, observed)
        return self.problem(screened, design, observations.size_factors, hierarchy, parameters)

    def problem(
        self,
        screened: list[Screened],
        design: np.ndarray,
        size_factors: Any,
        hierarchy: Hierarchy,
        parameters: Parameters | None = None,
    ) -> Problem:
        """Join screened modalities and an encoded design. Data that lack features need the fit's `parameters`."""
        given_sizes = by_modality(size_factors, self.names, None)
        modalities = []
        sources = []
        log_sizes = []
        for schema, span, (aligned, ranges) in zip(self.modalities, self.spans, screened, strict=True):
            modality, source = _posed(schema, span, aligned, ranges)
            modalities.append(modality)
            sources.append(source)
            expectations = (
                None if parameters is None else Expectations(modality.family, parameters, span, schema.fitted)
            )
            sizes = schema.depth.size_factors(schema.name, aligned, given_sizes[schema.name], expectations)
            log_sizes.append(np.log(sizes))
        design, design_variance = fill_gaps(design, hierarchy)
        blocks = Blocks(sources, np.arange(len(design)))
        return Problem(blocks, modalities, hierarchy, design, np.column_stack(log_sizes), design_variance)


def placeholder_names(n_features: int) -> np.ndarray:
    """Name the columns of a plain array."""
    return np.array([f"x{i}" for i in range(n_features)], dtype=object)


def _posed(schema: ModalitySchema, span: slice, aligned: Aligned, ranges: Ranges | None) -> tuple[Modality, Source]:
    n_fitted = len(schema.fitted)
    absent = Modality(
        name=schema.name,
        features=span,
        family=schema.family(),
        center=schema.center,
        scale=schema.scale,
        mean=schema.input_mean[schema.fitted],
        present=np.zeros(n_fitted, dtype=bool),
    )
    if ranges is None:
        return absent, Source(np.empty((0, n_fitted)), np.full(len(aligned.rows), -1))
    present = ranges.count > 0
    has_gaps = present & (ranges.count < np.count_nonzero(aligned.rows >= 0))
    absent.family.check_gaps(schema.name, has_gaps)
    columns = schema.fitted if aligned.columns is None else aligned.columns[schema.fitted]
    source = aligned.source(np.where(present, columns, -1))
    return absent._replace(present=present, has_gaps=bool(has_gaps.any()), ranges=ranges), source


def _screen(schema: ModalitySchema, aligned: Aligned | None, n_cells: int) -> Screened:
    """Find a fitted modality's features in new data, and check their values."""
    if aligned is None:
        return Screened(Aligned(np.empty((0, 0)), np.full(n_cells, -1)), None)
    columns = _find_columns(schema, aligned)
    fitted_columns = columns[schema.fitted]
    found = fitted_columns >= 0
    if not found.any():
        raise ValueError(
            f"None of the fitted features of {schema.name!r}, such as {listing(schema.names[schema.fitted], 3)}, "
            "is in these data. Use the same kind of feature names."
        )
    aligned = replace(aligned, columns=columns)
    if not (aligned.rows >= 0).any():
        return Screened(aligned, None)
    empty_row = None if schema.empty_row is None else schema.empty_row[found]
    rows = Rows(schema.name, aligned, fitted_columns[found], empty_row)
    aligned, ranges = rows.without(rows.empty(Blanks(schema.zeros_are_data, empty_row)))
    if ranges is None:
        return Screened(aligned, None)
    FAMILIES[schema.likelihood].check_support(schema.name, ranges)
    place_in_ranges = np.full(len(found), -1)
    place_in_ranges[found] = np.where(ranges.count > 0, np.arange(len(ranges.count)), -1)
    return Screened(aligned, ranges.take(place_in_ranges))


def _find_columns(schema: ModalitySchema, aligned: Aligned) -> np.ndarray:
    """Find the column of each of the modality's input features, or -1: by name, or else by position."""
    if aligned.columns is not None:
        return aligned.columns
    if aligned.names is not None and not _is_unnamed(schema, aligned.names):
        return match_features(schema.names, aligned.names, schema.name)
    if aligned.matrix.shape[1] != len(schema.names):
        raise ValueError(f"Modality {schema.name!r} has {aligned.matrix.shape[1]} features, not {len(schema.names)}.")
    return np.arange(len(schema.names))


def _is_unnamed(schema: ModalitySchema, names: np.ndarray) -> bool:
    """Say whether the fit had only placeholders for names, which these names don't share."""
    return np.array_equal(schema.names, placeholder_names(len(schema.names))) and not set(names) & set(schema.names)
