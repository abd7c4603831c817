"""A stored fit, checked against the object that holds it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from .._data.inputs import SINGLE
from .._model.levels import Hierarchy
from .._posterior.unshrunk import Projections
from .._prepare.features import Features
from .._store.keys import Keys
from .._store.record import is_record, open_record, read_record
from .._store.results import read_index
from .._util.messages import unknown
from .assays import Assay
from .container import Container, Data
from .provenance import Fingerprinted, Provenance, Unfingerprinted, check_feature_slots, not_one_fit, read_obsm
from .reading import check_var_column, read_covariates, read_labels
from .slots import CellResults, read_places
from .transaction import Slot, Transaction
from .update import Update


class Stored:
    """The fit under one key. Results for cells are in the order of `cells`.

    An edited slot is refused at once. Cells, labels and covariates are checked when they are first needed.
    """

    def __init__(self, data: Data, key: str) -> None:
        self.container = Container(data)
        data = self.container.data
        self.keys = Keys(key)
        if not is_record(data.uns.get(key)):
            if self.keys.scores in data.obsm:
                raise ValueError(not_one_fit(self.keys))
            fits = [name for name, value in data.uns.items() if is_record(value)]
            raise KeyError(f"{unknown('fit', key, fits)} Run `mf.tl.factor` first.")
        self.fields = open_record(data.uns[key], key)
        self.record = read_record(self.fields)
        self.index = read_index(self.fields)
        self.fit = self.record.fit
        self.origin = self.record.origin
        check_feature_slots(self.container, self.keys, self.record, self.places)
        provenance = Fingerprinted if self.record.fingerprint_columns else Unfingerprinted
        self.provenance: Provenance = provenance(self.container, self.keys, self.record)

    @property
    def cells(self) -> pd.Index:
        return self.container.cells

    @property
    def factor_names(self) -> list[str]:
        return self.fit.factor_names

    @property
    def is_projection(self) -> bool:
        """Whether the model was fitted to other cells, and came here by `tl.project`."""
        return self.record.is_projection

    def obsm(self, name: str) -> np.ndarray:
        """Read a result for each cell. All cells must be this fit's, with the labels that it saw."""
        values = read_obsm(self.container, name)
        self.provenance.check_cells()
        self.provenance.check_labels()
        return values

    @property
    def scores(self) -> np.ndarray:
        return self.obsm(self.keys.scores)

    @property
    def variances(self) -> np.ndarray:
        return self.obsm(self.keys.variance)

    @cached_property
    def observed(self) -> np.ndarray:
        """Which cells had which of the model's modalities."""
        return self.obsm(self.keys.observed).astype(bool)

    @property
    def cell_results(self) -> CellResults:
        return CellResults(self.scores, self.variances, self.observed)

    @property
    def projections(self) -> Projections:
        information = self.record.information
        return Projections(self.obsm(self.keys.projections).reshape(-1, *information.shape[:2]), information)

    @cached_property
    def donors(self) -> pd.Categorical | None:
        """Each cell's donor, if the fit was given a `donor_key`."""
        return read_labels(self.container, self.origin.donor_key)

    @cached_property
    def samples(self) -> pd.Categorical | None:
        """Each cell's sample, if the fit was given a `sample_key`."""
        return read_labels(self.container, self.origin.sample_key)

    @cached_property
    def hierarchy(self) -> Hierarchy:
        """The cells in the levels that the model has."""
        self.provenance.check_labels()
        donors = self.donors if self.fit.has_donors else None
        samples = self.samples if self.fit.has_samples else None
        return self.fit.hierarchy_of(len(self.cells), donors, samples)

    @cached_property
    def covariates(self) -> pd.DataFrame:
        """The columns of the fit's formulas, as it saw them."""
        table = read_covariates(self.container, self.origin, self.fit.options)
        self.provenance.check_covariates(table)
        return table

    @cached_property
    def places(self) -> dict[str, np.ndarray]:
        """For each of the object's modalities that this fit wrote to: its features' places among the model's, or -1."""
        places = {}
        for name in self.origin.modalities.values():
            modality = self.container.modalities.get(name)
            is_ours = modality is not None and np.array_equal(modality.uns.get(self.keys.stamp, -1), self.record.id)
            if modality is not None and is_ours and self.keys.index in modality.var:
                places[name] = read_places(modality, self.keys)
        return places

    def features(self, gene_symbols: str | None = None) -> Features:
        """Name the model's features as the object now does, where it still has them."""
        check_var_column(self.container, gene_symbols)
        names = self.fit.features.input_names.copy()
        for name, places in self.places.items():
            current = Assay.whole(self.container, name, use_raw=False).feature_names(gene_symbols)
            names[places[places >= 0]] = current[places >= 0]
        return replace(self.fit.features, input_names=names)

    @property
    def names_modalities(self) -> bool:
        """Whether the modalities have names worth showing, which the only one of an AnnData hasn't."""
        return self.container.is_multimodal or self.fit.modality_names != [SINGLE]

    def update(self) -> Update:
        """Begin to store a result beside the fit."""
        transaction = Transaction(self.container)
        transaction.release(Slot(None, "uns", self.keys.uns))
        return Update(transaction, self.keys, dict(self.fields.values), dict(self.index), self.places)
