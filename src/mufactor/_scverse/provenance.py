"""Whether an object still holds the cells, labels and values that its stored fit came from."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy import sparse

from .._data.inputs import Aligned
from .._store.fingerprint import from_slot, hash_column, hash_labels, hash_numbers
from .._store.keys import Keys
from .._store.record import Record
from .._util.grouping import mean_by
from .container import Container
from .reading import read_labels
from .slots import feature_slots, read_places
from .transaction import Slot


class Provenance(Protocol):
    """Each check raises a `ValueError` that names what has changed."""

    knows_values: bool
    """Whether `check_values` sees every change."""

    def check_cells(self) -> None:
        """Check that this fit scored every cell, and that none is repeated."""

    def check_labels(self) -> None:
        """Check the donors and samples, where the object still has their columns."""

    def check_covariates(self, table: pd.DataFrame) -> None:
        """Check the values of the formulas' columns."""

    def check_values(self, modality: str, aligned: Aligned) -> None:
        """Check a modality's matrix."""

    def value_hashes(self, modality: str) -> np.ndarray:
        """Give the hashes of the fitted cells' values in a modality, where they are known."""


class Fingerprinted:
    """Compares hashes with those that each cell carries. Edited slots are refused on construction."""

    knows_values = True

    def __init__(self, container: Container, keys: Keys, record: Record) -> None:
        self.container = container
        self.keys = keys
        self.record = record
        self._has_checked_labels = False
        self._hashes = np.zeros((len(container.cells), len(record.fingerprint_columns)), dtype=np.uint32)
        if keys.fingerprint in container.data.obsm:
            self._read_fingerprint()
        self._is_ours = self._stored("fit") == record.id
        self._check_slots()

    def check_cells(self) -> None:
        if self._fault_of_cells:
            raise ValueError(self._fault_of_cells)

    def check_labels(self) -> None:
        if self._has_checked_labels:
            return
        origin = self.record.origin
        for level, key in (("donor", origin.donor_key), ("sample", origin.sample_key)):
            labels = labels_if_present(self.container, key) if level in self.record.fingerprint_columns else None
            if labels is not None and (n_changed := self._n_changed(level, hash_labels(labels))):
                raise ValueError(stale(self.keys, f"the {level} in {key!r} has changed for {n_changed} cells"))
        self._has_checked_labels = True

    def check_covariates(self, table: pd.DataFrame) -> None:
        for name, column in table.items():
            if f"covariate {name}" not in self.record.fingerprint_columns:
                continue
            # A value that is missing is refused where it is needed.
            if n_changed := self._n_changed(f"covariate {name}", hash_column(column), column.notna().to_numpy()):
                raise ValueError(stale(self.keys, f"the covariate {name!r} has changed for {n_changed} cells"))

    def check_values(self, modality: str, aligned: Aligned) -> None:
        fit = self.record.fit
        hashes = fit.schema.modalities[fit.features.modality_index(modality)].hash_values(aligned)
        if n_changed := self._n_changed(f"values {modality}", hashes, aligned.rows >= 0):
            cause = f"{n_changed} cells have other values in modality {modality!r}, as after normalising or scaling"
            raise ValueError(stale(self.keys, cause))

    def value_hashes(self, modality: str) -> np.ndarray:
        if f"values {modality}" not in self.record.fingerprint_columns:
            return np.zeros(0, dtype=np.uint32)
        return self._stored(f"values {modality}")[self._is_ours]

    def _read_fingerprint(self) -> None:
        stored = np.asarray(self.container.data.obsm[self.keys.fingerprint])
        # Concatenation pads or cuts it where the fits differ, and those cells are then no fit's.
        if stored.shape[1:] == (2 * self._hashes.shape[1],):
            rows = self.container.table_rows
            self._hashes = from_slot(stored)[rows]
            self._hashes[rows < 0] = 0

    def _stored(self, column: str) -> np.ndarray:
        return self._hashes[:, self.record.fingerprint_columns.index(column)]

    def _n_changed(self, column: str, hashes: np.ndarray, among: np.ndarray | bool = True) -> int:
        return int(np.count_nonzero((hashes != self._stored(column)) & self._is_ours & among))

    def _check_slots(self) -> None:
        for column in self.record.fingerprint_columns if self._is_ours.any() else ():
            name = column.removeprefix("obsm ")
            if name == column or name not in self.container.data.obsm:
                continue
            values = _as_array(self.container.data.obsm[name])
            is_numeric = values.dtype.kind in "biuf"
            if not is_numeric or self._n_changed(column, hash_numbers(values)[self.container.table_rows]):
                raise ValueError(edited(f"obsm[{name!r}]"))

    @cached_property
    def _fault_of_cells(self) -> str | None:
        if self.keys.fingerprint not in self.container.data.obsm:
            return f"obsm[{self.keys.fingerprint!r}] is gone. Run `mf.tl.project` or `mf.tl.factor` again."
        if not self._is_ours.all():
            return not_one_fit(self.keys)
        if np.bincount(self._stored("cell").astype(np.intp)).max(initial=0) > 1:
            return (
                f"Some cells of the fit {self.keys.uns!r} appear more than once, and would count as more evidence "
                "than they are. Drop the repeats, or score all rows as cells with `mf.tl.project`."
            )
        return None


class Unfingerprinted:
    """Checks a fit from format 1 as far as it can be: against its own sums. Matrices must give the stored scores."""

    knows_values = False

    def __init__(self, container: Container, keys: Keys, record: Record) -> None:
        self.container = container
        self.keys = keys
        self.fit = record.fit
        self.origin = record.origin

    def check_cells(self) -> None:
        if self._fault_of_cells:
            raise ValueError(self._fault_of_cells)

    def check_labels(self) -> None:
        if self.keys.scores in self.container.data.obsm:
            self.check_cells()
        if not self._has_fitted_labels:
            raise ValueError(stale(self.keys, "the donor or sample of some cells has changed"))

    def check_covariates(self, table: pd.DataFrame) -> None:
        pass

    def check_values(self, modality: str, aligned: Aligned) -> None:
        pass

    def value_hashes(self, modality: str) -> np.ndarray:
        return np.zeros(0, dtype=np.uint32)

    @cached_property
    def _fault_of_cells(self) -> str | None:
        scores = read_obsm(self.container, self.keys.scores)
        is_whole = scores.shape[1:] == (self.fit.n_factors,) and np.isfinite(scores).all()
        if len(scores) > self.fit.n_cells or not is_whole:
            return not_one_fit(self.keys)
        if self.keys.scaled in self.container.data.obsm:
            scaled = read_obsm(self.container, self.keys.scaled)
            expected = scores @ self.fit.embedding_scale
            if scaled.shape != expected.shape or not np.allclose(scaled, expected, atol=1e-4 * expected.std()):
                return (
                    f"obsm[{self.keys.scores!r}] and obsm[{self.keys.scaled!r}] disagree, so one has been edited, or "
                    "some cells come from another fit. Undo that, score all cells with `mf.tl.project`, or fit again."
                )
        return None

    @cached_property
    def _has_fitted_labels(self) -> bool:
        fit = self.fit
        donors = labels_if_present(self.container, self.origin.donor_key)
        samples = labels_if_present(self.container, self.origin.sample_key)
        if (fit.has_donors and donors is None) or (fit.has_samples and samples is None):
            return True
        hierarchy = fit.hierarchy_of(len(self.container.cells), donors, samples)
        fitted_sample = fit.effects.match(hierarchy)[1]
        if (fitted_sample < 0).any() or (hierarchy.sample_sizes > fit.effects.sample_sizes[fitted_sample]).any():
            return False
        if len(self.container.cells) < fit.n_cells or self.keys.scores not in self.container.data.obsm:
            return True
        scores = read_obsm(self.container, self.keys.scores)
        means = mean_by(hierarchy.donor_of_cell, scores, hierarchy.n_donors)
        return bool(np.allclose(means, fit.effects.donor_scores[:, : fit.n_factors], atol=1e-4))


def check_feature_slots(container: Container, keys: Keys, record: Record, places: Mapping[str, np.ndarray]) -> None:
    """Refuse a copy of the model in `var` or `varm` that no longer agrees with it."""
    parts: dict[str | None, np.ndarray] = dict(places.items())
    # A MuData's rows for other modalities may have been pulled from fits of their own.
    has_all = places.keys() == set(record.origin.modalities.values())
    if container.is_multimodal and has_all and keys.index in container.data.var:
        fitted_rows = np.concatenate([container.var_rows(name) for name in places])
        is_fitted = np.isin(np.arange(len(container.data.var)), fitted_rows)
        parts[None] = np.where(is_fitted, read_places(container.data, keys), -1)
    expected = feature_slots(keys, record.fit)
    for modality, rows in parts.items():
        part = container.part(modality)
        shown = modality if container.is_multimodal else None
        if rows.max(initial=-1) >= len(expected[keys.index]):
            raise ValueError(edited(str(Slot(shown, "var", keys.index))))
        for name, values in expected.items():
            attribute = "varm" if values.ndim == 2 else "var"
            holder = getattr(part, attribute)
            if name in holder and not _same_values(_as_array(holder[name])[rows >= 0], values[rows[rows >= 0]]):
                raise ValueError(edited(str(Slot(shown, attribute, name))))


def _same_values(found: Any, expected: np.ndarray) -> bool:
    """Compare up to the rounding of single precision."""
    try:
        values = np.asarray(found, dtype=float)
    except (TypeError, ValueError):
        return False
    if values.shape != expected.shape:
        return False
    return bool(np.allclose(values, expected, rtol=1e-5, atol=0, equal_nan=True))


def read_obsm(container: Container, name: str) -> np.ndarray:
    """Read an entry in the order of the container's cells."""
    if name not in container.data.obsm:
        raise KeyError(f"obsm[{name!r}] is gone. Run the tool that wrote it again.")
    if (container.table_rows < 0).any():
        raise ValueError("Some cells were added after the fit and have no scores. Score them with `mf.tl.project`.")
    values = _as_array(container.data.obsm[name])
    return values if container.cells.equals(container.data.obs_names) else values[container.table_rows]


def labels_if_present(container: Container, key: str | None) -> pd.Categorical | None:
    """Read a column of labels, unless it has been removed."""
    try:
        return read_labels(container, key)
    except KeyError:
        return None


def _as_array(values: Any) -> np.ndarray:
    return values.toarray() if sparse.issparse(values) else np.asarray(values)


def stale(keys: Keys, cause: str) -> str:
    return f"The fit {keys.uns!r} no longer matches this object: {cause}. Restore the fitted data, or fit again."


def edited(slot: str) -> str:
    return (
        f"{slot} has been edited, and no longer agrees with the stored model, which is what the tools use. "
        "Keep your version under another name and undo the edit, or fit again."
    )


def not_one_fit(keys: Keys) -> str:
    return (
        f"Some scores in obsm[{keys.scores!r}] are missing or without their model, as after adding cells or "
        "concatenating fitted objects. Scores of separate fits aren't comparable: put all cells on one fit with "
        "`mf.tl.project`, or fit again."
    )
