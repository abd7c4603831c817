"""The index of what the tools have stored beside a fit: where each result is, and what it was made from."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from .fields import Fields
from .keys import Slots


@dataclass(frozen=True)
class ResultInfo:
    """One result. It is listed under its `key_added`, in which `/` stands for nesting."""

    tool: str
    arguments: dict[str, Any]
    entries: list[str]
    """Its entries in `uns[key]`."""
    slots: Slots = field(default_factory=dict)
    """What it wrote outside `uns`."""
    parent: str | None = None
    """The result that it was computed from, and goes with."""
    cells: int | None = None
    """A digest of its cells. One that holds for any subset of them has none, nor has one from format 1."""
    columns: dict[str, int | None] = field(default_factory=dict)
    """A digest of each `obs` column that it read. In format 1 only their names are known."""
    n_donors: int = 0
    """For a test from format 1: how many donors it compared."""


def read_index(record: Fields) -> dict[str, ResultInfo]:
    entries = record.json("results")
    expected = {known.name for known in fields(ResultInfo)}
    is_whole = all(isinstance(info, dict) and info.keys() == expected for info in entries.values())
    record.require(is_whole, "results", f"JSON with {sorted(expected)} for each result")
    return {name: ResultInfo(**info) for name, info in entries.items()}


def write_index(index: Mapping[str, ResultInfo]) -> str:
    return json.dumps({name: vars(info) for name, info in index.items()})
