"""A fit's options and a tool's arguments, as JSON and in the form that users read."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from .._model.families import FAMILIES, Likelihood
from .._model.options import Options
from .fields import text_array


def options_to_json(options: Options) -> str:
    return to_json(vars(options))


def options_from_json(text: str) -> Options:
    return Options(**json.loads(text, object_hook=_revive))


def to_json(arguments: Mapping[str, Any]) -> str:
    """Write arguments exactly. A seed that isn't a number can't be kept, and becomes `None`."""
    has_generator = not isinstance(arguments.get("rng"), Integral | None)
    return json.dumps({**arguments, "rng": None} if has_generator else arguments, default=_plain)


def readable(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Keep each argument that isn't `None` as it is where `uns` can, and as JSON where it can't."""
    plain = json.loads(to_json(arguments))
    return {name: _storable(value) for name, value in plain.items() if value is not None}


def _plain(value: Any) -> Any:
    if isinstance(value, Likelihood):
        return {"__family__": value.family, "settings": vars(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(value) if isinstance(value, Iterable) else str(value)


def _revive(value: dict[str, Any]) -> Any:
    if "__family__" not in value:
        return value
    request_type = FAMILIES[value["__family__"]].request_type
    assert request_type is not None
    return request_type(**value["settings"])


def _storable(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return text_array(value)
    if isinstance(value, dict) and all("/" not in name and isinstance(value[name], str | None) for name in value):
        return {name: item for name, item in value.items() if item is not None}
    return json.dumps(value)
