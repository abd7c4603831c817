"""Read what latent classes are fitted to, and store them and read them back."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from .._classes.fit import Annotations
from .._classes.measurements import Measurements, measure
from .._fit.result import FitResult
from .._model.levels import Hierarchy
from .._store.classes import Classes, read_classes
from .._store.fingerprint import from_slot, hash_numbers, to_slot
from .._store.keys import CLASSES, ClassKeys
from .._util.grouping import mean_by
from .._util.labels import complete_labels
from .class_labels import names_in_column
from .container import Container
from .results import Result, load_result
from .slots import CellResults
from .stored import Stored
from .transaction import Transaction


class ScoredCells(NamedTuple):
    """Cells as a fit or a projection leaves them."""

    fit: FitResult
    results: CellResults
    hierarchy: Hierarchy
    covariates: pd.DataFrame | None

    @classmethod
    def of(cls, stored: Stored) -> ScoredCells:
        covariates = None if stored.fit.options.latent_covariates is None else stored.covariates
        return cls(stored.fit, stored.cell_results, stored.hierarchy, covariates)


def read_batch(container: Container, key: str) -> pd.Categorical:
    """Read a column of labels."""
    return complete_labels(container.column(key), len(container.cells), repr(key))


def read_measurements(
    cells: ScoredCells, batches: pd.DataFrame, sample_key: str | None
) -> tuple[Measurements, Annotations]:
    """Read the scores as unbiased measurements, with their labels. `sample_key` may be one of the `batches`."""
    fit, results, hierarchy, covariates = cells
    scores, variances, observed = results.uncalibrated(fit)
    effects = fit.effects
    factors = np.s_[: fit.n_factors]
    sample = effects.match(hierarchy)[1][hierarchy.sample_of_cell]
    prior_means = effects.location[sample, factors]
    if fit.options.latent_covariates is not None:
        # With no modality marked as observed, only the factors' own covariates are required.
        design = fit.schema.design.encode(covariates, fit.modality_names, np.zeros_like(observed))
        prior_means += np.nan_to_num(design) @ fit.parameters.latent_coefficients[factors].T
    group_variances = np.einsum("gkk->gk", effects.group_covariance)
    shared_variances = mean_by(effects.sample_of_group, group_variances, len(effects.location))
    measurements = measure(fit, scores, prior_means, variances - shared_variances[sample, factors], observed)

    donors = _cell_labels(hierarchy.donor_labels, hierarchy.donor_of_cell) if fit.has_donors else None
    samples = _cell_labels(hierarchy.sample_labels, hierarchy.sample_of_cell) if fit.has_samples else None
    if donors is None:
        donors, samples = samples, None
    elif samples is not None and sample_key in batches:
        # The same sample label in two donors means two samples.
        names = hierarchy.donor_labels[hierarchy.donor_of_sample] + ": " + hierarchy.sample_labels
        batches = batches.assign(**{str(sample_key): names[hierarchy.sample_of_cell]})
    elif samples is not None:
        sample_effects = effects.location - effects.donor_location[effects.donor_of_sample]
        measurements = measurements._replace(sample_effects=sample_effects[sample, factors])
    return measurements, Annotations(donors, samples, batches, measurements.errors, measurements.error_index)


def _cell_labels(labels: np.ndarray, codes: np.ndarray) -> pd.Categorical:
    return pd.Categorical(labels)[codes]


def stage_classes(
    transaction: Transaction,
    keys: ClassKeys,
    classes: Classes,
    names: list[str],
    probabilities: np.ndarray,
    embedding: np.ndarray,
) -> None:
    """Prepare to write each cell's class and its place in the embedding."""
    transaction.put_cells("obs", keys.label, pd.Categorical.from_codes(probabilities.argmax(axis=1), names))
    transaction.put_cells("obs", keys.entropy, special.entr(probabilities).sum(axis=1))
    transaction.put_cells("obsm", keys.probabilities, probabilities)
    transaction.put_cells("obsm", keys.embedding, embedding)
    transaction.put_cells("obsm", keys.fingerprint, to_slot([_fingerprint(classes, probabilities)]))


def _fingerprint(classes: Classes, probabilities: np.ndarray) -> np.ndarray:
    """Tie each cell's probabilities to the classes that they are of."""
    return hash_numbers(probabilities) ^ hash_numbers(classes.fit.mixture.means[None])


def load_classes(stored: Stored, name: str) -> Classes:
    load_result(stored, "latent_classes", name)
    return read_classes(stored.fields.group(name))


def read_probabilities(stored: Stored, name: str) -> pd.DataFrame:
    """Label the stored class probabilities, with the names that the user may have given the classes."""
    classes = load_classes(stored, name)
    keys = stored.keys.classes(name)
    probabilities = stored.obsm(keys.probabilities)
    is_whole = probabilities.shape[1:] == (len(classes.names),) and bool((probabilities >= 0).all())
    if is_whole and keys.fingerprint in stored.index[name].slots["obsm"]:  # Format 1 has none.
        is_whole = np.array_equal(from_slot(stored.obsm(keys.fingerprint))[:, 0], _fingerprint(classes, probabilities))
    if not is_whole or not np.allclose(probabilities.sum(axis=1), 1, atol=1e-4):
        raise ValueError(
            f"obsm[{keys.probabilities!r}] no longer holds each cell's probabilities of the stored classes, as after "
            "an edit, or concatenating cells that were classed separately. Run `mf.tl.latent_classes` again."
        )
    return pd.DataFrame(probabilities, stored.cells, class_names(stored, name, classes))


def class_names(stored: Stored, name: str, classes: Classes) -> list[str]:
    """Follow classes that were renamed in `obs`. Cells that were moved to another class are refused."""
    keys = stored.keys.classes(name)
    data = stored.container.data
    if keys.label not in data.obs or keys.probabilities not in data.obsm:
        return classes.names
    renamed = names_in_column(data.obs[keys.label], np.asarray(data.obsm[keys.probabilities]))
    names = [(renamed or {}).get(index, default) for index, default in enumerate(classes.names)]
    if renamed is None or len(set(names)) < len(names):
        raise ValueError(
            f"obs[{keys.label!r}] has been edited beyond renaming its classes, and no longer agrees with "
            f"obsm[{keys.probabilities!r}]. Move your labels to another column, and run `mf.tl.latent_classes` again."
        )
    return names


def with_class_names(stored: Stored, test: Result) -> pd.DataFrame:
    """Give the table of a test of proportions, with the names that the classes have now."""
    name = test.arguments.get("classes", CLASSES)
    table = test.value["table"]
    # The table lists the classes in their order.
    renamed = dict(zip(table["class"].unique(), class_names(stored, name, load_classes(stored, name)), strict=True))
    return table.assign(**{"class": table["class"].map(renamed)})
