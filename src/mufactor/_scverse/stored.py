"""Read a stored fit back, and check that it still matches the object where a tool needs the data too."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .._model.estimator import FactorModel
from .._model.inputs import Aligned
from .._model.labels import as_categorical, listing, unknown
from .._model.matrices import evenly_spaced
from .._model.posterior import Posterior
from .._model.projections import Projections
from .._model.schema import Metadata
from .._model.state import from_state
from . import reading, writing
from .container import Container, Data
from .keys import FORMAT_VERSION, Keys

SPOT_CHECK = 64


class Stored:
    """The fit under one key. Results for cells are in the order of `cells`."""

    def __init__(self, data: Data, key: str) -> None:
        self.container, self.keys = Container(data), Keys(key)
        self.record: Any = data.uns.get(key)
        if not (isinstance(self.record, Mapping) and {"model", "id", "format_version"} <= self.record.keys()):
            if self.keys.scores in data.obsm:
                raise ValueError(self._without_model())
            fits = [name for name, value in data.uns.items() if isinstance(value, Mapping) and "factor_names" in value]
            raise KeyError(f"{unknown('fit', key, fits)} Run `mf.tl.factor` first.")
        if self.record["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"This fit has format version {self.record['format_version']}. Upgrade mufactor to read it."
            )
        self.arguments: dict[str, Any] = json.loads(self.record["arguments"])

    @cached_property
    def model(self) -> FactorModel:
        return from_state(self.record["model"])

    @property
    def cells(self) -> pd.Index:
        return self.container.cells

    @property
    def factor_names(self) -> list[str]:
        return [str(name) for name in self.record["factor_names"]]

    @property
    def is_projection(self) -> bool:
        """Whether the model was fitted to other cells, and came here by `tl.project`."""
        return bool(self.record["projected"])

    def obsm(self, name: str) -> np.ndarray:
        data, rows = self.container.data, self.container.own_rows
        if name not in data.obsm:
            raise KeyError(f"obsm[{name!r}] is gone. Run `mf.tl.project` or `mf.tl.factor` again.")
        values = np.asarray(data.obsm[name])
        if (rows < 0).any() or not np.isfinite(values).all():
            raise ValueError("Some cells were added after the fit and have no scores. Score them with `mf.tl.project`.")
        if len(rows) > self.record["n_cells"]:
            raise ValueError(self._without_model())
        return values if self.cells.equals(data.obs_names) else values[rows]

    @property
    def scores(self) -> np.ndarray:
        return self.obsm(self.keys.scores)

    @property
    def variances(self) -> np.ndarray:
        return self.obsm(self.keys.variance)

    @property
    def observed(self) -> np.ndarray:
        """Which cells had which of the model's modalities."""
        return self.obsm(self.keys.observed).astype(bool)

    @property
    def projections(self) -> Projections:
        information = np.asarray(self.record["projection_information"])
        return Projections(self.obsm(self.keys.projections).reshape(-1, *information.shape[:2]), information)

    def labels(self, level: str) -> pd.Categorical | None:
        """Each cell's `"donor"` or `"sample"`, if the fit was given that key."""
        key = self.arguments[f"{level}_key"]
        return None if key is None else as_categorical(self.container.column(key, strict=True))

    def positions(self) -> dict[str, np.ndarray]:
        """For each of the model's modalities that the object has: its features' places among the model's, or -1."""
        found = {}
        for name, own in self.arguments["modalities"].items():
            modality = self.container.modalities.get(own)
            is_ours = modality is not None and modality.uns.get(self.keys.stamp) == self.record["id"]
            if modality is not None and is_ours and self.keys.index in modality.var:
                found[name] = modality.var[self.keys.index].to_numpy(dtype=float, na_value=-1).astype(np.intp)
        return found

    def feature_labels(self, gene_symbols: str | None = None) -> np.ndarray:
        """Label all of the model's features, as the object now does where it still has them."""
        reading.check_var_column(self.container, gene_symbols)
        labels = self.model.fit_.layout.schema.stacked("names")
        for name, places in self.positions().items():
            modality = self.container.modalities[self.arguments["modalities"][name]]
            labels[places[places >= 0]] = reading.feature_names(modality, gene_symbols)[places >= 0]
        return labels

    def used_features(
        self, modality: str | None, features: str | Iterable[str] | None = None, gene_symbols: str | None = None
    ) -> tuple[str, np.ndarray, pd.Index]:
        """Pick fitted features of one modality. Return its name, their columns in it, and their labels."""
        schema = self.model.fit_.layout.schema
        if modality is None and len(schema.names) > 1:
            raise ValueError(f"Name a modality: {listing(schema.names)}.")
        if modality is not None and modality not in schema.names:
            raise KeyError(unknown("fitted modality", modality, schema.names))
        own = schema.modalities[0 if modality is None else schema.names.index(modality)]
        labels = pd.Index(self.feature_labels(gene_symbols)[self.model.modalities_[own.name]][own.used])
        if features is None:
            return own.name, own.used, labels
        wanted = [features] if isinstance(features, str) else list(features)
        for name in (name for name in wanted if name not in labels):
            raise KeyError(unknown("fitted feature", name, labels))
        chosen = labels.get_indexer_for(wanted)
        return own.name, own.used[chosen], labels[chosen]

    def fitted_labels(
        self, modality: str | None = None, gene_symbols: str | None = None
    ) -> tuple[np.ndarray, pd.Index]:
        """List the fitted features of one modality or of all: their places among the model's, and their labels.

        A name that several modalities share is prefixed with its own.
        """
        names = list(self.model.modalities_) if modality is None else [modality]
        picked = [self.used_features(name, None, gene_symbols) for name in names]
        counts = Counter(label for _, _, labels in picked for label in set(labels))
        labels = [label if counts[label] == 1 else f"{name}:{label}" for name, _, own in picked for label in own]
        return np.concatenate([self.model.modalities_[name].start + columns for name, columns, _ in picked]), pd.Index(
            labels
        )

    def relabel(self, table: pd.DataFrame, gene_symbols: str | None) -> pd.DataFrame:
        """Give a table with a row for each fitted feature the features' current labels."""
        levels = table.index.get_level_values("modality"), self.feature_labels(gene_symbols)[self.model.used_features_]
        return table.set_axis(pd.MultiIndex.from_arrays(levels, names=table.index.names))

    def inputs(self) -> tuple[dict[str, Aligned], Metadata]:
        """Read the data as the fit saw them, and check on a few cells that they are unchanged."""
        model, positions, observed = self.model, self.positions(), self.observed
        inputs, sizes = {}, {}
        for index, schema in enumerate(model.fit_.layout.schema.modalities):
            if not observed[:, index].any():
                continue
            if schema.name not in positions:
                raise ValueError(self._stale(f"modality {schema.name!r} was removed, rebuilt or fitted on its own"))
            places, columns = (
                positions[schema.name] - model.modalities_[schema.name].start,
                np.full(len(schema.names), -1),
            )
            columns[places[places >= 0]] = np.flatnonzero(places >= 0)
            if not self.is_projection and len(gone := schema.used[columns[schema.used] < 0]):
                raise ValueError(self._stale(f"fitted features are gone, such as {listing(schema.names[gone], 3)}"))
            own, layer = self.arguments["modalities"][schema.name], self.arguments["layer"].get(schema.name)
            aligned = reading.read_modality(self.container, own, layer, columns=columns, screened=True)
            inputs[schema.name] = aligned.without_cells(np.flatnonzero(~observed[:, index]))
            if schema.depth.method != "none":
                sizes[schema.name] = self.obsm(self.keys.size_factors)[:, index] * schema.depth.typical
        present = {name: self.arguments["modalities"][name] for name in inputs}
        metadata = reading.read_metadata(
            self.container, present, self.arguments | {"size_factor_key": None}, model.get_params()
        )
        metadata = metadata._replace(size_factors=sizes)
        few = evenly_spaced(len(observed), SPOT_CHECK)
        self.checked_posterior(*take_cells(inputs, metadata, few), self.scores[few], self.variances[few])
        return inputs, metadata

    def posterior(self) -> Posterior:
        """Infer all cells' posterior with their fitted donor effects, and check that it gives the stored scores."""
        return self.checked_posterior(*self.inputs(), self.scores, self.variances)

    def save(self, name: str, value: Any) -> None:
        """Keep a derived result in `uns[key]`."""
        data = writing.writable(self.container.data)
        self.record = data.uns[self.keys.uns] = {**data.uns[self.keys.uns], name: value}

    def load(self, name: str, tool: str) -> Any:
        """Read a derived result, or say which tool makes it."""
        if name not in self.record:
            raise KeyError(f"This fit has no {name.replace('_', ' ')} yet. Run `mf.tl.{tool}` first.")
        return self.record[name]

    def checked_posterior(
        self, inputs: dict[str, Aligned], metadata: Metadata, scores: np.ndarray, variances: np.ndarray
    ) -> Posterior:
        """Infer some cells' posterior, and check that it gives these stored scores."""
        try:
            posterior = self.model._infer(inputs, metadata, start=scores)
        except ValueError as error:
            raise ValueError(self._stale(str(error).rstrip("."))) from error
        errors = np.abs(posterior.scores[:, : scores.shape[1]] - scores) / np.sqrt(variances)
        # Other families' scores are iterated, so they repeat only to within the fit's tolerance.
        if errors.max() > 0.01 if posterior.problem.is_exact else errors.mean() > 0.05:
            raise ValueError(
                self._stale(
                    "the data no longer give the stored scores, as after normalising, scaling, "
                    "changing labels, or removing cells from one modality"
                )
            )
        return posterior

    def _without_model(self) -> str:
        return (
            f"There are scores in obsm[{self.keys.scores!r}] without their model, as after concatenating fitted "
            "objects. Scores of separate fits aren't comparable: put all cells on one fit with `mf.tl.project`, "
            "or fit again."
        )

    def _stale(self, cause: str) -> str:
        return (
            f"The fit {self.keys.uns!r} no longer matches this object: {cause}. Restore the fitted data, or fit again."
        )


def take_cells(
    inputs: Mapping[str, Aligned], metadata: Metadata, cells: np.ndarray
) -> tuple[dict[str, Aligned], Metadata]:
    """Keep or repeat some cells of what `Stored.inputs` returns, without copying any matrix."""
    taken = {name: replace(aligned, rows=aligned.rows[cells], recorded_totals=None) for name, aligned in inputs.items()}
    groups, samples, obs = (None if values is None else values.iloc[cells] for values in metadata[:3])
    return taken, Metadata(groups, samples, obs, {name: sizes[cells] for name, sizes in metadata.size_factors.items()})
