"""The latent classes of format 1.

Sizes are C classes, K factors, U units, V levels in F columns of effects, A anchors and R rounds.
"""

from __future__ import annotations

import json
from typing import Any

import pandas as pd

from ..checksums import sealed
from ..fields import Fields, text_array

_MIXTURE = {
    "means": "C K",
    "covariances": "C K K",
    "weights": "C",
    "shifts": "V K",
    "effects": "V C K",
    "effect_scales": "F C",
    "counts": "U C",
    "typical_covariance": "K K",
    "typical_scales": "F",
    "shift_precision": "K K",
    "concentration": "",
    "floor": "",
}


def upgrade_classes(stored: Fields) -> dict[str, Any]:
    model = stored.group("model")
    fit = model.group("fit")
    mixture = {name: fit.group("mixture").array(name, shape) for name, shape in _MIXTURE.items()}
    basis = fit.group("basis")
    labels = fit.group("labels")
    alignment = model.group("alignment")
    columns = labels.texts("columns", "columns")
    keys = {
        "batch_keys": model.texts("batch_keys"),
        "sample_key": model.text("sample_key") if "sample_key" in model else None,
    }
    needed = {name for name in columns if name.startswith("batches[")}
    model.require(
        needed <= {f"batches[{key!r}]" for key in keys["batch_keys"] or ()}, "batch_keys", f"those of {needed}"
    )
    upgraded = {
        "mixture": {name: values if values.ndim else float(values) for name, values in mixture.items()},
        "basis": {
            "centre": basis.array("centre", "K"),
            "whitening": basis.array("whitening", "K K"),
            "floor": basis.number("floor"),
        },
        "labels": {
            "columns": text_array(columns),
            "of_units": labels.array("of_units", "U columns", "text"),
            "effect_columns": labels.array("effect_columns", "F", "whole", least=0, below=len(columns)),
            "levels": labels.array("levels", "U F", "whole", least=0, below=model.size("V")),
        },
        "embedding": {
            "anchors": alignment.array("anchors", "A K"),
            "anchor_classes": alignment.array("anchor_classes", "A", "whole", least=0, below=model.size("C")),
            "width": alignment.number("width", least=0),
            "targets": alignment.array("targets", "R F A K", finite=False),
            "offsets": alignment.array("offsets", "R V A K"),
        },
        "n_iter": fit.count("n_iter"),
        "keys": json.dumps(keys),
    }
    stored.require(isinstance(stored.get("means"), pd.DataFrame), "means", "a table")
    summary = {
        "means": stored.get("means"),
        "weights": stored.array("weights", "C"),
        "n_supported": fit.count("n_supported"),
        "n_empty": fit.count("n_empty"),
        "n_coincident": fit.count("n_coincident"),
        "converged": fit.flag("converged"),
    }
    return {**stored.values, **sealed(summary | {"model": upgraded})}
