"""Read what latent classes are fitted to, and store and read them back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr

from .._model import packed
from .._model.hierarchy import mean_by
from .._model.labels import as_categorical
from .._model.schema import Metadata
from .._model.state import flatten, rebuild
from .._stats.class_fit import Annotations, ClassFit
from .._stats.mixing import Alignment
from .._stats.score_errors import Measurements, measure
from . import reading, writing
from .container import Container
from .stored import Stored

RECORD = "latent_classes"


@dataclass(frozen=True)
class Classes:
    """All that is needed to carry classes and the embedding to other cells."""

    fit: ClassFit
    alignment: Alignment
    batch_keys: list[str]
    sample_key: str | None

    @classmethod
    def load(cls, stored: Stored) -> Classes | None:
        return rebuild(cls, stored.record[RECORD]["model"]) if RECORD in stored.record else None


def read_batch(container: Container, key: str) -> pd.Categorical:
    """Read a column of labels."""
    labels = as_categorical(container.column(key))
    if n_missing := int(labels.isna().sum()):
        raise ValueError(f"{n_missing} cells have no {key!r}. Label them, or leave them out.")
    return labels


def read_measurements(
    stored: Stored, batches: pd.DataFrame, sample_key: str | None
) -> tuple[Measurements, Annotations]:
    """Read the stored scores as unbiased measurements, with their labels. `sample_key` may be one of the `batches`."""
    fit, scores, observed = stored.model.fit_, stored.scores, stored.observed
    effects, size = fit.effects, scores.shape[1]
    donors = stored.labels("donor") if effects.has_donors else None
    samples = stored.labels("sample") if effects.has_samples else None
    hierarchy = fit.hierarchy_of(len(scores), Metadata(donors, samples))
    sample = effects.match(hierarchy)[1][hierarchy.sample_of_cell]
    if (sample < 0).any():
        raise ValueError("Some cells' donor or sample isn't one that was fitted. Restore the labels, or fit again.")
    prior_means = effects.location[sample, :size]
    if stored.model.latent_covariates is not None:
        prior_means += _design(stored, observed) @ fit.parameters.latent_coefficients[:size].T
    shared = mean_by(effects.sample_of_group, np.einsum("gkk->gk", effects.group_covariance), len(effects.location))
    measurements = measure(fit, scores, prior_means, stored.variances - shared[sample, :size], observed)
    if donors is not None and samples is not None and sample_key in batches:
        # The same sample label in two donors means two samples.
        names = hierarchy.donor_labels[hierarchy.donor_of_sample] + ": " + hierarchy.sample_labels
        batches = batches.assign(**{str(sample_key): names[hierarchy.sample_of_cell]})
    elif donors is not None and samples is not None:
        of_samples = effects.location - effects.donor_location[effects.donor_of_sample]
        measurements = measurements._replace(sample_effects=of_samples[sample, :size])
    groups, samples = (samples, None) if donors is None else (donors, samples)
    return measurements, Annotations(groups, samples, batches, measurements.errors, measurements.error_index)


def embedding_scale(stored: Stored) -> np.ndarray:
    """Find the matrix that takes scores to `X_factor_scaled`."""
    loadings = stored.model.standardized_components_
    return packed.root(loadings @ loadings.T)


def write_classes(stored: Stored, classes: Classes, probabilities: np.ndarray, embedding: np.ndarray) -> None:
    """Store classes, in place of any earlier ones and of what was derived from them."""
    fit, keys, names = classes.fit, stored.keys, [f"Class{c + 1}" for c in range(probabilities.shape[1])]
    means = fit.basis.centre + fit.mixture.means @ fit.basis.inverse
    record = {
        "means": pd.DataFrame(means.T, stored.factor_names, names),  # Files can't hold a column named "a/b".
        "weights": fit.mixture.weights,
        "n_supported": fit.n_supported,
        "n_empty": fit.n_empty,
        "n_coincident": fit.n_coincident,
        "converged": fit.converged,
        "model": flatten(classes),
    }
    obs: dict[str, Any] = {
        keys.latent_class: pd.Categorical.from_codes(probabilities.argmax(axis=1), names),
        keys.class_entropy: entr(probabilities).sum(axis=1),
    }
    data = writing.writable(stored.container.data)
    obsm = {keys.class_probabilities: probabilities, keys.adjusted: embedding}
    writing.write_cells(data, stored.cells, obsm=obsm, obs=obs)
    for name in keys.by_slot()["uns"]:
        data.uns.pop(name, None)
    stored.save(RECORD, record)


def read_probabilities(stored: Stored) -> pd.DataFrame:
    """Label the stored class probabilities."""
    names = list(stored.load(RECORD, "latent_classes")["means"].columns)
    if stored.keys.class_probabilities not in stored.container.data.obsm:
        raise KeyError(f"obsm[{stored.keys.class_probabilities!r}] is gone. Run `mf.tl.latent_classes` again.")
    return pd.DataFrame(stored.obsm(stored.keys.class_probabilities), stored.cells, names)


def _design(stored: Stored, observed: np.ndarray) -> np.ndarray:
    schema, arguments = stored.model.fit_.layout.schema, {**stored.arguments, "size_factor_key": None}
    present = {name: own for name, own in stored.arguments["modalities"].items() if own in stored.container.modalities}
    obs = reading.read_metadata(stored.container, present, arguments, stored.model.get_params()).obs
    return np.nan_to_num(schema.design.encode(obs, schema.names, observed & [name in present for name in schema.names]))
