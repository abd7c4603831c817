"""What calibrates a fit's scores and imputed values, in format 2. Sizes are those of `model`, and A anchors."""

from __future__ import annotations

from typing import Any

from .._model.parameters import Parameters
from .._model.structure import Structure
from .._posterior.calibration import Anchors, Calibration
from .._posterior.imputation.corrected import ShiftsOfFormat1, Transfer
from .._posterior.information import Information
from .fields import Fields


def write_calibration(calibration: Calibration) -> dict[str, Any]:
    return {
        "information": calibration.information.fitted,
        "values_per_cell": calibration.information.values_per_cell,
        "cells_within_samples": calibration.information.n_within,
        "psi_error": calibration.information.psi_error,
        "typical_misfit": calibration.typical_misfit,
        "misfit_weight": calibration.misfit_weight,
        "anchor_modalities": calibration.anchors.observed,
        "anchor_scores": calibration.anchors.scores,
        "anchor_gradients": calibration.anchors.gradients,
    }


def read_calibration(stored: Fields, parameters: Parameters, structure: Structure) -> Calibration:
    n_varying = structure.n_varying
    return Calibration(
        information=Information(
            fitted=stored.array("information", f"M {n_varying} {n_varying}"),
            values_per_cell=stored.array("values_per_cell", "M", least=0),
            n_within=stored.array("cells_within_samples", "M", "whole", least=1),
            psi_error=stored.array("psi_error", "M", least=0),
            parameters=parameters,
            structure=structure,
        ),
        anchors=Anchors(
            observed=stored.array("anchor_modalities", "A M", "flag"),
            scores=stored.array("anchor_scores", "A K"),
            gradients=stored.array("anchor_gradients", f"A M {n_varying}"),
        ),
        typical_misfit=stored.array("typical_misfit", "M", least=0),
        misfit_weight=stored.array("misfit_weight", "M", least=0),
    )


def write_transfer(transfer: Transfer) -> dict[str, Any]:
    fields = {"count_level": transfer.level, "fitting_variance": transfer.fitting_variance}
    if transfer.shifts is not None:
        fields |= {"score_shift": transfer.shifts.scores, "extra_variance": transfer.shifts.variance}
    return fields


def read_transfer(stored: Fields) -> Transfer:
    shifts = None
    if "score_shift" in stored:
        shifts = ShiftsOfFormat1(stored.array("score_shift", "M * *"), stored.array("extra_variance", "p"))
    return Transfer(stored.array("count_level", "p"), stored.array("fitting_variance", "p"), shifts)
