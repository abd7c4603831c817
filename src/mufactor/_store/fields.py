"""Read a stored record field by field, so that one that is missing or damaged is an error that names it."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

_DTYPES = {"real": np.float64, "whole": np.intp, "flag": np.bool_, "text": object}
_KINDS = {"real": "fiu", "whole": "iu", "flag": "b", "text": "OUT"}


class Fields:
    """One group of a record.

    A shape is a string of sizes, such as `"p 2"`. A size that is a name must be the same wherever it is used.
    """

    def __init__(self, group: Mapping[str, Any], path: str, sizes: dict[str, tuple[int, str]] | None = None) -> None:
        self.values = group
        self.path = path
        self._sizes = {} if sizes is None else sizes

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def place(self, name: str) -> str:
        return f"{self.path}[{name!r}]"

    def error(self, name: str, fault: str) -> ValueError:
        return ValueError(
            f"The stored fit can't be read: {self.place(name)} {fault}. Editing `uns` or concatenating fitted objects "
            "can do this. Restore it, score the cells with `mf.tl.project`, or fit again."
        )

    def require(self, holds: Any, name: str, expected: str) -> None:
        if not holds:
            raise self.error(name, f"is damaged, as it should be {expected}")

    def get(self, name: str) -> Any:
        if name not in self.values:
            raise self.error(name, "is missing")
        return self.values[name]

    def group(self, name: str) -> Fields:
        self.require(isinstance(self.get(name), Mapping), name, "a group of fields")
        return Fields(self.values[name], self.place(name), self._sizes)

    def optional_group(self, name: str) -> Fields:
        """Read a group that may be empty. `anndata.concat` drops those that are."""
        return self.group(name) if name in self else Fields({}, self.place(name), self._sizes)

    def groups(self, name: str, size: str | None = None) -> list[Fields]:
        """Read a list of groups, which files hold as a group of `"0"`, `"1"` and so on."""
        numbered = self._numbered(name, size)
        return [numbered.group(str(index)) for index in range(len(numbered.values))]

    def texts(self, name: str, size: str | None = None) -> list[str]:
        """Read a list of text that is held in the same way."""
        numbered = self._numbered(name, size)
        return [numbered.text(str(index)) for index in range(len(numbered.values))]

    def text(self, name: str, choices: Collection[str] | None = None) -> str:
        value = self.get(name)
        self.require(isinstance(value, str), name, "text")
        self.require(choices is None or value in choices, name, f"one of {choices}")
        return str(value)

    def json(self, name: str, needs: Collection[str] = ()) -> dict[str, Any]:
        """Read a JSON object that has at least these entries."""
        text = self.text(name)
        try:
            value = json.loads(text)
        except json.JSONDecodeError:
            value = None
        self.require(isinstance(value, dict) and value.keys() >= set(needs), name, f"JSON with {list(needs)}")
        return value

    def flag(self, name: str) -> bool:
        return bool(self.array(name, "", "flag"))

    def count(self, name: str) -> int:
        return int(self.array(name, "", "whole", least=0))

    def number(self, name: str, least: float = -np.inf) -> float:
        return float(self.array(name, "", least=least))

    def array(
        self,
        name: str,
        shape: str,
        kind: str = "real",
        *,
        least: float = -np.inf,
        below: float = np.inf,
        finite: bool = True,
    ) -> np.ndarray:
        """Read a copy of an array of `"real"` or `"whole"` numbers, of `"flag"`s or of `"text"`."""
        values = np.asarray(self.get(name))
        # Files don't keep the type of an empty array.
        has_kind = values.dtype.kind in _KINDS[kind] or values.size == 0
        if kind == "text":
            has_kind = has_kind and all(isinstance(item, str) for item in values.ravel().tolist())
        self.require(has_kind, name, f"{kind} values")
        self.require(values.ndim == len(shape.split()), name, f"of shape ({', '.join(shape.split())})")
        for size, length in zip(shape.split(), values.shape, strict=True):
            self.fix_size(size, length, name)
        if kind in ("real", "whole") and finite:
            self.require(np.isfinite(values).all(), name, "finite")
            self.require(((values >= least) & (values < below)).all(), name, f"from {least} to below {below}")
        keeps_precision = kind == "real" and values.dtype == np.float32
        return np.array(values, dtype=None if keeps_precision else _DTYPES[kind], order="C")

    def size(self, size: str) -> int:
        return self._sizes[size][0]

    def fix_size(self, size: str, length: int, name: str) -> None:
        """Note that a field gives a named size this length, or check it against the first field that did."""
        if size.isdigit():
            self.require(length == int(size), name, f"{size} long, not {length}")
        elif size != "*":
            expected, witness = self._sizes.setdefault(size, (length, self.place(name)))
            if length != expected:
                raise self.error(name, f"has size {length} where {witness} has {expected}, so one is damaged")

    def _numbered(self, name: str, size: str | None) -> Fields:
        numbered = self.optional_group(name)
        for index in range(len(numbered.values)):
            numbered.get(str(index))
        self.fix_size(size or "*", len(numbered.values), name)
        return numbered


def numbered(items: Iterable[Any]) -> dict[str, Any]:
    """Hold a list as files can."""
    return {str(index): item for index, item in enumerate(items)}


def text_array(items: Iterable[str]) -> np.ndarray:
    return np.array(list(items), dtype=object)
