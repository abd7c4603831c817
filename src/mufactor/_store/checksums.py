"""A checksum for each field of a record, which finds damage that leaves a plausible value."""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .fields import Fields

CHECKSUMS = "checksums"


def sealed(record: Mapping[str, Any]) -> dict[str, Any]:
    """Add the checksums of all fields."""
    return {**record, CHECKSUMS: json.dumps(_checksums(record))}


def verify(fields: Fields, needs: Collection[str]) -> None:
    """Check every field that was sealed, which must include these. Fields that were added later aren't looked at."""
    _verify(fields, fields.json(CHECKSUMS, needs))


def _checksums(group: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _checksums(value) if isinstance(value, Mapping) else _checksum(value) for name, value in group.items()
    }


def _verify(fields: Fields, checksums: Mapping[str, Any]) -> None:
    for name, expected in checksums.items():
        if isinstance(expected, Mapping):
            _verify(fields.optional_group(name), expected)
        elif name not in fields and expected == _checksum(np.nan):
            continue  # `anndata.concat` drops a NaN, as it differs from itself.
        elif _checksum(fields.get(name)) != expected:
            raise fields.error(name, "has been edited or damaged since it was written")


def _checksum(value: Any) -> int:
    """Sum what a file keeps of a value: its shape and its content, but not its type."""
    if isinstance(value, pd.DataFrame):
        return _checksum([_checksum(part) for part in (value.to_numpy(), value.index, value.columns)])
    values = np.asarray(value)
    of_shape = zlib.crc32(str(values.shape).encode())
    if values.dtype.kind not in "biuf":
        return zlib.crc32("".join(f"{item}\0" for item in values.ravel().tolist()).encode(), of_shape)
    return zlib.crc32(np.ascontiguousarray(values, dtype="<f8").ravel().data, of_shape)
