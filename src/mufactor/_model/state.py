"""A fitted model as nested dicts of arrays, numbers and text, which any AnnData format can hold without pickle."""

from __future__ import annotations

import dataclasses
import json
import types
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from .estimator import FactorModel
from .families import Censored
from .fit import Fit
from .gene_sets import as_pairs, as_sets


def to_state(model: FactorModel) -> dict[str, Any]:
    options = model.get_params(deep=False)
    options |= {"programs": as_sets(model.programs) or None, "residual_links": as_pairs(model.residual_links) or None}
    if not isinstance(model.random_state, int | np.integer):
        options["random_state"] = None
    return {"options": json.dumps(options, default=_to_json), "fit": flatten(model.fit_)}


def from_state(state: Mapping[str, Any]) -> FactorModel:
    model = FactorModel(**json.loads(state["options"], object_hook=_from_json))
    return model._adopt(rebuild(Fit, state["fit"]))


def _to_json(value: Any) -> Any:
    if isinstance(value, Censored):
        return {"__censored__": [value.lower, value.upper]}
    return dict(value) if isinstance(value, Mapping) else np.asarray(value).tolist()


def _from_json(value: dict[str, Any]) -> Any:
    return Censored(*value["__censored__"]) if "__censored__" in value else value


def flatten(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {name: flatten(item) for name, item in fields.items() if item is not None}
    if isinstance(value, list):
        return {str(index): flatten(item) for index, item in enumerate(value)}
    return np.array(value, order="C") if isinstance(value, np.ndarray) else value


def rebuild(kind: Any, value: Any) -> Any:
    if isinstance(kind, types.UnionType):
        return None if value is None else rebuild(typing.get_args(kind)[0], value)
    if typing.get_origin(kind) is list:
        return [rebuild(typing.get_args(kind)[0], value[str(index)]) for index in range(len(value or ()))]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: rebuild(hint, value.get(name)) for name, hint in typing.get_type_hints(kind).items()})
    if kind is np.ndarray:
        return np.array(value, dtype=object if np.asarray(value).dtype.kind in "OUT" else None)
    return kind(value)
