"""The only code that changes a user's object.

Changes are collected first, and are then made all together or not at all. `MuData.update()` is never called, since it
blanks the annotations of renamed cells and features.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._util.messages import logger
from .container import Container
from .lazy import is_lazy_table

_ABSENT = object()


class Slot(NamedTuple):
    """One entry of an object, such as `obsm["X_factor"]`."""

    modality: str | None
    """`None` for the object itself."""
    attribute: str
    name: str

    def __str__(self) -> str:
        entry = f"{self.attribute}[{self.name!r}]"
        return entry if self.modality is None else f"{entry} of modality {self.modality!r}"


class Transaction:
    """An entry that exists is replaced only if it has been released, which says that mufactor wrote it."""

    def __init__(self, container: Container) -> None:
        check_writable(container)
        self.container = container
        self._released: dict[Slot, None] = {}
        self._values: dict[Slot, Any] = {}

    def slot(self, modality: str | None, attribute: str, name: str) -> Slot:
        """Name an entry. An AnnData is its own only modality."""
        return Slot(modality if self.container.is_multimodal else None, attribute, name)

    def release(self, slot: Slot) -> None:
        """Remove an entry of ours, unless it is written again."""
        self._released[slot] = None

    def require_free(self, slot: Slot) -> None:
        if slot.name in self._holder(slot) and slot not in self._released:
            raise ValueError(
                f"{slot} is already in use, and isn't part of the result that this one replaces. "
                "Choose another `key_added`, or rename or delete that entry."
            )

    def put(self, slot: Slot, value: Any) -> None:
        self.require_free(slot)
        if slot in self._values:
            raise ValueError(f"Two results would both be stored as {slot}. Choose another `key_added`.")
        self._values[slot] = value

    def put_cells(self, attribute: str, name: str, values: np.ndarray | pd.Categorical) -> None:
        """Write a row for each of the container's cells. A MuData's rows that no modality has get blanks."""
        cell_of_row = np.full(self.container.data.n_obs, -1)
        cell_of_row[self.container.table_rows] = np.arange(len(values))
        if not np.array_equal(cell_of_row, np.arange(len(values))):
            values = _taken(values, cell_of_row, blank=np.nan)
        self.put(Slot(None, attribute, name), values)

    def put_features(self, name: str, values: np.ndarray, places: Mapping[str, np.ndarray]) -> None:
        """Write a row for each input feature to the modalities and to the MuData.

        `places` gives the row of each modality's features, or -1.
        """
        attribute, blank = ("varm", 0.0) if values.ndim == 2 else ("var", np.nan)
        for modality, rows in places.items():
            self.put(self.slot(modality, attribute, name), _taken(values, rows, blank))
        if self.container.is_multimodal:
            combined = np.full(len(self.container.data.var), -1)
            # A feature that modalities share takes the first one's values.
            for modality, rows in reversed(list(places.items())):
                var_rows = self.container.var_rows(modality)
                combined[var_rows[var_rows >= 0]] = rows[var_rows >= 0]
            self.put(Slot(None, attribute, name), _taken(values, combined, blank))

    def commit(self) -> None:
        """Make the changes. Any error or interrupt undoes those that were made."""
        removals = {slot: _ABSENT for slot in self._released if slot not in self._values}
        self._detach_views()
        self._load_tables()
        earlier = []
        try:
            for slot, value in (self._values | removals).items():
                holder = self._holder(slot)
                if value is not _ABSENT or slot.name in holder:
                    earlier.append(_Earlier.of(holder, slot))
                    _assign(holder, slot.name, value)
        except BaseException:
            for entry in reversed(earlier):
                entry.restore(self._holder(entry.slot))
            raise

    def _holder(self, slot: Slot) -> Any:
        data = self.container.original
        return getattr(data if slot.modality is None else data.mod[slot.modality], slot.attribute)

    def _detach_views(self) -> None:
        """Leave a view's parent alone. scanpy and muon do the same, and no library has a public way to do it."""
        data = self.container.original
        if data.is_view:
            data._init_as_actual(data.copy())
        for name in {slot.modality for slot in self._values | self._released} - {None}:
            if data.mod[name].is_view:
                data.mod[name]._init_as_actual(data.mod[name].copy())

    def _load_tables(self) -> None:
        """Bring a lazily read `obs` and `var` into memory, where alone their columns can be removed and saved."""
        data = self.container.original
        for name, modality in self.container.modalities.items():
            part = data.mod[name] if self.container.is_multimodal else data
            if is_lazy_table(part.obs):
                part.obs = modality.obs
            if is_lazy_table(part.var):
                part.var = modality.var


class _Earlier(NamedTuple):
    """What a slot held before it was changed."""

    slot: Slot
    value: Any
    position: int

    @classmethod
    def of(cls, holder: Any, slot: Slot) -> _Earlier:
        if slot.name not in holder:
            return cls(slot, _ABSENT, -1)
        return cls(slot, holder[slot.name], list(holder).index(slot.name))

    def restore(self, holder: Any) -> None:
        if isinstance(holder, pd.DataFrame) and self.value is not _ABSENT and self.slot.name not in holder:
            holder.insert(self.position, self.slot.name, self.value)
        else:
            _assign(holder, self.slot.name, self.value)


def _assign(holder: Any, name: str, value: Any) -> None:
    if value is not _ABSENT:
        holder[name] = value
    elif name in holder:
        del holder[name]


def _taken(values: Any, rows: np.ndarray, blank: float) -> Any:
    """Take rows, with a blank of the right type for -1."""
    if isinstance(values, pd.Categorical):
        return values.take(rows, allow_fill=True)
    taken = values[rows]
    taken[rows < 0] = {"f": blank, "b": False, "i": -1}[values.dtype.kind]
    return taken


_RENAMED = (
    "If cells or features were renamed in a modality, rename them in `mdata.obs_names` or `mdata.var_names` too: "
    "`mdata.update()`, copying and saving would blank their annotations."
)


def check_writable(container: Container) -> None:
    """Refuse, before any work, an object that results couldn't be written to without loss."""
    for part in (container.data, *container.modalities.values()):
        if part.isbacked and part.is_view:
            raise ValueError("A view of a backed object can't be written to. Call `.to_memory()` first.")
    if container.data.is_view and container.has_renamed:
        raise ValueError(f"This view's names differ from those of its modalities. {_RENAMED}")


def check_cells_listed(container: Container) -> None:
    """Refuse a MuData that has no rows for some of its modalities' cells, and say where it is otherwise out of date."""
    n_unlisted = np.count_nonzero(container.table_rows < 0)
    if n_unlisted:
        raise ValueError(
            f"{n_unlisted} of the modalities' cells aren't in the MuData's own `obs`, so their scores have no place. "
            f"If they are new, call `mdata.update()`. {_RENAMED}"
        )
    if container.has_renamed:
        logger.warning("The MuData's names differ from those of its modalities. %s", _RENAMED)
    if n_gone := container.data.n_obs - len(container.cells):
        logger.warning("%d of the MuData's cells are in no modality, and get NaN. `mdata.update()` drops them.", n_gone)


def copied(container: Container) -> Container:
    """Copy the object, unless that would lose something."""
    if any(part.isbacked for part in (container.data, *container.modalities.values())):
        raise ValueError("A backed object can't be copied. Call `.to_memory()` first.")
    if container.has_renamed:
        raise ValueError(f"The MuData's names differ from those of its modalities, so it can't be copied. {_RENAMED}")
    return Container(container.data.copy())
