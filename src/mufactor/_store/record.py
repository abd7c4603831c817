"""All of `uns[key]`: the model, where its data came from, the summary that users read, and the tools' results."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._fit.estimates import Estimates
from .._fit.result import FitResult
from .._prepare.preparation import Preparation
from . import format_1
from .checksums import CHECKSUMS, sealed, verify
from .fields import Fields, text_array
from .keys import Slots
from .model import read_model, write_marks, write_model
from .options import readable, to_json
from .preparation import read_preparations, write_preparations

FORMAT_VERSION = 2
SUMMARY = (
    "format_version",
    "params",
    "factor_names",
    "donors",
    "log_likelihood",
    "objective",
    "aic",
    "bic",
    "converged",
    "n_iter",
    "factor_covariance",
    "projected",
)
OWN_ENTRIES = (*SUMMARY, "supported", "rare", "model", "source", CHECKSUMS, "results")


@dataclass(frozen=True)
class Origin:
    """Where in the object a fit's data are."""

    donor_key: str | None
    sample_key: str | None
    modalities: dict[str, str]
    """The object's name for each of the model's modalities that it has."""
    layer: dict[str, str | None]
    size_factor_key: Any
    assay_key: str | None = None
    """The `var` column that told a matrix's assays apart."""
    feature_types: dict[str, str] = field(default_factory=dict)
    """Its value for each modality that has one."""
    from_raw: list[str] = field(default_factory=list)
    """The modalities that are read from `.raw`."""
    raw_columns: dict[str, list[int]] = field(default_factory=dict)
    """Each input feature's column of `.raw`, or -1, for those of them whose names don't find it."""


@dataclass(frozen=True)
class Record:
    """A fit or a projection, and what ties it to the object that holds it."""

    fit: FitResult
    origin: Origin
    preparations: list[Preparation]
    """For each of the model's modalities. A projection keeps the reference's."""
    id: int
    is_projection: bool
    information: np.ndarray
    """`Λ' W Λ` for each modality, which turns the cells' projections into scores."""
    fingerprint_columns: list[str]
    """What each column of the cells' fingerprint is a hash of. A fit from format 1 has none."""
    slots: Slots
    """All that it wrote outside `uns`."""


def is_record(value: Any) -> bool:
    """Say whether an entry of `uns` is one of ours, even if it is damaged."""
    marks = {"format_version", "factor_names", "factor_covariance", "projected"}
    return isinstance(value, Mapping) and len(marks.intersection(value)) >= 2


def open_record(stored: Mapping[str, Any], key: str) -> Fields:
    """Bring `uns[key]` to the current format, and check it. The stored one isn't changed."""
    fields = Fields(stored, f"uns[{key!r}]")
    version = fields.count("format_version")
    if version > FORMAT_VERSION:
        raise ValueError(f"This fit's format_version is {version}. Upgrade mufactor to read it.")
    fields.require(version > 0, "format_version", "positive")
    # Only format 1 has its id at the top.
    fields.require(version > 1 or "source" not in fields or "id" in fields, "format_version", str(FORMAT_VERSION))
    if version == 1:
        return Fields(format_1.upgrade(fields, key), fields.path)
    verify(fields, needs=(*SUMMARY, "model", "source"))
    return fields


def read_record(fields: Fields) -> Record:
    source = fields.group("source")
    return Record(
        fit=read_model(fields.group("model")),
        origin=Origin(**source.json("origin")),
        preparations=read_preparations(source),
        id=source.count("id"),
        is_projection=fields.flag("projected"),
        information=source.array("information", "M * *"),
        fingerprint_columns=source.array("fingerprint_columns", "*", "text").tolist(),
        slots=source.json("slots"),
    )


def write_record(record: Record) -> dict[str, Any]:
    fit = record.fit
    entries = {
        "format_version": FORMAT_VERSION,
        "params": _params(fit, record.origin),
        "factor_names": text_array(fit.factor_names),
        "donors": fit.donors.copy(),
        "log_likelihood": fit.log_likelihood,
        "objective": fit.objective_name,
        "aic": fit.aic,
        "bic": fit.bic,
        "converged": fit.converged,
        "n_iter": fit.n_steps,
        "factor_covariance": fit.factor_covariance.copy(),
        **write_marks(fit),
        "projected": record.is_projection,
        "model": write_model(fit),
        "source": {
            "id": record.id,
            "origin": to_json(vars(record.origin)),
            "preparations": write_preparations(record.preparations),
            "information": record.information,
            "fingerprint_columns": text_array(record.fingerprint_columns),
            "slots": to_json(record.slots),
        },
    }
    return sealed(entries) | {"results": "{}"}


def _params(fit: FitResult, origin: Origin) -> dict[str, Any]:
    """List the arguments of `tl.factor`, with what was chosen in place of the defaults."""
    params = readable(
        {
            **vars(fit.options),
            "n_factors": fit.structure.n_free,
            "likelihood": Estimates(fit).likelihoods,
            "programs": fit.options.programs or None,
            "residual_links": fit.options.residual_links or None,
            "progress": None,
            "donor_key": origin.donor_key,
            "sample_key": origin.sample_key,
            "modalities": fit.modality_names,
            "layer": origin.layer,
            "use_raw": bool(origin.from_raw),
            "assay_key": origin.assay_key,
            "size_factor_key": origin.size_factor_key,
        }
    )
    if "rng" in params:
        params["random_state"] = params.pop("rng")
    return params
