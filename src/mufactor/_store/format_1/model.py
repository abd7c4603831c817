"""The model of format 1.

Sizes are p fitted features, L latent columns, c design columns, M modalities, J donors, S samples and G groups.
"""

from __future__ import annotations

import ast
import json
import re
from typing import Any

import numpy as np

from ..fields import Fields, numbered, text_array

_FAMILIES = ("gaussian", "student_t", "censored", "poisson", "negative_binomial", "bernoulli")
_OPTIONS = (
    *("n_components", "likelihood", "covariates", "latent_covariates", "n_donor_factors", "programs"),
    *("residual_links", "noise", "rotation", "moderate", "tol", "max_iter", "progress", "random_state"),
)
_TERMS = ("shared", "covariates", "latent_covariates", "samples", "donors", "residual")
_POSITIVE = 1e-300


def upgrade_model(model: Fields) -> dict[str, Any]:
    options = model.json("options", _OPTIONS)
    fit = model.group("fit")
    layout = fit.group("layout")
    schema = layout.group("schema")
    modalities = [_modality(group, index) for index, group in enumerate(schema.groups("modalities", "M"))]
    schema.fix_size("p", sum(len(modality["fitted"]) for modality in modalities), "modalities")
    design = _design(schema.group("design"), options)
    structure = _structure(layout)
    n_factors = len(structure["programs"]) + structure["n_free_factors"]
    n_varying = n_factors + structure["n_link_columns"]

    terms = fit.texts("term_names")
    fit.require(set(terms) <= set(_TERMS), "term_names", f"among {_TERMS}")
    fit.fix_size("parts", n_factors + structure["n_donor_factors"] + len(terms), "term_names")
    objectives = fit.array("objectives", "*")
    fit.require(len(objectives) > 0, "objectives", "a value for each step")
    parameters = fit.group("parameters")
    transfer = fit.group("transfer")
    return {
        "options": _options(options),
        "modalities": numbered(modalities),
        "design": design,
        "structure": structure,
        "loadings": parameters.array("loadings", "p L"),
        "shrunk_loadings": parameters.array("loadings", "p L")[:, :n_factors],
        "evens_modalities": False,
        "coefficients": parameters.array("coefficients", "p c"),
        "latent_coefficients": parameters.array("latent_coefficients", "L c"),
        "cell_covariance": parameters.array("cell_covariance", "L L"),
        "psi": parameters.array("dispersion", "p", least=_POSITIVE),
        "degrees_of_freedom": parameters.array("df", "p", least=_POSITIVE),
        "posterior": _posterior(fit.group("effects")),
        "levels": _levels(fit.group("effects"), parameters),
        "imputation": {
            "score_shift": transfer.array("shift", f"M {n_varying + 1} {n_varying}"),
            "extra_variance": transfer.array("extra_variance", "p", least=0),
            "count_level": transfer.array("level", "p"),
            "fitting_variance": transfer.array("fitting_variance", "p", least=0),
        },
        "variance": {
            "terms": text_array(terms),
            "parts": fit.array("variance_parts", "p parts"),
            "mean_weight": fit.array("mean_weight", "p", least=0),
        },
        "solver": {
            "is_exact": fit.flag("is_exact"),
            "converged": fit.flag("converged"),
            "objectives": objectives,
            "log_likelihood": float(objectives[-1]),
            "n_parameters": fit.count("n_parameters"),
        },
    }


def _options(options: dict[str, Any]) -> str:
    def request(likelihood: Any) -> Any:
        if not isinstance(likelihood, dict):
            return likelihood
        if "__censored__" in likelihood:
            lower, upper = likelihood["__censored__"]
            return {"__family__": "censored", "settings": {"lower": lower, "upper": upper}}
        return {modality: request(of_modality) for modality, of_modality in likelihood.items()}

    renamed = {"n_components": "n_factors", "random_state": "rng"}
    upgraded = {renamed.get(name, name): options[name] for name in _OPTIONS}
    return json.dumps(upgraded | {"likelihood": request(options["likelihood"])})


def _modality(modality: Fields, index: int) -> dict[str, Any]:
    inputs = f"inputs{index}"
    fitted = f"fitted{index}"
    names = modality.array("names", inputs, "text")
    input_mean = modality.array("input_mean", inputs, finite=False)
    used = modality.array("used", fitted, "whole", least=0, below=len(names))
    modality.require((np.diff(used) > 0).all(), "used", "increasing")
    modality.require(np.isfinite(input_mean[used]).all(), "input_mean", "finite for the fitted features")
    family = modality.text("likelihood", _FAMILIES)
    limits = {}
    for side in ("lower", "upper") if family == "censored" else ():
        limits[side] = modality.array(side, fitted, finite=False)
        modality.require(not np.isnan(limits[side]).any(), side, "a limit or infinite")
    if limits:
        limits["refuses_nan"] = np.zeros(len(used))

    depth = modality.group("depth")
    method = depth.text("method", ("none", "given", "totals", "recorded", "geometric"))
    size_factors: dict[str, Any] = {"method": method, "typical": depth.number("typical", least=_POSITIVE)}
    if method not in ("none", "given"):
        size_factors["profile"] = depth.array("profile", inputs, least=0)
    empty_row = {"empty_row": modality.array("empty_row", fitted)} if "empty_row" in modality else {}
    if modality.flag("zeros_are_data"):
        empty_row = {}
    return {
        "name": modality.text("name"),
        "features": names,
        "input_mean": input_mean,
        "fitted": used,
        "family": family,
        "settings": limits,
        "center": modality.array("center", fitted),
        "scale": modality.array("scale", fitted, least=_POSITIVE),
        "size_factors": size_factors,
        "kind_of_values": modality.text("kind", ("centred values", "whole numbers", "fractional values")),
        "zeros_are_data": modality.flag("zeros_are_data"),
        **empty_row,
    }


def _design(design: Fields, options: dict[str, Any]) -> dict[str, Any]:
    names = design.texts("names", "c")
    center = design.array("center", "c")
    formulas = [_formula(term, options) for term in design.groups("terms")]
    covered = {0, *(column for formula in formulas for column in formula["columns"].tolist())}
    design.require(len(covered) == len(names), "terms", "formulas whose ['columns'] cover the design")
    scale = design.array("scale", "c", least=_POSITIVE)
    return {"names": text_array(names), "center": center, "scale": scale, "formulas": numbered(formulas)}


def _formula(term: Fields, options: dict[str, Any]) -> dict[str, Any]:
    encoder = term.group("encoder")
    covariates = options["covariates"]
    asked = [options["latent_covariates"], *(covariates.values() if isinstance(covariates, dict) else [covariates])]
    text = encoder.text("formula", asked)
    state = encoder.text("state")
    try:
        is_whole = ast.literal_eval(state).keys() == {"categorical", "transforms", "levels"}
        state = _with_backticks(state, text)
    except (AttributeError, KeyError, SyntaxError, TypeError, ValueError):
        is_whole = False
    encoder.require(is_whole, "state", "the levels and constants of a formula")
    columns = term.array("columns", "*", "whole", least=1, below=term.size("c"))
    formula = {"text": text, "encoding": state, "columns": columns, "acts_on": "features"}
    # A formula for all modalities was written without a target, and one for the factors with -1.
    if text == covariates and "target" not in term:
        return formula
    target = int(term.array("target", "", "whole", least=-1, below=term.size("M")))
    term.require((target == -1) == (text == options["latent_covariates"]), "target", "-1 only for the factors")
    return formula | ({"acts_on": "factors"} if target == -1 else {"modality": target})


def _with_backticks(state: str, formula: str) -> str:
    """Spell the columns in the transforms' calls as the formula does. They were made into Python names."""
    parts = ast.literal_eval(state)
    for name in re.findall(r"`([^`]+)`", formula):
        alias = re.sub(r"^(?=\d)|\W", "_", name)
        if alias != name:
            parts["transforms"] = {
                f"`{name}`".join(re.split(rf"\b{alias}\b", call)): constants
                for call, constants in parts["transforms"].items()
            }
    return repr(parts)


def _structure(layout: Fields) -> dict[str, Any]:
    structure = layout.group("structure")
    counts = {name: structure.count(name) for name in ("n_programs", "n_free", "n_links", "n_donor_factors")}
    structure.fix_size("programs", counts["n_programs"], "n_programs")
    layout.fix_size("L", sum(counts.values()), "structure")
    n_features = layout.size("p")
    return {
        "programs": text_array(layout.texts("program_names", "programs")),
        "n_free_factors": counts["n_free"],
        "n_link_columns": counts["n_links"],
        "n_donor_factors": counts["n_donor_factors"],
        "free_slopes": structure.array("slope_mask", f"p {layout.size('c') + layout.size('L')}", "flag"),
        "acts_on_factors": structure.array("latent_columns", "c", "flag"),
        "noise_groups": structure.array("noise_groups", "p", "whole", least=0, below=n_features),
        "links": layout.array("links", "* 2", "whole", least=0, below=n_features),
        "missing_program_features": layout.array("missing_program_features", "* 2", "text"),
    }


def _posterior(effects: Fields) -> dict[str, Any]:
    donor_scores = effects.array("donor_scores", "J L")
    sample_sizes = effects.array("sample_sizes", "S", "whole", least=1)
    return {
        "sample_sizes": sample_sizes,
        "eta_variance": effects.array("eta_variance", "S p", least=0),
        "donor_scores": donor_scores,
        "donor_score_covariance": effects.array("donor_score_covariance", "J L L"),
        "sample_of_group": effects.array("sample_of_group", "G", "whole", least=0, below=len(sample_sizes)),
        "modalities_of_group": effects.array("modalities_of_group", "G M", "flag"),
        "group_covariance": effects.array("group_covariance", "G L L"),
    }


def _levels(effects: Fields, parameters: Fields) -> dict[str, Any]:
    """Format 1 held each sample's effects with its donor's added, and placeholders for a level that the model lacks."""
    donor_of_sample = effects.array("donor_of_sample", "S", "whole", least=0, below=effects.size("J"))
    donor = {
        "labels": effects.array("donor_labels", "J", "text"),
        "unit_of_sample": donor_of_sample,
        "covariance": parameters.array("donor_covariance", "L L"),
        "offset_variance": parameters.array("donor_variance", "p", least=0),
        "locations": effects.array("donor_location", "J L"),
        "offsets": effects.array("donor_offsets", "J p"),
    }
    sample = {
        "labels": effects.array("sample_labels", "S", "text"),
        "unit_of_sample": np.arange(len(donor_of_sample)),
        "covariance": parameters.array("sample_covariance", "L L"),
        "offset_variance": parameters.array("sample_variance", "p", least=0),
        "locations": effects.array("location", "S L") - donor["locations"][donor_of_sample],
        "offsets": effects.array("offsets", "S p") - donor["offsets"][donor_of_sample],
    }
    levels = {}
    for name, level in (("donor", donor), ("sample", sample)):
        is_modelled = effects.flag(f"has_{name}s")
        effects.require(
            is_modelled == level["offset_variance"].any(), f"has_{name}s", f"whether ['{name}_variance'] is used"
        )
        if is_modelled:
            levels[name] = level
    return levels
