"""The data that a stored fit came from, for the tools that read the matrices."""

from __future__ import annotations

import numpy as np

from .._data.inputs import Aligned, Observations
from .._data.moments import dense_rows
from .._fit.inference import infer
from .._posterior.cells import Posterior
from .._prepare.schema import ModalitySchema
from .._util.messages import listing
from .._util.subsample import pick
from .assays import Assay
from .provenance import stale
from .reading import MatrixReader
from .slots import raw_columns_by_name
from .stored import Stored

SPOT_CHECK = 64


class FittedData:
    """Reads the data as the fit saw them, and refuses them on construction if any cell has changed."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self._reader = MatrixReader()
        fit = stored.fit
        modalities = {}
        size_factors = {}
        for index, schema in enumerate(fit.schema.modalities):
            if stored.observed[:, index].any():
                modalities[schema.name] = self._read(schema, stored.observed[:, index])
                if schema.depth.method != "none":
                    size_factors[schema.name] = stored.obsm(stored.keys.size_factors)[:, index] * schema.depth.typical
        donors = stored.donors if fit.has_donors else None
        samples = stored.samples if fit.has_samples else None
        self.observations = Observations(modalities, donors, samples, stored.covariates, size_factors)
        if not stored.provenance.knows_values:
            # An exact posterior costs one pass. Any other costs many, so a few cells have to stand for all.
            everyone = np.arange(len(stored.cells))
            self.posterior(everyone if fit.is_exact else pick(everyone, SPOT_CHECK, rng=None))

    def posterior(self, cells: np.ndarray | None = None) -> Posterior:
        """Infer the posterior of some cells or all, with their fitted donor effects."""
        stored = self.stored
        rows = np.s_[:] if cells is None else cells
        observations = self.observations if cells is None else self.observations.take(cells)
        scores = stored.scores[rows]
        if stored.provenance.knows_values:
            return infer(stored.fit, observations, start=scores)
        try:
            posterior = infer(stored.fit, observations, start=scores)
        except ValueError as error:
            raise self._stale(str(error).rstrip(".")) from error
        errors = np.abs(stored.fit.scores(posterior) - scores) / np.sqrt(stored.variances[rows])
        # Other families' scores are iterated, so they repeat only to within the fit's tolerance.
        if errors.max() > 0.01 if posterior.problem.is_exact else errors.mean() > 0.05:
            raise self._stale("the data no longer give the stored scores, as after normalising or scaling")
        return posterior

    def values(self, inputs: np.ndarray) -> np.ndarray:
        """Read a few input features, fitted or not, with NaN where a cell lacks one, (cells, features)."""
        cells = np.arange(len(self.stored.cells))
        values = np.full((len(cells), len(inputs)), np.nan)
        for name, aligned in self.observations.modalities.items():
            columns = np.full(len(self.stored.fit.features.input_names), -1)
            columns[self.stored.fit.features.inputs_of(name)] = aligned.columns
            found = np.flatnonzero(columns[inputs] >= 0)
            if len(found):
                values[:, found] = dense_rows(aligned.source(columns[inputs[found]]), cells)
        return values

    def _read(self, schema: ModalitySchema, observed: np.ndarray) -> Aligned:
        stored = self.stored
        object_name = stored.origin.modalities[schema.name]
        if object_name not in stored.places:
            raise self._stale(f"modality {schema.name!r} was removed, rebuilt or fitted on its own")
        use_raw = schema.name in stored.origin.from_raw
        find_columns = self._columns_of_raw if use_raw else self._columns_of_var
        columns = find_columns(schema.name, object_name)
        gone = schema.fitted[columns[schema.fitted] < 0]
        if len(gone) == len(schema.fitted) or (len(gone) and not stored.is_projection):
            raise self._stale(f"fitted features are gone, such as {listing(schema.names[gone], 3)}")
        layer = stored.origin.layer.get(schema.name)
        assay = Assay.whole(stored.container, object_name, use_raw)
        aligned = self._reader.read(assay, layer, columns=columns, screened=True)
        if n_removed := np.count_nonzero(observed & (aligned.rows < 0)):
            raise self._stale(f"{n_removed} cells were removed from modality {schema.name!r} and not from the others")
        stored.provenance.check_values(schema.name, aligned)
        return aligned.without_cells(np.flatnonzero(~observed))

    def _columns_of_var(self, name: str, object_name: str) -> np.ndarray:
        """Find the column of each of a modality's input features, or -1."""
        features = self.stored.fit.features
        places = self.stored.places[object_name]
        columns = np.full(len(features.input_names), -1)
        columns[places[places >= 0]] = np.flatnonzero(places >= 0)
        return columns[features.inputs_of(name)]

    def _columns_of_raw(self, name: str, object_name: str) -> np.ndarray:
        adata = self.stored.container.modality(object_name)
        if adata.raw is None:
            raise self._stale(f"modality {name!r} was read from `.raw`, which is gone")
        if name not in self.stored.origin.raw_columns:
            return raw_columns_by_name(self.stored.fit, name, adata)
        columns = np.array(self.stored.origin.raw_columns[name])
        return np.where(columns < adata.raw.n_vars, columns, -1)

    def _stale(self, cause: str) -> ValueError:
        return ValueError(stale(self.stored.keys, cause))
