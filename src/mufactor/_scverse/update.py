"""Add results to a fit's record, each in place of the last one with its name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._store import format_1
from .._store.keys import DEFAULT_RESULTS, DIAGNOSTIC_DETAILS, DIAGNOSTICS, Keys, Slots
from .._store.results import ResultInfo, write_index
from .ownership import release_cell_slots, release_feature_slots
from .transaction import Slot, Transaction


@dataclass
class Update:
    """A transaction, and the record that it will leave."""

    transaction: Transaction
    keys: Keys
    record: dict[str, Any]
    index: dict[str, ResultInfo]
    places: dict[str, np.ndarray]
    """For each of the object's modalities that the fit wrote to: its features' places among the model's."""

    def make_room(self, name: str, tool: str, entries: list[str], slots: Slots) -> None:
        """Drop the tool's earlier result of this name, and refuse if anything else is in the way."""
        if name in self.index and self.index[name].tool == tool:
            self._drop(name)
        for entry in entries:
            holder, last = self._holder(entry)
            is_anothers = DEFAULT_RESULTS.get(entry, tool) != tool or (
                entry in DIAGNOSTIC_DETAILS and name != DIAGNOSTICS
            )
            if last in holder or is_anothers or entry in format_1.RETIRED_ENTRIES:
                raise ValueError(
                    f"uns[{self.keys.uns!r}][{entry!r}] is in use, or kept for something else. "
                    "Choose another `key_added`."
                )
        for attribute, names in slots.items():
            for modality in (None, *self.places) if attribute.startswith("var") else (None,):
                for slot_name in names:
                    self.transaction.require_free(self.transaction.slot(modality, attribute, slot_name))

    def add(self, name: str, info: ResultInfo, values: list[Any]) -> None:
        """Store a value for each of a result's entries. `make_room` comes first."""
        for entry, value in zip(info.entries, values, strict=True):
            holder, last = self._holder(entry)
            holder[last] = value
        self.index[name] = info

    def commit(self) -> None:
        slot = Slot(None, "uns", self.keys.uns)
        self.transaction.put(slot, self.record | {"results": write_index(self.index)})
        self.transaction.commit()

    def _drop(self, name: str) -> None:
        for child in [other for other, info in self.index.items() if info.parent == name]:
            self._drop(child)
        info = self.index.pop(name)
        for entry in info.entries:
            holder, last = self._holder(entry)
            holder.pop(last, None)
        release_cell_slots(self.transaction, info.slots)
        for modality in (None, *self.places):
            release_feature_slots(self.transaction, modality, info.slots)

    def _holder(self, entry: str) -> tuple[dict[str, Any], str]:
        """Find the dict that holds an entry. A nested one is copied, as the object still has the original."""
        outer, _, inner = entry.partition("/")
        if not inner:
            return self.record, outer
        if outer not in self.record:
            return {}, inner
        self.record[outer] = dict(self.record[outer])
        return self.record[outer], inner
