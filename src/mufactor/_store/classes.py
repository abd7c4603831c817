"""Latent classes in format 2, field by field.

Sizes are C classes, K factors, U units, V levels in F columns of effects, A anchors and R rounds.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pandas as pd

from .._classes.embedding import Alignment
from .._classes.fit import Basis, ClassFit
from .._classes.labels import Labels
from .._classes.mixture import Mixture
from .checksums import sealed, verify
from .fields import Fields, text_array
from .options import to_json


@dataclass(frozen=True)
class Classes:
    """All that is needed to carry classes and the embedding to other cells."""

    fit: ClassFit
    alignment: Alignment
    batch_keys: list[str]
    sample_key: str | None

    @property
    def names(self) -> list[str]:
        return [f"Class{index + 1}" for index in range(self.fit.mixture.n_classes)]


def write_classes(classes: Classes, factor_names: list[str]) -> dict[str, Any]:
    fit = classes.fit
    mixture = fit.mixture
    alignment = classes.alignment
    means = fit.basis.centre + mixture.means @ fit.basis.inverse
    model = {
        "mixture": {
            "means": mixture.means,
            "covariances": mixture.covariances,
            "weights": mixture.weights,
            "shifts": mixture.shifts,
            "effects": mixture.effects,
            "effect_scales": mixture.effect_scales,
            "counts": mixture.counts,
            "typical_covariance": mixture.typical_covariance,
            "typical_scales": mixture.typical_scales,
            "shift_precision": mixture.shift_precision,
            "concentration": mixture.concentration,
            "floor": mixture.floor,
        },
        "basis": {"centre": fit.basis.centre, "whitening": fit.basis.whitening, "floor": fit.basis.floor},
        "labels": {
            "columns": text_array(fit.labels.columns),
            "of_units": fit.labels.of_units,
            "effect_columns": fit.labels.effect_columns,
            "levels": fit.labels.levels,
        },
        "embedding": {
            "anchors": alignment.anchors,
            "anchor_classes": alignment.anchor_classes,
            "width": alignment.width,
            "targets": alignment.targets,
            "offsets": alignment.offsets,
        },
        "n_iter": fit.n_iter,
        "keys": to_json({"batch_keys": classes.batch_keys, "sample_key": classes.sample_key}),
    }
    return sealed(
        {
            # Files can't hold a column named "a/b", so the factors are the rows.
            "means": pd.DataFrame(means.T, factor_names, classes.names),
            "weights": mixture.weights.copy(),
            "n_supported": fit.n_supported,
            "n_empty": fit.n_empty,
            "n_coincident": fit.n_coincident,
            "converged": fit.converged,
            "model": model,
        }
    )


def read_classes(stored: Fields) -> Classes:
    stored = Fields(stored.values, stored.path)  # Each set of classes has its own sizes.
    verify(stored, needs=("means", "model"))
    model = stored.group("model")
    mixture = model.group("mixture")
    basis = model.group("basis")
    labels = model.group("labels")
    embedding = model.group("embedding")
    fit = ClassFit(
        mixture=Mixture(
            means=mixture.array("means", "C K"),
            covariances=mixture.array("covariances", "C K K"),
            weights=mixture.array("weights", "C"),
            shifts=mixture.array("shifts", "V K"),
            effects=mixture.array("effects", "V C K"),
            effect_scales=mixture.array("effect_scales", "F C"),
            counts=mixture.array("counts", "U C"),
            typical_covariance=mixture.array("typical_covariance", "K K"),
            typical_scales=mixture.array("typical_scales", "F"),
            shift_precision=mixture.array("shift_precision", "K K"),
            concentration=mixture.number("concentration"),
            floor=mixture.number("floor"),
        ),
        basis=Basis(basis.array("centre", "K"), basis.array("whitening", "K K"), basis.number("floor")),
        labels=Labels(
            columns=labels.array("columns", "*", "text").tolist(),
            of_units=labels.array("of_units", "U *", "text"),
            effect_columns=labels.array("effect_columns", "F", "whole"),
            levels=labels.array("levels", "U F", "whole"),
        ),
        n_supported=stored.count("n_supported"),
        n_empty=stored.count("n_empty"),
        n_coincident=stored.count("n_coincident"),
        n_iter=model.count("n_iter"),
        converged=stored.flag("converged"),
    )
    alignment = Alignment(
        anchors=embedding.array("anchors", "A K"),
        anchor_classes=embedding.array("anchor_classes", "A", "whole"),
        width=embedding.number("width"),
        targets=embedding.array("targets", "R F A K", finite=False),
        offsets=embedding.array("offsets", "R V A K"),
    )
    keys = model.json("keys")
    return Classes(fit, alignment, keys["batch_keys"], keys["sample_key"])
