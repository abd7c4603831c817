"""Which of an object's entries mufactor wrote. Nothing else is ever replaced or removed.

A record lists its slots. Where it has been lost, as in concatenation, they are known by pairs of entries that only
mufactor writes together.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._store import format_1
from .._store.fields import Fields
from .._store.keys import DEFAULT_RESULTS, DIAGNOSTIC_DETAILS, Keys, Slots, class_keys
from .._store.record import OWN_ENTRIES, is_record, open_record
from .._store.results import read_index
from .class_labels import names_in_column
from .container import Container, Data
from .transaction import Slot, Transaction


def release_fit(transaction: Transaction, keys: Keys, targets: Collection[str]) -> dict[str, Any]:
    """Release the fit under a key with all its results, and any fit's features in the modalities `targets`.

    Return the entries that the user has added to its record.
    """
    container = transaction.container
    _refuse_fitted_modalities(container, keys, targets)
    stored = container.data.uns.get(keys.uns)
    listed = _Listing.read(stored, keys) if is_record(stored) else _Listing(None, {}, {})
    if is_record(stored):
        transaction.release(Slot(None, "uns", keys.uns))
    has_fit = listed.id is not None or {keys.projections, keys.observed} <= set(container.data.obsm)
    cell_slots = (
        listed.slots if listed.id is not None else _joined([listed.slots, _cell_leftovers(container.data, keys)])
    )
    release_cell_slots(transaction, cell_slots)

    for name, modality in container.modalities.items():
        stamp = modality.uns.get(keys.stamp)
        is_stamped = isinstance(stamp, Integral)
        if is_stamped and stamp == listed.id:
            slots = listed.slots
        elif name in targets:
            slots = _feature_leftovers(modality, keys, is_known=has_fit)
            if listed.id is None:
                slots = _joined([listed.slots, slots])
        else:
            continue
        release_feature_slots(transaction, name, slots)
        if is_stamped and (slots or has_fit):
            transaction.release(transaction.slot(name, "uns", keys.stamp))
    release_feature_slots(transaction, None, listed.slots)
    if listed.id is None:
        release_feature_slots(transaction, None, _feature_leftovers(container.data, keys, is_known=has_fit))
    return listed.users_entries


def release_cell_slots(transaction: Transaction, slots: Slots) -> None:
    data = transaction.container.data
    for name in slots.get("obsm", ()):
        transaction.release(Slot(None, "obsm", name))
    for name in slots.get("obs", ()):
        if name not in data.obs or _is_curated(data, name):
            continue
        transaction.release(Slot(None, "obs", name))
        # scanpy's colours for a column's categories go with the column.
        if isinstance(data.obs[name].dtype, pd.CategoricalDtype):
            transaction.release(Slot(None, "uns", f"{name}_colors"))


def _is_curated(data: Data, name: str) -> bool:
    """Say whether a column of classes now holds the user's own labels."""
    column = data.obs[name]
    probabilities = data.obsm.get(class_keys(name).probabilities)
    if probabilities is not None:
        return names_in_column(column, np.asarray(probabilities)) is None
    is_entropy = name.endswith("_entropy") and column.dtype.kind == "f"
    return not is_entropy and not column.dropna().astype(str).str.fullmatch(r"Class\d+").all()


def release_feature_slots(transaction: Transaction, modality: str | None, slots: Slots) -> None:
    """Release a modality's slots with the copies that a MuData has pulled from it, or the object's own for `None`."""
    for attribute in ("var", "varm"):
        for name in slots.get(attribute, ()):
            transaction.release(transaction.slot(modality, attribute, name))
            if attribute == "var" and modality is not None and transaction.container.is_multimodal:
                transaction.release(Slot(None, "var", f"{modality}:{name}"))


class _Listing(NamedTuple):
    """What a record says of its entries. A damaged one has no `id`, and lists at most its tools' slots."""

    id: int | None
    slots: Slots
    users_entries: dict[str, Any]

    @classmethod
    def read(cls, stored: Mapping[str, Any], keys: Keys) -> _Listing:
        try:
            record = open_record(stored, keys.uns)
            results = read_index(record).values()
        except ValueError:
            return cls._salvage(stored, keys)
        ours = {*OWN_ENTRIES, *(entry for result in results for entry in result.entries)}
        source = record.group("source")
        slots = _joined([source.json("slots"), *(result.slots for result in results)])
        return cls(
            source.count("id"), slots, {name: value for name, value in record.values.items() if name not in ours}
        )

    @classmethod
    def _salvage(cls, stored: Mapping[str, Any], keys: Keys) -> _Listing:
        try:
            results = list(read_index(Fields(stored, keys.uns)).values())
        except ValueError:
            results = []
        ours = {*OWN_ENTRIES, *format_1.RETIRED_ENTRIES, *DEFAULT_RESULTS, *DIAGNOSTIC_DETAILS}
        ours.update(entry for result in results for entry in result.entries)
        users_entries = {name: value for name, value in stored.items() if name not in ours}
        return cls(None, _joined(result.slots for result in results), users_entries)


def _refuse_fitted_modalities(container: Container, keys: Keys, targets: Collection[str]) -> None:
    for name in targets if container.is_multimodal else ():
        modality = container.modality(name)
        if is_record(modality.uns.get(keys.uns)) or {keys.scores, keys.projections} <= set(modality.obsm):
            raise ValueError(
                f"Modality {name!r} has a fit of its own under {keys.uns!r}, whose loadings this one would replace. "
                f"Choose another `key_added`, or delete that modality's uns[{keys.uns!r}] and obsm[{keys.scores!r}]."
            )


def _cell_leftovers(data: Data, keys: Keys) -> Slots:
    leftovers = []
    if {keys.projections, keys.observed} <= set(data.obsm):
        leftovers += [keys.of_every_fit(), keys.of_some_fits()]
    classes = keys.classes()
    if classes.entropy in data.obs and (classes.label in data.obs or classes.probabilities in data.obsm):
        leftovers.append(classes.slots())
    return _joined(leftovers)


def _feature_leftovers(part: Data, keys: Keys, is_known: bool) -> Slots:
    """`is_known` says that the object has had a fit under these keys."""
    marks = [keys.index in part.var, keys.used in part.var, keys.donor_effects in part.varm, keys.stamp in part.uns]
    if sum(marks) + is_known < 2:
        return {}
    errors = keys.errors()
    return _joined([keys.of_every_fit(), keys.of_some_fits(), {"varm": [errors.loadings], "var": [errors.psi]}])


def _joined(groups: Iterable[Slots]) -> Slots:
    joined: Slots = {}
    for slots in groups:
        for attribute, names in slots.items():
            joined.setdefault(attribute, []).extend(names)
    return joined
