"""The model in format 2, field by field, in the words of docs/model.md. docs/storage.md lists them.

Sizes are p fitted features, K factors, L latent columns, c design columns, M modalities, J donors, S samples,
G groups and T twins.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .._fit.result import FitResult
from .._model.design import LATENT, Design, Term
from .._model.families import FAMILIES
from .._model.levels import DONOR, SAMPLE, Level
from .._model.parameters import Parameters
from .._model.structure import Structure
from .._posterior.effects import Effects
from .._prepare.layout import Layout
from .._prepare.schema import ModalitySchema, Schema
from .._prepare.size_factors import METHODS, Depth
from .._prepare.twins import Twins
from .._util.formula import Encoder
from .calibration import read_calibration, read_transfer, write_calibration, write_transfer
from .fields import Fields, numbered, text_array
from .options import options_from_json, options_to_json

UNIT_SIZES = {DONOR: "J", SAMPLE: "S"}
"""Each level, and the name of its number of units."""


def write_model(fit: FitResult) -> dict[str, Any]:
    parameters = fit.parameters
    effects = fit.effects
    return {
        "options": options_to_json(fit.options),
        "modalities": numbered(_write_modality(modality) for modality in fit.schema.modalities),
        **({"twins": fit.schema.twins._asdict()} if len(fit.schema.twins.inputs) else {}),
        "design": _write_design(fit.schema.design),
        "structure": _write_structure(fit.layout),
        "loadings": parameters.loadings,
        "coefficients": parameters.coefficients,
        "latent_coefficients": parameters.latent_coefficients,
        "cell_covariance": parameters.cell_covariance,
        "psi": parameters.dispersion,
        "degrees_of_freedom": parameters.df,
        "levels": _write_levels(fit),
        "posterior": {
            "sample_sizes": effects.sample_sizes,
            "eta_variance": effects.eta_variance,
            "donor_scores": effects.donor_scores,
            "donor_score_covariance": effects.donor_score_covariance,
            "sample_of_group": effects.sample_of_group,
            "modalities_of_group": effects.modalities_of_group,
            "group_covariance": effects.group_covariance,
        },
        "shrunk_loadings": fit.shrunk_loadings,
        **({} if fit.sign_probabilities is None else {"sign_probabilities": fit.sign_probabilities}),
        **({} if fit.calibration is None else {"calibration": write_calibration(fit.calibration)}),
        "imputation": write_transfer(fit.transfer),
        "evens_modalities": fit.evens_modalities,
        "variance": {"terms": text_array(fit.term_names), "parts": fit.variance_parts, "mean_weight": fit.mean_weight},
        "n_own_factors": fit.n_own,
        **write_marks(fit),
        "solver": {
            "is_exact": fit.is_exact,
            "converged": fit.converged,
            "objectives": fit.objectives,
            "log_likelihood": fit.log_likelihood,
            "n_parameters": fit.n_parameters,
        },
    }


def read_model(model: Fields) -> FitResult:
    schema = Schema(
        modalities=[_read_modality(modality) for modality in model.groups("modalities", "M")],
        design=_read_design(model.group("design")),
        twins=_read_twins(model.group("twins")) if "twins" in model else Twins.none(),
    )
    layout = _read_structure(model.group("structure"), schema)
    loadings = model.array("loadings", "p L")
    n_features, n_latent = loadings.shape
    levels = _stored_levels(model)
    level_covariances = [level.array("covariance", "L L") for level in levels.values()]
    offset_variances = [level.array("offset_variance", "p") for level in levels.values()]
    parameters = Parameters(
        loadings=loadings,
        coefficients=model.array("coefficients", "p c"),
        latent_coefficients=model.array("latent_coefficients", "L c"),
        cell_covariance=model.array("cell_covariance", "L L"),
        level_covariances=np.reshape(level_covariances, (len(levels), n_latent, n_latent)),
        dispersion=model.array("psi", "p"),
        df=model.array("degrees_of_freedom", "p"),
        offset_variances=np.reshape(offset_variances, (len(levels), n_features)),
    )
    calibration = None
    if "calibration" in model:
        calibration = read_calibration(model.group("calibration"), parameters, layout.structure)
    variance = model.group("variance")
    solver = model.group("solver")
    no_own = np.zeros(len(schema.modalities), dtype=int)
    return FitResult(
        options=options_from_json(model.text("options")),
        layout=layout,
        parameters=parameters,
        shrunk_loadings=model.array("shrunk_loadings", "p K"),
        sign_probabilities=model.array("sign_probabilities", "p K") if "sign_probabilities" in model else None,
        effects=_read_effects(model.group("posterior"), levels),
        calibration=calibration,
        transfer=read_transfer(model.group("imputation")),
        is_exact=solver.flag("is_exact"),
        converged=solver.flag("converged"),
        objectives=solver.array("objectives", "*"),
        log_likelihood=solver.number("log_likelihood"),
        n_parameters=solver.count("n_parameters"),
        mean_weight=variance.array("mean_weight", "p"),
        term_names=variance.array("terms", "*", "text").tolist(),
        variance_parts=variance.array("parts", "p *"),
        evens_modalities=model.flag("evens_modalities"),
        n_own=model.array("n_own_factors", "M", "whole") if "n_own_factors" in model else no_own,
        supported=model.array("supported", "K", "flag") if "supported" in model else None,
        rare=model.array("rare", "K", "flag") if "rare" in model else None,
    )


def write_marks(fit: FitResult) -> dict[str, np.ndarray]:
    marks = {"supported": fit.supported, "rare": fit.rare}
    return {name: values.copy() for name, values in marks.items() if values is not None}


def _write_modality(modality: ModalitySchema) -> dict[str, Any]:
    depth = modality.depth
    arrays = {"profile": depth.profile, "weights": depth.weights, "rates": depth.rates}
    depth_arrays = {name: values for name, values in arrays.items() if values is not None}
    empty_row = {} if modality.empty_row is None else {"empty_row": modality.empty_row}
    return {
        "name": modality.name,
        "features": modality.names,
        "input_mean": modality.input_mean,
        "fitted": modality.fitted,
        "family": modality.likelihood,
        "settings": dict(modality.settings),
        "center": modality.center,
        "scale": modality.scale,
        "size_factors": {"method": depth.method, "typical": depth.typical, **depth_arrays},
        "kind_of_values": modality.kind,
        "zeros_are_data": modality.zeros_are_data,
        **empty_row,
    }


def _read_modality(modality: Fields) -> ModalitySchema:
    sizes = modality.group("size_factors")
    settings = modality.optional_group("settings")
    depth_arrays = {name: sizes.array(name, "*") for name in ("profile", "weights", "rates") if name in sizes}
    return ModalitySchema(
        name=modality.text("name"),
        names=modality.array("features", "*", "text"),
        input_mean=modality.array("input_mean", "*", finite=False),
        fitted=modality.array("fitted", "*", "whole"),
        likelihood=modality.text("family", list(FAMILIES)),
        settings={name: settings.array(name, "*", finite=False) for name in settings.values},
        center=modality.array("center", "*"),
        scale=modality.array("scale", "*"),
        depth=Depth(sizes.text("method", METHODS), typical=sizes.number("typical"), **depth_arrays),
        kind=modality.text("kind_of_values"),
        zeros_are_data=modality.flag("zeros_are_data"),
        empty_row=modality.array("empty_row", "*") if "empty_row" in modality else None,
    )


def _read_twins(twins: Fields) -> Twins:
    return Twins(
        inputs=twins.array("inputs", "T", "whole"),
        originals=twins.array("originals", "T", "whole"),
        slope=twins.array("slope", "T"),
        shift=twins.array("shift", "T"),
        eta_slope=twins.array("eta_slope", "T"),
        eta_shift=twins.array("eta_shift", "T"),
    )


def _write_design(design: Design) -> dict[str, Any]:
    formulas = []
    for term in design.terms:
        formula: dict[str, Any] = {
            "text": term.encoder.formula,
            "encoding": term.encoder.state,
            "columns": term.columns,
        }
        formula["acts_on"] = "factors" if term.target == LATENT else "features"
        if term.target not in (None, LATENT):
            formula["modality"] = term.target
        formulas.append(formula)
    return {
        "names": text_array(design.names),
        "center": design.center,
        "scale": design.scale,
        "formulas": numbered(formulas),
    }


def _read_design(design: Fields) -> Design:
    terms = []
    for formula in design.groups("formulas"):
        target = formula.count("modality") if "modality" in formula else None
        if formula.text("acts_on") == "factors":
            target = LATENT
        encoder = Encoder(formula.text("text"), formula.text("encoding"))
        terms.append(Term(encoder, target, formula.array("columns", "*", "whole")))
    names = design.array("names", "c", "text").tolist()
    return Design(terms, names, design.array("center", "c"), design.array("scale", "c"))


def _write_structure(layout: Layout) -> dict[str, Any]:
    structure = layout.structure
    return {
        "programs": text_array(layout.program_names),
        "n_free_factors": structure.n_free,
        "n_link_columns": structure.n_links,
        "n_donor_factors": structure.n_donor_factors,
        "free_slopes": structure.slope_mask,
        "acts_on_factors": structure.latent_columns,
        "noise_groups": structure.noise_groups,
        "links": layout.links,
        "missing_program_features": layout.missing_program_features,
    }


def _read_structure(stored: Fields, schema: Schema) -> Layout:
    programs = stored.array("programs", "*", "text").tolist()
    structure = Structure(
        n_programs=len(programs),
        n_free=stored.count("n_free_factors"),
        n_links=stored.count("n_link_columns"),
        n_donor_factors=stored.count("n_donor_factors"),
        slope_mask=stored.array("free_slopes", "p *", "flag"),
        latent_columns=stored.array("acts_on_factors", "c", "flag"),
        noise_groups=stored.array("noise_groups", "p", "whole"),
    )
    links = stored.array("links", "* 2", "whole")
    return Layout(schema, structure, programs, links, stored.array("missing_program_features", "* 2", "text"))


def _write_levels(fit: FitResult) -> dict[str, Any]:
    effects = fit.effects
    return {
        level.name: {
            "labels": level.labels,
            "unit_of_sample": level.unit_of_sample,
            "covariance": fit.parameters.level_covariances[index],
            "offset_variance": fit.parameters.offset_variances[index],
            "locations": effects.unit_locations[index],
            "offsets": effects.unit_offsets[index],
        }
        for index, level in enumerate(effects.levels)
    }


def _stored_levels(model: Fields) -> dict[str, Fields]:
    """List the levels from the coarsest to the finest, whatever order the file has them in."""
    return {name: model.group("levels").group(name) for name in UNIT_SIZES if name in model.optional_group("levels")}


def _read_effects(posterior: Fields, stored_levels: dict[str, Fields]) -> Effects:
    levels = []
    locations = []
    offsets = []
    for name, stored in stored_levels.items():
        n_units = UNIT_SIZES[name]
        labels = stored.array("labels", n_units, "text")
        unit_of_sample = stored.array("unit_of_sample", "S", "whole", least=0, below=len(labels))
        levels.append(Level(name, unit_of_sample, labels))
        locations.append(stored.array("locations", f"{n_units} L"))
        offsets.append(stored.array("offsets", f"{n_units} p"))
    return Effects(
        levels=tuple(levels),
        sample_sizes=posterior.array("sample_sizes", "S", "whole"),
        unit_locations=locations,
        unit_offsets=offsets,
        eta_variance=posterior.array("eta_variance", "S p"),
        donor_scores=posterior.array("donor_scores", "J L"),
        donor_score_covariance=posterior.array("donor_score_covariance", "J L L"),
        sample_of_group=posterior.array("sample_of_group", "G", "whole"),
        modalities_of_group=posterior.array("modalities_of_group", "G M", "flag"),
        group_covariance=posterior.array("group_covariance", "G L L"),
    )
