"""The rest of a record of format 1: its summary, its source, and the tools' results."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pandas as pd

from ..._util.formula import columns_of
from ..checksums import sealed
from ..fields import Fields, text_array
from .classes import upgrade_classes
from .model import upgrade_model

_ARGUMENTS = ("donor_key", "sample_key", "modalities", "layer", "size_factor_key")
_WHOLE_SHARES = {"whole numbers": 1.0, "fractional values": 0.0}
"""Centred values may be either."""
RETIRED_ENTRIES = ("id", "n_cells", "arguments", "projection_information")
_DETAILS = (
    "diagnostic_parts",
    "feature_diagnostics",
    "donor_diagnostics",
    "residual_correlation",
    "diagnostics_params",
)


def upgrade(record: Fields, key: str) -> dict[str, Any]:
    """Make the record of format 2. Tables, and any entries of the user's, are carried over as they are."""
    model = upgrade_model(record.group("model"))
    arguments = record.json("arguments", (*_ARGUMENTS, "target_sums"))
    n_cells = int(model["posterior"]["sample_sizes"].sum())
    record.require(record.count("n_cells") == n_cells, "n_cells", f"{n_cells}, the sum of ['sample_sizes']")
    n_scores = record.size("L") - model["structure"]["n_link_columns"]
    source = {
        "id": record.count("id"),
        "origin": json.dumps({name: arguments[name] for name in _ARGUMENTS}),
        "preparations": _preparations(model, arguments["target_sums"]),
        "information": record.array("projection_information", f"M {n_scores} {n_scores}"),
        "fingerprint_columns": text_array([]),
        "slots": json.dumps(_slots(model, key)),
    }
    carried = {name: value for name, value in record.values.items() if name not in RETIRED_ENTRIES}
    if "latent_classes" in record:
        carried["latent_classes"] = upgrade_classes(record.group("latent_classes"))
    upgraded = sealed(_summary(record, model) | {"model": model, "source": source})
    return carried | upgraded | {"results": json.dumps(_index(record, key))}


def _preparations(model: dict[str, Any], target_sums: dict[str, float]) -> dict[str, Any]:
    """Format 1 knew the kind of each modality's values, and the totals of some that were `log1p` of counts."""
    return {
        number: {
            "whole_share": _WHOLE_SHARES.get(modality["kind_of_values"], 0.5),
            "log_base": np.e if modality["name"] in target_sums else 0.0,
            "target_sum": target_sums.get(modality["name"], 0.0),
            "means": np.zeros(0),
            "total_range": np.zeros(0),
            "floors": np.zeros(0),
            "detection_rates": _least_detection_rates(modality),
        }
        for number, modality in model["modalities"].items()
    }


def _least_detection_rates(modality: dict[str, Any]) -> np.ndarray:
    """Format 1 knew only the means. At least a quarter of the cells have a feature whose mean is 1 or more."""
    return np.clip(modality["input_mean"][modality["fitted"]], 0, 1) / 4


def _summary(record: Fields, model: dict[str, Any]) -> dict[str, Any]:
    """Take the entries that users read, and check those that are copies of the model's."""
    structure = model["structure"]
    solver = model["solver"]
    names = [*structure["programs"], *(f"Factor{k + 1}" for k in range(structure["n_free_factors"]))]
    copies = {
        "factor_names": text_array(names),
        "donors": model["levels"]["donor"]["labels"].copy() if "donor" in model["levels"] else text_array([]),
        "log_likelihood": solver["log_likelihood"],
        "objective": "log_likelihood" if solver["is_exact"] else "variational_bound",
        "converged": solver["converged"],
        "n_iter": len(solver["objectives"]) - 1,
        "factor_covariance": model["cell_covariance"][: len(names), : len(names)].copy(),
    }
    for name, expected in copies.items():
        if np.asarray(record.get(name)).tolist() != np.asarray(expected).tolist():
            raise record.error(name, "disagrees with the model, so one has been edited or damaged")
    # Only a maximum of the likelihood has criteria. `anndata.concat` drops the NaN that other fits have.
    is_maximum = solver["is_exact"] and not json.loads(model["options"])["moderate"]
    criteria = {name: record.number(name) if is_maximum else np.nan for name in ("aic", "bic")}
    others = {"format_version": 2, "params": record.group("params").values, "projected": record.flag("projected")}
    return copies | criteria | others


def _slots(model: dict[str, Any], key: str) -> dict[str, list[str]]:
    slots = {
        "obsm": [f"X_{key}", f"X_{key}_scaled", f"{key}_variance", f"{key}_observed", f"{key}_projections"],
        "varm": [f"{key}_loadings", f"{key}_donor_effects"],
        "var": [f"{key}_psi", f"{key}_donor_var", f"{key}_mean", f"{key}_used", f"{key}_index"],
    }
    families = {modality["family"] for modality in model["modalities"].values()}
    if families & {"poisson", "negative_binomial", "bernoulli"}:
        slots["obsm"].append(f"{key}_size_factors")
    if model["structure"]["n_donor_factors"]:
        slots["varm"].append(f"{key}_donor_loadings")
    if "sample" in model["levels"]:
        slots["var"].append(f"{key}_sample_var")
    return slots


def _index(record: Fields, key: str) -> dict[str, Any]:
    """List the tools' results, with as much of their arguments as was kept."""
    index = {}
    if "associations" in record:
        index["associations"] = _test("associate", "associations", record.group("associations"))
    if "invariance" in record:
        groupby = record.group("invariance").text("groupby")
        index["invariance"] = _result("invariance", ["invariance"], arguments={"groupby": groupby})
        index["invariance"]["columns"] = {groupby: None}
    if "uncertainty" in record:
        slots = {"varm": [f"{key}_loadings_se"], "var": [f"{key}_psi_se"]}
        index["uncertainty"] = _result("uncertainty", ["uncertainty"], slots=slots)
    if "diagnostics" in record:
        index["diagnostics"] = _result("diagnose", ["diagnostics", *_DETAILS])
    if "predictive_check" in record:
        index["predictive_check"] = _result("predictive_check", ["predictive_check"])
    if "latent_classes" in record:
        slots = {"obs": [f"{key}_class", f"{key}_class_entropy"], "obsm": [f"{key}_class_probs", f"X_{key}_adjusted"]}
        index["latent_classes"] = _result("latent_classes", ["latent_classes"], slots=slots)
        classes = record.group("latent_classes")
        if "composition" in classes:
            name = "latent_classes/composition"
            index[name] = _test("associate_composition", name, classes.group("composition"))
            index[name]["parent"] = "latent_classes"
    return index


def _result(tool: str, entries: list[str], **known: Any) -> dict[str, Any]:
    unknown: dict[str, Any] = {
        "arguments": {},
        "slots": {},
        "parent": None,
        "cells": None,
        "columns": {},
        "n_donors": 0,
    }
    return {"tool": tool, "entries": entries, **unknown, **known}


def _test(tool: str, name: str, test: Fields) -> dict[str, Any]:
    arguments: dict[str, Any] = {"formula": test.text("formula"), "method": test.text("method")}
    arguments |= {argument: test.text(argument) for argument in ("groupby", "donor_key") if argument in test}
    if "independent" in test:
        arguments["independent"] = test.flag("independent")
    table = test.get("table")
    test.require(isinstance(table, pd.DataFrame) and "n_donors" in table, "table", "a table of tests")
    try:
        columns = dict.fromkeys(columns_of(arguments["formula"]))
    except ValueError:
        raise test.error("formula", "is damaged, as it should be a formula") from None
    return _result(tool, [name], arguments=arguments, columns=columns, n_donors=int(table["n_donors"].max()))
