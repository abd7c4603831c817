"""Store a tool's result with its arguments and its cells, and give it back only for those cells."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._store.fields import Fields
from .._store.fingerprint import digest, hash_column, hash_numbers
from .._store.keys import Slots
from .._store.options import to_json
from .._store.results import ResultInfo
from .._util.messages import listing
from .provenance import labels_if_present
from .stored import Stored


class Result(NamedTuple):
    """A stored result, and the arguments that it was made with."""

    value: Any
    arguments: dict[str, Any]


class _Tables(dict[str, Any]):
    """A result's entries. One that has been deleted is an error that names it."""

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields.values)
        self.fields = fields

    def __missing__(self, name: str) -> Any:
        return self.fields.get(name)


class ResultWriter:
    """Made before a tool's work, so that a name that is taken is refused at once."""

    def __init__(
        self,
        stored: Stored,
        tool: str,
        name: str,
        *,
        details: Iterable[str] = (),
        slots: Slots | None = None,
        parent: str | None = None,
    ) -> None:
        self.stored = stored
        self.name = name
        self.info = ResultInfo(tool, {}, [name, *details], slots or {}, parent)
        self.update = stored.update()
        self.update.make_room(name, tool, self.info.entries, self.info.slots)

    def save(self, *values: Any, arguments: Mapping[str, Any], columns: Iterable[str | None] | None) -> None:
        """Write a value for each entry. `columns` are those of `obs` that it rests on.

        With `None` for them, the result describes the fit and not the cells, and holds for any subset.
        """
        info = replace(self.info, arguments=json.loads(to_json(arguments)))
        if columns is not None:
            cells = hash_numbers(self.stored.scores)
            digests = {name: _digest(self.stored, cells, name) for name in columns if name is not None}
            info = replace(info, cells=digest(cells), columns=digests)
        self.update.add(self.name, info, list(values))
        self.update.commit()


def result_names(stored: Stored, tool: str) -> list[str]:
    """Name a tool's results, the latest last."""
    return [name for name, info in stored.index.items() if info.tool == tool and _is_present(stored, name)]


def load_result(stored: Stored, tool: str, name: str, entry: str | None = None) -> Result:
    """Read a result, or another of its entries. One that was made from other cells or labels is refused."""
    if name not in result_names(stored, tool):
        others = result_names(stored, tool)
        what = name.rpartition("/")[2].replace("_", " ")
        hint = f" The results of `mf.tl.{tool}` that it has are {listing(others)}." if others else ""
        raise KeyError(f"This fit has no {what} yet. Run `mf.tl.{tool}` first.{hint}")
    if reason := why_stale(stored, name):
        raise ValueError(f"The stored result {name!r} isn't one of this object: {reason}. Run `mf.tl.{tool}` again.")
    fields, last = holder_of(stored, entry or name)
    value = fields.get(last)
    return Result(_Tables(fields.group(last)) if isinstance(value, Mapping) else value, stored.index[name].arguments)


def current_results(stored: Stored, tool: str) -> list[str]:
    """Name those of a tool's results that are of this object's cells."""
    return [name for name in result_names(stored, tool) if not why_stale(stored, name)]


def why_stale(stored: Stored, name: str) -> str | None:
    """Say how the object differs from the one that a result was made from, if it does."""
    info = stored.index[name]
    if info.cells is None:
        return _why_implausible(stored, info)
    cells = hash_numbers(stored.scores)
    if digest(cells) != info.cells:
        return "it was computed from other cells, as before subsetting"
    for column, expected in info.columns.items():
        if _digest(stored, cells, column) not in (expected, None):
            return f"the column {column!r} has changed since"
    return None


def holder_of(stored: Stored, entry: str) -> tuple[Fields, str]:
    outer, _, inner = entry.partition("/")
    return (stored.fields.group(outer), inner) if inner else (stored.fields, outer)


def _is_present(stored: Stored, name: str) -> bool:
    """Allow for users who delete a result that they no longer want."""
    outer, _, inner = name.partition("/")
    return outer in stored.fields and (not inner or inner in stored.fields.group(outer))


def _digest(stored: Stored, cells: np.ndarray, column: str) -> int | None:
    """Give `None` for a column that has been removed, since nothing then contradicts the result."""
    try:
        return digest(cells, hash_column(stored.container.column(column)))
    except KeyError:
        return None


def _why_implausible(stored: Stored, info: ResultInfo) -> str | None:
    """Judge a result from format 1, which doesn't know its cells, by whether these could have given it."""
    for column in info.columns:
        if column in stored.container.column_names() and stored.container.column(column).nunique() < 2:
            return f"it compared values of {column!r}, and these cells have only one"
    if info.n_donors:
        donors = labels_if_present(stored.container, info.arguments.get("donor_key") or stored.origin.donor_key)
        if info.n_donors > (len(stored.cells) if donors is None else len(donors.categories)):
            return f"it compared {info.n_donors} donors, and this object has fewer"
    return None
